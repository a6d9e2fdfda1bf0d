// Package reduce combines buffers element by element on the host, with AVX2 or
// AVX-512 where the processor has them.
//
// Every level gives the same bits, and so do the GPU kernels:
//
//   - Sources are combined from left to right.
//   - Integers wrap. Their Avg is the wrapped sum over the divisor, truncated
//     toward zero.
//   - Narrower floats are combined in float32 and rounded once, to nearest even.
//     The 8-bit ones saturate: an infinite result becomes the largest finite value.
//   - A float Avg is the sum over the divisor: a true division, not a product
//     with the reciprocal. If that is not finite, the sum is taken again with its
//     terms scaled down, so that an average of finite values is finite.
//   - Denormals are kept, whatever the thread's floating-point mode.
//   - Min and Max propagate NaN and order -0 below +0.
//   - A NaN result has every bit set but the sign, even from a single source.
package reduce

import (
	"math/bits"

	"github.com/ibchan/ibchan/internal/dtype"
)

// Type is the type of an element.
type Type = dtype.Type

// Op is a way to combine elements.
type Op uint8

// The operators.
const (
	Sum Op = iota + 1
	Prod
	Min
	Max
	Avg
	// weighted is how the assembly knows an Avg that has weights.
	weighted
)

// A level is an instruction set. A processor that has one has all below it.
type level uint8

const (
	portable level = iota
	avx2
	avx512
)

func (l level) String() string {
	return [...]string{portable: "portable", avx2: "avx2", avx512: "avx512"}[l]
}

var best = detect()

// Into sets dst[i] = srcs[0][i] op srcs[1][i] op ... in one pass, and allocates
// nothing. Only Avg uses divisor. The buffers may have any alignment, and dst
// may be one of the sources but must not overlap them in any other way.
//
// The caller makes sure that t and op are known, that dst holds whole elements,
// that there is a source and none is shorter than dst, and that Avg's divisor
// is positive.
func Into(dst []byte, srcs [][]byte, t Type, op Op, divisor int, stores Stores) {
	defer UseDefaultMode().Restore()
	best.into(dst, srcs, &operation{t: t, op: op, divisor: divisor}, stores)
}

// Mean is Into for the Avg of floats that are means themselves. It multiplies each
// source by its weight, which is positive. If the weights add up to divisor, the result
// lies between the least source and the greatest, so equal sources give their value.
func Mean(dst []byte, srcs [][]byte, weights []int, t Type, divisor int, stores Stores) {
	defer UseDefaultMode().Restore()
	best.into(dst, srcs, &operation{t, Avg, divisor, weights[:len(srcs):len(weights)]}, stores)
}

// An operation is how sources are combined. Those of Into have no weights.
type operation struct {
	t       Type
	op      Op
	divisor int
	weights []int
}

const (
	// maxRead bounds the bytes that one block reads from all its sources.
	// Assembly cannot be preempted, so a block has to end within microseconds.
	maxRead = 256 << 10
	// minBlock is the longest step of any kernel, so only the last block has a tail.
	minBlock = 256
)

// step returns the bytes that one turn of a vector level's loop takes.
func (l level) step(t Type) int {
	if t.Size() == 2 {
		return 32 << l
	}
	return 64 << l
}

// vectorizes reports whether the assembly has a loop for o.
func (o *operation) vectorizes(sources int) bool {
	return o.t <= dtype.Float64 && (o.weights == nil || sources > 1 && o.isMean(sources))
}

// coverage counts the bytes of dst that each level took, how many of them it streamed,
// and how many it handed to the portable code because an average was not finite. A padded tail is no level's.
type coverage struct {
	by                       [avx512 + 1]int
	streamed, redone, padded int
}

// into is Into or Mean with no instructions above l.
func (l level) into(dst []byte, srcs [][]byte, o *operation, stores Stores) (c coverage) {
	// The assembly checks no bounds.
	_ = srcs[0]
	for _, src := range srcs {
		_ = src[:len(dst):len(src)]
	}
	if !o.vectorizes(len(srcs)) {
		l = portable
	}
	// An integer Avg reads its sums back.
	head := bytesToLine(dst)
	stream := stores == Streamed && l > portable && head%o.t.Size() == 0 && (o.op != Avg || o.t.IsFloat())
	start := 0
	if stream {
		start = reducePortable(dst[:head], srcs, 0, o)
		c.by[portable] = start
	}
	block := max(maxRead>>bits.Len(uint(len(srcs))), minBlock)
	for ; start < len(dst); start += block {
		end := min(start+block, len(dst))
		// Each level takes the whole steps it can and leaves the rest to the next.
		off := start
		for k := l; off < end; k-- {
			if k == portable && l > portable && reducePadded(dst[:end], srcs, off, o) {
				c.padded += end - off
				break
			}
			next := k.run(dst[:end], srcs, off, o, stream)
			// The assembly stops ahead of a step in which an average is not finite.
			for step := k.step(o.t); end-next >= step; c.redone += step {
				next = k.run(dst[:end], srcs, reducePortable(dst[:next+step], srcs, next, o), o, stream)
			}
			c.by[k] += next - off
			if stream && k > portable {
				c.streamed += next - off
			}
			off = next
		}
		if o.op == Avg {
			divideIntegers(dst[start:end], o.t, o.divisor) // while the block is in cache
		}
	}
	if c.streamed > 0 {
		fence()
	}
	return c
}
