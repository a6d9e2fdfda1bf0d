//go:build cgo

package nccl

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan/gpu"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func compile(t *testing.T, compiler, stdin string, args ...string) {
	t.Helper()
	if _, err := exec.LookPath(compiler); err != nil {
		t.Skipf("needs %s", compiler)
	}
	cmd := exec.CommandContext(t.Context(), compiler, args...)
	cmd.Stdin = strings.NewReader(stdin)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func home(t *testing.T, variable string) string {
	t.Helper()
	dir := os.Getenv(variable)
	if dir == "" {
		t.Skipf("needs $%s", variable)
	}
	return dir
}

func standIn(t *testing.T, flags ...string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "libnccl.so")
	compile(t, "gcc", "", append(flags, "-shared", "-fPIC", "-o", path, "testdata/standin.c")...)
	t.Setenv("IBCHAN_LIBNCCL", path)
}

func TestDeclarationsMatchTheHeader(t *testing.T) {
	nccl, cuda := home(t, "NCCL_HOME"), home(t, "CUDA_HOME")
	var source strings.Builder
	fmt.Fprintf(&source, "#include \"testdata/abi.cc\"\nstatic_assert(sizeof(ncclUniqueId) == %d);\n", len(ID{}))
	same := func(name string, value int) {
		fmt.Fprintf(&source, "static_assert(nccl%s%s == %d);\n", strings.ToUpper(name[:1]), name[1:], value)
	}
	for name, value := range Types {
		same(strings.Replace(name, "f8", "float8", 1), int(value))
	}
	for name, value := range Ops {
		same(name, int(value))
	}
	args := []string{"-std=c++17", "-fsyntax-only", "-xc++", "-", "-I", nccl + "/include", "-I", cuda + "/include"}
	targets, err := filepath.Glob(cuda + "/targets/*/include")
	require.NoError(t, err)
	for _, dir := range targets {
		args = append(args, "-I", dir)
	}
	compile(t, "g++", source.String(), args...)
}

func TestRealLibraryLoads(t *testing.T) {
	dir := home(t, "NCCL_HOME")
	header, err := os.ReadFile(dir + "/include/nccl.h")
	require.NoError(t, err)
	var want []string
	for _, m := range regexp.MustCompile(`#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)`).FindAllSubmatch(header, -1) {
		want = append(want, string(m[1]))
	}
	t.Setenv("IBCHAN_LIBNCCL", dir+"/lib/libnccl.so.2")
	lib, err := Open()
	require.NoError(t, err)
	assert.Equal(t, strings.Join(want, "."), lib.Version.String())
	require.NoError(t, lib.noWindows)
	require.NoError(t, lib.noConfigs)
	assert.ErrorContains(t, lib.check("call", 4), "invalid argument")
}

func TestArgumentsArrive(t *testing.T) {
	standIn(t, "-DVERSION=23004")
	lib, err := Open()
	require.NoError(t, err)
	assert.Equal(t, "2.30.4", lib.Version.String())
	id, err := lib.NewID()
	require.NoError(t, err)
	comm, err := lib.Connect(id, 2, 5, 8)
	require.NoError(t, err)
	require.EqualError(t, comm.Err(), `ncclCommGetAsyncError: 6: "rank 2 of 5, id 1..127, config 40 cafebeef 21700, blocks 8..8"`)
	call := Call{Dst: 0xd00000000, Src: 0x500000000, Count: 1 << 33, Type: Types["double"], Op: Ops["min"], Root: 4, Stream: 0x77}
	const data = `"0x500000000 to 0xd00000000, 8589934592 of 8, `
	require.EqualError(t, comm.Run(ReduceScatter, call), `ncclReduceScatter: 4: `+data+`op 3, on 0x77"`)
	require.EqualError(t, comm.Run(AllGather, call), `ncclAllGather: 4: `+data+`op -1, on 0x77"`)
	require.EqualError(t, comm.Run(AllReduce, call), `ncclAllReduce: 5: `+data+`op 3, on 0x77"`)
	require.EqualError(t, comm.Run(Broadcast, call), `ncclBroadcast: 4: `+data+`op -1, on 0x77, root 4"`)
	require.EqualError(t, comm.Run(Reduce, call), `ncclReduce: 4: `+data+`op 3, on 0x77, root 4"`)
	transfers := []Transfer{{Data: 0x50, Count: 1 << 33, Peer: 3}, {Data: 0xd0, Count: 7, Peer: 1, Receives: true}}
	require.EqualError(t, comm.SendRecv(transfers, Types["half"], 0x77),
		`ncclSend and ncclRecv: 5: "(0x50 to 3, 8589934592 of 6, on 0x77;0xd0 from 1, 7 of 6, on 0x77;)"`)
	transfers[0].Peer = -1
	require.EqualError(t, comm.SendRecv(transfers, Types["half"], 0x77), `ncclSend and ncclRecv: 4: "(0x50 to -1, 8589934592 of 6, on 0x77;)"`)
	require.NoError(t, comm.Close())
	require.NoError(t, comm.Close())

	comm, err = lib.ConnectUpTo(id, 0, 1, 42)
	require.NoError(t, err)
	require.ErrorContains(t, comm.Err(), "blocks -2147483648..42", "the minimum is unset")
	require.EqualError(t, comm.Abort(), `ncclCommAbort: 2: "aborted"`)
	require.NoError(t, comm.Close())
}

func connect(t *testing.T, flags ...string) *Comm {
	t.Helper()
	standIn(t, flags...)
	lib, err := Open()
	require.NoError(t, err)
	comm, err := lib.Connect(ID{}, 0, 1, 1)
	require.NoError(t, err)
	return comm
}

func TestAlgorithms(t *testing.T) {
	comm := connect(t, "-DVERSION=23203")
	call := Call{Dst: 0xd0, Src: 0x50, Count: 9, Type: Types["double"], Op: Ops["min"], Root: 4, Stream: 0x77}
	for algorithm, name := range map[Algorithm]string{Ring: "RING_SIMPLE", PAT: "PAT_SIMPLE"} {
		call.Algorithm = algorithm
		config := ", config 72 cafebeef 23200, " + name + `, forced 1"`
		for want, err := range map[string]error{
			`ncclReduceScatter: 4: "0x50 to 0xd0, 9 of 8, op 3, on 0x77`:      comm.Run(ReduceScatter, call),
			`ncclAllGather: 4: "0x50 to 0xd0, 9 of 8, op -1, on 0x77`:         comm.Run(AllGather, call),
			`ncclAllReduce: 5: "0x50 to 0xd0, 9 of 8, op 3, on 0x77`:          comm.Run(AllReduce, call),
			`ncclBroadcast: 4: "0x50 to 0xd0, 9 of 8, op -1, on 0x77, root 4`: comm.Run(Broadcast, call),
		} {
			require.ErrorIs(t, err, ErrRefused)
			require.ErrorContains(t, err, want+config)
		}
		require.EqualError(t, comm.Run(Reduce, call), `ncclReduce: 3: "0x50 to 0xd0, 9 of 8, op 3, on 0x77, root 4`+config, "no refusal")
	}
	require.NotErrorIs(t, comm.Run(AllGather, Call{}), ErrRefused)

	for _, flags := range [][]string{{"-DVERSION=23004"}, {"-DVERSION=23203", "-DncclReduceConfig=other"}} {
		err := connect(t, flags...).Run(AllGather, call)
		require.ErrorIs(t, err, ErrRefused)
		require.ErrorContains(t, err, "takes 2.32")
	}
}

func TestAGroupAlwaysEnds(t *testing.T) {
	comm := connect(t, "-DVERSION=23004")
	require.EqualError(t, comm.Group(func(*Comm) error { return nil }), `ncclGroupEnd: 5: "()"`)
	require.Equal(t, os.ErrClosed, comm.Group(func(*Comm) error { return os.ErrClosed }))
	require.EqualError(t, comm.lib.check("calls", 1), `calls: 1: "()"`)
}

func TestWindows(t *testing.T) {
	comm := connect(t, "-DVERSION=23004")
	for _, want := range []struct {
		bytes      int
		data       gpu.Ptr
		registered bool
	}{{4097, 0x2000, true}, {1, 0x1000, false}} {
		data, err := comm.lib.Alloc(want.bytes)
		require.NoError(t, err)
		registered, err := comm.Register(data, want.bytes)
		require.NoError(t, err)
		assert.Equal(t, want.data, data)
		assert.Equal(t, want.registered, registered)
	}
	require.NoError(t, comm.Close())
	require.NoError(t, comm.lib.Free(0x2000))
	require.NoError(t, comm.lib.Free(0x1000))
	require.EqualError(t, comm.lib.check("calls", 1), `calls: 1: "register 8192 at 0x2000, flags 1; register 4096 at 0x1000, flags 1; `+
		`deregister 0x2001; destroy; free 0x2000; free 0x1000;"`)

	_, err := connect(t, "-DVERSION=22605", "-DncclCommWindowRegister=other").lib.Alloc(1)
	require.ErrorContains(t, err, "NCCL 2.26.5 cannot register windows")
}

func TestUnfitLibraries(t *testing.T) {
	t.Setenv("IBCHAN_LIBNCCL", filepath.Join(t.TempDir(), "absent.so"))
	_, err := Open()
	require.ErrorContains(t, err, "absent.so")
	require.ErrorContains(t, err, "IBCHAN_LIBNCCL")

	standIn(t, "-DVERSION=21605")
	_, err = Open()
	require.ErrorContains(t, err, "is NCCL 2.16.5")

	standIn(t, "-DVERSION=23004", "-DncclCommAbort=other")
	_, err = Open()
	require.ErrorContains(t, err, "ncclCommAbort")
}
