package ibchan_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/oracle"
	"github.com/ibchan/ibchan/internal/ranktest"
)

// Free memory is the GPU's figure, so no other process may be using it.
func TestEndedKernelsGiveBackGPUMemory(t *testing.T) {
	ranktest.Each(t, []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP, ranktest.GPUGDASim}, func(t *testing.T, path ranktest.Path) {
		path.Require(t)
		device, err := gpu.Select("", 0)
		require.NoError(t, err)
		free := func() int {
			n, err := device.FreeBytes()
			require.NoError(t, err)
			return n
		}
		var during int
		cycle := func(t *testing.T, end func(r ranktest.Rank, cancel func())) {
			ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2})
			ranktest.Windows(t, ranks, 8<<20)
			benches := ranktest.Benches(t, ranks, 4000)
			// The context has outlived the last cycle's kernel.
			require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
				return benches[r.Rank()].Try(ranktest.Trial{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Int32, Count: 1000})
			})...))
			during = free()

			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			require.NoError(t, benches[0].Group.Barrier(ctx))
			waiting := ranktest.Go(func() error { return ranks[0].Wait(ctx) })
			waiting.RequireBlocked(t)
			end(ranks[0], cancel)
			require.Error(t, waiting.Next(t))
			require.NoError(t, ranktest.Go(ranks[0].Stream.Sync).Next(t))
		}
		abort := func(r ranktest.Rank, _ func()) { r.Abort(nil) }
		t.Run("first use", func(t *testing.T) { cycle(t, abort) })
		before := free()
		for name, end := range map[string]func(ranktest.Rank, func()){
			"abort":  abort,
			"cancel": func(_ ranktest.Rank, cancel func()) { cancel() },
			"close":  func(r ranktest.Rank, _ func()) { require.ErrorIs(t, r.Close(), ibchan.ErrAborted) },
		} {
			requireNoLeaks(t, name, func(t *testing.T) { cycle(t, end) })
			require.Less(t, during, before)
			require.Eventually(t, func() bool { return free() >= before }, 5*time.Second, time.Millisecond)
		}
	})
}

func TestGPUCallsMayComeFromAnyGoroutine(t *testing.T) {
	ranktest.Run(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, func(t *testing.T, r ranktest.Rank) {
		b := r.NewBench(t, 400)
		var turn sync.Mutex
		var calls []func() error
		for range 100 {
			calls = append(calls, func() error {
				runtime.Gosched()
				turn.Lock()
				defer turn.Unlock()
				runtime.Gosched()
				return b.Try(ranktest.Trial{Op: oracle.Sum, Type: oracle.Int32, Count: 100})
			})
		}
		running := ranktest.Go(calls...)
		for range calls {
			require.NoError(t, running.Next(t))
		}
		r.Barrier(t)
	})
}
