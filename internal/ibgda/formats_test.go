package ibgda_test

import (
	"bytes"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/device"
)

//go:embed testdata/formats.c
var formats []byte

func requireHeader(t *testing.T) {
	_, err := exec.LookPath("cc")
	if err == nil {
		_, err = os.Stat("/usr/include/infiniband/mlx5dv.h")
	}
	if err != nil && os.Getenv("IBCHAN_TEST_REQUIRE_RDMA") == "1" {
		t.Fatalf("IBCHAN_TEST_REQUIRE_RDMA is set, but there is no C compiler or no header from libibverbs-dev: %v", err)
	}
	if err != nil {
		t.Skipf("needs a C compiler and a header from libibverbs-dev: %v", err)
	}
}

func TestRequestsAndCompletionsMatchRDMACore(t *testing.T) {
	requireHeader(t)
	const lengths, each, rounds = 28, 200, 28 * 200
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, device.Headers()))
	program := filepath.Join(dir, "formats")
	cc := exec.CommandContext(t.Context(), "cc", "-O2", "-Wall", "-I", dir, "-o", program, "-xc", "-")
	cc.Stdin = bytes.NewReader(formats)
	output, err := cc.CombinedOutput()
	require.NoError(t, err, "%s", output)
	output, err = exec.CommandContext(t.Context(), program, fmt.Sprint(rounds)).Output()
	require.NoError(t, err)

	got := map[string]int{}
	for line := range strings.Lines(string(output)) {
		fields := strings.Fields(line)
		require.Len(t, fields, 3)
		name, ours, theirs := fields[0], fields[1], fields[2]
		got[name]++
		require.Equal(t, theirs, ours, "%s number %d", name, got[name])
	}
	want := map[string]int{"constant": 6, "doorbell": 4 * rounds, "record": 4 * rounds}
	for _, name := range []string{"nop", "write", "compare-swap", "opcode", "owner", "index", "syndromes"} {
		want[name] = rounds
	}
	for n := range lengths {
		want[fmt.Sprint("inline-", n+1)] = each
	}
	require.Equal(t, want, got)
}
