package reduce

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/dtype"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var ops = [...]oracle.Op{Sum: "sum", Prod: "prod", Min: "min", Max: "max", Avg: "avg"}

func oracleType(t Type) oracle.Type { return oracle.Type(t.BenchName()) }

const (
	sentinel = 0xa5
	guard    = 64 // sentinel bytes on each side of a destination
)

// A kernel is one level's code for one type and operator.
type kernel struct {
	level level
	t     Type
	op    Op
}

func eachLevel(t *testing.T, test func(*testing.T, level)) {
	t.Helper()
	for l := portable; l <= avx512; l++ {
		t.Run(l.String(), func(t *testing.T) {
			if l > best {
				t.Skipf("this processor lacks %v", l)
			}
			test(t, l)
		})
	}
}

func eachKernel(t *testing.T, test func(*testing.T, kernel)) {
	t.Helper()
	eachLevel(t, func(t *testing.T, l level) {
		for _, typ := range dtype.All() {
			for op := Sum; op <= Avg; op++ {
				t.Run(fmt.Sprint(oracleType(typ), "/", ops[op]), func(t *testing.T) { test(t, kernel{l, typ, op}) })
			}
		}
	})
}

func (k kernel) operation(divisor int) *operation {
	return &operation{t: k.t, op: k.op, divisor: divisor}
}

// vectorized reports whether k has assembly. The 8-bit floats go by table.
func (k kernel) vectorized() bool { return k.level > portable && k.t < dtype.Float8E4M3 }

// check runs k, and fails unless dst is want and each level did its share.
// It is called too often to afford testify.
func (k kernel) check(t *testing.T, want, dst []byte, srcs [][]byte, divisor int) {
	k.checkOperation(t, want, dst, srcs, k.operation(divisor))
}

func (k kernel) checkOperation(t *testing.T, want, dst []byte, srcs [][]byte, o *operation) coverage {
	shares := [avx512 + 1]int{portable: len(dst)}
	for l := k.level; l > portable && k.vectorized(); l-- {
		shares[l] = shares[portable] - shares[portable]%l.step(k.t)
		shares[portable] -= shares[l]
	}
	got := k.level.into(dst, srcs, o, Cached)
	// An average that is not finite leaves its tail to the portable code.
	if tail := shares[portable]; k.vectorized() && len(srcs) <= 8 && tail > 4*k.t.Size() && (got.padded > 0 || k.op != Avg || !k.t.IsFloat()) {
		shares[portable] = 0
		if got.padded != tail {
			t.Fatalf("%v: %d bytes were padded, want %d", k, got.padded, tail)
		}
	}
	if got.by != shares || got.redone > 0 && k.op != Avg {
		t.Fatalf("%v: bytes by level are %v, want %v", k, got, shares)
	}
	if bytes.Equal(want, dst) {
		return got
	}
	size := k.t.Size()
	for i := 0; ; i += size {
		if w, g := want[i:i+size], dst[i:i+size]; !bytes.Equal(w, g) {
			t.Fatalf("%v of %d sources: byte %d of %d is %x, want %x", k, len(srcs), i, len(dst), g, w)
		}
	}
}

func (k kernel) want(srcs [][]byte) []byte { return oracle.Reduce(oracleType(k.t), ops[k.op], srcs...) }

func (k kernel) checkAgainstOracle(t *testing.T, srcs ...[]byte) {
	k.check(t, k.want(srcs), sentinels(len(srcs[0])), srcs, len(srcs))
}

func sentinels(n int) []byte { return bytes.Repeat([]byte{sentinel}, n) }

// randomSources returns sources of size bytes, each aligned differently.
func randomSources(t Type, sources, size int) [][]byte {
	srcs := make([][]byte, sources)
	for i := range srcs {
		skew := i * 7 % 64
		srcs[i] = make([]byte, skew+size)[skew:]
		copy(srcs[i], oracle.Random(oracleType(t), size/t.Size(), uint64(i)))
	}
	return srcs
}

// edges returns lengths in bytes on and beside each boundary of a vector, a
// step or a batch.
func edges(t Type) []int {
	size := t.Size()
	lengths := []int{0, size}
	for _, n := range []int{16, 32, 64, 128, 192, 256, 384, 448, 512, 1024} {
		lengths = append(lengths, n-size, n, n+size)
	}
	return lengths
}

func TestLengthsAlignmentsAndAliasing(t *testing.T) {
	eachKernel(t, func(t *testing.T, k kernel) {
		lengths := edges(k.t)
		longest := slices.Max(lengths)
		blank := sentinels(longest + 3*guard)
		buf := bytes.Clone(blank)
		for _, sources := range []int{1, 2, 3, 5, 8, 33} {
			srcs := randomSources(k.t, sources, longest)
			want := k.want(srcs)
			for _, n := range lengths {
				for i, alias := range []int{-1, -1, 0, sources / 2, sources - 1} {
					start := guard + i*(n+13)%64
					dst, in := buf[start:start+n], slices.Clone(srcs)
					copy(buf, blank)
					if alias >= 0 {
						copy(dst, srcs[alias])
						in[alias] = dst
					}
					k.check(t, want[:n], dst, in, sources)
					copy(dst, blank)
					if !bytes.Equal(blank, buf) {
						t.Fatalf("%d sources of %d bytes: wrote outside dst", sources, n)
					}
				}
			}
			require.Equal(t, randomSources(k.t, sources, longest), srcs, "the sources changed")
		}
	})
}

// A product of many random integers is zero, which would hide a wrong factor.
func TestOddProducts(t *testing.T) {
	eachLevel(t, func(t *testing.T, l level) {
		for typ := dtype.Int8; typ <= dtype.Uint64; typ++ {
			srcs := make([][]byte, 33)
			for i := range srcs {
				srcs[i] = oracle.Exact(oracleType(typ), "prod", 500, uint64(i))
			}
			kernel{l, typ, Prod}.checkAgainstOracle(t, srcs...)
		}
	})
}

func TestSeveralBlocks(t *testing.T) {
	for _, tt := range []struct {
		t             Type
		sources, size int
	}{
		{dtype.Int32, 2, maxRead/2 + 1000},
		{dtype.BFloat16, 8, maxRead/8 + 1000},
		{dtype.Float64, 2 * maxRead / minBlock, 2*minBlock + 8},
	} {
		srcs := make([][]byte, tt.sources)
		for i := range srcs {
			srcs[i] = oracle.Exact(oracleType(tt.t), "avg", tt.size/tt.t.Size(), uint64(i))
		}
		want := oracle.Reduce(oracleType(tt.t), "avg", srcs...)
		eachLevel(t, func(t *testing.T, l level) {
			in := slices.Clone(srcs)
			in[1] = bytes.Clone(in[1])
			kernel{l, tt.t, Avg}.check(t, want, in[1], in, tt.sources)
		})
	}
}

// specials returns the values at which an operator is most easily wrong.
func specials(t Type) [][]byte {
	bits := 8 * t.Size()
	sign := uint64(1) << (bits - 1)
	values := []uint64{0, 1, 2, sign - 1, 1<<(bits/2) - 1, 1 << (bits / 2)}
	if fraction := map[Type]int{dtype.Float16: 10, dtype.BFloat16: 7, dtype.Float32: 23, dtype.Float64: 52, dtype.Float8E4M3: 3, dtype.Float8E5M2: 2}[t]; fraction > 0 {
		normal := uint64(1) << fraction
		inf, one := sign-normal, sign/2-normal
		values = append(values, normal-1, normal, one-normal, one, one+1, inf-1, inf, inf+1, inf+normal/2)
	}
	var out [][]byte
	for _, v := range values {
		for _, b := range []uint64{v, v | sign} {
			out = append(out, binary.LittleEndian.AppendUint64(nil, b)[:t.Size()])
		}
	}
	return out
}

func TestEveryPairOfSpecialValues(t *testing.T) {
	eachKernel(t, func(t *testing.T, k kernel) {
		var a, b []byte
		values := specials(k.t)
		for _, x := range values {
			a = append(a, bytes.Repeat(x, len(values))...)
			b = append(b, slices.Concat(values...)...)
		}
		// Repeats keep any pair from being seen only in the tail.
		a, b = bytes.Repeat(a, 3), bytes.Repeat(b, 3)
		k.checkAgainstOracle(t, a)
		k.checkAgainstOracle(t, a, b)
		k.checkAgainstOracle(t, a, b, b)
	})
}

func TestEvery16BitFloat(t *testing.T) {
	var all []byte
	for h := range 1 << 16 {
		all = binary.LittleEndian.AppendUint16(all, uint16(h))
	}
	// The average of neighbours is a tie, so this tries every one.
	neighbours := slices.Concat(all[2:], all[:2])
	for _, typ := range []Type{dtype.Float16, dtype.BFloat16} {
		random := oracle.Random(oracleType(typ), 1<<16, 1)
		for op := Sum; op <= Avg; op++ {
			t.Run(fmt.Sprint(oracleType(typ), "/", ops[op]), func(t *testing.T) {
				for _, srcs := range [][][]byte{{all}, {all, neighbours}, {random, all}} {
					want := oracle.Reduce(oracleType(typ), ops[op], srcs...)
					eachLevel(t, func(t *testing.T, l level) {
						kernel{l, typ, op}.check(t, want, sentinels(len(all)), srcs, len(srcs))
					})
				}
			})
		}
	}
}

func TestEveryPairOf8BitFloats(t *testing.T) {
	a, b := make([]byte, 1<<16), make([]byte, 1<<16)
	for i := range a {
		a[i], b[i] = byte(i>>8), byte(i)
	}
	for _, typ := range []Type{dtype.Float8E4M3, dtype.Float8E5M2} {
		for op := Sum; op <= Avg; op++ {
			kernel{best, typ, op}.checkAgainstOracle(t, a, b)
			kernel{best, typ, op}.checkAgainstOracle(t, a, b, oracle.Random(oracleType(typ), len(a), 1))
		}
	}
}

func TestKnownAnswers(t *testing.T) {
	for _, tt := range []struct {
		name    string
		t       Type
		op      Op
		in      []float64
		divisor int
		want    float64
	}{
		{"sources add in order", dtype.Float32, Sum, []float64{1e8, 1, -1e8, 1}, 0, 1},
		{"bfloat16 rounds once", dtype.BFloat16, Sum, []float64{256, 1, 1, 1, 1, 1, 1, 1}, 0, 264},
		{"half rounds once", dtype.Float16, Sum, []float64{2048, 1, 1, 1, 1}, 0, 2052},
		{"half overflows only at the end", dtype.Float16, Avg, []float64{65504, 65504}, 2, 65504},
		{"float32 does not overflow on the way", dtype.Float32, Avg, []float64{0x1p127, 0x1p127, 0x1p127, -0x1p127}, 4, 0x1p126},
		{"nor does bfloat16", dtype.BFloat16, Avg, []float64{-0x1p127, -0x1p127}, 2, -0x1p127},
		{"nor does float64", dtype.Float64, Avg, slices.Repeat([]float64{math.MaxFloat64}, 5), 5, math.MaxFloat64},
		{"nor a sum of fewer than the divisor", dtype.Float32, Avg, []float64{0x1p127, 0x1p127}, 4, 0x1p126},
		{"an infinite source stays", dtype.Float32, Avg, []float64{0x1p127, 0x1p127, math.Inf(-1)}, 3, math.Inf(-1)},
		{"e4m3 rounds once", dtype.Float8E4M3, Sum, []float64{16, 1, 1, 1, 1}, 0, 20},
		{"e4m3 saturates only at the end", dtype.Float8E4M3, Sum, []float64{448, 448, -448, -64}, 0, 384},
		{"e5m2 saturates", dtype.Float8E5M2, Prod, []float64{-1024, 1024}, 0, -57344},
		{"division is not by reciprocal", dtype.Float64, Avg, []float64{49}, 49, 1},
		{"divisor is not the source count", dtype.Float32, Avg, []float64{40, 42}, 41, 2},
		{"divisor is not rounded to bfloat16", dtype.BFloat16, Avg, []float64{256, 1}, 257, 1},
		{"average truncates toward zero", dtype.Int32, Avg, []float64{-3, -4}, 2, -3},
		{"average wraps first", dtype.Int8, Avg, []float64{100, 100}, 2, -28},
		{"divisor beyond int8", dtype.Int8, Avg, []float64{-128}, 128, -1},
		{"divisor beyond uint8", dtype.Uint8, Avg, []float64{255}, 256, 0},
		{"uint64 divides unsigned", dtype.Uint64, Avg, []float64{1 << 63}, 4, 1 << 61},
		{"only Avg divides", dtype.Float32, Sum, []float64{1, 2}, 3, 3},
		{"NaN beats Inf", dtype.Float32, Max, []float64{math.NaN(), math.Inf(1)}, 0, math.NaN()},
	} {
		t.Run(tt.name, func(t *testing.T) {
			eachLevel(t, func(t *testing.T, l level) {
				for _, n := range append(edges(tt.t), maxRead+8) {
					repeat := func(x float64) []byte { return bytes.Repeat(oracle.Encode(oracleType(tt.t), x), n/tt.t.Size()) }
					var srcs [][]byte
					for _, x := range tt.in {
						srcs = append(srcs, repeat(x))
					}
					kernel{l, tt.t, tt.op}.check(t, repeat(tt.want), sentinels(n), srcs, tt.divisor)
				}
			})
		})
	}
}

func TestBadSourcesNeverReachAssembly(t *testing.T) {
	dst := sentinels(1024)
	require.Panics(t, func() { Into(dst, nil, dtype.Float32, Sum, 0, Cached) })
	require.Panics(t, func() { Into(dst, [][]byte{dst, dst[:1020]}, dtype.Float32, Sum, 0, Cached) })
	require.Equal(t, sentinels(1024), dst)
}

func TestNoAllocations(t *testing.T) {
	for _, typ := range dtype.All() {
		require.Zero(t, testing.AllocsPerRun(10, func() {
			// These move to the heap if an argument escapes. The length needs every level.
			var dst, a, b [256 + 128 + 8]byte
			Into(dst[:], [][]byte{a[:], b[:]}, typ, Avg, 2, Streamed)
			if typ.IsFloat() {
				Mean(dst[:], [][]byte{a[:], b[:]}, []int{2, 1}, typ, 3, Streamed)
			}
		}), oracleType(typ))
	}
}
