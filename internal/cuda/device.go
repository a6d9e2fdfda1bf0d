package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const libraryVariable = "IBCHAN_LIBCUDA"

// Device implements gpu.Device.
type Device struct {
	ordinal int
	props   Properties

	opening sync.Mutex
	opened  atomic.Pointer[primary]

	isolating   sync.Mutex
	isolated    Copier
	fetchKernel cuFunction // in the isolated copier's context

	probing  sync.Mutex
	probed   bool
	noFabric error

	loading sync.Mutex
	modules map[imageID]*Module
}

// Properties are the facts about a device that never change.
type Properties struct {
	Name, PCIAddress string
	UUID             [16]byte
	Major, Minor     int
	Multiprocessors  int
	SharedBytes      int // the most shared memory that a block can opt in to
	Multicast        bool
	Pageable         bool // whether kernels can access ordinary host memory
	Coherent         bool // whether its link to the CPU has atomics, which PCIe lacks
	RDMA             RDMA

	handle cuDevice
	rdma   bool // whether shareable memory can be GPUDirect RDMA capable
	fabric bool // whether the driver offers fabric handles
}

// Open loads the driver and returns its devices, at least one. A process calls it once.
func Open() ([]*Device, error) {
	n, err := openDriver(cmp.Or(os.Getenv(libraryVariable), "libcuda.so.1"))
	if err != nil {
		return nil, err
	}
	if n == 0 {
		return nil, errors.New("the driver has no device")
	}
	all := make([]*Device, n)
	for i := range all {
		props, err := describe(i)
		if err != nil {
			return nil, fmt.Errorf("GPU %d: %w", i, err)
		}
		all[i] = &Device{ordinal: i, props: props, modules: map[imageID]*Module{}}
	}
	return all, nil
}

// Ordinal implements gpu.Device.Ordinal.
func (d *Device) Ordinal() int { return d.ordinal }

// Properties returns what must not be changed.
func (d *Device) Properties() *Properties { return &d.props }

// FreeBytes implements gpu.Device.FreeBytes.
func (d *Device) FreeBytes() (int, error) {
	c, err := d.open()
	if err != nil {
		return 0, err
	}
	return c.freeBytes()
}

// CanAccess implements gpu.Device.CanAccess.
func (d *Device) CanAccess(peer *Device) (bool, error) {
	if d == nil || peer == nil {
		return false, errNoDevice
	}
	if d == peer {
		return true, nil
	}
	return d.props.handle.canAccess(peer.props.handle)
}

// MayHaveNVLink reports false if PCIe alone joins d to a peer that it can access. Only NVLink carries a GPU's atomics.
func (d *Device) MayHaveNVLink(peer *Device) bool {
	has, err := d.props.handle.hasPeerAtomics(peer.props.handle)
	return has || err != nil
}

// Do implements gpu.Device.Do.
func (d *Device) Do(f func() error) (err error) {
	c, err := d.open()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := c.push(); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, c.pop()) }()
	return f()
}

// Check implements gpu.Device.Check.
func (d *Device) Check(p Ptr, n int) error {
	_, err := d.Reach(p, n)
	return err
}

// Reach is Check, and also returns how many bytes from p on it has found accessible. They may be more than n.
func (d *Device) Reach(p Ptr, n int) (int, error) {
	if n == 0 {
		return 0, nil
	}
	if err := (Span{d, p, n}).holds(n); err != nil {
		return 0, err
	}
	c, err := d.open()
	if err != nil {
		return 0, err
	}
	good, owner, err := c.measure(d.ordinal, p, n)
	switch {
	case err != nil:
		return 0, fmt.Errorf("gpu: checking %#x: %w", p, err)
	case good >= n:
		return good, nil
	case owner < 0 && d.props.Pageable && writable(p+Ptr(good), n-good):
		return n, nil
	case owner >= 0 && owner != d.ordinal:
		return 0, fmt.Errorf("gpu: %#x is memory of GPU %d, not %d, which has not been given access to it", p+Ptr(good), owner, d.ordinal)
	case good == 0:
		return 0, fmt.Errorf("gpu: %#x is a host pointer that GPU %d cannot read and write, or freed memory", p, d.ordinal)
	}
	return 0, fmt.Errorf("gpu: the buffer of %d bytes at %#x runs %d bytes past its allocation", n, p, n-good)
}

// writable reports whether the process can read and write the n bytes at p. It faults their pages in, as a
// kernel would have to, and changes no byte.
func writable(p Ptr, n int) bool {
	offset := p % Ptr(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(p-offset), uintptr(offset)+uintptr(n), unix.MADV_POPULATE_WRITE)
	return errno == 0
}

var errNoDevice = errors.New("gpu: no device given")
