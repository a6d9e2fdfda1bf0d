package ibtest

import (
	"bytes"
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/wait"
)

const (
	// timeout outlasts the retries of a real NIC.
	timeout = 90 * time.Second
	// quiet is how long the suite watches for what must not happen.
	quiet = 20 * time.Millisecond

	sentinel  = 0xa5
	guardSize = 64
	anyAccess = ib.RemoteWrite | ib.RemoteAtomic
)

// A rig is two ranks. By convention a posts and b is the target.
type rig struct {
	*testing.T
	fabric ib.Fabric
	a, b   *end
}

// An end is a CQ and its NIC.
type end struct {
	t      *testing.T
	nics   []ib.NIC
	nic    ib.NIC
	cq     ib.CQ
	device *gpu.Device // where its buffers go, or nil for the host
}

func newRig(t *testing.T, fabric ib.Fabric, from, to *gpu.Device) *rig {
	r := &rig{T: t, fabric: fabric}
	r.a, r.b = r.open(0, from), r.open(1, to)
	return r
}

func (r *rig) open(rank int, device *gpu.Device) *end {
	host := ib.Member{Rank: rank, Addr: netip.MustParseAddr("127.0.0.1"), Secret: []byte("the secret of the suite")}
	nics, err := r.fabric.Open(r.Context(), host)
	require.NoError(r, err)
	require.NotEmpty(r, nics)
	for _, nic := range nics {
		r.Cleanup(func() { assert.NoError(r, nic.Close()) })
	}
	return (&end{t: r.T, nics: nics, nic: nics[len(nics)-1], device: device}).another()
}

// another returns a new CQ on the same NIC.
func (e *end) another() *end {
	other := *e
	var err error
	other.cq, err = e.nic.NewCQ()
	require.NoError(e.t, err)
	return &other
}

func (e *end) newQP(depth int) ib.QP {
	qp, err := e.nic.NewQP(e.cq, depth)
	require.NoError(e.t, err)
	return qp
}

func (r *rig) connect(a, b *end, depth int) (ib.QP, ib.QP) {
	qa, qb := a.newQP(depth), b.newQP(depth)
	ctx, cancel := context.WithTimeout(r.Context(), timeout)
	defer cancel()
	require.NoError(r, qa.Connect(ctx, qb.Address()))
	require.NoError(r, qb.Connect(ctx, qa.Address()))
	return qa, qb
}

// qp returns a new queue pair from a to b.
func (r *rig) qp(depth int) ib.QP {
	qp, _ := r.connect(r.a, r.b, depth)
	return qp
}

func (r *rig) post(qp ib.QP, requests ...ib.WorkRequest) {
	r.Helper()
	require.NoError(r, qp.Post(requests))
}

// do posts requests from a and returns the one completion that they must have.
func (r *rig) do(qp ib.QP, requests ...ib.WorkRequest) ib.Status {
	r.Helper()
	r.post(qp, requests...)
	return r.a.completions(1)[0].Status
}

// spin calls done until it returns true, and reports whether it did in time.
func spin(done func() bool) bool { return wait.Until(timeout, done) }

// completions polls for exactly n completions.
func (e *end) completions(n int) []ib.Completion {
	e.t.Helper()
	all, have := make([]ib.Completion, n), 0
	ok := spin(func() bool {
		have += e.cq.Poll(all[have:])
		return have == n
	})
	require.True(e.t, ok, "only %d of %d completions came: %v", have, n, all[:have])
	return all
}

func (e *end) requireNoCompletion() {
	e.t.Helper()
	var got [1]ib.Completion
	for start := time.Now(); time.Since(start) < quiet; time.Sleep(quiet / 200) {
		require.Zero(e.t, e.cq.Poll(got[:]), "unexpected completion %+v", &got[0])
	}
}

// A buffer is a region with unregistered guard bytes on both sides.
type buffer struct {
	ib.Region
	t     *testing.T
	whole ib.Buffer
	size  int
}

// buffer registers memory that starts as a copy of contents. On the host it is
// Go memory, so that the race detector follows a software NIC's accesses.
func (e *end) buffer(contents []byte, access ib.Access) *buffer {
	b := &buffer{t: e.t, size: len(contents)}
	whole := guarded(contents)
	var mem ib.Buffer
	if e.device == nil {
		var pinner runtime.Pinner
		pinner.Pin(&whole[0])
		e.t.Cleanup(pinner.Unpin)
		b.whole.Host, mem.Host = whole, whole[guardSize:][:b.size]
	} else {
		memory, err := e.device.Alloc(len(whole))
		require.NoError(e.t, err)
		e.t.Cleanup(func() { assert.NoError(e.t, memory.Close()) })
		require.NoError(e.t, memory.Write(whole))
		b.whole.GPU, mem.GPU = memory.Span, memory.Slice(guardSize, b.size)
	}
	var err error
	b.Region, err = e.nic.Register(mem, access)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { assert.NoError(e.t, b.Close()) })
	require.NotZero(e.t, b.LocalKey())
	require.NotZero(e.t, b.RemoteKey())
	return b
}

func (e *end) counters(n int) *buffer { return e.buffer(make([]byte, 8*n), ib.RemoteAtomic) }

func blank(n int) []byte { return bytes.Repeat([]byte{sentinel}, n) }

func guarded(contents []byte) []byte {
	whole := blank(len(contents) + 2*guardSize)
	copy(whole[guardSize:], contents)
	return whole
}

// pattern returns n bytes that depend on seed and on their position.
func pattern(seed, n int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], uint64(seed))
	// A prime period keeps large patterns cheap and still shows misplaced pieces.
	period := make([]byte, min(n, 8191))
	_, _ = rand.NewChaCha8(key).Read(period)
	return bytes.Repeat(period, n/8191+1)[:n]
}

// read returns n bytes from off, which may reach into the guards.
func (b *buffer) read(off, n int) []byte {
	if b.whole.Host != nil {
		return bytes.Clone(b.whole.Host[guardSize+off:][:n])
	}
	data := make([]byte, n)
	require.NoError(b.t, b.whole.GPU.Slice(guardSize+off, n).Read(data))
	return data
}

func (b *buffer) store(off int, data []byte) {
	if b.whole.Host != nil {
		copy(b.whole.Host[guardSize+off:], data)
		return
	}
	require.NoError(b.t, b.whole.GPU.Slice(guardSize+off, len(data)).Write(data))
}

// counter may be called while the NIC adds to it.
func (b *buffer) counter(i int) uint64 {
	if b.whole.Host != nil {
		return loadWord(b.whole.Host[guardSize+8*i:])
	}
	return binary.LittleEndian.Uint64(b.read(8*i, 8))
}

// requireHolds checks the whole buffer and its guards.
func (b *buffer) requireHolds(want []byte) {
	b.t.Helper()
	requireSame(b.t, guarded(want), b.read(-guardSize, b.size+2*guardSize))
}

// requireSame reports the first difference, where require.Equal would print megabytes.
func requireSame(t *testing.T, want, got []byte) {
	t.Helper()
	if bytes.Equal(want, got) {
		return
	}
	require.Len(t, got, len(want))
	for i := range want {
		if want[i] != got[i] {
			t.Fatalf("byte %d of %d is %#x, not %#x", i, len(want), got[i], want[i])
		}
	}
}

func write(dst *buffer, to int, src *buffer, from, n int) ib.WorkRequest {
	return ib.WorkRequest{
		Op: ib.Write, Length: uint32(n),
		Local: src.Addr() + uint64(from), LocalKey: src.LocalKey(),
		Remote: dst.Addr() + uint64(to), RemoteKey: dst.RemoteKey(),
	}
}

func add(counters *buffer, i int, delta uint64) ib.WorkRequest {
	return ib.WorkRequest{Op: ib.FetchAdd, Add: delta, Remote: counters.Addr() + 8*uint64(i), RemoteKey: counters.RemoteKey()}
}

func signaled(id uint64, request ib.WorkRequest) ib.WorkRequest {
	request.ID, request.Signaled = id, true
	return request
}

// fit shrinks a size to what one write can carry.
func (r *rig) fit(n int) int { return min(n, r.a.nic.Info().MaxMessage) }
