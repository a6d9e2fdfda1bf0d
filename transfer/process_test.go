package transfer_test

import (
	"context"
	"crypto/sha256"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/internal/testutil/transfertest"
	"github.com/ibchan/ibchan/transfer"
)

// The variable holds a kind of memory and the parent's address.
const childVariable, childBytes = "IBCHAN_TRANSFER_CHILD", 1 << 20

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// serveAsChild dials the parent and sends it a descriptor. It answers an empty notification with the digest of its memory, a
// number by dialling so many times more, and a descriptor by opening that.
func serveAsChild() {
	ctx := context.Background()
	kind, address, _ := strings.Cut(os.Getenv(childVariable), " ")
	cfg := inHost()
	cfg.Secret, cfg.NICOnly = []byte(transfertest.Secret), kind == "tcp"
	if kind == "cudaMalloc" || kind == "virtual" {
		cfg.GPU = must(gpu.Select("", 0))
	}
	_ = unix.Prctl(unix.PR_SET_PTRACER, uintptr(os.Getppid()), 0, 0, 0) // Only a kernel with Yama has it, or needs it.
	e, data := must(transfer.Listen(ctx, "127.0.0.1:0", &cfg)), ranktest.PatternOf(7).Bytes(childBytes)
	var region *transfer.Region
	var span gpu.Span
	switch kind {
	case "mapped":
		region = must(e.Alloc(childBytes, transfertest.Both))
		copy(region.Bytes(), data)
		data = region.Bytes()
	case "cudaMalloc":
		span = must(cfg.GPU.Alloc(2*childBytes)).Slice(4096+3, childBytes)
	case "virtual":
		span = must(cfg.GPU.AllocShared(2*childBytes)).Slice(4096, childBytes)
	default:
		region = must(e.Register(data, transfertest.Both))
	}
	if region == nil {
		region = must(e.RegisterGPU(must(span, span.Write(data)), transfertest.Both))
	}
	peer := must(e.Dial(ctx, address))
	for reply := region.Descriptor(); peer.Notify(ctx, reply) == nil; {
		note, err := peer.Receive(ctx)
		if err != nil {
			return
		}
		if n, err := strconv.Atoi(string(note)); err == nil {
			for range n {
				must(e.Dial(ctx, address))
			}
		} else if len(note) > 0 {
			reply = []byte(must(peer.Open(ctx, note)).Path())
		} else {
			digest := sha256.Sum256(must(data, span.Read(data[:span.Len])))
			reply = digest[:]
		}
	}
}

type child struct {
	*transfer.Peer
	process *os.Process
	remote  *transfer.Remote
}

func startChild(t testing.TB, e *transfer.Endpoint, kind string) child {
	cmd := exec.Command(must(os.Executable()))
	// An MPS server has too few connections for a child whose two contexts inherit the test's 32.
	cmd.Env, cmd.Stderr = append(os.Environ(), childVariable+"="+kind+" "+e.Addr(), "CUDA_DEVICE_MAX_CONNECTIONS=2"), os.Stderr
	require.NoError(t, cmd.Start())
	ctx, exited := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		_ = cmd.Wait() // It is killed.
		exited()
		close(done)
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // The test may have done so.
		<-done
	})
	peer, err := e.Accept(ctx)
	require.NoError(t, err)
	descriptor, err := peer.Receive(ctx)
	require.NoError(t, err)
	remote, err := peer.Open(ctx, descriptor)
	require.NoError(t, err)
	return child{peer, cmd.Process, remote}
}

func (c child) ask(t *testing.T, question []byte) []byte {
	require.NoError(t, c.Notify(t.Context(), question))
	reply, err := c.Receive(t.Context())
	require.NoError(t, err)
	return reply
}

// check reads half of the child's pages and writes the others, and has the child say what it then holds.
func (c child) check(t *testing.T, near transfertest.Memory, path transfer.Path) {
	const size = 2048
	require.Equal(t, path, c.remote.Path())
	p := &transfertest.Pair{Near: near, Far: transfertest.Memory{Model: ranktest.PatternOf(7).Bytes(childBytes)}, Remote: c.remote}
	read, write := scattered(childBytes/size/2, size), scattered(childBytes/size/2, size)
	write.Local.Offset, write.Remote.Offset = childBytes/2, childBytes/2
	for _, q := range []*transfer.Request{p.Read(t, read), p.Write(t, write)} {
		require.NoError(t, q.Wait())
	}
	near.Require(t)
	want := sha256.Sum256(p.Far.Model)
	require.Equal(t, want[:], c.ask(t, nil))
}

func (c child) stop(t *testing.T) {
	require.NoError(t, c.process.Signal(syscall.SIGSTOP))
	var info unix.Siginfo
	require.NoError(t, unix.Waitid(unix.P_PID, c.process.Pid, &info, unix.WSTOPPED, nil))
}

func TestKilledPeerFailsOnlyItsOwn(t *testing.T) {
	for _, path := range []transfer.Path{transfer.Mapped, transfer.CrossMemory, "tcp"} {
		t.Run(string(path), func(t *testing.T) {
			e := transfertest.Listen(t, inHost())
			near := transfertest.Kind(transfertest.Slice).New(t, e, childBytes, transfertest.Both, 1)
			victim := startChild(t, e, string(path))
			victim.ask(t, near.Descriptor())
			writers := flood(t, victim.remote.Write, near)
			require.NoError(t, victim.process.Kill())
			requireUntouched(t, nil, writers, transfer.ErrDisconnected)
			startChild(t, e, string(path)).check(t, near, path)
			require.NoError(t, near.Close(), "the dead peer had it open")
		})
	}
}

func TestCloseWaitsForAPeerThatMaps(t *testing.T) {
	e := transfertest.Listen(t, inHost())
	c := startChild(t, e, "mapped")
	var regions [3]transfertest.Memory
	for i := range regions {
		regions[i] = transfertest.Kind(transfertest.Allocated).New(t, e, 4096, transfertest.Both, 1)
		require.Equal(t, "mapped", string(c.ask(t, regions[i].Descriptor())))
	}
	c.stop(t)
	closing := ranktest.Go(regions[0].Close)
	closing.RequireBlocked(t)
	require.NoError(t, c.process.Signal(syscall.SIGCONT))
	require.NoError(t, closing.Next(t))

	c.stop(t)
	c.SetTimeout(20 * time.Millisecond)
	ranktest.RequireError(t, regions[1].Close(), os.ErrDeadlineExceeded, "may still touch the memory")
	regions[1].Require(t) // It has not been freed.

	ranktest.RequireError(t, c.Close(), os.ErrDeadlineExceeded, "may still touch the memory")

	time.Sleep(50 * time.Millisecond)
	require.NoError(t, c.process.Kill())
	eventually(t, "the peer is forgotten", func() bool { return e.Peers() == 0 })
	require.NoError(t, regions[2].Close(), "a late death frees the rest")
}
