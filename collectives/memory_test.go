//go:build !race

package collectives_test

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// allocated returns the objects and bytes that all goroutines allocate during f.
func allocated(f func()) (objects, bytes uint64) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs, after.TotalAlloc - before.TotalAlloc
}

// steadyCall returns a function that makes a rank's call on shards of so many elements.
// If it were inlined, the calls within that function would not be.
//
//go:noinline
func steadyCall(ctx context.Context, b *ranktest.Bench, m method) func(count int) error {
	rank, counts := b.Comm.Rank(), make([]int, 3)
	return func(count int) error {
		g := b.Group.Using(m.algorithm).On(gpu.Stream{}).Early() // Copies must cost nothing either.
		at := func(first, count int) ibchan.Buffer {
			if m.registered() {
				return ibchan.Registered(b.Window, 2*first, 2*count, ibchan.BFloat16)
			}
			return b.Arena.Buffer(2*first, 2*count, ibchan.BFloat16)
		}
		whole, other, part := at(0, 3*count), at(3*count, 3*count), at(3*count, count)
		counts[0], counts[1], counts[2] = count, count, count
		switch {
		case m.collective == sendRecv:
			return g.SendRecv(ctx, collectives.Send((rank+1)%3, whole), collectives.Recv((rank+2)%3, other))
		case m.collective == plan.AllToAll && m.uneven:
			return g.AllToAllV(ctx, other, whole, counts, counts)
		case m.collective == plan.ReduceScatter && m.uneven:
			return g.ReduceScatterV(ctx, part, whole, counts, collectives.Avg)
		case m.uneven:
			return g.AllGatherV(ctx, whole, part, counts)
		}
		root := count % 3
		switch m.collective {
		case plan.ReduceScatter:
			return g.ReduceScatter(ctx, part, whole, collectives.Avg)
		case plan.AllGather:
			return g.AllGather(ctx, whole, part)
		case plan.AllReduce:
			return g.AllReduce(ctx, other, whole, collectives.Avg)
		case plan.Broadcast:
			return g.Broadcast(ctx, other, whole, root)
		case plan.ReduceToRoot:
			return g.Reduce(ctx, other, whole, collectives.Avg, root)
		case plan.Gather:
			return g.Gather(ctx, whole, part, root)
		case plan.Scatter:
			return g.Scatter(ctx, part, whole, root)
		case plan.AllToAll:
			return g.AllToAll(ctx, other, whole)
		}
		return g.Barrier(ctx)
	}
}

const sendRecv plan.Collective = "sendrecv"

func TestSteadyStateAllocatesNothing(t *testing.T) {
	const calls = 12
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		j := start(t, ranktest.Job{Path: path, Ranks: 3, Config: tiny}, 2*300)
		// The goroutines outlast the measurements, since starting one allocates.
		requests, results := make([]chan func(int) error, 3), make(chan error)
		for i := range requests {
			requests[i] = make(chan func(int) error)
			defer close(requests[i])
			go func() {
				for call := range requests[i] {
					var err error
					for round := 0; round < calls && err == nil; round++ {
						err = call(round % 4 * 100)
					}
					results <- err
				}
			}()
		}
		for _, m := range append(methods(), method{collective: sendRecv}, method{collective: plan.AllToAll, uneven: true}) {
			if !j.serves(m) {
				continue
			}
			var byRank []func(int) error
			for _, b := range j.benches {
				byRank = append(byRank, steadyCall(t.Context(), b, m))
			}
			// The runtime allocates now and then for itself, as when it starts a thread. It can also do so for each
			// wait on a channel, until a processor's cache of 128 waiters is full.
			var counts []uint64
			for len(counts) == 0 || counts[len(counts)-1] > 0 {
				require.Less(t, len(counts), 300, "%v: allocations in each run of %d calls: %v", m, calls, counts)
				objects, _ := allocated(func() {
					for rank, to := range requests {
						to <- byRank[rank]
					}
					require.NoError(t, errors.Join(<-results, <-results, <-results))
				})
				counts = append(counts, objects)
			}
		}
	})
}

func TestMemoryDoesNotGrowWithTheMessage(t *testing.T) {
	// The short message fills every ring.
	const short, long = 256 << 10, 32 << 20
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: 128 << 10}}
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		ranks, call := startCallers(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg}, long)
		run := func(n int) {
			for _, algorithm := range ranks[0].Algorithms() {
				for _, op := range []collectives.Op{collectives.Sum, 0} {
					require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
						return call(t.Context(), r, request{count: n / 4, op: op, algorithm: algorithm})
					})...))
				}
			}
		}
		// The data segment is all private mappings, the buffers among them, touched or not.
		mapped := func() int { return ranktest.MemoryFigure(t, "/proc/self/status", "VmData") }
		threads := func() int { n, _ := runtime.ThreadCreateProfile(nil); return n }

		run(short)
		debug.FreeOSMemory()
		held, mappedBefore, threadsBefore := ranktest.Held(t), mapped(), threads()
		_, heap := allocated(func() { run(long) })
		require.Less(t, heap, uint64(64<<10), "bytes from Go's heap")
		require.Equal(t, held, ranktest.Held(t))
		const threadBytes = 9 << 20
		require.Less(t, mapped()-mappedBefore-(threads()-threadsBefore)*threadBytes, long/4, "bytes newly mapped")
	})
}
