//go:build cgo

package verbs_test

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/verbs"
	"github.com/ibchan/ibchan/internal/fabric"
)

const patience = time.Minute

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "NCCL_IB_") || strings.HasPrefix(variable, "IBCHAN_IB_") || strings.HasPrefix(variable, "MLX5_") {
			name, _, _ := strings.Cut(variable, "=")
			_ = os.Unsetenv(name)
		}
	}
	goleak.VerifyTestMain(m)
}

// lacking skips the test, or fails it where RDMA is required.
func lacking(tb testing.TB, what string, why error) {
	tb.Helper()
	if os.Getenv("IBCHAN_TEST_REQUIRE_RDMA") == "1" {
		tb.Fatalf("IBCHAN_TEST_REQUIRE_RDMA is set, but there is no %s: %v", what, why)
	}
	tb.Skipf("needs %s: %v", what, why)
}

// An end is a NIC and a completion queue on it.
type end struct {
	ib.NIC
	t  *testing.T
	cq ib.CQ
}

func openEnd(t *testing.T, f ib.Fabric, member ib.Member) *end {
	t.Helper()
	nics, err := f.Open(t.Context(), member)
	require.NoError(t, err)
	require.Len(t, nics, 1)
	e := &end{NIC: nics[0], t: t}
	t.Cleanup(func() { assert.NoError(t, e.Close()) })
	e.cq, err = e.NewCQ()
	require.NoError(t, err)
	return e
}

func (e *end) qp(depth int) ib.QP {
	e.t.Helper()
	qp, err := e.NewQP(e.cq, depth)
	require.NoError(e.t, err)
	return qp
}

func (e *end) direct() ib.DirectNIC { return e.NIC.(ib.DirectNIC) }

func (e *end) directQP(depth int) ib.DirectQP {
	e.t.Helper()
	qp, err := e.direct().NewDirectQP(depth)
	require.NoError(e.t, err)
	return qp
}

// to returns e's end of a new connection.
func (e *end) to(peer *end, depth int) ib.QP {
	e.t.Helper()
	near, far := e.qp(depth), peer.qp(1)
	require.NoError(e.t, near.Connect(e.t.Context(), far.Address()))
	require.NoError(e.t, far.Connect(e.t.Context(), near.Address()))
	return near
}

func mapped(t *testing.T, n int) []byte {
	mem, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(mem)) })
	return mem
}

func (e *end) register(mem []byte, access ib.Access) ib.Region {
	e.t.Helper()
	r, err := e.Register(ib.Buffer{Host: mem}, access)
	require.NoError(e.t, err)
	return r
}

// await sleeps, as an idle proxy does, until n completions have come.
func (e *end) await(n int) []ib.Completion {
	e.t.Helper()
	all, wake := make([]ib.Completion, n), make(chan struct{}, 1)
	for have := 0; have < n; have += e.cq.Poll(all[have:]) {
		e.cq.Arm(wake)
		select {
		case <-wake:
		case <-time.After(patience):
			e.t.Fatalf("only %d of %d completions came", have, n)
		}
	}
	return all
}

func write(dst, src ib.Region, n uint32) ib.WorkRequest {
	return ib.WorkRequest{
		Op: ib.Write, Length: n, Signaled: true,
		Local: src.Addr(), LocalKey: src.LocalKey(), Remote: dst.Addr(), RemoteKey: dst.RemoteKey(),
	}
}

var (
	standInVerbs = sync.OnceValues(func() ([]byte, error) { return compile("testdata/standin.c") })
	standInMLX5  = sync.OnceValues(func() ([]byte, error) { return compile("testdata/standin_mlx5.c") })
)

// compile returns a shared library.
func compile(source string) (_ []byte, err error) {
	dir, err := os.MkdirTemp("", "standin")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	path := filepath.Join(dir, "standin.so")
	if out, err := exec.Command("cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", path, source, "-ldl").CombinedOutput(); err != nil {
		return nil, errors.Join(err, errors.New(string(out)))
	}
	return os.ReadFile(path)
}

// A standIn controls the stand-ins of testdata, which take the libraries' places for a test.
type standIn struct {
	t    *testing.T
	dir  string
	seen int // bytes of the log
}

// newStandIn also checks, when the test ends, that all that was created has been destroyed.
func newStandIn(t *testing.T) *standIn {
	s := &standIn{t: t, dir: t.TempDir()}
	for variable, build := range map[string]func() ([]byte, error){"IBCHAN_LIBIBVERBS": standInVerbs, "IBCHAN_LIBMLX5": standInMLX5} {
		library, err := build()
		if errors.Is(err, exec.ErrNotFound) {
			t.Skipf("needs a C compiler: %v", err)
		}
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(s.path(variable), library, 0o700))
		t.Setenv(variable, s.path(variable))
	}
	require.NoError(t, errors.Join(
		os.WriteFile(s.path("log"), nil, 0o600), unix.Mkfifo(s.path("events"), 0o600), unix.Mkfifo(s.path("notices"), 0o600)))
	verbs.SetSysfs(t, s.dir)
	t.Setenv("STANDIN_DIR", s.dir)
	t.Cleanup(func() {
		for _, what := range []string{"context", "pd", "td", "parent", "mr", "channel", "cq", "qp"} {
			assert.Equal(t, strings.Count(s.log(), "create "+what), strings.Count(s.log(), "destroy "+what), what)
		}
	})
	return s
}

func (s *standIn) path(name string) string { return filepath.Join(s.dir, name) }

func (s *standIn) quirks(words string) { s.t.Setenv("STANDIN_QUIRKS", words) }

func (s *standIn) log() string {
	text, err := os.ReadFile(s.path("log"))
	require.NoError(s.t, err)
	return string(text)
}

// calls returns the lines logged since its last use that start with one of the words.
func (s *standIn) calls(words ...string) (lines []string) {
	text := s.log()[s.seen:]
	s.seen += len(text)
	for line := range strings.Lines(text) {
		for _, word := range words {
			if strings.HasPrefix(line, word) {
				lines = append(lines, strings.TrimSpace(line))
			}
		}
	}
	return lines
}

func (s *standIn) raise(event, subject uint32) {
	words := binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, event), subject)
	require.NoError(s.t, os.WriteFile(s.path("events"), words, 0))
}

func (s *standIn) offer(ports ...fabric.Choice) {
	verbs.SetChoose(s.t, func(fabric.Resolved, fabric.Request) ([]fabric.Choice, error) { return ports, nil })
}

func (s *standIn) open(port fabric.Choice, member ib.Member) *end {
	s.t.Helper()
	s.offer(port)
	return openEnd(s.t, verbs.Fabric{}, member)
}

func infiniBand(lid uint16, gid string) fabric.Choice {
	return fabric.Choice{Device: "mlx5_0", Port: 2, InfiniBand: true, LID: lid, GID: netip.MustParseAddr(gid), PKeyIndex: 1}
}

func roce(gid string) fabric.Choice {
	return fabric.Choice{Device: "mlx5_0", Port: 2, GIDIndex: 3, GID: netip.MustParseAddr(gid), PKeyIndex: 1}
}

var anyPort = infiniBand(7, "fe80::7")
