package collectives_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// choice returns what a group would run for shards of n bytes, in place.
func choice(g *collectives.Group, size int, c plan.Collective, n int, buffer func(n int) ibchan.Buffer) (collectives.Algorithm, error) {
	shape, all := c.Shape(0, size, 0), buffer(size*n)
	return g.AlgorithmFor(c, all.Slice(0, shape.Outputs*n), all.Slice(0, shape.Inputs*n))
}

func TestAutoTakesRegisteredBuffersWhereTheyAre(t *testing.T) {
	const n = 1 << 20
	for perHost, want := range map[int]string{1: "zero_copy zero_copy two_shot", 2: "registered_two_level registered_two_level registered_two_level"} {
		cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1}, HostOf: ranktest.HostsOf(perHost)}
		b := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 4, Config: cfg}, n).benches[0]
		registered := func(n int) ibchan.Buffer { return ibchan.Registered(b.Window, 0, n, ibchan.Uint8) }
		for i, c := range builtins[:3] {
			got, err := choice(b.Group, 4, c, n, registered)
			require.NoError(t, err)
			require.Equal(t, strings.Fields(want)[i], got.String(), c)
		}
		got, err := b.Group.AlgorithmFor(plan.AllGather, registered(4*n), b.Arena.Buffer(0, n, ibchan.Uint8))
		require.NoError(t, err)
		require.False(t, got.NeedsRegistered(), "with only one buffer registered")
	}
}

func TestAutoReducesRegisteredBuffersInPlaceAmongMappedRanks(t *testing.T) {
	b := start(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 3, Config: tiny}, 100).benches[0]
	got, err := choice(b.Group, 3, plan.AllReduce, 100, func(n int) ibchan.Buffer { return ibchan.Registered(b.Window, 0, n, ibchan.Uint8) })
	require.NoError(t, err)
	require.Equal(t, collectives.ZeroCopy, got)
}

func TestAutoChoosesOnGPUs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	const most = 8 << 20
	b := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, most).benches[0]
	plain := func(n int) ibchan.Buffer { return b.Arena.Buffer(0, n, ibchan.Uint8) }
	registered := func(n int) ibchan.Buffer { return ibchan.Registered(b.Window, 0, n, ibchan.Uint8) }
	for _, c := range []struct {
		collective plan.Collective
		buffer     func(int) ibchan.Buffer
		want       map[int]string // by KiB in a shard
	}{
		{plan.AllReduce, plain, map[int]string{1024: "one_shot", 1025: "two_shot", 2049: "one_shot", most >> 10: "two_shot"}},
		{plan.AllReduce, registered, map[int]string{1024: "one_shot", 1025: "zero_copy"}},
		{plan.AllGather, registered, map[int]string{512: "direct", 513: "zero_copy"}},
	} {
		for kib, want := range c.want {
			got, err := choice(b.Group, 2, c.collective, kib<<10, c.buffer)
			require.NoError(t, err)
			require.Equal(t, want, got.String(), "%s of %d KiB", c.collective, kib)
		}
	}
}

func TestRegisteredBuffersAreForeseenToGoZeroCopy(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	const n = 4 << 20
	b := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, n).benches[0]
	choices := func() string {
		plain := func(n int) ibchan.Buffer { return b.Arena.Buffer(0, n, ibchan.Uint8) }
		short, err := choice(b.Group, 2, plan.AllGather, 1<<10, plain)
		require.NoError(t, err)
		long, err := choice(b.Group, 2, plan.AllGather, n, plain)
		require.NoError(t, err)
		return short.String() + " " + long.String()
	}
	require.Equal(t, "direct direct", choices())
	registration, err := b.RegisterBuffer(b.Arena.Span())
	require.NoError(t, err)
	require.Equal(t, "direct zero_copy", choices())
	lent, _ := private.Of(b.Comm).Mappings()
	require.Zero(t, lent, "asking must map nothing")
	require.NoError(t, registration.Close())
	require.Equal(t, "direct direct", choices())
}

func TestCallsWithARootGoZeroCopyOnlyOnRegistrations(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	const n = 4 << 20
	b := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 3}, n).benches[0]
	protocols := func(buffer ibchan.Buffer) (names []string) {
		for _, c := range []plan.Collective{plan.Broadcast, plan.ReduceToRoot} {
			protocol, err := b.Group.ProtocolFor(c, buffer, buffer)
			require.NoError(t, err)
			algorithm, err := b.Group.AlgorithmFor(c, buffer, buffer)
			require.NoError(t, err)
			names = append(names, algorithm.String()+" "+protocol.String())
		}
		return slices.Compact(names)
	}
	long := b.Arena.Buffer(0, n, ibchan.Uint8)
	require.Equal(t, []string{"two_shot simple"}, protocols(long))
	registration, err := b.RegisterBuffer(b.Arena.Span())
	require.NoError(t, err)
	require.Equal(t, []string{"two_shot zero_copy"}, protocols(long))
	require.Equal(t, []string{"direct ll"}, protocols(long.Slice(0, 1<<10)))
	require.Equal(t, []string{"two_shot simple"}, protocols(ibchan.Registered(b.Window, 0, n, ibchan.Uint8)))
	require.NoError(t, registration.Close())
}

// A stand-in GPU runs no kernels, but chooses as a real one does.
func TestProtocolsOnGPUs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	b := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2, Config: eightChannels}, 1<<20).benches[0]
	plain := func(n int) ibchan.Buffer { return b.Arena.Buffer(0, n, ibchan.Uint8) }
	registered := func(n int) ibchan.Buffer { return ibchan.Registered(b.Window, 0, n, ibchan.Uint8) }
	for _, c := range []struct {
		collective plan.Collective
		algorithm  collectives.Algorithm
		buffer     func(int) ibchan.Buffer
		want       map[int]string // by KiB in a shard
	}{
		{plan.ReduceScatter, collectives.Auto, plain, map[int]string{0: "simple", 256: "ll", 257: "simple"}},
		{plan.AllGather, collectives.Auto, registered, map[int]string{256: "ll", 257: "zero_copy"}},
		{plan.AllGather, collectives.NVLS, registered, map[int]string{1: "zero_copy"}},
		{plan.AllGather, collectives.Ring, registered, map[int]string{1: "simple"}},
		{plan.AllReduce, collectives.OneShot, plain, map[int]string{256: "ll", 257: "simple"}},
		{plan.AllReduce, collectives.TwoShot, plain, map[int]string{512: "ll", 513: "simple"}},
		{plan.Broadcast, collectives.Auto, plain, map[int]string{256: "ll", 257: "simple"}},
	} {
		for kib, want := range c.want {
			shape, all := c.collective.Shape(0, 2, 0), c.buffer(2*kib<<10)
			got, err := b.Group.Using(c.algorithm).ProtocolFor(c.collective, all.Slice(0, shape.Outputs*kib<<10), all.Slice(0, shape.Inputs*kib<<10))
			require.NoError(t, err)
			require.Equal(t, want, got.String(), "%s/%v of %d KiB", c.collective, c.algorithm, kib)
		}
	}
	_, err := b.Group.Using(collectives.Tree).ProtocolFor(plan.AllReduce, plain(8), plain(8))
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "this call has no tree algorithm")
}

func TestForcedAlgorithms(t *testing.T) {
	plain := func(n int) ibchan.Buffer { return ibchan.Host(make([]byte, n)) }
	group := func(path ranktest.Path, ranks int) *collectives.Group {
		return start(t, ranktest.Job{Path: path, Ranks: ranks, Config: narrow}, 0).benches[0].Group
	}
	g := group(ranktest.HostNVL, 2)
	var offered []string
	for _, c := range builtins {
		for a := collectives.Direct; a <= collectives.BruckTwoShot; a++ {
			got, err := choice(g.Using(a), 2, c, 8, plain)
			if !slices.Contains(collectives.Algorithms(c), a) {
				ranktest.RequireError(t, err, ibchan.ErrInvalid, "this call has no "+a.String()+" algorithm; it has ")
				continue
			}
			require.NoError(t, err)
			require.Equal(t, a, got)
			offered = append(offered, string(c)+"/"+a.String())
		}
	}
	require.ElementsMatch(t, plan.Builtins(), offered)
	_, err := choice(g, 2, plan.Custom, 8, plain)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, `there is no built-in collective "custom"`)

	g = group(ranktest.HostSim.Mixed(), 33)
	_, err = choice(g.Using(collectives.Hierarchical), 33, plan.AllGather, 8, plain)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "needs as many ranks on every host")
	_, err = choice(g.Using(collectives.ZeroCopy), 33, plan.AllGather, 8, plain)
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "serves up to 32 ranks, not 33")
}
