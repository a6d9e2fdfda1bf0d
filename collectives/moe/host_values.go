package moe

import (
	"math"

	"github.com/ibchan/ibchan/internal/dtype"
	"github.com/ibchan/ibchan/internal/reduce"
)

// These round as the kernels do.

const (
	largestFP8 = 448
	// leastMagnitude keeps the scale of a group of zeros finite.
	leastMagnitude = 1e-4
)

// addWeighted adds weight times a row of bfloat16 to the accumulator.
func (x *hostExecutor) addWeighted(weight float32, row []byte) {
	defer reduce.UseDefaultMode().Restore()
	reduce.Widen(x.widened, row, dtype.BFloat16)
	sums := x.accumulator[:len(x.widened)]
	for i, v := range x.widened {
		sums[i] += float32(weight * v) // The conversion keeps the compiler from fusing the two.
	}
}

// drain rounds the accumulator into a row of bfloat16, and clears it for the next.
func (x *hostExecutor) drain(row []byte) {
	reduce.Narrow(row, x.accumulator, dtype.BFloat16)
	clear(x.accumulator)
}

// quantize writes a token of bfloat16 as e4m3, followed by its scales. A NaN does not count towards its scale.
func (x *hostExecutor) quantize(row, token []byte) {
	defer reduce.UseDefaultMode().Restore()
	reduce.Widen(x.widened, token, dtype.BFloat16)
	scales := reduce.View[float32](row[x.valueBytes:])[:x.scales]
	for g := range scales {
		group, largest := nth(x.widened, g, ScaleGroup), float32(leastMagnitude)
		for _, v := range group {
			if magnitude := math.Float32frombits(math.Float32bits(v) &^ (1 << 31)); magnitude > largest {
				largest = magnitude
			}
		}
		factor := largestFP8 / largest
		for i := range group {
			group[i] *= factor
		}
		scales[g] = largest / largestFP8
	}
	reduce.Narrow(row, x.widened, dtype.Float8E4M3)
}
