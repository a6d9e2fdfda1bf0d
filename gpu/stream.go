package gpu

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
)

// A StreamHandle is a CUstream or cudaStream_t. Zero is the legacy default stream.
// The per-thread default stream is of no use to goroutines, which change threads.
type StreamHandle uintptr

// A Stream is a queue of work on a device. Copies of a Stream are equal and name the same queue.
// The zero Stream has no device, and every use refuses it.
type Stream struct {
	device *Device
	handle StreamHandle
	closed *atomic.Bool // nil if the stream is the caller's
}

// NewStream returns a stream that does not synchronise with the default stream.
func (d *Device) NewStream() (Stream, error) {
	c, err := d.open()
	if err != nil {
		return Stream{}, err
	}
	h, err := c.createStream(false)
	if err != nil {
		return Stream{}, fmt.Errorf("gpu: making a stream on GPU %d: %w", d.ordinal, err)
	}
	return Stream{d, h, new(atomic.Bool)}, nil
}

// Stream wraps a stream of the caller's, which must belong to the device's primary context.
func (d *Device) Stream(h StreamHandle) Stream { return Stream{device: d, handle: h} }

// Device returns the stream's device, or nil for the zero Stream.
func (s Stream) Device() *Device { return s.device }

// Handle returns the driver's handle.
func (s Stream) Handle() StreamHandle { return s.handle }

// Sync waits for all the work in the stream. It cannot be interrupted; to give up early, poll Done.
func (s Stream) Sync() error {
	c, err := s.open(s.device)
	if err != nil {
		return err
	}
	return c.syncStream(s.handle)
}

// Done reports whether all the work in the stream has finished.
func (s Stream) Done() (bool, error) {
	c, err := s.open(s.device)
	if err != nil {
		return false, err
	}
	return c.queryStream(s.handle)
}

// CopyAsync enqueues a copy of all of src to the start of dst. The two must not overlap.
func (s Stream) CopyAsync(dst, src Span) error {
	c, err := s.open(s.device)
	if err != nil {
		return err
	}
	if err := dst.accepts(src); err != nil || src.Len == 0 {
		return err
	}
	return dst.failed(c.copyAsync(s.handle, dst.Ptr, src.Ptr, src.Len))
}

// Close destroys a stream from [Device.NewStream]; work already in it still runs. It does nothing to any other.
func (s Stream) Close() error {
	if s.closed == nil || s.closed.Swap(true) {
		return nil
	}
	return s.device.opened.Load().destroyStream(s.handle)
}

// open returns the context of a live stream of device d.
func (s Stream) open(d *Device) (*primary, error) {
	switch {
	case s.device == nil:
		return nil, errors.New("gpu: no stream given: use Device.NewStream, or Device.Stream(0) for the default")
	case s.device != d:
		return nil, fmt.Errorf("gpu: the stream is on GPU %d, not %d", s.device.ordinal, d.ordinal)
	case s.closed != nil && s.closed.Load():
		return nil, fmt.Errorf("gpu: stream: %w", os.ErrClosed)
	}
	return d.open()
}
