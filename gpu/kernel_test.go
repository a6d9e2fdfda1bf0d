//go:build cgo

package gpu_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/gpu/internal/foreign"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/cudaspan"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

type stampArg struct {
	out   gpu.Ptr
	value uint64
}

func stamped(value, threads int) (b []byte) {
	for i := range threads {
		b = binary.LittleEndian.AppendUint32(b, uint32(value+i))
	}
	return b
}

type spinArg struct {
	flag, report gpu.Ptr
	limit        time.Duration
}

// A spinner is a kernel that waits for its flag, for ten seconds at most.
type spinner struct {
	flag   gpu.Span
	report []byte
	stream gpu.Stream
}

// spin launches a spinner and returns once all its blocks are running.
func spin(t *testing.T, stream gpu.Stream, l cuda.Launch) spinner {
	d := stream.Device()
	flag, report := own(d.AllocShared(8))(t), own(d.AllocPinned(8*l.Blocks))(t)
	arg := spinArg{flag.Ptr, report.Ptr(), 10 * time.Second}
	require.NoError(t, launch(kernel(t, d, "spin"), stream, l, gpu.Arg(&arg)))
	t.Cleanup(func() { assert.NoError(t, stream.Sync()) }) // before its memory goes
	s := spinner{flag.Span, report.Bytes(), stream}
	require.Eventually(t, func() bool { return s.reports([]byte{1, 7: 0}) }, 5*time.Second, time.Millisecond)
	return s
}

func (s spinner) reports(word []byte) bool {
	return bytes.Equal(s.report, bytes.Repeat(word, len(s.report)/8))
}

var released = bytes.Repeat([]byte{0x42}, 8)

func (s spinner) requireReleased(t *testing.T) {
	t.Helper()
	require.NoError(t, s.stream.Sync())
	require.True(t, s.reports(released), "the kernel gave up: its first block saw %x", s.report[:8])
}

func TestLoad(t *testing.T) {
	onBoth(t, func(t *testing.T, d *gpu.Device) {
		m := must(d.Load(ptx))(t)
		assert.Same(t, m, must(d.Load(ptx))(t))
		assert.NotSame(t, m, must(d.Load(bytes.Clone(ptx)))(t))
		k := must(m.Kernel("stamp"))(t)
		assert.Same(t, k, must(m.Kernel("stamp"))(t))
		// A multiprocessor runs from 1024 to 2048 threads.
		assert.Contains(t, []int{d.Multiprocessors(), 2 * d.Multiprocessors()}, must(k.Resident(1024, 0))(t))
		assert.Less(t, must(k.Resident(32, 60<<10))(t), must(k.Resident(32, 0))(t))

		_, err := m.Kernel("absent")
		require.ErrorContains(t, err, `"absent"`)
		require.ErrorContains(t, err, "CUDA_ERROR_NOT_FOUND")
		_, err = m.Kernel("stamp\x00")
		require.ErrorContains(t, err, "NUL")
		_, err = d.Load([]byte("this is no module, in any format"))
		require.ErrorContains(t, err, "cuModuleLoadDataEx")
		_, err = d.Load(nil)
		require.ErrorContains(t, err, "empty")
	})
}

func TestLaunchRefuses(t *testing.T) {
	all := islands(t)
	if all == nil {
		return
	}
	d, other := all[1], all[0]
	s, closed, gone := own(d.NewStream())(t), own(d.NewStream())(t), own(inner(d).NewEvent())(t)
	require.NoError(t, errors.Join(closed.Close(), gone.Close()))
	for _, c := range []struct {
		launch gpu.Launch
		want   string
	}{
		{gpu.Launch{Blocks: 1, Threads: 1, Stream: s}, "cuLaunchKernelEx: operation not supported"},
		{gpu.Launch{Blocks: 1, Threads: 1}, "no stream"},
		{gpu.Launch{Blocks: 1, Threads: 1, Stream: other.Stream(0)}, "stream is on GPU 0, not 1"},
		{gpu.Launch{Blocks: 1, Threads: 1, Stream: closed}, os.ErrClosed.Error()},
		{gpu.Launch{Blocks: 0, Threads: 1, Stream: s}, "out of range"},
		{gpu.Launch{Blocks: 1<<32 + 1, Threads: 1, Stream: s}, "out of range"},
		{gpu.Launch{Blocks: 1, Threads: 1, SharedBytes: -1, Stream: s}, "out of range"},
	} {
		require.ErrorContains(t, kernel(t, d, "empty").Launch(c.launch, nil), c.want)
	}
	for want, chain := range map[string]*cuda.Event{os.ErrClosed.Error(): gone, "event is on GPU 0, not 1": own(inner(other).NewEvent())(t)} {
		require.ErrorContains(t, launch(kernel(t, d, "empty"), s, cuda.Launch{Blocks: 1, Threads: 1, Chain: chain}, nil), want)
	}

	require.NoError(t, d.Stream(s.Handle()).Close())
	assert.True(t, must(s.Done())(t), "closing a wrapper leaves the stream alone")
}

func TestLaunch(t *testing.T) {
	d := gputest.Require(t)
	k, out := kernel(t, d, "stamp"), own(d.Alloc(4*3*64))(t)
	// The last size needs the raised limit, since the default is 48 KiB.
	for i, shared := range []int{0, 1024, 60 << 10} {
		for _, s := range []gpu.Stream{own(d.NewStream())(t), d.Stream(0)} {
			require.NoError(t, out.Fill(0xee))
			arg := stampArg{out.Ptr, uint64(1000 * i)}
			require.NoError(t, k.Launch(gpu.Launch{Blocks: 3, Threads: 64, SharedBytes: shared, Stream: s}, gpu.Arg(&arg)))
			require.NoError(t, s.Sync())
			requireHolds(t, stamped(1000*i, 3*64), out.Span)
		}
	}

	l := gpu.Launch{Blocks: 1, Threads: 1, Stream: d.Stream(0)}
	require.NoError(t, kernel(t, d, "empty").Launch(l, nil))
	require.ErrorContains(t, k.Launch(l, make([]byte, 8)), "has 16 bytes, not 8")
	l.Threads = 2048
	require.ErrorContains(t, k.Launch(l, make([]byte, 16)), "cuLaunchKernel")
	_, err := d.Load(bytes.ReplaceAll(ptx, []byte("barrier.sync"), []byte("nonsense")))
	require.ErrorContains(t, err, "nonsense", "the compiler's log is in the error")
}

func TestEventsOrderStreams(t *testing.T) {
	d := gputest.Require(t)
	k, out := kernel(t, d, "stamp"), own(d.Alloc(4))(t)
	first, second := own(d.NewStream())(t), own(d.NewStream())(t)
	e := own(inner(d).NewEvent())(t)
	require.True(t, must(e.Done())(t), "never recorded")
	require.NoError(t, out.Write(stamped(1, 1)))

	s := spin(t, first, cuda.Launch{Blocks: 1, Threads: 32, Chain: e})
	require.NoError(t, launch(k, second, cuda.Launch{Blocks: 1, Threads: 1, Chain: e}, gpu.Arg(&stampArg{out.Ptr, 7})))
	time.Sleep(50 * time.Millisecond) // A kernel that failed to wait would have run by now.
	for _, done := range []func() (bool, error){e.Done, first.Done, second.Done} {
		assert.False(t, must(done())(t))
	}
	requireHolds(t, stamped(1, 1), out.Span)

	require.NoError(t, s.flag.Write(released))
	s.requireReleased(t)
	require.NoError(t, second.Sync())
	for _, done := range []func() (bool, error){e.Done, first.Done, second.Done} {
		assert.True(t, must(done())(t))
	}
	requireHolds(t, stamped(7, 1), out.Span)
}

func TestCopiesReleaseASpinningKernel(t *testing.T) {
	d := gputest.Require(t)
	full := must(kernel(t, d, "spin").Resident(256, 0))(t)
	source, bulk, data := own(d.Alloc(8))(t), own(d.Alloc(6<<20))(t), noise(6, 3<<20)
	require.NoError(t, source.Write(released))
	write := func(flag gpu.Span) error { return flag.Write(released) }
	for name, c := range map[string]struct {
		blocks  int
		stream  gpu.Stream
		release func(gpu.Span) error
	}{
		"Write":                     {full, own(d.NewStream())(t), write},
		"Write past default stream": {full, d.Stream(0), write},
		"CopyFrom":                  {full, own(d.NewStream())(t), func(flag gpu.Span) error { return flag.CopyFrom(source.Span) }},
		"Fill":                      {1, own(d.NewStream())(t), func(flag gpu.Span) error { return flag.Fill(released[0]) }},
	} {
		t.Run(name, func(t *testing.T) {
			empty := kernel(t, d, "empty")
			s := spin(t, c.stream, cuda.Launch{Blocks: c.blocks, Threads: 256, Chain: own(inner(d).NewEvent())(t)})
			// Work queued behind the spinner is what blocks a hardware queue.
			require.NoError(t, empty.Launch(gpu.Launch{Blocks: 1, Threads: 1, Stream: c.stream}, nil))
			for n := 1; n <= len(data); n *= 8 { // the driver copies each size in its own way
				require.NoError(t, bulk.Write(data[:n]))
				require.NoError(t, bulk.Slice(3<<20, n).CopyFrom(bulk.Slice(0, n)))
				requireHolds(t, data[:n], bulk.Slice(3<<20, n))
			}
			require.NoError(t, c.release(s.flag))
			s.requireReleased(t)
		})
	}
}

// eachIsolated runs a test with n bytes of each kind of memory, and its isolated copier.
func eachIsolated(t *testing.T, d *gpu.Device, n int, test func(*testing.T, *gpu.Memory, cuda.Copier)) {
	for name, alloc := range map[string]func(int) (*gpu.Memory, error){"cuMemMap": d.AllocShared, "cuMemAlloc": d.Alloc} {
		t.Run(name, func(t *testing.T) {
			m := own(alloc(n))(t)
			copier := must(cudaspan.Of(m.Span).Isolate())(t)
			defer copier.Wait()
			test(t, m, copier)
		})
	}
}

func TestIsolatedCopiesPassWhatTheProgramDoes(t *testing.T) {
	eachIsolated(t, gputest.Require(t), 3<<20, testObstructions)
}

// Each obstruction stops the primary context's copies until the kernel ends.
func testObstructions(t *testing.T, bulk *gpu.Memory, copier cuda.Copier) {
	d := bulk.Device
	pinned, data, empty := own(d.AllocPinned(1<<20))(t), noise(7, 2<<20), kernel(t, d, "empty")
	plain, streams := own(d.Alloc(2<<20))(t), make([]gpu.Stream, 40)
	for i := range streams {
		streams[i] = own(d.NewStream())(t)
	}
	spare, host := own(d.Alloc(4<<20))(t), gpu.Span{Device: d, Ptr: pinned.Ptr(), Len: 1 << 20}
	sparePinned := own(d.AllocPinned(4 << 20))(t)
	for name, obstruct := range map[string]func(spinning gpu.Stream) error{
		"free":        func(gpu.Stream) error { return spare.Close() },
		"free pinned": func(gpu.Stream) error { return sparePinned.Close() },
		"load": func(gpu.Stream) error {
			module, err := d.Load(bytes.Clone(ptx))
			if err == nil {
				_, err = module.Kernel("empty")
			}
			return err
		},
		"many streams": func(spinning gpu.Stream) (err error) {
			for _, s := range streams {
				err = errors.Join(err, foreign.Follow(s, spinning), empty.Launch(gpu.Launch{Blocks: 1, Threads: 1, Stream: s}, nil),
					s.CopyAsync(plain.Span, host), s.CopyAsync(host, plain.Slice(0, host.Len)))
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, obstructed := spin(t, own(d.NewStream())(t), cuda.Launch{Blocks: 1, Threads: 1}), make(chan error, 1)
			go func() { obstructed <- obstruct(s.stream) }()
			time.Sleep(50 * time.Millisecond) // Nothing shows when the driver has begun to wait.
			for n := 1; n <= len(data); n *= 8 {
				got, place := make([]byte, n), cudaspan.Of(bulk.Slice(n%7, n))
				require.NoError(t, errors.Join(copier.Write(place, data[len(data)-n:]), copier.Read(got, place)))
				require.True(t, bytes.Equal(data[len(data)-n:], got), "%d bytes", n)
			}
			require.NoError(t, copier.ReplaceWord(cudaspan.Of(s.flag), 0, binary.LittleEndian.Uint64(released)))
			s.requireReleased(t)
			require.NoError(t, <-obstructed)
			copier.Wait()
			for _, s := range streams {
				require.NoError(t, s.Sync())
			}
		})
	}
}

func TestIsolatedWritesChangeOnlyTheirBytes(t *testing.T) {
	onBoth(t, func(t *testing.T, d *gpu.Device) {
		const size = 1<<20 + 100
		eachIsolated(t, d, size, func(t *testing.T, m *gpu.Memory, copier cuda.Copier) {
			want := noise(1, size)
			require.NoError(t, m.Write(want))
			for i, n := range []int{1, 2, 3, 8, 61, 4096, 64<<10 - 2, 64<<10 - 1, 64 << 10, 1<<20 + 1, 1<<20 + 7} {
				data := noise(byte(2+i), n)
				copy(want[9+i:], data)
				require.NoError(t, copier.Write(cudaspan.Of(m.Slice(9+i, n)), data))
				requireHolds(t, want, m.Span)
			}
			for _, value := range []uint64{1<<32 - 2, 1<<32 - 1, 1 << 32} {
				require.NoError(t, copier.ReplaceWord(cudaspan.Of(m.Slice(8, 8)), binary.LittleEndian.Uint64(want[8:]), value))
				binary.LittleEndian.PutUint64(want[8:], value)
				requireHolds(t, want, m.Span)
			}
		})
	})
}

func TestReadThatIsHeldUpIsLeftBehind(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	want := noise(1, 1<<20+257)
	m := own(must(gpu.Select("", 0))(t).Alloc(len(want)))(t)
	copier, got := must(cudaspan.Of(m.Span).Isolate())(t), noise(2, len(want))
	objects := gputest.Objects()
	end := gputest.HoldUp()
	require.NoError(t, errors.Join(copier.Write(cudaspan.Of(m.Span), want), copier.Read(got, cudaspan.Of(m.Span))))
	require.True(t, bytes.Equal(want, got))
	clear(got)

	waited := ranktest.Go(func() error { copier.Wait(); return nil })
	waited.RequireBlocked(t)
	end()
	require.NoError(t, waited.Next(t))
	require.True(t, bytes.Equal(make([]byte, len(got)), got), "the late copy must not reach the caller's buffer")
	require.Equal(t, objects, gputest.Objects(), "no graph may be left")

	var err error
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		err = errors.Join(err, copier.Write(cudaspan.Of(m.Span), want[:9]), copier.Read(got[:9], cudaspan.Of(m.Span)))
	}))
	require.NoError(t, err)
	require.Equal(t, want[:9], got[:9])
}

func TestCallsDuringAnotherThreadsCapture(t *testing.T) {
	d := gputest.Require(t)
	m, e, s, got := own(d.Alloc(8))(t), own(inner(d).NewEvent())(t), own(d.NewStream())(t), make([]byte, 8)
	require.NoError(t, launch(kernel(t, d, "empty"), s, cuda.Launch{Blocks: 1, Threads: 1, Chain: e}, nil))
	require.NoError(t, foreign.Capture(own(d.NewStream())(t), func() {
		var other sync.WaitGroup
		other.Go(func() {
			_, err := e.Done()
			assert.NoError(t, errors.Join(err, m.Write(released), m.Read(got), s.Sync()))
		})
		other.Wait()
	}))
	assert.Equal(t, released, got)
}

func TestHotCallsAllocateNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, d *gpu.Device) {
		m, e := own(d.Alloc(8))(t), own(inner(d).NewEvent())(t)
		var err error
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			var word [8]byte
			_, doneErr := e.Done()
			err = errors.Join(err, doneErr, d.Check(m.Ptr, 8), m.Write(word[:]), m.Read(word[:]), m.Fill(1),
				m.Slice(0, 4).CopyFrom(m.Slice(4, 4)))
		}))
		require.NoError(t, err)
	})
	t.Run("launch", func(t *testing.T) {
		d := gputest.Require(t)
		k, m, e, s := kernel(t, d, "stamp"), own(d.Alloc(4))(t), own(inner(d).NewEvent())(t), own(d.NewStream())(t)
		var err error
		assert.Zero(t, testing.AllocsPerRun(100, func() {
			arg := stampArg{m.Ptr, 1}
			err = errors.Join(err, launch(k, s, cuda.Launch{Blocks: 1, Threads: 1, Chain: e}, gpu.Arg(&arg)))
		}))
		require.NoError(t, errors.Join(err, s.Sync()))
	})
}

func BenchmarkCalls(b *testing.B) {
	d := gputest.Require(b)
	k, m, e, s := kernel(b, d, "empty"), own(d.Alloc(2<<20))(b), own(inner(d).NewEvent())(b), own(d.NewStream())(b)
	data := noise(0, 1<<20)
	for _, c := range []struct {
		name string
		call func() error
	}{
		{"Check", func() error { return d.Check(m.Ptr, m.Len) }},
		{"Done", func() error { _, err := e.Done(); return err }},
		{"Write8", func() error { return m.Write(data[:8]) }},
		{"Write1MiB", func() error { return m.Write(data) }},
		{"CopyFrom1MiB", func() error { return m.CopyFrom(m.Slice(1<<20, 1<<20)) }},
		{"Launch", func() error { return k.Launch(gpu.Launch{Blocks: 1, Threads: 1, Stream: s}, nil) }},
		{"LaunchWithEvents", func() error { return launch(k, s, cuda.Launch{Blocks: 1, Threads: 1, Chain: e}, nil) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := c.call(); err != nil {
					b.Fatal(err)
				}
			}
			require.NoError(b, s.Sync())
		})
	}
}
