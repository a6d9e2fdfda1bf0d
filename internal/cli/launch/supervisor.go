package launch

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	reportTime = 2 * time.Second // for survivors to say what they saw, before SIGTERM
	leaveTime  = 5 * time.Second // from a request to leave until SIGKILL
	reapTime   = time.Second     // from a child's end until a search of /proc for orphans
)

// A supervisor watches the ranks until all have ended.
type supervisor struct {
	running map[int]*process // by id
	exited  chan *process
	orphans *subreaper // nil unless the job adopts them
	failure error      // the first

	keepGoing bool
}

func (s *supervisor) wait(ctx context.Context, signals <-chan os.Signal) error {
	var terminate, kill, reap <-chan time.Time
	var childEnded <-chan os.Signal
	if s.orphans != nil {
		childEnded = s.orphans.ended
	}
	dismiss := func(sig syscall.Signal) {
		s.signal(sig)
		s.signal(unix.SIGCONT) // A stopped rank could not act on the signal.
		if kill == nil {
			kill = time.After(leaveTime)
		}
	}
	for done := ctx.Done(); len(s.running) > 0; {
		select {
		case p := <-s.exited:
			if s.collect(p) && !s.keepGoing {
				terminate = time.After(reportTime)
			}
		case sig := <-signals:
			switch sig := sig.(syscall.Signal); sig {
			case unix.SIGUSR1, unix.SIGUSR2:
				s.signal(sig)
			case guardDied:
				s.signal(unix.SIGKILL)
			default:
				dismiss(sig)
			}
		case <-done:
			done = nil
			if s.failure == nil {
				s.failure = context.Cause(ctx)
			}
			dismiss(unix.SIGTERM)
		case <-terminate:
			dismiss(unix.SIGTERM)
		case <-kill:
			s.signal(unix.SIGKILL)
		case <-childEnded:
			if reap == nil {
				reap = time.After(reapTime)
			}
		case <-reap:
			reap = nil
			s.orphans.reap(s.running)
		}
	}
	return s.failure
}

// collect reaps p, and reports whether its failure is the first to be seen.
//
// That need not be the first to happen: peers notice a rank's end as its sockets
// close, and may be gone while the kernel is still freeing its memory.
func (s *supervisor) collect(p *process) (first bool) {
	delete(s.running, p.pid())
	err := p.reap()
	switch {
	case err == nil:
	case s.failure == nil:
		s.failure = err
		for pid, other := range s.running {
			other.early = statOf(pid).exiting
		}
		return true
	case p.early && suspicion(err) > suspicion(s.failure):
		s.failure = err
	}
	return false
}

// suspicion orders failures that overlap by how likely each is to have caused the
// others. A program that has lost a peer mostly exits with 1.
func suspicion(err error) int {
	switch exit, ok := errors.AsType[*ExitError](err); {
	case !ok || exit.Code() == 1:
		return 0
	case exit.Status.Signaled():
		return 2
	}
	return 1
}

func (s *supervisor) signal(sig syscall.Signal) {
	for _, p := range s.running {
		p.signal(sig)
	}
}
