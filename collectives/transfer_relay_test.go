package collectives_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/trace"
)

var simPaths = mixed(ranktest.HostSim, ranktest.GPUSim)

// startRelayed is start for groups that use TwoLevel.
func startRelayed(t *testing.T, spec ranktest.Job, shardBytes int) *job {
	j := start(t, spec, shardBytes)
	for _, b := range j.benches {
		b.Group = b.Group.Using(collectives.TwoLevel)
	}
	return j
}

func (j *job) allToAllV(t *testing.T, counts ...func(from, to int) int) {
	t.Helper()
	for _, count := range counts {
		j.must(t, func(b *ranktest.Bench) error { return tryAllToAllV(t, b, count) })
	}
}

// requireAllToAllVRan checks the algorithm in the trace of each rank's last call.
func (j *job) requireAllToAllVRan(t *testing.T, recorder *trace.Recorder, want collectives.Algorithm) {
	t.Helper()
	for _, r := range j.ranks {
		require.NoError(t, r.FlushEvents(t.Context()))
	}
	var got []string
	for _, r := range recorder.Recording() {
		if n := len(r.Calls); n > 0 {
			got = append(got, r.Calls[n-1].Collective+" "+r.Calls[n-1].Algorithm)
		}
	}
	name := want.String()
	if j.ranks[0].Device() != nil {
		name = name[:min(len(name), 8)]
	}
	require.Equal(t, slices.Repeat([]string{"alltoallv " + name}, len(j.ranks)), got)
}

func TestTwoLevelAllToAllV(t *testing.T) {
	// A header fills one of these slots.
	smallest := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1, ChannelBytes: 32, Depth: 2}}
	// On a GPU, the last of these counts gives several channels a share, and some none.
	counts := append(slices.Clone(unevenCounts), func(from, to int) int { return []int{2500, 1024, 1025, 3}[(from+2*to)%4] })
	for _, c := range []struct {
		hosts  []int
		cfg    ibchan.Config
		paths  []ranktest.Path
		counts int
	}{
		{[]int{0}, shallow, nvl, 5},
		{[]int{0, 0, 0}, shallow, nvl, 5},
		{[]int{0, 1, 2}, tiny, simPaths, 5},
		{[]int{0, 0, 1, 1}, smallest, simPaths, 3},
		{[]int{0, 0, 0, 1, 1, 1}, shallow, mixed(ranktest.HostSim, ranktest.HostGDASim, ranktest.GPUSim, ranktest.GPUGDATCP), 5},
		{[]int{0, 1, 2, 1, 0, 1, 1}, shallow, simPaths, 5},
		{[]int{0, 1, 1, 0, 1}, tiny, mixed(ranktest.HostTCP, ranktest.GPUTCP), 5},
	} {
		t.Run(fmt.Sprint(c.hosts), func(t *testing.T) {
			ranktest.Each(t, c.paths, func(t *testing.T, path ranktest.Path) {
				cfg, recorder := c.cfg, new(trace.Recorder)
				cfg.HostOf, cfg.Profiler = onHosts(c.hosts...), recorder
				j := startRelayed(t, ranktest.Job{Path: path, Ranks: len(c.hosts), Config: cfg}, 4*2500)
				j.allToAllV(t, counts[:c.counts]...)
				j.requireAllToAllVRan(t, recorder, collectives.TwoLevel)
				j.run(t, ranktest.Trial{Collective: plan.AllToAll, Algorithm: collectives.Direct, Count: 200}) // The channels are still in step.
			})
		})
	}
}

func TestTwoLevelAllToAllVWithLargeSlots(t *testing.T) {
	const most = 300_000
	ranktest.Each(t, mixed(ranktest.HostTCP, ranktest.GPUTCP), func(t *testing.T, path ranktest.Path) {
		cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 3, ChannelBytes: 128 << 10, Depth: 2}}
		j := startRelayed(t, ranktest.Job{Path: path, Ranks: 4, Config: cfg}, 4*most)
		j.allToAllV(t,
			func(from, to int) int { return most - 1001*from - to },
			func(from, to int) int { return []int{most, 5, 0, 23_001, 16<<10 - 4}[(from+2*to)%5] })
		if path.Memory == ibchan.HostMemory {
			n, err := j.ranks[0].Counters()
			require.NoError(t, err)
			require.NotZero(t, n.ZeroCopySent)
		}
	})
}

func (j *job) links() (peers [][]int) {
	peers = make([][]int, len(j.ranks))
	for rank, r := range j.ranks {
		for _, p := range r.Paths() {
			peers[rank] = append(peers[rank], p.Peer)
		}
	}
	return peers
}

// sim fails a link between rails, and the job has no other NIC to fall back on.
func TestAllToAllVKeepsToRails(t *testing.T) {
	const perHost = 3
	for name, kept := range map[string][]int{
		"whole":               {0, 1, 2, 3, 4, 5, 6, 7, 8},
		"one rank is missing": {0, 1, 2, 3, 5, 6, 7, 8},
		"one common rail":     {3, 8, 0, 1, 6, 2, 4},
	} {
		t.Run(name, func(t *testing.T) {
			ranktest.Each(t, simPaths, func(t *testing.T, path ranktest.Path) {
				cfg, _ := ranktest.OnRails(shallow, perHost)
				recorder := new(trace.Recorder)
				cfg.Profiler = recorder
				whole := ranktest.Start(t, patient(t, ranktest.Job{Path: path, Ranks: 3 * perHost, Config: cfg}))
				j := &job{ranks: make([]ranktest.Rank, len(kept))}
				require.NoError(t, errors.Join(ranktest.All(whole, func(r ranktest.Rank) error {
					key := slices.Index(kept, r.Rank())
					comm, err := r.Split(t.Context(), min(key, 0), key)
					if key >= 0 && err == nil {
						t.Cleanup(func() { _ = comm.Close() })
						j.ranks[key] = ranktest.Rank{Comm: comm, Stream: r.Stream}
					}
					return err
				})...))
				j.benches = ranktest.Benches(t, j.ranks, 4*1500)

				j.run(t, ranktest.Trial{Collective: plan.AllToAll, Algorithm: collectives.TwoLevel, Count: 16})
				before := j.links()
				j.allToAllV(t, unevenCounts...)
				j.requireAllToAllVRan(t, recorder, collectives.TwoLevel)
				require.Equal(t, before, j.links())
				for _, r := range j.ranks {
					path.Check(t, r.Comm)
				}
			})
		})
	}
}

func TestAllToAllVHeedsThePreference(t *testing.T) {
	for value, want := range map[string]collectives.Algorithm{"": collectives.Direct, "alltoall:two_level": collectives.TwoLevel} {
		t.Setenv("IBCHAN_ALGO", value)
		cfg, recorder := shallow, new(trace.Recorder)
		cfg.Profiler = recorder
		j := start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 4, Config: cfg}, 16)
		j.allToAllV(t, unevenCounts[1])
		j.requireAllToAllVRan(t, recorder, want)
	}
}

func TestShortMessagesOfAHostTravelTogether(t *testing.T) {
	const hosts, perHost = 3, 3
	ranktest.Each(t, simPaths, func(t *testing.T, path ranktest.Path) {
		cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: 4 << 10}, HostOf: ranktest.HostsOf(perHost)}
		j := startRelayed(t, ranktest.Job{Path: path, Ranks: hosts * perHost, Config: cfg}, 4*60)
		posts := func() (n int) {
			for rank, r := range j.ranks {
				counters, err := r.Counters()
				require.NoError(t, err)
				for _, c := range counters.Channels {
					if c.Peer/perHost != rank/perHost {
						n += int(c.Posts)
					}
				}
			}
			return n
		}
		j.allToAllV(t, unevenCounts[0]) // New links are tested with posts of their own.
		before := posts()
		j.allToAllV(t, func(from, to int) int { return (7*from + to) % 61 })
		require.Equal(t, hosts*perHost*(hosts-1), posts()-before)
	})
}

// Rank 1 is the relay for what rank 0 sends rank 3.
func TestCountsThatDifferAcrossARelayFailEveryRank(t *testing.T) {
	const sent = 6000
	for _, expected := range []int{0, sent - 1, 2 * sent} {
		t.Run(fmt.Sprint(expected), func(t *testing.T) {
			ranktest.Each(t, simPaths, func(t *testing.T, path ranktest.Path) {
				j := startRelayed(t, ranktest.Job{Path: path, Ranks: 4, Config: shallow}, 2*sent)
				j.benches[0].Arena.WritePattern(0, sent, ranktest.PatternOf(0), 0)
				j.benches[3].Arena.WriteSentinels(0, 4*sent)
				errs := j.calls(t, func(b *ranktest.Bench) error {
					recvCounts, sendCounts := make([]int, 4), make([]int, 4)
					switch b.Comm.Rank() {
					case 0:
						sendCounts[3] = sent
					case 3:
						recvCounts[0] = expected
					}
					return b.Group.AllToAllV(t.Context(), b.Arena.Buffer(sent, recvCounts[0], ibchan.Uint8), b.Arena.Buffer(0, sendCounts[3], ibchan.Uint8), recvCounts, sendCounts)
				})
				text := fmt.Sprintf("count is %d bytes on rank 3 and %d bytes on rank 0", expected, sent)
				ranktest.RequireError(t, errs[3], ibchan.ErrMismatch, text)
				for _, r := range j.ranks {
					ranktest.RequireError(t, r.Failure(t), ibchan.ErrMismatch, text)
				}
				j.benches[3].Arena.RequireSentinels(0, sent)
				j.benches[3].Arena.RequireSentinels(sent+expected, 3*sent-expected)
			})
		})
	}
}

// The odd rank's messages would be taken for headers.
func TestAllToAllVAlgorithmsThatDifferFailEveryRank(t *testing.T) {
	ranktest.Each(t, simPaths, func(t *testing.T, path ranktest.Path) {
		j := startRelayed(t, ranktest.Job{Path: path, Ranks: 4, Config: shallow}, 4*1500)
		j.benches[1].Group = j.benches[1].Group.Using(collectives.Direct)
		errs := j.all(func(b *ranktest.Bench) error { return tryAllToAllV(t, b, unevenCounts[2]) })
		requireErrors(t, errs, ibchan.ErrMismatch, "plan is ", `"direct" on rank 1`)
	})
}

// Rank 5 never calls. Its peers wait for its fingerprint, and ranks 0 and 2 are in the middle of their flows.
func TestTwoLevelAllToAllVEndsWithoutARelay(t *testing.T) {
	for _, c := range []struct {
		name, text string
		kind       error
		end        func(relay ranktest.Rank) error
	}{
		{"abort", "rank 5: abort: enough", ibchan.ErrAborted, func(r ranktest.Rank) error { r.Abort(errors.New("enough")); return nil }},
		{"close", "rank 5 has closed", ibchan.ErrPeerLost, func(r ranktest.Rank) error { return r.Close() }},
	} {
		t.Run(c.name, func(t *testing.T) {
			ranktest.Each(t, simPaths, func(t *testing.T, path ranktest.Path) {
				j := startRelayed(t, ranktest.Job{Path: path, Ranks: 6, Config: shallow}, 4*1500)
				j.allToAllV(t, unevenCounts[0])
				var calls []func() error
				for _, b := range j.benches[:5] {
					calls = append(calls, func() error { return tryAllToAllV(t, b, unevenCounts[2]) })
				}
				running := ranktest.Go(calls...)
				running.RequireBlocked(t)
				require.NoError(t, c.end(j.ranks[5]))
				for range calls {
					ranktest.RequireError(t, running.Next(t), c.kind, c.text)
				}
			})
		})
	}
}

func TestTwoLevelAllToAllVAllocatesNothing(t *testing.T) {
	j := startRelayed(t, ranktest.Job{Path: ranktest.HostNVL, Ranks: 2, Config: tiny}, 4*1500)
	mine, _ := stageAllToAllV(t, j.benches[0], unevenCounts[2])
	theirs, _ := stageAllToAllV(t, j.benches[1], unevenCounts[2])
	ranktest.RequireNoAllocations(t, 50, mine, theirs)
}

func TestGraphOfTwoLevelAllToAllV(t *testing.T) {
	cfg := shallow
	cfg.HostOf = onHosts(0, 1, 1, 0, 1)
	j := startRelayed(t, ranktest.Job{Path: ranktest.GPUTCP.Mixed(), Ranks: 5, Config: cfg}, 4*1500)
	// The capture is the first call, and so links the peers and uploads the schedule.
	graphs := j.capture(t, func(b *ranktest.Bench) error {
		call, _ := stageAllToAllV(t, b, unevenCounts[3])
		return call()
	})
	for range 3 {
		j.must(t, func(b *ranktest.Bench) error {
			_, check := stageAllToAllV(t, b, unevenCounts[3])
			return check(func() error { return graphs[b.Comm.Rank()].Launch(b.Stream) })
		})
		j.allToAllV(t, unevenCounts[2])
	}
}

// The stand-in runs no kernel, so a call that gets as far as its launch has linked its peers and uploaded its schedule.
func TestTwoLevelAllToAllVLoadsOnGPUs(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	j := startRelayed(t, ranktest.Job{Path: ranktest.GPUSim.Mixed(), Ranks: 4, Config: shallow}, 16)
	require.ErrorContains(t, tryAllToAllV(t, j.benches[0], unevenCounts[1]), "cuLaunchKernelEx")
}
