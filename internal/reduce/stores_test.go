package reduce

import (
	"bytes"
	"math/rand/v2"
	"os"
	"regexp"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/dtype"
)

// lined returns n sentinel bytes from shift bytes into a cache line, and all around them.
func lined(shift, n int) (dst, all []byte) {
	all = sentinels(n + 4*cacheLine)
	all = all[bytesToLine(all):]
	return all[cacheLine+shift:][:n], all
}

func TestStream(t *testing.T) {
	random := make([]byte, 2*maxRead+4096)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random) // It never fails.
	eachLevel(t, func(t *testing.T, l level) {
		for _, n := range []int{0, 1, 63, 64, 65, 127, 128, 5000, 32 << 10, 41000, maxRead + 64, 2*maxRead + 2001} {
			for _, shift := range []int{0, 1, 32, 63} {
				src := random[2*shift:][:n]
				next := random[:min(shift*n/40, len(random))] // It is empty, shorter than src, or longer.
				dst, all := lined(shift, n)
				want := slices.Concat(all[:cacheLine+shift], src, all[cacheLine+shift+n:])
				lines := max((shift+n)/cacheLine-min(shift, 1), 0)
				if l == portable {
					lines = 0
				}
				require.Equal(t, lines*cacheLine, l.stream(dst, src, next), "%d bytes at %d", n, shift)
				require.True(t, bytes.Equal(want, all), "%d bytes at %d", n, shift)
				require.Zero(t, l.stream(src, src, nil))
			}
		}
	})
}

func TestCopyStaysInsideItsBuffers(t *testing.T) {
	dst, src := fencedPage(t), fencedPage(t)
	for i := range src {
		src[i] = byte(i%251 + 1)
	}
	for _, stores := range []Stores{Cached, Streamed} {
		for _, start := range []int{2001, 128, 1, 0} {
			clear(dst)
			Copy(dst[start:], src[start:], stores)
			require.Equal(t, slices.Concat(make([]byte, start), src[start:]), dst)
		}
	}
}

func TestStreamedReductions(t *testing.T) {
	eachKernel(t, func(t *testing.T, k kernel) {
		size := k.t.Size()
		srcs := randomSources(k.t, 3, 2048)
		results := k.want(srcs)
		for _, n := range append(edges(k.t), 2048) {
			for _, shift := range []int{0, 1, size, 16, cacheLine - size} {
				dst, all := lined(shift, n)
				want := slices.Concat(all[:cacheLine+shift], results[:n], all[cacheLine+shift+n:])
				// Whole steps are streamed, if one starts a line and nothing is read back.
				streamed := 0
				if k.vectorized() && shift%size == 0 && (k.op != Avg || k.t >= dtype.Float16) {
					streamed = max(n-(cacheLine-shift)%cacheLine, 0) / avx2.step(k.t) * avx2.step(k.t)
				}
				got := k.level.into(dst, srcs, k.operation(len(srcs)), Streamed).streamed
				if got != streamed || !bytes.Equal(want, all) {
					t.Fatalf("%d bytes at %d: streamed %d, want %d; wrote %x, want %x", n, shift, got, streamed, all, want)
				}
			}
		}
	})
}

func TestStreamedReductionOfSeveralBlocks(t *testing.T) {
	eachLevel(t, func(t *testing.T, l level) {
		k, srcs := kernel{l, dtype.Float32, Avg}, randomSources(dtype.Float32, 2, maxRead/2+1000)
		dst, _ := lined(4, len(srcs[0]))
		streamed := l.into(dst, srcs, k.operation(2), Streamed).streamed
		require.True(t, bytes.Equal(k.want(srcs), dst))
		require.Equal(t, l > portable, streamed > maxRead/2)
	})
}

func TestOnlyAMDStreamsToPeers(t *testing.T) {
	info, err := os.ReadFile("/proc/cpuinfo")
	require.NoError(t, err)
	amd := runtime.GOARCH == "amd64" && regexp.MustCompile(`vendor_id\s*: AuthenticAMD`).Match(info)
	require.Equal(t, amd, ForPeer(4096) == Streamed)
	require.Equal(t, Cached, ForPeer(4095))
}
