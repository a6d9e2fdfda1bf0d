package soft

import (
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestKeysAreFreshAndScattered(t *testing.T) {
	var table Table
	mem := ib.Buffer{Host: make([]byte, 8)}
	seen := map[ib.Key]bool{0: true}
	// Random keys would collide about ten times in this many.
	const regions = 150_000
	var last ib.Key
	near := 0
	for range regions {
		r, err := table.Register(mem, 0)
		require.NoError(t, err)
		seen[r.LocalKey()], seen[r.RemoteKey()] = true, true
		if r.RemoteKey()-last+1<<16 < 1<<17 {
			near++
		}
		last = r.RemoteKey()
		require.NoError(t, r.Close())
	}
	require.Equal(t, 2*regions+1, len(seen)) //nolint:testifylint // Len would print the map.
	require.Less(t, near, regions/1000)

	table.issued = math.MaxUint32 - 2
	_, err := table.Register(mem, 0)
	require.ErrorContains(t, err, "used up its keys")
}

func TestRegisterRefuses(t *testing.T) {
	var table Table
	for want, mem := range map[string]ib.Buffer{
		"empty":         {},
		"no device":     {GPU: gpu.Span{Ptr: 8, Len: 8}},
		"address space": {GPU: gpu.Span{Device: new(gpu.Device), Ptr: math.MaxUint64, Len: 8}},
		"access bits":   {Host: make([]byte, 8)},
	} {
		_, err := table.Register(mem, 0x80)
		require.ErrorContains(t, err, want)
	}
}

func TestKeysAreNotInterchangeable(t *testing.T) {
	var table Table
	r, err := table.Register(ib.Buffer{Host: make([]byte, 8)}, ib.RemoteWrite)
	require.NoError(t, err)
	_, status := table.Source(r.RemoteKey(), r.Addr(), 8)
	require.Equal(t, ib.LocalProtectionError, status)
	_, status = table.Target(r.LocalKey(), r.Addr(), 8)
	require.Equal(t, ib.RemoteAccessError, status)
}

func TestCloseWaitsForHolds(t *testing.T) {
	var table Table
	r, err := table.Register(ib.Buffer{Host: make([]byte, 8)}, 0)
	require.NoError(t, err)
	hold, status := table.Source(r.LocalKey(), r.Addr(), 8)
	require.Equal(t, ib.Success, status)

	var closed atomic.Int32
	go func() { assert.NoError(t, r.Close()); closed.Add(1) }()
	go func() { table.Close(); closed.Add(1) }()
	time.Sleep(20 * time.Millisecond)
	require.Zero(t, closed.Load())
	hold.Release()
	require.Eventually(t, func() bool { return closed.Load() == 2 }, 30*time.Second, time.Millisecond)
}

// idleEngine counts the times that the background has gone to sleep.
type idleEngine struct {
	CQ
	sleeps atomic.Int32
	wake   chan struct{}
}

func newIdleEngine(t *testing.T) *idleEngine {
	e := &idleEngine{wake: make(chan struct{}, 1)}
	e.Start(e)
	t.Cleanup(e.Stop)
	return e
}

func (e *idleEngine) Progress(bool) bool { return false }
func (e *idleEngine) Wake()              { e.wake <- struct{}{} }

func (e *idleEngine) Sleep() {
	e.sleeps.Add(1)
	e.Unlock()
	<-e.wake
}

func TestBackgroundSleepsUntilUsed(t *testing.T) {
	e := newIdleEngine(t)
	for sleeps := int32(1); sleeps <= 2; sleeps++ {
		require.Eventually(t, func() bool { return e.sleeps.Load() >= sleeps }, 30*time.Second, time.Millisecond)
		time.Sleep(10 * takeover)
		require.Equal(t, sleeps, e.sleeps.Load())
		e.Poll(nil)
	}
}

func TestQueueReportsInOrderAcrossTheWrap(t *testing.T) {
	e := newIdleEngine(t)
	var q Queue
	require.Error(t, q.Init(&e.CQ, 0))
	require.NoError(t, q.Init(&e.CQ, 4))
	const start = math.MaxUint32 - 1
	q.polled, q.reported, q.finished, q.posted = start, start, start, start
	var slots []int
	q.Open(func(slot int, _ *ib.WorkRequest) { slots = append(slots, slot) })
	require.ErrorContains(t, q.Post([]ib.WorkRequest{{Op: ib.Write}, {}}), "request 1 has the unknown opcode 0")
	require.NoError(t, q.Post([]ib.WorkRequest{{ID: 1, Op: ib.Write}, {ID: 2, Op: ib.Write, Signaled: true}, {ID: 3, Op: ib.Write}, {ID: 4, Op: ib.Write}}))
	require.Len(t, slots, 4)

	got := make([]ib.Completion, 4)
	for i, status := range []ib.Status{ib.Success, ib.RemoteAccessError, ib.Success, ib.Success} {
		require.Zero(t, e.Poll(got))
		e.Lock()
		q.Finish(slots[3-i], status)
		e.Unlock()
	}
	require.Equal(t, []ib.Completion{{ID: 2}, {ID: 3, Status: ib.RemoteAccessError}, {ID: 4, Status: ib.Flushed}}, got[:e.Poll(got)])
}
