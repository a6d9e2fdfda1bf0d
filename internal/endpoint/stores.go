package endpoint

import (
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A cacheProbe finds out whether a mapped peer's core shares a cache with this one, by timing how long this core takes
// to get a slot's cache lines from it. The system cannot be asked: threads move, and a virtual machine's topology is made up.
type cacheProbe struct {
	shared bool
	// due counts down the bytes until the next probe.
	due int
}

const (
	// A probe takes under a microsecond, or about 2% of the time that senderProbeBytes take. A receiver needs the
	// answer only for outputs of megabytes.
	senderProbeBytes, receiverProbeBytes = 256 << 10, 2 << 20
	// The lines lie in a slot's first 4 KiB, too far apart to be prefetched together.
	probeLines, probeStride = 4, 7 * abi.Line
	// On an EPYC, a line takes about 25 ns from a core that shares the L3, and over 110 ns from another or from memory.
	sharedLineTime = 65 * time.Nanosecond
)

var epoch = time.Now()

// observe is given each slot of 4 KiB or more that the peer touched last, and reports whether it has probed this one.
func (p *cacheProbe) observe(slot []byte, everyBytes int) bool {
	p.due -= len(slot)
	if p.due > 0 {
		return false
	}
	line := abi.Addr(slot)
	word := abi.Counter(line).Add(0) // This one may miss the TLB, so it is not timed.
	start := time.Since(epoch)
	for range probeLines {
		line += probeStride + word%2*8 // Each address depends on the last load, so that the misses cannot overlap.
		word = abi.Counter(line).Add(0)
	}
	p.shared, p.due = time.Since(epoch)-start < probeLines*sharedLineTime, everyBytes
	return true
}

// probeCache is for a slot of n bytes that this end has just acquired.
func (e *End) probeCache(n, everyBytes int) {
	if reduce.ForPeer(n) == reduce.Streamed && e.mapped() && e.cache.observe(e.slot(n), everyBytes) {
		e.set.peers[e.peer].Load().sharesCache.Store(e.cache.shared)
	}
}

// OutputStores returns how to fill an output of n bytes.
func (s *Set) OutputStores(n int) reduce.Stores {
	if reduce.ForOutput(n, 0) == reduce.Cached {
		return reduce.Cached // A short call is spared the count.
	}
	sharers := 0
	for peer := range s.peers {
		if e := s.peers[peer].Load(); e != nil && e.sharesCache.Load() {
			sharers++
		}
	}
	return reduce.ForOutput(n, sharers)
}

// Stores returns how to write n bytes for the peer, or this rank's NIC, to read.
func (s *Sender) Stores(n int) reduce.Stores {
	if !s.mapped() || s.cache.shared {
		return reduce.Cached
	}
	return reduce.ForPeer(n)
}
