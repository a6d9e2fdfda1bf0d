package cuda

import (
	"fmt"
	"os"
	"sync/atomic"
)

// An Event marks the end of the last kernel that had it as its [Launch]'s Chain.
type Event struct {
	device *Device
	handle atomic.Uint64 // a cuEvent; zero once closed
}

// NewEvent returns an event that has not been recorded.
func (d *Device) NewEvent() (*Event, error) {
	c, err := d.open()
	if err != nil {
		return nil, err
	}
	h, err := c.createEvent()
	if err != nil {
		return nil, fmt.Errorf("gpu: making an event on GPU %d: %w", d.ordinal, err)
	}
	e := &Event{device: d}
	e.handle.Store(uint64(h))
	return e, nil
}

// Done reports whether the work ahead of the event has finished. It is true if the event was never recorded.
func (e *Event) Done() (bool, error) {
	h, err := e.live()
	if err != nil {
		return false, err
	}
	return e.device.opened.Load().queryEvent(h)
}

// Graphs counts the captured graphs that have the event as a [Launch]'s Chain. One counts until some time after it
// has been destroyed and its replays have ended.
func (e *Event) Graphs() int {
	h, err := e.live()
	if err != nil {
		return 0
	}
	return h.graphs()
}

// Close destroys the event without waiting for it. Graphs that hold it must not be replayed afterwards.
func (e *Event) Close() error {
	h := cuEvent(e.handle.Swap(0))
	if h == 0 {
		return nil
	}
	return e.device.opened.Load().destroyEvent(h)
}

func (e *Event) live() (cuEvent, error) {
	h := cuEvent(e.handle.Load())
	if h == 0 {
		return 0, fmt.Errorf("gpu: event: %w", os.ErrClosed)
	}
	return h, nil
}
