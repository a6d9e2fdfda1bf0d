package ibchan_test

import (
	"cmp"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/trace"
)

// A tracedCall is a call and the event that each rank must get for it.
type tracedCall struct {
	run      func(b *ranktest.Bench) error
	want     trace.Call
	channels int
	// empty says that it sends no bytes, and reducers which ranks reduce.
	empty    bool
	reducers []int
}

// namesOf returns what a call's event says of its arguments.
func namesOf(c trace.Call) trace.Call {
	return trace.Call{Collective: c.Collective, Algorithm: c.Algorithm, Type: c.Type, Op: c.Op, Count: c.Count}
}

// tracedTrial has shards of so many bytes, and sums on the reducers.
func tracedTrial(c plan.Collective, a collectives.Algorithm, bytes, channels int, reducers ...int) tracedCall {
	trial := ranktest.Trial{Collective: c, Algorithm: a, Type: oracle.Float32, Count: bytes / 4}
	if reducers != nil {
		trial.Op = oracle.Sum
	}
	return tracedCall{
		run:      func(b *ranktest.Bench) error { return b.Try(trial) },
		want:     trace.Call{Collective: string(c), Algorithm: a.String(), Type: "float32", Op: string(trial.Op), Count: trial.Count},
		channels: channels, empty: bytes == 0, reducers: reducers,
	}
}

// stripedAllGather sends each half of a shard on a channel of its own.
func stripedAllGather(t *testing.T, ranks int) *plan.Plan {
	b := plan.NewBuilder(plan.Plan{Name: "striped", Collective: plan.AllGather, Chunks: 2, Channels: 2}, ranks)
	for rank := range ranks {
		send, recv := b.Group(rank), b.Group(rank)
		for half := range 2 {
			out, in := send.Step().Channel(half).Copy(plan.Out(2*rank+half), plan.In(half)), recv.Step().Channel(half)
			for peer := range ranks {
				if peer != rank {
					out.Also(plan.Peer(peer))
					in.Recv(plan.Out(2*peer+half), peer)
				}
			}
		}
	}
	p, err := b.Build()
	require.NoError(t, err)
	return p
}

// sendAhead sends n bytes to the rank so far ahead, and checks those that come.
func sendAhead(t *testing.T, b *ranktest.Bench, distance, n int) error {
	rank := b.Comm.Rank()
	to, from := (rank+distance)%b.Size(), (rank+b.Size()-distance)%b.Size()
	b.Arena.WritePattern(0, n, ranktest.PatternOf(rank), 0)
	b.Arena.WriteSentinels(n, n)
	err := b.Group.SendRecv(t.Context(),
		collectives.Send(to, b.Arena.Buffer(0, n, ibchan.Uint8)), collectives.Recv(from, b.Arena.Buffer(n, n, ibchan.Uint8)))
	if err = cmp.Or(err, b.Wait(t.Context())); err != nil {
		return err
	}
	return ranktest.CompareBytes(ranktest.PatternOf(from).Bytes(n), b.Arena.Read(n, n))
}

func tracedCalls(t *testing.T, j *profiledJob) []tracedCall {
	const slot, direct, ring = eventSlotBytes, collectives.Direct, collectives.Ring
	striped, programs := stripedAllGather(t, 3), make([]*collectives.Program, 3)
	j.each(func(b *ranktest.Bench) (err error) {
		programs[b.Comm.Rank()], err = b.Group.Load(t.Context(), striped)
		return err
	})
	loaded := func(bytes, channels int) tracedCall {
		return tracedCall{
			run: func(b *ranktest.Bench) error {
				return b.Try(ranktest.Trial{Program: programs[b.Comm.Rank()], Count: bytes})
			},
			want: trace.Call{Collective: "all_gather", Algorithm: "striped", Type: "uint8", Count: bytes}, channels: channels,
		}
	}
	sendRecv := func(distance, bytes, channels int) tracedCall {
		return tracedCall{
			run:  func(b *ranktest.Bench) error { return sendAhead(t, b, distance, bytes) },
			want: trace.Call{Collective: "sendrecv"}, channels: channels, empty: distance == 0,
		}
	}
	calls := []tracedCall{
		tracedTrial(plan.ReduceScatter, direct, 3*slot, 3, 0, 1, 2),
		tracedTrial(plan.AllGather, direct, 4, 1),
		tracedTrial(plan.AllGather, direct, 9*slot+4, 4),
		tracedTrial(plan.AllGather, direct, 0, 1),
		tracedTrial(plan.ReduceScatter, ring, slot+4, 2, 0, 1, 2),
		tracedTrial(plan.AllGather, ring, 3*slot, 3),
		tracedTrial(plan.AllGather, ring, 0, 1),
		tracedTrial(plan.AllReduce, collectives.OneShot, 5*slot, 4, 0, 1, 2),
		tracedTrial(plan.AllReduce, collectives.TwoShot, 3*2*slot, 2, 0, 1, 2),
		tracedTrial(plan.Broadcast, collectives.Tree, 2*slot, 2),
		tracedTrial(plan.ReduceToRoot, direct, 3*slot, 3, 0),
		tracedTrial(plan.Gather, direct, slot, 1),
		tracedTrial(plan.Scatter, direct, 4*slot, 4),
		tracedTrial(plan.AllToAll, direct, 2*slot, 2),
		loaded(2*slot, 2),
		loaded(2*3*slot, 4),
		sendRecv(1, 16, 1),
		sendRecv(2, 2*slot+16, 3),
		{
			run:  func(b *ranktest.Bench) error { return cmp.Or(b.Group.Barrier(t.Context()), b.Wait(t.Context())) },
			want: trace.Call{Collective: "barrier", Algorithm: "direct", Type: "uint8"}, channels: 1, empty: true,
		},
		{
			run: func(b *ranktest.Bench) error {
				const n = 2*slot + 32
				sent, received := []int{16, 16, 16}, []int{16, 16, 16}
				sent[(b.Comm.Rank()+1)%3], received[(b.Comm.Rank()+2)%3] = 2*slot, 2*slot
				err := b.Group.AllToAllV(t.Context(), b.Arena.Buffer(0, n, ibchan.Uint8), b.Arena.Buffer(n, n, ibchan.Uint8), received, sent)
				return cmp.Or(err, b.Wait(t.Context()))
			},
			want: trace.Call{Collective: "alltoallv", Algorithm: "direct", Type: "uint8"}, channels: 2,
		},
	}
	if j.ranks[0].Device() == nil {
		calls = append(calls, sendRecv(0, 3*slot, 1)) // A GPU shares even this copy among blocks.
	}
	return calls
}

// bytesByChannel sums what all ranks have sent.
func bytesByChannel(t *testing.T, ranks []ranktest.Rank) (sums [eventChannels]uint64) {
	for _, r := range ranks {
		for _, c := range counters(t, r).Channels {
			if c.Channel >= 0 {
				sums[c.Channel] += c.Bytes
			}
		}
	}
	return sums
}

func TestEventsOfEachCall(t *testing.T) {
	ranktest.Each(t, eventPaths, func(t *testing.T, path ranktest.Path) {
		j := startProfiled(t, path, 3)
		for i, c := range tracedCalls(t, j) {
			sent, before := bytesByChannel(t, j.ranks), time.Now()
			j.each(c.run)
			after := time.Now()
			// A call with a root need not start at channel 0.
			used := 0
			for ch, now := range bytesByChannel(t, j.ranks) {
				if now > sent[ch] {
					used++
				}
			}
			require.True(t, used == c.channels && !c.empty || used == 0 && c.empty, "bytes on %d channels in %+v", used, c.want)
			j.flush()
			for rank := range j.ranks {
				calls := j.logOf(rank).calls
				require.Len(t, calls, i+1, "after %+v", c.want)
				got := calls[i]
				require.Equal(t, c.want, namesOf(got))
				require.EqualValues(t, i+1, got.Number)
				require.False(t, got.Failed, "%+v", got)
				j.requireTimed(got, c.channels, before, after)
				for _, ch := range got.Channels {
					require.Equal(t, slices.Contains(c.reducers, rank), ch.Reducing > 0, "%+v", got)
					require.True(t, c.empty || ch.Reducing > 0 || ch.Copying > 0, "%+v", got)
				}
			}
		}
		for _, r := range j.ranks {
			require.Zero(t, counters(t, r).DroppedEvents)
			path.CheckCounters(t, r.Comm)
		}
	})
}

// settledPosts returns a rank's posts once each descriptor has its event, and the counters then.
func (j *profiledJob) settledPosts(rank int) (posts []trace.Post, n ibchan.Counters) {
	pollUntil(j.t, "an event for each descriptor", func() bool {
		j.flush()
		posts, n = j.logOf(rank).posts, counters(j.t, j.ranks[rank])
		return uint64(len(posts)) == n.Descriptors
	})
	return posts, n
}

func TestEventsOfProxies(t *testing.T) {
	ranktest.Each(t, slices.Concat(ranktest.HostPaths, eventGPUPaths[:2]), func(t *testing.T, path ranktest.Path) {
		j := startProfiled(t, path, 2)
		probes, _ := j.settledPosts(0) // Connect's
		before := time.Now()
		j.run(ranktest.Trial{Count: 5*eventSlotBytes + 100})
		if path.Transport != ibchan.IBRC {
			posts, _ := j.settledPosts(0)
			require.Empty(t, posts)
			return
		}
		// Six slots, a credit for each that came, and the call's fingerprint.
		var posts []trace.Post
		var n ibchan.Counters
		pollUntil(t, "13 posts", func() bool {
			posts, n = j.settledPosts(0)
			return len(posts) >= len(probes)+13
		})
		sizes := make(map[int][]int)
		for _, p := range posts[len(probes):] {
			require.Equal(t, 1, p.Peer)
			require.WithinRange(t, p.Start, before, p.Stop)
			require.WithinRange(t, p.Stop, p.Start.Add(1), time.Now())
			sizes[p.Channel] = append(sizes[p.Channel], p.Bytes)
			slices.Sort(sizes[p.Channel])
		}
		const slot, fingerprint = eventSlotBytes, 56
		require.Equal(t, map[int][]int{-1: {fingerprint}, 0: {0, 0, slot, slot}, 1: {0, 0, 100, slot}, 2: {0, slot}, 3: {0, slot}}, sizes)
		for ch, want := range []uint64{2 * slot, slot + 100, slot, slot} {
			require.Equal(t, want, n.Channels[1+ch].Bytes)
		}
	})
}

// stuckCall starts an allgather of three channels on rank 0 alone, and returns once that has
// sent all it can and is waiting.
func (j *profiledJob) stuckCall() (ranktest.Trial, ranktest.Calls) {
	trial := ranktest.Trial{Type: oracle.Uint8, Count: 3 * eventSlotBytes}
	was := counters(j.t, j.ranks[0])
	call := ranktest.Go(func() error { return j.benches[0].Call(trial) })
	pollUntil(j.t, "the call to stall", func() bool {
		n := counters(j.t, j.ranks[0])
		var posts, stalls uint64
		for i, c := range n.Channels {
			posts, stalls = posts+c.Posts-was.Channels[i].Posts, stalls+c.Stalls-was.Channels[i].Stalls
		}
		return posts == 3 && stalls > 0 && (j.ranks[0].Device() == nil || n.Blocks == was.Blocks+3)
	})
	return trial, call
}

func TestEventsShowALatePeerAsWaiting(t *testing.T) {
	ranktest.Each(t, fewEventPaths, func(t *testing.T, path ranktest.Path) {
		const delay = 30 * time.Millisecond
		j, before := startProfiled(t, path, 2), time.Now()
		trial, early := j.stuckCall()
		time.Sleep(delay)
		late := time.Now()
		require.NoError(t, errors.Join(j.benches[1].Call(trial), early.Next(t)))
		after := time.Now()
		j.flush()
		for rank, began := range []time.Time{before, late} {
			require.Len(t, j.logOf(rank).calls, 1)
			j.requireTimed(j.logOf(rank).calls[0], 3, began, after)
		}
		for _, c := range j.logOf(0).calls[0].Channels {
			require.Greater(t, c.Waiting, delay*9/10)
		}
	})
}

func TestEventsOfAnAbortedCall(t *testing.T) {
	ranktest.Each(t, eventPaths, func(t *testing.T, path ranktest.Path) {
		j := startProfiled(t, path, 2)
		j.run(ranktest.Trial{Count: 1})
		before := time.Now()
		trial, call := j.stuckCall()
		j.flush()
		require.Len(t, j.logOf(0).calls, 1)
		aborted := time.Now()
		j.ranks[1].Abort(errors.New("given up"))
		ranktest.RequireError(t, call.Next(t), ibchan.ErrAborted, "given up")
		after := time.Now()
		j.flush()

		require.Len(t, j.logOf(1).calls, 1)
		calls := j.logOf(0).calls
		require.Len(t, calls, 2)
		require.Equal(t, []bool{false, true}, []bool{calls[0].Failed, calls[1].Failed})
		require.Equal(t, trial.Count, calls[1].Count)
		j.requireTimed(calls[1], 3, before, after)
		for _, c := range calls[1].Channels {
			require.WithinRange(t, aborted, c.Start.Add(-j.slack), c.Stop.Add(j.slack))
		}
	})
}

func TestEventsOfGraphReplays(t *testing.T) {
	ranktest.Each(t, eventGPUPaths, func(t *testing.T, path ranktest.Path) {
		const slot = eventSlotBytes
		j, ctx := startProfiled(t, path, 2), t.Context()
		gather := func(b *ranktest.Bench, n int) error {
			return b.Group.AllGather(ctx, b.Arena.Buffer(0, 2*n, ibchan.Uint8), b.Arena.Buffer(2*n, n, ibchan.Uint8))
		}
		sum := func(b *ranktest.Bench, n int) error {
			return b.Group.AllReduce(ctx, b.Arena.Buffer(0, n, ibchan.Uint8), b.Arena.Buffer(n, n, ibchan.Uint8), collectives.Sum)
		}
		before := time.Now()
		j.each(func(b *ranktest.Bench) error { return errors.Join(gather(b, 16), sum(b, 32), b.Wait(ctx)) })
		var replays []func() error
		for _, b := range j.benches {
			graph, err := b.Stream.Capture(func() error { return errors.Join(gather(b, 2*slot), sum(b, 3*slot)) })
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, graph.Close()) })
			replays = append(replays, func() error { return graph.Launch(b.Stream) })
		}
		j.flush()
		require.Len(t, j.logOf(0).calls, 2, "a capture is no call")
		j.each(func(b *ranktest.Bench) error {
			replay := replays[b.Comm.Rank()]
			return errors.Join(replay(), gather(b, 4*slot), replay(), replay(), b.Wait(ctx))
		})
		after := time.Now()
		j.flush()

		counts := []int{16, 32, 2 * slot, 3 * slot, 4 * slot, 2 * slot, 3 * slot, 2 * slot, 3 * slot}
		for rank := range j.ranks {
			calls, previous := j.logOf(rank).calls, before
			require.Len(t, calls, len(counts))
			for i, call := range calls {
				require.EqualValues(t, i+1, call.Number)
				require.Equal(t, counts[i], call.Count)
				require.Equal(t, counts[i] == 32 || counts[i] == 3*slot, call.Collective == "all_reduce", "%+v", call)
				j.requireTimed(call, max(counts[i]/slot, 1), previous, after)
				previous = call.Stop
			}
		}
	})
}
