package mixed_test

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/mixed"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	// tiny has slots of 80 bytes, and sizes that are no powers of two.
	tiny = ibchan.Geometry{Channels: 3, ChannelBytes: 240, Depth: 3}
	// shallow has the fewest slots that a ring can.
	shallow = ibchan.Geometry{Channels: 2, ChannelBytes: 16 << 10, Depth: 2}

	nvl = []ranktest.Path{ranktest.HostNVL, ranktest.GPUNVL}
)

type rounding string

const (
	unrounded  rounding = "unrounded"
	nearest    rounding = "nearest"
	stochastic rounding = "stochastic"
	// indirect is stochastic with the seed in memory.
	indirect rounding = "indirect"
)

// A trial is one call. count is the elements of dst.
type trial struct {
	allReduce, narrow, average, inPlace bool
	rounding                            rounding
	seed                                uint64
	// shift moves the buffers by so many elements, and on each rank by one more.
	count, shift int
	// input, if set, replaces random inputs.
	input func(rank, i int) float32
}

func (t trial) inputCount(ranks int) int {
	if t.allReduce {
		return t.count
	}
	return t.count * ranks
}

// A job is one whose ranks the test drives. Each rank's arena has the seed, and room for src and for dst.
type job struct {
	t        *testing.T
	ranks    []ranktest.Rank
	reducers []*mixed.Reducer
	arenas   []ranktest.Arena
	hostOf   []int
	room     int
}

const guard = 256

// start connects a job for inputs of up to so many elements. hosts has each rank's, if the path is mixed.
func start(t *testing.T, path ranktest.Path, g ibchan.Geometry, hosts []int, elements int) *job {
	t.Helper()
	cfg := ibchan.Config{Geometry: g}
	if path.Memory == ibchan.GPUMemory {
		cfg.Timeout = 3 * time.Second
	}
	if slices.Max(hosts) > 0 {
		cfg.HostOf = func(rank int) string { return fmt.Sprint(hosts[rank]) }
	}
	ranks := ranktest.Start(t, ranktest.Job{Path: path, Ranks: len(hosts), Config: cfg})
	t.Cleanup(func() {
		for _, r := range ranks {
			path.CheckCounters(t, r.Comm)
		}
	})
	return startOn(t, ranks, hosts, elements)
}

func startOn(t *testing.T, ranks []ranktest.Rank, hosts []int, elements int) *job {
	t.Helper()
	j := &job{t: t, ranks: ranks, hostOf: hosts}
	j.room, j.reducers = (4*(elements+len(hosts))+3*guard)&^15, make([]*mixed.Reducer, len(hosts))
	for _, r := range j.ranks {
		j.arenas = append(j.arenas, r.NewArena(t, 16+2*j.room))
	}
	j.must("New", func(r ranktest.Rank) error {
		reducer, err := mixed.New(t.Context(), r.Comm, mixed.Config{})
		j.reducers[r.Rank()] = reducer.On(r.Stream)
		return err
	})
	return j
}

func oneHost(ranks int) []int { return make([]int, ranks) }

// all calls f on all ranks at once, waits for what it has enqueued, and returns the errors by rank.
func (j *job) all(f func(r ranktest.Rank) error) []error {
	return ranktest.Finish(j.t.Context(), j.ranks, f)
}

func (j *job) must(what any, f func(r ranktest.Rank) error) {
	j.t.Helper()
	require.NoError(j.t, errors.Join(j.all(f)...), "%+v", what)
}

// offsets returns where a rank's buffers start in its arena.
func (j *job) offsets(t trial, rank int) (dst, src int) {
	shift := 0
	if t.shift > 0 {
		shift = t.shift + rank
	}
	dst, src = 16+j.room+guard+4*shift, 16+guard+4*shift
	switch {
	case t.narrow:
		src -= 2 * shift
	case t.inPlace && t.allReduce:
		dst = src
	case t.inPlace:
		dst = src + 4*rank*t.count
	}
	return dst, src
}

// call makes a trial's call on whatever the arena holds.
func (j *job) call(t trial, rank int) error {
	arena, op, from, run := j.arenas[rank], collectives.Sum, ibchan.Float32, j.reducers[rank].ReduceScatter
	if t.average {
		op = collectives.Avg
	}
	if t.narrow {
		from = ibchan.BFloat16
	}
	if t.allReduce {
		run = j.reducers[rank].AllReduce
	}
	how := mixed.Unrounded()
	switch t.rounding {
	case nearest:
		how = mixed.Nearest()
	case stochastic:
		how = mixed.Stochastic(t.seed)
	case indirect:
		how = mixed.StochasticFrom(arena.Buffer(0, 8, ibchan.Uint64))
	}
	dst, src := j.offsets(t, rank)
	return run(j.t.Context(), arena.Buffer(dst, 4*t.count, ibchan.Float32), arena.Buffer(src, from.Size()*t.inputCount(len(j.ranks)), from), op, how)
}

// run is try with the trial's own call.
func (j *job) run(t trial) [][]float32 {
	j.t.Helper()
	return j.try(t, func(r ranktest.Rank) error { return j.call(t, r.Rank()) })
}

// try sets a trial's inputs, has all ranks call f, and returns their outputs. It checks those against the oracle's bits,
// and that nothing else has changed.
func (j *job) try(t trial, f func(r ranktest.Rank) error) (outputs [][]float32) {
	j.t.Helper()
	inputs := t.inputs(len(j.ranks))
	var before [][]byte
	for rank, arena := range j.arenas {
		_, src := j.offsets(t, rank)
		image := ranktest.Sentinels(16 + 2*j.room)
		binary.LittleEndian.PutUint64(image, t.seed)
		copy(image[src:], encode(inputs[rank], t.narrow))
		arena.Write(0, image)
		before = append(before, image)
	}
	j.must(t, f)
	whole := t.want(inputs, j.hostOf, j.ranks[0].Rails())
	var wrong error
	for rank, arena := range j.arenas {
		dst, _ := j.offsets(t, rank)
		want, after := whole, arena.Read(0, len(before[rank]))
		if !t.allReduce {
			want = whole[rank*t.count:][:t.count]
		}
		outputs = append(outputs, decode(after[dst:][:4*t.count]))
		copy(before[rank][dst:], encode(want, false))
		if err := cmp.Or(compare(want, outputs[rank]), ranktest.CompareBytes(before[rank], after)); err != nil {
			wrong = cmp.Or(wrong, fmt.Errorf("rank %d: %w", rank, err))
		}
	}
	if wrong != nil {
		j.t.Errorf("%+v: %v", t, wrong)
	}
	return outputs
}

func compare(want, got []float32) error {
	for i := range want {
		if w, g := math.Float32bits(want[i]), math.Float32bits(got[i]); w != g {
			return fmt.Errorf("element %d is %#08x, not %#08x", i, g, w)
		}
	}
	return nil
}

// sent returns the bytes that a rank has sent to ranks of its own host, and to others.
func (j *job) sent(rank int) (inside, outside int) {
	counters, err := j.ranks[rank].Counters()
	require.NoError(j.t, err)
	for _, c := range counters.Channels {
		if j.hostOf[c.Peer] == j.hostOf[rank] {
			inside += int(c.Bytes)
		} else {
			outside += int(c.Bytes)
		}
	}
	return inside, outside
}
