package collectives_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

// The rings to a peer hold ringShard, in the shortest slots that go by single copies.
const ringShard = 6 * 32 << 10

var singleCopyJob = ranktest.Job{
	Path: ranktest.HostNVL, Ranks: 3, Config: ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: ringShard / 2, Depth: 3}},
}

// scatterPattern has rank 0 scatter the n'th pattern, and wipe its buffer as soon as the call returns.
func scatterPattern(ctx context.Context, g *collectives.Group, comm *ibchan.Comm, n, shard int) error {
	var src []byte
	if comm.Rank() == 0 {
		src = ranktest.PatternOf(n).Bytes(comm.Size() * shard)
	}
	got, want := ranktest.Sentinels(shard), make([]byte, shard)
	err := g.Scatter(ctx, ibchan.Host(got), ibchan.Host(src), 0)
	clear(src)
	if err != nil {
		return err
	}
	ranktest.PatternOf(n).Fill(want, comm.Rank()*shard)
	return ranktest.CompareBytes(want, got)
}

// untilRead repeats a call until rank 1 has read from a peer. On a busy host the root may take back all loans of one call.
func untilRead(t *testing.T, b *ranktest.Bench, call func()) {
	before := b.Group.ReadFromPeers()
	for range 200 {
		call()
		read := []uint64{b.Group.ReadFromPeers() - before}
		require.NoError(t, b.Group.Broadcast(t.Context(), ibchan.Host(read), ibchan.Host(read), 1))
		if read[0] > 0 {
			return
		}
	}
	t.Error("rank 1 has never read a peer's buffer")
}

func TestLongScatterGoesBySingleCopies(t *testing.T) {
	const longest = 5*ringShard + 1001
	ranktest.Run(t, singleCopyJob, func(t *testing.T, r ranktest.Rank) {
		b := r.NewBench(t, longest)
		b.Run(ranktest.Trial{Collective: plan.Scatter, Type: oracle.Uint8, Count: 128<<10 - 1})
		b.Run(ranktest.Trial{Collective: plan.AllToAll, Type: oracle.Uint8, Count: ringShard})
		require.Zero(t, b.Group.ReadFromPeers())
		for _, trial := range []ranktest.Trial{
			{Count: 128 << 10}, {Count: longest, Root: 2, Unaligned: true}, {Count: 2*ringShard + 7, InPlace: true, Root: 2},
		} {
			trial.Collective, trial.Type = plan.Scatter, oracle.Uint8
			untilRead(t, b, func() { b.Run(trial) })
		}
	})
}

// A stallingContext calls stall when a call that has begun first waits.
type stallingContext struct {
	context.Context
	polls int
	stall func()
}

func (c *stallingContext) Err() error {
	c.polls++
	if c.polls == 2 {
		c.stall()
	}
	return c.Context.Err()
}

// withStalledPeer makes a call on all ranks. Rank 1 begins it first, and is then held up by stall.
func (j *job) withStalledPeer(t *testing.T, stall func(), call func(ctx context.Context, b *ranktest.Bench) error) []error {
	begun := make(chan struct{})
	return j.all(func(b *ranktest.Bench) error {
		if b.Comm.Rank() == 1 {
			return call(&stallingContext{Context: t.Context(), stall: func() { close(begun); stall() }}, b)
		}
		<-begun
		return call(t.Context(), b)
	})
}

// The root returns, or is cancelled with full rings, and reuses its buffer before rank 1 goes on.
func TestRootTakesItsBufferBackFromALatePeer(t *testing.T) {
	for _, cancelled := range []bool{false, true} {
		j, returned, shard := start(t, singleCopyJob, 0), make(chan struct{}), ringShard
		if cancelled {
			shard *= 2
		}
		errs := j.withStalledPeer(t, func() { <-returned }, func(ctx context.Context, b *ranktest.Bench) error {
			if b.Comm.Rank() == 0 {
				defer close(returned)
				if cancelled {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, 20*time.Millisecond)
					defer cancel()
				}
			}
			return scatterPattern(ctx, b.Group, b.Comm, 1, shard)
		})
		if cancelled {
			require.ErrorIs(t, errs[0], context.DeadlineExceeded)
			require.ErrorIs(t, errs[1], ibchan.ErrAborted)
		} else {
			require.NoError(t, errors.Join(errs...))
		}
		require.Zero(t, j.benches[1].Group.ReadFromPeers())
	}
}

// Rank 1 goes on about when the root's patience ends, so that loans are taken back while they are being read.
func TestSingleCopyNeverReturnsAReusedBuffer(t *testing.T) {
	const shard = 256 << 10
	job := singleCopyJob
	job.Config.Geometry = ibchan.Geometry{Channels: 1, ChannelBytes: 2 * shard, Depth: 2}
	j, random := start(t, job, 0), rand.New(rand.NewPCG(1, 2))
	pattern, src, dst := ranktest.PatternOf(1).Bytes(3*shard), make([]byte, 3*shard), make([]byte, 3*shard)
	for range ranktest.Rounds(600) {
		copy(src, pattern)
		clear(dst)
		delay := time.Duration(200+random.IntN(200)) * time.Microsecond
		stall := func() {
			for began := time.Now(); time.Since(began) < delay; {
				runtime.Gosched()
			}
		}
		require.NoError(t, errors.Join(j.withStalledPeer(t, stall, func(ctx context.Context, b *ranktest.Bench) error {
			rank := b.Comm.Rank()
			if rank == 0 {
				defer clear(src[2*shard-64:]) // The end of rank 1's shard is the last to be read.
			}
			return b.Group.Scatter(ctx, ibchan.Host(dst[rank*shard:][:shard]), ibchan.Host(src), 0)
		})...))
		ranktest.RequireBytes(t, pattern, dst, "the shards")
	}
}

// denyReadingProcesses makes process_vm_readv fail in this process, as a container's profile may.
func denyReadingProcesses() error {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_PROCESS_VM_READV, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

// Rank 2 loses the right to read: after it has connected, and so before it connects again.
func TestRingsServeARankThatMayNotReadItsPeers(t *testing.T) {
	job := singleCopyJob
	job.Processes = true
	ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
		if r.Rank() == 2 {
			require.NoError(t, denyReadingProcesses())
		}
		b := r.NewBench(t, 0)
		scatter := func() {
			require.NoError(t, b.Group.Barrier(t.Context()))
			require.NoError(t, scatterPattern(t.Context(), b.Group, r.Comm, 1, 4*ringShard))
		}
		scatter()
		// Where Yama restricts tracing, rank 1 may be refused too.
		if scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); !strings.ContainsAny(string(scope), "123") {
			untilRead(t, b, scatter)
		}

		// With rank 2 as the root, the others could read it. But the probe has failed, at one end of each of its links.
		again, err := r.Split(t.Context(), 0, -r.Rank())
		require.NoError(t, err)
		g, err := collectives.New(again)
		require.NoError(t, err)
		for n := range 5 {
			require.NoError(t, errors.Join(g.Barrier(t.Context()), scatterPattern(t.Context(), g, again, n, 4*ringShard)))
		}
		require.Zero(t, g.ReadFromPeers())
		require.NoError(t, errors.Join(g.Barrier(t.Context()), again.Close()))
	})
}

func TestSingleCopyAllocatesNothing(t *testing.T) {
	const runs = 20
	j := start(t, singleCopyJob, 0)
	dst, src := make([]byte, 3*ringShard), make([]byte, 3*ringShard)
	scatter := func(rank int) func() error {
		return func() error {
			return j.benches[rank].Group.Scatter(t.Context(), ibchan.Host(dst[rank*ringShard:][:ringShard]), ibchan.Host(src), 0)
		}
	}
	next, third := make(chan struct{}), make(chan error)
	defer close(next)
	go func() {
		call := scatter(2)
		for range next {
			third <- call()
		}
	}()
	second := scatter(1)
	ranktest.RequireNoAllocations(t, runs, scatter(0), func() error {
		next <- struct{}{}
		return errors.Join(second(), <-third)
	})
}
