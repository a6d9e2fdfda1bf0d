// Package launch runs the ranks of a job as processes on this host.
package launch

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os/signal"
	"runtime"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/internal/bootstrap"
)

// MaxRanks bounds a job, so that a slip of the finger does not fill the host
// with processes.
const MaxRanks = 1024

// A Job is one program, run once for each rank.
type Job struct {
	Ranks int
	Path  string   // found on $PATH unless it has a slash
	Args  []string // without the program's name
	// Env has NAME=value settings that override all others.
	Env []string
	// Stdin goes to rank 0. A nil stream is the null device.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Adopt also ends the processes that have left their rank's process group. It suits a caller that starts nothing
	// else, and exits after the job.
	Adopt bool
	// KeepGoing leaves the other ranks running when one fails.
	KeepGoing bool
}

// An ExitError tells of the first rank that failed.
type ExitError struct {
	Rank   int
	Status syscall.WaitStatus
}

func (e *ExitError) Error() string {
	if e.Status.Signaled() {
		return fmt.Sprintf("rank %d was ended by %s", e.Rank, unix.SignalName(e.Status.Signal()))
	}
	return fmt.Sprintf("rank %d exited with status %d", e.Rank, e.Code())
}

// Code returns the rank's exit status as a shell would report it.
func (e *ExitError) Code() int { return Code(e.Status) }

// Code returns an exit status as a shell would report it.
func Code(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// Run starts the ranks with IBCHAN_RANK, IBCHAN_SIZE, IBCHAN_LOCAL_RANK, a
// loopback IBCHAN_ADDR and a fresh IBCHAN_SECRET, passes signals on to them, and
// returns once all have ended. The end of ctx ends them, and so does the first failure, an
// [*ExitError], unless the job keeps going. No rank or its process group outlives the calling process.
// Nor does any other descendant, if the job adopts them and the caller has a [Guard].
func Run(ctx context.Context, job Job) error {
	if job.Ranks < 1 || job.Ranks > MaxRanks {
		return fmt.Errorf("a job has 1 to %d ranks, not %d", MaxRanks, job.Ranks)
	}
	port, err := bootstrap.ReserveLoopback()
	if err != nil {
		return fmt.Errorf("reserve a loopback port: %w", err)
	}
	defer port.Release()
	failures, findFailures, err := newFailures()
	if err != nil {
		return fmt.Errorf("make the list of failures: %w", err)
	}
	defer func() { _ = failures.Close() }() // It is in memory.

	signals, guard := catchSignals(), findGuard()
	guard.watch(signals)
	if guard.pid != 0 {
		// The caller is in a background group, which a terminal may stop for printing an error. Ranks must not inherit this.
		defer signal.Ignore(unix.SIGTTOU)
	}
	defer signal.Stop(signals)

	// Pdeathsig fires when the thread that forked ends, so it has to stay.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	var output sync.Mutex
	job.Stdout, job.Stderr = share(job.Stdout, &output), share(job.Stderr, &output)
	common := []string{"IBCHAN_SIZE=" + strconv.Itoa(job.Ranks), "IBCHAN_ADDR=" + port.Addr, "IBCHAN_SECRET=" + rand.Text(), findFailures}
	s := supervisor{running: map[int]*process{}, exited: make(chan *process), keepGoing: job.KeepGoing}
	if job.Adopt {
		if s.orphans, err = openOrphanage(); err != nil {
			return fmt.Errorf("adopt the ranks' orphans: %w", err)
		}
		defer s.orphans.close()
	}
	for rank := range job.Ranks {
		p, err := start(job, rank, common, guard.group, s.exited)
		if err != nil {
			s.failure = fmt.Errorf("start rank %d: %w", rank, err)
			s.signal(unix.SIGKILL)
			break
		}
		s.running[p.pid()] = p
	}
	return s.wait(ctx, signals)
}
