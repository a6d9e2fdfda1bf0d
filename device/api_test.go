package device_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

const usesAll = "testdata/promised.cu"

func TestPromisedNamesCompile(t *testing.T) {
	gputest.RequireNVRTC(t)
	c, err := gpu.Compile(read(t, usesAll), gpu.CompileOptions{Arch: "sm_90", CacheDir: gpu.NoCache})
	require.NoError(t, err)
	require.Empty(t, c.Log)
}

func TestTheExamplesKernelCompiles(t *testing.T) {
	gputest.RequireNVRTC(t)
	sameSize := fmt.Sprintf("static_assert(sizeof(Args) == %d);", len(gpu.Arg(new(shiftArgs))))
	c, err := gpu.Compile(shiftSource+sameSize, gpu.CompileOptions{Arch: "sm_90", CacheDir: gpu.NoCache})
	require.NoError(t, err)
	require.Empty(t, c.Log)
	require.Contains(t, gputest.Symbols(t, c.Image), "shift")
}

// The direct kernels are the proof that the API is enough, and users copy the examples.
func TestDirectKernelsAndExamplesUseOnlyTheAPI(t *testing.T) {
	allowed := map[string]bool{"<ibchan/ibchan.cuh>": true, "IBCHAN_DEVICE_VERSION": true}
	// These two are the kernels' own.
	allowed["IBCHAN_KERNEL"], allowed["IBCHAN_EACH_ELEMENT"] = true, true
	for _, field := range []string{"comm.rank", "comm.size", "comm.channels", "comm.depth", "comm.slot_bytes", "window.bytes"} {
		allowed[field] = true
	}
	suspect := regexp.MustCompile(`<ibchan/.*>|\bdetail\b|\b(?i:ibchan)_\w+|\b(?:comm|window)\.\w+`)
	include := regexp.MustCompile(`#include "(.*)"`)
	var check func(path string)
	check = func(path string) {
		source := regexp.MustCompile(`//.*`).ReplaceAllString(read(t, path), "")
		for _, use := range suspect.FindAllString(source, -1) {
			assert.True(t, allowed[use], "%s uses %s", path, use)
		}
		for _, m := range include.FindAllStringSubmatch(source, -1) {
			check(filepath.Join(filepath.Dir(path), m[1]))
		}
	}
	examples, err := filepath.Glob("../examples/*/*.cu")
	require.NoError(t, err)
	require.NotEmpty(t, examples)
	for _, path := range append(examples, "../collectives/kernels/direct.cu", "../collectives/mixed/kernels/mixed.cu", "../collectives/moe/kernels/moe.cu", "../collectives/norm/kernels/norm.cu", usesAll) {
		check(path)
	}
}
