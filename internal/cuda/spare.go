package cuda

import (
	"io"
	"math/bits"
	"slices"
	"sync"

	"github.com/ibchan/ibchan/internal/abi"
)

// Private is memory for ibchan's own use, whose Close waits for no kernel. The kernels that use it must have ended by
// then.
type Private struct {
	// Span is set for device memory, and Host for pinned memory.
	Span  Span
	Host  []byte
	close func() error
}

// Close gives the memory up. It may be repeated.
func (p *Private) Close() error { return p.close() }

// A spare is a cached allocation. The driver would wait for all kernels to free it, so it serves the next request of
// its size class instead, until [Trim] finds the process idle.
type spare struct {
	span   Span
	pinned bool
	memory io.Closer
}

const (
	// Device memory of mappedFrom bytes or more gets whole pages of 2 MiB, which can be unmapped at any time.
	mappedFrom = 1 << 20
	// The driver allocates no less than this.
	leastSpare = 512
)

// sizeClass rounds n up by at most an eighth. There are few classes, so requests that keep growing leave few spares.
func sizeClass(n int) int { return roundUp(max(n, 1), max(1<<bits.Len(uint(n))/16, leastSpare)) }

// AllocPrivate returns n bytes of device memory with undefined contents.
func (d *Device) AllocPrivate(n int) (*Private, error) {
	if n >= mappedFrom {
		m, err := d.AllocMapped(n)
		if err != nil {
			return nil, err
		}
		return &Private{Span: m.Span, close: m.Close}, nil
	}
	s := reclaim.takeSpare(d, sizeClass(n), false)
	if s == nil {
		m, err := d.Alloc(sizeClass(n))
		if err != nil {
			return nil, err
		}
		s = &spare{span: m.Span, memory: m}
	}
	return &Private{Span: Span{d, s.span.Ptr, n}, close: sync.OnceValue(s.giveBack)}, nil
}

// AllocPrivatePinned returns n bytes of zeroed, page-aligned, pinned host memory. Host memory from cuMemCreate
// could be unmapped at any time, but not every host has it, and a NIC may be unable to register it.
func (d *Device) AllocPrivatePinned(n int) (*Private, error) {
	s := reclaim.takeSpare(d, sizeClass(n), true)
	if s == nil {
		p, err := d.AllocPinned(sizeClass(n))
		if err != nil {
			return nil, err
		}
		s = &spare{span: Span{d, p.ptr, len(p.bytes)}, pinned: true, memory: p}
	} else {
		clear(abi.Bytes(uint64(s.span.Ptr), n))
	}
	return &Private{Host: abi.Bytes(uint64(s.span.Ptr), n), close: sync.OnceValue(s.giveBack)}, nil
}

// takeSpare returns nil if none fits.
func (r *reclaimer) takeSpare(d *Device, n int, pinned bool) *spare {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, s := range r.spares {
		if s.span.Device == d && s.pinned == pinned && s.span.Len == n {
			r.spares = slices.Delete(r.spares, i, i+1)
			return s
		}
	}
	return nil
}

func (s *spare) giveBack() error {
	reclaim.mu.Lock()
	defer reclaim.mu.Unlock()
	reclaim.spares = append(reclaim.spares, s)
	return nil
}
