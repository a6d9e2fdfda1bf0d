package bench

import "slices"

// counts has the elements in each block of a rank's buffers, in which the blocks lie end to end.
type counts struct{ inputs, outputs []int }

func (b *blockwise) counts(s shape) *counts {
	c := &counts{slices.Repeat([]int{b.count(s)}, b.mine.Inputs), slices.Repeat([]int{b.count(s)}, b.mine.Outputs)}
	if !b.uneven {
		return c
	}
	for distance := range b.ranks {
		n := unevenBytes(s.bytes, b.ranks, distance) / s.typ.Size()
		c.inputs[b.neighbour(distance)], c.outputs[b.neighbour(-distance)] = n, n
	}
	return c
}

// unevenBytes returns how much of its total a rank sends to the one a distance after it. The shares
// are as 1, 3, 5 and so on, in multiples of 16 bytes, so every rank also receives the total.
func unevenBytes(total, ranks, distance int) int {
	start := func(distance int) int { return total / 16 / ranks * distance * distance / ranks * 16 }
	return start(distance+1) - start(distance)
}
