package collectives_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/fatbin"
	"github.com/ibchan/ibchan/internal/oracle"
	"github.com/ibchan/ibchan/internal/ranktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestImageIsCurrent(t *testing.T) { require.NoError(t, fatbin.Check("kernels/direct.cu")) }

// tiny has 576 bytes in all the rings to a peer, and sizes that are no powers of two.
var tiny = ibchan.Config{Geometry: ibchan.Geometry{Channels: 3, ChannelBytes: 192, Depth: 3}}

// both are the operators that stand for the two collectives.
var both = []oracle.Op{oracle.Sum, ""}

func TestResults(t *testing.T) {
	body := func(t *testing.T, r ranktest.Rank) {
		b := r.NewBench(t, 8*1501)
		for _, algorithm := range r.Algorithms() {
			for _, op := range both {
				// The last count fills every ring ten times over.
				for _, count := range []int{0, 1, 3, 127, 129, 1501} {
					for variant := range 4 {
						b.Run(ranktest.Trial{
							Op: op, Type: oracle.Float32, Count: count, Algorithm: algorithm,
							InPlace: variant&1 != 0, Unaligned: variant&2 != 0,
						})
					}
				}
			}
			for i, typ := range oracle.Types {
				for j, op := range append(slices.Clone(oracle.Ops), "") {
					b.Run(ranktest.Trial{Op: op, Type: typ, Count: 131, Algorithm: algorithm, InPlace: j%2 == 0, Unaligned: (i+j)%3 == 0})
				}
			}
		}
	}
	ranktest.Each(t, ranktest.AllPaths, func(t *testing.T, path ranktest.Path) {
		sizes := []int{1, 2, 3, 5, 8}
		// The model takes a core for each NIC, and the number of ranks is nothing to a queue.
		switch {
		case path.Transport != ibchan.IBGDA:
		case ranktest.Brief():
			sizes = []int{3}
		case path != ranktest.HostGDATCP:
			sizes = []int{2, 5}
		}
		for _, ranks := range sizes {
			job := ranktest.Job{Path: path, Ranks: ranks, Config: tiny}
			t.Run(fmt.Sprint(ranks, "-goroutines"), func(t *testing.T) { ranktest.Run(t, job, body) })
			if job.Processes = true; path.CrossesProcesses() {
				t.Run(fmt.Sprint(ranks, "-processes"), func(t *testing.T) { ranktest.Run(t, job, body) })
			}
		}
	})
}

// With the default geometry, tiles are large enough to keep every warp busy.
func TestResultsAtFullSize(t *testing.T) {
	ranktest.Each(t, ranktest.AllPaths, func(t *testing.T, path ranktest.Path) {
		job := ranktest.Job{Path: path, Ranks: 3, Processes: path.CrossesProcesses()}
		ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
			rings := r.Geometry().Channels * r.Geometry().ChannelBytes
			b := r.NewBench(t, 2*rings)
			for _, algorithm := range r.Algorithms() {
				for _, op := range both {
					b.Run(ranktest.Trial{Op: op, Type: oracle.Float64, Count: rings/8 + 1234, Algorithm: algorithm})
					b.Run(ranktest.Trial{Op: op, Type: oracle.BFloat16, Count: 70001, Algorithm: algorithm, InPlace: true, Unaligned: true})
				}
			}
		})
	})
}

func TestEveryKernel(t *testing.T) {
	for _, staging := range collectives.Stagings {
		// One rank, a batch of operands that is not full, and several batches.
		for _, ranks := range []int{1, 2, 7} {
			t.Run(fmt.Sprint("gpu-", staging, "-", ranks), func(t *testing.T) {
				job := ranktest.Job{Path: ranktest.GPUNVL, Ranks: ranks, Config: ibchan.Config{Geometry: ibchan.Geometry{Channels: 1, ChannelBytes: 80 << 10, Depth: 2}}}
				ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
					const shardBytes = 200<<10 + 48
					b := r.NewBench(t, shardBytes)
					var err error
					b.Group, err = b.Group.Tuned(collectives.Tuning{Staging: staging})
					require.NoError(t, err)
					require.Equal(t, staging, b.Group.Staging())
					r.Barrier(t)
					for _, typ := range oracle.Types {
						for i, op := range oracle.Ops {
							b.Run(ranktest.Trial{Op: op, Type: typ, Count: shardBytes / typ.Size(), Algorithm: collectives.Direct, InPlace: i%2 == 0})
						}
					}
				})
			})
		}
	}
}

func TestDirectSumsInRankOrderAndRoundsOnce(t *testing.T) {
	for _, c := range []struct {
		name   string
		typ    oracle.Type
		inputs []float64
		want   float64
	}{
		// Any other order of these gives 0 or 2.
		{"order", oracle.Float32, []float64{1e8, 1, -1e8, 1}, 1},
		// Rounding after each rank would leave 256.
		{"rounding", oracle.BFloat16, []float64{256, 1, 1, 1, 1, 1, 1, 1}, 264},
	} {
		t.Run(c.name, func(t *testing.T) {
			ranktest.Each(t, ranktest.AllPaths, func(t *testing.T, path ranktest.Path) {
				cfg := ibchan.Config{Geometry: ibchan.Geometry{ChannelBytes: 16 << 10}}
				ranktest.Run(t, ranktest.Job{Path: path, Ranks: len(c.inputs), Config: cfg}, func(t *testing.T, r ranktest.Rank) {
					typ, err := ibchan.ParseDataType(string(c.typ))
					require.NoError(t, err)
					b := r.NewBench(t, 4*100_000)
					for _, count := range []int{1, 7, 1024, 4099, 100_000} {
						n, all := count*typ.Size(), count*r.Size()*typ.Size()
						b.Arena.Write(0, slices.Repeat(oracle.Encode(c.typ, c.inputs[r.Rank()]), count*r.Size()))
						b.Arena.Write(all, ranktest.Sentinels(n))
						require.NoError(t, b.Group.ReduceScatter(t.Context(), b.Arena.Buffer(all, n, typ), b.Arena.Buffer(0, all, typ), collectives.Sum))
						require.NoError(t, r.Wait(t.Context()))
						ranktest.RequireBytes(t, slices.Repeat(oracle.Encode(c.typ, c.want), count), b.Arena.Read(all, n), fmt.Sprint("count ", count))
					}
				})
			})
		})
	}
}

func TestEmptyCallsNeedNoBuffers(t *testing.T) {
	ranktest.Each(t, ranktest.AllPaths, func(t *testing.T, path ranktest.Path) {
		ranktest.Run(t, ranktest.Job{Path: path, Ranks: 4, Config: tiny}, func(t *testing.T, r ranktest.Rank) {
			b := r.NewBench(t, 64)
			require.NoError(t, b.Group.AllGather(t.Context(), ibchan.Buffer{}, ibchan.Buffer{}))
			require.NoError(t, b.Group.ReduceScatter(t.Context(), ibchan.Host[float32](nil), ibchan.Device[float32](0, 0), collectives.Avg))
			b.Run(ranktest.Trial{Op: oracle.Sum, Type: oracle.Int32, Count: 5, Algorithm: collectives.Direct})
		})
	})
}

func TestAutoTakesTheRingInLargeJobs(t *testing.T) {
	cfg := ibchan.Config{Geometry: ibchan.Geometry{Channels: 1, ChannelBytes: 64, Depth: 2}}
	ranktest.Run(t, ranktest.Job{Path: ranktest.HostSim, Ranks: 33, Config: cfg}, func(t *testing.T, r ranktest.Rank) {
		b := r.NewBench(t, 4*20)
		require.Equal(t, collectives.Ring, b.Group.Algorithm())
		require.Equal(t, collectives.Direct, b.Group.Deterministic().Algorithm())
		b.Run(ranktest.Trial{Op: oracle.Sum, Type: oracle.Int32, Count: 20, Algorithm: collectives.Ring})
		b.Run(ranktest.Trial{Op: oracle.Sum, Type: oracle.Float32, Count: 20, Algorithm: collectives.Direct})
		r.Barrier(t) // So many ranks on a busy machine may need longer than Close allows.
	})
}
