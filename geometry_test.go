package ibchan_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestGeometryFillsInDefaults(t *testing.T) {
	// The fields in order, as given and as resolved.
	for given, want := range map[[5]int][5]int{
		{}:                            {8, 512 << 10, 4, 1, 64},
		{0, 0, 100}:                   {8, 100 * 128 << 10, 100, 1, 100},
		{1, 32, 2, 1, 2}:              {1, 32, 2, 1, 2},
		{1, 1 << 30, 1024, 64, 32768}: {1, 1 << 30, 1024, 64, 32768},
		// Default slots shrink to keep a peer's rings within 1 GiB.
		{4096}:          {4096, 256 << 10, 4, 1, 64},
		{3000, 0, 1000}: {3000, 352_000, 1000, 1, 1000},
	} {
		g, err := ibchan.ResolveGeometry(geometry(given))
		require.NoError(t, err)
		require.Equal(t, geometry(want), g)
		require.Equal(t, want[1], g.SlotBytes()*g.Depth)
	}
	require.Zero(t, ibchan.Geometry{}.SlotBytes())
}

func TestGPUsOfOneHostGetTheChannelsThatFit(t *testing.T) {
	for _, c := range []struct {
		asked          ibchan.Geometry
		gpus           []byte
		channels, slot int
	}{
		{gpus: []byte{0, 1}, channels: 32, slot: 128 << 10},
		{gpus: []byte{0, 1, 2, 3, 4, 5, 6, 7}, channels: 32, slot: 32 << 10},
		{gpus: []byte{0, 1, 2, 3}, channels: 32, slot: 64 << 10},
		{gpus: []byte{0, 0, 0}, channels: 32, slot: 64 << 10},
		{gpus: []byte{1, 0, 0, 0, 0, 0}, channels: 24, slot: 32 << 10},
		{gpus: make([]byte, 8), channels: 16, slot: 32 << 10},
		{gpus: make([]byte, 20), channels: 8, slot: 16 << 10},
		{asked: ibchan.Geometry{Channels: 8}, gpus: make([]byte, 8), channels: 8, slot: 16 << 10},
		{asked: ibchan.Geometry{Channels: 5}, gpus: []byte{0, 1}, channels: 5, slot: 128 << 10},
		{asked: ibchan.Geometry{ChannelBytes: 64 << 20}, gpus: []byte{0, 1}, channels: 8, slot: 16 << 20},
	} {
		g, err := ibchan.MappedGeometry(c.asked, c.gpus...)
		require.NoError(t, err)
		require.Equal(t, [2]int{c.channels, c.slot}, [2]int{g.Channels, g.SlotBytes()}, "GPUs %v", c.gpus)
	}
}

func geometry(f [5]int) ibchan.Geometry {
	return ibchan.Geometry{Channels: f[0], ChannelBytes: f[1], Depth: f[2], QPsPerConnection: f[3], QueueDepth: f[4]}
}

func TestGeometryNamesTheInvalidField(t *testing.T) {
	for _, c := range []struct {
		field  int
		name   string
		values []int
	}{
		{0, "Channels", []int{4097}},
		{1, "ChannelBytes", []int{48, 65, 80, 1<<27 + 64}},
		{2, "Depth", []int{1, 1025, 1 << 60}},
		{3, "QPsPerConnection", []int{65}},
		{4, "QueueDepth", []int{3, 32769}},
	} {
		for _, value := range append(c.values, -1, math.MinInt, math.MaxInt) {
			var fields [5]int
			fields[c.field] = value
			ranktest.RequireError(t, errOf(ibchan.ResolveGeometry(geometry(fields))), ibchan.ErrInvalid, "Geometry."+c.name+" is ")
		}
	}
}
