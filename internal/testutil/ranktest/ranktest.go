// Package ranktest runs a test's body on every rank of a job, over each path
// that ibchan has.
package ranktest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cli/launch"
)

// A Job is the ranks that a test needs.
type Job struct {
	Path  Path
	Ranks int
	// Config is the base that Path is applied to.
	Config ibchan.Config
	// Processes makes each rank a process rather than a goroutine. A test can run
	// one such job, and must have done nothing before it that cannot be repeated.
	Processes bool
	// Crowd, if set, is how many ranks each of those processes holds. A GPU has
	// queues for only 32 ranks of one.
	Crowd int
}

// A Rank is one rank of a running job.
type Rank struct {
	*ibchan.Comm
	// Stream is the rank's own, if it has a GPU.
	Stream gpu.Stream
	// job is the test that outlasts all ranks of this process, if this one does not.
	job testing.TB
}

const childVariable = "IBCHAN_RANKTEST" // the test that this process is a rank of

// By default the race detector holds every process for a second as it exits.
const quickExit = "GORACE=atexit_sleep_ms=0"

// An MPS server has too few connections for processes that take 32 each.
const fewConnections = "CUDA_DEVICE_MAX_CONNECTIONS=2"

func init() {
	// Ranks that share a process need their streams to be independent, and CUDA
	// reads this when it starts.
	if os.Getenv("CUDA_DEVICE_MAX_CONNECTIONS") == "" {
		_ = os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32") // The name is valid.
	}
}

// Run runs body on all ranks at once, and closes their communicators. It fails
// unless they were joined by the job's path. A rank that fails aborts the rest.
func Run(t *testing.T, job Job, body func(t *testing.T, r Rank)) {
	t.Helper()
	cfg := job.config(t)
	switch {
	case !job.Processes:
		comms, err := ibchan.Local(t.Context(), job.Ranks, cfg)
		require.NoError(t, err)
		runRanks(t, job, comms, body)
	case os.Getenv(childVariable) == t.Name():
		runRanks(t, job, job.connect(t, cfg), body)
	default:
		runProcesses(t, job)
	}
}

// connect returns the ranks that this process holds.
func (job Job) connect(t *testing.T, cfg ibchan.Config) []*ibchan.Comm {
	t.Helper()
	process, err := strconv.Atoi(os.Getenv("IBCHAN_RANK"))
	require.NoError(t, err)
	comms := make([]*ibchan.Comm, max(job.Crowd, 1))
	var connects errgroup.Group
	for i := range comms {
		cfg := cfg
		if job.Crowd != 0 {
			cfg.Rank, cfg.Size = process*job.Crowd+i, job.Ranks
		}
		connects.Go(func() (err error) {
			comms[i], err = ibchan.Connect(t.Context(), cfg)
			return err
		})
	}
	require.NoError(t, connects.Wait())
	return comms
}

func runRanks(t *testing.T, job Job, comms []*ibchan.Comm, body func(*testing.T, Rank)) {
	var ranks, working sync.WaitGroup
	working.Add(len(comms))
	for _, comm := range comms {
		ranks.Go(func() {
			finish := sync.OnceFunc(working.Done)
			defer finish()
			runRank(t, job, comm, body, func() {
				// Among so many busy ranks, a goodbye may take longer than Close allows.
				finish()
				if len(comms) > 32 {
					working.Wait()
				}
			})
		})
	}
	ranks.Wait()
}

func (job Job) config(t testing.TB) ibchan.Config {
	t.Helper()
	job.Path.Require(t)
	cfg := job.Path.Config(job.Config)
	if cfg.Timeout == 0 {
		cfg.Timeout = time.Minute
		if cfg.Memory == ibchan.GPUMemory {
			cfg.Timeout = 20 * time.Second // A lost kernel holds the GPU for this long.
		}
	}
	return cfg
}

func runRank(t *testing.T, job Job, comm *ibchan.Comm, body func(*testing.T, Rank), beforeClose func()) {
	r := Rank{Comm: comm, job: t}
	t.Run(fmt.Sprint("rank", comm.Rank()), func(t *testing.T) {
		defer func() {
			if t.Failed() {
				comm.Abort(errors.New("the test failed here"))
			}
			beforeClose()
			require.NoError(t, comm.Close())
		}()
		require.Equal(t, job.Ranks, comm.Size())
		job.Path.Check(t, comm)
		if device := comm.Device(); device != nil {
			var err error
			r.Stream, err = device.NewStream()
			require.NoError(t, err)
			// Under compute-sanitizer this waits for other ranks' kernels.
			r.job.Cleanup(func() { require.NoError(r.job, r.Stream.Close()) })
		}
		body(t, r)
		job.Path.CheckCounters(t, comm)
	})
}

// Barrier waits for all ranks.
func (r Rank) Barrier(t testing.TB) {
	t.Helper()
	_, err := r.Exchange(context.Background(), nil)
	require.NoError(t, err)
}

// LastBarrier keeps a crowd of ranks from closing until all are done. On a busy machine a goodbye may take longer
// than Close allows, so a rank that has passed it may seem lost. One that has died fails the test by its exit status.
func (r Rank) LastBarrier(t testing.TB) {
	t.Helper()
	if _, err := r.Exchange(context.Background(), nil); !errors.Is(err, ibchan.ErrPeerLost) {
		require.NoError(t, err)
	}
}

func runProcesses(t *testing.T, job Job) {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	env := []string{childVariable + "=" + t.Name(), quickExit}
	if job.Crowd == 0 {
		env = append(env, fewConnections)
	}
	var output bytes.Buffer
	err = launch.Run(t.Context(), launch.Job{
		Ranks: job.Ranks / max(job.Crowd, 1), Path: self, Args: []string{"-test.v", "-test.run=" + pattern},
		Env:    env,
		Stdout: &output, Stderr: &output,
	})
	text := output.String()
	require.NoError(t, err, "%s", text)
	for rank := range job.Ranks {
		require.Contains(t, text, fmt.Sprintf("--- PASS: %s/rank%d ", t.Name(), rank))
	}
}
