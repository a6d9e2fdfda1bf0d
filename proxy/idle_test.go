package proxy_test

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

// goroutines counts those that the named function of the package started.
func goroutines(creator string) int {
	stacks := make([]byte, 1<<20)
	return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "created by github.com/ibchan/ibchan/proxy."+creator)
}

func TestParkedPoolsWakeForAPost(t *testing.T) {
	eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
		a, b := newPair(t, fabric)
		l := connect(a, b, proxy.QueueConfig{Depth: 1})
		before, target := a.settle(), b.settle()
		l.post(put{add: 1})
		l.flush()
		assert.EqualValues(t, 1, b.counter(0))
		assert.Greater(t, a.settle().Parks, before.Parks)
		assert.Equal(t, target, b.Stats(), "the target's pool takes no part")
	})
}

func TestParksWithRequestsOutstanding(t *testing.T) {
	fabric := sim.New(sim.Config{MaxMessage: 8})
	a, b := newPair(t, fabric)
	l := connect(a, b, proxy.QueueConfig{Depth: 2, Kernel: true})
	resume := fabric.Stall(1)
	// Neither a full queue pair nor the descriptor behind it may alarm the slow poller.
	l.post(put{bytes: 8000, add: 1})
	l.post(put{add: 1})
	await(t, "a post", func() bool { return a.Stats().Posts > 0 })
	assert.Less(t, a.settle().Requests, uint64(1000))
	resume()
	l.flush()
	assert.EqualValues(t, 2, b.counter(0))
}

func TestPostWhileParkingIsNotLost(t *testing.T) {
	rec := &recorder{Fabric: sim.New(sim.Config{})}
	a, b := newPair(t, rec)
	l := connect(a, b, proxy.QueueConfig{Depth: 1})
	a.settle()
	late := func() { l.post(put{add: 1}) } // after the worker's last look at the queue
	rec.onArm.Store(&late)
	a.Wake()
	await(t, "the signal", func() bool { return b.counter(0) == 1 })
}

func TestPostsAroundTheTimeOfParking(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, procs := range []int{1, 2} {
		runtime.GOMAXPROCS(procs)
		eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
			a, b := newPair(t, fabric)
			l := connect(a, b, proxy.QueueConfig{Depth: 1})
			for i := range 100 {
				pause, start := 190*time.Microsecond+rand.N(20*time.Microsecond), time.Now()
				await(t, "the pause", func() bool { return a.Parked() || i%2 == 0 && time.Since(start) > pause })
				l.post(put{add: 1})
				l.flush()
			}
			assert.EqualValues(t, 100, b.counter(0))
		})
	}
}

func TestHelpLeavesAParkedWorkerArmed(t *testing.T) {
	rec := &recorder{Fabric: sim.New(sim.Config{})}
	a, b := newPair(t, rec)
	connect(a, b, proxy.QueueConfig{Depth: 1})
	want := a.settle()
	for range 4 { // as a sleepy waiter does between naps
		a.Help()
		assert.True(t, rec.armed.Load())
		want.Polls++
	}
	assert.Equal(t, want, a.settle())

	await(t, "a spinning helper to wake the worker", func() bool {
		for range 100 {
			a.Help()
		}
		return a.Stats().Parks > want.Parks
	})
	a.settle()
	assert.True(t, rec.armed.Load())
}

// In the next tests a kernel writes a queue that is not marked as a kernel's, so that the slow poller cannot hide a
// missed wake-up.

func TestWakeFindsAKernelsPost(t *testing.T) {
	a, b := newPair(t, sim.New(sim.Config{}))
	l := connect(a, b, proxy.QueueConfig{Depth: 1})
	a.settle()
	d := l.descriptor(put{add: 1})
	require.True(t, l.kernel().TryPost(&d))
	assert.Zero(t, a.settle().Descriptors)
	assert.False(t, l.Idle())
	a.Wake()
	await(t, "an idle queue", l.Idle)
	assert.EqualValues(t, 1, b.counter(0))
}

func TestOneMorePassAfterBusy(t *testing.T) {
	var last atomic.Pointer[func()]
	fabric := sim.New(sim.Config{})
	a := newRank(t, fabric, 0, proxy.Config{Busy: func() bool {
		if post := last.Swap(nil); post != nil {
			(*post)()
		}
		return false
	}})
	b := newRank(t, fabric, 1, proxy.Config{})
	l := connect(a, b, proxy.QueueConfig{Depth: 1})
	k, d := l.kernel(), l.descriptor(put{add: 1})
	post := func() { k.TryPost(&d) }
	last.Store(&post)
	await(t, "Busy to be asked", func() bool { a.Wake(); time.Sleep(time.Millisecond); return last.Load() == nil })
	await(t, "the signal", func() bool { return b.counter(0) == 1 })
}

func TestBusyDelaysParkingButNotForEver(t *testing.T) {
	fabric := sim.New(sim.Config{})
	a := newRank(t, fabric, 0, proxy.Config{Busy: func() bool { return true }})
	start := time.Now()
	connect(a, newRank(t, fabric, 1, proxy.Config{}), proxy.QueueConfig{Depth: 1})
	await(t, "a park", func() bool { return a.Stats().Parks > 0 })
	assert.GreaterOrEqual(t, time.Since(start), 100*time.Millisecond)
	a.settle()
}

// With processors to spare, a worker for kernels parks in its thread, where only a futex can wake it.
func TestWorkerForKernelsWakesInItsThread(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	inFutex := func() bool {
		stacks := make([]byte, 1<<20)
		return bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("wait.SleepWhile"))
	}
	eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
		a := newRank(t, fabric, 0, proxy.Config{Busy: func() bool { return false }, Tight: true})
		b := newRank(t, fabric, 1, proxy.Config{})
		l := connect(a, b, proxy.QueueConfig{Depth: 2})
		for i := range 20 {
			await(t, "the worker to park", inFutex)
			l.post(put{add: 1})
			await(t, "the completion", l.Idle)
			assert.EqualValues(t, i+1, b.counter(0))
		}
		await(t, "the worker to park", inFutex)
		require.NoError(t, a.Close())
		assert.False(t, inFutex())
	})
}

func TestSlowPollerFindsAKernelsPosts(t *testing.T) {
	eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
		a, b := newPair(t, fabric)
		scramble(a.data)
		l := connect(a, b, proxy.QueueConfig{Depth: 3, Origin: 1<<32 - 2, Kernel: true})
		l.post(put{add: 1}) // the host's turn, at set-up
		k := l.kernel()
		for i := range 30 {
			if i%10 == 0 {
				a.settle()
			}
			d := l.descriptor(put{src: 64 * i, dst: 64 * i, bytes: 64, add: 1})
			await(t, "room", func() bool { return k.TryPost(&d) })
		}
		await(t, "an idle queue", l.Idle)
		assert.EqualValues(t, 1<<32+29, k.completed())
		assert.EqualValues(t, 31, b.counter(0))
		assert.Equal(t, a.data[:64*30], b.data[:64*30])
	})
}

func TestGoroutinesExistOnlyWhileNeeded(t *testing.T) {
	expect := func(workers, pollers int) {
		await(t, "the number of goroutines", func() bool {
			return goroutines("(*worker).start") == workers && goroutines("(*slowPoller).add") == pollers
		})
	}
	fabric := sim.New(sim.Config{})
	a, b := newRank(t, fabric, 0, proxy.Config{Workers: 8}), newRank(t, fabric, 1, proxy.Config{})
	expect(0, 0)
	connect(a, b, proxy.QueueConfig{Depth: 1})
	expect(2, 0)
	connect(a, b, proxy.QueueConfig{Depth: 1, Kernel: true})
	connect(a, b, proxy.QueueConfig{Depth: 1, Kernel: true, Worker: 1})
	connect(b, a, proxy.QueueConfig{Depth: 1, Kernel: true})
	expect(3, 1)
	require.NoError(t, a.Close())
	expect(1, 1)
	require.NoError(t, b.Close())
	expect(0, 0)
}

func TestSlowPollerSlowsDownUntilAWorkerRuns(t *testing.T) {
	fabric := sim.New(sim.Config{})
	a := newRank(t, fabric, 0, proxy.Config{})
	var looks atomic.Uint64 // Counting a look makes the watch due again.
	looks.Store(1)
	a.Watch(0, &looks, func() bool { looks.Add(1); return false })
	// A loaded host only makes these fewer.
	looksIn := func(d time.Duration) uint64 {
		before := looks.Load()
		time.Sleep(d)
		return looks.Load() - before
	}
	a.settle()
	time.Sleep(time.Second)
	assert.LessOrEqual(t, looksIn(200*time.Millisecond), uint64(12), "a look every 25 ms")
	await(t, "a look every 5 ms", func() bool {
		a.Wake()
		a.settle()
		return looksIn(100*time.Millisecond) > 10
	})
}
