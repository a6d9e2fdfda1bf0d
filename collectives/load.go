package collectives

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/internal/custom"
	"github.com/ibchan/ibchan/collectives/plan"
)

const opLoad = "load plan"

// Load proves p, unless the group is [Group.Unchecked], and makes this rank's part
// of it ready to run. It links the peers that it names, and keeps nothing of p. On
// a GPU the program takes a little memory until the communicator is closed.
//
// The error for a malformed plan matches [plan.ErrInvalid]. That for one which fails its
// proof also wraps a [*plan.CheckError], which has the report.
func (g *Group) Load(ctx context.Context, p *plan.Plan) (*Program, error) {
	if err := g.enter(ctx, opLoad); err != nil {
		return nil, err
	}
	defer g.running.Unlock()
	return g.proveAndLoad(ctx, opLoad, p)
}

func (g *Group) proveAndLoad(ctx context.Context, op string, p *plan.Plan) (*Program, error) {
	n, err := g.prove(p)
	if err != nil {
		return nil, g.invalid(op, err)
	}
	text, err := json.Marshal(p)
	if err != nil {
		return nil, g.invalid(op, err)
	}
	program, err := g.load(ctx, op, p, n, plan.Needs{Weights: p.Weights(g.comm.Rank())})
	if err != nil {
		return nil, err
	}
	program.digest = digest(crc32.ChecksumIEEE(text))
	return program, nil
}

func (g *Group) prove(p *plan.Plan) (n needs, err error) {
	if p == nil {
		return n, errors.New("the plan is nil")
	}
	if err := p.Validate(); err != nil {
		return n, err
	}
	if len(p.Ranks) != g.comm.Size() {
		return n, fmt.Errorf("the plan is for %d ranks, and the communicator has %d", len(p.Ranks), g.comm.Size())
	}
	n = needsOf(p)
	for rank := range p.Ranks {
		// A rank's own buffer says where its peers' lie.
		if s := p.Shape(rank); n.shared[plan.Input] && s.Inputs == 0 || n.shared[plan.Output] && s.Outputs == 0 {
			return n, fmt.Errorf("the plan reaches into peers' buffers, and rank %d has none of that kind", rank)
		}
	}
	if g.unchecked {
		return n, nil
	}
	report := plan.Check(p, plan.Options{Depth: g.comm.Geometry().Depth})
	n.whole = report.WholeChunks
	return n, report.Err()
}

type builtinKey struct {
	collective      plan.Collective
	algorithm       Algorithm
	root            int
	uneven, balance bool
}

// balanceHosts is the most hosts for which shards are cut. Among more, whole shards spread well enough.
const balanceHosts = 4

// balances reports whether a call is so long that equal loads on its NICs are worth more steps.
func (j *job) balances(c *call) bool {
	sharded := c.collective == plan.ReduceScatter || c.collective == plan.AllGather
	return sharded && traitsOf[c.algorithm].twoLevel && !c.uneven && j.hosts <= balanceHosts &&
		(j.fewest < j.most || j.rails != nil) && c.shard >= j.geometry.SlotBytes()
}

// loadBuiltin sets the call's program, unless it has one. Unless the job has fanout rings, it makes only this rank's part of the
// plan, since the whole may be large. Tests prove the whole.
func (g *Group) loadBuiltin(ctx context.Context, c *call) error {
	if c.program != nil {
		return nil
	}
	key, op := builtinKey{c.collective, c.algorithm, c.root, c.uneven, g.balances(c)}, string(c.collective)
	if key != g.recentKey {
		g.recentKey, g.recent = key, g.builtins[key]
	}
	c.program = g.recent
	if c.program != nil {
		return nil
	}
	job := g.forPlans(c.root)
	job.Balance = key.balance
	if c.algorithm == ZeroCopy {
		job.Hosts = g.mappedHosts()
	}
	name := op + "/" + c.algorithm.String()
	stated, err := plan.BuiltinNeeds(name, job, g.comm.Rank())
	if err == nil && g.fansOut {
		stated.Part, err = plan.Builtin(name, job) // Only the peers' steps show which of their slots are fanouts.
	}
	if err != nil {
		return g.invalid(op, err)
	}
	// All ranks must arrive at the same tiles, whatever their own parts need.
	n := needsOf(stated.Part)
	n.scratchChunks, n.lag, n.parts = max(n.scratchChunks, stated.Scratch), max(n.lag, stated.Lag), max(n.parts, stated.SlotChunks)
	n.uneven = c.uneven
	if c.algorithm.NeedsRegistered() {
		// One rank's part need not show what its peers do.
		n.registered, n.shared = true, [...]bool{plan.Input: c.reduces(), plan.Output: c.collective != plan.ReduceScatter}
	}
	c.program, err = g.load(ctx, op, stated.Part, n, stated)
	if err == nil {
		g.builtins[key], g.recent = c.program, c.program
	}
	return err
}

func (j *job) forPlans(root int) plan.Job {
	return plan.Job{Ranks: j.ranks, Root: root, Hosts: j.hostOf, Rails: j.rails}
}

// mappedHosts numbers hosts as if only the ranks that this one maps were on its own.
func (g *Group) mappedHosts() []int {
	hosts, mapped := make([]int, g.comm.Size()), g.mapped()
	for rank := range hosts {
		if rank != g.comm.Rank() && !mapped[rank] {
			hosts[rank] = 1
		}
	}
	return hosts
}

func (g *Group) mapped() map[int]bool {
	mapped := make(map[int]bool)
	for _, path := range g.comm.Paths() {
		mapped[path.Peer] = path.Transport == ibchan.NVL
	}
	return mapped
}

func (g *Group) load(ctx context.Context, op string, p *plan.Plan, n needs, stated plan.Needs) (*Program, error) {
	rank, geometry := g.comm.Rank(), g.comm.Geometry()
	program := newProgram(p, rank, n)
	program.owner, program.peers = g.engine, g.peersOf(p, rank, n.registered)
	refuse := func(err error) error { return g.invalid(op, fmt.Errorf("plan %q: %w", p.Name, err)) }
	if n.channels > geometry.Channels {
		return nil, refuse(fmt.Errorf("it takes %d channels, and the communicator has %d", n.channels, geometry.Channels))
	}
	if n.tileLimit(geometry, !g.allMapped) == 0 {
		return nil, refuse(fmt.Errorf("%d chunks in a slot of %d bytes, or %d in %d bytes of scratch, leave less than %d bytes for each",
			n.parts, geometry.SlotBytes(), n.scratchChunks, scratchBytes, n.leastBytes()))
	}
	peers := union(program.peers.To, program.peers.From)
	if err := g.comm.Prepare(ctx, peers...); err != nil {
		return nil, err
	}
	l := lowering{Program: program, rank: rank, size: g.comm.Size(), mapped: g.mapped(), stated: stated}
	if g.fansOut {
		l.fanouts = fanoutsOf(p, rank)
	}
	program.mappedPeers = slices.DeleteFunc(peers, func(peer int) bool { return !l.mapped[peer] })
	program.mapsAll = len(program.mappedPeers) == len(peers)
	if err := l.lower(p); err != nil {
		return nil, refuse(fmt.Errorf("rank %d, %w", rank, err))
	}
	if g.host != nil {
		return program, g.host.bind(program)
	}
	code, err := encode(program)
	if err != nil {
		return nil, refuse(fmt.Errorf("rank %d: %w", rank, err))
	}
	if program.gpu, err = g.gpu.upload(program, code); err != nil {
		return nil, custom.Error(g.comm, op, err)
	}
	return program, nil
}
