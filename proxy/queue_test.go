package proxy_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/proxy"
)

func scramble(mem []byte) { _, _ = rand.NewChaCha8([32]byte{}).Read(mem) }

func untouched(n int) []byte { return bytes.Repeat([]byte{sentinel}, n) }

func TestQueueBytes(t *testing.T) {
	for depth, want := range map[int]int{1: 256, 2: 256, 3: 384, 16: 1152} {
		assert.Equal(t, want, proxy.QueueBytes(depth), "depth %d", depth)
	}
}

func TestOneLaneKeepsOrder(t *testing.T) {
	eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
		for _, depth := range []int{1, 3, 700} {
			a, b := newPair(t, fabric)
			scramble(a.data)
			l := connect(a, b, proxy.QueueConfig{Depth: depth})
			want, sum, rng := untouched(1024), uint64(0), rand.New(rand.NewPCG(1, 2))
			for range 1000 {
				// Overlapping writes, lone signals and empty descriptors.
				p := put{src: rng.IntN(9999), dst: rng.IntN(500), bytes: rng.IntN(2) * rng.IntN(500), add: rng.Uint64N(3)}
				copy(want[p.dst:], a.data[p.src:][:p.bytes])
				sum += p.add
				l.post(p)
			}
			l.flush()
			assert.Equal(t, want, b.data[:1024], "depth %d", depth)
			assert.Equal(t, sum, b.counter(0))
			assert.EqualValues(t, 1000, l.Completed())
			assert.EqualValues(t, 1000, a.Stats().Descriptors)
		}
	})
}

func TestFullQueueRefuses(t *testing.T) {
	fabric := sim.New(sim.Config{})
	a, b := newPair(t, fabric)
	l := connect(a, b, proxy.QueueConfig{Depth: 3, Origin: 10})
	assert.True(t, l.Idle())
	resume := fabric.Stall(1)
	d := l.descriptor(put{add: 1})
	for range 3 {
		require.True(t, l.TryPost(&d))
	}
	a.settle()
	assert.False(t, l.TryPost(&d))
	assert.False(t, l.Idle())
	assert.EqualValues(t, 13, l.Posted())
	assert.EqualValues(t, 10, l.Completed())
	assert.EqualValues(t, 12345, d.Stamp, "the caller's descriptor is not written")

	resume()
	await(t, "an idle queue", l.Idle)
	assert.EqualValues(t, 3, b.counter(0))
	assert.True(t, l.TryPost(&d))
	l.flush()
}

func TestPiecesOutnumberTheQueuePair(t *testing.T) {
	const size = 80_003
	fabric := sim.New(sim.Config{MaxMessage: 8, Reorder: true})
	a, b := newPair(t, fabric)
	scramble(a.data)
	l := connect(a, b, proxy.QueueConfig{Depth: 1})
	l.post(put{src: 5, dst: 3, bytes: size, add: 7})
	await(t, "the signal", func() bool { return b.counter(0) == 7 })
	want := untouched(size + 64)
	copy(want[3:], a.data[5:][:size])
	assert.Equal(t, want, b.data[:len(want)])
	l.flush()
	assert.EqualValues(t, 10_001, fabric.Stats().Writes)
	assert.EqualValues(t, 1, fabric.Stats().FetchAdds)
}

func TestWriteOverFourGiB(t *testing.T) {
	const size = 9<<30 + 5
	rec := &recorder{Fabric: void{sim.New(sim.Config{})}}
	a, b := newPair(t, rec)
	l := connect(a, b, proxy.QueueConfig{Depth: 1})
	require.True(t, l.TryPost(&proxy.Descriptor{Local: 1 << 40, Remote: 1 << 41, Bytes: size}))
	l.flush()
	var sent uint64
	for _, p := range rec.recorded() {
		for _, r := range p.requests {
			assert.Equal(t, [2]uint64{1<<40 + sent, 1<<41 + sent}, [2]uint64{r.Local, r.Remote})
			sent += uint64(r.Length)
		}
	}
	assert.EqualValues(t, size, sent)
}

func TestCompletedWaitsForTheSlowestLane(t *testing.T) {
	rec := &recorder{Fabric: sim.New(sim.Config{NICs: 2})}
	a, b := newPair(t, rec)
	l := connect(a, b, proxy.QueueConfig{Depth: 8, Routes: ib.Routing{NICs: 2, QPsPerConnection: 1}.Routes(0, ib.Send)})
	rec.muted.Store(true)
	for _, lane := range []int{1, 0, 1, 1} {
		l.post(put{lane: lane, counter: lane, add: 1})
	}
	await(t, "lane 1", func() bool { return b.counter(1) == 3 })
	a.settle()
	assert.EqualValues(t, 1, l.Completed())
	rec.muted.Store(false)
	a.Wake()
	l.flush()
	assert.EqualValues(t, 1, b.counter(0))
}

// Sources are overwritten as soon as Completed allows, so a count that runs ahead
// of any lane, or a stale descriptor, shows as wrong data.
func TestCountersCrossTheirWraps(t *testing.T) {
	const depth, total, room = 4, 10_000, 256
	for _, bits := range []int{16, 24, 32, 63, 64} {
		t.Run(fmt.Sprint(bits), func(t *testing.T) {
			eachFabric(t, func(t *testing.T, fabric ib.Fabric) {
				a, b := newPair(t, fabric)
				origin := uint64(1)<<bits - 7
				routes := ib.Routing{NICs: len(a.regions), QPsPerConnection: 2}.Routes(0, ib.Send)
				l := connect(a, b, proxy.QueueConfig{Depth: depth, Origin: origin, Routes: routes})
				tryPost := l.TryPost
				if bits%16 != 0 {
					k := l.kernel()
					tryPost = func(d *proxy.Descriptor) bool { defer a.Wake(); return k.TryPost(d) }
				}
				want, rng := untouched(depth*room), rand.New(rand.NewPCG(3, uint64(bits)))
				for i := range total {
					await(t, "room", func() bool { a.Help(); b.Help(); return origin+uint64(i)-l.Completed() < depth })
					at, n := i%depth*room, rng.IntN(room+1)
					if !bytes.Equal(want[at:][:room], b.data[at:][:room]) {
						t.Fatalf("descriptor %d completed with wrong data", i-depth)
					}
					for j := range n {
						a.data[at+j], want[at+j] = byte(i+j), byte(i+j)
					}
					d := l.descriptor(put{src: at, dst: at, bytes: n, lane: rng.IntN(len(routes)), add: uint64(i % 2)})
					require.True(t, tryPost(&d))
				}
				await(t, "an idle queue", l.Idle)
				assert.Equal(t, origin+total, l.Completed())
				assert.Equal(t, want, b.data[:len(want)])
				assert.EqualValues(t, total/2, b.counter(0))
			})
		})
	}
}

func TestManyQueuesBesideAStalledPeer(t *testing.T) {
	const queues, each, depth = 1024, 98, 16 // over 10^5 puts
	fabric := sim.New(sim.Config{Seed: 4, Reorder: true})
	a := newRank(t, fabric, 0, proxy.Config{Workers: 2})
	healthy, stalled := newRank(t, fabric, 1, proxy.Config{}), newRank(t, fabric, 2, proxy.Config{})
	resume := fabric.Stall(stalled.id)
	for i := range each {
		binary.LittleEndian.PutUint64(a.data[8*i:], uint64(i+1))
	}
	links := make([]*link, queues)
	for i := range links {
		to := healthy
		if i%3 == 0 {
			to = stalled
		}
		links[i] = connect(a, to, proxy.QueueConfig{Depth: depth, Worker: i})
	}

	// drive posts without flushing until the peer has all its puts, and checks that
	// each signal follows the data of its put and of all earlier ones.
	seen := make([]int, queues)
	drive := func(peer *rank) {
		await(t, "the puts", func() bool {
			done := true
			for i, l := range links {
				for n := int(l.Posted()); n < each; n++ {
					d := l.descriptor(put{src: 8 * n, dst: 8 * (i*each + n), bytes: 8, counter: i, add: 1})
					if !l.TryPost(&d) {
						break
					}
				}
				for ; seen[i] < int(l.to.counter(i)); seen[i]++ {
					if got := binary.LittleEndian.Uint64(l.to.data[8*(i*each+seen[i]):]); got != uint64(seen[i]+1) {
						t.Fatalf("queue %d: put %d was signalled but holds %#x", i, seen[i], got)
					}
				}
				done = done && (l.to != peer || seen[i] == each && l.Idle())
			}
			return done
		})
	}
	drive(healthy)
	for i := 0; i < queues; i += 3 {
		require.EqualValues(t, depth, links[i].Posted())
		require.Zero(t, links[i].Completed())
	}
	resume()
	drive(stalled)
	assert.EqualValues(t, queues*each, fabric.Stats().FetchAdds)
	assert.Positive(t, fabric.Stats().Reordered)
}

func TestBadConfigIsRefused(t *testing.T) {
	fabric := sim.New(sim.Config{MaxQPs: 3})
	a, b := newPair(t, fabric)
	mem := pinned(t, 1024, 0)
	for want, spoil := range map[string]func(*proxy.QueueConfig){
		"Depth is 0":            func(c *proxy.QueueConfig) { c.Depth = 0 },
		"QueueBytes(3)":         func(c *proxy.QueueConfig) { c.Memory = mem[:383] },
		"Memory has 1024 bytes": func(c *proxy.QueueConfig) { c.Depth = math.MaxInt },
		"not aligned":           func(c *proxy.QueueConfig) { c.Memory = mem[4:] },
		"power of two":          func(c *proxy.QueueConfig) { c.Origin = math.MaxUint64 },
		"Routes is empty":       func(c *proxy.QueueConfig) { c.Routes = nil },
		"names NIC 1":           func(c *proxy.QueueConfig) { c.Routes[0].NIC = 1 },
		"Worker is -1":          func(c *proxy.QueueConfig) { c.Worker = -1 },
		"limit is 3":            func(c *proxy.QueueConfig) { c.Routes = make([]ib.Route, 4) },
	} {
		cfg := proxy.QueueConfig{Memory: mem, Depth: 3, Routes: []ib.Route{{}}}
		spoil(&cfg)
		_, err := a.NewQueue(cfg)
		require.ErrorContains(t, err, want)
	}
	assert.Zero(t, fabric.Stats().QPs)

	l := newLink(a, b, proxy.QueueConfig{Depth: 1})
	require.ErrorContains(t, l.Connect(t.Context(), nil), "0 addresses for a queue of 1 lanes")
	require.ErrorContains(t, l.Connect(t.Context(), [][]byte{{1}}), "peer 1, channel 0, NIC sim0: connect")
	require.ErrorContains(t, l.back.Connect(t.Context(), l.Addresses()), "already")

	_, err := proxy.NewPool(proxy.Config{})
	require.ErrorContains(t, err, "NICs")
	_, err = proxy.NewPool(proxy.Config{NICs: []ib.NIC{voidNIC{}}, Workers: -1})
	require.ErrorContains(t, err, "Workers is -1")
}
