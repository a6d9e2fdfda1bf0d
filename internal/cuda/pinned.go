package cuda

import (
	"fmt"
	"os"

	"github.com/ibchan/ibchan/internal/abi"
)

// Pinned implements gpu.Pinned.
type Pinned struct {
	ptr   Ptr
	bytes []byte
	life  allocation
}

// AllocPinned implements gpu.Device.AllocPinned.
func (d *Device) AllocPinned(n int) (*Pinned, error) {
	c, err := d.openFor(n)
	if err != nil {
		return nil, err
	}
	// The driver packs small allocations together, so alignment takes a page to spare.
	page := os.Getpagesize()
	base, err := c.allocHost(roundUp(n, page) + page)
	if err != nil {
		return nil, fmt.Errorf("gpu: allocating %d bytes of pinned host memory: %w", n, err)
	}
	ptr := roundUp(base, Ptr(page))
	// Pinned memory has one address for the host and the devices.
	p := &Pinned{ptr: ptr, bytes: abi.Bytes(uint64(ptr), n)}
	p.life.track(ptr, max(n, 1), true, func() error { return c.freeHost(base) })
	clear(p.bytes)
	return p, nil
}

// Bytes implements gpu.Pinned.Bytes.
func (p *Pinned) Bytes() []byte { return p.bytes }

// Ptr implements gpu.Pinned.Ptr.
func (p *Pinned) Ptr() Ptr { return p.ptr }

// Close implements gpu.Pinned.Close.
func (p *Pinned) Close() error { return p.life.Close() }
