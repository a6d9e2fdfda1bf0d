package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A launched is a running ibchan run, whose ranks are shell scripts.
type launched struct {
	*exec.Cmd
	stdout *bufio.Reader
	stderr *os.File
	// pids holds the id that each rank has printed after its number.
	pids []int
}

func launchScript(t *testing.T, ranks int, script string, prepare ...func(*exec.Cmd)) *launched {
	t.Helper()
	l := &launched{Cmd: command(t, fmt.Sprint("run -n ", ranks, " sh -c"), script), pids: make([]int, ranks)}
	pipe, err := l.StdoutPipe()
	require.NoError(t, err)
	// Unlike a pipe, a file does not make Wait outlast an orphan.
	l.stderr, err = os.CreateTemp(l.Dir, "stderr")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.stderr.Close()) })
	l.stdout, l.Stderr = bufio.NewReader(pipe), l.stderr
	for _, f := range prepare {
		f(l.Cmd)
	}
	require.NoError(t, l.Start())
	for range ranks {
		var rank, pid int
		_, err := fmt.Fscanln(l.stdout, &rank, &pid)
		require.NoError(t, err)
		l.pids[rank] = pid
	}
	return l
}

func (l *launched) requireExit(t *testing.T, status int, text string) {
	t.Helper()
	err := l.Wait()
	stderr, readErr := os.ReadFile(l.stderr.Name())
	require.NoError(t, readErr)
	require.Equal(t, status, l.ProcessState.ExitCode(), "%v\n%s", err, stderr)
	require.Contains(t, string(stderr), text)
}

const reaped = "-"

// stateOf returns a process's letter in ps.
func stateOf(pid int) string {
	stat, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/stat"))
	if err != nil {
		return reaped
	}
	return string(stat[strings.LastIndexByte(string(stat), ')')+2])
}

func awaitState(t *testing.T, states string, pids ...int) {
	t.Helper()
	for _, pid := range pids {
		require.Eventually(t, func() bool { return strings.Contains(states, stateOf(pid)) }, 20*time.Second, time.Millisecond,
			"process %d is not in one of the states %s", pid, states)
	}
}

func TestRunKeepsGoing(t *testing.T) {
	t.Parallel()
	// Rank 1 outlasts the 2 s for which survivors are otherwise left alone.
	l := launchScript(t, 2, `echo $IBCHAN_RANK $$; [ $IBCHAN_RANK = 1 ] || exit 7; sleep 2.5; echo survived`,
		func(cmd *exec.Cmd) { cmd.Args = slices.Insert(cmd.Args, 2, "--keep-going") })
	rest, err := io.ReadAll(l.stdout)
	require.NoError(t, err)
	require.Equal(t, "survived\n", string(rest))
	l.requireExit(t, 7, "rank 0 exited with status 7")
}

func TestRunPassesEachSignalOn(t *testing.T) {
	for _, sig := range []unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2} {
		name := strings.TrimPrefix(unix.SignalName(sig), "SIG")
		t.Run(name, func(t *testing.T) {
			// Children inherit an ignored signal, as under nohup, but not a caught one.
			caught := make(chan os.Signal, 1)
			signal.Notify(caught, sig)
			defer signal.Stop(caught)
			l := launchScript(t, 2, `trap 'echo caught; exit 9' `+name+`; echo $IBCHAN_RANK $$; while :; do sleep 0.05 & wait; done`)
			require.NoError(t, l.Process.Signal(sig))
			rest, err := io.ReadAll(l.stdout)
			require.NoError(t, err)
			assert.Equal(t, "caught\ncaught\n", string(rest))
			l.requireExit(t, 9, "exited with status 9")
		})
	}
}

// With this script three ranks name a child, one in a session of its own, and that one's child.
const descendants = `case $IBCHAN_RANK in
	0) sleep 60 & echo 0 $!;;
	1) setsid sh -c 'echo 1 $$; exec sleep 60' & ;;
	2) setsid sh -c 'setsid sleep 60 & echo 2 $!; wait' & ;;
	esac; wait`

func TestRunLeavesNoOrphans(t *testing.T) {
	l := launchScript(t, 3, descendants)
	awaitState(t, "S", l.pids...)
	require.NoError(t, l.Process.Signal(unix.SIGTERM))
	l.requireExit(t, 143, "was ended by SIGTERM")
	assert.Equal(t, reaped, stateOf(l.pids[1]))
	assert.Equal(t, reaped, stateOf(l.pids[2]))
	assert.Equal(t, reaped, stateOf(l.pids[0]))
}

func TestRunReapsOrphansAsTheyEnd(t *testing.T) {
	l := launchScript(t, 1, `(sleep 0.1 & echo 0 $!); exec sleep 60`)
	awaitState(t, reaped, l.pids...)
	require.NoError(t, l.Process.Signal(unix.SIGTERM))
	l.requireExit(t, 143, "was ended by SIGTERM")
}

func TestRunSparesChildrenFromBeforeTheJob(t *testing.T) {
	l := launchScript(t, 1, `echo 0 $EARLIER`, func(cmd *exec.Cmd) {
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `sleep 60 & EARLIER=$! exec "$@"`, "sh"}, cmd.Args...)
	})
	l.requireExit(t, 0, "")
	awaitState(t, "S", l.pids...)
	require.NoError(t, unix.Kill(l.pids[0], unix.SIGKILL))
}

func parentOf(t *testing.T, pid int) (parent int) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprint("/proc/", pid, "/status"))
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(status), "\nPPid:")
	_, err = fmt.Sscan(rest, &parent)
	require.NoError(t, err)
	return parent
}

func TestKilledRunTakesAllThatTheRanksStarted(t *testing.T) {
	for name, c := range map[string]struct {
		victim func(*launched) int
		status int
	}{
		"the launcher":       {func(l *launched) int { return l.Process.Pid }, -1},
		"its group":          {func(l *launched) int { return -l.Process.Pid }, -1},
		"its second process": {func(l *launched) int { return parentOf(t, parentOf(t, l.pids[0])) }, 137},
	} {
		t.Run(name, func(t *testing.T) {
			l := launchScript(t, 3, descendants, func(cmd *exec.Cmd) { cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true} })
			awaitState(t, "S", l.pids...)
			require.NoError(t, unix.Kill(c.victim(l), unix.SIGKILL))
			l.requireExit(t, c.status, "")
			awaitState(t, "Z"+reaped, l.pids...)
		})
	}
}

func TestRunEndsStoppedRanks(t *testing.T) {
	l := launchScript(t, 2, `trap 'echo woken >&2; exit' TERM; echo $IBCHAN_RANK $$; kill -STOP $$`)
	awaitState(t, "T", l.pids...)
	require.NoError(t, unix.Kill(l.pids[1], unix.SIGKILL))
	l.requireExit(t, 137, "woken\nibchan: rank 1 was ended by SIGKILL")
	assert.Equal(t, reaped, stateOf(l.pids[0]))
}

func TestRunBlamesTheRankThatTheOthersLost(t *testing.T) {
	const script = `echo $IBCHAN_RANK $$; [ $IBCHAN_RANK = 0 ] || exec >/dev/null
		exec "$SELF" bench all_gather --memory host -b 1K -e 64K -i 1 -n 100`
	self, err := os.Executable()
	require.NoError(t, err)
	t.Setenv("SELF", self)
	for _, late := range []bool{false, true, true} {
		l := launchScript(t, 4, script)
		for line := "#"; strings.HasPrefix(line, "#"); {
			line, err = l.stdout.ReadString('\n')
			require.NoError(t, err)
		}
		// A launcher that is late finds all ranks gone, in no order.
		supervisor := parentOf(t, l.pids[0])
		if late {
			require.NoError(t, unix.Kill(supervisor, unix.SIGSTOP))
			awaitState(t, "T", supervisor)
		}
		require.NoError(t, unix.Kill(l.pids[2], unix.SIGKILL))
		if late {
			awaitState(t, "Z", l.pids...)
			require.NoError(t, unix.Kill(supervisor, unix.SIGCONT))
		}
		l.requireExit(t, 137, "ibchan: rank 2 was ended by SIGKILL")
	}
}

func TestRunBlamesNoRankThatFailsLater(t *testing.T) {
	l := launchScript(t, 2, `trap 'exit 1' USR1; echo $IBCHAN_RANK $$; while :; do sleep 0.05 & wait; done`)
	require.NoError(t, unix.Kill(l.pids[1], unix.SIGUSR1))
	// The launcher's own SIGTERM ends rank 0.
	l.requireExit(t, 1, "rank 1 exited with status 1")
}

func TestRanksPastTheLimitAreBadUsage(t *testing.T) {
	for _, line := range []string{"run -n 1025 true", "bench all_gather --ranks 1025", "check --builtin all --ranks 1025"} {
		assert.Contains(t, run(t, statusUsage, line).stderr, "from 1 to 1024, not 1025")
	}
	assert.Equal(t, strings.Repeat("\n", 1024), run(t, 0, "run -n 1024 echo").stdout)
}
