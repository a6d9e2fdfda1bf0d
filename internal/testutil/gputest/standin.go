package gputest

import (
	"bytes"
	"cmp"
	"embed"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

const (
	standInName   = "ibchan stand-in"
	childVariable = "IBCHAN_STANDIN_TEST" // the test that this process was started to run
)

//go:embed standin
var source embed.FS

// A Topology is the GPUs that the stand-in driver shows.
type Topology struct {
	Devices int     // from 0 to 64
	Islands [][]int // groups of devices that can access each other; nil means one group of all
	// CUDA is the driver's version, such as 12020 for 12.2. It has no calls that came later. The default is 13000.
	CUDA int

	// By default the devices offer a NIC all that gpu.RDMA lists. Each of these takes one thing away.
	NoGPUDirect, NoDMABuf, Unordered, NoFlush bool
	// NoIOMemory lists the devices that refuse to register another device's registers, as without
	// PeerMappingOverride. Pages that another device has registered are still theirs to use.
	NoIOMemory []int

	// Multicast lists the devices that have it. Ampere gives all compute capability 8.0, not 9.0.
	Multicast []int
	Ampere    bool
	// Pageable lets the devices access ordinary host memory, as with HMM.
	Pageable bool
	// NoNVLink leaves only PCIe between the devices, and Coherent gives each a link to the CPU as on Grace.
	NoNVLink, Coherent bool
	// Fabric has the driver offer fabric handles, which NoIMEX then refuses. Without it the driver does not know of them.
	Fabric, NoIMEX bool
	// OneContext refuses any context but the primary one.
	OneContext bool
}

// lacks names what the devices do not offer.
func (t Topology) lacks() (names string) {
	for name, lacked := range map[string]bool{
		"gpudirect": t.NoGPUDirect, "dma-buf": t.NoDMABuf, "order": t.Unordered, "flush": t.NoFlush, "sm_90": t.Ampere, "isolation": t.Pageable,
		"nvlink": t.NoNVLink, "pcie-to-host": t.Coherent, "fabric": !t.Fabric, "imex": t.NoIMEX, "contexts": t.OneContext,
	} {
		if lacked {
			names += name + " "
		}
	}
	for _, device := range t.NoIOMemory {
		names += fmt.Sprintf("io[%d] ", device)
	}
	return names
}

func (t Topology) multicast() (names string) {
	for _, device := range t.Multicast {
		names += fmt.Sprintf("[%d]", device)
	}
	return names
}

// peers returns the access matrix, row by row.
func (t Topology) peers() string {
	var matrix strings.Builder
	for i := range t.Devices {
		for j := range t.Devices {
			both := func(island []int) bool { return slices.Contains(island, i) && slices.Contains(island, j) }
			if t.Islands == nil || slices.ContainsFunc(t.Islands, both) {
				matrix.WriteByte('1')
			} else {
				matrix.WriteByte('0')
			}
		}
	}
	return matrix.String()
}

// StandIn runs the calling test again in a child process, whose CUDA driver is a stand-in that keeps device
// memory on the host and runs no kernels but the self-test of multicast, the copier's and those of package transfer.
// It returns true in the child and false in the parent, which fails
// unless the test passed in the child:
//
//	if !gputest.StandIn(t, gputest.Topology{Devices: 4}) {
//		return
//	}
//
// Processes that the child starts inherit the stand-in. StandIn skips the test without cgo or a C compiler.
func StandIn(t *testing.T, topology Topology) bool {
	t.Helper()
	if OnStandIn(t) {
		return true
	}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
		t.Skip("the stand-in driver needs cgo")
	}
	library, err := compiled(cmp.Or(topology.CUDA, 13000))
	if errors.Is(err, exec.ErrNotFound) {
		t.Skipf("the stand-in driver needs a C compiler: %v", err)
	}
	if err != nil {
		t.Fatalf("compiling the stand-in driver: %v", err)
	}
	path := filepath.Join(t.TempDir(), "libcuda.so.1")
	if err := os.WriteFile(path, library, 0o700); err != nil {
		t.Fatal(err)
	}

	output, err := rerun(t,
		childVariable+"="+t.Name(),
		"IBCHAN_LIBCUDA="+path,
		"IBCHAN_STANDIN_DEVICES="+strconv.Itoa(topology.Devices),
		"IBCHAN_STANDIN_LACKS="+topology.lacks(),
		"IBCHAN_STANDIN_MULTICAST="+topology.multicast(),
		"IBCHAN_STANDIN_PEERS="+topology.peers())
	ended := func(how string) bool { return bytes.Contains(output, []byte("--- "+how+": "+t.Name()+" (")) }
	// Indented, so that go test does not take the child's lines for this process's.
	shown := "| " + strings.ReplaceAll(string(output), "\n", "\n| ")
	switch {
	case err != nil:
		t.Fatalf("with the stand-in driver: %v\n%s", err, shown)
	case ended("SKIP"):
		t.Skipf("skipped with the stand-in driver:\n%s", shown)
	case !ended("PASS"):
		t.Fatalf("the child did not run the test:\n%s", shown)
	}
	return false
}

// rerun runs only t in a new process with more in its environment.
func rerun(t *testing.T, env ...string) ([]byte, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	// The child times out first, so that its stacks are the ones shown.
	timeout := 10 * time.Minute
	if deadline, ok := t.Deadline(); ok {
		timeout = max(time.Until(deadline)*9/10, time.Second)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.run="+pattern, "-test.timeout="+timeout.String())
	for _, name := range []string{"test.short", "test.gocoverdir"} {
		if f := flag.Lookup(name); f != nil {
			cmd.Args = append(cmd.Args, "-"+name+"="+f.Value.String())
		}
	}
	// By default the race detector holds every process for a second as it exits.
	cmd.Env = append(append(os.Environ(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE")), env...)
	cmd.WaitDelay = 10 * time.Second // for a grandchild that holds the pipe
	return cmd.CombinedOutput()
}

// libraries holds a func() ([]byte, error) for each version of CUDA.
var libraries sync.Map

// compiled compiles each version once.
func compiled(version int) ([]byte, error) {
	once, _ := libraries.LoadOrStore(version, sync.OnceValues(func() ([]byte, error) { return compile(version) }))
	return once.(func() ([]byte, error))()
}

// compile returns the stand-in as a shared library.
func compile(version int) (_ []byte, err error) {
	dir, err := os.MkdirTemp("", "standin")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.CopyFS(dir, source); err != nil {
		return nil, err
	}
	cc := exec.Command("cc", "-shared", "-fPIC", "-pthread", "-Wall", "-D_GNU_SOURCE", "-DCUDA_VERSION="+strconv.Itoa(version),
		"-o", "driver.so", "standin/capture.c", "standin/device.c", "standin/memory.c", "standin/multicast.c", "standin/rdma.c", "standin/register.c")
	cc.Dir = dir
	if output, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, output)
	}
	return os.ReadFile(filepath.Join(dir, "driver.so"))
}

// OnStandIn reports whether this process is the child in which [StandIn] runs the test.
func OnStandIn(tb testing.TB) bool {
	// A child passes through the parents of its test too.
	return strings.HasPrefix(os.Getenv(childVariable)+"/", tb.Name()+"/")
}
