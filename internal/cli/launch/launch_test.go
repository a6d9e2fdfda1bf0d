package launch

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

// With this variable set, the test binary launches two ranks of the script in it.
const scriptVariable = "LAUNCH_TEST_SCRIPT"

func TestMain(m *testing.M) {
	if script := os.Getenv(scriptVariable); script != "" {
		fmt.Println(Run(context.Background(), shell(2, script, os.Stdout)))
		return
	}
	goleak.VerifyTestMain(m)
}

func shell(ranks int, script string, out io.Writer) Job {
	return Job{Ranks: ranks, Path: "sh", Args: []string{"-c", script}, Stdout: out, Stderr: out}
}

func requireGone(t *testing.T, pid string) {
	t.Helper()
	_, err := strconv.Atoi(pid)
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		stat, err := os.ReadFile("/proc/" + pid + "/stat")
		return err != nil || strings.Contains(string(stat), ") Z ")
	}, 20*time.Second, 10*time.Millisecond)
}

func TestEnvironment(t *testing.T) {
	t.Setenv("IBCHAN_RANK", "99")
	var secrets []string
	for range 2 {
		var out strings.Builder
		job := shell(3, `echo $IBCHAN_RANK $IBCHAN_LOCAL_RANK $IBCHAN_SIZE $EXTRA "<$(cat)>" $IBCHAN_ADDR $IBCHAN_SECRET`, &out)
		job.Env = []string{"EXTRA=x"}
		job.Stdin = strings.NewReader("input")
		require.NoError(t, Run(t.Context(), job))
		lines := slices.Sorted(strings.Lines(out.String()))
		first := strings.Fields(lines[0])
		require.Len(t, first, 7)
		common := " " + first[5] + " " + first[6] + "\n"
		assert.Equal(t, []string{"0 0 3 x <input>" + common, "1 1 3 x <>" + common, "2 2 3 x <>" + common}, lines)
		assert.Regexp(t, `^127\.0\.0\.1:\d+$`, first[5])
		secrets = append(secrets, first[6])
	}
	assert.NotEqual(t, secrets[0], secrets[1])
}

func TestFirstFailureEndsTheJob(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	err := Run(t.Context(), shell(3, `case $IBCHAN_RANK in
		0) trap '' TERM; sleep 600 & echo $!; wait;;
		1) exit 7;;
		2) sleep 0.3; echo report; exec sleep 600;;
		esac`, &out))
	var exit *ExitError
	require.ErrorAs(t, err, &exit)
	assert.Equal(t, 7, exit.Code())
	require.EqualError(t, err, "rank 1 exited with status 7")
	words := slices.Sorted(strings.FieldsSeq(out.String()))
	require.Len(t, words, 2)
	assert.Equal(t, "report", words[1])
	requireGone(t, words[0])
}

func TestDeathBySignal(t *testing.T) {
	var exit *ExitError
	require.ErrorAs(t, Run(t.Context(), shell(1, "kill -KILL $$", nil)), &exit)
	assert.Equal(t, 137, exit.Code())
	assert.EqualError(t, exit, "rank 0 was ended by SIGKILL")
}

func TestContextEndsTheJob(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, Run(ctx, shell(2, "exec sleep 600", nil)), context.DeadlineExceeded)
}

func TestBadJobs(t *testing.T) {
	require.ErrorContains(t, Run(t.Context(), shell(0, "true", nil)), "not 0")
	require.ErrorIs(t, Run(t.Context(), Job{Ranks: 2, Path: "ibchan-no-such-program"}), exec.ErrNotFound)
}

// launcher runs script under a launcher of its own, and returns the line that
// each rank prints first.
func launcher(t *testing.T, script string) (cmd *exec.Cmd, first [2]string, rest io.Reader) {
	cmd = exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), scriptVariable+"="+script)
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	out := bufio.NewReader(pipe)
	for i := range first {
		line, err := out.ReadString('\n')
		require.NoError(t, err)
		first[i] = strings.TrimSpace(line)
	}
	return cmd, first, out
}

func TestSignalsArePassedOn(t *testing.T) {
	cmd, _, out := launcher(t, `trap 'echo caught; exit 0' TERM; echo ready; while :; do sleep 0.05 & wait; done`)
	require.NoError(t, cmd.Process.Signal(unix.SIGTERM))
	rest, err := io.ReadAll(out)
	require.NoError(t, err)
	require.NoError(t, cmd.Wait())
	assert.Equal(t, "caught\ncaught\n<nil>\n", string(rest))
}

func TestRanksDieWithTheLauncher(t *testing.T) {
	cmd, pids, _ := launcher(t, `echo $$; exec sleep 600`)
	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
	for _, pid := range pids {
		requireGone(t, pid)
	}
}
