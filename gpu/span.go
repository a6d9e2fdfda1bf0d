package gpu

import "github.com/ibchan/ibchan/internal/cuda"

// A Span is Len bytes of a device's memory. It does not own them.
//
// Read, Write, CopyFrom and Fill are complete, and visible to running kernels, when they return. They use
// private streams and are not ordered with any other: wait for a kernel before reading what it wrote.
// They allocate nothing and do not wait for kernels, so they can deliver what a spinning kernel is waiting
// for. Read, Write and CopyFrom use only the copy engines, and so work even when kernels fill the device.
type Span struct {
	Device *Device
	Ptr    Ptr
	Len    int
}

func (s Span) driver() cuda.Span {
	return cuda.Span{Device: s.Device.driver(), Ptr: cuda.Ptr(s.Ptr), Len: s.Len}
}

// Slice returns the n bytes of s that start at offset. If s does not hold them all, the result has a Len
// of -1, and it and its slices are refused by every use.
func (s Span) Slice(offset, n int) Span {
	if offset < 0 || n < 0 || offset > s.Len || n > s.Len-offset {
		return Span{Device: s.Device, Len: -1}
	}
	return Span{s.Device, s.Ptr + Ptr(offset), n}
}

// Read copies the first len(dst) bytes of s to dst.
func (s Span) Read(dst []byte) error { return s.driver().Read(dst) }

// Write copies src to the start of s.
func (s Span) Write(src []byte) error { return s.driver().Write(src) }

// CopyFrom copies all of src, which may be on another device, to the start of s. The two must not overlap.
// The bytes pass through host memory; [Stream.CopyAsync] is much faster, but may wait for kernels.
func (s Span) CopyFrom(src Span) error { return s.driver().CopyFrom(src.driver()) }

// Fill sets every byte of s to b. The driver may use a kernel, so Fill needs room on a multiprocessor.
func (s Span) Fill(b byte) error { return s.driver().Fill(b) }
