package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCLibraryOnStandIns(t *testing.T) {
	if !standIns(t) {
		return
	}
	lib := filepath.Join(t.TempDir(), "ours.so")
	out, err := exec.CommandContext(t.Context(), "cc", "testdata/nccl.c", "-DAS_IBCHAN", "-shared", "-fPIC", "-o", lib).CombinedOutput()
	require.NoError(t, err, "%s", out)

	const flags = "bench all_gather -e 1K -c 0 -w 0 -n 3 --rounds 1 --vs nccl --peer-algo default --peer-blocks 8 -J out.json --c-library"
	o := run(t, 0, flags, lib)
	assert.Contains(t, o.stdout, "through its C library")
	assert.Equal(t, true, decode[map[string]any](t, o)["c_library"])
	assert.Equal(t, 6, strings.Count(o.stderr, "gathers 256 with 0\n"), "ibchan has no limit on its blocks, and runs in place too")
	assert.Equal(t, 3, strings.Count(o.stderr, "gathers 256 with 8\n"))
	assert.Contains(t, o.stderr, "0 destroys 0\n")

	o = run(t, statusFailed, "bench reduce_scatter -e 1K -c 0 -T 0.3 --c-library", lib)
	assert.Contains(t, o.stderr, "the C library did not finish in 300ms")
	assert.Contains(t, o.stderr, "aborted with 0 blocks")

	assert.Contains(t, run(t, statusUsage, flags, os.Getenv("IBCHAN_LIBNCCL")).stderr, "is not the libibchan_nccl.so")
	assert.Contains(t, run(t, statusUsage, flags, lib+".absent").stderr, "ours.so.absent")
}

func TestWhatTheCLibraryCannotDoIsRefused(t *testing.T) {
	for line, want := range map[string]string{
		"barrier":                  "has no barrier",
		"put --ranks 2":            "has no put",
		"all_reduce --algo ring":   "takes no algorithm",
		"all_reduce --channels 4":  "--channels does not reach",
		"all_reduce --memory host": "need --memory gpu",
	} {
		assert.Contains(t, run(t, statusUsage, "bench --c-library ours.so "+line).stderr, want)
	}
}

func TestGPUCLibraryBesideNCCL(t *testing.T) {
	requireNCCL(t)
	dir := os.Getenv("IBCHAN_TEST_CAPI")
	if dir == "" {
		t.Skip("needs $IBCHAN_TEST_CAPI, a folder that `make capi` has filled")
	}
	o := run(t, 0, "bench all_reduce,alltoallv --ranks 2 --vs nccl --peer-algo default --peer-blocks 8 -b 1K -e 1M -f 1024 -n 2 --rounds 1 -T 30 --c-library",
		filepath.Join(dir, "libibchan_nccl.so"))
	assert.Contains(t, o.stdout, "through its C library")
	require.Len(t, o.rows(), 4)
	for _, row := range o.rows() {
		assert.Equal(t, "0 0", row[8]+" "+row[14], row)
	}
}
