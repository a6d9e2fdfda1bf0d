package collectives

import (
	"slices"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/reduce"
)

// readers say who reads what a program writes.
type readers struct {
	// mapped is by rank, and rereads says which chunks of its output this rank reads.
	mapped, rereads []bool
}

func readersOf(p *Program, ranks int) readers {
	r := readers{mapped: make([]bool, ranks), rereads: make([]bool, p.shape.Outputs*p.chunks)}
	for _, peer := range p.mappedPeers {
		r.mapped[peer] = true
	}
	for _, s := range slices.Concat(p.groups...) {
		for _, m := range s.moves {
			for _, o := range m.sources {
				if o.Place == plan.Output {
					r.rereads[o.Chunk] = true
				}
			}
		}
	}
	return r
}

// stores says how to write n bytes to the i'th target of a move. What this core is about
// to read, or has just read, stays in its cache.
func (r *hostRun) stores(m *move, i, n int) reduce.Stores {
	readers, o, reduced := &r.program.host.readers, &m.targets[i], i == 0 && m.action != plan.Copy
	switch {
	case reduced && len(m.targets) > 1:
	case o.Place == plan.Output && !readers.rereads[o.Chunk] && (!reduced || !r.inPlace):
		return r.outputStores
	case o.Place >= plan.Slot && readers.mapped[o.Rank]:
		return reduce.ForPeer(n)
	}
	return reduce.Cached
}
