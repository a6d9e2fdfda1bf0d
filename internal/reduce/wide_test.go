package reduce

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/dtype"
)

func TestWidths(t *testing.T) {
	// Each is for Sum, Prod, Min, Max and Avg.
	want := map[Type]string{
		dtype.Float8E4M3: "44114", dtype.Float8E5M2: "44114", dtype.Float16: "22112", dtype.BFloat16: "22114",
		dtype.Float32: "11114", dtype.Float64: "11114",
	}
	for _, typ := range dtype.All() {
		var got []byte
		for op := Sum; op <= Avg; op++ {
			got = fmt.Append(got, Width(typ, op))
		}
		if !typ.IsFloat() {
			want[typ] = "11111"
		}
		require.Equal(t, want[typ], string(got), typ)
	}
}

// inSteps reduces two sources, adds two more to those in place, and finishes in the place of the last.
func (k kernel) inSteps(t *testing.T, srcs [][]byte) []byte {
	n := len(srcs[0]) * Width(k.t, k.op)
	partial, last := sentinels(n+guard), bytes.Clone(srcs[4])
	k.level.reduceWide(partial[:n], srcs[:2], &operation{t: k.t, op: k.op}, true)
	k.level.reduceWide(partial[:n], [][]byte{partial, srcs[2], srcs[3]}, &operation{k.t, k.op, 0, []int{2, 1, 1}}, true)
	k.level.reduceWide(last, [][]byte{partial, last}, &operation{k.t, k.op, len(srcs), []int{4, 1}}, false)
	require.Equal(t, sentinels(guard), partial[n:])
	return last
}

func TestWideStepsHaveTheBitsOfOne(t *testing.T) {
	eachKernel(t, func(t *testing.T, k kernel) {
		if Width(k.t, k.op) == 1 {
			return
		}
		// Beside random values, each special one meets every other, and many of itself.
		typ, values := oracleType(k.t), specials(k.t)
		srcs := randomSources(k.t, 5, 1003*k.t.Size())
		for _, x := range values {
			for _, y := range values {
				for s, value := range [][]byte{x, x, y, x, y} {
					srcs[s] = append(srcs[s], value...)
				}
			}
		}
		require.Equal(t, oracle.Reduce(typ, ops[k.op], srcs...), k.inSteps(t, srcs))
	})
}

// Five of a value near the largest add up to a little more or less than five times it.
func TestWideAverageOfEqualValuesIsThatValue(t *testing.T) {
	for typ, largest := range map[Type]float64{dtype.BFloat16: 0x1.fep127, dtype.Float32: 0x1.fffffep127, dtype.Float64: 0x1.fffffffffffffp1023} {
		var values []float64
		for i := range 500 {
			values = append(values, largest/1000*float64(500+i), -largest/1000*float64(500+i))
		}
		src := oracle.Encode(oracleType(typ), values...)
		require.Equal(t, src, kernel{best, typ, Avg}.inSteps(t, slices.Repeat([][]byte{src}, 5)), typ)
	}
}

// The rate counts the bytes of the 8 inputs.
func BenchmarkWide(b *testing.B) {
	const size = 32 << 10
	weights := []int{8, 1, 1, 1, 1, 1, 1, 1, 1}
	for _, k := range []kernel{{best, dtype.BFloat16, Sum}, {best, dtype.Float16, Sum}, {best, dtype.BFloat16, Avg}, {best, dtype.Float32, Avg}} {
		input := oracle.Exact(oracleType(k.t), oracle.Sum, size/k.t.Size(), 1)
		dst := make([]byte, size*Width(k.t, k.op))
		srcs := append([][]byte{bytes.Clone(dst)}, slices.Repeat([][]byte{input}, 8)...)
		for name, run := range map[string]func(){
			"accumulate": func() { Accumulate(dst, srcs, weights, k.t, k.op) },
			"finish":     func() { Finish(dst[:size], srcs, weights, k.t, k.op, 16) },
			"into":       func() { Into(dst[:size], srcs[1:], k.t, k.op, 8, Cached) },
		} {
			b.Run(fmt.Sprint(k.t, "/", ops[k.op], "/", name), func(b *testing.B) {
				b.SetBytes(8 * size)
				b.ReportAllocs()
				for b.Loop() {
					run()
				}
			})
		}
	}
}
