//go:build cgo

package main

import (
	"cmp"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/internal/testutil/gputest"
)

// libVariable names a folder that `make capi` has filled, for a host without Go.
const libVariable = "IBCHAN_TEST_CAPI"

func run(t testing.TB, env []string, line ...string) string {
	t.Helper()
	if _, err := exec.LookPath(line[0]); err != nil {
		t.Skip("needs ", line[0])
	}
	cmd := exec.CommandContext(t.Context(), line[0], line[1:]...)
	cmd.Env = append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

func home(t testing.TB, variable string) string {
	t.Helper()
	if os.Getenv(variable) == "" {
		t.Skip("needs $", variable)
	}
	return os.Getenv(variable)
}

// compile builds a file of testdata against the vendors' headers.
func compile(t testing.TB, source, output string, flags ...string) string {
	t.Helper()
	cuda := home(t, "CUDA_HOME")
	path := filepath.Join(t.TempDir(), output)
	line := []string{"cc", "-Wall", "-Wno-unused", "-Werror", "testdata/" + source, "-o", path}
	targets, err := filepath.Glob(cuda + "/targets/*/include")
	require.NoError(t, err)
	for _, dir := range append(targets, cuda+"/include", home(t, "NCCL_HOME")+"/include", "../device/include") {
		line = append(line, "-isystem", dir)
	}
	run(t, nil, append(line, flags...)...)
	return path
}

func exports(t *testing.T, library string) (names []string) {
	t.Helper()
	file, err := elf.Open(library)
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()
	symbols, err := file.DynamicSymbols()
	require.NoError(t, err)
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && !strings.HasPrefix(s.Name, "pnccl") {
			names = append(names, s.Name)
		}
	}
	return names
}

// declared lists the functions of ibchan's own header.
func declared(t *testing.T) []string {
	t.Helper()
	text, err := os.ReadFile("include/ibchan.h")
	require.NoError(t, err)
	var names []string
	for _, m := range regexp.MustCompile(`(?m)^ncclResult_t (\w+)\(`).FindAllSubmatch(text, -1) {
		names = append(names, string(m[1]))
	}
	return names
}

// onLoopback returns the variables that every test program gets, followed by the given ones.
func onLoopback(more ...string) []string {
	return append([]string{"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "NCCL_DEBUG=", "LD_BIND_NOW=1"}, more...)
}

// onStandIn runs a program that is linked to the library in lib, and returns the launches that it made.
func onStandIn(t *testing.T, lib, source string, args ...string) []string {
	t.Helper()
	driver := compile(t, "launches.c", "driver.so", "-shared", "-fPIC", "-Wl,--no-as-needed", os.Getenv("IBCHAN_LIBCUDA"))
	program := compile(t, source, "program", lib+"/libnccl.so.2", os.Getenv("IBCHAN_LIBCUDA"))
	env := onLoopback("IBCHAN_LIBCUDA="+driver, "LD_LIBRARY_PATH="+lib)
	lines := strings.Split(strings.TrimSpace(run(t, env, append([]string{program}, args...)...)), "\n")
	require.Equal(t, "passed", lines[len(lines)-1])
	return lines[:len(lines)-1]
}

// built returns the library's folder.
func built(t testing.TB) string {
	t.Helper()
	home(t, "NCCL_HOME")
	lib := os.Getenv(libVariable)
	if lib == "" {
		lib = t.TempDir()
		run(t, nil, "make", "-s", "-C", "..", "capi", "CFLAGS=-Werror", "LIB="+lib)
		t.Setenv(libVariable, lib) // for the stand-in's children
	}
	return lib
}

func TestLibrary(t *testing.T) {
	lib := built(t)
	theirs := cmp.Or(os.Getenv("IBCHAN_LIBNCCL"), home(t, "NCCL_HOME")+"/lib/libnccl.so.2")

	t.Run("has all of NCCL's symbols", func(t *testing.T) {
		require.ElementsMatch(t, append(exports(t, theirs), declared(t)...), exports(t, lib+"/libibchan_nccl.so"))
	})
	t.Run("launches what each call asks", func(t *testing.T) {
		if gputest.StandIn(t, gputest.Topology{Devices: 1}) {
			want, err := os.ReadFile("testdata/calls.txt")
			require.NoError(t, err)
			got := slices.DeleteFunc(onStandIn(t, lib, "calls.c", "no-results"), func(s string) bool { return strings.HasPrefix(s, "rank 1") })
			require.Equal(t, string(want), strings.Join(got, "\n")+"\n")
		}
	})
	t.Run("is a good guest", func(t *testing.T) {
		if gputest.StandIn(t, gputest.Topology{Devices: 3}) {
			require.Equal(t, []string{
				"rank 0: all_reduce 1 int32 sum 0",
				"ibchan: rank 1: split: rank 0 has left the job: it has aborted its communicator (abort: ncclCommAbort was called)",
			}, onStandIn(t, lib, "guest.c"))
		}
	})
	for name, source := range map[string]string{"makes and aborts communicators": "communicators.c", "orders a group": "groups.c", "has the collectives of models": "models.c"} {
		t.Run(name, func(t *testing.T) {
			if gputest.StandIn(t, gputest.Topology{Devices: 3}) {
				onStandIn(t, lib, source)
			}
		})
	}
	t.Run("prints the paths", func(t *testing.T) {
		if gputest.StandIn(t, gputest.Topology{Devices: 2}) {
			require.Subset(t, onStandIn(t, lib, "windows.c", "INFO"), []string{
				"ibchan: rank 0 of 2 on here, GPU 0: to 1 by nvl", "ibchan: rank 1 of 2 on here, GPU 1: to 0 by nvl",
			})
		}
	})
	for _, c := range []struct {
		name, suffix string
		islands      [][]int
	}{{"uses a window on nvl", " zero-copy", nil}, {"stages a window without peer access", "", [][]int{}}} {
		t.Run(c.name, func(t *testing.T) {
			if gputest.StandIn(t, gputest.Topology{Devices: 2, Islands: c.islands}) {
				require.Equal(t, []string{"rank 0: all_gather 1048576 int8  0" + c.suffix}, onStandIn(t, lib, "windows.c"))
			}
		})
	}
	t.Run("computes as NCCL does on a GPU", func(t *testing.T) {
		gputest.Require(t)
		program := compile(t, "calls.c", "program", theirs, "-l:libcuda.so.1")
		env := onLoopback("LD_LIBRARY_PATH="+filepath.Dir(theirs)+":"+os.Getenv("LD_LIBRARY_PATH"), "CUDA_DEVICE_MAX_CONNECTIONS=32",
			"NCCL_MULTI_RANK_GPU_ENABLE=1", "NCCL_RAS_ENABLE=0", "NCCL_NVLS_ENABLE=0")
		for name, preload := range map[string]string{"ibchan": lib + "/libibchan_nccl.so", "NCCL": ""} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				require.Equal(t, "passed\n", run(t, append(slices.Clip(env), "LD_PRELOAD="+preload), "timeout", "60", program))
			})
		}
	})
	for _, ranks := range []string{"2", "4"} {
		t.Run("carries PyTorch on a GPU/"+ranks, func(t *testing.T) {
			gputest.Require(t)
			// An MPS server has too few connections for four ranks that inherit this process's 32.
			env := onLoopback("LD_BIND_NOW=", "LD_PRELOAD="+lib+"/libibchan_nccl.so", "CUDA_DEVICE_MAX_CONNECTIONS=8")
			output := run(t, env, "torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", ranks, "../examples/pytorch/train.py")
			require.Regexp(t, `(?s)right; ibchan sent [1-9].*DDP: .*ibchan sent [1-9].*FSDP: .*ibchan sent [1-9]`, output)
		})
	}
	// The module finds the library in place of NCCL, or loads it beside.
	for _, variable := range []string{"LD_PRELOAD", "IBCHAN_LIBRARY"} {
		for script, want := range map[string]string{
			"../examples/pytorch/layers.py": `(?s)decoder block matches.*MoE layer matches`, "testdata/module.py": `(?s)passed.*passed`,
		} {
			t.Run("serves the Python module on a GPU/"+variable+"/"+filepath.Base(script), func(t *testing.T) {
				gputest.Require(t)
				env := onLoopback("LD_BIND_NOW=", variable+"="+lib+"/libibchan_nccl.so", "PYTHONPATH=../python", "GLOO_SOCKET_IFNAME=lo", "CUDA_DEVICE_MAX_CONNECTIONS=8")
				require.Regexp(t, want, run(t, env, "torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", "2", script))
			})
		}
	}
}
