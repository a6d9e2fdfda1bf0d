package docstest

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func sumOnGPU(ctx context.Context, comm *ibchan.Comm, group *collectives.Group, handle gpu.StreamHandle, ptr gpu.Ptr, count int) error {
	stream, grads := comm.Device().Stream(handle), ibchan.GPU[float32](ptr, count) // your stream and your memory
	if err := group.On(stream).AllReduce(ctx, grads, grads, collectives.Sum); err != nil {
		return err
	}
	return comm.Wait(ctx)
}

func replay(ctx context.Context, comm *ibchan.Comm, group *collectives.Group, stream gpu.Stream, grads ibchan.Buffer, steps int) error {
	graph, err := stream.Capture(func() error { return group.On(stream).AllReduce(ctx, grads, grads, collectives.Sum) })
	if err != nil {
		return err
	}
	for step := 0; step < steps && err == nil; step++ {
		err = graph.Launch(stream)
	}
	return errors.Join(err, comm.Wait(ctx), graph.Close()) // Wait covers replays too.
}

func sumEach(ctx context.Context, group *collectives.Group, stream gpu.Stream, tensors ...ibchan.Buffer) error {
	return group.On(stream).Batch(ctx, func(g *collectives.Group) (err error) {
		for i := 0; i < len(tensors) && err == nil; i++ {
			err = g.AllReduce(ctx, tensors[i], tensors[i], collectives.Sum)
		}
		return err
	})
}

// The ranks are processes, so that one's graph and memory wait for no other's kernel.
func TestSumAndReplayOnGPU(t *testing.T) {
	ranktest.Run(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2, Processes: true}, func(t *testing.T, r ranktest.Rank) {
		const count = 1000
		all := func(v float32) []byte { return ibchan.Host(slices.Repeat([]float32{v}, count)).Bytes() }
		group, err := collectives.New(r.Comm)
		require.NoError(t, err)
		memory, err := r.Device().Alloc(4 * count)
		require.NoError(t, err)
		require.NoError(t, memory.Write(all(float32(r.Rank()+1))))

		require.NoError(t, sumOnGPU(t.Context(), r.Comm, group, r.Stream.Handle(), memory.Ptr, count))
		grads := ibchan.GPU[float32](memory.Ptr, count)
		require.NoError(t, sumEach(t.Context(), group, r.Stream, grads.Slice(0, 300), grads.Slice(300, count-300)))
		require.NoError(t, replay(t.Context(), r.Comm, group, r.Stream, grads, 2))
		got := make([]byte, 4*count)
		require.NoError(t, memory.Read(got))
		require.NoError(t, memory.Close())
		require.Equal(t, all((1+2)*2*2*2), got)
	})
}
