package cuda

import (
	"errors"
	"fmt"
	"os"
	"time"
)

// A Piece is what the driver exports in one step: an allocation of cuMemAlloc, or one mapping of cuMemMap.
// Memory that is freed and allocated again at the same address gives another Piece.
type Piece struct {
	Base Ptr
	Size int
	// Legacy says that the piece is from cuMemAlloc, and is exported by an [IPCHandle] instead of a descriptor.
	Legacy bool

	bufferID, blockID uint64
}

// An IPCHandle names a legacy [Piece] to other processes.
type IPCHandle [64]byte

// AppendPieces appends the pieces that hold s, which lie side by side. It appends none unless all of s is its
// device's own memory and not managed. The driver may still refuse to export them, as it does those of a pool.
func (s Span) AppendPieces(pieces []Piece) []Piece {
	c, err := s.Device.open()
	if err != nil || s.holds(s.Len) != nil {
		return pieces
	}
	before := len(pieces)
	for at := s.Ptr; at < s.Ptr+Ptr(s.Len); {
		p := c.pieceAt(s.Device.ordinal, at)
		end := p.Base + Ptr(p.Size)
		// A peer can map only pieces of cuMemMap side by side.
		if end <= at || at != s.Ptr && (p.Base != at || p.Legacy || pieces[before].Legacy) {
			return pieces[:before]
		}
		pieces, at = append(pieces, p), end
	}
	return pieces
}

// Export returns a handle for [Device.OpenIPC] if p is legacy, and otherwise a descriptor for [Import.Append].
// The caller closes the descriptor.
func (d *Device) Export(p Piece) (IPCHandle, *os.File, error) {
	c, err := d.open()
	if err != nil {
		return IPCHandle{}, nil, err
	}
	if p.Legacy {
		h, err := c.exportIPC(p.Base)
		return h, nil, err
	}
	physical, err := c.retainMapped(p.Base)
	if err != nil {
		return IPCHandle{}, nil, err
	}
	defer c.drop(physical) //nolint:errcheck // The program's own mapping keeps the handle valid.
	f, err := newFile("gpu memory", func() (int, error) { return c.exportFD(physical) })
	return IPCHandle{}, f, err
}

// An Import is another rank's pieces as one device maps them. One goroutine at a time uses it.
type Import struct {
	// Ptr is the address of the first piece.
	Ptr Ptr

	device  *Device
	context cuContext
	// reserved is zero for a legacy piece. Otherwise sizes lists the pieces, which take up mapped bytes.
	reserved, mapped int
	sizes            []int
	unmapped         chan struct{}
}

// OpenIPC maps a legacy piece of another process. The driver counts how often a context has opened each.
func (d *Device) OpenIPC(h IPCHandle) (*Import, error) {
	return d.newImport(0, func(c *primary) (Ptr, error) { return c.openIPC(h) })
}

// Reserve returns n bytes of addresses for [Import.Append] to fill.
func (d *Device) Reserve(n int) (*Import, error) {
	return d.newImport(n, func(c *primary) (Ptr, error) { return c.reserve(n) })
}

func (d *Device) newImport(reserved int, obtain func(*primary) (Ptr, error)) (*Import, error) {
	c, err := d.openFor(reserved)
	if err != nil {
		return nil, err
	}
	p, err := obtain(c)
	if err != nil {
		return nil, err
	}
	return &Import{Ptr: p, device: d, context: c.cuContext, reserved: reserved, unmapped: make(chan struct{})}, nil
}

// Append maps a piece of n bytes behind the earlier ones. It does not keep f.
func (m *Import) Append(f *os.File, n int) error {
	if n < 1 || n > m.reserved-m.mapped {
		return fmt.Errorf("gpu: a piece of %d bytes does not fit the %d that are left", n, m.reserved-m.mapped)
	}
	physical, err := m.context.importFile(f)
	if err != nil {
		return err
	}
	err = m.context.mapAt(m.device.props.handle, physical, m.Ptr+Ptr(m.mapped), n)
	if err == nil {
		m.sizes, m.mapped = append(m.sizes, n), m.mapped+n
	}
	return errors.Join(err, m.context.drop(physical)) // The mapping keeps the memory.
}

// Close unmaps the pieces, which no kernel may be using, and must not be repeated. Closing an IPC handle
// can wait for all kernels of the process, so a legacy piece is left to [WhenIdle].
func (m *Import) Close() (err error) {
	if m.reserved == 0 {
		WhenIdle(func() error {
			defer close(m.unmapped)
			return m.context.closeIPC(m.Ptr)
		})
		return nil
	}
	defer close(m.unmapped)
	at := m.Ptr
	for _, n := range m.sizes {
		err = errors.Join(err, m.context.unmapAt(at, n))
		at += Ptr(n)
	}
	return errors.Join(err, m.context.unreserve(m.Ptr, m.reserved))
}

// CloseSoon is Close, and then waits a little for the pieces to be unmapped. That leaves time for a kernel
// that is about to end, and not for one that waits for a peer.
func (m *Import) CloseSoon() error {
	err := m.Close()
	if m.reserved == 0 {
		err = Trim()
	}
	select {
	case <-m.unmapped:
	case <-time.After(2 * reclaimEvery):
	}
	return err
}
