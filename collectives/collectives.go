package collectives

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
)

// ReduceScatter reduces all ranks' src, element by element, and leaves the
// rank'th part of the result in dst. src is Size times as long as dst. In place,
// dst is that part of src.
func (g *Group) ReduceScatter(ctx context.Context, dst, src ibchan.Buffer, op Op) error {
	return g.run(ctx, &call{collective: plan.ReduceScatter, dst: dst, src: src, op: op})
}

// ReduceScatterV is ReduceScatter with uneven parts: rank r gets counts[r]
// elements. All ranks give the same counts.
func (g *Group) ReduceScatterV(ctx context.Context, dst, src ibchan.Buffer, counts []int, op Op) error {
	return g.run(ctx, &call{collective: plan.ReduceScatter, dst: dst, src: src, op: op, uneven: true, counts: counts})
}

// AllGather fills dst with all ranks' src, in rank order. dst is Size times as
// long as src. In place, src is the rank'th part of dst.
func (g *Group) AllGather(ctx context.Context, dst, src ibchan.Buffer) error {
	return g.run(ctx, &call{collective: plan.AllGather, dst: dst, src: src})
}

// AllGatherV is AllGather with uneven parts: rank r gives counts[r] elements. All
// ranks give the same counts.
func (g *Group) AllGatherV(ctx context.Context, dst, src ibchan.Buffer, counts []int) error {
	return g.run(ctx, &call{collective: plan.AllGather, dst: dst, src: src, uneven: true, counts: counts})
}

// AllReduce reduces all ranks' src, element by element, into every rank's dst. In
// place, they are the same.
func (g *Group) AllReduce(ctx context.Context, dst, src ibchan.Buffer, op Op) error {
	return g.run(ctx, &call{collective: plan.AllReduce, dst: dst, src: src, op: op})
}

// Broadcast copies root's src to every rank's dst. In place, they are the same.
func (g *Group) Broadcast(ctx context.Context, dst, src ibchan.Buffer, root int) error {
	return g.run(ctx, &call{collective: plan.Broadcast, dst: dst, src: src, root: root})
}

// Reduce reduces all ranks' src, element by element, into root's dst. In place,
// they are the same.
func (g *Group) Reduce(ctx context.Context, dst, src ibchan.Buffer, op Op, root int) error {
	return g.run(ctx, &call{collective: plan.ReduceToRoot, dst: dst, src: src, op: op, root: root})
}

// Gather fills root's dst with all ranks' src, in rank order. In place, src is the
// root'th part of dst.
func (g *Group) Gather(ctx context.Context, dst, src ibchan.Buffer, root int) error {
	return g.run(ctx, &call{collective: plan.Gather, dst: dst, src: src, root: root})
}

// Scatter copies the rank'th part of root's src to each rank's dst. In place, dst
// is the root'th part of src.
func (g *Group) Scatter(ctx context.Context, dst, src ibchan.Buffer, root int) error {
	return g.run(ctx, &call{collective: plan.Scatter, dst: dst, src: src, root: root})
}

// AllToAll copies part j of rank i's src to part i of rank j's dst. In place, they
// are the same.
func (g *Group) AllToAll(ctx context.Context, dst, src ibchan.Buffer) error {
	return g.run(ctx, &call{collective: plan.AllToAll, dst: dst, src: src})
}

// Barrier ends on no rank before it has begun on all. On GPU memory that holds
// for its kernel, and so orders the streams.
func (g *Group) Barrier(ctx context.Context) error {
	return g.run(ctx, &call{collective: plan.Barrier})
}

// Run runs a program that this group or a copy of it has loaded. The buffers are
// as its collective wants them, and op matters only if it reduces.
func (g *Group) Run(ctx context.Context, p *Program, dst, src ibchan.Buffer, op Op) error {
	if !g.made() {
		return errNoGroup
	}
	if p == nil || p.owner != g.engine {
		return g.invalid(string(plan.Custom), errors.New("the program was not loaded by this group"))
	}
	return g.run(ctx, &call{collective: p.collective, program: p, dst: dst, src: src, op: op, root: p.root})
}
