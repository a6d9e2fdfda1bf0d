package gpu

import "os"

// RDMA says what a device and its driver offer to a NIC.
type RDMA struct {
	// GPUDirect reports that a NIC can reach the device's memory, that from [Device.AllocShared] included.
	GPUDirect bool
	// DMABuf reports that [Span.DMABuf] is supported.
	DMABuf bool
	// Ordered reports that the device's kernels see a NIC's writes in order, with no flush.
	Ordered bool
	// CanFlush reports that the host can flush a NIC's writes, which a communicator does where they are not Ordered.
	CanFlush bool
}

// RDMA returns what the device offers to a NIC.
func (d *Device) RDMA() RDMA { return RDMA(d.driver().Properties().RDMA) }

// DMABuf returns a dma-buf, for a NIC to register, of the host-sized pages that enclose s, and the offset
// of s in it. The file is closed on exec, and the caller closes it. If the device has no dma-buf support,
// the error wraps [errors.ErrUnsupported].
func (s Span) DMABuf() (f *os.File, offset int, err error) { return s.driver().DMABuf() }
