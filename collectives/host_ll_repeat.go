package collectives

import (
	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
)

// An llRequest is the arguments of the last call by LL, which have passed all checks. A call that repeats them on other
// memory need not be checked, chosen for or described again, which would take a third of its time.
type llRequest struct {
	collective    plan.Collective
	root          int
	op            Op
	algorithm     Algorithm
	deterministic bool
	dst, src      bufferForm
	// In place, dst starts so far beyond src.
	inPlace  bool
	distance uint64
}

// A bufferForm is a buffer without its address.
type bufferForm struct {
	window *channel.Window
	bytes  int
	typ    ibchan.DataType
	onHost bool
}

func formOf(b *ibchan.Buffer) bufferForm {
	w, _ := b.Window()
	return bufferForm{w, b.Len(), b.Type(), b.Memory() == ibchan.HostMemory}
}

// rememberLL follows the choice of hostLLKernel.
func (g *Group) rememberLL(c *call) {
	g.host.ll.set(c)
	g.host.llRequest = llRequest{
		collective: c.collective, root: c.root, op: c.op, algorithm: g.algorithm, deterministic: g.deterministic,
		dst: formOf(&c.dst), src: formOf(&c.src), inPlace: c.inPlace, distance: address(&c.dst) - address(&c.src),
	}
}

// repeatsLL reports whether an unchecked call repeats the last by LL. If so, it has held the call's buffers.
func (g *Group) repeatsLL(c *call) bool {
	r, shape := &g.host.llRequest, &g.host.ll.shape
	if c.collective != r.collective || c.root != r.root || c.op != r.op || c.uneven || c.program != nil ||
		g.algorithm != r.algorithm || g.deterministic != r.deterministic {
		return false
	}
	hasBoth := shape.Inputs > 0 && shape.Outputs > 0 // A rank may pass anything for a buffer that it lacks.
	if hasBoth && overlap(&c.dst, &c.src) && (!r.inPlace || address(&c.dst)-address(&c.src) != r.distance) {
		return false
	}
	return (shape.Outputs == 0 || formOf(&c.dst) == r.dst && g.held.Add(g.comm, c.dst) == nil) &&
		(shape.Inputs == 0 || formOf(&c.src) == r.src && g.held.Add(g.comm, c.src) == nil)
}
