// Package loan lets a caller's buffer stand in for a slot of a ring, so that a software NIC sends from it or
// receives into it with no copy through the ring.
//
// The protocol does not change: requests still name the slot, and the peer cannot tell. A loan can be ended at any
// time without waiting for the peer, since whatever the NIC has not yet moved then goes through the slot after all.
//
// A call ends its loans before it returns, also when it fails. A connection that is reset loses what its socket
// holds, so with failover on, the call first copies to the ring whatever the peer has not acknowledged. That
// copy shows only where the cores are the limit, as on loopback.
package loan

import (
	"sync"
	"sync/atomic"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/reduce"
)

// MinBytes is the least that is cheaper to lend than to copy.
const MinBytes = 16 << 10

// AckBytes is the least whose acknowledgement costs less than its copy.
const AckBytes = 384 << 10

// pieceBytes are copied in a few microseconds.
const pieceBytes = 64 << 10

// streamBytes is the least whose copy gains by going past the caches.
const streamBytes = 128 << 10

// A Borrower is a NIC that honours loans.
type Borrower interface {
	// Borrow says that region, which is the NIC's and not yet in use, holds rings. The NIC closes them with the region.
	Borrow(region ib.Region, rings *Rings)
}

// Rings are the slots of one link. In is where the peer writes, and Out is the staging that the NIC reads. A peer's
// write is never looked up in Out, so it cannot reach a buffer that was lent to be read.
type Rings struct {
	In, Out Slots
	keeps   bool
}

// NewRings divides the two ranges of host memory into slots.
func NewRings(in, out []byte, slotBytes int) *Rings {
	return &Rings{In: newSlots(in, slotBytes), Out: newSlots(out, slotBytes)}
}

// KeepSources makes each write from Out safe to post again: a source stays lent until the peer has acknowledged it,
// and all of it is copied to the slot if it is reclaimed before that. It comes before any loan.
func (r *Rings) KeepSources() {
	r.keeps = true
	for i := range r.Out.slots {
		r.Out.slots[i].keeps = true
	}
}

// KeepsSources reports whether KeepSources has been called. A link's two ends agree on that.
func (r *Rings) KeepsSources() bool { return r.keeps }

// Close ends the loans of Out and refuses more, so that none is copied to memory that has been freed.
func (r *Rings) Close() {
	for i := range r.Out.slots {
		s := &r.Out.slots[i]
		s.closed.Store(true)
		s.mu.Lock() // A Lend that has missed the flag ends first.
		s.reclaim()
		s.mu.Unlock()
	}
}

// Slots are adjacent, and of one size.
type Slots struct {
	addr, slotBytes uint64
	slots           []Slot
}

func newSlots(mem []byte, slotBytes int) Slots {
	slots := make([]Slot, len(mem)/slotBytes)
	for i := range slots {
		slots[i].own = mem[i*slotBytes:][:slotBytes]
	}
	return Slots{abi.Addr(mem), uint64(slotBytes), slots}
}

// Moved counts the bytes that NICs have moved to or from buffers that were lent for the slots.
func (s *Slots) Moved() (bytes uint64) {
	for i := range s.slots {
		bytes += s.slots[i].moved.Load()
	}
	return bytes
}

// Find returns the slot that holds addr and the offset in it, or nil.
func (s *Slots) Find(addr uint64) (_ *Slot, offset int) {
	if i := (addr - s.addr) / s.slotBytes; i < uint64(len(s.slots)) {
		return &s.slots[i], int((addr - s.addr) % s.slotBytes)
	}
	return nil, 0
}

// A Slot has one owner, who lends and reclaims, and one NIC at a time, which moves its bytes from first to last.
type Slot struct {
	own          []byte
	keeps        bool // see [Rings.KeepSources]
	lent, closed atomic.Bool
	moved        atomic.Uint64

	// mu is held while the NIC touches buffer, which is never for longer than one call that does not block.
	mu     sync.Mutex
	buffer []byte
	source bool
	// wasRead says that the NIC has got to the end of a source that is kept.
	wasRead bool
	// unsaved is how much of a source, from its start, has not been copied to the slot.
	unsaved int
	// guard has the sources that must be reclaimed before the first byte lands in a target.
	guard *Unstable
	// The NIC has moved buffer[from:to], and is now at the offset at, or at -1 if it is using the slot's own memory.
	from, to, at int
}

// LendSource has the NIC read p in place of the slot, whose write must be of len(p) bytes and not yet posted. p must not
// change until the NIC has no more use for it, which ends the loan, or until Reclaim. It reports whether the loan was made.
func (s *Slot) LendSource(p []byte) bool { return s.lend(p, true, nil) }

// LendTarget has what arrives for the slot from now on land in p, until Collect or Reclaim. p may overlap the
// sources in guard, which may be nil.
func (s *Slot) LendTarget(p []byte, guard *Unstable) { s.lend(p, false, guard) }

func (s *Slot) lend(p []byte, source bool, guard *Unstable) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() || len(p) > len(s.own) {
		return false
	}
	s.buffer, s.source, s.wasRead, s.from, s.to = p, source, false, 0, 0
	s.unsaved, s.guard = len(p), guard
	s.lent.Store(true)
	return true
}

// Lent reports whether a loan is open.
func (s *Slot) Lent() bool { return s.lent.Load() }

// Reclaim ends any loan. When it returns, the NIC no longer touches the buffer. What the NIC has yet to read of a
// source is copied to the slot, even after a failure: the peer may still take it for data.
func (s *Slot) Reclaim() {
	if s.Lent() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.reclaim()
	}
}

// Settle ends any loan of a source without a copy, once the slot's write has taken effect.
func (s *Slot) Settle() {
	if s.Lent() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.end()
	}
}

// Kept returns how many bytes Reclaim would copy only because the source is kept.
func (s *Slot) Kept() int {
	if !s.keeps || !s.Lent() {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unsaved
}

// ReclaimPiece does a little of the copy that Reclaim would do for a kept source, and reports whether there was any to do.
// So the owner can look for the acknowledgement in between, which spares it the rest.
func (s *Slot) ReclaimPiece() bool {
	if !s.keeps || !s.Lent() {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unsaved > pieceBytes {
		s.save(s.unsaved - pieceBytes)
	} else {
		s.reclaim()
	}
	return true
}

func (s *Slot) reclaim() {
	if s.source {
		s.save(s.to)
	}
	s.end()
}

// save copies a source to the slot, from an offset on.
func (s *Slot) save(from int) {
	if s.buffer == nil {
		return
	}
	stores := reduce.Cached
	if s.wasRead && len(s.buffer) >= streamBytes {
		stores = reduce.Streamed // Only a replay would read this copy, so it should not displace anything from the caches.
	}
	reduce.Copy(s.own[from:s.unsaved], s.buffer[from:s.unsaved], stores)
	s.unsaved = from
}

func (s *Slot) end() {
	s.buffer, s.unsaved = nil, 0
	s.lent.Store(false)
}

// Collect ends the loan of a target, once the slot's data has all arrived. If any of it landed in the buffer, Collect
// adds the rest and returns the buffer. Otherwise it returns nil, and the data is in the slot.
func (s *Slot) Collect() []byte {
	if !s.Lent() {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.buffer
	s.reclaim()
	if s.from == s.to {
		return nil
	}
	copy(p[:s.from], s.own)
	copy(p[s.to:], s.own[s.to:])
	return p
}

// Begin is for the NIC, which is about to move own, the slot's memory from offset on. It returns the memory to use
// instead, which is as long and stays valid until End.
func (s *Slot) Begin(offset int, own []byte) []byte {
	s.mu.Lock()
	return s.begin(offset, own)
}

// TryBegin is Begin for a NIC that has begun another slot, and so must not wait. It returns nil if it would have to.
func (s *Slot) TryBegin(offset int, own []byte) []byte {
	if !s.mu.TryLock() {
		return nil
	}
	return s.begin(offset, own)
}

func (s *Slot) begin(offset int, own []byte) []byte {
	// A peer chooses the range of a write. One that leaves the buffer, or would leave a gap in it, stays in the ring.
	if offset+len(own) > len(s.buffer) || s.from != s.to && offset != s.to {
		s.at = -1
		return own
	}
	s.guard.Vacate(s.buffer)
	s.at, s.guard = offset, nil
	return s.buffer[offset:][:len(own)]
}

// End says that the NIC has moved the first n bytes of what Begin returned.
func (s *Slot) End(n int) {
	defer s.mu.Unlock()
	if s.at < 0 || n == 0 {
		return
	}
	s.moved.Add(uint64(n))
	if s.keeps {
		// The bytes may be lost with the connection, so a Reclaim must copy them too.
		s.wasRead = s.at+n == len(s.buffer)
		return
	}
	if s.from == s.to {
		s.from = s.at
	}
	s.to = s.at + n
	if s.source && s.to == len(s.buffer) {
		s.reclaim()
	}
}
