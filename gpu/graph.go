package gpu

import "github.com/ibchan/ibchan/internal/cuda"

// A Graph is captured work, ready to be replayed.
type Graph cuda.Graph

// Capture returns as a graph, and does not run, all that enqueue puts in the stream, which must not be the default
// one. enqueue must not wait for the stream.
//
// Making a graph can wait for running kernels. Call Capture before launching any that waits for this process.
func (s Stream) Capture(enqueue func() error) (*Graph, error) {
	g, err := cuda.Stream(s).Capture(enqueue)
	return (*Graph)(g), err
}

// Launch enqueues a replay on any stream of the graph's device. It runs behind the graph's earlier replays.
func (g *Graph) Launch(s Stream) error { return (*cuda.Graph)(g).Launch(cuda.Stream(s)) }

// Close destroys the graph. Replays that have been launched still run.
func (g *Graph) Close() error { return (*cuda.Graph)(g).Close() }
