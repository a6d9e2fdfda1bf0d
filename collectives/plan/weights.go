package plan

import (
	"math"
	"slices"
)

// A MoveRef names a move of a rank's step.
type MoveRef struct {
	Ref
	Move int
}

// Weights say how many inputs are in each source of a rank's moves. They list every
// [Accumulate], and every [Reduce] that reads a partial result of several inputs.
//
// An executor needs them for a floating-point average. It multiplies each source by
// its weight, and divides an Accumulate by their sum, so a partial result is a mean.
// In a Wide plan they tell it which sources are wide: those with a weight above 1.
type Weights map[MoveRef][]int

// note records the weights of the first sources of m. The other sources have weight 1.
func (w *Weights) note(at MoveRef, m *Move, first []int) {
	weights := slices.Repeat([]int{1}, len(m.Sources))
	copy(weights, first)
	if m.Action != Accumulate && (m.Action != Reduce || slices.Max(weights) == 1) {
		return
	}
	if *w == nil {
		*w = make(Weights)
	}
	(*w)[at] = weights
}

// Weights follows the plan's data to find a rank's weights, in time linear in the plan.
// It returns nil for a plan that is malformed, or whose steps can run in no order.
func (p *Plan) Weights(rank int) Weights {
	if p.validateForm() != nil || !p.accumulates() {
		return nil
	}
	g := newStepGraph(p)
	order, _ := g.schedule(math.MaxInt32) // The depth of a ring changes no data.
	w := weigher{stepGraph: g, extra: make(map[chunkKey]int), slots: make(map[connectionKey][]int)}
	var weights Weights
	for _, v := range order {
		s, at := g.step(v), g.locate(v)
		for i := 0; s != nil && i < len(s.Moves); i++ {
			sources := w.move(at.Rank, s.Channel, &s.Moves[i])
			if at.Rank == rank {
				weights.note(MoveRef{Ref{at.Group, at.Step}, i}, &s.Moves[i], sources)
			}
		}
	}
	return weights
}

func (p *Plan) accumulates() bool {
	for _, rank := range p.Ranks {
		for _, s := range slices.Concat(rank.Groups...) {
			if slices.ContainsFunc(s.Moves, func(m Move) bool { return m.Action == Accumulate }) {
				return true
			}
		}
	}
	return false
}

// A weigher runs a plan on weights. It takes the buffers to be apart: a plan that is
// also right in place has the same weights there.
type weigher struct {
	*stepGraph
	// extra holds each chunk's weight minus 1, and slots holds the weights in flight.
	extra map[chunkKey]int
	slots map[connectionKey][]int
}

// move returns the weights of the sources of m.
func (w *weigher) move(rank, channel int, m *Move) (sources []int) {
	total := 0
	for _, o := range m.Sources {
		weight := 1 + w.extra[chunkOf(rank, o)]
		if o.Place == Slot {
			key := newConnectionKey(o.Rank, rank, channel)
			weight, w.slots[key] = w.slots[key][0], w.slots[key][1:]
		}
		// A larger total comes only from a wrong plan, which adds a sum to itself again and again.
		sources, total = append(sources, weight), min(total+weight, maxOperands)
	}
	if m.Action == Reduce {
		total = 1
	}
	for _, o := range m.Targets {
		switch o.Place {
		case Slot:
			key := newConnectionKey(rank, o.Rank, channel)
			w.slots[key] = append(w.slots[key], total)
		case AllOutputs:
			for peer := range w.plan.Ranks {
				w.write(chunkOf(peer, Out(o.Chunk)), total)
			}
		default:
			w.write(chunkOf(rank, o), total)
		}
	}
	return sources
}

func (w *weigher) write(key chunkKey, weight int) {
	if weight == 1 {
		delete(w.extra, key)
	} else {
		w.extra[key] = weight - 1
	}
}

// chunkOf returns the chunk that a rank's operand names, with the buffers apart.
func chunkOf(rank int, o Operand) chunkKey {
	if o.Place >= PeerInput {
		rank, o.Place = o.Rank, o.Place-PeerInput
	}
	return chunkKey{int32(rank), int32(o.Chunk), o.Place}
}
