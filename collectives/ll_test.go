package collectives_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

var llMethods = []method{
	{plan.ReduceScatter, collectives.Direct, false},
	{plan.AllGather, collectives.Direct, false},
	{plan.AllReduce, collectives.OneShot, false},
	{plan.AllReduce, collectives.TwoShot, false},
	{plan.Broadcast, collectives.Direct, false},
	{plan.Broadcast, collectives.TwoShot, false},
	{plan.ReduceToRoot, collectives.Direct, false},
	{plan.ReduceToRoot, collectives.TwoShot, false},
	{plan.Gather, collectives.Direct, false},
	{plan.Scatter, collectives.Direct, false},
	{plan.AllToAll, collectives.Direct, false},
}

// Sizes go up and down, so that an LL packet is used again long after it last was. A full ring
// waits meanwhile, so a call that took a slot would hang.
func TestShortCallsUseLL(t *testing.T) {
	const longest = 100<<10 + 8 // more than the LL packets of 8 blocks hold at once
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 8, ChannelBytes: 64 << 10}}
	for _, ranks := range []int{2, 3, 8} {
		t.Run(fmt.Sprint("gpu-nvl-", ranks), func(t *testing.T) {
			j, ring := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: ranks, Config: cfg}, longest), cfg.Geometry.ChannelBytes
			sender, receiver := ranktest.Players(t, j.ranks, 0, 1, 0, ring)
			require.NoError(t, sender.Play(ranktest.Step{Verb: ranktest.Send, Bytes: ring}))
			d := dealer{ranks: ranks}
			for _, m := range llMethods {
				for _, n := range []int{8, longest, 504, 512, 520, 8, 8, 40 << 10, 8200, 24} {
					j.run(t, d.deal(m, bytesOf(n)))
				}
			}
			for _, typ := range oracle.Types {
				for _, op := range oracle.Ops {
					j.run(t, ranktest.Trial{Algorithm: collectives.Direct, Type: typ, Op: op, Count: 601})
				}
			}
			require.NoError(t, receiver.Play(ranktest.Step{Verb: ranktest.Recv, Bytes: ring}))
			receiver.Window.RequirePattern(0, ring, ranktest.PatternOf(1), 0)
		})
	}
}

// Calls that skip different peers follow each other, so each pair's packets have a history of their own.
func TestLLCallsInAnyOrder(t *testing.T) {
	const longest = 600 << 10 // more than all LL packets hold at once
	for _, ranks := range []int{1, 2, 4, 5} {
		t.Run(fmt.Sprint("gpu-nvl-", ranks), func(t *testing.T) {
			j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: ranks}, longest)
			d, random := dealer{ranks: ranks}, rand.New(rand.NewPCG(1, uint64(ranks)))
			for i := range 60 {
				n := 8 + random.IntN(20<<10)
				if i%20 == 10 {
					n = longest
				}
				j.run(t, d.deal(llMethods[random.IntN(len(llMethods))], bytesOf(n)))
			}
		})
	}
}

// These would use LL if there were fewer ranks.
func TestShortCallsOfNineRanks(t *testing.T) {
	sweep(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 9, Config: tiny}, 9*longBytes, llMethods, trialsOfAllSizes)
}
