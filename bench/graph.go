package bench

import (
	"cmp"
	"context"
	"time"
)

// replayed returns a side that captures the calls of run in a graph, runs the batches
// outside it, and then times so many replays. It is for GPU memory.
//
// Making or freeing a graph can wait for any kernel of the process, and that kernel for
// this rank. So all ranks must be at rest as it begins, as they are in a turn.
func (r *runner) replayed(run side, replays int, first ...batch) side {
	m := r.mem.(*gpuMemory)
	return func(ctx context.Context, s shape, n int) (took time.Duration, err error) {
		graph, err := m.capture(ctx, run, batch{s, n})
		if err != nil {
			return 0, err
		}
		defer func() {
			if err != nil {
				r.abort(err) // to end the kernels that wait for this rank
			}
			err = cmp.Or(err, graph.Close())
		}()
		if err := m.stream.Sync(); err != nil { // It uploads the graph.
			return 0, err
		}
		if err := r.barrier(ctx); err != nil {
			return 0, err
		}
		if _, err := run.all(ctx, first); err != nil {
			return 0, err
		}
		took, err = m.time(ctx, func() (err error) {
			for i := 0; i < replays && err == nil; i++ {
				err = graph.Launch(m.stream)
			}
			return err
		})
		if err != nil {
			return 0, err
		}
		return took, r.barrier(ctx)
	}
}
