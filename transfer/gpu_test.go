package transfer_test

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/internal/testutil/transfertest"
	"github.com/ibchan/ibchan/transfer"
)

func TestPagesOnGPU(t *testing.T) {
	d := gputest.Require(t)
	testGPU(t, d)
	t.Run("between processes/cudaMalloc", func(t *testing.T) { testGPUProcesses(t, d, "cudaMalloc") })
	t.Run("Before orders a copy", func(t *testing.T) {
		for name, cfg := range map[transfer.Path]func() transfer.Config{transfer.Mapped: inHost, "tcp": overTCP} {
			p, stream, out := gpuPair(t, d, cfg, name), newStream(t, d), must(d.Alloc(gpuBytes))
			// The first copy may load a kernel of the driver's.
			require.NoError(t, stream.CopyAsync(out.Span, p.Near.Span))
			require.NoError(t, stream.Sync())
			pages := scattered(gpuBytes/4096, 4096)
			pages.Before = stream
			q := p.Read(t, pages)
			require.NoError(t, stream.CopyAsync(out.Span, p.Near.Span))
			require.NoError(t, stream.Sync())
			got := make([]byte, gpuBytes)
			require.NoError(t, out.Read(got))
			ranktest.RequireBytes(t, p.Near.Model, got, "what the stream saw")
			require.NoError(t, q.Wait())
			require.NoError(t, out.Close())
		}
	})
}

func TestPagesOnStandIn(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1, Unordered: true}) {
		return
	}
	d := must(gpu.Select("", 0))
	testGPU(t, d)
	require.Positive(t, gputest.Flushes(), "this GPU does not order a NIC's writes")

	// A request that is late holds its stream beyond the timeout.
	p, after, before := gpuPair(t, d, inHost, transfer.Mapped), newStream(t, d), newStream(t, d)
	p.Out.SetTimeout(20 * time.Millisecond)
	require.NoError(t, gputest.Gate(t, d).Launch(gpu.Launch{Blocks: 1, Threads: 1, Stream: after}, []byte{0}))
	q := p.Remote.Read(t.Context(), p.Near.Region, transfer.Pages{Size: 8, After: after, Before: before})
	requireHeld(t, before)
	p.Out.SetTimeout(time.Minute)
	gputest.OpenGate(0)
	require.NoError(t, q.Wait())
	require.NoError(t, before.Sync())
}

// The free waits for the stream, which goes on only after the transfers.
func TestRequestsPassAFreeThatWaits(t *testing.T) {
	d := gputest.Require(t)
	eachMallocPair(t, d, func(t *testing.T, p *transfertest.Pair) {
		stream, spare := newStream(t, d), must(d.Alloc(4<<20))
		refused := p.Remote.Read(t.Context(), p.Near.Region, transfer.Pages{Size: -1, Before: stream})
		defer refused.ReleaseStream()
		require.ErrorIs(t, refused.Wait(), transfer.ErrInvalid)
		freeing := ranktest.Go(spare.Close)
		requireHeld(t, stream)

		moving := ranktest.Go(func() error { return exchangeHalves(t, p, gpu.Stream{}) })
		require.NoError(t, moving.Next(t))
		freeing.RequireBlocked(t)
		refused.ReleaseStream()
		require.NoError(t, freeing.Next(t))
		p.Require(t)
	})
}

func TestRequestsPassAContextThatIsHeldUp(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	d := must(gpu.Select("", 0))
	eachMallocPair(t, d, func(t *testing.T, p *transfertest.Pair) {
		stream, end := newStream(t, d), gputest.HoldUp()
		defer end()
		moving := ranktest.Go(func() error { return errors.Join(exchangeHalves(t, p, stream), stream.Sync()) })
		require.NoError(t, moving.Next(t))
		end()
		p.Require(t)
	})
}

// The driver makes a blocked launch in the end, when the program may have reused the memory.
func TestBlockedLaunchCopiesNothingLater(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	for name, closes := range map[string]bool{"the NIC takes over": false, "the peer is closed": true} {
		t.Run(name, func(t *testing.T) {
			d := must(gpu.Select("", 0))
			cfg, shared := withGPU(d, inHost()), transfertest.OnGPU(t, d.AllocShared, 0)
			p := transfertest.NewPair(t, transfertest.Listen(t, cfg), transfertest.Listen(t, cfg), shared, shared, 4096, transfer.Mapped)
			end := gputest.HoldUp()
			defer end()
			q := p.Remote.Read(t.Context(), p.Near.Region, transfer.Pages{Size: 4096})
			requirePending(t, q)
			if closes {
				require.NoError(t, p.Out.Close())
				require.Error(t, q.Wait())
			} else {
				require.NoError(t, q.Wait())
			}
			want, got := ranktest.Sentinels(4096), make([]byte, 4096)
			require.NoError(t, p.Near.Span.Write(want))
			end()
			time.Sleep(50 * time.Millisecond) // The kernel runs meanwhile.
			require.NoError(t, p.Near.Span.Read(got))
			require.Equal(t, want, got)
		})
	}
}

// eachMallocPair tests every way to copy memory from cudaMalloc.
func eachMallocPair(t *testing.T, d *gpu.Device, test func(*testing.T, *transfertest.Pair)) {
	malloc := transfertest.OnGPU(t, d.Alloc, 16)
	for _, c := range []struct {
		name      string
		config    func() transfer.Config
		near, far transfertest.Kind
		path      transfer.Path
	}{
		{"tcp", overTCP, malloc, malloc, "tcp"},
		{"mapped", inHost, malloc, malloc, transfer.Mapped},
		{"mapped host memory", inHost, malloc, transfertest.Allocated, transfer.Mapped},
		{"mapped from host memory", inHost, transfertest.Slice, malloc, transfer.Mapped},
	} {
		t.Run(c.name, func(t *testing.T) {
			cfg := withGPU(d, c.config())
			test(t, transfertest.NewPair(t, transfertest.Listen(t, cfg), transfertest.Listen(t, cfg), c.near, c.far, 1<<20, c.path))
		})
	}
}

// exchangeHalves writes the first half of the near memory, and then reads its second half. The stream may be zero.
func exchangeHalves(t *testing.T, p *transfertest.Pair, stream gpu.Stream) error {
	first, second := transfer.Layout{Indexes: []int{0}}, transfer.Layout{Indexes: []int{1}}
	return errors.Join(
		p.Write(t, transfer.Pages{Size: p.Near.Len() / 2, Local: first, Remote: first, After: stream}).Wait(),
		p.Read(t, transfer.Pages{Size: p.Near.Len() / 2, Local: second, Remote: second, Before: stream}).Wait())
}

func TestRefusedContextIsAnError(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1, OneContext: true}) {
		return
	}
	d := must(gpu.Select("", 0))
	e := transfertest.Listen(t, withGPU(d, overTCP()))
	for _, alloc := range []func(int) (*gpu.Memory, error){d.Alloc, d.AllocShared} {
		_, err := transfertest.OnGPU(t, alloc, 0)(e, 64, transfer.Writable)
		require.ErrorContains(t, err, "need a second CUDA context on GPU 0")
		require.ErrorContains(t, err, "cuCtxCreate")
	}

	// A job needs the context only for a window.
	ranks := ranktest.Start(t, ranktest.Job{Path: ranktest.GPUTCP, Ranks: 2})
	for _, err := range ranktest.All(ranks, func(r ranktest.Rank) error {
		_, err := r.NewWindow(t.Context(), 64)
		return err
	}) {
		require.ErrorContains(t, err, "need a second CUDA context on GPU 0")
	}
}

const gpuBytes = 8 << 20

func withGPU(d *gpu.Device, cfg transfer.Config) transfer.Config {
	cfg.GPU = d
	return cfg
}

func gpuPair(t *testing.T, d *gpu.Device, config func() transfer.Config, path transfer.Path) *transfertest.Pair {
	cfg := withGPU(d, config())
	return transfertest.NewPair(t, transfertest.Listen(t, cfg), transfertest.Listen(t, cfg), transfertest.OnGPU(t, d.AllocShared, 16), transfertest.OnGPU(t, d.Alloc, 4096+16), gpuBytes, path)
}

func newStream(t testing.TB, d *gpu.Device) gpu.Stream {
	stream := must(d.NewStream())
	t.Cleanup(func() { require.NoError(t, stream.Close()) })
	return stream
}

func testGPU(t *testing.T, d *gpu.Device) {
	t.Run("mapped", func(t *testing.T) {
		p := gpuPair(t, d, inHost, transfer.Mapped)
		p.Exercise(t, ranktest.Rounds(12), 20_000)
		require.NoError(t, p.Write(t, scattered(gpuBytes/512, 512)).Wait(), "four launches")
		p.Require(t)
	})
	t.Run("tcp", func(t *testing.T) { gpuPair(t, d, overTCP, "tcp").Exercise(t, 2, 300) })
	t.Run("sim", func(t *testing.T) { gpuPair(t, d, overSim, "sim").Exercise(t, 2, 300) })
	t.Run("host and GPU", func(t *testing.T) {
		cfg, onGPU := withGPU(d, inHost()), transfertest.OnGPU(t, d.Alloc, 4096+16)
		a, b := transfertest.Listen(t, cfg), transfertest.Listen(t, cfg)
		transfertest.NewPair(t, a, b, transfertest.Slice, onGPU, 1<<20, transfer.Mapped).Exercise(t, 2, 100)
		transfertest.NewPair(t, a, b, onGPU, transfertest.Allocated, 1<<20, transfer.Mapped).Exercise(t, 2, 100)
		transfertest.NewPair(t, a, b, onGPU, transfertest.Slice, 1<<20, transfer.CrossMemory).Exercise(t, 2, 100)
		transfertest.NewPair(t, transfertest.Listen(t, inHost()), b, transfertest.Slice, onGPU, 1<<20, "tcp").Exercise(t, 2, 100)
	})
	t.Run("between processes/virtual", func(t *testing.T) { testGPUProcesses(t, d, "virtual") })
	t.Run("streams", func(t *testing.T) { testStreams(t, d) })
}

func testGPUProcesses(t *testing.T, d *gpu.Device, kind string) {
	e := transfertest.Listen(t, withGPU(d, inHost()))
	c := startChild(t, e, kind)
	c.check(t, transfertest.OnGPU(t, d.Alloc, 4096+16).New(t, e, childBytes, 0, 1), transfer.Mapped)
	c.check(t, transfertest.Kind(transfertest.Slice).New(t, e, childBytes, 0, 2), transfer.Mapped)
	require.NoError(t, c.remote.Close())
}

// A stalled read holds a stream, and a write of the same memory waits for that stream.
func testStreams(t *testing.T, d *gpu.Device) {
	cfg := withGPU(d, overSim())
	f := cfg.NIC.(interface{ Stall(int) func() })
	slowCfg := cfg
	slowCfg.NIC = ranked{cfg.NIC, 1}
	onGPU, a := transfertest.OnGPU(t, d.AllocShared, 16), transfertest.Listen(t, cfg)
	slow := transfertest.NewPair(t, a, transfertest.Listen(t, slowCfg), onGPU, transfertest.Slice, 1<<20, "sim")
	next := transfertest.NewPair(t, a, transfertest.Listen(t, cfg), transfertest.Slice, transfertest.Slice, 1<<20, "sim")
	next.Near = slow.Near
	stream := newStream(t, d)

	resume := f.Stall(1)
	read := slow.Read(t, transfer.Pages{Size: 1 << 20, Before: stream})
	write := next.Write(t, transfer.Pages{Size: 1 << 20, After: stream})
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := next.Remote.Write(ctx, next.Near.Region, transfer.Pages{Size: 8, After: stream})
	requirePending(t, write)
	require.False(t, must(stream.Done()))
	cancel()
	require.ErrorIs(t, cancelled.Wait(), context.Canceled)
	resume()
	require.NoError(t, read.Wait())
	require.NoError(t, write.Wait())
	next.Require(t)

	graph, err := stream.Capture(func() error {
		ranktest.RequireError(t, next.Remote.Write(t.Context(), next.Near.Region, transfer.Pages{Size: 8, After: stream}).Wait(), transfer.ErrInvalid, "captured")
		return nil
	})
	require.NoError(t, err)
	require.NoError(t, graph.Close())

	require.NoError(t, next.Out.Close())
	eventually(t, "the endpoint has one peer", func() bool { return a.Peers() == 1 })
	slow.Out.SetTimeout(20 * time.Millisecond)
	defer f.Stall(1)()
	// A failed request holds its stream, whether it was under way or was refused.
	for _, c := range []struct {
		size    int
		want    error
		release func(*transfer.Request)
	}{
		{-1, transfer.ErrInvalid, (*transfer.Request).ReleaseStream},
		{8, os.ErrDeadlineExceeded, (*transfer.Request).ReleaseStream},
		{8, transfer.ErrDisconnected, func(*transfer.Request) { require.NoError(t, a.Close()) }},
	} {
		read = slow.Remote.Read(t.Context(), slow.Near.Region, transfer.Pages{Size: c.size, Before: stream})
		require.ErrorIs(t, read.Wait(), c.want)
		requireHeld(t, stream)
		c.release(read)
		require.NoError(t, stream.Sync())
		read.ReleaseStream()
	}
}

func requireHeld(t *testing.T, stream gpu.Stream) {
	t.Helper()
	time.Sleep(100 * time.Millisecond)
	require.False(t, must(stream.Done()), "the stream has gone on")
}

// BenchmarkPagesOnGPU moves 2,000 scattered pages of 32 KiB a request, and compares that with the driver's copies of as many bytes.
func BenchmarkPagesOnGPU(b *testing.B) {
	const count, size, requests = 2000, 32 << 10, 100
	d := gputest.Require(b)
	cfg, aligned := withGPU(d, inHost()), transfertest.OnGPU(b, d.AllocShared, 0)
	p, pages := transfertest.NewPair(b, transfertest.Listen(b, cfg), transfertest.Listen(b, cfg), aligned, aligned, count*size, transfer.Mapped), scattered(count, size)
	stream := newStream(b, d)
	require.NoError(b, p.Write(b, pages).Wait())
	p.Require(b)
	var ours, drivers time.Duration
	for b.Loop() {
		var started [requests]*transfer.Request
		begin := time.Now()
		for i := range started {
			started[i] = p.Remote.Write(b.Context(), p.Near.Region, pages)
		}
		for _, q := range started {
			require.NoError(b, q.Wait())
		}
		middle := time.Now()
		for range requests {
			require.NoError(b, stream.CopyAsync(p.Far.Span, p.Near.Span))
		}
		require.NoError(b, stream.Sync())
		ours, drivers = ours+middle.Sub(begin), drivers+time.Since(middle)
	}
	bytes := float64(b.N * requests * count * size)
	b.ReportMetric(bytes/float64(ours), "GB/s")
	b.ReportMetric(bytes/float64(drivers), "driver-GB/s")
	b.ReportMetric(float64(drivers)/float64(ours), "ratio")
}
