package bench

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/mpi"
	"github.com/ibchan/ibchan/internal/benchutil/nccl"
)

// A Collective is what a sweep measures.
type Collective string

// The collectives, and other ways to move data.
const (
	ReduceScatter Collective = "reduce_scatter"
	AllGather     Collective = "all_gather"
	AllReduce     Collective = "all_reduce"
	Broadcast     Collective = "broadcast"
	Reduce        Collective = "reduce"
	Gather        Collective = "gather"
	Scatter       Collective = "scatter"
	AllToAll      Collective = "alltoall"
	AllToAllV     Collective = "alltoallv" // A rank sends more to a peer the further after it that is.
	SendRecv      Collective = "sendrecv"  // Each rank sends to the next.
	Barrier       Collective = "barrier"   // It has one row, of no bytes.
	Put           Collective = "put"       // Each rank writes the window of the next.
	Signal        Collective = "signal"    // Pairs of ranks time a round trip.
	// Each rank of the lower half writes or reads scattered pages of one of the upper half, with package transfer.
	WritePages Collective = "write_pages"
	ReadPages  Collective = "read_pages"
	// DispatchCombine sends tokens to their experts and adds up the results, with package moe. A time is that of both.
	DispatchCombine Collective = "dispatch_combine"
	// AllReduceNorm is an allreduce, a residual add and an RMSNorm, with package norm.
	AllReduceNorm Collective = "all_reduce_norm"
)

// A collective is all that a sweep needs to know of one. Buffers are made of
// blocks, which have one size unless it is uneven.
type collective struct {
	name            Collective
	reduces, rooted bool
	// split says that the larger buffer has a block for each rank.
	split, uneven bool
	// laps is how often (n-1)/n of the size crosses a rank's link. With none, all of
	// it crosses once.
	laps float64
	// origin says where a block of a rank's output comes from.
	origin func(at seat, block int) origin
	// ours is nil for what moves between windows, and for a model.
	ours  call
	model model
	// nccl is zero for what NCCL does by grouped sends and receives.
	nccl nccl.Collective
	mpi  mpi.Collective
}

// A seat is a rank's place in a collective.
type seat struct{ rank, ranks, root int }

func (at seat) neighbour(distance int) int { return (at.rank + at.ranks + distance) % at.ranks }

// An origin is a block of a rank's input.
type origin struct{ rank, block int }

// everyRank is the rank of a reduction's origin.
const everyRank = -1

// A call is one call of ibchan's.
type call func(ctx context.Context, g *collectives.Group, a arguments) error

type arguments struct {
	dst, src ibchan.Buffer
	op       collectives.Op
	counts   *counts
	seat
}

var catalogue = []collective{{
	name: ReduceScatter, reduces: true, split: true, laps: 1, nccl: nccl.ReduceScatter, mpi: mpi.ReduceScatter,
	origin: func(at seat, _ int) origin { return origin{everyRank, at.rank} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.ReduceScatter(ctx, a.dst, a.src, a.op)
	},
}, {
	name: AllGather, split: true, laps: 1, nccl: nccl.AllGather, mpi: mpi.AllGather,
	origin: func(_ seat, block int) origin { return origin{block, 0} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.AllGather(ctx, a.dst, a.src)
	},
}, {
	name: AllReduce, reduces: true, laps: 2, nccl: nccl.AllReduce, mpi: mpi.AllReduce,
	origin: func(seat, int) origin { return origin{everyRank, 0} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.AllReduce(ctx, a.dst, a.src, a.op)
	},
}, {
	name: Broadcast, rooted: true, nccl: nccl.Broadcast, mpi: mpi.Broadcast,
	origin: func(at seat, _ int) origin { return origin{at.root, 0} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.Broadcast(ctx, a.dst, a.src, a.root)
	},
}, {
	name: Reduce, reduces: true, rooted: true, nccl: nccl.Reduce, mpi: mpi.Reduce,
	origin: func(seat, int) origin { return origin{everyRank, 0} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.Reduce(ctx, a.dst, a.src, a.op, a.root)
	},
}, {
	name: Gather, rooted: true, split: true, laps: 1, mpi: mpi.Gather,
	origin: func(_ seat, block int) origin { return origin{block, 0} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.Gather(ctx, a.dst, a.src, a.root)
	},
}, {
	name: Scatter, rooted: true, split: true, laps: 1, mpi: mpi.Scatter,
	origin: func(at seat, _ int) origin { return origin{at.root, at.rank} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.Scatter(ctx, a.dst, a.src, a.root)
	},
}, {
	name: AllToAll, split: true, laps: 1, mpi: mpi.AllToAll,
	origin: func(at seat, block int) origin { return origin{block, at.rank} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.AllToAll(ctx, a.dst, a.src)
	},
}, {
	name: AllToAllV, split: true, uneven: true, mpi: mpi.AllToAllV,
	origin: func(at seat, block int) origin { return origin{block, at.rank} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.AllToAllV(ctx, a.dst, a.src, a.counts.outputs, a.counts.inputs)
	},
}, {
	name: SendRecv, mpi: mpi.SendRecv,
	origin: func(at seat, _ int) origin { return origin{at.neighbour(-1), 0} },
	ours: func(ctx context.Context, g *collectives.Group, a arguments) error {
		return g.SendRecv(ctx, collectives.Send(a.neighbour(1), a.src), collectives.Recv(a.neighbour(-1), a.dst))
	},
}, {
	name: Barrier, mpi: mpi.Barrier,
	ours: func(ctx context.Context, g *collectives.Group, _ arguments) error { return g.Barrier(ctx) },
}, {name: Put}, {name: Signal}, {name: WritePages}, {name: ReadPages},
	{name: DispatchCombine, model: dispatchCombine{}},
	{name: AllReduceNorm, model: normModel{}, reduces: true, laps: 2},
}

// Collectives lists those that a sweep can measure.
func Collectives() (names []Collective) {
	for _, c := range catalogue {
		names = append(names, c.name)
	}
	return names
}

// collective returns the entry that o names, or nil.
func (o Options) collective() *collective {
	if i := slices.Index(Collectives(), o.Collective); i >= 0 {
		return &catalogue[i]
	}
	return nil
}

func (c *collective) oneSided() bool { return c.ours == nil && c.model == nil }

// algorithms is empty if there is nothing to choose.
func (c *collective) algorithms() []collectives.Algorithm {
	if c.uneven { // It has no plan, by which the library could be asked.
		return []collectives.Algorithm{collectives.Direct, collectives.TwoLevel}
	}
	return collectives.Algorithms(plan.Collective(c.name))
}

// blocks counts those in a rank's buffers.
func (c *collective) blocks(at seat) plan.Shape {
	switch c.name {
	case SendRecv, Barrier: // A barrier's are empty.
		return plan.Shape{Inputs: 1, Outputs: 1}
	case AllToAllV:
		return plan.Shape{Inputs: at.ranks, Outputs: at.ranks}
	}
	return plan.Collective(c.name).Shape(at.rank, at.ranks, at.root)
}

// busFactor is nccl-tests' ratio of bus bandwidth to size over time.
func (c *collective) busFactor(ranks int) float64 {
	if c.uneven { // All but a rank's own block crosses its link.
		return 1 - 1/float64(ranks*ranks)
	}
	if c.laps == 0 {
		return 1
	}
	return c.laps * float64(ranks-1) / float64(ranks)
}

// A message is a block that a rank sends or receives.
type message struct {
	peer, block int
	receives    bool
}

// messages returns a rank's part in a collective that only moves data.
func (c *collective) messages(at seat) (all []message) {
	for rank := range at.ranks {
		to := seat{rank, at.ranks, at.root}
		for block := range c.blocks(to).Outputs {
			from := c.origin(to, block)
			if from.rank == at.rank {
				all = append(all, message{rank, from.block, false})
			}
			if rank == at.rank {
				all = append(all, message{from.rank, block, true})
			}
		}
	}
	return all
}
