package ibchan_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/testutil/gputest"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
	"github.com/ibchan/ibchan/trace"
)

// gated is a rank on the stand-in driver whose kernels run until the test opens their gates.
type gated struct {
	ranktest.Rank
	t *testing.T
}

func newGated(t *testing.T) gated {
	comms, err := ibchan.Local(t.Context(), 1, ranktest.GPUNVL.Config(small))
	require.NoError(t, err)
	stream, err := comms[0].Device().NewStream()
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = comms[0].Close() // A test may have closed it with a kernel running.
		require.NoError(t, stream.Close())
	})
	return gated{ranktest.Rank{Comm: comms[0], Stream: stream}, t}
}

func (g gated) launch(gate byte) error {
	g.t.Cleanup(func() { gputest.OpenGate(gate) })
	l := gpu.Launch{Blocks: 1, Threads: 32, SharedBytes: 200 << 10, Stream: g.Stream}
	return g.Launch(gputest.Gate(g.t, g.Device()), l, []byte{gate})
}

// stayBusy follows the kernel at a gate with others, each of which lasts until the next has been launched, or else for 100 ms.
func (g gated) stayBusy(gate byte) (stop func()) {
	ctx, cancel := context.WithCancel(g.t.Context())
	launches := ranktest.Go(func() (err error) {
		for ; ctx.Err() == nil && err == nil; gate ^= 1 {
			end := time.AfterFunc(100*time.Millisecond, func() { gputest.OpenGate(gate) })
			time.Sleep(10 * time.Millisecond)
			err = g.launch(gate ^ 1)
			end.Stop()
			gputest.OpenGate(gate)
		}
		return err
	})
	return func() {
		cancel()
		require.NoError(g.t, launches.Next(g.t))
	}
}

func freeBytes(t *testing.T, d *gpu.Device) int {
	n, err := d.FreeBytes()
	require.NoError(t, err)
	return n
}

// makeCopyContext makes the context for the tcp NIC's copies, which lasts as long as the process and so is no leak.
func makeCopyContext(t *testing.T, d *gpu.Device) {
	memory, err := (*cuda.Device)(d).AllocMapped(1)
	require.NoError(t, err)
	_, err = memory.Isolate()
	require.NoError(t, err)
	require.NoError(t, memory.Close())
}

// requireFreedBy checks that span is allocated until end has been called, and not for long after.
func requireFreedBy(t *testing.T, span gpu.Span, end func()) {
	t.Helper()
	freed := func() bool { return span.Device.Check(span.Ptr, span.Len) != nil }
	require.Never(t, freed, 50*time.Millisecond, time.Millisecond)
	end()
	require.Eventually(t, freed, 10*time.Second, time.Millisecond)
}

func TestWindowIsFreedBehindOnlyTheKernelsBeforeItsClose(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	g := newGated(t)
	var spans []gpu.Span
	for gate := range byte(3) {
		w, err := g.NewWindow(t.Context(), 100)
		require.NoError(t, err)
		spans = append(spans, w.Span())
		require.NoError(t, errors.Join(g.launch(gate), w.Close()))
	}
	for gate, span := range spans {
		requireFreedBy(t, span, func() { gputest.OpenGate(byte(gate)) })
	}
	require.Zero(t, gputest.Blocked())

	require.NoError(t, g.launch(3))
	require.ErrorIs(t, g.Close(), ibchan.ErrAborted, "with a kernel running")
}

func TestBusyProcessDoesNotGrowWithClosedCommunicators(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	for _, path := range []ranktest.Path{ranktest.GPUNVL, ranktest.GPUTCP} {
		busy := newGated(t)
		makeCopyContext(t, busy.Device())
		idleObjects, idleBytes := gputest.Objects(), freeBytes(t, busy.Device())
		require.NoError(t, busy.launch(0))
		var objects []int
		for range 3 {
			t.Run(path.Name, func(t *testing.T) {
				ranks := mustConnect(t, byExchange(t, 2, path.Config(small)))
				ranktest.Windows(t, ranks, 4<<20)
				require.NoError(t, errOf(ranks[0].Alloc(4<<20)))
			})
			require.Greater(t, freeBytes(t, busy.Device()), idleBytes-64<<10)
			objects = append(objects, gputest.Objects())
		}
		require.Equal(t, objects[0], objects[2])
		require.Zero(t, gputest.Blocked())

		gputest.OpenGate(0)
		require.Eventually(t, func() bool { return freeBytes(t, busy.Device()) == idleBytes }, 10*time.Second, time.Millisecond)
		require.Eventually(t, func() bool { return gputest.Objects() <= idleObjects+1 }, 10*time.Second, time.Millisecond, "all but the gate's module")
	}
}

func TestBusyProcessReusesTablesOfGrowingSizes(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	require.NoError(t, newGated(t).launch(0))
	profiled := ranktest.GPUNVL.Config(small)
	profiled.Profiler = new(trace.Recorder)
	var objects []int
	for i := range 20 {
		t.Run("job", func(t *testing.T) {
			require.NoError(t, errOf(newGated(t).Alloc(100_000+i)))
			// The stand-in runs no kernels, so the profiler closes its clock at once.
			require.ErrorContains(t, errOf(ibchan.Local(t.Context(), 1, profiled)), "read the GPU's clock")
		})
		objects = append(objects, gputest.Objects())
	}
	require.Equal(t, objects[0], objects[19])
	require.Zero(t, gputest.Blocked())
}

func TestBusyProcessKeepsFewClosedIBGDAQueues(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	// The stand-in runs no kernels, so a job registers its queues and then fails.
	job := func(ctx context.Context) (registered int, err error) {
		_, err = ibchan.Local(ctx, 2, ranktest.GPUGDASim.Config(single))
		registered, _ = gputest.Registrations()
		return registered, err
	}
	busy := newGated(t)
	require.NoError(t, busy.launch(0))
	var most int
	for range cuda.MaxBacklog / 2 {
		registered, err := job(t.Context())
		require.ErrorContains(t, err, "the first round trip")
		require.Greater(t, registered, most)
		most = registered
	}
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	registered, err := job(ctx)
	require.ErrorContains(t, err, "waiting for the process's kernels to end")
	require.Equal(t, most, registered, "behind a kernel that does not end")

	stop := busy.stayBusy(0)
	bounded, release := context.WithTimeout(t.Context(), 10*time.Second)
	defer release()
	registered, err = job(bounded)
	stop()
	require.ErrorContains(t, err, "the first round trip")
	require.Less(t, registered, most)
	require.Zero(t, gputest.Blocked())
}

func TestProcessThatIsNeverIdleStillFrees(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	g := newGated(t)
	memory := allocated(t, g.Device().Alloc, 100)
	var held ibchan.Hold
	require.NoError(t, errors.Join(held.Add(g.Comm, ibchan.GPU[byte](memory.Ptr, memory.Len)), memory.Close(), g.launch(0)))
	held.Release()
	var stop func()
	requireFreedBy(t, memory.Span, func() { stop = g.stayBusy(0) })
	stop()
	require.Zero(t, gputest.Blocked())
}

func TestMemoryThatIsClosedUnderACallOutlastsItsKernel(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	g := newGated(t)
	memory := allocated(t, g.Device().AllocShared, 100)
	buffer := ibchan.GPU[byte](memory.Ptr, memory.Len)
	var held ibchan.Hold
	require.NoError(t, errors.Join(held.Add(g.Comm, buffer), memory.Close(), g.launch(0)))
	held.Release()
	require.ErrorContains(t, held.Add(g.Comm, buffer), "closed")
	held.Release()
	require.NoError(t, g.launch(1))
	requireFreedBy(t, memory.Span, func() { gputest.OpenGate(0) })
}

func TestRegisteredMemoryThatIsClosedFirstOutlastsItsWindow(t *testing.T) {
	if !gputest.StandIn(t, gputest.Topology{Devices: 1}) {
		return
	}
	g := newGated(t)
	memory := allocated(t, g.Device().AllocShared, 100)
	w, err := g.Register(t.Context(), memory)
	require.NoError(t, errors.Join(err, memory.Close()))
	require.NoError(t, w.Span().Write([]byte("kept")))
	requireFreedBy(t, memory.Span, func() { require.NoError(t, w.Close()) })

	memory = allocated(t, g.Device().AllocShared, 100)
	g.Abort(nil)
	require.ErrorIs(t, errOf(g.Register(t.Context(), memory)), ibchan.ErrAborted)
	requireFreedBy(t, memory.Span, func() { require.NoError(t, memory.Close()) })
}
