package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A process is one rank, and with it whatever the rank starts.
type process struct {
	rank int
	cmd  *exec.Cmd
	// groupKiller is nil if the rank has no group of its own.
	groupKiller *groupKiller
	// early says that the process had begun to exit when the job's first failure was seen.
	early bool
}

// start runs a rank and sends it to exited when it ends. The process keeps its id until it is reaped, so a signal
// cannot reach an unrelated one. A rank that reads a terminal joins foreground, or if that is zero stays in this process's group.
func start(job Job, rank int, common []string, foreground int, exited chan<- *process) (*process, error) {
	cmd := exec.Command(job.Path, job.Args...)
	id := strconv.Itoa(rank)
	cmd.Env = slices.Concat(os.Environ(), common, []string{"IBCHAN_RANK=" + id, "IBCHAN_LOCAL_RANK=" + id}, job.Env)
	if rank == 0 {
		cmd.Stdin = job.Stdin
	}
	cmd.Stdout, cmd.Stderr = job.Stdout, job.Stderr
	cmd.WaitDelay = time.Second // A daemon may hold the pipes open.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL, Setpgid: true}
	// Only the foreground process group may read a terminal.
	ownGroup := !isTerminal(cmd.Stdin)
	if !ownGroup {
		cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pgid = foreground != 0, foreground
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &process{rank: rank, cmd: cmd}
	if ownGroup {
		var err error
		if p.groupKiller, err = newGroupKiller(p.pid()); err != nil {
			_ = unix.Kill(-p.pid(), unix.SIGKILL)
			_ = p.reap() // It reports only the kill.
			return nil, err
		}
	}
	go func() {
		var info unix.Siginfo
		for errors.Is(unix.Waitid(unix.P_PID, p.pid(), &info, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		}
		exited <- p
	}()
	return p, nil
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) signal(sig syscall.Signal) {
	target := p.pid()
	if p.groupKiller != nil {
		target = -target
	}
	_ = unix.Kill(target, sig) // It may have ended already.
}

// reap ends what an exited rank left behind, and returns the rank's failure.
func (p *process) reap() error {
	p.signal(unix.SIGKILL)
	if p.groupKiller != nil {
		p.groupKiller.cut()
	}
	err := p.cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return &ExitError{p.rank, exit.Sys().(syscall.WaitStatus)}
	}
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		return fmt.Errorf("rank %d: %w", p.rank, err)
	}
	return nil
}

func isTerminal(r io.Reader) bool {
	f, ok := r.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS)
	return err == nil
}

// share makes w safe for all ranks at once. They inherit a file as it is.
func share(w io.Writer, mu *sync.Mutex) io.Writer {
	if _, isFile := w.(*os.File); isFile || w == nil {
		return w
	}
	return lockedWriter{mu, w}
}

type lockedWriter struct {
	mu *sync.Mutex
	w  io.Writer
}

func (l lockedWriter) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(b)
}
