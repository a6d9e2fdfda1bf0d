package reduce

import (
	"math"

	"github.com/ibchan/ibchan/internal/dtype"
)

type number interface {
	int8 | uint8 | uint16 | int32 | uint32 | int64 | uint64 | float32 | float64
}

type float interface{ float32 | float64 }

// batch is the number of elements accumulated on the stack before any is
// stored, which is what lets dst be one of the sources.
const batch = 128

// reducePortable reduces dst[off:] and returns len(dst). Like the assembly, it
// leaves an integer Avg as a sum.
func reducePortable(dst []byte, srcs [][]byte, off int, o *operation) int {
	t, op := o.t, o.op
	for step := batch * t.Size(); off < len(dst); off += step {
		out := dst[off:min(off+step, len(dst))]
		switch t {
		case dtype.Int8:
			fold(View[int8](out), srcs, off, op)
		case dtype.Uint8:
			fold(out, srcs, off, op)
		case dtype.Int32:
			fold(View[int32](out), srcs, off, op)
		case dtype.Uint32:
			fold(View[uint32](out), srcs, off, op)
		case dtype.Int64:
			fold(View[int64](out), srcs, off, op)
		case dtype.Uint64:
			fold(View[uint64](out), srcs, off, op)
		case dtype.Float64:
			foldFloats[float64](out, srcs, off, o)
		default:
			foldFloats[float32](out, srcs, off, o)
		}
	}
	return len(dst)
}

// fold reduces up to a batch of elements, from byte off of each source.
func fold[T number](out []T, srcs [][]byte, off int, op Op) {
	var buf [batch]T
	acc := buf[:len(out)]
	copy(acc, View[T](srcs[0][off:]))
	for _, src := range srcs[1:] {
		combine(acc, View[T](src[off:]), op)
	}
	copy(out, acc)
}

// foldFloats is fold for a type that is combined in F.
func foldFloats[F float](out []byte, srcs [][]byte, off int, o *operation) {
	var accBuf, spareBuf [batch]F
	n := len(out) / o.t.Size()
	acc, spare := accBuf[:n], spareBuf[:n]
	if o.op == Avg {
		average(acc, spare, srcs, off, o)
	} else {
		copy(acc, widen(spare, srcs[0][off:], o.t))
		for _, src := range srcs[1:] {
			combine(acc, widen(spare, src[off:], o.t), o.op)
		}
	}
	narrow(out, acc, o.t)
}

// widen returns the first len(spare) floats of src. Narrow ones are converted into spare.
func widen[F float](spare []F, src []byte, t Type) []F {
	switch t {
	case dtype.Float16, dtype.BFloat16:
		widen16(spare, View[uint16](src), t)
	case dtype.Float8E4M3, dtype.Float8E5M2:
		widen8(spare, src, t)
	default:
		return View[F](src)[:len(spare)]
	}
	return spare
}

// narrow rounds src to t, and gives every NaN the same bits.
func narrow[F float](dst []byte, src []F, t Type) {
	switch t {
	case dtype.Float16, dtype.BFloat16:
		narrow16(View[uint16](dst), src, t)
	case dtype.Float8E4M3, dtype.Float8E5M2:
		narrow8(dst, src, t)
	case dtype.Float32:
		replaceNaNs(View[float32](dst), src, math.Float32frombits(math.MaxInt32))
	default:
		replaceNaNs(View[float64](dst), src, math.Float64frombits(math.MaxInt64))
	}
}

func replaceNaNs[T, F float](dst []T, src []F, nan T) {
	dst = dst[:len(src)]
	for i, x := range src {
		dst[i] = T(x)
		if x != x {
			dst[i] = nan
		}
	}
}

func combine[T number](acc, src []T, op Op) {
	src = src[:len(acc)]
	switch op {
	case Sum, Avg:
		for i, x := range src {
			acc[i] += x
		}
	case Prod:
		for i, x := range src {
			acc[i] *= x
		}
	case Min:
		for i, x := range src {
			acc[i] = min(acc[i], x)
		}
	case Max:
		for i, x := range src {
			acc[i] = max(acc[i], x)
		}
	}
}

// divideIntegers turns integer sums into averages. It leaves floats alone.
func divideIntegers(sums []byte, t Type, divisor int) {
	switch t {
	case dtype.Int8:
		divide(View[int8](sums), int64(divisor))
	case dtype.Uint8:
		divide(sums, uint64(divisor))
	case dtype.Int32:
		divide(View[int32](sums), int64(divisor))
	case dtype.Uint32:
		divide(View[uint32](sums), uint64(divisor))
	case dtype.Int64:
		divide(View[int64](sums), int64(divisor))
	case dtype.Uint64:
		divide(View[uint64](sums), uint64(divisor))
	}
}

// divide works in the divisor's type, since the divisor need not fit in T.
func divide[T, D number](sums []T, divisor D) {
	for i, x := range sums {
		sums[i] = T(D(x) / divisor)
	}
}
