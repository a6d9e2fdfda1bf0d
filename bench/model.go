package bench

import (
	"cmp"
	"context"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
)

// A model is a collective of a model's layers, whose input is tokens of [Options.Hidden] elements.
// It has its own buffers, calls and check. A size is that of a rank's input, rounded down to whole tokens.
type model interface {
	// defaults returns the usual elements in a token, and the types that it takes. The first is the usual one.
	defaults() (hidden int, types []ibchan.DataType)
	// validate refuses what is wrong with its own options.
	validate(o Options, ranks int) error
	// need returns the bytes that enter will allocate on this rank.
	need(r *runner) int
	// enter is called on all ranks. It allocates from r.mem, and adds what else must be freed to r.closers.
	enter(ctx context.Context, r *runner, comm *ibchan.Comm, stream gpu.Stream) (*entrant, error)
}

const maxHidden = 1 << 20

// model returns nil for a collective that is not a model's.
func (o Options) model() model {
	if c := o.collective(); c != nil {
		return c.model
	}
	return nil
}

// hidden returns the elements in a token, or 0 for a collective that has no tokens.
func (o Options) hidden() int {
	if o.model() == nil {
		return 0
	}
	usual, _ := o.model().defaults()
	return cmp.Or(o.Hidden, usual)
}

// usualType returns the type of a sweep that names none.
func (o Options) usualType() ibchan.DataType {
	if o.model() == nil {
		return ibchan.Float32
	}
	_, types := o.model().defaults()
	return types[0]
}

// tokens returns how many a rank has in a call.
func (o Options) tokens(s shape) int { return s.bytes / s.typ.Size() / o.hidden() }

// mostTokens returns how many a rank has in the sweep's largest call of a type. Rounds begin with a call of one.
func (o Options) mostTokens(t ibchan.DataType) int {
	return max(o.tokens(shape{typ: t, bytes: slices.Max(o.sizes())}), 1)
}

func (o Options) validateModel(ranks int) error {
	if o.Collective != DispatchCombine && (o.Experts != 0 || o.TopK != 0) {
		return badOptions("%s has no experts, and takes no --experts or --top-k", o.Collective)
	}
	m := o.model()
	if m == nil {
		if o.Hidden != 0 {
			return badOptions("%s has no tokens, and takes no --hidden", o.Collective)
		}
		return nil
	}
	_, types := m.defaults()
	switch {
	case o.Hidden < 0 || o.Hidden > maxHidden:
		return badOptions("a token (--hidden) has %d elements: it must have from 1 to %d", o.Hidden, maxHidden)
	case slices.ContainsFunc(o.Types, func(t ibchan.DataType) bool { return !slices.Contains(types, t) }):
		return badOptions("%s takes the types %v, not %v", o.Collective, types, o.Types)
	case o.Peer != "" && o.Peer != IBRC:
		return badOptions("%s has no such call as %s", o.Peer, o.Collective)
	case o.group() > 1 || o.Registered || o.Unalign != 0:
		return badOptions("%s takes no groups of calls (-m), and no registered (-R) or shifted (-u) buffers", o.Collective)
	}
	return m.validate(o, ranks)
}
