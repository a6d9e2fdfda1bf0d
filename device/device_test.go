package device_test

import (
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/benchutil/oracle"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

//go:generate go run ../internal/cmd/cubingen testdata/kernels.cu

//go:embed testdata/kernels.cubins
var image []byte

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type args struct {
	comm                  ibchan.Handle
	window                channel.WindowHandle
	dst, src              gpu.Ptr
	bytes, rounds, offset int
}

func kernelOf(t *testing.T, r ranktest.Rank, name string) *gpu.Kernel {
	t.Helper()
	module, err := r.Device().Load(image)
	require.NoError(t, err)
	kernel, err := module.Kernel(name)
	require.NoError(t, err)
	return kernel
}

func launchOn(r ranktest.Rank, kernel *gpu.Kernel, blocks int, a args) error {
	a.comm = r.Handle()
	return r.Launch(kernel, gpu.Launch{Blocks: blocks, Threads: 192, Stream: r.Stream}, gpu.Arg(&a))
}

// load returns a function that launches the named kernel. All ranks call it.
func load(t *testing.T, r ranktest.Rank, name string) func(blocks int, a args) error {
	t.Helper()
	kernel := kernelOf(t, r, name)
	r.Barrier(t)
	return func(blocks int, a args) error { return launchOn(r, kernel, blocks, a) }
}

func at(a ranktest.Arena, offset int) gpu.Ptr { return a.Buffer(offset, 0, ibchan.Uint8).Ptr() }

func message(rank, n int) []byte { return oracle.Random(oracle.Uint8, n, uint64(n*16+rank)) }

var small = ibchan.Config{Geometry: ibchan.Geometry{Channels: 2, ChannelBytes: 3 * 8208, Depth: 3, QueueDepth: 4}}

func eachJob(t *testing.T, ranks int, cfg ibchan.Config, body func(*testing.T, ranktest.Rank)) {
	ranktest.Each(t, ranktest.GPUPaths, func(t *testing.T, path ranktest.Path) {
		job := ranktest.Job{Path: path, Ranks: ranks, Config: cfg}
		t.Run("goroutines", func(t *testing.T) { ranktest.Run(t, job, body) })
		// Who rings is a matter within one process.
		job.Processes = true
		if path.CrossesProcesses() && path.Doorbell != ibchan.AssistedDoorbell {
			t.Run("processes", func(t *testing.T) { ranktest.Run(t, job, body) })
		}
	})
}

func TestSendAndRecv(t *testing.T) {
	eachJob(t, 3, small, func(t *testing.T, r ranktest.Rank) {
		const blocks, half = 2, 1 << 20
		arena := r.NewArena(t, 2*half)
		launch := load(t, r, "shift")
		for _, n := range []int{0, 1, 15, 16, 8208, 8209, 300_004, 400_000} {
			for _, shift := range []int{0, 4, 1} {
				arena.Write(shift, message(r.Rank(), blocks*n))
				want := ranktest.Sentinels(blocks*n + 64)
				arena.Write(half, want)
				require.NoError(t, launch(blocks, args{dst: at(arena, half+16+shift), src: at(arena, shift), bytes: n}))
				require.NoError(t, r.Wait(t.Context()))
				copy(want[16+shift:], message((r.Rank()+2)%3, blocks*n))
				ranktest.RequireBytes(t, want, arena.Read(half, len(want)), fmt.Sprintf("%d bytes at %d", n, shift))
			}
		}
	})
}

func TestForward(t *testing.T) {
	eachJob(t, 4, small, func(t *testing.T, r ranktest.Rank) {
		const n = 200_003
		arena := r.NewArena(t, 3*n+1)
		launch := load(t, r, "chain")
		want := ranktest.Sentinels(2*n + 1)
		arena.Write(0, slices.Concat(message(r.Rank(), n), want))
		require.NoError(t, launch(1, args{dst: at(arena, n), src: at(arena, 0), bytes: n}))
		require.NoError(t, r.Wait(t.Context()))
		if r.Rank() == 3 {
			copy(want, slices.Concat(message(0, n), oracle.Reduce(oracle.Uint8, oracle.Sum, message(0, n), message(1, n), message(2, n))))
		}
		ranktest.RequireBytes(t, want, arena.Read(n, len(want)), "output")
	})
}

func TestSignalFollowsItsPayload(t *testing.T) {
	eachJob(t, 2, small, func(t *testing.T, r ranktest.Rank) {
		const blocks, bytes = 2, 4096
		// Through a software NIC each round takes several trips of the copy engine.
		rounds := 4000
		switch transport := r.Paths()[0].Transport; {
		case transport == ibchan.IBGDA:
			rounds = 1000
		case transport == ibchan.NVL && !testing.Short():
			rounds = 500_000
		}
		window, err := r.NewWindow(t.Context(), 2*blocks*bytes)
		require.NoError(t, err)
		arena := r.NewArena(t, 8)
		launch := load(t, r, "ping_pong")
		require.NoError(t, launch(blocks, args{window: window.Handle(), dst: at(arena, 0), bytes: bytes, rounds: rounds}))
		require.NoError(t, r.Wait(t.Context()))
		require.EqualValues(t, blocks*rounds/2*bytes/8, binary.NativeEndian.Uint64(arena.Read(0, 8)), "words that were right")
		r.Barrier(t)
	})
}

func TestFlushCompletesPuts(t *testing.T) {
	eachJob(t, 2, small, func(t *testing.T, r ranktest.Rank) {
		const pieces, bytes, n = 50, 1001, 50 * 1001
		window, err := r.NewWindow(t.Context(), 2*n+8)
		require.NoError(t, err)
		require.NoError(t, window.Span().Write(slices.Concat(message(r.Rank(), n), ranktest.Sentinels(n+8))))
		launch := load(t, r, "put_flush")
		require.NoError(t, launch(1, args{window: window.Handle(), bytes: bytes, rounds: pieces, offset: n + 3}))
		require.NoError(t, r.Wait(t.Context()))
		r.Barrier(t)
		got := make([]byte, window.Len())
		require.NoError(t, window.Span().Read(got))
		ranktest.RequireBytes(t, slices.Concat(make([]byte, n), ranktest.Sentinels(3), message(1-r.Rank(), n), ranktest.Sentinels(5)), got, "window")
	})
}

func TestPutBeyondTheWindowFails(t *testing.T) {
	ranktest.Run(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, func(t *testing.T, r ranktest.Rank) {
		window, err := r.NewWindow(t.Context(), 64)
		require.NoError(t, err)
		require.NoError(t, window.Span().Write(message(r.Rank(), 64)))
		launch := load(t, r, "put_flush")
		if r.Rank() == 0 {
			require.NoError(t, launch(1, args{window: window.Handle(), bytes: 16, rounds: 1, offset: 49}))
		}
		require.Eventually(t, func() bool { return r.Err() != nil }, 10*time.Second, time.Millisecond)
		require.ErrorContains(t, r.Err(), "out of bounds")
		got := make([]byte, 64)
		require.NoError(t, window.Span().Read(got))
		require.Equal(t, message(r.Rank(), 64), got)
	})
}

// Rank 0's kernel waits for a signal that never comes.
func TestWaitsEnd(t *testing.T) {
	cause := errors.New("enough")
	for _, c := range []struct {
		name    string
		timeout time.Duration
		peer    int
		// end runs on rank 1, once the kernel is running.
		end  func(r ranktest.Rank, cancel func()) error
		want error
		text string
	}{
		{name: "deadline", timeout: 2 * time.Second, peer: 1, want: ibchan.ErrTimeout, text: "(peer 1, channel 0): waiting for a signal"},
		{name: "abort", peer: 1, end: func(r ranktest.Rank, _ func()) error { r.Abort(cause); return nil }, want: ibchan.ErrAborted, text: "enough"},
		{name: "close", peer: 1, end: func(r ranktest.Rank, _ func()) error { return r.Close() }, want: ibchan.ErrPeerLost, text: "rank 1 has closed"},
		{name: "cancel", peer: 1, end: func(_ ranktest.Rank, cancel func()) error { cancel(); return nil }, want: context.Canceled, text: "wait"},
		{name: "no such peer", peer: 2, text: "out of bounds"},
	} {
		t.Run(c.name, func(t *testing.T) {
			ranktest.Each(t, []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP}, func(t *testing.T, path ranktest.Path) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				launched, ended := make(chan struct{}), make(chan struct{})
				job := ranktest.Job{Path: path, Ranks: 2, Config: ibchan.Config{Timeout: c.timeout}}
				ranktest.Run(t, job, func(t *testing.T, r ranktest.Rank) {
					arena := r.NewArena(t, 1)
					arena.Write(0, ranktest.Sentinels(1))
					launch := load(t, r, "answer")
					if r.Rank() == 1 {
						<-launched
						if c.end != nil {
							require.NoError(t, c.end(r, cancel))
						}
						<-ended
						return
					}
					defer close(ended)
					err := launch(1, args{dst: at(arena, 0), offset: c.peer})
					close(launched)
					require.NoError(t, err)
					err = r.Wait(ctx)
					require.ErrorContains(t, err, c.text)
					if c.want != nil {
						require.ErrorIs(t, err, c.want)
					}
					require.NoError(t, r.Stream.Sync(), "the context must be unharmed")
					require.Equal(t, []byte{0}, arena.Read(0, 1), "the wait must have returned false")
				})
			})
		})
	}
}

func TestLaunchRefusesWhatWouldHang(t *testing.T) {
	ranktest.Run(t, ranktest.Job{Path: ranktest.GPUNVL, Ranks: 2}, func(t *testing.T, r ranktest.Rank) {
		err := load(t, r, "shift")(1<<20, args{})
		require.ErrorIs(t, err, ibchan.ErrInvalid)
		require.ErrorContains(t, err, "1048576 blocks for each of 2 ranks")

		r.Stream = r.Device().Stream(0)
		err = load(t, r, "shift")(1, args{})
		require.ErrorIs(t, err, ibchan.ErrInvalid)
		require.ErrorContains(t, err, "a stream of their own")
		require.NoError(t, r.Err())
	})
}
