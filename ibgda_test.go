package ibchan_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/ib/mlx5"
	"github.com/ibchan/ibchan/ib/sim"
	"github.com/ibchan/ibchan/internal/testutil/ranktest"
)

type step = ranktest.Step

// The model on sim, for goroutines and for kernels. Pinned rings spare the NIC a
// trip of the copy engine for each signal.
var (
	directPaths   = []ranktest.Path{ranktest.HostGDADirect, ranktest.GPUGDASim}
	assistedPaths = []ranktest.Path{ranktest.HostGDASim, {
		Name: "gpu-ibgda-sim-assisted", Memory: ibchan.GPUMemory, Rings: ibchan.HostMemory,
		Transport: ibchan.IBGDA, NIC: "sim", Doorbell: ibchan.AssistedDoorbell,
	}}
)

func eachDoorbell(t *testing.T, test func(*testing.T, ranktest.Path)) {
	ranktest.Each(t, directPaths, test)
	ranktest.Each(t, assistedPaths, test)
}

// A duet is the first rank of a job and the last, which play on channel 1.
type duet struct {
	sender, receiver *ranktest.Player
	fabric           *sim.Fabric
	model            *mlx5.Model
}

func newDuet(t *testing.T, job ranktest.Job, network sim.Config, windowBytes int) duet {
	t.Helper()
	d := duet{fabric: sim.New(network)}
	d.model = mlx5.NewModel(d.fabric)
	job.Config.NIC = d.model
	if job.Path.Memory == ibchan.GPUMemory {
		job.Config.Rings = job.Path.Rings
	}
	d.sender, d.receiver = ranktest.Players(t, ranktest.Start(t, job), 0, job.Ranks-1, 1, windowBytes)
	t.Cleanup(func() { require.Zero(t, d.model.Stats().Violations) })
	return d
}

// play runs a script on each rank at once.
func (d duet) play(t *testing.T, sent, received []step) {
	t.Helper()
	results := make(chan error, 1)
	go func() { results <- d.receiver.Play(received...) }()
	require.NoError(t, errors.Join(d.sender.Play(sent...), <-results))
}

// opcodes counts requests by kind.
type opcodes struct{ NOPs, InlineWrites, Writes, CompareSwaps uint64 }

func (o opcodes) sum() uint64 { return o.NOPs + o.InlineWrites + o.Writes + o.CompareSwaps }

func (o *opcodes) addWrite(n int) {
	if n > 28 {
		o.Writes++
	} else if n > 0 {
		o.InlineWrites++
	}
}

// meter returns a function that tells what the model has taken in since.
func (d duet) meter() func() opcodes {
	a := d.model.Stats()
	return func() opcodes {
		b := d.model.Stats()
		return opcodes{b.NOPs - a.NOPs, b.InlineWrites - a.InlineWrites, b.Writes - a.Writes, b.CompareSwaps - a.CompareSwaps}
	}
}

// A medley is random calls, each on bytes of its own, and what they should take.
type medley struct {
	sent, received []step
	bytes          int
	// requests are the sender's, and credits the receiver's.
	requests opcodes
	credits  uint64
}

// newMedley goes on until puts and signals, which share a lane, have taken so many requests.
func newMedley(requests uint64) (m medley) {
	random, seen, lengths := rand.New(rand.NewPCG(1, 2)), 0, uint64(0)
	signalled := func() {
		m.requests.CompareSwaps++
		m.received, seen = append(m.received, step{Verb: ranktest.Wait, Offset: seen, Bytes: m.bytes - seen}), m.bytes
	}
	for m.requests.sum()-2*m.credits-lengths < requests {
		s := step{Offset: m.bytes, Bytes: []int{0, 0, 1 + random.IntN(28), 28, 29, 29 + random.IntN(100)}[random.IntN(6)]}
		m.bytes += s.Bytes + 1
		switch kind := random.IntN(64); {
		case kind < 30:
			s.Verb = ranktest.Put
			m.requests.addWrite(s.Bytes)
			if s.Bytes == 0 {
				m.requests.NOPs++
			}
		case kind < 46:
			s.Verb = ranktest.PutSignal
			m.requests.addWrite(s.Bytes)
			signalled()
		case kind < 54:
			s.Verb, s.Bytes = ranktest.Signal, 0
			signalled()
		case kind < 63:
			s.Verb = ranktest.Send
			m.received = append(m.received, step{Verb: ranktest.Recv, Offset: s.Offset, Bytes: s.Bytes})
			for left := s.Bytes; left > 0; left -= slotBytes {
				if left == s.Bytes || left < slotBytes {
					m.requests.addWrite(16)
					lengths++
				}
				m.requests.addWrite(min(left, slotBytes))
				m.requests.CompareSwaps++
				m.credits++
			}
		default:
			s.Verb, s.Bytes = ranktest.Flush, 0
		}
		m.sent = append(m.sent, s)
	}
	m.sent = append(m.sent, step{Verb: ranktest.Signal}, step{Verb: ranktest.Flush})
	signalled()
	return m
}

// delivered returns the receiver's window of n bytes, after the sender's steps.
func delivered(n int, sent ...step) []byte {
	source, want := ranktest.PatternOf(1).Bytes(n), ranktest.Sentinels(n)
	for _, s := range sent {
		copy(want[s.Offset:], source[s.Offset:][:s.Bytes])
	}
	return want
}

func counters(t *testing.T, r ranktest.Rank) ibchan.Counters {
	t.Helper()
	n, err := r.Counters()
	require.NoError(t, err)
	return n
}

// One queue pair takes more requests than its 16-bit index counts. The model starts
// that index, and the 24-bit one of completions, just under their wraps. Every signal and credit
// arrives more than once.
func TestIBGDAQueuesWrap(t *testing.T) {
	m := newMedley(uint64(ranktest.Rounds(1<<16 + 100)))
	require.Greater(t, min(m.requests.NOPs, m.requests.InlineWrites, m.requests.Writes, m.requests.CompareSwaps, m.credits), m.requests.sum()/20)
	for _, c := range []struct {
		depth, lanes int
		origin       uint64
		paths        []ranktest.Path
	}{
		{4, 1, math.MaxUint64 - 11, directPaths},
		{2, 1, 1<<24 - 11, assistedPaths},
		{4, 3, 1<<32 - 11, assistedPaths},
		{2, 3, 1<<48 - 11, directPaths}, // A ticket has 48 bits of the number.
	} {
		t.Run(fmt.Sprintf("depth-%d-lanes-%d", c.depth, c.lanes), func(t *testing.T) {
			ranktest.Each(t, c.paths, func(t *testing.T, path ranktest.Path) {
				g := ibchan.Geometry{Channels: 2, ChannelBytes: c.depth * slotBytes, Depth: c.depth, QueueDepth: c.depth, QPsPerConnection: c.lanes}
				startCountersAt(t, c.origin)
				job := ranktest.Job{Path: path, Ranks: 2, Config: ibchan.Config{Geometry: g}}
				d := newDuet(t, job, sim.Config{Seed: 1, Reorder: c.lanes > 1, RepeatAtomics: true}, m.bytes)
				since, probes := d.meter(), counters(t, d.sender.Rank).WQEs
				d.play(t, m.sent, m.received)

				want := delivered(m.bytes, m.sent...)
				ranktest.RequireBytes(t, want, d.receiver.Seen.Read(0, m.bytes), "the window as each signal came")
				ranktest.RequireBytes(t, want, d.receiver.Window.Read(0, m.bytes), "the window at the end")
				for p, wqes := range map[*ranktest.Player]uint64{d.sender: m.requests.sum(), d.receiver: m.credits} {
					n := counters(t, p.Rank)
					require.Equal(t, probes+wqes, n.WQEs)
					require.Zero(t, n.Descriptors)
					require.Equal(t, path.Doorbell == ibchan.AssistedDoorbell, n.AssistedDoorbells > probes)
				}
				all := m.requests
				all.CompareSwaps += m.credits
				require.Eventually(t, func() bool { return since().sum() >= all.sum() }, 15*time.Second, time.Millisecond)
				require.Equal(t, all, since())
			})
		})
	}
}

// The pieces of a put are more than the queue holds, and each takes its time.
func TestIBGDASplitsLongPuts(t *testing.T) {
	const limit, n = slotBytes, 2000
	sent := []step{
		{Verb: ranktest.PutSignal, Offset: 1, Bytes: 15*limit + 5},
		{Verb: ranktest.Put, Offset: 1000, Bytes: limit + 1},
		{Verb: ranktest.PutSignal, Offset: 1100, Bytes: 12 * limit},
		{Verb: ranktest.Flush},
	}
	eachDoorbell(t, func(t *testing.T, path ranktest.Path) {
		cfg := small
		cfg.Geometry.QueueDepth = 4
		d := newDuet(t, ranktest.Job{Path: path, Ranks: 2, Config: cfg}, sim.Config{Seed: 1, MaxMessage: limit, MaxDelay: time.Millisecond}, n)
		since := d.meter()
		d.play(t, sent, []step{{Verb: ranktest.Wait, Bytes: 1000}, {Verb: ranktest.Wait, Offset: 1000, Bytes: 1000}})
		ranktest.RequireBytes(t, delivered(n, sent...), d.receiver.Seen.Read(0, n), "the window as each signal came")
		require.Equal(t, opcodes{Writes: 15 + 1 + 12, InlineWrites: 2, CompareSwaps: 2}, since())
	})
}
