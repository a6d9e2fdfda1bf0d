package endpoint

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cma"
	"github.com/ibchan/ibchan/internal/wait"
)

// In a single copy, a sender lends its buffer to a mapped peer: it leaves the slot empty, and notes the buffer's address
// beside DATA_READY. The receiver reads the buffer by [cma], and then clears the note.
//
// The sender can end a loan at any time without the peer. It fills the slot after all, and clears the note itself. A receiver
// keeps what it has read only if it is the one to clear the note, so it never returns bytes of a buffer that has been reused.

// singleCopyBytes is the least that is worth a system call.
const singleCopyBytes = 32 << 10

// A sender waits for its peers about as long as it would take to fill the slots, so it loses at most that much to a late one.
const (
	lentBytesPerMicrosecond = 2 << 10
	longestPatience         = time.Millisecond
)

// deepestLendingRing is how many notes fit in the cache line of DATA_READY, where the receiver finds them with no further miss.
const deepestLendingRing = 7

// loanNotes is the line of a ring's DATA_READY. Only the user's channels, which never lend, have anything else there.
type loanNotes struct {
	_ uint64
	// addrs is by slot. An address is zero unless a loan is open.
	addrs [deepestLendingRing]atomic.Uint64
	// refused is set by a receiver whose read has failed. The ring then gets no more loans.
	refused atomic.Bool
}

// notes returns those of the ring whose DATA_READY is given, and the one of the present slot.
func (e *End) notes(dataReady uint64) (*loanNotes, *atomic.Uint64) {
	notes := abi.At[loanNotes](dataReady)
	return notes, &notes.addrs[e.slotIndex()]
}

// process returns the peer, if a slot of n bytes can go by a single copy. Both ends get the same answer.
func (e *End) process(n int) *cma.Process {
	if n < singleCopyBytes || e.set.geometry.Depth > deepestLendingRing {
		return nil
	}
	return e.set.self.Links[e.peer].Load().Process
}

// PeerLoans are a rank's single copies. They are for a collective, whose [Agreement] keeps the rings mapped, and in which
// no rank both lends and reads. The zero value is ready, and can be used again.
//
// A call that lends must use Linger before it waits for a peer, and End before it returns, whether it has failed or not.
type PeerLoans struct {
	// loans may have some that the peer has ended.
	loans []peerLoan
	alone bool
	// Received counts the bytes that have been read from peers' buffers.
	Received uint64
}

type peerLoan struct {
	note         *atomic.Uint64
	slot, source []byte
}

func (l peerLoan) isOpen() bool { return l.note.Load() != 0 }

// Lend offers p in place of a copy into the slot that s has acquired. If it returns true, p must not change until End.
func (c *PeerLoans) Lend(s *Sender, p []byte) bool {
	if s.process(len(p)) == nil {
		return false
	}
	notes, note := s.notes(s.state.PeerCounter)
	if notes.refused.Load() {
		return false
	}
	c.loans = slices.DeleteFunc(c.loans, func(l peerLoan) bool { return l.note == note })
	c.loans, c.alone = append(c.loans, peerLoan{note, s.slot(len(p)), p}), s.set.self.Alone
	abi.Publish(note, abi.Addr(p))
	return true
}

// Read is for r's next slot, which must have come, and be as long as p. If it stands for a loan, Read fills p and returns true.
// Otherwise the data is in the slot, and p may hold anything. The slot has yet to be released either way.
func (c *PeerLoans) Read(ctx context.Context, r *Receiver, p []byte) (bool, error) {
	process := r.process(len(p))
	if process == nil {
		return false, nil
	}
	notes, note := r.notes(r.state.Counter)
	addr := note.Load()
	if addr == 0 {
		return false, nil
	}
	if process.Read(p, addr) != nil {
		// A buffer that has been taken back may have been unmapped, which says nothing of the next.
		if note.Load() != 0 {
			notes.refused.Store(true)
		}
		return false, r.awaitReclaim(ctx, note)
	}
	// This swap comes after the reads of the buffer, and the sender's comes before its writes.
	if !note.CompareAndSwap(addr, 0) {
		return false, nil
	}
	c.Received += uint64(len(p))
	return true, nil
}

// awaitReclaim waits until the sender has filled the slot of a loan.
func (r *Receiver) awaitReclaim(ctx context.Context, note *atomic.Uint64) error {
	var backoff wait.Backoff
	var cause error
	for note.Load() != 0 {
		// The wait fails only after one more poll, since a peer may deliver and then leave.
		if cause != nil {
			return r.fail("recv", cause)
		}
		if err := r.set.self.Word.Err(); err != nil {
			return err
		}
		cause = r.checkWait(ctx, abi.AwaitedData, backoff.Pause())
	}
	return nil
}

// Linger polls ready for a short while if there are loans, and ends them all unless it comes true. So a peer that cannot
// read a loan soon finds the data in the slot.
func (c *PeerLoans) Linger(ready func() bool) {
	lent := 0
	for i := range c.loans {
		lent += len(c.loans[i].source)
	}
	patience := min(time.Duration(lent/lentBytesPerMicrosecond)*time.Microsecond, longestPatience)
	backoff := wait.Backoff{Alone: c.alone}
	for len(c.loans) > 0 && !ready() {
		if backoff.Pause() > patience {
			c.reclaim()
		}
	}
}

// End ends all loans. When it returns, no peer keeps anything more that it reads from their buffers.
func (c *PeerLoans) End() {
	if len(c.loans) > 0 {
		c.Linger(func() bool { return !slices.ContainsFunc(c.loans, peerLoan.isOpen) })
		c.reclaim()
	}
}

// reclaim fills the slots of the open loans. It starts with the latest, since peers may be reading the earliest.
func (c *PeerLoans) reclaim() {
	for _, l := range slices.Backward(c.loans) {
		if l.isOpen() {
			copy(l.slot, l.source)
			l.note.Swap(0) // Unlike a store, a swap also holds back later writes to the buffer.
		}
	}
	clear(c.loans)
	c.loans = c.loans[:0]
}
