package plan_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
)

func TestBuilderMakesTheSample(t *testing.T) {
	header := *samplePlan()
	header.Ranks = nil
	b := plan.NewBuilder(header, 2)
	b.Group(0) // It gets no step, and so no number.
	recv, send, partial := b.Group(0), b.Group(0), b.Scratch(0)
	recv.Step().Accumulate(partial, plan.Peer(1), plan.In(0))
	got := recv.Step().Get(plan.Out(1), 1, 1)
	recv.Step().Wait(1).Channel(1)
	multicast := send.Step().Multicast(3, plan.In(1))
	send.Step().Reduce(plan.Out(0), partial).Signal(1).After(got).Lag(1)
	b.Want(0, 0, plan.Origin{Rank: 0})
	for chunk, o := range []plan.Origin{{Rank: 1}, {Rank: 1, Chunk: 1}, {Rank: 1}, {Chunk: 1}} {
		b.Want(0, chunk, o)
	}
	g := b.Group(1)
	g.Step().Post(0, plan.In(0))
	g.Step().Put(0, 2, plan.In(0)).Signal(0).Channel(1)
	g.Step().Flush(0).Channel(1)
	g.Step().Wait(0).Lag(1)
	p, err := b.Build()
	require.NoError(t, err)

	multicast.Also(plan.Out(2)).Signal(1)
	b.Want(0, 1, plan.Origin{})
	g.Step()
	assert.Equal(t, samplePlan(), p, "what is built stays as it is")
}

func TestBuilderBarrierKeepsLagAndChannel(t *testing.T) {
	b := plan.NewBuilder(plan.Plan{Name: "late", Collective: plan.Barrier, Channels: 2}, 3)
	for rank := range 3 {
		g := b.Group(rank)
		g.Step().Lag(1)
		g.Barrier(1)
	}
	p, err := b.Build()
	require.NoError(t, err)
	assert.Equal(t, []plan.Step{{Channel: 1, Lag: 1, Signal: []int{2, 0}}, {Channel: 1, Lag: 1, Wait: []int{2, 0}}}, p.Ranks[1].Groups[0][1:])
}

func TestBuilderReportsTheFirstMisuse(t *testing.T) {
	header := plan.Plan{Name: "misused", Collective: plan.Custom, Inputs: 1, Outputs: 1}
	for want, misuse := range map[string]func(*plan.Builder){
		"Group: there is no rank 2 among 2":                  func(b *plan.Builder) { b.Group(2).Barrier(0) },
		"Scratch: there is no rank -1":                       func(b *plan.Builder) { b.Scratch(-1) },
		"Want: there is no rank 7":                           func(b *plan.Builder) { b.Want(7, 0) },
		"rank 1: Want names chunk 1 of an output of 1":       func(b *plan.Builder) { b.Want(1, 1) },
		"rank 1, group 0, step 0: Also must follow a move":   func(b *plan.Builder) { b.Group(1).Step().Also(plan.Out(0)) },
		"rank 0, group 0, step 0: After takes steps":         func(b *plan.Builder) { b.Group(0).Step().After(nil) },
		"rank 1, group 0, step 0: After takes steps":         func(b *plan.Builder) { b.Group(1).Step().After(b.Group(0).Step()) },
		"step 0: After takes steps of the same rank and bui": func(b *plan.Builder) { b.Group(0).Step().After(plan.NewBuilder(header, 2).Group(0).Step()) },
	} {
		b := plan.NewBuilder(header, 2)
		misuse(b)
		b.Scratch(99)
		_, err := b.Build()
		require.ErrorContains(t, err, want)
	}
}

func TestBuilderRefusesBadHeaders(t *testing.T) {
	for want, b := range map[string]*plan.Builder{
		"ranks, not -1":          plan.NewBuilder(plan.Plan{}, -1),
		"ranks, not 2000000":     plan.NewBuilder(plan.Plan{}, 2_000_000),
		"must leave Ranks empty": plan.NewBuilder(*samplePlan(), 2),
		"Want is for custom":     plan.NewBuilder(plan.Plan{Collective: plan.AllGather}, 2),
		"outputs of up to":       plan.NewBuilder(plan.Plan{Collective: plan.Custom, Outputs: math.MaxInt, Chunks: math.MaxInt}, 2),
		"names chunk 0":          plan.NewBuilder(plan.Plan{Collective: plan.Custom, Outputs: math.MinInt + 1, Chunks: 2}, 2),
		"no rank 0 among 0":      new(plan.Builder),
	} {
		b.Want(0, 0)
		b.Group(0).Barrier(0)
		_, err := b.Build()
		require.ErrorContains(t, err, want)
	}
	assert.NotPanics(t, func() {
		new(plan.GroupBuilder).Barrier(0)
		new(plan.GroupBuilder).Step().Also().After(new(plan.StepBuilder))
	})
}

func TestBuildValidates(t *testing.T) {
	b := plan.NewBuilder(plan.Plan{Name: "astray", Collective: plan.AllGather}, 2)
	b.Group(1).Step().Send(5, plan.In(0))
	_, err := b.Build()
	require.ErrorContains(t, err, "rank 1, group 0, step 0")
}
