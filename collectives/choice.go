package collectives

import (
	"context"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
)

// AlgorithmFor returns the algorithm that the group would run for a collective on
// these buffers, as rank 0 passes them with itself as the root or any rank passes
// them if there is none. A reduction is taken to be a Sum. If this rank's buffers are
// registered, or its stream is capturing, the same is taken to hold for all ranks.
// It returns [Auto] if the plan of a [Rule] would run.
func (g *Group) AlgorithmFor(collective plan.Collective, dst, src ibchan.Buffer) (Algorithm, error) {
	c := call{collective: collective, dst: dst, src: src}
	err := g.dryRun(&c)
	return c.algorithm, err
}

// ProtocolFor returns the protocol of the call that [Group.AlgorithmFor] describes.
func (g *Group) ProtocolFor(collective plan.Collective, dst, src ibchan.Buffer) (channel.Protocol, error) {
	c := call{collective: collective, dst: dst, src: src}
	if err := g.dryRun(&c); err != nil {
		return 0, err
	}
	return c.protocol(), nil
}

// dryRun checks a call and chooses for it, without waiting for one that is running.
func (g *Group) dryRun(c *call) error {
	if !g.made() {
		return errNoGroup
	}
	c.op, c.root = Sum, g.comm.Rank()
	var held holder
	defer held.release()
	err := c.check(g.comm, &held)
	if c.entry == nil {
		err = fmt.Errorf("there is no built-in collective %q", c.collective)
	}
	if err == nil {
		err = g.choose(c)
	}
	if err != nil {
		return g.invalid(string(c.collective), err)
	}
	if !g.canOffer(c) {
		return nil
	}
	var mappings ibchan.Hold // It moves to the heap, which other jobs are spared.
	defer mappings.Release()
	algorithm, offers, err := g.findOffer(context.Background(), c, &mappings, nil)
	if offers {
		c.algorithm, c.kernel = algorithm, &zeroCopyKernel
	}
	return err
}

// choose sets the algorithm and the kernel of a call that has been checked.
func (g *Group) choose(c *call) (err error) {
	q := query{job: &g.job, entry: c.entry, shard: c.shard, width: c.width(), deterministic: g.deterministic}
	dst, _ := c.dst.Window()
	src, _ := c.src.Window()
	if dst != nil && src != nil {
		q.registered, q.multicast = true, dst.HasMulticast()
	}
	var r *row
	if g.algorithm == Auto {
		r = g.shortlists[callKind{c.entry, g.deterministic}].choose(q)
	} else if r, err = c.entry.row(g.algorithm); err != nil {
		return err
	}
	switch rule := g.ruleFor(q, c, r); {
	case rule == nil:
	case rule.program != nil:
		c.program, c.kernel = rule.program, &executor
		return nil
	case rule.row != nil:
		r, c.ownOrder = rule.row, c.reduces() && !rule.row.algorithm.KeepsRankOrder()
	}
	if err := q.refuse(r.algorithm); err != nil {
		return err
	}
	c.algorithm, c.kernel = r.algorithm, q.kernel(r)
	return nil
}

func (q query) kernel(r *row) *kernel {
	for _, k := range r.kernels {
		if q.onGPU != k.onHost && k.serves(q, r.algorithm) {
			return k
		}
	}
	return &executor
}

func (e *entry) row(a Algorithm) (*row, error) {
	for i := range e.rows {
		if e.rows[i].algorithm == a {
			return &e.rows[i], nil
		}
	}
	if !known(algorithmNames, a) {
		return nil, fmt.Errorf("unknown algorithm %v", a)
	}
	return nil, fmt.Errorf("this call has no %v algorithm; it has %s", a, joinNames(e.algorithms()))
}

// refuse says why a cannot run the call in this job, if it cannot.
func (q query) refuse(a Algorithm) error {
	switch t := &traitsOf[a]; {
	case q.deterministic && q.reduces && !t.rankOrder:
		return fmt.Errorf("the %v algorithm does not reduce in rank order, and the group is deterministic", a)
	case t.evenHosts && q.most != q.fewest:
		return fmt.Errorf("the %v algorithm needs as many ranks on every host", a)
	case t.registered && !q.small():
		return fmt.Errorf("the %v algorithm serves up to %d ranks, not %d", a, smallJob, q.ranks)
	case t.registered && t.twoLevel && !q.hostsMapped:
		return fmt.Errorf("the %v algorithm needs the ranks of each host to map each other", a)
	case q.onGPU && q.reduces && t.rankOrder && a != Chain && q.ranks > warpThreads:
		// Making the plan would tell only the ranks that reduce, and leave the others waiting.
		return fmt.Errorf("on a GPU the %v algorithm reduces up to %d ranks, not %d", a, warpThreads, q.ranks)
	case q.onGPU && q.reduces && t.twoLevel && max(q.hosts, q.most) > warpThreads:
		return fmt.Errorf("on a GPU the %v algorithm reduces up to %[2]d hosts of %[2]d ranks, not %d of %d", a, warpThreads, q.hosts, q.most)
	}
	return nil
}
