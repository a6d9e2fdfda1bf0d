package reduce

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/dtype"
)

func eachFloat(t *testing.T, test func(*testing.T, kernel)) {
	t.Helper()
	eachLevel(t, func(t *testing.T, l level) {
		for typ := dtype.Float16; typ < dtype.Limit; typ++ {
			t.Run(string(oracleType(typ)), func(t *testing.T) { test(t, kernel{l, typ, Avg}) })
		}
	})
}

// checkMean runs in place, where a step that is done again must still find its sources.
func (k kernel) checkMean(t *testing.T, want []byte, weights []int, srcs ...[]byte) coverage {
	o := &operation{t: k.t, op: Avg, weights: weights}
	for _, weight := range weights {
		o.divisor += weight
	}
	srcs = slices.Clone(srcs)
	srcs[0] = bytes.Clone(srcs[0])
	return k.checkOperation(t, want, srcs[0], srcs, o)
}

func TestWeightedMeans(t *testing.T) {
	eachFloat(t, func(t *testing.T, k kernel) {
		for _, weights := range [][]int{{1, 1}, {6, 1}, {1, 2, 4, 3}, {1000, 1, 1}} {
			srcs := randomSources(k.t, len(weights), 8<<10+200)
			k.checkMean(t, oracle.Mean(oracleType(k.t), weights, srcs...), weights, srcs...)
		}
		for _, x := range specials(k.t) {
			all := bytes.Repeat(slices.Concat(specials(k.t)...), 16)
			same := bytes.Repeat(x, len(all)/len(x))
			k.checkMean(t, oracle.Mean(oracleType(k.t), []int{4, 1}, same, all), []int{4, 1}, same, all)
		}
	})
}

func TestMeanOfEqualValuesIsThatValue(t *testing.T) {
	eachFloat(t, func(t *testing.T, k kernel) {
		values := slices.Concat(slices.Concat(specials(k.t)...), oracle.Random(oracleType(k.t), 2000, 1))
		want := oracle.Reduce(oracleType(k.t), oracle.Max, values) // This settles NaNs, and saturates.
		for _, weight := range []int{2, 4, 6, 32, 48, 65535} {
			k.checkMean(t, want, []int{weight, 1}, values, values)
		}
	})
}

func TestOnlyAStepThatOverflowsIsDoneAgain(t *testing.T) {
	eachLevel(t, func(t *testing.T, l level) {
		for typ, large := range map[Type]float64{dtype.BFloat16: 0x1p127, dtype.Float32: 0x1p127, dtype.Float64: 0x1p1023} {
			k, values := kernel{l, typ, Avg}, slices.Repeat([]float64{3}, 1024)
			values[500] = large
			src, redone := oracle.Encode(oracleType(typ), values...), 0
			if l > portable {
				redone = l.step(typ)
			}
			require.Equal(t, redone, k.checkMean(t, src, []int{3, 1}, src, src).redone)
			require.Equal(t, redone, k.checkOperation(t, src, sentinels(len(src)), [][]byte{src, src}, k.operation(2)).redone)
		}
	})
}

func TestOnlyATailThatOverflowsIsNotPadded(t *testing.T) {
	eachLevel(t, func(t *testing.T, l level) {
		for last, padded := range map[float64]int{3: 80, 0x1p127: 0} {
			src := oracle.Encode(oracle.Float32, append(slices.Repeat([]float64{3}, 19), last)...)
			require.Equal(t, padded*int(min(l, 1)), kernel{l, dtype.Float32, Avg}.checkMean(t, src, []int{3, 1}, src, src).padded)
		}
	})
}

// A custom collective may sum fewer inputs than there are ranks.
func TestMeanOverALargerDivisor(t *testing.T) {
	repeat := func(x float64) []byte { return bytes.Repeat(oracle.Encode(oracle.Float32, x), 200) }
	dst := sentinels(800)
	Mean(dst, [][]byte{repeat(6), repeat(6)}, []int{2, 1}, dtype.Float32, 9, Cached)
	require.Equal(t, repeat(2), dst)
}
