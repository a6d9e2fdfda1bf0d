package ibchan_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/bootstrap"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/internal/transport"
	"github.com/ibchan/ibchan/trace"
)

// Package internal/e2e/stresstest fails links at random, faulttest resets connections, and rdmatest takes real ports down.

var failoverPaths = []ranktest.Path{ranktest.HostSim, ranktest.GPUSim}

func onSim(network sim.Config, failbackTime time.Duration) (ibchan.Config, *sim.Fabric) {
	cfg, fabric := small, sim.New(network)
	cfg.NIC, private.OptionsOf(&cfg).FailbackTime = fabric, failbackTime
	return cfg, fabric
}

func awaitPath(t *testing.T, r ranktest.Rank, peer int, holds func(ibchan.Path) bool) {
	t.Helper()
	// The peer may have finished a link before this rank has.
	isIt := func(p ibchan.Path) bool { return p.Peer == peer && holds(p) }
	require.Eventually(t, func() bool { return slices.ContainsFunc(r.Paths(), isIt) }, 15*time.Second, time.Millisecond)
}

func awaitNICs(t *testing.T, r ranktest.Rank, peer int, nics ...string) {
	t.Helper()
	awaitPath(t, r, peer, func(p ibchan.Path) bool { return slices.Equal(p.NICs, nics) && p.Down == "" })
}

func countersOf(t *testing.T, r ranktest.Rank) ibchan.Counters {
	t.Helper()
	n, err := r.Counters()
	require.NoError(t, err)
	return n
}

type sharedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *sharedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *sharedLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// An unplugged port of sim never fails a request, so only its event can start the move.
func TestFailoverBorrowsAPortAndReturns(t *testing.T) {
	const n = 1000
	ranktest.Each(t, failoverPaths, func(t *testing.T, path ranktest.Path) {
		var log sharedLog
		var recorder trace.Recorder
		cfg, fabric := onSim(sim.Config{Seed: 1, SparePorts: 1, Reorder: true}, time.Hour)
		cfg.Logger, cfg.Profiler = slog.New(slog.NewTextHandler(&log, nil)), &recorder
		ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg})
		newDuet := func(from int) (d duet) {
			d.sender, d.receiver = ranktest.Players(t, ranks, from, 1-from, 0, n)
			return d
		}
		duets := []duet{newDuet(0), newDuet(1)}

		restore := fabric.Unplug(0, 0, 0)
		requireSendRecv(t, ranks)
		got := pathTo(ranks[0], 1)
		require.Equal(t, []string{"sim1"}, got.NICs)
		require.Equal(t, 1, got.Failovers)
		require.Equal(t, ibchan.Refusal{What: "sim0", Reason: "sim0: the port is down"}, got.Refused[len(got.Refused)-1])

		// Two windows are older than the move, and two newer.
		for _, d := range append(duets, newDuet(0), newDuet(1)) {
			put := step{Verb: ranktest.PutSignal, Offset: 1, Bytes: n - 2}
			d.play(t, []step{put, {Verb: ranktest.Flush}}, []step{{Verb: ranktest.Wait, Bytes: n}})
			ranktest.RequireBytes(t, delivered(n, put), d.receiver.Seen.Read(0, n), "the window as the signal came")
		}

		restore()
		for rank, r := range ranks {
			awaitNICs(t, r, 1-rank, "sim0")
			require.Len(t, pathTo(r, 1-rank).Refused, len(got.Refused)-1)
		}
		fabric.Blackhole(0, 0, 1) // The spare port must be out of use.
		requireSendRecv(t, ranks)
		for _, r := range ranks {
			counters := countersOf(t, r)
			require.Equal(t, [2]uint64{1, 1}, [2]uint64{counters.Failovers, counters.Failbacks})
			require.NoError(t, r.FlushEvents(t.Context()))
		}
		require.Regexp(t, `WARN msg="a link has failed over" rank=0 peer=1 from=\[sim0\] to=\[sim1\] took=\S+ cause="sim0: the port is down"`, log.String())
		require.Contains(t, log.String(), `INFO msg="a link has failed back" rank=1 peer=0 from=[sim1] to=[sim0]`)

		var timeline, summary bytes.Buffer
		require.NoError(t, errors.Join(recorder.Recording().WriteTimeline(&timeline), recorder.Recording().WriteSummary(&summary)))
		require.Regexp(t, `"name":"failover, rank 1".*"from":"sim0","to":"sim1","reason":"sim0: the port is down"`, timeline.String())
		require.Regexp(t, `"name":"failback, rank 0".*"from":"sim1","to":"sim0"}`, timeline.String())
		require.Contains(t, summary.String(), "Moves of rank 1's links, by failover or failback: 2.")
	})
}

// Ranks 0 and 2 are on rail 0, and both must leave it. Connect does not link ranks 0 and 3, of which rank 0 borrows rail 1.
func TestFailoverToAnotherRail(t *testing.T) {
	requireNoLeaks(t, "rails", func(t *testing.T) {
		cfg, fabric := onSim(sim.Config{Seed: 1, Rails: 2, Reorder: true}, time.Millisecond)
		ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 4, Config: cfg})
		restore := fabric.Blackhole(0, 0, 0)
		requireSendRecv(t, ranks)
		require.Equal(t, []string{"rail1/sim0", "rail1/sim0"}, slices.Concat(pathTo(ranks[0], 2).NICs, pathTo(ranks[2], 0).NICs))
		require.Zero(t, pathTo(ranks[1], 3).Failovers)

		// A communicator that is made meanwhile keeps to RDMA too.
		next := make([]ranktest.Rank, len(ranks))
		require.NoError(t, errors.Join(ranktest.All(ranks, func(r ranktest.Rank) (err error) {
			next[r.Rank()].Comm, err = r.Split(t.Context(), 0, r.Rank())
			return err
		})...))
		for _, r := range next {
			t.Cleanup(func() { require.NoError(t, r.Close()) })
		}
		requireWorking(t, next)
		require.Equal(t, []string{"rail1/sim0"}, pathTo(next[0], 2).NICs)

		// No event tells of the return.
		restore()
		awaitNICs(t, ranks[0], 2, "sim0")
		requireSendRecv(t, ranks)
	})
}

func TestFailoverOfALinkThatIsBeingMade(t *testing.T) {
	for name, takeDown := range map[string]func(*sim.Fabric, int, int, int) func(){"unplugged": (*sim.Fabric).Unplug, "silent": (*sim.Fabric).Blackhole} {
		t.Run(name, func(t *testing.T) {
			cfg, fabric := onSim(sim.Config{NICs: 2}, time.Millisecond)
			ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 4, Config: ranktest.WithFallback(cfg)})
			require.Len(t, ranks[0].Paths(), 2, "ranks 0 and 3 have no link yet")
			restore := takeDown(fabric, 3, 0, 1)
			requireSendRecv(t, ranks)
			require.Equal(t, []string{"sim0", "sim0"}, pathTo(ranks[0], 3).NICs)
			restore()
			awaitNICs(t, ranks[0], 3, "sim0", "sim1")
		})
	}
}

// The probes of rank 3 have passed when its port goes down. Those of rank 0 are then held for ever, and only rank 3 has the event.
func TestFailoverWhileOnlyThePeerIsProbing(t *testing.T) {
	cfg, fabric := onSim(sim.Config{SparePorts: 1}, time.Hour)
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim.Mixed(), Ranks: 4, Config: cfg})
	resume, signals := fabric.Stall(3), fabric.Stats().FetchAdds
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()
	linked := make(chan error, 1)
	go func() { linked <- ranks[0].Prepare(ctx, 3) }()
	require.Eventually(t, func() bool { return fabric.Stats().FetchAdds > signals }, 5*time.Second, time.Millisecond)
	time.Sleep(100 * time.Millisecond) // The rest of those probes pass.
	defer fabric.Unplug(3, 0, 0)()
	resume()
	require.NoError(t, <-linked)
	awaitNICs(t, ranks[3], 0, "sim1")
}

// The stand-in driver runs no kernels, but the probes of a link are replayed as any descriptors are.
func TestFailoverReadsCountersInGPUMemory(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	cfg, fabric := onSim(sim.Config{SparePorts: 1}, time.Hour)
	cfg.HostOf = ranktest.HostsOf(1)
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.GPUSim, Ranks: 4, Config: cfg})
	require.Len(t, ranks[0].Paths(), 2, "ranks 0 and 2 have no link yet")
	ranktest.Windows(t, ranks, 100)
	fabric.LoseAcks(0, 2, 2)
	require.NoError(t, ranks[0].Prepare(t.Context(), 2))
	require.Equal(t, 1, pathTo(ranks[0], 2).Failovers)

	fabric.Unplug(0, 0, 0)
	awaitNICs(t, ranks[0], 2, "sim1")
	require.Equal(t, ibchan.GPUMemory, pathTo(ranks[0], 2).Rings)
}

func TestFailoverPassesOverAPortThatLacksAWindow(t *testing.T) {
	cfg, fabric := onSim(sim.Config{SparePorts: 2}, time.Hour)
	cfg.NIC = hookedFabric{fabric, func(member ib.Member, nics []ib.NIC) ([]ib.NIC, error) {
		if slices.Contains(member.Ports, "rail0/sim1") {
			return []ib.NIC{windowlessNIC{nics[0]}}, nil
		}
		return nics, nil
	}}
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
	ranktest.Windows(t, ranks, 100)
	fabric.Unplug(0, 0, 0)
	awaitNICs(t, ranks[0], 1, "sim2")
}

func TestFlappingPortIsLeftOut(t *testing.T) {
	cfg, fabric := onSim(sim.Config{SparePorts: 1}, time.Minute)
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
	for flap := range 5 {
		restore := fabric.Unplug(1, 0, 0)
		awaitNICs(t, ranks[1], 0, "sim1")
		restore()
		if flap == 0 {
			awaitNICs(t, ranks[1], 0, "sim0")
		}
		requireSendRecv(t, ranks)
	}
	require.Equal(t, []string{"sim1"}, pathTo(ranks[1], 0).NICs)
	counters := countersOf(t, ranks[1])
	require.Equal(t, [2]uint64{2, 1}, [2]uint64{counters.Failovers, counters.Failbacks})

	// It is still better than none.
	fabric.Unplug(1, 0, 1)
	requireSendRecv(t, ranks)
	require.Equal(t, []string{"sim0"}, pathTo(ranks[1], 0).NICs)
}

// The first put and its signal arrive, and the receiver reuses the target, before the sender learns anything. The second
// put arrives without its signal, and its replay fails in the same way.
func TestFailoverRepeatsOnlyWhatThePeerHasNotSeen(t *testing.T) {
	const n = 100
	ctx := t.Context()
	cfg, fabric := onSim(sim.Config{}, time.Millisecond)
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
	windows := ranktest.Windows(t, ranks, 2*n)
	to, _ := ranks[0].Ends(t, 1, 0)
	_, from := ranks[1].Ends(t, 0, 0)
	want := ranktest.PatternOf(1).Bytes(2 * n)
	copy(windows[0].Bytes(), want)
	copy(windows[1].Bytes(), ranktest.Sentinels(2*n))

	// Pings to rank 0 are held, so there is no move until the stall ends.
	resume := fabric.Stall(0)
	fabric.LoseAcks(0, 1, 2)
	first, second := windows[0].Slice(0, n), windows[0].Slice(n, n)
	require.NoError(t, errors.Join(to.PutSignal(ctx, first, first), from.Wait(ctx, 1)))
	ranktest.RequireBytes(t, want[:n], windows[1].Bytes()[:n], "the first put")
	clear(windows[1].Bytes()[:n])
	require.NoError(t, to.PutSignal(ctx, second, second))
	fabric.Fail(0, 1, ib.Success)
	fabric.LoseAcks(0, 1, 1)
	resume()

	require.NoError(t, errors.Join(to.Flush(ctx), from.Wait(ctx, 1)))
	ranktest.RequireBytes(t, slices.Concat(make([]byte, n), want[n:]), windows[1].Bytes(), "the window")
	waiting := ranktest.Go(func() error { return from.Wait(ctx, 1) })
	waiting.RequireBlocked(t)
	require.NoError(t, errors.Join(to.Signal(ctx), waiting.Next(t)))
	require.Positive(t, countersOf(t, ranks[0]).Failovers)
}

func TestCloseWaitsForAFailover(t *testing.T) {
	// Pings to rank 0 are held, so the failover outlasts Close's usual wait.
	start := func(t *testing.T) (_ []ranktest.Rank, _ *sim.Fabric, finish func()) {
		t.Parallel()
		cfg, fabric := onSim(sim.Config{}, time.Millisecond)
		ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
		resume := fabric.Stall(0)
		return ranks, fabric, func() {
			time.Sleep(700 * time.Millisecond)
			resume()
		}
	}
	t.Run("of what it has sent", func(t *testing.T) {
		ranks, fabric, finish := start(t)
		to, _ := ranks[0].Ends(t, 1, 0)
		_, from := ranks[1].Ends(t, 0, 0)
		message, got := ranktest.PatternOf(1).Bytes(100), ranktest.Sentinels(100)
		fabric.Fail(0, 1, ib.RetriesExceeded)
		require.NoError(t, to.Send(t.Context(), message))
		closing := ranktest.Go(ranks[0].Close)
		finish()
		require.NoError(t, errors.Join(closing.Next(t), from.Recv(t.Context(), got)))
		ranktest.RequireBytes(t, message, got, "the message")
	})
	t.Run("that tells the peer what has arrived", func(t *testing.T) {
		ranks, fabric, finish := start(t)
		to, _ := ranks[0].Ends(t, 1, 0)
		_, from := ranks[1].Ends(t, 0, 0)
		fabric.LoseAcks(0, 1, 1)
		require.NoError(t, to.Signal(t.Context()))
		flushing := ranktest.Go(func() error { return to.Flush(t.Context()) })
		require.NoError(t, from.Wait(t.Context(), 1))
		closing := ranktest.Go(ranks[1].Close)
		finish()
		require.NoError(t, errors.Join(flushing.Next(t), closing.Next(t)))
	})
}

func TestCallsWaitForAWay(t *testing.T) {
	const tried = `sim0 of rank 1: the port is down; rail0/sim1 to rail0/sim1: a ping on sim1: transport retries exceeded`
	cutOff := func(t *testing.T, timeout time.Duration) (_ []ranktest.Rank, _ ranktest.Calls, restore func()) {
		cfg, fabric := onSim(sim.Config{SparePorts: 1}, 100*time.Millisecond)
		cfg.Timeout = timeout
		ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
		restore = fabric.Blackhole(1, 0, 1)
		fabric.Unplug(1, 0, 0)
		to, _ := ranks[0].Ends(t, 1, 0)
		calls := ranktest.Go(func() error { return errors.Join(to.Signal(t.Context()), to.Flush(t.Context())) })
		awaitPath(t, ranks[0], 1, func(p ibchan.Path) bool { return strings.Contains(p.Down, tried) })
		calls.RequireBlocked(t)
		return ranks, calls, restore
	}
	t.Run("one comes", func(t *testing.T) {
		ranks, calls, restore := cutOff(t, time.Minute)
		restore()
		require.NoError(t, calls.Next(t))
		require.Empty(t, pathTo(ranks[0], 1).Down)
		requireWorking(t, ranks)
	})
	t.Run("the deadline comes", func(t *testing.T) {
		t.Parallel()
		ranks, calls, _ := cutOff(t, 2*time.Second)
		ranktest.RequireError(t, calls.Next(t), ibchan.ErrTimeout, "rank 0 has no way to rank 1 (rail0/"+tried)
		ranktest.RequireError(t, ranks[1].Failure(t), ibchan.ErrTimeout, "rank 1 has no way to rank 0 (rail0/"+tried)
	})
	t.Run("the peer closes", func(t *testing.T) {
		t.Parallel()
		ranks, calls, _ := cutOff(t, time.Minute)
		require.NoError(t, ranks[1].Close())
		ranktest.RequireError(t, calls.Next(t), ibchan.ErrPeerLost, "rank 1 has closed")
	})
}

// A peer whose control link is down gets 120 failback times, or 25 once the NIC has given up. Package faulttest cuts real ones.
func TestSilentPeerIsGivenUpWithTheNIC(t *testing.T) {
	t.Parallel()
	const unit = 30 * time.Millisecond
	cfg, fabric := onSim(sim.Config{}, unit)
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
	await := func(units time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), units*unit)
		defer cancel()
		return ranks[0].AwaitSilence(ctx, 1)
	}
	require.ErrorIs(t, await(30), context.DeadlineExceeded, "the data link answers")
	fabric.Blackhole(1, 0, 0)
	require.ErrorIs(t, await(20), context.DeadlineExceeded, "a short outage")
	require.ErrorContains(t, await(119), "the rank's host is down or cut off")
}

// A strictMesh fails the test if a rank begins a round after it has given one up. The peer would take that for a step of the first.
type strictMesh struct {
	transport.Mesh
	t      *testing.T
	gaveUp *atomic.Bool
}

func (m strictMesh) Send(ctx context.Context, peer int, tag bootstrap.Tag, msg []byte) error {
	err := m.Mesh.Send(ctx, peer, tag, msg)
	m.gaveUp.CompareAndSwap(false, err != nil)
	return err
}

func (m strictMesh) Recv(ctx context.Context, peer int, tag bootstrap.Tag) ([]byte, error) {
	msg, err := m.Mesh.Recv(ctx, peer, tag)
	m.gaveUp.CompareAndSwap(false, err != nil)
	return msg, err
}

func (m strictMesh) Notify(ctx context.Context, peer int) error {
	assert.False(m.t, m.gaveUp.Load(), "a round followed one that had broken off")
	return m.Mesh.Notify(ctx, peer)
}

// Rank 0 closes while both wait for a ping, and while a port's event calls for another round.
func TestCloseDuringAFailoverFailsNoPeer(t *testing.T) {
	ibchan.ChangeLinks(t, func(cfg *transport.Config) { cfg.Mesh = strictMesh{cfg.Mesh, t, new(atomic.Bool)} })
	cfg, fabric := onSim(sim.Config{SparePorts: 1}, time.Hour)
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 2, Config: cfg})
	fabric.Stall(0)
	fabric.Stall(1)
	qps := fabric.Stats().QPs
	restore := fabric.Unplug(0, 0, 0)
	require.Eventually(t, func() bool { return fabric.Stats().QPs == qps+2 }, 15*time.Second, time.Millisecond)
	restore()
	require.NoError(t, ranks[0].Close())
	requireNoErrorFor(t, 50*time.Millisecond, ranks[1])
}

func TestErrorSaysWhyThereWasNoFailover(t *testing.T) {
	for path, why := range map[ranktest.Path]string{ranktest.HostGDADirect: "ibgda does not fail over", ranktest.HostSim: "failover is turned off"} {
		t.Run(path.Name, func(t *testing.T) {
			t.Setenv("IBCHAN_FAILOVER", map[bool]string{true: "on", false: "Off"}[path.Transport == ibchan.IBGDA])
			cfg, fabric := onSim(sim.Config{NICs: 2}, 0)
			ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg})
			fabric.Blackhole(0, 0, 0)
			to, _ := ranks[0].Ends(t, 1, 0)
			err := errors.Join(to.Signal(t.Context()), to.Flush(t.Context()))
			ranktest.RequireError(t, err, ibchan.ErrPeerLost, fmt.Sprint("; ", why))
			require.ErrorIs(t, err, ib.RetriesExceeded)
		})
	}
}

func TestBadFailoverSettings(t *testing.T) {
	cfg, _ := onSim(sim.Config{}, 0)
	cfgs := byExchange(t, 2, overNIC(cfg))
	cfgs[1].NoFailover = true
	_, errs := connect(t, cfgs)
	for _, err := range errs {
		require.ErrorContains(t, err, "failover is turned off on only one of the two ranks")
	}

	t.Setenv("IBCHAN_FAILOVER", "0")
	_, err := ibchan.Connect(t.Context(), ibchan.Config{})
	ranktest.RequireError(t, err, ibchan.ErrInvalid, `IBCHAN_FAILOVER is "0"; it must be on, off or auto`)
}
