package rdmatest

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func addSecondRail(t *testing.T) {
	command(t, "ip", "link", "add", secondRail[0].link, "type", "veth", "peer", "name", secondRail[1].link)
	t.Cleanup(func() { command(t, "ip", "link", "delete", secondRail[0].link) })
	for _, p := range secondRail {
		command(t, "ip", "link", "set", p.link, "mtu", "4200", "up")
		command(t, "ip", "address", "add", p.gid+"/24", "dev", p.link)
	}
	for _, p := range secondRail {
		command(t, "rdma", "link", "add", p.device, "type", "rxe", "netdev", p.link)
		t.Cleanup(func() { command(t, "rdma", "link", "delete", p.device) })
		p.awaitActive(t)
	}
}

// twoRails makes each of two ranks a host with one end of each rail. A rank is given the first.
type twoRails struct{ verbs.Fabric }

func (f twoRails) Open(ctx context.Context, member ib.Member) ([]ib.NIC, error) {
	f.HCA, member.LocalRank = "="+ports[member.Rank].device+","+secondRail[member.Rank].device, 0
	return f.Fabric.Open(ctx, member)
}

// A sweep is two ranks that make checked calls until end.
type sweep struct {
	t       *testing.T
	ranks   []ranktest.Rank
	calls   atomic.Int64
	stopped atomic.Bool
	ended   ranktest.Calls
}

// sweepShard is small, since the sweep takes an emulated core for as long as the test lasts. It still goes round the rings.
const sweepShard = 32 << 10

func startSweep(t *testing.T, settings verbs.Settings, failbackTime time.Duration) *sweep {
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: sweepShard / 4, Depth: 4}, NIC: twoRails{verbs.Fabric{Settings: settings}}}
	private.OptionsOf(&cfg).FailbackTime = failbackTime
	s := &sweep{t: t, ranks: ranktest.Start(t, ranktest.Job{Path: ranktest.HostVerbs, Ranks: 2, Config: cfg})}
	benches := ranktest.Benches(t, s.ranks, sweepShard)
	require.NoError(t, errors.Join(ranktest.All(s.ranks, func(r ranktest.Rank) error { return benches[r.Rank()].Register() })...))
	trials := []ranktest.Trial{
		{Collective: plan.AllGather, Count: sweepShard / 8},
		{Collective: plan.AllReduce, Op: oracle.Sum, Count: 1, InPlace: true},
		{Collective: plan.AllGather, Algorithm: collectives.ZeroCopy, Registered: true, Count: sweepShard / 16},
		{Collective: plan.ReduceScatter, Op: oracle.Sum, Count: 501},
	}
	s.ended = ranktest.Go(func() (err error) {
		for ; err == nil && !s.stopped.Load(); s.calls.Add(1) {
			trial := trials[int(s.calls.Load())%len(trials)]
			trial.Type = oracle.Int64
			err = errors.Join(ranktest.All(s.ranks, func(r ranktest.Rank) error { return benches[r.Rank()].Try(trial) })...)
		}
		return err
	})
	return s
}

func (s *sweep) await(what string, done func() bool) {
	s.t.Helper()
	require.Eventually(s.t, func() bool { return done() || len(s.ended) > 0 }, time.Minute, 5*time.Millisecond, what)
	if len(s.ended) > 0 {
		s.t.Fatal("the sweep ended: ", <-s.ended)
	}
}

func (s *sweep) awaitMove(rail [2]port) {
	s.t.Helper()
	s.await("the move to "+rail[0].device, func() bool {
		return s.ranks[0].Paths()[0].NICs[0] == rail[0].device+":1" && s.ranks[1].Paths()[0].NICs[0] == rail[1].device+":1"
	})
}

// requireOn waits until the link is on a rail, and has the devices show that it alone carries the sweep.
func (s *sweep) requireOn(rail, other [2]port) {
	s.t.Helper()
	s.awaitMove(rail)
	used, unused := meterOn(s.t, rail), meterOn(s.t, other)
	began := s.calls.Load()
	s.await("a call of each kind", func() bool { return s.calls.Load() > began+4 })
	for from, carried := range used() {
		require.GreaterOrEqual(s.t, carried.LinkBytes, sweepShard, rail[from].link)
		require.GreaterOrEqual(s.t, carried.Received, sweepShard/4096, rail[from].device)
	}
	for from, carried := range unused() {
		require.Less(s.t, carried.Received, sweepShard/4096/4, "%s may carry only pings", other[from].device)
	}
}

// end stops the sweep, and checks how often the link has moved.
func (s *sweep) end(failovers, failbacks uint64) {
	s.t.Helper()
	s.stopped.Store(true)
	require.NoError(s.t, s.ended.Next(s.t))
	for _, r := range s.ranks {
		n, err := r.Counters()
		require.NoError(s.t, err)
		s.t.Logf("rank %d: %d calls, %d failovers, %d failbacks, %d replays", r.Rank(), s.calls.Load(), n.Failovers, n.Failbacks, n.Replays)
		require.Equal(s.t, [2]uint64{failovers, failbacks}, [2]uint64{n.Failovers, n.Failbacks})
	}
}

func TestRDMAFailover(t *testing.T) {
	requireGuest(t)
	addSecondRail(t)

	// The NICs never give up here, so only the ports' events can start a move.
	t.Run("flapping, and down for good", func(t *testing.T) {
		s := startSweep(t, tireless(), time.Minute) // The second failure must keep the port out, however slow the host is.
		t.Run("once", func(t *testing.T) {
			ports[0].down(t)
			s.requireOn(secondRail, ports)
		})
		s.requireOn(ports, secondRail)
		for range 2 {
			t.Run("again", func(t *testing.T) {
				ports[0].down(t)
				s.awaitMove(secondRail)
			})
		}
		s.requireOn(secondRail, ports)
		secondRail[1].down(t)
		s.requireOn(ports, secondRail)
		s.end(3, 1)
	})

	t.Run("silent", func(t *testing.T) {
		s := startSweep(t, patient(), 100*time.Millisecond)
		t.Run("dropping", func(t *testing.T) {
			for _, p := range ports {
				command(t, "tc", "qdisc", "add", "dev", p.link, "root", "netem", "loss", "100%")
				t.Cleanup(func() { command(t, "tc", "qdisc", "del", "dev", p.link, "root") })
			}
			s.requireOn(secondRail, ports)
		})
		s.requireOn(ports, secondRail)
		s.end(1, 1)
	})
}
