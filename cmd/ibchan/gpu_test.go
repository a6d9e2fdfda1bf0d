package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/doctor"
	"github.com/ibchan/ibchan/internal/gputest"
	"github.com/ibchan/ibchan/internal/nccl"
)

func requireMPS(t *testing.T) {
	t.Helper()
	if !doctor.MPSIsRunning() {
		t.Skip("needs nvidia-cuda-mps-control running")
	}
}

func TestGPUSweeps(t *testing.T) {
	gputest.Require(t)
	for name, p := range map[string]path{
		"processes":  {"", "--ranks 3", "nvl", "none", 3},
		"goroutines": {"", "--ranks 3 --in-process -u 1", "nvl", "none", 1},
		"tcp":        {"", "--ranks 3 --in-process --nic tcp", "ibrc", "tcp", 1},
		"sim":        {"", "--ranks 3 --nic sim --rings gpu", "ibrc", "sim", 1},
		"ibgda":      {"", "--ranks 3 --transport ibgda --nic sim", "ibgda", "sim", 1},
	} {
		t.Run(name, func(t *testing.T) {
			if p.processes > 1 {
				requireMPS(t)
			}
			sweep(t, "gpu", p)
		})
	}
}

func TestGPUBesideIBRC(t *testing.T) {
	gputest.Require(t)
	for _, collective := range []string{"put", "signal", "reduce_scatter"} {
		for _, doorbell := range []string{"direct", "assisted"} {
			t.Run(collective+"/"+doorbell, func(t *testing.T) { besideIBRC(t, collective, "gpu", "sim", doorbell) })
		}
	}
}

func TestGPUEveryTypeAndOperator(t *testing.T) {
	gputest.Require(t)
	everyTypeAndOperator(t, "--memory gpu --ranks 3 --in-process")
}

func TestGPUBesideNCCL(t *testing.T) {
	gputest.Require(t)
	requireMPS(t)
	if lib, err := nccl.Open(); err != nil || lib.Version < 23000 {
		t.Skip("needs NCCL 2.30 or later, for ranks that share a GPU")
	}
	for _, o := range []outcome{
		everyTypeAndOperator(t, "--ranks 3 --vs nccl"),
		run(t, 0, "bench all_gather --ranks 2 --vs nccl -b 1K -e 4M -f 16 -T 30 -J out.json"),
	} {
		for _, row := range o.rows() {
			require.Len(t, row, 16)
			assert.Equal(t, "0", row[14], row)
		}
		assert.Positive(t, *o.report(t).Rows[0].PeerTime)
	}
}

// standIns is gputest.StandIn with one GPU, no MPS, kernels that do nothing, and
// a stand-in NCCL.
func standIns(t *testing.T) bool {
	t.Helper()
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return false
	}
	dir := t.TempDir()
	for variable, sources := range map[string][]string{
		"IBCHAN_LIBCUDA": {"testdata/launch.c", "-Wl,--no-as-needed", os.Getenv("IBCHAN_LIBCUDA")},
		"IBCHAN_LIBNCCL": {"testdata/nccl.c"},
	} {
		lib := filepath.Join(dir, variable+".so")
		out, err := exec.CommandContext(t.Context(), "cc", append(sources, "-shared", "-fPIC", "-o", lib)...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		t.Setenv(variable, lib)
	}
	t.Setenv("CUDA_MPS_PIPE_DIRECTORY", dir)
	return true
}

func TestAutoAvoidsASharedGPUWithoutMPS(t *testing.T) {
	if !standIns(t) {
		return
	}
	o := run(t, 0, "bench all_gather --ranks 2 -e 1K")
	assert.Contains(t, o.stderr, "with no MPS")
	assert.Contains(t, o.stdout, "host memory")
	assert.Contains(t, run(t, 0, "bench all_gather --ranks 2 --in-process -e 1K -c 0").stdout, "gpu memory")
}

// The stand-ins run no kernels, so these sweeps check nothing.
func TestPeerOnStandIns(t *testing.T) {
	if !standIns(t) {
		return
	}
	t.Setenv("NCCL_RAS_ENABLE", "mine")

	o := run(t, 0, "bench all_gather --ranks 2 --vs nccl --transport ibrc --channels 4 -e 1K -c 0 -J out.json")
	for _, want := range []string{"NCCL 2.99.1, 4 blocks", "NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_RAS_ENABLE=mine", "2 ranks share one GPU", "geometric mean"} {
		assert.Contains(t, o.stdout, want)
	}
	assert.Contains(t, o.stderr, "rank 1 of 2 on ibchan-rank-1: id 42, 4 blocks")
	assert.Len(t, o.rows()[0], 16)
	assert.NotNil(t, o.report(t).Rows[0].PeerTime)

	t.Setenv("IBCHAN_LIBIBVERBS", filepath.Join(t.TempDir(), "absent.so"))
	o = run(t, statusFailed, "bench all_gather --ranks 2 --vs nccl --transport ibgda -e 1K -c 0")
	assert.Contains(t, o.stderr, "absent.so", "NCCL's variables must not turn verbs off")

	o = run(t, statusFailed, "bench reduce_scatter --vs nccl -e 1K -c 0 -T 1")
	assert.Contains(t, o.stderr, "NCCL did not finish in 1s")
	assert.Contains(t, o.stderr, "NCCL was aborted")
}
