package bench

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/mixed"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
)

// bfloat16Step is the distance between neighbouring bfloat16 values, in units in the last place of a float32.
const bfloat16Step = 1 << 16

func (o Options) validateWire() error {
	switch {
	case o.Wire == 0:
		return nil
	case o.Wire != ibchan.BFloat16:
		return badOptions("the wire's type (--wire) must be %v, not %v", ibchan.BFloat16, o.Wire)
	case o.Collective != ReduceScatter && o.Collective != AllReduce:
		return badOptions("--wire is for %s and %s, not %s", ReduceScatter, AllReduce, o.Collective)
	case slices.ContainsFunc(o.Types, func(t ibchan.DataType) bool { return t != ibchan.Float32 }):
		return badOptions("--wire takes buffers of %v, not %v", ibchan.Float32, o.Types)
	case slices.ContainsFunc(o.Ops, func(op collectives.Op) bool { return op != collectives.Sum && op != collectives.Avg }):
		return badOptions("--wire takes the operators %v and %v, not %v", collectives.Sum, collectives.Avg, o.Ops)
	case o.Algorithm != collectives.Auto || o.Plan != nil || o.group() > 1:
		return badOptions("--wire takes no algorithm, no plan and no groups of calls (-m)")
	}
	return nil
}

// wireName is empty if elements travel as they are.
func (o Options) wireName() string {
	if o.Wire == 0 {
		return ""
	}
	return string(typeName(o.Wire))
}

// wireInputs returns float32 tables whose partial sums bfloat16 holds exactly. So a rounding wire must give the
// bits that another library gives without one.
func wireInputs(_ oracle.Type, op oracle.Op, ranks int) [][]byte {
	tables := make([][]byte, ranks)
	for r, narrow := range inputs(oracle.BFloat16, op, ranks) {
		for element := range slices.Chunk(narrow, 2) {
			tables[r] = append(tables[r], 0, 0, element[0], element[1])
		}
	}
	return tables
}

// enterMixed rounds stochastically, which costs the most, and with another seed in each call.
func (r *runner) enterMixed(ctx context.Context, comm *ibchan.Comm, stream gpu.Stream) (*entrant, error) {
	reducer, err := mixed.New(ctx, comm, mixed.Config{})
	if err := r.agree(ctx, err); err != nil {
		return nil, err
	}
	r.closers = append(r.closers, reducer)
	b, err := r.windowWorkload(ctx, comm)
	reduce, seed := (*mixed.Reducer).ReduceScatter, uint64(0)
	if r.Collective == AllReduce {
		reduce = (*mixed.Reducer).AllReduce
	}
	run := sideOf(b, reducer.On(stream), nil, func(ctx context.Context, m *mixed.Reducer, a arguments) error {
		seed++
		return reduce(m, ctx, a.dst, a.src, a.op, mixed.Stochastic(seed))
	})
	return &entrant{work: b, timed: run, checked: run, inPlace: true, method: always(method{algorithm: "mixed", protocol: channel.Simple})}, err
}
