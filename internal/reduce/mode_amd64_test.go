package reduce

import (
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/dtype"
)

func TestResultsIgnoreTheThreadsMode(t *testing.T) {
	const n = 100 // It takes every level.
	const fastMath, roundUp FloatMode = 0x8040, 0x4000
	floats := func(bits uint32) []byte { return View[byte](slices.Repeat([]float32{math.Float32frombits(bits)}, n)) }
	halves := func(bits byte) []byte { return slices.Repeat([]byte{bits, 0}, n) }
	const one, tiny, leastHalf = 0x3f800000, 0x30000000, 0x33800000
	for name, c := range map[string]struct {
		run  func(dst []byte)
		want []byte
	}{
		"denormals":  {func(dst []byte) { Into(dst, [][]byte{floats(1), floats(2)}, dtype.Float32, Sum, 0, Cached) }, floats(3)},
		"rounding":   {func(dst []byte) { Into(dst, [][]byte{floats(one), floats(tiny)}, dtype.Float32, Sum, 0, Cached) }, floats(one)},
		"Mean":       {func(dst []byte) { Mean(dst, [][]byte{floats(2), floats(4)}, []int{1, 1}, dtype.Float32, 2, Cached) }, floats(3)},
		"Accumulate": {func(dst []byte) { Accumulate(dst, [][]byte{halves(1), halves(2)}, []int{1, 1}, dtype.BFloat16, Sum) }, floats(3 << 16)},
		"Finish": {func(dst []byte) {
			Finish(dst, [][]byte{floats(1 << 16), halves(2)}, []int{2, 1}, dtype.BFloat16, Sum, 0)
		}, halves(3)},
		"Narrow": {func(dst []byte) { Narrow(dst, View[float32](floats(leastHalf+1)), dtype.Float16) }, halves(1)},
	} {
		t.Run(name, func(t *testing.T) {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			got := slices.Repeat([]byte{0xa5}, len(c.want))
			setMode(defaultMode | fastMath | roundUp)
			c.run(got)
			after := getMode()
			setMode(defaultMode)
			require.Equal(t, c.want, got)
			require.Equal(t, defaultMode|fastMath|roundUp, after&modeControls, "the program's mode is kept")
		})
	}
}
