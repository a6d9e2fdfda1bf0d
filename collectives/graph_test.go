package collectives_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var graphPaths = []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP, ranktest.GPUGDATCP}

// capture returns each rank's graph, for the rest of the test.
func (j *job) capture(t *testing.T, enqueue func(b *ranktest.Bench) error) (graphs []*gpu.Graph) {
	t.Helper()
	for _, b := range j.benches {
		graph, err := b.Stream.Capture(func() error { return enqueue(b) })
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, graph.Close()) })
		graphs = append(graphs, graph)
	}
	return graphs
}

func TestGraphsOfEveryCollective(t *testing.T) {
	var trials []ranktest.Trial
	for _, c := range []plan.Collective{
		plan.ReduceScatter, plan.AllGather, plan.AllReduce, plan.Broadcast, plan.ReduceToRoot, plan.Gather, plan.Scatter, plan.AllToAll, plan.Barrier,
	} {
		trial := ranktest.Trial{Collective: c, Type: oracle.Int32, Count: 3001}
		switch c {
		case plan.ReduceScatter, plan.AllReduce, plan.ReduceToRoot:
			trial.Op = oracle.Sum
		case plan.Barrier:
			trial.Count = 0
		}
		for _, trial.Algorithm = range collectives.Algorithms(c) {
			trial.Registered = trial.Algorithm.NeedsRegistered()
			trials = append(trials, trial)
		}
	}
	trials = append(trials,
		ranktest.Trial{Type: oracle.Int32, Counts: []int{7, 3001, 0, 500}},
		ranktest.Trial{Type: oracle.Int32, Counts: []int{3001, 0, 9, 77}, Op: oracle.Sum})

	ranktest.Each(t, append(mixed(ranktest.GPUTCP), graphPaths...), func(t *testing.T, path ranktest.Path) {
		j := start(t, ranktest.Job{Path: path, Ranks: 4, Config: ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: 16 << 10}}}, 4*3001)
		for _, trial := range trials {
			if trial.Algorithm == collectives.RegisteredTwoLevel && slices.Contains(graphPaths[1:], path) {
				continue // It needs the ranks of a host to map each other.
			}
			// The capture is the first call of its kind, and so makes and loads its plan.
			for _, trial.Replays = range []int{2, 0} {
				j.run(t, trial)
			}
		}
	})
}

func int32s(value, count int) []byte {
	return slices.Repeat(oracle.Encode(oracle.Int32, float64(value)), count)
}

// A round is an allreduce, and the exchange of its result in both ways that ranks have.
type round struct {
	*job
	t *testing.T
}

const roundCount = 6000

func (r round) enqueue(b *ranktest.Bench) error {
	ctx, rank, size := r.t.Context(), b.Comm.Rank(), b.Size()
	at := func(i int) ibchan.Buffer { return b.Arena.Buffer(4*i*roundCount, 4*roundCount, ibchan.Int32) }
	parts := slices.Repeat([]int{roundCount / size}, size)
	return errors.Join(
		b.Group.AllReduce(ctx, at(1), at(0), collectives.Sum),
		b.Group.SendRecv(ctx, collectives.Send((rank+1)%size, at(1)), collectives.Recv((rank+size-1)%size, at(2))),
		b.Group.AllToAllV(ctx, at(3), at(2), parts, parts))
}

// play gives rank r the input n+r, has run make the calls, and checks all that they wrote.
func (r round) play(b *ranktest.Bench, n int, run func() error) error {
	size := b.Size()
	b.Arena.Write(0, append(int32s(n+b.Comm.Rank(), roundCount), ranktest.Sentinels(3*4*roundCount)...))
	if err := errors.Join(run(), b.Wait(r.t.Context())); err != nil {
		return err
	}
	return ranktest.CompareBytes(int32s(n*size+size*(size-1)/2, 3*roundCount), b.Arena.Read(4*roundCount, 3*4*roundCount))
}

func TestGraphReplaysWithNewInputALateRankAndEagerCalls(t *testing.T) {
	ranktest.Each(t, graphPaths, func(t *testing.T, path ranktest.Path) {
		r := round{start(t, ranktest.Job{Path: path, Ranks: 3}, 4*roundCount), t}
		graphs := r.capture(t, r.enqueue)
		r.must(t, func(b *ranktest.Bench) (err error) {
			rank := b.Comm.Rank()
			for n := 0; n < 1100 && err == nil; n++ {
				err = r.play(b, n, func() error {
					if n%50 == rank {
						time.Sleep(time.Millisecond)
					}
					// Ranks need not agree on which calls are replays.
					if n%11 == rank {
						return r.enqueue(b)
					}
					return graphs[rank].Launch(b.Stream)
				})
			}
			return err
		})
	})
}

// By then the proxies have parked, and no host call wakes them.
func TestGraphReplaysAfterTenIdleSeconds(t *testing.T) {
	var replays []func(n int)
	for _, path := range []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP, ranktest.GPUGDATCP, ranktest.GPUGDAAssisted} {
		r := round{start(t, ranktest.Job{Path: path, Ranks: 2}, 4*roundCount), t}
		graphs := r.capture(t, r.enqueue)
		replays = append(replays, func(n int) {
			began := time.Now()
			r.must(t, func(b *ranktest.Bench) error {
				return r.play(b, n, func() error { return graphs[b.Comm.Rank()].Launch(b.Stream) })
			})
			t.Logf("replay %d on %s took %v", n, path.Name, time.Since(began))
		})
	}
	// The last first: its proxies have the most to do.
	for n, pause := range []time.Duration{0, 10 * time.Second} {
		time.Sleep(pause)
		for _, replay := range slices.Backward(replays) {
			replay(n)
		}
	}
}

// Two graphs and eager calls take turns on three streams, with no wait between them. They
// share one buffer and the channels, and each doubles it.
func TestGraphsAndCallsOnOtherStreamsStayInOrder(t *testing.T) {
	ranktest.Each(t, graphPaths, func(t *testing.T, path ranktest.Path) {
		for _, processes := range []bool{false, true} {
			t.Run(fmt.Sprint("processes=", processes), func(t *testing.T) {
				ranktest.Run(t, patient(t, ranktest.Job{Path: path, Ranks: 2, Processes: processes}), func(t *testing.T, r ranktest.Rank) {
					const count, rounds = 300_000, 9
					b := r.NewBench(t, 4*count)
					all := b.Arena.Buffer(0, 4*count, ibchan.Int32)
					double := func(g *collectives.Group) error { return g.AllReduce(t.Context(), all, all, collectives.Sum) }
					var streams [2]gpu.Stream
					var graphs [2]*gpu.Graph
					for i, g := range []*collectives.Group{b.Group, b.Group.Early()} {
						var err error
						streams[i], err = r.Device().NewStream()
						require.NoError(t, err)
						graphs[i], err = r.Stream.Capture(func() error { return double(g) })
						require.NoError(t, err)
						defer func() { require.NoError(t, errors.Join(graphs[i].Close(), streams[i].Close())) }()
					}
					b.Arena.Write(0, int32s(1, count))
					r.Barrier(t)
					for range rounds {
						require.NoError(t, errors.Join(graphs[0].Launch(streams[0]), double(b.Group), graphs[1].Launch(streams[1])))
					}
					require.NoError(t, r.Wait(t.Context()))
					ranktest.RequireBytes(t, int32s(1<<(3*rounds), count), b.Arena.Read(0, 4*count), "result")
					r.Barrier(t)
				})
			})
		}
	})
}

func TestGraphThatDiffersFailsEveryRank(t *testing.T) {
	j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, 400)
	barrier := j.capture(t, func(b *ranktest.Bench) error { return b.Group.Barrier(t.Context()) })
	for range 3 {
		j.must(t, func(b *ranktest.Bench) error { return barrier[b.Comm.Rank()].Launch(b.Stream) })
	}
	requireErrors(t, j.calls(t, func(b *ranktest.Bench) error {
		if b.Comm.Rank() == 0 {
			return barrier[0].Launch(b.Stream)
		}
		return b.Call(ranktest.Trial{Type: oracle.Int32, Count: 1})
	}), ibchan.ErrMismatch, "call 4 differs between ranks: collective is ")
}

// Free memory is the GPU's figure, so no other process may be using it.
func TestGraphThatOutlivesItsCommunicatorDoesNoHarm(t *testing.T) {
	ranktest.Each(t, graphPaths, func(t *testing.T, path ranktest.Path) {
		r := round{start(t, ranktest.Job{Path: path, Ranks: 2}, 4*roundCount), t}
		graphs, b := r.capture(t, r.enqueue), r.benches[0]
		free := func() int {
			n, err := b.Device().FreeBytes()
			require.NoError(t, err)
			return n
		}
		before := free()
		require.NoError(t, errors.Join(r.all(func(b *ranktest.Bench) error { return b.Close() })...))
		require.NoError(t, errors.Join(graphs[0].Launch(b.Stream), ranktest.Go(b.Stream.Sync).Next(t)))
		require.LessOrEqual(t, free(), before)

		require.NoError(t, errors.Join(graphs[0].Close(), graphs[1].Close()))
		require.Eventually(t, func() bool { return free() > before }, 5*time.Second, time.Millisecond)
	})
}
