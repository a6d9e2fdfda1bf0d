package channel

import (
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/layout"
	"github.com/ibchan/ibchan/internal/wiring"
)

// A Window is registered memory of which every rank has a part of the same
// size, and into which peers can put. It owns this rank's part, unless the caller
// registered that. Its methods may be called concurrently.
type Window struct{ w *wiring.Window }

var noWindow wiring.Window

// open returns the memory, or none if it has been freed or never was allocated.
func (w *Window) open() *wiring.Window {
	if w == nil || w.w == nil || !hold(w.w) {
		return &noWindow
	}
	w.w.Mapping.RUnlock()
	return w.w
}

// Len returns the size of a rank's part in bytes. A closed window is empty.
func (w *Window) Len() int { return w.open().Len }

// Bytes returns this rank's part, or nil if it is in GPU memory. The slice is
// valid until the window or its communicator is closed.
func (w *Window) Bytes() []byte { return w.open().Host }

// Span returns this rank's part if it is in GPU memory.
func (w *Window) Span() gpu.Span { return w.open().GPU }

// ID returns the window's number, which is the same on all ranks.
func (w *Window) ID() int { return w.open().ID }

// Mapped returns a peer's part if that is host memory mapped here, and otherwise
// nil. It is valid as long as Bytes is, and signals order accesses to it as they do puts.
func (w *Window) Mapped(peer int) []byte {
	open := w.open()
	if open.Host == nil || peer < 0 || peer >= len(open.Addrs) {
		return nil
	}
	if link := open.Owner.Links[peer].Load(); link == nil || link.Queues != nil || open.Addrs[peer] == 0 {
		return nil
	}
	return layout.Bytes(open.Addrs[peer], open.Len)
}

// HasMulticast reports whether one store can reach every rank's part, through an
// NVSwitch. It is the same on all ranks.
func (w *Window) HasMulticast() bool { return w.open().View.Multicast != 0 }

// Slice names n bytes at an offset in any rank's part. A put refuses a range
// that does not fit.
func (w *Window) Slice(offset, n int) Range {
	if w == nil {
		return Range{}
	}
	return Range{w.w, offset, n}
}

// Handle returns the window as a kernel's argument.
func (w *Window) Handle() WindowHandle { return WindowHandle{w.open().View} }

// Close gives up this rank's part. Puts from it must have been flushed, and peers
// must have stopped putting into it. Close may be repeated.
func (w *Window) Close() error {
	if w == nil || w.w == nil {
		return nil
	}
	return w.w.Close()
}

// A WindowHandle is a window as kernels see it, while that is open. It has the layout
// of ibchan::Window, and goes into a kernel's argument by value.
type WindowHandle struct{ view layout.Window }

// A Range is a part of a [Window]. It owns nothing.
type Range struct {
	window    *wiring.Window
	offset, n int
}

func (r Range) addr(rank int) uint64 { return r.window.Addrs[rank] + uint64(r.offset) }

func (r Range) check(name string, owner *wiring.Rank) error {
	switch {
	case r.window == nil || r.window.Owner != owner:
		return fault.New(fault.ErrInvalid, "%s is not in a window of this communicator", name)
	case r.offset < 0 || r.n < 0 || r.n > r.window.Len-r.offset:
		return fault.New(fault.ErrInvalid, "%s, %d bytes at offset %d, does not fit its window of %d bytes", name, r.n, r.offset, r.window.Len)
	}
	return nil
}

func checkRanges(owner *wiring.Rank, dst, src Range) error {
	if err := dst.check("dst", owner); err != nil {
		return err
	}
	if err := src.check("src", owner); err != nil {
		return err
	}
	if dst.n != src.n {
		return fault.New(fault.ErrInvalid, "dst has %d bytes and src has %d", dst.n, src.n)
	}
	return nil
}

// holdMappings keeps both windows from closing, unless one has begun to.
func holdMappings(a, b Range) bool {
	if !hold(a.window) {
		return false
	}
	if !hold(b.window) {
		a.window.Mapping.RUnlock()
		return false
	}
	return true
}

func releaseMappings(a, b Range) {
	a.window.Mapping.RUnlock()
	b.window.Mapping.RUnlock()
}

// hold never waits: only Close locks for writing.
func hold(w *wiring.Window) bool {
	if !w.Mapping.TryRLock() {
		return false
	}
	if w.Closed {
		w.Mapping.RUnlock()
		return false
	}
	return true
}
