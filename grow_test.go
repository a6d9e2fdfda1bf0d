package ibchan_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// grow has ranks take in newcomers. It returns the old ranks' new communicators, in their old order, and then the newcomers'.
func grow(t *testing.T, ranks []ranktest.Rank, addr string, newcomers ...ibchan.Config) []ranktest.Rank {
	t.Helper()
	var added []int
	for _, cfg := range newcomers {
		added = append(added, cfg.Rank)
	}
	grown := make([]ranktest.Rank, len(ranks))
	calls := ranktest.Go(func() error {
		return errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
			next, err := r.Grow(t.Context(), addr, added...)
			if err == nil {
				grown[r.Rank()].Comm = next
				t.Cleanup(func() { require.NoError(t, next.Close()) })
			}
			return err
		})...)
	})
	came, errs := connect(t, newcomers)
	require.NoError(t, errors.Join(calls.Next(t), errors.Join(errs...)))
	return append(grown, came...)
}

// lose closes some ranks, and returns the communicator of the others.
func lose(t *testing.T, ranks []ranktest.Rank, lost ...int) []ranktest.Rank {
	t.Helper()
	var staying []ranktest.Rank
	for _, r := range ranks {
		if slices.Contains(lost, r.Rank()) {
			require.NoError(t, r.Close())
		} else {
			staying = append(staying, r)
		}
	}
	rest := make([]ranktest.Rank, len(staying))
	require.NoError(t, errors.Join(ranktest.All(staying, func(r ranktest.Rank) error {
		next, _, err := r.Shrink(t.Context())
		if err == nil {
			rest[next.Rank()].Comm = next
			t.Cleanup(func() { require.NoError(t, next.Close()) })
		}
		return err
	})...))
	return rest
}

func TestGrowGivesRanksTheirNumbersBack(t *testing.T) {
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		path.Require(t)
		requireNoLeaks(t, "4 ranks", func(t *testing.T) {
			cfgs := byAddr(t, 4, path.Config(small))
			rest := lose(t, mustConnect(t, cfgs), 0, 2)
			whole := requireGroup(t, grow(t, rest, "", cfgs[2], cfgs[0]), 3, 0, 2, 1)
			path.Check(t, whole[1].Comm)
			requireWorking(t, rest)
			requireGroup(t, grow(t, lose(t, whole, 3), "", cfgs[3]), 0, 1, 2, 3)
		})
	})
}

// The default geometry of six ranks is not that of one, and a job of one rank has had no use for its secret.
func TestGrowFromOneRank(t *testing.T) {
	t.Setenv("IBCHAN_SECRET", "a test's secret")
	oneChannel := ibchan.Geometry{Channels: 1}
	cfgs := byAddr(t, 6, ibchan.Config{Geometry: oneChannel})
	alone := mustConnect(t, []ibchan.Config{{Size: 1, Geometry: oneChannel}})
	six := requireGroup(t, grow(t, alone, cfgs[0].Addr, cfgs[1:]...), 0, 1, 2, 3, 4, 5)
	require.NotEqual(t, alone[0].Geometry(), six[0].Geometry())
	// The address is now that of the last Grow.
	requireGroup(t, grow(t, lose(t, six, 1), "", cfgs[1]), 0, 5, 1, 2, 3, 4)
}

func TestGrowAfterAnExchange(t *testing.T) {
	newcomer := byAddr(t, 3, small)[2]
	cfg := small
	cfg.Secret = slices.Clone(newcomer.Secret)
	ranks := mustConnect(t, byExchange(t, 2, cfg))
	clear(cfg.Secret)
	requireGroup(t, grow(t, ranks, newcomer.Addr, newcomer), 0, 1, 2)
}

func TestGrowAdmitsOnlyMembers(t *testing.T) {
	cfgs := byAddr(t, 3, small)
	rest := lose(t, mustConnect(t, cfgs), 2)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	growing := func(r ranktest.Rank) func() error {
		return func() error {
			_, err := r.Grow(ctx, "", 2)
			return err
		}
	}
	calls := ranktest.Go(growing(rest[0]), growing(rest[1]))
	stranger := cfgs[2]
	stranger.Secret = []byte("another job's secret")
	_, err := ibchan.Connect(t.Context(), stranger)
	require.ErrorContains(t, err, "secret")
	calls.RequireBlocked(t)

	// The ranks give up, go on as they were, and later take in a member.
	cancel()
	require.Error(t, calls.Next(t))
	require.Error(t, calls.Next(t))
	requireWorking(t, rest)
	requireGroup(t, grow(t, rest, "", cfgs[2]), 0, 1, 2)
}

func TestGrowNamesTheRankThatNeverComes(t *testing.T) {
	ranks := mustConnect(t, byAddr(t, 2, small))
	for _, err := range ranktest.All(ranks, func(r ranktest.Rank) error {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		_, err := r.Grow(ctx, "", 2)
		return err
	}) {
		require.ErrorContains(t, err, "rank 2 never joined")
	}
	requireWorking(t, ranks)
}

func TestGrowEndsWithItsParent(t *testing.T) {
	ranks := mustConnect(t, byAddr(t, 1, small))
	calls := ranktest.Go(func() error {
		_, err := ranks[0].Grow(t.Context(), "", 1)
		return err
	})
	calls.RequireBlocked(t)
	require.NoError(t, ranks[0].Close())
	require.ErrorIs(t, calls.Next(t), ibchan.ErrClosed)
}

func TestGrowRefusesBadArguments(t *testing.T) {
	t.Setenv("IBCHAN_ADDR", "")
	t.Setenv("IBCHAN_SECRET", "a test's secret")
	ranks, addr := start(t, ranktest.HostNVL, 2), ranktest.FreeAddr(t)
	for text, c := range map[string]struct {
		addr  string
		added []int
	}{
		"at least one": {addr, nil}, "no rank 3 among 3": {addr, []int{3}}, "no rank -1": {addr, []int{-1}},
		"rank 2 is added twice": {addr, []int{2, 2}}, "need a rendezvous address": {"", []int{2}}, "host:port": {"nowhere", []int{2}},
	} {
		_, err := ranks[0].Grow(t.Context(), c.addr, c.added...)
		ranktest.RequireError(t, err, ibchan.ErrInvalid, text)
	}
	_, err := new(ibchan.Comm).Grow(t.Context(), addr, 1)
	require.ErrorIs(t, err, ibchan.ErrInvalid)
	requireWorking(t, ranks)

	for _, err := range ranktest.All(ranks, func(r ranktest.Rank) error {
		_, err := r.Grow(t.Context(), addr, r.Rank())
		return err
	}) {
		ranktest.RequireError(t, err, ibchan.ErrMismatch, "has another list")
	}
}

// By default the ranks that move up would take the next GPU.
func TestGrowKeepsEachRanksGPU(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 3}) {
		return
	}
	cfg := small
	cfg.Memory = ibchan.GPUMemory
	cfgs := byAddr(t, 2, cfg)
	newcomer := cfgs[0]
	newcomer.Size, newcomer.GPU = 3, "2"
	var gpus []int
	for _, r := range requireGroup(t, grow(t, mustConnect(t, cfgs), "", newcomer), 2, 0, 1) {
		gpus = append(gpus, r.Device().Ordinal())
		ranktest.GPUNVL.Check(t, r.Comm)
	}
	require.Equal(t, []int{2, 0, 1}, gpus)
}

func TestGrowOnGPU(t *testing.T) {
	ranktest.Each(t, []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP}, func(t *testing.T, path ranktest.Path) {
		path.Require(t)
		cfgs := byAddr(t, 3, path.Config(small))
		whole := requireGroup(t, grow(t, lose(t, mustConnect(t, cfgs), 1), "", cfgs[1]), 0, 2, 1)
		for i := range whole {
			stream, err := whole[i].Device().NewStream()
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, errors.Join(whole[i].Close(), stream.Close())) })
			whole[i].Stream = stream
			path.Check(t, whole[i].Comm)
		}
		benches := ranktest.Benches(t, whole, 4000)
		require.NoError(t, errors.Join(ranktest.All(whole, func(r ranktest.Rank) error {
			return benches[r.Rank()].Try(ranktest.Trial{Op: oracle.Sum, Type: oracle.Float32, Count: 1000})
		})...))
	})
}
