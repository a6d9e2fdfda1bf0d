package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ibchan/ibchan"
)

func TestUnevenCounts(t *testing.T) {
	b := newBlockwise(Options{Collective: AllToAllV}.collective(), extent{}, seat{rank: 1, ranks: 4}, nil)
	for bytes, want := range map[int]counts{
		1024: {inputs: []int{112, 16, 48, 80}, outputs: []int{48, 16, 112, 80}},
		64:   {inputs: []int{8, 0, 4, 4}, outputs: []int{4, 0, 8, 4}},
		0:    {inputs: []int{0, 0, 0, 0}, outputs: []int{0, 0, 0, 0}},
	} {
		assert.Equal(t, want, *b.counts(shape{typ: ibchan.Float32, bytes: bytes}), bytes)
	}
}
