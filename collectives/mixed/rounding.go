package mixed

import (
	"math"

	"github.com/ibchan/ibchan"
)

// A Rounding says how float32 values become bfloat16 on the wire. All ranks of a call give the same kind.
// The zero value is [Unrounded].
type Rounding struct {
	mode mode
	seed uint64
	// source holds the seed, if indirect is set.
	source   ibchan.Buffer
	indirect bool
}

type mode uint8

const (
	modeUnrounded mode = iota
	modeNearest
	modeStochastic
)

// modeNames are what ranks compare, so they have up to 8 bytes.
var modeNames = [...]string{modeUnrounded: "exact", modeNearest: "nearest", modeStochastic: "random"}

// Unrounded is for bfloat16 input, and rounds nothing. Inputs travel as they are, and sums as float32.
func Unrounded() Rounding { return Rounding{} }

// Nearest rounds to the nearest bfloat16, and a tie to the even one.
func Nearest() Rounding { return Rounding{mode: modeNearest} }

// Stochastic rounds a value to one of its two neighbours, with the odds that make the value their mean.
// The random bits are Philox4x32-10's, with seed as the key, and the sender and the element's place as the
// counter. So ranks may give the same seed, but need not. Calls with one seed repeat their errors: give
// each call another, such as the number of the step.
func Stochastic(seed uint64) Rounding { return Rounding{mode: modeStochastic, seed: seed} }

// StochasticFrom is [Stochastic] with a seed that is read when the call runs, so that each replay of a
// graph can have another. seed is one Uint64 or Int64, in the communicator's kind of memory.
func StochasticFrom(seed ibchan.Buffer) Rounding {
	return Rounding{mode: modeStochastic, source: seed, indirect: true}
}

//abigen:export
const (
	// octet is how many elements share the output of one Philox counter.
	octet = 8
	// largestBFloat16 and quietNaN are the bits of float32 values.
	largestBFloat16 = 0x7f7f0000
	quietNaN        = 0x7fffffff
)

// philox is the Philox4x32-10 generator of Salmon, Moraes, Dror and Shaw.
func philox(key uint64, a, b, c, d uint32) [4]uint32 {
	low, high := uint32(key), uint32(key>>32)
	for range 10 {
		p, q := 0xd2511f53*uint64(a), 0xcd9e8d57*uint64(c)
		a, b, c, d = uint32(q>>32)^b^low, uint32(q), uint32(p>>32)^d^high, uint32(p)
		low, high = low+0x9e3779b9, high+0xbb67ae85
	}
	return [4]uint32{a, b, c, d}
}

// cut adds a number below 2^16 to the bits of v, and drops the 16 that bfloat16 lacks. v comes from an addition,
// so a NaN is quiet, and is still one without those bits.
func cut(v float32, carry uint32) float32 {
	bits := math.Float32bits(v)
	if bits&^(1<<31) < largestBFloat16 {
		bits += carry
	}
	return math.Float32frombits(bits &^ 0xffff)
}

func roundToNearest(values []float32) {
	for i, v := range values {
		values[i] = cut(v, 0x7fff+math.Float32bits(v)>>16&1)
	}
}

// roundStochastically rounds the values that a rank has for a shard, from element first on. That is a multiple of octet.
func roundStochastically(values []float32, seed uint64, rank, shard, first int) {
	for at := 0; at < len(values); at += octet {
		n := uint64(first+at) / octet
		random := philox(seed, uint32(n), uint32(n>>32), uint32(shard), uint32(rank))
		some := values[at:min(at+octet, len(values))]
		for i, v := range some {
			some[i] = cut(v, random[i/2%4]>>(i%2*16)&0xffff)
		}
	}
}
