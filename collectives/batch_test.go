package collectives_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// batchJobs runs test on a job for each kind of memory and number of ranks.
func batchJobs(t *testing.T, test func(*testing.T, *job), sizes ...int) {
	for _, path := range nvl {
		for _, ranks := range sizes {
			t.Run(fmt.Sprint(path, "-", ranks), func(t *testing.T) {
				test(t, start(t, ranktest.Job{Path: path, Ranks: ranks}, 512<<10))
			})
		}
	}
}

func TestBatchGivesTheResultsOfItsCalls(t *testing.T) {
	batchJobs(t, func(t *testing.T, j *job) {
		d := dealer{ranks: len(j.ranks)}
		for _, replays := range []int{0, 2} {
			var trials []ranktest.Trial
			// There are more calls than one launch takes, and among them some that cannot use LL.
			for i := range 45 {
				m := llMethods[i%len(llMethods)]
				if i == 40 {
					m = method{plan.AllGather, collectives.Ring, false}
				}
				trial := d.deal(m, bytesOf([]int{8, 1000, 20 << 10, 4 << 10}[i%4]))
				trial.Registered, trial.Replays = false, replays
				trials = append(trials, trial)
			}
			if replays == 0 || j.ranks[0].Device() != nil {
				j.must(t, func(b *ranktest.Bench) error { return b.TryBatch(trials...) })
			}
		}
	}, 2, 5)
}

func TestShortCallsOfABatchShareALaunch(t *testing.T) {
	j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 3}, 512<<10)
	blocks := func() uint64 {
		counters, err := j.ranks[0].Counters()
		require.NoError(t, err)
		return counters.Blocks
	}
	before, trial := blocks(), ranktest.Trial{Collective: plan.AllReduce, Op: oracle.Sum, Type: oracle.Float32, Count: 1000}
	j.must(t, func(b *ranktest.Bench) error { return b.TryBatch(slices.Repeat([]ranktest.Trial{trial}, 64)...) })
	require.EqualValues(t, 2*16, blocks()-before, "each of two launches has a warp for each of its 256 packets")
}

// Only rank 0's calls depend on each other, so only its batch takes a launch for each.
func TestCallsOfABatchMayReadEachOthersResults(t *testing.T) {
	const calls, n = 6, 3000
	batchJobs(t, func(t *testing.T, j *job) {
		part := func(b *ranktest.Bench, i int) ibchan.Buffer { return b.Arena.Buffer(i*n, n, ibchan.Uint8) }
		j.must(t, func(b *ranktest.Bench) error {
			b.Arena.Write(0, slices.Concat(bytes.Repeat([]byte{1}, n), ranktest.Sentinels(calls*n)))
			return b.Group.Batch(t.Context(), func(g *collectives.Group) (err error) {
				for i := 0; i < calls && err == nil; i++ {
					src := part(b, 0)
					if b.Comm.Rank() == 0 {
						src = part(b, i)
					}
					err = g.AllReduce(t.Context(), part(b, i+1), src, collectives.Sum)
				}
				return err
			})
		})
		for _, b := range j.benches {
			for i := range calls + 1 {
				require.Equal(t, bytes.Repeat([]byte{byte(1 + 2*i)}, n), b.Arena.Read(i*n, n))
			}
		}
	}, 3)
}

func TestWorkKeepsItsPlaceInABatch(t *testing.T) {
	const n = 64
	j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, 1<<10)
	j.must(t, func(b *ranktest.Bench) error {
		b.Arena.Write(0, slices.Concat(bytes.Repeat([]byte{1}, n), bytes.Repeat([]byte{5}, n)))
		first, second, memory := b.Arena.Buffer(0, n, ibchan.Uint8), b.Arena.Buffer(n, n, ibchan.Uint8), b.Arena.Span()
		return b.Group.Batch(t.Context(), func(g *collectives.Group) error {
			err := g.AllReduce(t.Context(), first, first, collectives.Sum)
			if b.Comm.Rank() == 0 {
				err = errors.Join(err, g.Enqueue(t.Context(), func() error { return b.Stream.CopyAsync(memory.Slice(n, n), memory.Slice(0, n)) }))
			}
			return errors.Join(err, g.AllReduce(t.Context(), second, second, collectives.Sum))
		})
	})
	for _, b := range j.benches {
		require.Equal(t, bytes.Repeat([]byte{2 + 5}, n), b.Arena.Read(n, n))
	}
}

func TestBatchesThatDifferFail(t *testing.T) {
	for name, lengthsOfRank1 := range map[string][]int{"fewer calls": {64, 64}, "another length": {64, 64, 80}, "one call": {64}} {
		t.Run("gpu-"+name, func(t *testing.T) {
			j := start(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, 1<<10)
			requireErrors(t, j.calls(t, func(b *ranktest.Bench) error {
				return b.Group.Batch(t.Context(), func(g *collectives.Group) (err error) {
					for i, n := range [][]int{{64, 64, 64}, lengthsOfRank1}[b.Comm.Rank()] {
						buffer := b.Arena.Buffer(i*128, n, ibchan.Uint8)
						err = errors.Join(err, g.AllReduce(t.Context(), buffer, buffer, collectives.Sum))
					}
					return err
				})
			}), ibchan.ErrMismatch, "batch")
		})
	}
}

func TestBatchEnqueuesTheCallsBeforeARefusedOne(t *testing.T) {
	batchJobs(t, func(t *testing.T, j *job) {
		errs := j.all(func(b *ranktest.Bench) error {
			b.Arena.Write(0, []byte{3, 5})
			sum := func(g *collectives.Group, at int, op collectives.Op) error {
				buffer := b.Arena.Buffer(at, 1, ibchan.Uint8)
				return g.AllReduce(t.Context(), buffer, buffer, op)
			}
			return b.Group.Batch(t.Context(), func(g *collectives.Group) error {
				inner := func(g *collectives.Group) error { return sum(g, 1, collectives.Sum) }
				return errors.Join(sum(g, 0, collectives.Sum), g.Batch(t.Context(), inner), sum(g, 0, 99), b.Group.Batch(t.Context(), inner), g.Batch(t.Context(), nil))
			})
		})
		requireErrors(t, errs, ibchan.ErrInvalid, "unknown operator", "another batch is open", "the function is nil")
		j.must(t, func(*ranktest.Bench) error { return nil })
		for _, b := range j.benches {
			require.Equal(t, []byte{6, 10}, b.Arena.Read(0, 2))
		}
	}, 2)
}
