package moe

import (
	"math"

	"github.com/ibchan/ibchan/internal/reduce"
)

// These round as the kernels do. The conversions of products keep the compiler from fusing them with additions.

const (
	largestFP8 = 448
	// leastMagnitude keeps the scale of a group of zeros finite.
	leastMagnitude = 1e-4
	signBit        = 1 << 31
)

func widen(bfloat16 uint16) float32 { return math.Float32frombits(uint32(bfloat16) << 16) }

// shiftToEven drops the low n bits, and rounds to nearest even.
func shiftToEven(bits uint32, n uint) uint32 { return (bits + 1<<(n-1) - 1 + bits>>n&1) >> n }

func magnitude(x float32) float32 { return math.Float32frombits(math.Float32bits(x) &^ signBit) }

// addWeighted adds weight times a row of bfloat16 to sum.
func addWeighted(sum []float32, weight float32, row []byte) {
	defer reduce.UseDefaultMode().Restore()
	for i, v := range view[uint16](row)[:len(sum)] {
		sum[i] += float32(weight * widen(v))
	}
}

// drain rounds sum into a row of bfloat16, and clears it for the next.
func drain(row []byte, sum []float32) {
	out := view[uint16](row)[:len(sum)]
	for i, x := range sum {
		out[i] = uint16(shiftToEven(math.Float32bits(x), 16))
		if x != x {
			out[i] = 0x7fff
		}
	}
	clear(sum)
}

// quantize writes a token as e4m3, followed by its scales. A NaN does not count towards its scale.
func quantize(row []byte, token []uint16) {
	defer reduce.UseDefaultMode().Restore()
	scales := view[float32](row[len(token):])
	for first := 0; first < len(token); first += ScaleGroup {
		group, largest := token[first:][:ScaleGroup], float32(leastMagnitude)
		for _, v := range group {
			if m := magnitude(widen(v)); m > largest {
				largest = m
			}
		}
		factor := largestFP8 / largest
		for i, v := range group {
			row[first+i] = toFP8(float32(widen(v) * factor))
		}
		scales[first/ScaleGroup] = largest / largestFP8
	}
}

// toFP8 rounds to the nearest e4m3, and saturates.
func toFP8(x float32) byte {
	const leastNormal, rebias = 0x1p-6, (127 - 7) << 23
	sign, m := byte(math.Float32bits(x)&signBit>>24), min(magnitude(x), largestFP8)
	switch {
	case x != x:
		return 0x7f
	case m < leastNormal:
		// Floats just above 2^14 are as far apart as denormal e4m3, so the addition rounds.
		return sign | byte(math.Float32bits(m+0x1p14))
	}
	return sign | byte(shiftToEven(math.Float32bits(m)-rebias, 20))
}
