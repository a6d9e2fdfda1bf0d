package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/bytesize"
	"github.com/ibchan/ibchan/internal/stderr"
)

// validateAlgorithm refuses an algorithm or a plan that cannot serve the collective.
func (o Options) validateAlgorithm(ranks int) error {
	c, chosen := o.collective(), o.Algorithm != collectives.Auto
	switch {
	case (chosen || o.Plan != nil) && c.algorithms() == nil:
		return badOptions("%s has no algorithm to choose, and takes no plan", c.name)
	case chosen && o.Plan != nil:
		return badOptions("choose an algorithm or a plan, not both")
	case chosen && !slices.Contains(c.algorithms(), o.Algorithm):
		return badOptions("%s has no algorithm %v: use %v, %s", c.name, o.Algorithm, collectives.Auto, joined(c.algorithms()))
	case o.Algorithm.NeedsRegistered() && !o.Registered:
		return badOptions("the algorithm %v needs registered buffers (-R 2)", o.Algorithm)
	case o.Plan == nil:
		return nil
	}
	p := o.Plan
	switch err := p.Validate(); {
	case err != nil:
		return badOptions("%w", err)
	case Collective(p.Collective) != c.name:
		return badOptions("the plan %.80q is for the collective %s, not %s", p.Name, p.Collective, c.name)
	case len(p.Ranks) != ranks:
		return badOptions("the plan %.80q is for %s, not %d", p.Name, counted(len(p.Ranks), "rank", "s"), ranks)
	case p.Collective.HasRoot() && p.Root != o.Root:
		return badOptions("the plan %.80q has the root %d, not %d", p.Name, p.Root, o.Root)
	case !o.Registered && needsWindows(p):
		return badOptions("the plan %.80q needs registered buffers (-R 2)", p.Name)
	}
	return nil
}

func needsWindows(p *plan.Plan) bool {
	remote := func(o plan.Operand) bool {
		return o.Place == plan.PeerInput || o.Place == plan.PeerOutput || o.Place == plan.AllOutputs
	}
	for _, rank := range p.Ranks {
		for _, step := range slices.Concat(rank.Groups...) {
			for _, m := range step.Moves {
				if m.Action == plan.Post || slices.ContainsFunc(m.Sources, remote) || slices.ContainsFunc(m.Targets, remote) {
					return true
				}
			}
		}
	}
	return false
}

// provePlan refuses a wrong plan, and notes the sizes that a right one takes.
func (r *runner) provePlan() error {
	if r.Plan == nil {
		return nil
	}
	report := plan.Check(r.Plan, plan.Options{Depth: r.comm.Geometry().Depth})
	if err := report.Err(); err != nil {
		return badOptions("%w", err)
	}
	if report.WholeChunks {
		r.wholeChunks = max(r.Plan.Chunks, 1)
	}
	return nil
}

// groupSide returns the side that runs the collective, or the plan, on a group.
func (r *runner) groupSide(ctx context.Context, b *blockwise, g *collectives.Group) (side, error) {
	if r.Plan == nil {
		return sideOf(b, g, (*collectives.Group).Batch, b.ours), nil
	}
	program, err := g.Load(ctx, r.Plan)
	return sideOf(b, g, (*collectives.Group).Batch, func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.Run(ctx, program, a.dst, a.src, a.op)
	}), r.agree(ctx, err)
}

// algorithmName says what was asked for.
func (o Options) algorithmName() string {
	if o.Plan != nil {
		return "plan " + stderr.Printable(fmt.Sprintf("%.80s", o.Plan.Name))
	}
	return o.Algorithm.String()
}

// A method is what runs for a shape. Puts and signals have no protocol.
type method struct {
	algorithm   string
	protocol    channel.Protocol
	inRankOrder bool
}

// methods returns a function that says what a group runs for a shape.
func (r *runner) methods(b *blockwise, g *collectives.Group) func(shape) (method, error) {
	switch {
	case r.Plan != nil:
		m := method{algorithm: r.algorithmName(), protocol: channel.Simple}
		if needsWindows(r.Plan) {
			m.protocol = channel.ZeroCopy
		}
		return always(m)
	case b.uneven: // A group does not say what it would choose.
		return always(method{algorithm: r.Algorithm.String(), protocol: channel.Simple})
	case b.algorithms() == nil:
		return always(method{algorithm: collectives.Direct.String(), protocol: channel.Simple})
	}
	ask := func(s shape) (method, error) {
		dst, src := b.buffers(s)(0)
		a, err := g.AlgorithmFor(plan.Collective(b.name), dst, src)
		if err != nil {
			return method{}, err
		}
		protocol, err := g.ProtocolFor(plan.Collective(b.name), dst, src)
		if a == collectives.Auto {
			return method{algorithm: "tuned plan", protocol: protocol}, err
		}
		return method{a.String(), protocol, a.KeepsRankOrder()}, err
	}
	if r.Replays == 0 {
		return ask
	}
	// A captured call can go zero-copy where another cannot.
	return func(s shape) (m method, err error) {
		graph, err := r.mem.(*gpuMemory).stream.Capture(func() (err error) {
			m, err = ask(s)
			return err
		})
		if err != nil {
			return m, err
		}
		return m, graph.Close()
	}
}

// tolerance returns by how many units in the last place an entrant's results may be off.
// They are exact but for an average whose algorithm may pass on partial results.
func (r *runner) tolerance(s shape, e *entrant) (uint64, error) {
	if s.op != collectives.Avg || !r.collective().reduces || e.method == nil {
		return 0, nil
	}
	if r.Wire != 0 && r.Collective == AllReduce {
		return bfloat16Step - 1, nil // The quotient is rounded for the wire.
	} else if r.Wire != 0 {
		return 0, nil
	}
	if m, err := e.method(s); err != nil || m.inRankOrder {
		return 0, err
	}
	return meanError(typeName(s.typ), r.comm.Size()), nil
}

func always(m method) func(shape) (method, error) {
	return func(shape) (method, error) { return m, nil }
}

// summarise notes which algorithms and protocols the sweep's first type meets, and from what size.
func (r *runner) summarise() error {
	var last method
	for i, size := range r.sizes() {
		s := r.shape(r.Types[0], r.Ops[0], size)
		m, err := r.ours.method(s)
		if err != nil {
			return err
		}
		if i == 0 {
			r.algorithms, r.protocols, last = m.algorithm, m.protocol.String(), m
		}
		if m.algorithm != last.algorithm {
			r.algorithms += fmt.Sprintf(", %s from %s", m.algorithm, bytesize.Format(s.bytes))
		}
		if m.protocol != last.protocol {
			r.protocols += fmt.Sprintf(", %s from %s", m.protocol, bytesize.Format(s.bytes))
		}
		last = m
	}
	return nil
}

// agree turns what the library refused on any rank into bad options on all.
func (r *runner) agree(ctx context.Context, mine error) error {
	var text []byte
	if errors.Is(mine, ibchan.ErrInvalid) {
		text = fmt.Appendf(nil, "%.1000s", strings.TrimPrefix(mine.Error(), "ibchan: "))
	} else if mine != nil {
		return mine
	}
	all, err := r.comm.Exchange(ctx, text)
	for _, text := range all {
		if len(text) > 0 {
			return badOptions("%.1000s", stderr.Printable(string(text)))
		}
	}
	return err
}
