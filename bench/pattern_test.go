package bench

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/benchutil/oracle"
)

// A ring takes the ranks in any order and rounds at each step, and NCCL scales
// the inputs of a float average before it adds them.
func TestInputsReduceAlikeInAnyOrder(t *testing.T) {
	const sample = 300
	random := rand.New(rand.NewPCG(1, 2))
	for _, typ := range oracle.Types {
		_, isFloat := exactUpTo[typ]
		counts := []int{1, 2, 3, 8}
		if typ.Size() <= 2 {
			counts = append(counts, 83) // more than the type has room for
		}
		for _, op := range oracle.Ops {
			for _, ranks := range counts {
				tables := inputs(typ, op, ranks)
				for r := range tables {
					tables[r] = tables[r][:sample*typ.Size()]
				}
				want := oracle.Reduce(typ, op, tables...)
				random.Shuffle(ranks, func(i, j int) { tables[i], tables[j] = tables[j], tables[i] })
				step := op
				if op == oracle.Avg {
					step = oracle.Sum
				}
				var got []byte
				for _, table := range tables {
					if op == oracle.Avg && isFloat {
						table = oracle.Reduce(typ, oracle.Prod, table, bytes.Repeat(oracle.Encode(typ, 1/float64(ranks)), sample))
					}
					if got != nil {
						table = oracle.Reduce(typ, step, got, table)
					}
					got = table
				}
				if op == oracle.Avg && !isFloat {
					got = oracle.Reduce(typ, op, append(slices.Repeat([][]byte{make([]byte, len(got))}, ranks-1), got)...)
				}
				require.Equal(t, want, got, "%s %s on %d ranks", typ, op, ranks)
			}
		}
	}
}

func TestResultsDependOnEveryRankAndOnPosition(t *testing.T) {
	const ranks = 3
	for _, typ := range oracle.Types {
		for _, op := range oracle.Ops {
			tables, want := inputs(typ, op, ranks), newPattern(inputs, typ, op, 0, ranks)[expected]
			assert.NotEqual(t, want[typ.Size():], want[:len(want)-typ.Size()], "%s %s", typ, op)
			for r := range tables {
				mixed := slices.Clone(tables)
				mixed[r] = tables[(r+1)%ranks]
				assert.NotEqual(t, want, oracle.Reduce(typ, op, mixed...), "%s %s without rank %d", typ, op, r)
			}
		}
	}
}

func TestPhasesDiffer(t *testing.T) {
	blocks, sizes := map[int]bool{}, map[int]bool{}
	for block := range 1024 {
		blocks[phase(4096, 0, block)] = true
	}
	for e := range 32 {
		sizes[phase(1<<e, 0, 0)] = true
	}
	assert.Len(t, blocks, 1024)
	assert.Len(t, sizes, 32)
	assert.NotEqual(t, phase(4096, 0, 0), phase(4096, 1, 0))
}

func TestMeansStayWithinTheirError(t *testing.T) {
	const sample = 300
	for _, typ := range slices.DeleteFunc(slices.Clone(oracle.Types), func(t oracle.Type) bool { return !t.IsFloat() }) {
		for _, ranks := range []int{3, 8, 83} {
			tables, n := inputs(typ, oracle.Avg, ranks), sample*typ.Size()
			got, want := tables[0][:n], oracle.Reduce(typ, oracle.Avg, append([][]byte{tables[0][:n]}, tables[1:]...)...)
			for hop := 1; hop < ranks; hop++ {
				got = oracle.Mean(typ, []int{hop, 1}, got, tables[hop])
			}
			for i := 0; i < n; i += typ.Size() {
				require.True(t, within(meanError(typ, ranks), got[i:i+typ.Size()], want[i:i+typ.Size()]), "%s on %d ranks", typ, ranks)
			}
		}
	}
}

func TestWithin(t *testing.T) {
	assert.True(t, within(2, []byte{0xff, 0x3b}, []byte{0x01, 0x3c}))
	assert.False(t, within(1, []byte{0xff, 0x3b}, []byte{0x01, 0x3c}))
	assert.False(t, within(1000, []byte{0x7e}, []byte{0x81}), "a sentinel has the other sign")
}
