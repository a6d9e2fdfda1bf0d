package collectives_test

import (
	"errors"
	"path"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	// tiny has 576 bytes in all the rings to a peer, and sizes that are no powers of two.
	tiny = ibchan.Config{Geometry: ibchan.Geometry{Channels: 3, ChannelBytes: 192, Depth: 3}}
	// shallow has the fewest slots that a ring can.
	shallow = ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: 256, Depth: 2}}
	// eightChannels is the default between hosts, whatever the GPU.
	eightChannels = ibchan.Config{Geometry: ibchan.Geometry{Channels: 8}}

	nvl = []ranktest.Path{ranktest.HostNVL, ranktest.GPUNVL}
	// both are the operators that stand for reduce-scatter and allgather.
	both = []oracle.Op{oracle.Sum, ""}
)

func mixed(paths ...ranktest.Path) (all []ranktest.Path) {
	for _, p := range paths {
		all = append(all, p.Mixed())
	}
	return all
}

// briefly leaves out the host's paths that have only NICs, if tests are brief.
func briefly(paths []ranktest.Path) []ranktest.Path {
	return slices.DeleteFunc(slices.Clone(paths), func(p ranktest.Path) bool {
		return ranktest.Brief() && slices.Contains(ranktest.HostPaths[1:], p)
	})
}

// hangs names the tests whose kernels have waited until their deadline. After
// maxHangs, the rest are not worth the GPU's time.
var hangs []string

const maxHangs = 6

// patient returns spec with a deadline that suits its memory.
func patient(t *testing.T, spec ranktest.Job) ranktest.Job {
	t.Helper()
	if spec.Path.Memory != ibchan.GPUMemory {
		return spec
	}
	if len(hangs) >= maxHangs {
		t.Fatalf("not run: kernels have hung %d times", len(hangs))
	}
	spec.Config.Timeout = 5 * time.Second
	if spec.Processes {
		spec.Config.Timeout = 10 * time.Second // Connect waits for CUDA to start in each.
	}
	return spec
}

// refuseIfHung fails a GPU's subtest at once if one of the same name has hung.
func refuseIfHung(t *testing.T, p ranktest.Path) {
	t.Helper()
	if p.Memory == ibchan.GPUMemory && slices.Contains(hangs, path.Base(t.Name())) {
		t.Fatal("not run: it has hung before")
	}
}

// A job is one whose ranks the test drives.
type job struct {
	ranks   []ranktest.Rank
	benches []*ranktest.Bench
}

// start connects a job for shards of up to shardBytes. A small job has a window too.
func start(t *testing.T, spec ranktest.Job, shardBytes int) *job {
	t.Helper()
	j := &job{ranks: ranktest.Start(t, patient(t, spec))}
	j.benches = ranktest.Benches(t, j.ranks, shardBytes)
	if spec.Ranks <= 32 {
		require.NoError(t, errors.Join(j.all((*ranktest.Bench).Register)...))
	}
	t.Cleanup(func() {
		for _, r := range j.ranks {
			spec.Path.CheckCounters(t, r.Comm)
		}
	})
	return j
}

// all calls f on all ranks at once, and returns the errors by rank.
func (j *job) all(f func(b *ranktest.Bench) error) []error {
	return ranktest.All(j.ranks, func(r ranktest.Rank) error { return f(j.benches[r.Rank()]) })
}

// calls is all for an f that makes calls, which it waits for.
func (j *job) calls(t *testing.T, f func(b *ranktest.Bench) error) []error {
	return j.all(func(b *ranktest.Bench) error {
		if err := f(b); err != nil {
			return err
		}
		return b.Wait(t.Context())
	})
}

// must calls f on all ranks, and ends the test unless it works on each.
func (j *job) must(t *testing.T, f func(b *ranktest.Bench) error) {
	t.Helper()
	if !j.judge(t, j.calls(t, func(b *ranktest.Bench) error {
		err := f(b)
		if err != nil {
			b.Abort(err) // Peers may be waiting for this rank.
		}
		return err
	})) {
		t.FailNow()
	}
}

// run makes a trial and reports whether it passed. The test goes on if the job can.
func (j *job) run(t *testing.T, trial ranktest.Trial) bool {
	t.Helper()
	passed := j.judge(t, j.all(func(b *ranktest.Bench) error { return b.Try(trial) }))
	if j.failed() {
		t.FailNow()
	}
	return passed
}

// judge reports the first few errors.
func (j *job) judge(t *testing.T, errs []error) bool {
	t.Helper()
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	if len(errs) == 0 {
		return true
	}
	if j.ranks[0].Device() != nil && errors.Is(errors.Join(errs...), ibchan.ErrTimeout) {
		hangs = append(hangs, path.Base(t.Name()))
	}
	t.Errorf("%d of %d ranks failed:\n%v", len(errs), len(j.ranks), errors.Join(errs[:min(len(errs), 3)]...))
	return false
}

// requireErrors checks that every rank has an error of the kind that says all of texts.
func requireErrors(t *testing.T, errs []error, kind error, texts ...string) {
	t.Helper()
	for _, err := range errs {
		for _, text := range texts {
			ranktest.RequireError(t, err, kind, text)
		}
	}
}

func (j *job) failed() bool {
	return slices.ContainsFunc(j.ranks, func(r ranktest.Rank) bool { return r.Err() != nil })
}

// restarts returns a function that returns a working job: the same one until it fails.
func restarts(t *testing.T, spec ranktest.Job, shardBytes int) func() *job {
	j := start(t, spec, shardBytes)
	return func() *job {
		if j.failed() {
			for _, r := range j.ranks {
				_ = r.Close() // Its failure has been reported.
			}
			j = start(t, spec, shardBytes)
		}
		return j
	}
}
