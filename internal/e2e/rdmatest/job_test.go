package rdmatest

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// small makes modest messages go round the rings many times.
var small = ibchan.Geometry{Channels: 2, ChannelBytes: 64 << 10, Depth: 4}

// crossed gives odd ranks their NICs in reverse order. Otherwise each device would be paired with itself, and its
// packets would never cross the link.
type crossed struct{ verbs.Fabric }

func (f crossed) Open(ctx context.Context, host ib.Member) ([]ib.NIC, error) {
	nics, err := f.Fabric.Open(ctx, host)
	if host.Rank%2 == 1 {
		slices.Reverse(nics)
	}
	return nics, err
}

// verbsJob returns a job in which rank n's first NIC is on port n%2.
func verbsJob(ranks, nics, qps int, settings verbs.Settings) ranktest.Job {
	settings.NICs = nics
	cfg := ibchan.Config{Geometry: small, NIC: crossed{verbs.Fabric{Settings: settings}}}
	cfg.Geometry.QPsPerConnection = qps
	return ranktest.Job{Path: ranktest.HostVerbs, Ranks: ranks, Config: cfg}
}

var jobShapes = []struct {
	name             string
	ranks, nics, qps int
}{{"one NIC", 3, 1, 1}, {"both NICs", 2, 2, 2}}

func TestRDMAJobOfProcesses(t *testing.T) {
	requireGuest(t)
	for _, c := range jobShapes {
		t.Run(c.name, func(t *testing.T) {
			job := verbsJob(c.ranks, c.nics, c.qps, tireless())
			job.Processes = true
			withAndWithoutLoss(t, func(t *testing.T, _ *loss) {
				ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) { checkJob(t, r, c.nics, c.qps) })
			})
		})
	}
}

func checkJob(t *testing.T, r ranktest.Rank, nics, qps int) {
	for _, path := range r.Paths() {
		require.Len(t, path.NICs, nics)
		for i, device := range path.NICs {
			require.Contains(t, device, ports[(r.Rank()+i)%2].device)
		}
		// A channel has lanes one way and credits the other. Fingerprints take one more.
		require.Equal(t, small.Channels*(nics*qps+1)+2, path.QPs)
	}
	checkCollectives(t, r)
	checkMessages(t, r, nics)
	putRounds(t, r, 8, 100_000)
}

func checkCollectives(t *testing.T, r ranktest.Rank) {
	const shardBytes = 160 << 10 // more than the rings hold
	bench := r.NewBench(t, shardBytes)
	for _, algorithm := range r.Algorithms() {
		for _, trial := range []ranktest.Trial{
			{Type: oracle.Float32, Count: 1},
			{Type: oracle.BFloat16, Count: 9001, Unaligned: true},
			{Type: oracle.Int64, Count: shardBytes / 8, InPlace: true},
		} {
			trial.Algorithm = algorithm
			bench.Run(trial)
			trial.Op = oracle.Sum
			bench.Run(trial)
		}
	}
}

// Ranks 0 and 1 pose as one host, so a rank has mapped peers and others in one call.
func TestRDMATwoHosts(t *testing.T) {
	requireGuest(t)
	const shardBytes = 160 << 10
	job := verbsJob(3, 1, 1, tireless())
	job.Path, job.Processes = job.Path.Mixed(), true
	ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
		bench := r.NewBench(t, shardBytes)
		require.NoError(t, bench.Register())
		since := meter(t)
		for _, trial := range []ranktest.Trial{
			{Collective: plan.AllReduce, Op: oracle.Avg, Algorithm: collectives.TwoShot},
			{Collective: plan.AllReduce, Op: oracle.Sum, Algorithm: collectives.Ring},
			{Op: oracle.Sum, Algorithm: collectives.ZeroCopy, Registered: true},
			{Algorithm: collectives.ZeroCopy, Registered: true},
			{Op: oracle.Avg, Algorithm: collectives.TwoLevel},
			{Algorithm: collectives.TwoLevel},
			{Collective: plan.AllReduce, Op: oracle.Sum, Algorithm: collectives.TwoLevel},
			{Collective: plan.AllReduce, Op: oracle.Sum, Algorithm: collectives.RegisteredTwoLevel, Registered: true},
			{Collective: plan.ReduceToRoot, Op: oracle.Sum, Root: 1, Algorithm: collectives.Leader},
			{Collective: plan.Broadcast, Root: 1, Algorithm: collectives.TwoLevel},
			{Collective: plan.AllToAll, Algorithm: collectives.TwoLevel},
		} {
			trial.Type, trial.Count = oracle.Float64, shardBytes/8
			bench.Run(trial)
			trial.Type, trial.Count, trial.InPlace, trial.Unaligned = oracle.BFloat16, 1001, true, true
			bench.Run(trial)
		}
		// Ranks 1 and 2 are on different ports, and have sent each other shards.
		r.Barrier(t)
		if r.Rank() > 0 {
			requireCrossed(t, since(), r.Rank()%2, shardBytes)
		}
	})
}

// checkMessages sends between ranks 0 and 1, one way at a time, so that the
// counters show which of the sender's NICs carried the messages.
func checkMessages(t *testing.T, r ranktest.Rank, nics int) {
	sizes := []int{1, 100, 4097, small.SlotBytes(), 1<<20 + 3}
	for sender := range 2 {
		r.Barrier(t)
		switch r.Rank() {
		case sender:
			to, _ := r.Ends(t, 1-sender, 1)
			since := meter(t)
			for i, n := range sizes {
				require.NoError(t, to.Send(t.Context(), ranktest.PatternOf(i+sender).Bytes(n)))
			}
			require.NoError(t, to.Flush(t.Context()))
			carried := since()
			for i := range nics {
				requireCrossed(t, carried, (sender+i)%2, 1<<20/nics)
			}
			if nics == 1 {
				require.Less(t, carried[1-sender].LinkBytes, 1<<18, "the other way should carry only replies")
			}
		case 1 - sender:
			_, from := r.Ends(t, sender, 1)
			for i, n := range sizes {
				got := ranktest.Sentinels(n)
				require.NoError(t, from.Recv(t.Context(), got))
				ranktest.RequireBytes(t, ranktest.PatternOf(i+sender).Bytes(n), got, fmt.Sprint("a message of ", n))
			}
		}
	}
	r.Barrier(t)
}

// putRounds puts a block that differs in every round, and checks all of it as soon
// as its signal has come. Only ranks 0 and 1 take part.
func putRounds(t *testing.T, r ranktest.Rank, rounds, n int) {
	const pieces, guard = 4, 64
	ctx, peer := t.Context(), 1-r.Rank()
	// The source, and two targets: the peer may be a round ahead.
	window, err := r.NewWindow(ctx, 3*n+guard)
	require.NoError(t, err)
	arena := ranktest.WindowArena(t, window)
	arena.WriteSentinels(0, window.Len())
	r.Barrier(t)
	if r.Rank() < 2 {
		to, from := r.Ends(t, peer, 0)
		for round := range rounds {
			target, piece := n+round%2*n, n/pieces
			arena.WritePattern(0, n, ranktest.PatternOf(2*round+r.Rank()), 0)
			for at := 0; at < n; at += piece {
				dst, src := window.Slice(target+at, piece), window.Slice(at, piece)
				if at+piece == n && round%3 == 0 {
					require.NoError(t, to.PutSignal(ctx, dst, src))
				} else {
					require.NoError(t, to.Put(ctx, dst, src))
				}
			}
			if round%3 != 0 {
				require.NoError(t, to.Signal(ctx))
			}
			require.NoError(t, from.Wait(ctx, 1))
			arena.RequirePattern(target, n, ranktest.PatternOf(2*round+peer), 0)
			require.NoError(t, to.Flush(ctx))
		}
		arena.RequireSentinels(3*n, guard)
	}
	r.Barrier(t)
	require.NoError(t, window.Close())
}

func TestRDMASignalFollowsPayload(t *testing.T) {
	requireGuest(t)
	job := verbsJob(2, 2, 2, tireless())
	job.Processes = true
	ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) { putRounds(t, r, 500, 20<<10) })
}
