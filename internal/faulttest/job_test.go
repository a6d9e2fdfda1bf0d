package faulttest

import (
	"bytes"
	"fmt"
	"net/rpc"
	"net/rpc/jsonrpc"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/internal/oracle"
	"github.com/ibchan/ibchan/internal/ranktest"
)

// prompt is what a test allows for something that must not wait for a job's deadline.
const prompt = 15 * time.Second

// eachPath runs a test on each transport that crosses processes.
func eachPath(t *testing.T, test func(*testing.T, ranktest.Path)) {
	eachOf(t, slices.Concat(hostPaths, []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP, ranktest.GPUGDATCP}), test)
}

var hostPaths = []ranktest.Path{ranktest.HostNVL, ranktest.HostTCP, ranktest.HostGDATCP}

// eachOf runs the tests side by side, since they mostly sleep.
func eachOf(t *testing.T, paths []ranktest.Path, test func(*testing.T, ranktest.Path)) {
	var running sync.WaitGroup
	for _, path := range paths {
		running.Go(func() { t.Run(path.Name, func(t *testing.T) { test(t, path) }) })
	}
	running.Wait()
}

// A process is the test's end of a puppet.
type process struct {
	t      *testing.T
	cmd    *exec.Cmd
	client *rpc.Client
	// output is whole once wait has returned.
	output bytes.Buffer
	wait   func() error
}

// spawn starts a puppet, in the new namespaces that flags name.
func spawn(t *testing.T, flags uintptr) *process {
	t.Helper()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	ours, theirs := os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
	self, err := os.Executable()
	require.NoError(t, err)
	p := &process{t: t, cmd: exec.Command(self), client: jsonrpc.NewClient(ours)} //nolint:noctx // The cleanup ends it.
	// A client of MPS that is killed can break the next, so puppets look for it where it is not.
	p.cmd.Env = append(os.Environ(), puppetVariable+"=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1", "CUDA_MPS_PIPE_DIRECTORY="+t.TempDir())
	p.cmd.ExtraFiles, p.cmd.Stdout, p.cmd.Stderr = []*os.File{theirs}, &p.output, &p.output
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: flags}
	require.NoError(t, p.cmd.Start())
	require.NoError(t, theirs.Close())
	p.wait = sync.OnceValue(p.cmd.Wait)
	t.Cleanup(func() {
		p.kill()
		if _ = p.wait(); t.Failed() && p.output.Len() > 0 {
			t.Logf("process %d said: %s", p.cmd.Process.Pid, &p.output)
		}
		require.NotContains(t, p.output.String(), "DATA RACE")
		_ = p.client.Close() // The far end has gone.
	})
	return p
}

func (p *process) kill() { _ = p.cmd.Process.Kill() } // It may have ended.

// stop returns once the process has stopped.
func (p *process) stop() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(unix.SIGSTOP))
	require.NoError(p.t, unix.Waitid(unix.P_PID, p.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WNOWAIT, nil))
}

func (p *process) resume() { require.NoError(p.t, p.cmd.Process.Signal(unix.SIGCONT)) }

// A call is running in a puppet.
type call struct {
	t *testing.T
	*rpc.Call
}

func (p *process) start(method string, o Order) call {
	return call{p.t, p.client.Go("Puppet."+method, o, new(Outcome), nil)}
}

// do makes a call that must succeed.
func (p *process) do(method string, o Order) Outcome {
	p.t.Helper()
	out := p.start(method, o).outcome()
	require.Empty(p.t, out.Err, method)
	return out
}

func (c call) outcome() Outcome {
	c.t.Helper()
	select {
	case <-c.Done:
	case <-time.After(prompt):
		c.t.Fatalf("%s has not returned in %v", c.ServiceMethod, prompt)
	}
	require.NoError(c.t, c.Error, c.ServiceMethod)
	return *c.Reply.(*Outcome)
}

// fails requires the call to end in an error of the kind that matches pattern.
func (c call) fails(kind error, pattern string) Outcome {
	c.t.Helper()
	out := c.outcome()
	require.Regexp(c.t, pattern, out.Err)
	require.Contains(c.t, out.Kinds, kind.Error(), out.Err)
	return out
}

type calls []call

func (cs calls) succeed() (outs []Outcome) {
	for _, c := range cs {
		c.t.Helper()
		outs = append(outs, c.outcome())
		require.Empty(c.t, outs[len(outs)-1].Err, c.ServiceMethod)
	}
	return outs
}

// fail requires all calls to fail, and logs how long after its cause the last did.
func (cs calls) fail(since time.Time, kind error, pattern string) {
	var slowest time.Duration
	for _, c := range cs {
		c.t.Helper()
		slowest = max(slowest, c.fails(kind, pattern).Ended.Sub(since))
	}
	cs[0].t.Logf("failed in %v", slowest.Round(time.Millisecond))
}

// blocked lets the calls get under way, and requires that none has returned.
func (cs calls) blocked() calls {
	time.Sleep(100 * time.Millisecond)
	for _, c := range cs {
		c.t.Helper()
		if len(c.Done) > 0 {
			c.t.Fatalf("%s should be waiting, and returned %+v", c.ServiceMethod, c.outcome())
		}
	}
	return cs
}

// A job is puppets by rank.
type job struct {
	t     *testing.T
	path  ranktest.Path
	ranks []*process
}

func spawnJob(t *testing.T, path ranktest.Path, size int) job {
	t.Helper()
	path.Require(t)
	j := job{t: t, path: path}
	for range size {
		j.ranks = append(j.ranks, spawn(t, 0))
	}
	return j
}

// without returns the job's other ranks, renumbered.
func (j job) without(ranks ...int) job {
	all := j.ranks
	j.ranks = nil
	for rank, p := range all {
		if !slices.Contains(ranks, rank) {
			j.ranks = append(j.ranks, p)
		}
	}
	return j
}

func (j job) start(method string, o Order) (cs calls) {
	o.Path = j.path.Name
	for _, p := range j.ranks {
		cs = append(cs, p.start(method, o))
	}
	return cs
}

// meeting returns the order by which a rank joins a new communicator.
func (j job) meeting(o Order) func(rank int) Order {
	if o.Path, o.Size = j.path.Name, len(j.ranks); o.Addr == "" {
		o.Addr = ranktest.FreeAddr(j.t)
	}
	return func(rank int) Order {
		o.Rank = rank
		return o
	}
}

// connect makes a communicator, and shows that it works.
func (j job) connect(o Order) job {
	j.t.Helper()
	var cs calls
	join := j.meeting(o)
	for rank, p := range j.ranks {
		cs = append(cs, p.start("Connect", join(rank)))
	}
	cs.succeed()
	j.start("Try", Order{Comm: o.Comm, Trial: work}).succeed()
	return j
}

// work goes round the rings several times.
var work = ranktest.Trial{Op: oracle.Sum, Type: oracle.Int32, Count: 20_000, Algorithm: collectives.Ring}

// lost matches the errors that name a rank as having gone.
func lost(rank int) string { return fmt.Sprintf(`rank %d(: lost| has closed| has left)`, rank) }
