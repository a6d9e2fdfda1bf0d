package ibchan

import (
	"cmp"
	"errors"

	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/gpurt"
	"github.com/ibchan/ibchan/internal/inuse"
	"github.com/ibchan/ibchan/internal/transport"
)

// A Hold keeps the memory of one call's buffers, so that closing their window or [gpu.Memory] meanwhile
// frees it only when the call is done with it. It is for authors of collectives, who add each buffer before
// they check or touch it, and release the hold when the call returns. Kernels that were launched in between
// then keep the memory until they have ended, and graphs that captured those until they are destroyed.
//
// One goroutine at a time uses a Hold, for one communicator. The zero value holds nothing. It can be used
// again after Release, and then allocates nothing.
type Hold struct {
	// kernels is set on a GPU, and since is then its last launch before the first Add.
	kernels  *gpurt.Runtime
	since    cuda.Epoch
	windows  []*endpoint.Window
	memory   []*inuse.Memory
	mappings []*transport.Mapping
}

var errForeignWindow = errors.New("its window is closed, or is another communicator's")

// Add holds a buffer of a call on c. It refuses one whose memory has been closed, and a registered one
// whose window is not c's. On a GPU it also holds what [Comm.Alloc] has returned and will return.
func (h *Hold) Add(c *Comm, b Buffer) error {
	h.begin(c)
	if b.window != nil {
		w := stateOf(b.window)
		if w.Owner != &c.self || !w.Users.Hold() {
			return errForeignWindow
		}
		h.windows = append(h.windows, w)
		return nil
	}
	if b.Len() <= 0 {
		return nil
	}
	m, err := inuse.At(b.addresses().Start)
	if m == nil {
		return err
	}
	h.memory = append(h.memory, m)
	if m.Closed() {
		return inuse.ErrClosed
	}
	return nil
}

// Check adds a buffer, and refuses it if the built-in collectives would: if Add or [Buffer.Validate] does, or if c's
// GPU cannot access it. Like theirs, its error is only the cause, which the caller reports as [ErrInvalid].
func (h *Hold) Check(c *Comm, b Buffer) error {
	// That the memory has been closed would explain the rest.
	if err := cmp.Or(h.Add(c, b), b.Validate(c)); err != nil || c.Device() == nil || b.window != nil {
		return err
	}
	return c.Device().Check(b.Ptr(), b.Len())
}

func (h *Hold) begin(c *Comm) {
	if k := c.kernels.Load(); k != nil && h.kernels == nil {
		k.Hold()
		h.kernels, h.since = k, k.Done().Epoch()
	}
}

// Release ends the hold.
func (h *Hold) Release() {
	for i, m := range h.memory {
		if h.kernels != nil {
			h.kernels.Done().Used(m, h.since)
		}
		m.Release()
		h.memory[i] = nil
	}
	for i, w := range h.windows {
		w.Users.Release()
		h.windows[i] = nil
	}
	for i, m := range h.mappings {
		m.Release(h.since)
		h.mappings[i] = nil
	}
	h.memory, h.windows, h.mappings = h.memory[:0], h.windows[:0], h.mappings[:0]
	if h.kernels != nil {
		h.kernels.Release()
		h.kernels = nil
	}
}
