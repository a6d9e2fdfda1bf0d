package ibgda_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/ibgda"
	"github.com/ibchan/ibchan/internal/wait"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 30 * time.Second

// A rig is a model NIC whose queues signal a counter of its own.
type rig struct {
	t      *testing.T
	fabric *sim.Fabric
	nic    ib.DirectNIC
	region ib.Region
}

func offHeap(t *testing.T, n int) []byte {
	b, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(b)) })
	return b
}

func newRig(t *testing.T) *rig {
	if err := ibgda.Check(); err != nil {
		t.Skip("no IBGDA: ", err)
	}
	r, words := &rig{t: t, fabric: sim.New(sim.Config{})}, offHeap(t, 16)
	nics, err := mlx5.NewModel(r.fabric).Open(t.Context(), ib.Member{})
	require.NoError(t, err)
	r.nic = nics[0].(ib.DirectNIC)
	t.Cleanup(func() { require.NoError(t, r.nic.Close()) })
	r.region, err = r.nic.Register(ib.Buffer{Host: words}, ib.RemoteWrite|ib.RemoteAtomic)
	require.NoError(t, err)
	return r
}

func (r *rig) config(depth int) ibgda.Config {
	return ibgda.Config{
		Lanes: []ib.DirectNIC{r.nic}, Sink: r.region.Addr() + 8, SinkKeys: []uint32{uint32(r.region.LocalKey())}, Depth: depth,
		Head: offHeap(r.t, ibgda.HeadBytes(1)), State: abi.Addr(offHeap(r.t, ibgda.StateBytes(1, depth))),
		Map:         func(memory []byte) (uint64, error) { return abi.Addr(memory), nil },
		MapDoorbell: func(queues ib.DirectQueues) (uint64, error) { return abi.Addr(queues.Doorbell), nil },
	}
}

func (r *rig) connect(cfg ibgda.Config) (*ibgda.Queue, *abi.QueueHead) {
	q, err := ibgda.NewQueue(cfg)
	require.NoError(r.t, err)
	copy(abi.Bytes(cfg.State, len(q.State())), q.State())
	far, err := ibgda.NewQueue(r.config(1))
	require.NoError(r.t, err)
	require.NoError(r.t, errors.Join(q.Connect(r.t.Context(), far.Addresses()), far.Connect(r.t.Context(), q.Addresses())))
	return q, abi.At[abi.QueueHead](abi.Addr(cfg.Head))
}

func (r *rig) signal() *abi.Descriptor {
	return &abi.Descriptor{Signal: r.region.Addr(), SignalKey: uint32(r.region.RemoteKey()), Add: 1}
}

func (r *rig) signals() uint64 { return abi.Counter(r.region.Addr()).Load() }

// An oddNIC reports queues other than those that it made.
type oddNIC struct {
	ib.DirectNIC
	change func(*ib.DirectQueues)
}

type oddQP struct {
	ib.DirectQP
	queues ib.DirectQueues
}

func (q oddQP) Queues() ib.DirectQueues { return q.queues }

func (n oddNIC) NewDirectQP(depth int) (ib.DirectQP, error) {
	qp, err := n.DirectNIC.NewDirectQP(depth)
	if err != nil {
		return nil, err
	}
	queues := qp.Queues()
	n.change(&queues)
	return oddQP{qp, queues}, nil
}

func TestRingsThatCannotBeDrivenAreRefused(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct {
		text   string
		change func(*ib.DirectQueues)
	}{
		{"requests have 64 bytes and its completions 128", func(r *ib.DirectQueues) { r.CQEBytes = 128 }},
		{"requests have 128 bytes and its completions 64", func(r *ib.DirectQueues) { r.WQEBytes = 128 }},
		{"asked for 8 entries, it made queues of 4 and 16", func(r *ib.DirectQueues) { r.WQEs = r.WQEs[:4*64] }},
		{"asked for 8 entries, it made queues of 8 and 4", func(r *ib.DirectQueues) { r.CQEs = r.CQEs[:4*64] }},
		{"queues of 12 and 16", func(r *ib.DirectQueues) { r.WQEs = make([]byte, 12*64) }},
		{"queues of 8 and 12", func(r *ib.DirectQueues) { r.CQEs = r.CQEs[:12*64] }},
		{"queues of 8 and 32768", func(r *ib.DirectQueues) { r.CQEs = make([]byte, 32768*64) }},
		{"no doorbell", func(r *ib.DirectQueues) { r.Doorbell = nil }},
		{"no records", func(r *ib.DirectQueues) { r.SendRecord = nil }},
		{"no records", func(r *ib.DirectQueues) { r.CQRecord = nil }},
	} {
		cfg := r.config(4)
		cfg.Lanes[0] = oddNIC{r.nic, c.change}
		_, err := ibgda.NewQueue(cfg)
		require.ErrorContains(t, err, c.text)
		require.ErrorContains(t, err, "sim0")
	}
}

func TestEveryMappingCanBeRefused(t *testing.T) {
	r, cause := newRig(t), errors.New("no room in the GPU's page tables")
	for refused := range 4 { // both queues, and both records
		cfg, calls := r.config(4), 0
		cfg.Map = func(memory []byte) (uint64, error) {
			if calls++; calls == refused+1 {
				return 0, cause
			}
			return abi.Addr(memory), nil
		}
		_, err := ibgda.NewQueue(cfg)
		require.ErrorIs(t, err, cause)
	}
}

func TestDeepestQueueFills(t *testing.T) {
	r := newRig(t)
	q, _ := r.connect(r.config(ibgda.MaxDepth))
	resume := r.fabric.Stall(0)
	for n := range uint64(ibgda.MaxDepth) {
		d := r.signal()
		d.Local, d.Remote, d.RemoteKey, d.Bytes = d.Signal+8, d.Signal+8, d.SignalKey, 8
		q.Post(d, n, n)
	}
	require.False(t, q.Idle())
	resume()
	require.True(t, wait.Until(patience, q.Idle))
	require.EqualValues(t, ibgda.MaxDepth, r.signals())
}

// The same WQE is posted again at once, and again behind later ones, as after a failover.
func TestRepeatedSignalLeavesTheCounterRight(t *testing.T) {
	const first, step = 1<<64 - 4, 3
	r := newRig(t)
	abi.Counter(r.region.Addr()).Store(first)
	q, _ := r.connect(r.config(8))
	d := r.signal()
	d.Add = step
	for n, c := range []struct{ old, want uint64 }{{first, first + step}, {first, first + step}, {first + step, 2}, {2, 5}, {first, 5}, {2, 5}} {
		q.Post(d, c.old, uint64(n))
		require.True(t, wait.Until(patience, q.Idle))
		require.Equal(t, c.want, r.signals(), "after request %d", n)
	}
}

// The send record has 16 bits, so here it is as it was when the queue was last idle.
func TestQueueIsNotIdleAWholeLapLater(t *testing.T) {
	const depth, lap = 64, 1 << 16
	r := newRig(t)
	q, head := r.connect(r.config(depth))
	completed := func(want, posted uint64) {
		require.True(t, wait.Until(patience, func() bool { return q.Poll(posted) == nil && head.Completed >= want }))
	}
	q.Post(r.signal(), 0, 0)
	require.True(t, wait.Until(patience, q.Idle))
	for n := uint64(1); n < lap; n++ {
		if n%depth == 0 {
			completed(n, n)
		}
		q.Post(&abi.Descriptor{}, 0, n)
	}
	completed(lap, lap)

	resume := r.fabric.Stall(0)
	q.Post(r.signal(), 1, lap)
	require.False(t, q.Idle())
	resume()
	require.True(t, wait.Until(patience, q.Idle))
	require.EqualValues(t, 2, r.signals())
}

// Wherever in the queue the error falls, flushed requests lie on one side of it or both.
func TestInspectFindsTheCauseAmongFlushedRequests(t *testing.T) {
	const depth = 4
	r := newRig(t)
	for before := range uint64(4 * depth) {
		q, head := r.connect(r.config(depth))
		first := r.signals()
		for n := range before {
			q.Post(r.signal(), first+n, n)
			require.True(t, wait.Until(patience, func() bool { return q.Poll(n+1) == nil && head.Completed > n }))
		}
		r.fabric.Fail(0, 0, ib.RemoteAccessError)
		for n := range uint64(depth) {
			q.Post(r.signal(), first+before+n, before+n)
		}
		require.True(t, wait.Until(patience, func() bool { return q.Poll(before+depth) != nil }))
		idle, err := q.Inspect()
		require.False(t, idle)
		require.ErrorIs(t, err, ib.RemoteAccessError)
		require.Equal(t, before, head.Completed)
	}
}

func TestTendRingsOnceForAllThatIsNew(t *testing.T) {
	r := newRig(t)
	cfg := r.config(4)
	cfg.MapDoorbell = func(ib.DirectQueues) (uint64, error) { return 0, nil }
	q, _ := r.connect(cfg)
	require.True(t, q.Assisted())
	q.Post(r.signal(), 0, 0)
	q.Post(r.signal(), 1, 1)
	require.False(t, wait.Until(20*time.Millisecond, func() bool { return q.Idle() || r.signals() != 0 }), "before any doorbell")
	for _, want := range []int{1, 0} {
		rung, _, err := q.ServeRequests()
		require.NoError(t, err)
		require.Equal(t, want, rung)
	}
	require.True(t, wait.Until(patience, q.Idle))
	require.EqualValues(t, 2, r.signals())
}

func TestTendAnswersOnlyWhatAFlushCovered(t *testing.T) {
	r, cause := newRig(t), errors.New("the GPU is lost")
	var head *abi.QueueHead
	var q *ibgda.Queue
	cfg, calls := r.config(4), 0
	cfg.Flush = func() error {
		if calls++; calls == 3 {
			return cause
		}
		atomic.AddUint64(&head.FlushWanted, 1) // The kernel asks again meanwhile.
		return nil
	}
	q, head = r.connect(cfg)
	tend := func(wantCalls int, wantFlushed uint64) error {
		_, _, err := q.ServeRequests()
		require.Equal(t, wantCalls, calls)
		require.Equal(t, wantFlushed, head.Flushed)
		return err
	}
	require.NoError(t, tend(0, 0))
	head.FlushWanted = 1
	require.NoError(t, errors.Join(tend(1, 1), tend(2, 2)))
	require.ErrorIs(t, tend(3, 2), cause)
	require.NoError(t, tend(3, 2), "a failure is reported once")
}
