package gpu

import (
	"errors"
	"fmt"
)

// A Span is Len bytes of a device's memory. It does not own them.
//
// Read, Write, CopyFrom and Fill are complete, and visible to running kernels, when they return. They use
// private streams and are not ordered with any other: wait for a kernel before reading what it wrote.
// They allocate nothing and do not wait for kernels, so they can deliver what a spinning kernel is waiting
// for.
// Read, Write and CopyFrom use only the copy engines, and do so even when kernels fill the device.
type Span struct {
	Device *Device
	Ptr    Ptr
	Len    int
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
func (s Span) Read(dst []byte) error {
	return s.withLane(len(dst), func(l lane) error { return l.read(dst, s.Ptr) })
}

// Write copies src to the start of s.
func (s Span) Write(src []byte) error {
	return s.withLane(len(src), func(l lane) error { return l.write(s.Ptr, src) })
}

// CopyFrom copies all of src, which may be on another device, to the start of s. The two must not overlap.
// The bytes pass through host memory; [Stream.CopyAsync] is much faster, but may wait for kernels.
func (s Span) CopyFrom(src Span) error {
	if err := s.accepts(src); err != nil {
		return err
	}
	return s.withLane(src.Len, func(l lane) error { return l.copy(s.Ptr, src.Ptr, src.Len) })
}

// Fill sets every byte of s to b. The driver may use a kernel, so Fill needs room on a multiprocessor.
func (s Span) Fill(b byte) error {
	if err := s.holds(s.Len); err != nil || s.Len == 0 {
		return err
	}
	c, err := s.Device.open()
	if err != nil {
		return err
	}
	return s.failed(c.fill(c.fills, s.Ptr, b, s.Len))
}

// withLane runs a copy that touches the first n bytes of s.
func (s Span) withLane(n int, move func(lane) error) error {
	if err := s.holds(n); err != nil || n == 0 {
		return err
	}
	c, err := s.Device.open()
	if err != nil {
		return err
	}
	l := <-c.lanes
	defer func() { c.lanes <- l }()
	return s.failed(move(l))
}

func (s Span) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpu: span of %d bytes at %#x on GPU %d: %w", s.Len, s.Ptr, s.Device.ordinal, err)
}

// holds returns nil if s is well formed and has at least n bytes.
func (s Span) holds(n int) error {
	switch {
	case s.Len < 0:
		return errors.New("gpu: the span has a negative length: it may have been sliced out of range")
	case n > s.Len:
		return fmt.Errorf("gpu: %d bytes do not fit a span of %d", n, s.Len)
	case n > 0 && s.Device == nil:
		return errNoDevice
	case s.Ptr+Ptr(s.Len) < s.Ptr:
		return fmt.Errorf("gpu: the span of %d bytes at %#x runs past the end of the address space", s.Len, s.Ptr)
	}
	return nil
}

// accepts returns nil if src can be copied to the start of s.
func (s Span) accepts(src Span) error {
	if err := src.holds(src.Len); err != nil {
		return err
	}
	if err := s.holds(src.Len); err != nil {
		return err
	}
	if max(s.Ptr, src.Ptr)-min(s.Ptr, src.Ptr) < Ptr(src.Len) {
		return fmt.Errorf("gpu: the %d bytes at %#x overlap those at %#x", src.Len, src.Ptr, s.Ptr)
	}
	return nil
}
