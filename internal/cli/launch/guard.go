package launch

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// A process that is killed cannot end its ranks' daemons. So a launcher is two processes, each of which ends the job if the
// other dies: the guard, which the user has started, and its child, which calls Run.

const (
	// guardVariable tells the child the guard's id and process group.
	guardVariable = "IBCHAN_RUN_GUARD"
	// guardDied is the signal that the child gets from the kernel.
	guardDied = unix.SIGPWR
)

// A guard is the zero value in a process that has none.
type guard struct{ pid, group int }

// IsGuarded reports whether [Guard] has started this process.
func IsGuarded() bool { return os.Getenv(guardVariable) != "" }

// Guard runs this process's command line again, passes signals on to it, and ends all that it leaves behind.
func Guard() (status syscall.WaitStatus, _ error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	orphans, err := openOrphanage()
	if err != nil {
		return 0, fmt.Errorf("adopt the ranks' orphans: %w", err)
	}
	defer orphans.close()
	signals := catchSignals()
	defer signal.Stop(signals)
	// Pdeathsig fires when the thread that forked ends, so it has to stay.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%d %d", guardVariable, os.Getpid(), unix.Getpgrp()))
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// In a group of its own, the child outlives a kill of the guard's group. A group outside this PID namespace has no id by
	// which rank 0 could rejoin it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: guardDied, Setpgid: unix.Getpgrp() != 0}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	ended := make(chan error)
	go func() { ended <- cmd.Wait() }()
	for {
		select {
		case sig := <-signals:
			_ = cmd.Process.Signal(sig) // It may have ended already.
		case err := <-ended:
			if exit, ok := errors.AsType[*exec.ExitError](err); ok {
				return exit.Sys().(syscall.WaitStatus), nil
			}
			return 0, err
		}
	}
}

// findGuard removes the variable, since a rank may be a launcher too.
func findGuard() (g guard) {
	_, _ = fmt.Sscan(os.Getenv(guardVariable), &g.pid, &g.group) // Most callers have no guard.
	_ = os.Unsetenv(guardVariable)                               // It cannot fail on Linux.
	return g
}

// watch has guardDied sent to signals once the guard is dead.
func (g guard) watch(signals chan os.Signal) {
	if g.pid == 0 {
		return
	}
	signal.Notify(signals, guardDied)
	if os.Getppid() != g.pid {
		signals <- guardDied
	}
}

// catchSignals returns the signals that are passed on to the ranks.
func catchSignals() chan os.Signal {
	signals := make(chan os.Signal, 8)
	for _, s := range []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2} {
		if !signal.Ignored(s) { // as under nohup
			signal.Notify(signals, s)
		}
	}
	return signals
}
