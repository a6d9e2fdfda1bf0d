package ibchan_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestBufferSlices(t *testing.T) {
	values := []int32{1, 2, 3, 4}
	host, device := ibchan.Host(values), ibchan.GPU[int32](4096, 4)
	require.Equal(t, ibchan.Host(values[1:3]).Bytes(), host.Slice(1, 2).Bytes())
	clear(host.Slice(1, 3).Slice(1, 1).Bytes())
	require.Equal(t, []int32{1, 2, 0, 4}, values)

	part := device.Slice(1, 2)
	require.Equal(t, []any{gpu.Ptr(4100), 8, ibchan.Int32, ibchan.GPUMemory}, []any{part.Ptr(), part.Len(), part.Type(), part.Memory()})
	for _, b := range []ibchan.Buffer{host, device} {
		w, _ := b.Slice(1, 1).Window()
		require.Nil(t, w)
		require.Zero(t, b.Slice(4, 0).Len())
		for _, bad := range [][2]int{{-1, 1}, {0, -1}, {0, 5}, {3, 2}, {5, 0}, {math.MaxInt, 1}, {1, math.MaxInt}} {
			require.Negative(t, b.Slice(bad[0], bad[1]).Len(), "%v", bad)
			require.Negative(t, b.Slice(bad[0], bad[1]).Slice(0, 0).Len(), "%v", bad)
		}
	}
	require.Zero(t, ibchan.Buffer{}.Slice(0, 0).Len())
	require.Negative(t, ibchan.Buffer{}.Slice(0, 1).Len())
}

func TestRegisteredHostBuffers(t *testing.T) {
	w := ranktest.Windows(t, start(t, ranktest.HostNVL, 2), 100)[0]
	b := ibchan.Registered(w, 10, 40, ibchan.Float64).Slice(2, 3)
	owner, offset := b.Window()
	require.Same(t, w, owner)
	require.Equal(t, []any{26, 24, ibchan.Float64, ibchan.HostMemory}, []any{offset, b.Len(), b.Type(), b.Memory()})
	require.Same(t, &w.Bytes()[26], &b.Bytes()[0])

	require.Zero(t, ibchan.Registered(w, 100, 0, ibchan.Int8).Len())
	for _, bad := range [][2]int{{-1, 1}, {0, -1}, {0, 101}, {99, 2}, {101, 0}, {math.MaxInt, 1}, {1, math.MaxInt}} {
		require.Negative(t, ibchan.Registered(w, bad[0], bad[1], ibchan.Int8).Len(), "%v", bad)
	}
	require.NoError(t, w.Close())
	for _, gone := range []*channel.Window{nil, {}, w} {
		require.Negative(t, ibchan.Registered(gone, 0, 1, ibchan.Int8).Len())
	}
}

func TestRegisteredGPUBuffers(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
		return
	}
	w := ranktest.Windows(t, mustConnect(t, byExchange(t, 2, ranktest.GPUNVL.Config(small))), 100)[0]
	b := ibchan.Registered(w, 8, 40, ibchan.Float32).Slice(2, 3)
	_, offset := b.Window()
	require.Equal(t, []any{16, 12, w.Span().Ptr + 16, ibchan.GPUMemory}, []any{offset, b.Len(), b.Ptr(), b.Memory()})
	require.Nil(t, w.Mapped(1), "goroutines cannot use it")
}

func TestBufferKeepsEveryLengthTypeAndAddress(t *testing.T) {
	for _, n := range []int{0, 1, 1 << 32, 1<<54 - 1} {
		for _, typ := range []ibchan.DataType{ibchan.Int8, ibchan.Float64, 255} {
			b := ibchan.GPUBytes(math.MaxUint64, n, typ)
			require.Equal(t, []any{gpu.Ptr(math.MaxUint64), n, typ, ibchan.GPUMemory}, []any{b.Ptr(), b.Len(), b.Type(), b.Memory()})
			require.Nil(t, b.Bytes())
		}
	}
	for _, n := range []int{-1, math.MinInt, 1 << 54, math.MaxInt} {
		require.Negative(t, ibchan.GPUBytes(4096, n, ibchan.Int8).Len(), n)
	}
	require.Zero(t, ibchan.Host(make([]int32, 4)).Slice(2, 1).Ptr())
}

func TestBuffersOverlap(t *testing.T) {
	for _, b := range []ibchan.Buffer{ibchan.Host(make([]int32, 4)), ibchan.GPU[int32](4096, 4)} {
		require.True(t, b.Slice(0, 2).Overlaps(b.Slice(1, 2)))
		require.False(t, b.Slice(0, 2).Overlaps(b.Slice(2, 2)))
		require.False(t, b.Overlaps(b.Slice(1, 0)))
		require.False(t, b.Overlaps(b.Slice(1, 9)), "an invalid view has no bytes")
	}
}

func TestHoldChecksBuffers(t *testing.T) {
	comm := ranktest.Start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 1})[0].Comm
	var h ibchan.Hold
	defer h.Release()
	require.NoError(t, h.Check(comm, ibchan.Host(make([]int32, 4))))
	require.NoError(t, h.Check(comm, ibchan.Buffer{}))
	require.ErrorContains(t, h.Check(comm, ibchan.HostBytes(make([]byte, 5), ibchan.Int32)), "not whole elements")
	require.ErrorContains(t, h.Check(comm, ibchan.GPU[int32](4096, 4)), "uses host memory")
}
