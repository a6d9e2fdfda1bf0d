package collectives_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// requireMismatch waits until every rank's communicator has failed with an error that says all of texts.
func (j *job) requireMismatch(t *testing.T, texts ...string) {
	t.Helper()
	for _, r := range j.ranks {
		require.Eventually(t, func() bool { return r.Err() != nil }, 4*time.Second, time.Millisecond)
		requireErrors(t, []error{r.Err()}, ibchan.ErrMismatch, texts...)
	}
}

// A rank that is far from the odd one may end its call, but only with the right result.
func TestEveryRankLearnsOfAMismatchBetweenHosts(t *testing.T) {
	const ranks = 6
	usual := ranktest.Trial{Collective: plan.Broadcast, Type: oracle.Int32, Count: 8}
	for want, change := range map[string]func(*ranktest.Trial){
		"root":       func(c *ranktest.Trial) { c.Root = ranks - 1 },
		"count":      func(c *ranktest.Trial) { c.Count = 0 },
		"plan":       func(c *ranktest.Trial) { c.Algorithm = collectives.Ring },
		"collective": func(c *ranktest.Trial) { c.Collective = plan.AllGather },
	} {
		// One rank differs, or a whole host, whose ranks then agree with each other.
		for _, firstOdd := range []int{ranks - 1, ranks - 2} {
			t.Run(fmt.Sprint(want, "-", firstOdd), func(t *testing.T) {
				ranktest.Each(t, mixed(ranktest.HostSim, ranktest.GPUSim), func(t *testing.T, path ranktest.Path) {
					j := start(t, ranktest.Job{Path: path, Ranks: ranks, Config: narrow}, 100)
					errs := j.all(func(b *ranktest.Bench) error {
						trial := usual
						if b.Comm.Rank() >= firstOdd {
							change(&trial)
						}
						return b.Try(trial)
					})
					j.requireMismatch(t, want)
					requireErrors(t, slices.DeleteFunc(errs, func(err error) bool { return err == nil }), ibchan.ErrMismatch, want)
				})
			})
		}
	}
}

// The others end the call without the odd rank.
func TestExchangeAgainstACallThatOthersFinish(t *testing.T) {
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1}, HostOf: ranktest.HostsOf(4), Timeout: 20 * time.Second}
	j := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 8, Config: cfg}, 16)
	errs := j.all(func(b *ranktest.Bench) error {
		if b.Comm.Rank() != 2 {
			return b.Try(ranktest.Trial{Collective: plan.Broadcast, Count: 16})
		}
		_, err := b.Exchange(t.Context(), nil)
		return err
	})
	require.ErrorIs(t, errs[2], ibchan.ErrMismatch)
	j.requireMismatch(t, `rank 2 calls "exchange"`, "broadcast")
}

// One kind of call is compared round the ring of ranks and the other along a rail, so no pair swaps fingerprints between the hosts.
func TestMismatchBetweenHostsThatShareNoPeer(t *testing.T) {
	cfg, _ := ranktest.OnRails(narrow, 2)
	cfg.Timeout = 20 * time.Second
	j := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 34, Config: ranktest.WithFallback(cfg)}, 16)
	requireErrors(t, j.all(func(b *ranktest.Bench) error {
		if b.Comm.Rank() >= 2 {
			return b.Call(ranktest.Trial{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Int32, Count: 4})
		}
		agreement, err := b.Agree(t.Context(), &channel.Call{Collective: "mine"})
		if err != nil {
			return err
		}
		return agreement.End(t.Context())
	}), ibchan.ErrMismatch, "mine", "all_reduce")
}

func TestAHostSendsBeforeTheOthersHaveCalled(t *testing.T) {
	j := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 4, Config: ibchan.Config{Geometry: ibchan.Geometry{Channels: 1}}}, 16)
	calls := make([]func() error, len(j.benches))
	for rank, b := range j.benches {
		calls[rank] = func() error {
			return b.Try(ranktest.Trial{Collective: plan.AllReduce, Algorithm: collectives.Leader, Op: oracle.Sum, Type: oracle.Int32, Count: 4})
		}
	}
	early := ranktest.Go(calls[:2]...)
	require.Eventually(t, func() bool {
		n, err := j.ranks[0].Counters()
		return err == nil && slices.ContainsFunc(n.Channels, func(c ibchan.ChannelCounters) bool { return c.Peer == 2 && c.Bytes == 16 })
	}, 10*time.Second, time.Millisecond)
	late := ranktest.Go(calls[2:]...)
	for range 2 {
		require.NoError(t, early.Next(t))
		require.NoError(t, late.Next(t))
	}
}

// On rails, the two-level AllToAllV and a ring have no pair of ranks on different hosts in common.
func TestMismatchOfHostsWithoutAPlan(t *testing.T) {
	ranktest.Each(t, mixed(ranktest.HostSim, ranktest.GPUSim), func(t *testing.T, path ranktest.Path) {
		cfg, _ := ranktest.OnRails(narrow, 2)
		j := start(t, ranktest.Job{Path: path, Ranks: 4, Config: ranktest.WithFallback(cfg)}, 16)
		requireErrors(t, j.calls(t, func(b *ranktest.Bench) error {
			if b.Comm.Rank() >= 2 {
				return b.Call(ranktest.Trial{Algorithm: collectives.Ring, Type: oracle.Int32, Count: 4})
			}
			none := b.Arena.Buffer(0, 0, ibchan.Int32)
			return b.Group.AllToAllV(t.Context(), none, none, make([]int, 4), make([]int, 4))
		}), ibchan.ErrMismatch, "alltoallv", "all_gather")
	})
}

var nicPaths = []ranktest.Path{ranktest.HostSim, ranktest.HostTCP, ranktest.HostGDASim, ranktest.GPUSim, ranktest.GPUTCP, ranktest.GPUGDATCP}

func broadcastFrom(root, count int) ranktest.Trial {
	return ranktest.Trial{Collective: plan.Broadcast, Algorithm: collectives.Direct, Type: oracle.Int32, Count: count, Root: root}
}

// A root can fill the slots of all channels. An empty call fills none, so then only the buffers for fingerprints hold it back.
func TestRootRunsAheadOfItsReceivers(t *testing.T) {
	const slots, buffers = 3 * 3, 32
	ranktest.Each(t, mixed(nicPaths...), func(t *testing.T, path ranktest.Path) {
		j := start(t, ranktest.Job{Path: path, Ranks: 4, Config: tiny}, 16)
		calls := func(b *ranktest.Bench, n, count int) (err error) {
			for ; n > 0 && err == nil; n-- {
				err = b.Try(broadcastFrom(0, count))
			}
			return err
		}
		root := j.benches[0]
		require.NoError(t, calls(root, slots, 4))
		require.NoError(t, calls(root, buffers-slots, 0))
		next := ranktest.Go(func() error { return calls(root, 2*buffers, 0) })
		// This is long enough for the watchdog to look, and to find the others merely late.
		time.Sleep(500 * time.Millisecond)
		require.Empty(t, next, "the root has overrun its receivers' buffers")
		require.NoError(t, errors.Join(ranktest.All(j.ranks[1:], func(r ranktest.Rank) error {
			return errors.Join(calls(j.benches[r.Rank()], slots, 4), calls(j.benches[r.Rank()], 3*buffers-slots, 0))
		})...))
		require.NoError(t, next.Next(t))
		j.run(t, ranktest.Trial{Op: oracle.Sum, Type: oracle.Int32, Count: 4})
	})
}

// Ranks that all take themselves for the root read no fingerprint, and wait for nobody.
func TestMismatchOfRanksThatOnlySend(t *testing.T) {
	for name, then := range map[string]func(*ranktest.Bench) error{
		"nothing follows": func(*ranktest.Bench) error { return nil },
		"a barrier follows": func(b *ranktest.Bench) error {
			return b.Try(ranktest.Trial{Collective: plan.Barrier})
		},
		"they go on slowly": func(b *ranktest.Bench) error {
			calls := 0
			for ; b.Try(broadcastFrom(b.Comm.Rank(), 0)) == nil; calls++ {
				time.Sleep(90 * time.Millisecond)
			}
			assert.Less(t, calls, 30, "only the full buffers ended the calls")
			return b.Err()
		},
		"they go on": func(b *ranktest.Bench) error {
			for {
				if b.Try(broadcastFrom(b.Comm.Rank(), 0)) != nil {
					return b.Err()
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			ranktest.Each(t, briefly(nicPaths), func(t *testing.T, path ranktest.Path) {
				j := start(t, ranktest.Job{Path: path, Ranks: 2, Config: tiny}, 16)
				j.run(t, broadcastFrom(0, 4))
				errs := j.all(func(b *ranktest.Bench) error {
					if b.Comm.Rank() == 1 {
						time.Sleep(300 * time.Millisecond) // Rank 0's first look finds nothing.
					}
					return errors.Join(b.Try(broadcastFrom(b.Comm.Rank(), 4)), then(b))
				})
				require.Equal(t, name == "nothing follows", errors.Join(errs...) == nil, "%v", errs)
				j.requireMismatch(t, "call 2 differs between ranks: root is ", "0 on rank 0", "1 on rank 1")
			})
		})
	}
}

// Whichever rank comes second finds the mismatch, in a call or in Close.
func TestMismatchOfRanksThatSendAndClose(t *testing.T) {
	ranktest.Each(t, mixed(ranktest.HostTCP, ranktest.GPUTCP), func(t *testing.T, path ranktest.Path) {
		for _, secondCloses := range []bool{false, true} {
			// The two map each other, so nothing that is sent to the first can fail. The third never calls.
			b := ranktest.Benches(t, ranktest.Start(t, ranktest.Job{Path: path, Ranks: 3, Config: tiny}), 16)
			require.NoError(t, b[0].Try(broadcastFrom(0, 0)))
			require.NoError(t, b[0].Close())
			require.NoError(t, b[1].Call(broadcastFrom(1, 0)))
			find := b[1].Err
			if secondCloses {
				find = b[1].Close
			}
			require.Eventually(t, func() bool { return find() != nil }, 4*time.Second, time.Millisecond)
			ranktest.RequireError(t, find(), ibchan.ErrMismatch, "call 1 differs between ranks: root is 1 on rank 1 and 0 on rank 0")
		}
	})
}

// The receivers' credits are for nobody by then, and must not fill the smallest queue.
func TestRootMayCloseBeforeOthersCall(t *testing.T) {
	const calls = 32
	ranktest.Each(t, briefly(nicPaths), func(t *testing.T, path ranktest.Path) {
		cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: calls / 2, ChannelBytes: 64, Depth: 2, QueueDepth: 2}}
		b := ranktest.Benches(t, ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg}), 16)
		for rank := range b {
			for range calls {
				require.NoError(t, b[rank].Try(broadcastFrom(0, 4)))
			}
			require.NoError(t, b[rank].Close())
			time.Sleep(400 * time.Millisecond) // The root is then taken to be gone.
		}
	})
}

func TestRootThatGoesOnToAnotherKindOfCall(t *testing.T) {
	exchange := func(t *testing.T, b *ranktest.Bench) error {
		_, err := b.Exchange(t.Context(), nil)
		return err
	}
	for want, calls := range map[string][2]func(*testing.T, *ranktest.Bench) error{
		`calls "exchange" after`: {exchange, exchange},
		`rank 0 has gone on to call 1 ("broadcast")`: {
			func(t *testing.T, b *ranktest.Bench) error {
				agreement, err := b.Agree(t.Context(), &channel.Call{Collective: "mine"})
				require.NoError(t, err)
				return agreement.End(t.Context())
			},
			func(t *testing.T, b *ranktest.Bench) error {
				_, from := b.Ends(t, 0, 0)
				return from.Recv(t.Context(), make([]byte, 1))
			},
		},
	} {
		j := start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: tiny}, 16)
		require.NoError(t, j.benches[0].Try(broadcastFrom(0, 4)))
		requireErrors(t, j.all(func(b *ranktest.Bench) error { return calls[b.Comm.Rank()](t, b) }), ibchan.ErrMismatch, want)
	}
}

// Each rank takes the one before it for the root, and the ring then sends only to the one after.
func TestMismatchIsFoundByALaterCallOnOtherLinks(t *testing.T) {
	ranktest.Each(t, []ranktest.Path{ranktest.HostSim, ranktest.GPUSim}, func(t *testing.T, path ranktest.Path) {
		j := start(t, ranktest.Job{Path: path, Ranks: 3, Config: tiny}, 16)
		j.run(t, ranktest.Trial{Collective: plan.Barrier, Algorithm: collectives.Direct})
		errs := j.all(func(b *ranktest.Bench) error {
			reduce := ranktest.Trial{Collective: plan.ReduceToRoot, Algorithm: collectives.Direct, Op: oracle.Sum, Type: oracle.Int32}
			reduce.Root = (b.Comm.Rank() + 2) % 3
			if err := b.Call(reduce); err != nil {
				return err
			}
			return b.Try(ranktest.Trial{Algorithm: collectives.Ring, Type: oracle.Int32, Count: 4})
		})
		requireErrors(t, errs, ibchan.ErrMismatch, "call 2 differs between ranks: root is ")
	})
}
