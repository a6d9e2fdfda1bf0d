package collectives_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestBothEndsFindAFanout(t *testing.T) {
	builtin := func(name string) *plan.Plan {
		p, err := plan.Builtin(name, plan.Job{Ranks: 4, Root: 3})
		require.NoError(t, err)
		return p
	}
	// Rank 0 sends rank 1 a slot of its own before the first fanout, and has a second.
	uneven := userPlan{header: plan.Plan{Name: "uneven", Collective: plan.Custom, Inputs: 2, Outputs: 3}, steps: func(b *plan.Builder, rank int, _ []int) {
		g := b.Group(rank)
		if rank == 0 {
			g.Step().Send(1, plan.In(0))
			g.Step().Send(1, plan.In(1)).Also(plan.Peer(2))
			g.Step().Send(1, plan.In(0)).Also(plan.Peer(2))
			return
		}
		for chunk := range 4 - rank {
			g.Step().Recv(plan.Out(chunk), 0)
		}
	}}.build(t)
	// A slot of two chunks has no room in the ring.
	twoChunks := userPlan{header: plan.Plan{Name: "two", Collective: plan.Broadcast, Chunks: 2}, steps: func(b *plan.Builder, rank int, _ []int) {
		s := b.Group(rank).Step()
		for chunk := range 2 {
			if rank == 0 {
				s.Copy(plan.Out(chunk), plan.In(chunk)).Also(plan.Peer(1), plan.Peer(2))
			} else {
				s.Recv(plan.Out(chunk), 0)
			}
		}
	}}.build(t)

	for _, c := range []struct {
		plan *plan.Plan
		rank int
		// want has, by the ring's rank, the step that uses it.
		want map[int]plan.Ref
	}{
		{builtin("all_reduce/two_shot"), 1, map[int]plan.Ref{0: {Group: 1, Step: 1}, 1: {Group: 0, Step: 1}, 2: {Group: 1, Step: 1}, 3: {Group: 1, Step: 1}}},
		{builtin("broadcast/two_shot"), 0, map[int]plan.Ref{0: {}, 1: {Group: 1}, 2: {Group: 1}}},
		{builtin("broadcast/two_shot"), 3, map[int]plan.Ref{}},
		{builtin("alltoall/direct"), 0, map[int]plan.Ref{}},
		{uneven, 0, map[int]plan.Ref{0: {Step: 1}}},
		{uneven, 1, map[int]plan.Ref{0: {Step: 1}}},
		{uneven, 2, map[int]plan.Ref{0: {Step: 0}}},
		{twoChunks, 0, map[int]plan.Ref{}},
		{twoChunks, 1, map[int]plan.Ref{}},
	} {
		require.Equal(t, c.want, collectives.FanoutsOf(c.plan, c.rank), "rank %d of %s", c.rank, c.plan.Name)
	}
}

func fanoutRings(r ranktest.Rank) []uint64 { return private.Of(r.Comm).Network().FanoutRings }

// fanoutRing returns the first bytes of an owner's rings, as r maps them.
func fanoutRing(r ranktest.Rank, owner, n int) gpu.Span {
	return gpu.Span{Device: r.Device(), Ptr: gpu.Ptr(fanoutRings(r)[owner]), Len: n}
}

func TestAllRanksMapEachOthersFanoutRingsOnTheStandIn(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3}) {
		return
	}
	require.Nil(t, fanoutRings(ranktest.Start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2})[0]), "a pair has no use for them")
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 3})
	for owner, r := range ranks {
		want := ranktest.PatternOf(owner).Bytes(64)
		require.NoError(t, fanoutRing(r, owner, len(want)).Write(want))
		for _, reader := range ranks {
			got := ranktest.Sentinels(len(want))
			require.NoError(t, fanoutRing(reader, owner, len(want)).Read(got))
			require.Equal(t, want, got)
		}
	}
}

func TestNoFanoutRingsOverPCIeOnTheStandIn(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3, NoNVLink: true}) {
		return
	}
	t.Setenv("NCCL_P2P_LEVEL", "SYS")
	for _, r := range ranktest.Start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 3}) {
		require.True(t, r.Topology().Mapped)
		require.Nil(t, fanoutRings(r))
	}
}

func TestLongCallsGoThroughTheFanoutRings(t *testing.T) {
	const shardBytes = 50_000
	for _, ranks := range []int{4, 7} {
		t.Run(fmt.Sprint("gpu-", ranks), func(t *testing.T) {
			j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: ranks, Config: tiny}, shardBytes)
			ring := fanoutRing(j.ranks[1], 1, tiny.Geometry.Channels*tiny.Geometry.ChannelBytes)
			for _, trial := range []ranktest.Trial{
				{Collective: plan.AllGather, Count: shardBytes - 1},
				{Collective: plan.Broadcast, Count: shardBytes - 1, Root: 2, Algorithm: collectives.TwoShot},
				{Collective: plan.AllReduce, Count: shardBytes/4 - 1, Op: oracle.Sum, Type: oracle.Float32, Algorithm: collectives.TwoShot},
			} {
				require.NoError(t, ring.Write(ranktest.Sentinels(ring.Len)))
				j.run(t, trial)
				got := ranktest.Sentinels(ring.Len)
				require.NoError(t, ring.Read(got))
				for word := range slices.Chunk(got, 16) {
					require.NotEqual(t, ranktest.Sentinels(16), word, "%v left a part of the ring unused", trial)
				}
			}
		})
	}
}

// The root ends each call while rank 1 has yet to load the tile, and the next call has the same slot of the ring.
func TestFanoutWaitsForTheReadersOfTheCallBefore(t *testing.T) {
	const calls, shardBytes, delaySteps = 6, 256, 200
	slowReader := userPlan{header: plan.Plan{Name: "slow-reader", Collective: plan.Broadcast}, steps: func(b *plan.Builder, rank int, _ []int) {
		g := b.Group(rank)
		if rank == 0 {
			g.Step().Copy(plan.Out(0), plan.In(0)).Also(plan.Peer(1), plan.Peer(2))
			return
		}
		if rank == 1 {
			other := b.Group(rank)
			for last, i := g.Step(), 0; i < delaySteps; i++ {
				last = g.Step().After(other.Step().After(last))
			}
		}
		g.Step().Recv(plan.Out(0), 0)
	}}
	j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: planRanks}, 4*calls*shardBytes)
	require.NotNil(t, fanoutRings(j.ranks[0]))
	programs := j.load(t, slowReader.build(t))
	j.must(t, func(b *ranktest.Bench) error {
		trial := ranktest.Trial{Collective: plan.Broadcast, Count: shardBytes, Program: programs[b.Comm.Rank()]}
		return b.TryBatch(slices.Repeat([]ranktest.Trial{trial}, calls)...)
	})
}
