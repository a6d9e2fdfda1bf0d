package collectives_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestOrdinaryMemoryGoesZeroCopyIfAllRanksOfferIt(t *testing.T) {
	t.Setenv("NCCL_GRAPH_REGISTER", "1") // An arena is virtual memory.
	t.Run("gpu-goroutines", func(t *testing.T) { testOffers(t, ranktest.Job{Ranks: 3}, 1<<20+48) })
	t.Run("gpu-pair", func(t *testing.T) { testOffers(t, ranktest.Job{Ranks: 2}, 1<<20+48) })
	t.Run("gpu-processes", func(t *testing.T) { testOffers(t, ranktest.Job{Ranks: 3, Processes: true}, 1<<20+48) })
}

func TestLongCallWaitsForALatePeerWithOneBlock(t *testing.T) {
	const count = 4 << 20
	j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, 4*count)
	call, check := ones(t, j, count)
	before, _ := counters(t, j.ranks[0])
	require.NoError(t, call(j.benches[0].Group, 0))
	time.Sleep(30 * time.Millisecond) // Other blocks would start in this time.
	waiting, _ := counters(t, j.ranks[0])
	require.NoError(t, call(j.benches[1].Group, 1))
	check()
	after, _ := counters(t, j.ranks[0])
	require.Equal(t, []uint64{1, 1 + uint64(j.ranks[0].Geometry().Channels)}, []uint64{waiting - before, after - before})
}

// A zero-copy kernel sends nothing through the rings, and a staged one does.
func testOffers(t *testing.T, spec ranktest.Job, shardBytes int) {
	spec.Path = ranktest.GPUNVL
	trials := []ranktest.Trial{
		{Collective: plan.ReduceScatter, Op: oracle.Sum, Type: oracle.Float32, Count: shardBytes / 4},
		{Collective: plan.AllGather, Count: shardBytes},
		{Collective: plan.AllReduce, Op: oracle.Avg, Type: oracle.BFloat16, Count: spec.Ranks*shardBytes/2 - 3},
		{Collective: plan.Broadcast, Root: 1, Count: spec.Ranks*shardBytes - 5},
		{Collective: plan.ReduceToRoot, Op: oracle.Sum, Type: oracle.Float32, Count: spec.Ranks*shardBytes/4 - 1},
		{Collective: plan.ReduceToRoot, Root: spec.Ranks - 1, Op: oracle.Avg, Type: oracle.BFloat16, Count: spec.Ranks * shardBytes / 2},
	}
	ranktest.Run(t, patient(t, spec), func(t *testing.T, r ranktest.Rank) {
		b := r.NewBench(t, shardBytes)
		sent := func() (bytes uint64) {
			n, err := r.Counters()
			require.NoError(t, err)
			for _, c := range n.Channels {
				bytes += c.Bytes
			}
			return bytes
		}
		run := func(what string, replays int, wantStaged bool) {
			for i := range 2 * len(trials) {
				trial, before := trials[i/2], sent()
				trial.InPlace, trial.Replays = i%2 == 1, replays
				b.Run(trial)
				// Of a pair, one rank only receives a call with a root.
				receives := spec.Ranks == 2 && trial.Collective.HasRoot() && (r.Rank() == trial.Root) == (trial.Op != "")
				require.Equal(t, wantStaged && !receives, sent() > before, "whether %v is staged, %s", trial, what)
			}
		}
		register := func() func() error {
			registration, err := r.RegisterBuffer(b.Arena.Span())
			require.NoError(t, err)
			return registration.Close
		}

		run("captured", 2, false)
		run("eager", 0, true)
		deregister := register()
		run("registered", 0, false)
		if r.Rank() == 1 {
			require.NoError(t, deregister())
		}
		run("with one rank that has not registered", 0, true)
		if r.Rank() == 1 {
			deregister = register()
		}
		run("registered again", 0, false)
		for _, trial := range trials {
			before := sent()
			trial.Unaligned = true
			b.Run(trial)
			require.Equal(t, before, sent(), "%v is staged", trial)
		}
		require.NoError(t, deregister())
	})
}
