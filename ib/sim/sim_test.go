package sim_test

import (
	"encoding/binary"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
)

// A rank's memory is a counter followed by a block of data.
const block = 64

type rank struct {
	tb     testing.TB
	nic    ib.NIC
	cq     ib.CQ
	mem    []byte
	region ib.Region
}

func newRank(tb testing.TB, fabric *sim.Fabric, number int) *rank {
	nics, err := fabric.Open(tb.Context(), ib.Member{Rank: number})
	require.NoError(tb, err)
	r := &rank{tb: tb, nic: nics[0], mem: make([]byte, 8+block)}
	var pinner runtime.Pinner
	pinner.Pin(&r.mem[0])
	tb.Cleanup(func() {
		assert.NoError(tb, r.nic.Close())
		pinner.Unpin()
	})
	r.cq, err = r.nic.NewCQ()
	require.NoError(tb, err)
	r.region, err = r.nic.Register(ib.Buffer{Host: r.mem}, ib.RemoteWrite|ib.RemoteAtomic)
	require.NoError(tb, err)
	return r
}

func (r *rank) newQP() ib.QP {
	qp, err := r.nic.NewQP(r.cq, 64)
	require.NoError(r.tb, err)
	return qp
}

func (r *rank) connect(peer *rank) ib.QP {
	near, far := r.newQP(), peer.newQP()
	require.NoError(r.tb, near.Connect(r.tb.Context(), far.Address()))
	require.NoError(r.tb, far.Connect(r.tb.Context(), near.Address()))
	return near
}

func (r *rank) write(to *rank) ib.WorkRequest {
	return ib.WorkRequest{
		Op: ib.Write, Length: block,
		Local: r.region.Addr() + 8, LocalKey: r.region.LocalKey(),
		Remote: to.region.Addr() + 8, RemoteKey: to.region.RemoteKey(),
	}
}

func (r *rank) signal(id uint64) ib.WorkRequest {
	return ib.WorkRequest{ID: id, Op: ib.FetchAdd, Signaled: true, Add: 1, Remote: r.region.Addr(), RemoteKey: r.region.RemoteKey()}
}

func (r *rank) counter() uint64 { return (*atomic.Uint64)(unsafe.Pointer(&r.mem[0])).Load() }

func (r *rank) post(qp ib.QP, requests ...ib.WorkRequest) { require.NoError(r.tb, qp.Post(requests)) }

func (r *rank) next() ib.Completion {
	var c [1]ib.Completion
	for start := time.Now(); r.cq.Poll(c[:]) == 0; runtime.Gosched() {
		require.Less(r.tb, time.Since(start), 30*time.Second)
	}
	return c[0]
}

func TestConfig(t *testing.T) {
	for want, fabric := range map[string]*sim.Fabric{
		"NICs":       sim.New(sim.Config{NICs: -1}),
		"MaxMessage": sim.New(sim.Config{MaxMessage: -1}),
		"MaxQPs":     sim.New(sim.Config{MaxQPs: -1}),
		"MaxDelay":   sim.New(sim.Config{MaxDelay: -1}),
		"sim.New":    {},
	} {
		_, err := fabric.Open(t.Context(), ib.Member{})
		require.ErrorContains(t, err, want)
	}

	require.Equal(t, ib.Info{Name: "sim0", MaxMessage: 1 << 30, GPUDirect: true, CompareSwap: true}, newRank(t, sim.New(sim.Config{}), 0).nic.Info())
	nics, err := sim.New(sim.Config{NICs: 2, MaxMessage: 9, NoGPUDirect: true}).Open(t.Context(), ib.Member{})
	require.NoError(t, err)
	require.Len(t, nics, 2)
	require.Equal(t, ib.Info{Name: "sim1", MaxMessage: 9, CompareSwap: true}, nics[1].Info())
}

func TestInfoForAGPU(t *testing.T) {
	host := ib.Member{GPU: new(gpu.Device)}
	nics, err := sim.New(sim.Config{MaxQPs: 7, BusWrites: true}).Open(t.Context(), host)
	require.NoError(t, err)
	assert.Equal(t, ib.Info{Name: "sim0", MaxMessage: 1 << 30, MaxQPs: 7, GPUDirect: true, BusWrites: true, CompareSwap: true}, nics[0].Info())

	nics, err = sim.New(sim.Config{NoGPUDirect: true}).Open(t.Context(), host)
	require.NoError(t, err)
	refused := nics[0].Info().Refused
	require.Len(t, refused, 1)
	assert.Equal(t, "gpudirect", refused[0].What)
	assert.Contains(t, refused[0].Reason, "NoGPUDirect")
}

func TestPortsOfOtherRails(t *testing.T) {
	fabric := sim.New(sim.Config{Rails: 2, NICs: 2})
	nics, err := fabric.Open(t.Context(), ib.Member{Ports: []string{"rail1/sim1", "rail0/sim0"}})
	require.NoError(t, err)
	require.Len(t, nics, 2)
	require.Equal(t, []string{"rail1/sim1", "rail1/sim1", "rail0/sim0", "sim0"},
		[]string{nics[0].Info().Port, nics[0].Info().Name, nics[1].Info().Port, nics[1].Info().Name})
	for _, name := range []string{"rail2/sim0", "rail0/sim2", "rail-1/sim0", "rail0/sim0x", "sim0", ""} {
		_, err := fabric.Open(t.Context(), ib.Member{Ports: []string{name}})
		require.ErrorContains(t, err, "there is no port \""+name)
	}
}

func TestOtherFabricIsRefused(t *testing.T) {
	a, b := newRank(t, sim.New(sim.Config{}), 0), newRank(t, sim.New(sim.Config{}), 1)
	require.ErrorContains(t, a.newQP().Connect(t.Context(), b.newQP().Address()), "another fabric or process")
}

func TestMaxQPs(t *testing.T) {
	fabric := sim.New(sim.Config{MaxQPs: 2})
	a, b := newRank(t, fabric, 0), newRank(t, fabric, 1)
	first := a.connect(b)
	a.connect(b)
	_, err := a.nic.NewQP(a.cq, 1)
	require.ErrorContains(t, err, "needs at least 3 queue pairs and the NIC's limit is 2")
	require.NoError(t, first.Close())
	a.newQP()
	require.Equal(t, 4, fabric.Stats().QPs)
	require.NoError(t, a.nic.Close())
	require.Equal(t, 2, fabric.Stats().QPs)
}

func TestStall(t *testing.T) {
	for _, config := range []sim.Config{{}, {Reorder: true}, {MaxDelay: time.Microsecond}} {
		fabric := sim.New(config)
		a, slow, fast := newRank(t, fabric, 0), newRank(t, fabric, 1), newRank(t, fabric, 2)
		resume, resumeAgain := fabric.Stall(1), fabric.Stall(1)
		a.post(a.connect(slow), slow.signal(1), slow.signal(2))
		toFast := a.connect(fast)
		resume()
		resume()
		for range 100 {
			a.post(toFast, fast.signal(3))
			require.Equal(t, ib.Completion{ID: 3}, a.next())
		}
		require.Zero(t, slow.counter())

		wake := make(chan struct{}, 1)
		a.cq.Arm(wake)
		time.Sleep(5 * time.Millisecond) // Long enough for the background to fall asleep.
		resumeAgain()
		select {
		case <-wake:
		case <-time.After(30 * time.Second):
			t.Fatal("resuming did not wake the sender")
		}
		require.Equal(t, []ib.Completion{{ID: 1}, {ID: 2}}, []ib.Completion{a.next(), a.next()})
		require.EqualValues(t, 100, fabric.Stats().Reordered)
	}
}

func TestFail(t *testing.T) {
	fabric := sim.New(sim.Config{})
	fabric.Fail(0, 1, ib.RemoteOperationError)
	a, b, c := newRank(t, fabric, 0), newRank(t, fabric, 1), newRank(t, fabric, 2)
	for _, pair := range [][2]*rank{{b, a}, {a, c}, {c, b}} {
		from, to := pair[0], pair[1]
		from.post(from.connect(to), to.signal(0))
		require.Zero(t, from.next())
	}
	a.post(a.connect(b), b.signal(1), b.signal(2))
	require.Equal(t, ib.Completion{ID: 1, Status: ib.RemoteOperationError}, a.next())
	require.Equal(t, ib.Completion{ID: 2, Status: ib.Flushed}, a.next())
	a.post(a.connect(b), b.signal(3))
	require.Equal(t, ib.Completion{ID: 3}, a.next())
	require.EqualValues(t, 2, b.counter())
}

// completionOrder posts to four queue pairs in turn.
func completionOrder(t *testing.T, config sim.Config) ([]uint64, sim.Stats) {
	fabric := sim.New(config)
	a, b := newRank(t, fabric, 0), newRank(t, fabric, 1)
	qps := []ib.QP{a.connect(b), a.connect(b), a.connect(b), a.connect(b)}
	ids := make([]uint64, 40)
	for i := range ids {
		a.post(qps[i%len(qps)], a.write(b), b.signal(uint64(i)))
	}
	for i := range ids {
		ids[i] = a.next().ID
	}
	require.NoError(t, a.nic.Close())
	return ids, fabric.Stats()
}

func TestStats(t *testing.T) {
	want := sim.Stats{Writes: 40, FetchAdds: 40, Bytes: 40 * block, QPs: 4}
	_, stats := completionOrder(t, sim.Config{})
	require.Equal(t, want, stats)
	for _, config := range []sim.Config{{Reorder: true}, {MaxDelay: 5 * time.Millisecond}} {
		_, stats = completionOrder(t, config)
		require.Positive(t, stats.Reordered)
		stats.Reordered = 0
		require.Equal(t, want, stats)
	}
}

func TestSeedDecidesTheOrder(t *testing.T) {
	order := func(seed uint64) []uint64 {
		ids, _ := completionOrder(t, sim.Config{Seed: seed, Reorder: true})
		return ids
	}
	// A pause in polling lets the background change the order, so allow retries.
	same := false
	for try := 0; try < 20 && !same; try++ {
		first, second := order(1), order(1)
		same = assert.ObjectsAreEqual(first, second)
	}
	require.True(t, same)
	require.NotEqual(t, order(1), order(2))
}

func TestMaxDelayTakesTime(t *testing.T) {
	fabric := sim.New(sim.Config{MaxDelay: 2 * time.Millisecond})
	a, b := newRank(t, fabric, 0), newRank(t, fabric, 1)
	qp, start := a.connect(b), time.Now()
	for range 20 {
		a.post(qp, b.signal(0))
		require.Zero(t, a.next())
	}
	require.Greater(t, time.Since(start), 5*time.Millisecond)
}

// Reorder must catch protocols that assume more than package ib promises.
func TestReorderExposesAssumptions(t *testing.T) {
	fabric := sim.New(sim.Config{Reorder: true})
	a, b := newRank(t, fabric, 0), newRank(t, fabric, 1)
	data, other := a.connect(b), a.connect(b)
	// The background may take over at any moment, so b's memory is read the safe
	// way: with the rank stalled and, by the Poll, no copy under way.
	ends := func() (first, last byte) {
		defer fabric.Stall(1)()
		a.cq.Poll(nil)
		return b.mem[8], b.mem[8+block-1]
	}
	var signalFirst, tailFirst, completionLate int
	for round := range uint64(200) {
		stamp := byte(round + 1)
		a.mem[8], a.mem[8+block-1] = stamp, stamp
		write := a.write(b)
		write.Signaled = true
		a.post(data, write)
		a.post(other, b.signal(1))
		signalled := false
		for pending := 2; pending > 0; {
			var c [2]ib.Completion
			pending -= a.cq.Poll(c[:])
			if b.counter() > round && pending == 2 {
				completionLate++
			}
			signalled = signalled || b.counter() > round
			first, last := ends()
			if signalled && first != stamp {
				signalFirst++
			}
			if last == stamp && first != stamp {
				tailFirst++
			}
		}
	}
	assert.Positive(t, signalFirst, "a signal never overtook data on another queue pair")
	assert.Positive(t, tailFirst, "a write never landed back to front")
	assert.Positive(t, completionLate, "a completion never came after its effect")
}

func BenchmarkWriteAndSignal(b *testing.B) {
	for name, config := range map[string]sim.Config{"quick": {}, "reorder": {Reorder: true}} {
		b.Run(name, func(b *testing.B) {
			fabric := sim.New(config)
			x, y := newRank(b, fabric, 0), newRank(b, fabric, 1)
			qp, requests := x.connect(y), []ib.WorkRequest{x.write(y), y.signal(0)}
			completions := make([]ib.Completion, 1)
			b.ReportAllocs()
			for b.Loop() {
				if err := qp.Post(requests); err != nil {
					b.Fatal(err)
				}
				for n := 0; n == 0; {
					n = x.cq.Poll(completions)
				}
			}
			require.EqualValues(b, b.N, binary.NativeEndian.Uint64(y.mem))
		})
	}
}

func TestRepeatAtomics(t *testing.T) {
	fabric := sim.New(sim.Config{RepeatAtomics: true})
	a, b := newRank(t, fabric, 0), newRank(t, fabric, 1)
	qp := a.connect(b)
	for _, want := range []uint64{2, 5} {
		a.post(qp, b.signal(0))
		var done [1]ib.Completion
		require.Eventually(t, func() bool { return a.cq.Poll(done[:]) == 1 }, time.Minute, time.Millisecond)
		require.Equal(t, want, b.counter())
	}
}
