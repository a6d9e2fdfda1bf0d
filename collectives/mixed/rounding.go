package mixed

import "github.com/ibchan/ibchan"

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
func philox(key uint64, a, b, c, d uint32) (_, _, _, _ uint32) {
	low, high := uint32(key), uint32(key>>32)
	for range 10 {
		p, q := 0xd2511f53*uint64(a), 0xcd9e8d57*uint64(c)
		a, b, c, d = uint32(q>>32)^b^low, uint32(q), uint32(p>>32)^d^high, uint32(p)
		low, high = low+0x9e3779b9, high+0xbb67ae85
	}
	return a, b, c, d
}

// cut adds a number below 2^16 to the bits of a float32, and drops the 16 that bfloat16 lacks.
func cut(bits, carry uint32) uint16 {
	const infinity = 0x7f800000
	switch magnitude := bits &^ (1 << 31); {
	case magnitude < largestBFloat16:
		bits += carry
	case magnitude > infinity:
		bits = quietNaN // Its upper half alone could be an infinity.
	}
	return uint16(bits >> 16)
}

func roundToNearest(dst []uint16, values []uint32) {
	dst = dst[:len(values)]
	for i, bits := range values {
		dst[i] = cut(bits, 0x7fff+bits>>16&1)
	}
}

// roundStochastically rounds the values that a rank has for a shard, from element first on. That is a multiple of octet.
func roundStochastically(dst []uint16, values []uint32, seed uint64, rank, shard, first int) {
	n := uint64(first) / octet
	for ; len(values) >= octet; dst, values, n = dst[octet:], values[octet:], n+1 {
		a, b, c, d := philox(seed, uint32(n), uint32(n>>32), uint32(shard), uint32(rank))
		to, from := (*[octet]uint16)(dst), (*[octet]uint32)(values)
		to[0], to[1] = cut(from[0], a&0xffff), cut(from[1], a>>16)
		to[2], to[3] = cut(from[2], b&0xffff), cut(from[3], b>>16)
		to[4], to[5] = cut(from[4], c&0xffff), cut(from[5], c>>16)
		to[6], to[7] = cut(from[6], d&0xffff), cut(from[7], d>>16)
	}
	if len(values) > 0 {
		var from [octet]uint32
		var to [octet]uint16
		copy(from[:], values)
		roundStochastically(to[:], from[:], seed, rank, shard, int(n*octet))
		copy(dst, to[:len(values)])
	}
}
