package cuda

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
)

// Graph is behind gpu.Graph.
type Graph struct {
	device *Device
	handle atomic.Uint64 // a cuGraph; zero once closed
}

// Capture is behind gpu.Stream.Capture.
func (s Stream) Capture(enqueue func() error) (*Graph, error) {
	c, err := s.open(s.device)
	if err != nil {
		return nil, err
	}
	if enqueue == nil {
		return nil, errors.New("gpu: there is nothing to capture")
	}
	if err := c.beginCapture(s.handle); err != nil {
		return nil, fmt.Errorf("gpu: beginning a capture: %w", err)
	}
	if err := enqueue(); err != nil {
		_, _ = c.endCapture(s.handle, false) // Its error would only follow from this one.
		return nil, err
	}
	h, err := c.endCapture(s.handle, true)
	if err != nil {
		return nil, fmt.Errorf("gpu: ending a capture: %w", err)
	}
	g := &Graph{device: s.device}
	g.handle.Store(uint64(h))
	return g, nil
}

// Launch is behind gpu.Graph.Launch.
func (g *Graph) Launch(s Stream) error {
	h := cuGraph(g.handle.Load())
	if h == 0 {
		return fmt.Errorf("gpu: graph: %w", os.ErrClosed)
	}
	c, err := s.open(g.device)
	if err != nil {
		return err
	}
	return c.launchGraph(h, s.handle)
}

// Close is behind gpu.Graph.Close.
func (g *Graph) Close() error {
	h := cuGraph(g.handle.Swap(0))
	if h == 0 {
		return nil
	}
	return g.device.opened.Load().destroyGraph(h)
}
