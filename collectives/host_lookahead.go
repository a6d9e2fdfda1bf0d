package collectives

import (
	"math"
	"time"

	"github.com/ibchan/ibchan/internal/quick"
)

// slowWait is longer than a peer takes over a tile, so a wait that lasts this long is for the network.
const slowWait = 200 * time.Microsecond

// A lookahead limits how far a call that sends through sockets runs ahead of its oldest unfinished tile. With all the
// rings in flight, data would leave the cache before it is read. The limit grows where it leaves the network idle.
//
// No limit can cause a deadlock, since a step never waits for a later iteration or for another replica.
type lookahead struct {
	// extra is the bytes allowed beyond about hotRingBytes.
	extra int
}

// horizon returns the [coroutine.position] from which coroutines must wait.
func (l *lookahead) horizon(replicas [][]coroutine, tileBytes int) int {
	oldest := math.MaxInt / 2
	for replica, coroutines := range replicas {
		for g := range coroutines {
			if s := &coroutines[g]; s.at < len(s.steps) {
				oldest = min(oldest, s.position(replica, len(replicas)))
			}
		}
	}
	// The horizon moves by several tiles at a time, which then leave in one system call.
	stride := quick.CeilDiv(hotRingBytes, tileBytes)
	return (oldest+stride/2)/stride*stride + stride + l.extra/tileBytes
}

// position orders the iterations of all replicas by their tiles.
func (s *coroutine) position(replica, replicas int) int { return s.iteration*replicas + replica }

// waited is told of each wait for peers during which the limit held back a coroutine.
func (l *lookahead) waited(d time.Duration) {
	if d >= slowWait {
		l.extra = min(2*l.extra+hotRingBytes, maxTileBytes)
	}
}

// shrink is called once in each call, so that one slow wait does not widen the limit for good.
func (l *lookahead) shrink() { l.extra -= l.extra / 8 }
