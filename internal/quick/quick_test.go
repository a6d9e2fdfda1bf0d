package quick_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/quick"
)

func TestResultsAreTheOperators(t *testing.T) {
	numbers := []int{1, 2, 3, 4, 6, 7, 16, 48, 1000, 1 << 31, 1<<31 + 1, 1 << 62, math.MaxInt}
	for _, b := range numbers {
		for _, a := range append(numbers, 0) {
			require.Equal(t, a/b, quick.Div(a, b), "%d / %d", a, b)
			require.Equal(t, a%b, quick.Mod(a, b), "%d mod %d", a, b)
			require.Equal(t, -a%b, quick.Mod(-a, b), "-%d mod %d", a, b)
			require.Equal(t, ^uint64(a)%uint64(b), quick.Mod(^uint64(a), uint64(b)), "^%d mod %d", a, b)
		}
	}
}
