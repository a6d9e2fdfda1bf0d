package endpoint

import (
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/fault"
)

// A goroutine that sends on a user's channel to a mapped peer notes each slot's length in the padding behind DATA_READY.
// The receiver has just read that cache line, so its check costs no miss. Through a NIC the note would take another
// request for each slot.

// lengthWords is how many notes fit in a CPU's cache line. In a deeper ring slots share words, and one whose note has been
// replaced goes unchecked.
const lengthWords = 7

func (e *End) notesLengths() bool { return e.vc == abi.VCUser && e.mapped() }

// lengthWord has the low half of the present slot's number, and below that its length.
func (e *End) lengthWord(dataReady uint64) *uint64 {
	return abi.At[uint64](dataReady + 8 + 8*(e.state.Slot%lengthWords))
}

// noteLength comes before the store that raises DATA_READY, which orders it.
func (s *Sender) noteLength(n int) { *s.lengthWord(s.state.PeerCounter) = s.state.Slot<<32 | uint64(n) }

// lengthDiffers reports whether the slot that has been acquired is known not to hold n bytes.
func (r *Receiver) lengthDiffers(n int) bool {
	difference := *r.lengthWord(r.state.Counter) ^ (r.state.Slot<<32 | uint64(n))
	return difference != 0 && difference>>32 == 0
}

func (r *Receiver) failSlotLength(op string, n int) error {
	return r.fail(op, fault.New(fault.ErrMismatch, "a message's length differs between ranks: rank %d sent %d bytes in a slot, and rank %d expects %d",
		r.peer, uint32(*r.lengthWord(r.state.Counter)), r.set.self.Rank, n))
}
