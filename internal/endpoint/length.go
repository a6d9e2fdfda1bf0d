package endpoint

import (
	"math/bits"

	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/proxy"
)

// This file checks the lengths of a user's messages, as device/include/ibchan/length.cuh does for kernels.
//
// An [abi.Length] goes ahead of its slot on the same lane, so DATA_READY announces both. Through a NIC it is a plain
// write, which a failover may repeat.

// sendLength comes before each slot is published. rest counts the message's bytes from this slot on, and opens is set
// for its first slot. A slot that is filled in place opens no message, since one Recv may take several.
func (s *Sender) sendLength(rest int, opens bool) {
	if s.vc != abi.VCUser {
		return
	}
	s.postedLengths <<= 1
	if !opens && rest >= s.set.geometry.SlotBytes {
		return
	}
	e, length := &s.state, abi.Length{Slot: s.state.Slot, Bytes: uint64(rest)}
	inbox := abi.LengthInbox(e.PeerCounter, e.Lanes, s.slotIndex())
	if s.mapped() {
		*abi.At[abi.Length](inbox) = length
		return
	}
	outbox, lane := abi.LengthOutbox(e.Counter, s.slotIndex()), s.slotLane()
	*abi.At[abi.Length](outbox) = length
	keys := &s.keys[s.nic(lane)]
	s.enqueue(&proxy.Descriptor{
		Local: outbox, LocalKey: keys.LocalControl, Remote: inbox, RemoteKey: keys.RemoteControl, Bytes: abi.LengthBytes, Lane: lane,
	}, 0)
	s.postedLengths |= 1
}

// queueLimit is the limit for awaitQueue before a slot is filled. Fewer descriptors than that have been posted since the slot
// was last sent, and the queue has room for the slot and its Length.
func (s *Sender) queueLimit() int {
	g := &s.set.geometry
	if s.vc != abi.VCUser {
		return g.Depth
	}
	return min(g.Depth+bits.OnesCount32(s.postedLengths&(1<<(g.Depth-1)-1)), g.QueueDepth-1)
}

// checkLength fails the communicator if the slot that has been acquired came with another length. The slot starts at an
// offset in a message of n bytes.
func (r *Receiver) checkLength(offset, n int) error {
	if r.vc != abi.VCUser {
		return nil
	}
	length := abi.At[abi.Length](abi.LengthInbox(r.state.Counter, r.state.Lanes, r.slotIndex()))
	if length.Slot != r.state.Slot || length.Bytes == uint64(n-offset) {
		return nil
	}
	return r.FailLength(r.peer, uint64(n), uint64(offset)+length.Bytes)
}
