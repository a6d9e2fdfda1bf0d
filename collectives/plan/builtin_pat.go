package plan

import (
	"math/bits"
	"slices"
)

// PAT plans run a binomial tree for every chunk at once. All trees have their edges
// at distances of powers of two, so the chunks that cross one distance share a slot.
// Each step reads the slot of one distance and fills that of the next.

func (a author) patReduceScatter() { a.reduceByHalves(a.group(), Out(0)) }

func (a author) patAllGather() {
	g := a.group()
	a.gatherByDoubling(g, g.Step().Copy(Out(a.rank), In(0)), Out)
}

func (a author) patAllReduce() {
	g := a.group()
	a.gatherByDoubling(g, a.reduceByHalves(g, Out(a.rank)), Out)
}

// reduceByHalves holds a partial result for each of the next ranks, and hands the
// farther half to the first of their owners until only its own is left. It returns
// the step that writes dst.
func (a author) reduceByHalves(g *GroupBuilder, dst Operand) *StepBuilder {
	held := make([]Operand, a.size) // by the distance to the owner
	for i := range held {
		held[i] = In(a.at(i))
	}
	// The slot from a rank behind adds to the first arrivals of those held.
	from, arrivals := 0, 0
	sources := func(i int) []Operand {
		if i < arrivals {
			return []Operand{Peer(from), held[i]}
		}
		return held[i : i+1]
	}
	// Every rank holds partial results of the same weights, and so gets those that it sends.
	heldWeights := slices.Repeat([]int{1}, a.size)
	var arriving []int
	weigh := func(s *StepBuilder, i int) *StepBuilder {
		if i < arrivals {
			a.weigh(s, arriving[i], heldWeights[i])
			heldWeights[i] += arriving[i]
		}
		return s
	}
	for distance := 1 << bits.Len(uint(a.size-1)) / 2; distance > 0; distance /= 2 {
		s := g.Step()
		for i := range min(arrivals, distance) {
			partial := sources(i)
			if held[i].Place != Scratch {
				held[i] = a.builder.Scratch(a.rank)
			}
			weigh(s.Accumulate(held[i], partial...), i)
		}
		for i := distance; i < len(held); i++ {
			weigh(s.passOn(a.at(distance), sources(i)...), i)
		}
		arriving = heldWeights[distance:len(held)]
		from, arrivals, held = a.at(-distance), len(held)-distance, held[:distance]
	}
	return weigh(g.Step().Reduce(dst, sources(0)...), 0)
}

// gatherByDoubling starts with the chunk that s writes. A rank that has the chunks
// of the last d ranks sends them d ahead, or as many as are lacking there.
func (a author) gatherByDoubling(g *GroupBuilder, s *StepBuilder, chunkOf func(rank int) Operand) {
	if a.size > 1 {
		s.Also(Peer(a.at(1)))
	}
	for distance := 1; distance < a.size; distance *= 2 {
		s = g.Step()
		to, lacking := a.at(2*distance), a.size-2*distance
		for i := range min(distance, lacking) {
			s.Send(to, chunkOf(a.at(-i)))
		}
		for i := distance; i < min(2*distance, a.size); i++ {
			s.Recv(chunkOf(a.at(-i)), a.at(-distance))
			if i < lacking {
				s.Also(Peer(to))
			}
		}
	}
}

// patBarrier is a dissemination barrier.
func (a author) patBarrier() {
	if a.size == 1 {
		return
	}
	g := a.group()
	g.Step()
	for distance := 1; distance < a.size; distance *= 2 {
		g.last().Signal(a.at(distance))
		g.Step().Wait(a.at(-distance))
	}
}
