package collectives_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/dtype"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// requireRefusals makes every bad call on one rank of four, and checks that none
// touches the arena, which has 1 KiB.
func requireRefusals(t *testing.T, r ranktest.Rank, g *collectives.Group, a ranktest.Arena) {
	ctx := t.Context()
	a.WriteSentinels(0, 1024)
	ints := func(at, count int) ibchan.Buffer { return a.Buffer(4*at, 4*count, ibchan.Int32) }
	whole, part := ints(40, 72), ints(200, 18)
	refuse := func(text string, errs ...error) {
		t.Helper()
		for _, err := range errs {
			ranktest.RequireError(t, err, ibchan.ErrInvalid, text)
		}
	}
	bothCalls := func(g *collectives.Group, whole, part ibchan.Buffer) []error {
		return []error{g.ReduceScatter(ctx, part, whole, collectives.Sum), g.AllGather(ctx, whole, part)}
	}

	refuse("reduce_scatter: invalid argument: src has 73 elements, but must have the 18 of dst for each of 4 ranks",
		g.ReduceScatter(ctx, part, ints(40, 73), collectives.Sum))
	refuse("all_gather: invalid argument: dst has 73 elements, but must have the 19 of src", g.AllGather(ctx, ints(40, 73), ints(200, 19)))
	for _, pair := range [][2]ibchan.Buffer{{ints(40, 68), part}, {ints(40, 76), part}, {part, whole}, {whole, ints(200, 0)}, {ints(40, 0), part}} {
		refuse("for each of 4 ranks", bothCalls(g, pair[0], pair[1])...)
	}
	refuse("for each of 4 ranks", bothCalls(g, a.Buffer(0, 73, ibchan.Uint8), a.Buffer(800, 18, ibchan.Uint8))...)

	// From one element over the start to one over the end, but for the place that is allowed.
	for at := 40 - 17; at < 40+72; at++ {
		if at != 40+18*r.Rank() {
			refuse(fmt.Sprintf("at byte %d; in place, rank %d's part starts at byte %d", 4*(at-40), r.Rank(), 72*r.Rank()), bothCalls(g, whole, ints(at, 18))...)
		}
	}
	for _, at := range []int{100 - 17, 100 + 18*r.Rank() + 1, 100 + 71} {
		refuse("overlaps", bothCalls(g, a.Buffer(100, 72, ibchan.Int8), a.Buffer(at, 18, ibchan.Int8))...)
	}

	refuse("holds float32", bothCalls(g, whole, a.Buffer(800, 72, ibchan.Float32))...)
	refuse("71 bytes are not whole elements of int32", bothCalls(g, a.Buffer(0, 284, ibchan.Int32), a.Buffer(800, 71, ibchan.Int32))...)
	for _, typ := range []ibchan.DataType{0, dtype.Limit, 255} {
		refuse(fmt.Sprintf("unknown data type DataType(%d)", typ), bothCalls(g, a.Buffer(0, 288, typ), a.Buffer(800, 72, typ))...)
	}
	for _, op := range []collectives.Op{0, collectives.Avg + 1} {
		refuse(fmt.Sprintf("unknown operator Op(%d)", op), g.ReduceScatter(ctx, part, whole, op))
	}
	refuse("unknown algorithm Algorithm(99)", bothCalls(g.Using(99), whole, part)...)
	refuse("the group is deterministic", g.Using(collectives.Ring).Deterministic().ReduceScatter(ctx, part, whole, collectives.Sum))
	// The last count's bytes wrap round to the right length.
	for _, count := range []int{-1, math.MaxInt, 1<<62 + 18} {
		refuse("negative or too large", bothCalls(g, whole, ibchan.GPU[int32](part.Ptr(), count))...)
	}
	var noContext context.Context
	refuse("the context is nil", g.AllGather(noContext, whole, part))

	host := make([]int32, 18)
	hostAsDevice := ibchan.GPU[int32](gpu.Ptr(abi.Addr(abi.AsBytes(host))), 18)
	if r.Device() == nil {
		refuse("given as GPU memory, but the communicator uses host memory", bothCalls(g, whole, hostAsDevice)...)
	} else {
		if !(*cuda.Device)(r.Device()).Properties().Pageable {
			refuse("is a host pointer", bothCalls(g, whole, hostAsDevice)...)
		}
		refuse("is a host pointer", bothCalls(g, ibchan.GPU[int32](0, 72), part)...)
		refuse("it is host memory, but the communicator uses GPU memory", bothCalls(g, whole, ibchan.Host(host))...)
		refuse("not aligned for int32", bothCalls(g, whole, a.Buffer(802, 72, ibchan.Int32))...)
		refuse("past its allocation", bothCalls(g, ibchan.GPU[int32](whole.Ptr(), 4<<36), ibchan.GPU[int32](part.Ptr(), 1<<36))...)
		refuse("the stream is not on this rank's GPU", g.On(gpu.Stream{}).Barrier(ctx), g.On(gpu.Stream{}).SendRecv(ctx, collectives.Send(0, part)))
		refuse("the stream is not on this rank's GPU", bothCalls(g.On(gpu.Stream{}), whole, part)...)
	}
	refuseOtherCollectives(t, g, ints, refuse)
	refuseUnevenCalls(t, r, g, ints, refuse)
	refuseTransfers(t, r, g, ints, refuse)
	require.NoError(t, r.Wait(ctx))
	a.RequireSentinels(0, 1024)
}

// Only rank 1 makes the bad calls, so its next would be out of step if any had begun.
func TestBadArgumentsHarmNothing(t *testing.T) {
	ranktest.Each(t, []ranktest.Path{ranktest.HostNVL, ranktest.HostSim, ranktest.GPUNVL, ranktest.GPUSim}, func(t *testing.T, path ranktest.Path) {
		cfg, fabric := tiny, sim.New(sim.Config{})
		cfg.NIC = fabric
		ranktest.Run(t, ranktest.Job{Path: path, Ranks: 4, Config: cfg}, func(t *testing.T, r ranktest.Rank) {
			b := r.NewBench(t, 1024)
			// Many of the bad calls differ only in their addresses from these, which the group then knows.
			for i := 0; i < 2*len(both) && (path == ranktest.HostNVL || path == ranktest.GPUNVL); i++ {
				b.Run(ranktest.Trial{Op: both[i/2], Type: oracle.Int32, Count: 18, InPlace: i%2 == 0})
			}
			before := fabric.Stats()
			if r.Rank() == 1 {
				requireRefusals(t, r, b.Group, b.Arena)
			}
			r.Barrier(t)
			require.Equal(t, before, fabric.Stats())
			r.Barrier(t)
			for _, op := range both {
				b.Run(ranktest.Trial{Op: op, Type: oracle.Int32, Count: 18, Algorithm: collectives.Direct, InPlace: true})
			}
		})
	})
}

func TestBadArgumentsOnTheStandIn(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 4}) {
		return
	}
	fabric := sim.New(sim.Config{})
	ranks, groups := standInGroups(t, 4, ibchan.Config{Geometry: tiny.Geometry, NIC: fabric})
	before, r, group := fabric.Stats(), ranks[3], groups[3]
	a, elsewhere := r.NewArena(t, 1024), ranks[2].NewArena(t, 1024)
	requireRefusals(t, r, group, a)
	err := group.AllGather(t.Context(), a.Buffer(0, 16, ibchan.Uint8), elsewhere.Buffer(0, 4, ibchan.Uint8))
	ranktest.RequireError(t, err, ibchan.ErrInvalid, "is memory of GPU 2, not 3")
	require.Equal(t, before, fabric.Stats())
	require.NoError(t, r.Err())
}

func TestRepeatedCallRefusesAMisalignedBufferOnTheStandIn(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 2}) {
		return
	}
	r := ranktest.Start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2})[0]
	g, err := collectives.New(r.Comm)
	require.NoError(t, err)
	a := r.NewArena(t, 1024)
	// The stand-in refuses to launch a collective, and a batch puts that off until its end.
	err = g.Batch(t.Context(), func(g *collectives.Group) error {
		gather := func(dst, src int) error {
			return g.AllGather(t.Context(), a.Buffer(dst, 128, ibchan.Int32), a.Buffer(src, 64, ibchan.Int32))
		}
		require.NoError(t, gather(0, 512))
		ranktest.RequireError(t, gather(2, 512), ibchan.ErrInvalid, "not aligned for int32")
		ranktest.RequireError(t, gather(0, 514), ibchan.ErrInvalid, "not aligned for int32")
		return nil
	})
	require.ErrorContains(t, err, `kernel "ll_`)
}

// The buffers touch without overlapping, and on the host need no alignment at all.
func TestAdjacentBuffersAreAccepted(t *testing.T) {
	ranktest.Each(t, []ranktest.Path{ranktest.HostNVL, ranktest.GPUNVL}, func(t *testing.T, path ranktest.Path) {
		ranktest.Run(t, ranktest.Job{Path: path, Ranks: 2, Config: tiny}, func(t *testing.T, r ranktest.Rank) {
			const n = 400
			b, at := r.NewBench(t, 2*n), 4
			if r.Device() == nil {
				at = 1 + r.Rank()
			}
			before, whole, after := b.Arena.Buffer(at, n, ibchan.Int32), b.Arena.Buffer(at+n, 2*n, ibchan.Int32), b.Arena.Buffer(at+3*n, n, ibchan.Int32)
			b.Arena.WriteSentinels(at, 4*n)
			b.Arena.WritePattern(at, n, ranktest.PatternOf(r.Rank()), 0)
			require.NoError(t, errors.Join(
				b.Group.AllGather(t.Context(), whole, before), b.Group.ReduceScatter(t.Context(), after, whole, collectives.Sum), r.Wait(t.Context())))
			mine := ranktest.PatternOf(r.Rank())
			want := slices.Concat(mine.Bytes(n), ranktest.PatternOf(0).Bytes(n), ranktest.PatternOf(1).Bytes(n), (2 * mine).Bytes(n))
			ranktest.RequireBytes(t, want, b.Arena.Read(at, 4*n), "the three buffers")
		})
	})
}

func TestZeroValuesAreRefused(t *testing.T) {
	for _, comm := range []*ibchan.Comm{nil, {}} {
		_, err := collectives.New(comm)
		require.ErrorIs(t, err, ibchan.ErrInvalid)
	}
	var none ibchan.Buffer
	ctx := t.Context()
	for _, g := range []*collectives.Group{nil, {}} {
		_, loadErr := g.Load(ctx, nil)
		_, choiceErr := g.AlgorithmFor(plan.AllGather, none, none)
		adjusted := g.On(gpu.Stream{}).Deterministic()
		for _, err := range []error{
			g.AllGather(ctx, none, none), adjusted.ReduceScatter(ctx, none, none, collectives.Sum), loadErr, choiceErr,
			g.Early().Barrier(ctx), g.Using(collectives.Ring).Barrier(ctx), g.Unchecked().Barrier(ctx), g.Deterministic().Barrier(ctx),
			g.Barrier(ctx), g.SendRecv(ctx), g.AllToAllV(ctx, none, none, nil, nil), g.Run(ctx, nil, none, none, 0), g.Run(ctx, new(collectives.Program), none, none, 0),
		} {
			ranktest.RequireError(t, err, ibchan.ErrInvalid, "did not come from New")
		}
	}
}

func TestNamesParse(t *testing.T) {
	for name, want := range map[string]collectives.Op{
		"sum": collectives.Sum, "prod": collectives.Prod, "min": collectives.Min, "max": collectives.Max, "avg": collectives.Avg,
	} {
		got, err := collectives.ParseOp(name)
		require.NoError(t, err)
		require.Equal(t, want, got)
		require.Equal(t, name, got.String())
	}
	for name, want := range map[string]collectives.Algorithm{
		"auto": collectives.Auto, "direct": collectives.Direct, "ring": collectives.Ring, "pat": collectives.PAT,
		"hierarchical": collectives.Hierarchical, "one_shot": collectives.OneShot, "two_shot": collectives.TwoShot,
		"tree": collectives.Tree, "zero_copy": collectives.ZeroCopy, "nvls": collectives.NVLS,
	} {
		got, err := collectives.ParseAlgorithm(name)
		require.NoError(t, err)
		require.Equal(t, want, got)
		require.Equal(t, name, got.String())
	}
	for _, name := range []string{"", "butterfly", "Sum"} {
		_, err := collectives.ParseOp(name)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, fmt.Sprintf("unknown operator %q; there are sum, prod, min, max, avg", name))
		_, err = collectives.ParseAlgorithm(name)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, fmt.Sprintf("unknown algorithm %q; there are auto, direct, ring", name))
	}
}
