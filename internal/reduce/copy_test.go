package reduce

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCopy(t *testing.T) {
	const guard = 256
	random := make([]byte, 2*maxRead+4096)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random) // It never fails.
	for l := portable; l <= best; l++ {
		for _, n := range []int{0, 1, 1024, 1151, 1152, 1153, 5000, maxRead + 1024, 2*maxRead + 2001} {
			for _, shift := range []int{0, 1, 33} {
				src, all := random[2*shift:][:n], sentinels(shift+n+guard)
				want := slices.Concat(all[:shift], src, all[shift+n:])
				own := l.copy(all[shift:][:n], src)
				require.True(t, bytes.Equal(want, all), "%v, %d bytes at %d", l, n, shift)
				if l == portable || n < 1152 {
					require.Zero(t, own)
				} else {
					require.InDelta(t, n-1088, own, 64, "%v, %d bytes", l, n)
				}
				require.Zero(t, l.copy(src, src))
			}
		}
	}
}

func TestCopyStaysInsideItsBuffers(t *testing.T) {
	dst, src := fencedPage(t), fencedPage(t)
	for i := range src {
		src[i] = byte(i%251 + 1)
	}
	for _, start := range []int{2001, 128, 1, 0} {
		clear(dst)
		Copy(dst[start:], src[start:])
		require.Equal(t, slices.Concat(make([]byte, start), src[start:]), dst)
	}
}
