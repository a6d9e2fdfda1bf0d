package collectives_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// A zero-copy kernel sends nothing through the rings, and a staged one does.
func TestOrdinaryMemoryGoesZeroCopyIfAllRanksOfferIt(t *testing.T) {
	const ranks, shardBytes = 3, 1<<20 + 48
	t.Setenv("NCCL_GRAPH_REGISTER", "1") // An arena is virtual memory.
	trials := []ranktest.Trial{
		{Collective: plan.ReduceScatter, Op: oracle.Sum, Type: oracle.Float32, Count: shardBytes / 4},
		{Collective: plan.AllGather, Count: shardBytes},
		{Collective: plan.AllReduce, Op: oracle.Avg, Type: oracle.BFloat16, Count: ranks*shardBytes/2 - 3},
	}
	for _, processes := range []bool{false, true} {
		t.Run(fmt.Sprint("gpu-processes=", processes), func(t *testing.T) {
			ranktest.Run(t, patient(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: ranks, Processes: processes}), func(t *testing.T, r ranktest.Rank) {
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
						require.Equal(t, wantStaged, sent() > before, "whether %v is staged, %s", trial, what)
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
					trial.Unaligned = true
					b.Run(trial)
				}
				require.NoError(t, deregister())
			})
		})
	}
}
