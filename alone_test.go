package ibchan_test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const aloneVariable = "IBCHAN_TEST_ALONE" // the test that this process was started for

// startedFor reports whether this process, or an ancestor, is a command of [again].
func startedFor(t *testing.T) bool { return os.Getenv(aloneVariable) == t.Name() }

// again returns a command that runs only t.
func again(t *testing.T, env ...string) *exec.Cmd {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.timeout=5m", "-test.run="+pattern)
	if testing.Short() {
		cmd.Args = append(cmd.Args, "-test.short")
	}
	cmd.Env = append(append(os.Environ(), aloneVariable+"="+t.Name(), "GORACE=atexit_sleep_ms=0"), env...)
	return cmd
}

// adoptVerdict gives t the outcome of a command of [again].
func adoptVerdict(t *testing.T, output []byte, err error) {
	t.Helper()
	// Indented, so that go test does not take the child's lines for this process's.
	t.Log("\n| " + strings.ReplaceAll(string(output), "\n", "\n| "))
	require.NoError(t, err)
	if strings.Contains(string(output), "--- SKIP: "+t.Name()+" (") {
		t.SkipNow()
	}
	require.Contains(t, string(output), "--- PASS: "+t.Name()+" (")
}

// alone runs t again in a process of its own, and returns true only there.
func alone(t *testing.T, env ...string) bool {
	t.Helper()
	if startedFor(t) {
		return true
	}
	output, err := again(t, env...).CombinedOutput()
	adoptVerdict(t, output, err)
	return false
}
