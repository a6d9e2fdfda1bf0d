package collectives

import (
	"context"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/quick"
)

// A program makes the same few short calls again and again, on other memory. So each is checked, chosen for and described
// only once, which would otherwise take a third of its time.

// An llRequest is the arguments of a call, without the addresses of its buffers.
type llRequest struct {
	collective    plan.Collective
	dst, src      bufferForm
	root          int
	op            Op
	algorithm     Algorithm
	rules         *loadedRule
	deterministic bool
	// If the buffers overlap, dst starts so far beyond src.
	overlap  bool
	distance uint64
}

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

// requestOf comes before the call's check. It returns the zero request for a call that LL never serves.
func (g *Group) requestOf(c *call) (r llRequest) {
	if c.uneven || c.program != nil {
		return r
	}
	r = llRequest{
		collective: c.collective, dst: formOf(&c.dst), src: formOf(&c.src), root: c.root, op: c.op,
		algorithm: g.algorithm, rules: g.rules, deterministic: g.deterministic, overlap: c.dst.Overlaps(c.src),
	}
	if r.overlap {
		r.distance = address(&c.dst) - address(&c.src)
	}
	return r
}

// A knownCall is a request that has passed all checks and goes by LL, with what follows from it on either kind of memory.
type knownCall struct {
	request llRequest
	shape   plan.Shape
	host    hostLLCall
	gpu     gpuLLCall
}

// knownCalls has each where its request hashes to. The latest takes the place.
type knownCalls [1 << knownBits]knownCall

const knownBits = 5

func (k *knownCalls) place(r *llRequest) *knownCall {
	var d digest
	kind := uint64(len(r.collective))<<24 | uint64(r.algorithm)<<16 | uint64(r.root)<<12 | uint64(r.src.typ)<<4 | uint64(r.op)<<1
	if r.overlap {
		kind++
	}
	d.add(kind<<32 ^ uint64(r.dst.bytes)<<20 ^ uint64(r.src.bytes))
	return &k[d>>(32-knownBits)]
}

// recall returns nil unless a request is known, and the call's buffers can serve it. They are then held.
func (g *Group) recall(r *llRequest, c *call) *knownCall {
	k := g.known.place(r)
	if r.collective == "" || k.request != *r {
		return nil
	}
	c.dropUnused(k.shape)
	// The request says nothing of the addresses, which a GPU needs aligned. Validating the buffers again would slow a short call by 5%.
	if g.gpu != nil && quick.Mod(int(c.dst.Ptr()|c.src.Ptr()), c.src.Type().Size()) != 0 {
		return nil
	}
	if checkMemory(g.comm, &g.held, &c.dst) != nil || checkMemory(g.comm, &g.held, &c.src) != nil {
		return nil
	}
	return k
}

// remember is for a call that has been checked, and for which LL has been chosen.
func (g *Group) remember(r *llRequest, c *call) *knownCall {
	k := g.known.place(r)
	k.request, k.shape = *r, c.shape
	if g.gpu != nil {
		k.gpu = g.gpu.describeLL(c)
	} else {
		k.host.set(c)
	}
	return k
}

func (g *Group) runKnown(ctx context.Context, k *knownCall, c *call) error {
	if g.gpu == nil {
		return g.ended(string(c.collective), g.host.runLL(ctx, &k.host, c))
	}
	return g.enqueueLL(ctx, &k.gpu, c)
}
