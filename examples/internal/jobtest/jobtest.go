// Package jobtest runs an example's main function in child processes of its test.
package jobtest

import (
	"bytes"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/cli/launch"
)

const childVariable = "IBCHAN_EXAMPLE_CHILD"

// By default the race detector holds every process for a second as it exits.
var childSettings = []string{childVariable + "=1", "GORACE=atexit_sleep_ms=0"}

// Main is TestMain for an example. In a child it calls main.
func Main(m *testing.M, main func()) {
	if os.Getenv(childVariable) != "" {
		main()
		return
	}
	m.Run()
}

// Alone returns what the example prints when it is started by itself.
func Alone(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), self(t), args...)
	cmd.Env = append(os.Environ(), childSettings...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

// Launched returns what the example prints under the launcher of `ibchan run`.
func Launched(t *testing.T, ranks int, args ...string) string {
	t.Helper()
	var output bytes.Buffer
	err := launch.Run(t.Context(), launch.Job{
		Ranks: ranks, Path: self(t), Args: args, Stdout: &output, Stderr: &output,
		// An MPS server has too few connections for processes that inherit the test's 32.
		Env: append([]string{"CUDA_DEVICE_MAX_CONNECTIONS=2"}, childSettings...),
	})
	require.NoError(t, err, "%s", &output)
	return output.String()
}

func self(t *testing.T) string {
	path, err := os.Executable()
	require.NoError(t, err)
	return path
}
