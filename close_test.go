package ibchan_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestCloseWakesCallsAndFreesEverything(t *testing.T) {
	for _, path := range ranktest.HostPaths {
		requireNoLeaks(t, path.Name, func(t *testing.T) {
			before := ranktest.Held(t)
			ranks := start(t, path, 3)
			window := ranktest.Windows(t, ranks, 100)[0]
			requireWorking(t, ranks)
			require.Greater(t, ranktest.Held(t).SharedBytes, before.SharedBytes)

			r := ranks[0]
			requireEnd := block(t, waits(t.Context(), t, r, 1)...)
			closes := ranktest.Go(r.Close, r.Close)
			require.NoError(t, errors.Join(closes.Next(t), closes.Next(t), r.Close()))
			requireEnd(ibchan.ErrClosed, "the communicator is closed")

			later := ranktest.Go(waits(t.Context(), t, r, 2)...)
			for range cap(later) {
				require.ErrorIs(t, later.Next(t), ibchan.ErrClosed)
			}
			to, _ := r.Ends(t, 1, 1)
			require.ErrorIs(t, to.Put(t.Context(), window.Slice(0, 1), window.Slice(0, 1)), ibchan.ErrClosed)
			require.ErrorIs(t, errOf(r.Counters()), ibchan.ErrClosed)
			require.Nil(t, window.Bytes())
			require.NoError(t, window.Close())
			r.Abort(nil)
			require.ErrorIs(t, r.Err(), ibchan.ErrClosed)
		})
	}
}

// Rank 0 closes as soon as its last call returns, with credits still owed to it.
func TestCloseDeliversWhatWasSent(t *testing.T) {
	slow := ranktest.HostSim
	slow.Name += "-slow"
	ranktest.Each(t, append([]ranktest.Path{slow}, ranktest.HostPaths...), func(t *testing.T, path ranktest.Path) {
		cfg := small
		cfg.Geometry.QueueDepth = 4
		if path == slow {
			cfg.NIC = sim.New(sim.Config{Seed: 1, Reorder: true, MaxDelay: 3 * time.Millisecond})
		}
		const n = 9*slotBytes + 1
		want, closed := ranktest.PatternOf(1).Bytes(n), make(chan struct{})
		ranktest.Run(t, ranktest.Job{Path: path, Ranks: 3, Config: cfg}, func(t *testing.T, r ranktest.Rank) {
			ctx := t.Context()
			if r.Rank() == 0 {
				defer close(closed)
			}
			window, err := r.NewWindow(ctx, n)
			require.NoError(t, err)
			got := ranktest.Sentinels(n)
			switch r.Rank() {
			case 0:
				copy(window.Bytes(), want)
				to1, _ := r.Ends(t, 1, 0)
				to2, _ := r.Ends(t, 2, 0)
				require.NoError(t, errors.Join(
					to1.Send(ctx, want), to2.Send(ctx, want[:3*slotBytes]), to2.PutSignal(ctx, window.Slice(0, n), window.Slice(0, n)), r.Close()))
				return
			case 1:
				_, from := r.Ends(t, 0, 0)
				require.NoError(t, from.Recv(ctx, got))
				require.Equal(t, want, got)
			case 2:
				<-closed
				time.Sleep(300 * time.Millisecond) // until rank 0 counts as gone
				_, from := r.Ends(t, 0, 0)
				require.NoError(t, errors.Join(from.Recv(ctx, got[:3*slotBytes]), from.Wait(ctx, 1)))
				require.Equal(t, want[:3*slotBytes], got[:3*slotBytes])
				require.Equal(t, want, window.Bytes())
			}
			// The other two carry on.
			to, from := r.Ends(t, 3-r.Rank(), 1)
			require.NoError(t, errors.Join(to.Signal(ctx), from.Wait(ctx, 1), r.Err()))
		})
	})
}

// The sender closes while credits are on their way to it. Those that fail take the
// completions of earlier ones with them, and must not hold up the receiver.
func TestReceiverNeedsNoCreditsFromAClosedSender(t *testing.T) {
	want := ranktest.PatternOf(1).Bytes(5 * slotBytes)
	var tests sync.WaitGroup
	for seed := range uint64(100) {
		tests.Go(func() {
			t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
				cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1, ChannelBytes: 4 * slotBytes, QueueDepth: 4}}
				cfg.NIC = sim.New(sim.Config{Seed: seed, MaxDelay: 40 * time.Millisecond})
				ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
				to, _ := ranks[0].Ends(t, 1, 0)
				_, from := ranks[1].Ends(t, 0, 0)
				ctx, got := t.Context(), ranktest.Sentinels(len(want))
				require.NoError(t, errors.Join(to.Send(ctx, want[:4*slotBytes]), to.Flush(ctx)))
				last := ranktest.Go(func() error { return errors.Join(to.Send(ctx, want[4*slotBytes:]), to.Flush(ctx), ranks[0].Close()) })
				require.NoError(t, errors.Join(from.Recv(ctx, got[:4*slotBytes]), from.Recv(ctx, got[4*slotBytes:]), last.Next(t)))
				require.Equal(t, want, got)
			})
		})
	}
	tests.Wait()
}

// No barrier comes between the last collective and Close.
func TestRanksMayCloseInAnyOrder(t *testing.T) {
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		for round := range 20 {
			if ranktest.Brief() && round%5 != 1 {
				continue
			}
			cfg := small
			cfg.Geometry.QueueDepth = 4
			if path.NIC == "sim" {
				cfg.NIC = sim.New(sim.Config{Seed: uint64(round), Reorder: true, MaxDelay: time.Millisecond})
			}
			ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 3, Config: cfg})
			require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) error {
				group, err := collectives.New(r.Comm)
				if err != nil {
					return err
				}
				n := round * slotBytes
				group = group.Using([]collectives.Algorithm{collectives.Direct, collectives.Ring}[round%2])
				return errors.Join(group.AllGather(t.Context(), ibchan.Host(make([]byte, 3*n)), ibchan.Host(make([]byte, n))), r.Close())
			})...))
		}
	})
}

func TestCloseSaysWhatItCouldNotDeliver(t *testing.T) {
	for _, path := range []ranktest.Path{ranktest.HostSim, ranktest.HostGDADirect, ranktest.HostGDASim} {
		requireNoLeaks(t, path.Name, func(t *testing.T) {
			fabric := sim.New(sim.Config{})
			cfg := small
			cfg.NIC = fabric
			ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg})
			defer fabric.Stall(1)()
			to, _ := ranks[0].Ends(t, 1, 0)
			require.NoError(t, to.Send(t.Context(), []byte{1}))
			for range 2 {
				ranktest.RequireError(t, ranktest.Go(ranks[0].Close).Next(t), ibchan.ErrAborted, "still in flight")
			}
			ranktest.RequireError(t, ranks[1].Failure(t), ibchan.ErrAborted, "rank 0: close")
		})
	}
}

// The calls here never wait, so Close meets them in the middle of a copy.
func TestCloseUnderTraffic(t *testing.T) {
	ranktest.Each(t, ranktest.HostPaths, func(t *testing.T, path ranktest.Path) {
		for round := range 4 {
			requireNoLeaks(t, fmt.Sprint(round), func(t *testing.T) {
				ranks := start(t, path, 2)
				windows := ranktest.Windows(t, ranks, 64<<10)
				forever := func(call func() error) func() error {
					return func() (err error) {
						for err == nil {
							err = call()
						}
						return err
					}
				}
				var calls []func() error
				for _, r := range ranks {
					to, from := r.Ends(t, 1-r.Rank(), 0)
					puts, _ := r.Ends(t, 1-r.Rank(), 1)
					out, in, w := make([]byte, 1000), make([]byte, 1000), windows[r.Rank()]
					calls = append(calls,
						forever(func() error { return to.Send(t.Context(), out) }),
						forever(func() error { return from.Recv(t.Context(), in) }),
						forever(func() error { return puts.Put(t.Context(), w.Slice(0, 32<<10), w.Slice(32<<10, 32<<10)) }))
				}
				running := ranktest.Go(calls...)
				running.RequireBlocked(t)
				if round > 0 {
					ranks[0].Abort(nil) // Close then has nothing to drain.
				}
				for _, err := range ranktest.All(ranks, func(r ranktest.Rank) error { return r.Close() }) {
					if err != nil {
						require.ErrorContains(t, err, "still in flight")
					}
				}
				for range calls {
					err := running.Next(t)
					// A Close that finds a quiet moment leaves in good order, while its peer still needs it.
					left := round == 0 && errors.Is(err, ibchan.ErrPeerLost) && strings.Contains(err.Error(), "has closed its communicator")
					require.True(t, left || errors.Is(err, ibchan.ErrClosed) || errors.Is(err, ibchan.ErrAborted), "%v", err)
				}
			})
		}
	})
}

func TestCloseLeavesMemoryToACallUntilItReturns(t *testing.T) {
	requireNoLeaks(t, "step", func(t *testing.T) {
		ranks := start(t, ranktest.HostNVL, 2)
		to, _ := ranks[0].Ends(t, 1, 0)
		entered, closed := make(chan struct{}), make(chan struct{})
		call := ranktest.Go(func() error {
			step := channel.Step{To: []*channel.Sender{to}}
			return step.Run(t.Context(), slotBytes, func(out, _ [][]byte) {
				close(entered)
				<-closed
				clear(out[0]) // It would fault if the ring were unmapped.
			})
		})
		<-entered
		require.NoError(t, ranks[1].Close())
		err := ranktest.Go(ranks[0].Close).Next(t)
		held := ranktest.Held(t).SharedBytes
		close(closed)
		require.NoError(t, call.Next(t))
		require.NoError(t, err)
		require.Eventually(t, func() bool { return ranktest.Held(t).SharedBytes < held }, 15*time.Second, time.Millisecond)
	})
}
