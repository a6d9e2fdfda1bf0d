package nvl

import (
	"context"
	"io"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/auth"
)

const patience = time.Minute

var secret = []byte("open sesame")

func TestMain(m *testing.M) {
	if kind := os.Getenv(ownerEnv); kind != "" {
		os.Exit(ownerMain(kind))
	}
	goleak.VerifyTestMain(m)
}

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// offer serves a new segment under key 1.
func offer(t *testing.T, n int, device *gpu.Device) (*Server, *Segment) {
	seg, err := Alloc(n, device)
	require.NoError(t, err)
	s, err := Listen(secret)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, s.Close())
		assert.NoError(t, seg.Close())
	})
	require.NoError(t, s.Offer(1, seg))
	return s, seg
}

func mustMap(t *testing.T, address string, device *gpu.Device) *Segment {
	seg, err := Map(testContext(t), address, secret, 1, device)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, seg.Close()) })
	return seg
}

func mapError(t *testing.T, address string, key uint64, device *gpu.Device) error {
	seg, err := Map(testContext(t), address, secret, key, device)
	assert.Nil(t, seg)
	return err
}

type holdings struct{ descriptors, mappings int }

func held(t *testing.T) holdings {
	// A process's first open may start the poller, which has descriptors too.
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	fds, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return holdings{len(fds), strings.Count(string(maps), "memfd:")}
}

func TestGoroutinesShareAndLeakNothing(t *testing.T) {
	const peers = 16
	before := held(t)
	s, seg := offer(t, peers, nil)
	assert.Equal(t, make([]byte, peers), seg.Bytes())
	assert.Zero(t, seg.Span())

	ctx, mapped := testContext(t), make([]*Segment, peers)
	var wg sync.WaitGroup
	for i := range mapped {
		wg.Go(func() {
			var err error
			if mapped[i], err = Map(ctx, s.Address(), secret, 1, nil); assert.NoError(t, err) {
				mapped[i].Bytes()[i] = 'a' + byte(i)
			}
		})
	}
	wg.Wait()
	require.Equal(t, "abcdefghijklmnop", string(seg.Bytes()))
	require.NoError(t, s.Close())
	require.NoError(t, seg.Close())
	assert.Equal(t, holdings{before.descriptors, before.mappings + peers}, held(t))

	for _, m := range mapped {
		assert.Equal(t, "abcdefghijklmnop", string(m.Bytes()))
		require.NoError(t, m.Close())
		assert.Nil(t, m.Bytes())
	}
	assert.Equal(t, before, held(t))
}

func TestHostMemoryIsReservedAndSealed(t *testing.T) {
	const n = 2*reserveStep + 1
	_, seg := offer(t, n, nil)
	var stat unix.Stat_t
	require.NoError(t, unix.Fstat(int(seg.file.Fd()), &stat))
	assert.GreaterOrEqual(t, stat.Blocks*512, int64(n))
	require.ErrorIs(t, seg.file.Truncate(n-1), unix.EPERM)
	require.ErrorIs(t, seg.file.Truncate(n+1), unix.EPERM)
}

func TestAllocRefuses(t *testing.T) {
	for _, n := range []int{0, -1} {
		_, err := Alloc(n, nil)
		require.ErrorContains(t, err, "at least one byte")
	}
	// The limit on file size fails a reservation halfway, and keeps a broken
	// check from taking all of the host's memory.
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &old))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 16 << 20, Max: old.Max}))
	defer func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &old)) }()
	before := held(t)
	_, err := Alloc(1<<50, nil)
	require.ErrorIs(t, err, unix.ENOMEM)
	require.ErrorContains(t, err, "1125899906842624 bytes")
	_, err = Alloc(32<<20, nil)
	require.ErrorIs(t, err, unix.EFBIG)
	assert.Equal(t, before, held(t))
}

func TestHeadroom(t *testing.T) {
	const meminfo = "MemTotal: 900 kB\nMemAvailable: 100 kB\nSwapFree: 1 kB\n"
	for _, c := range []struct {
		files map[string]string
		room  int64
		limit string
	}{
		{nil, math.MaxInt64, ""},
		{map[string]string{"proc/meminfo": meminfo}, 101 * 1024, "the host"},
		{map[string]string{
			"proc/meminfo":                      meminfo,
			"proc/self/cgroup":                  "0::/job/step\n",
			"sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/job/memory.max":      "5000\n",
			"sys/fs/cgroup/job/memory.stat":     "anon 1000\nfile 3000\nshmem 500\n",
		}, 3500 + 1024, "the limit in /sys/fs/cgroup/job/memory.max"},
		{map[string]string{
			"proc/self/cgroup":                           "5:cpu:/x\n4:memory:/docker/1\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
			"sys/fs/cgroup/memory/memory.stat":           "total_rss 4000\ntotal_shmem 2000\n",
		}, 0, "the limit in /sys/fs/cgroup/memory/memory.limit_in_bytes"},
	} {
		root := fstest.MapFS{}
		for name, text := range c.files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		room, limit := headroom(root)
		assert.Equal(t, c.room, room)
		assert.Equal(t, c.limit, limit)
	}
}

func TestOfferAndMapRefuse(t *testing.T) {
	before := held(t)
	s, seg := offer(t, 1, nil)
	mapped := mustMap(t, s.Address(), nil)
	require.ErrorContains(t, s.Offer(1, seg), "already on offer")
	require.ErrorContains(t, s.Offer(2, mapped), "from Alloc")
	require.ErrorContains(t, s.Offer(2, nil), "from Alloc")
	_, err := Listen(nil)
	require.ErrorContains(t, err, "needs a secret")

	_, err = Map(testContext(t), s.Address(), []byte("other"), 1, nil)
	require.ErrorIs(t, err, auth.ErrRefused)
	require.ErrorContains(t, mapError(t, t.TempDir()+"/socket", 1, nil), "not the address of an nvl server")
	require.ErrorContains(t, mapError(t, s.Address(), 2, nil), "unknown key 2")
	s.Withdraw(1)
	require.ErrorContains(t, mapError(t, s.Address(), 1, nil), "unknown key 1")

	require.NoError(t, s.Offer(1, seg))
	require.NoError(t, seg.Close())
	require.ErrorContains(t, mapError(t, s.Address(), 1, nil), "the segment is closed")
	require.ErrorIs(t, s.Offer(2, seg), os.ErrClosed)

	require.NoError(t, s.Close())
	require.EqualError(t, mapError(t, s.Address(), 1, nil), "not on this host (or in another network namespace)")
	require.NoError(t, mapped.Close())
	assert.Equal(t, before, held(t))
	_, open := offer(t, 1, nil)
	require.ErrorContains(t, s.Offer(2, open), "the server is closed")
}

func TestOtherUser(t *testing.T) {
	other := os.Geteuid() + 1
	s, err := listen(secret, other)
	require.NoError(t, err)
	defer func() { assert.NoError(t, s.Close()) }()
	require.ErrorContains(t, mapError(t, s.Address(), 1, nil), "handshake")

	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: s.Address()})
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	require.ErrorContains(t, checkUser(conn, other), "the peer runs as user "+strconv.Itoa(os.Geteuid()))
}

// scripted serves one way of answering, and returns its address.
func scripted(t *testing.T, answer func(*net.UnixConn)) (address string, stop func() error) {
	named, err := Listen(secret) // for a fresh name
	require.NoError(t, err)
	require.NoError(t, named.Close())
	l, err := net.Listen("unix", named.Address())
	require.NoError(t, err)
	s := auth.Serve(l, secret, purpose, func(conn net.Conn) {
		answer(conn.(*net.UnixConn))
		_, _ = io.Copy(io.Discard, conn)
		_ = conn.Close()
	})
	return named.Address(), s.Close
}

func TestMapChecksTheReply(t *testing.T) {
	_, seg := offer(t, 100, nil)
	fd, err := unix.MemfdCreate("loose", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	loose := os.NewFile(uintptr(fd), "loose")
	defer func() { _ = loose.Close() }()
	require.NoError(t, loose.Truncate(100))

	before := held(t)
	for _, c := range []struct {
		reply reply
		file  *os.File
		want  string
	}{
		{reply{Status: statusHost, Size: 100}, loose, "not sealed"},
		{reply{Status: statusHost, Size: 8192}, seg.file, "holds 100 bytes, not the 8192"},
		{reply{Status: statusHost, Size: -1}, seg.file, "malformed"},
		{reply{Status: statusHost, Size: 100}, nil, "malformed"},
		{reply{Status: 99, Size: 100}, seg.file, "malformed"},
		{reply{Status: statusFailed, Reason: [256]byte{'\n'}}, nil, `"\n"`},
	} {
		address, stop := scripted(t, func(conn *net.UnixConn) { assert.NoError(t, c.reply.send(conn, c.file)) })
		require.ErrorContains(t, mapError(t, address, 1, nil), c.want)
		require.NoError(t, stop())
	}
	assert.Equal(t, before, held(t))
}

func TestSilenceHoldsNobody(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	address, stop := scripted(t, func(conn *net.UnixConn) {
		_, _ = io.ReadFull(conn, make([]byte, 8))
		cancel()
	})
	_, err := Map(ctx, address, secret, 1, nil)
	require.ErrorIs(t, err, context.Canceled)
	require.NoError(t, stop())

	s, _ := offer(t, 1, nil)
	conn, err := net.Dial("unix", s.Address())
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(t, auth.Client(testContext(t), conn, secret, purpose))
	for _, says := range []string{"", "GET / HTTP/1.1\r\n\r\n"} {
		stranger, err := net.Dial("unix", s.Address())
		require.NoError(t, err)
		t.Cleanup(func() { _ = stranger.Close() })
		_, err = io.WriteString(stranger, says)
		require.NoError(t, err)
	}
	start := time.Now()
	mustMap(t, s.Address(), nil)
	require.NoError(t, s.Close())
	assert.Less(t, time.Since(start), 5*time.Second)
}
