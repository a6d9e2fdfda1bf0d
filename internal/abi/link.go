package abi

import (
	"encoding/binary"
	"unsafe"
)

// A rank may send a peer FingerprintBuffers fingerprints that it has not read, and so
// end that many calls ahead of it. The peer gives buffers back FingerprintCredit at a time, so that the
// smallest queue holds all credits, and a rank never waits to post one to a sender that has closed.
//
//abigen:export
const (
	FingerprintBuffers = 32
	FingerprintCredit  = FingerprintBuffers / 2
)

// Sizes of a fingerprint and its buffer.
const (
	FingerprintBufferBytes = uint64(unsafe.Sizeof(FingerprintBuffer{}))
	FingerprintBytes       = uint64(unsafe.Sizeof(Fingerprint{}))
)

// LabelBytes is the size of a label, which opens its slot.
const LabelBytes = int(unsafe.Sizeof(Label{}))

// LengthBytes is the size of a [Length].
const LengthBytes = uint64(unsafe.Sizeof(Length{}))

// LengthInbox returns where the receiver keeps the [Length] of a slot, given the slot's index in the ring and the address of
// lane 0's DATA_READY. The Lengths follow the last lane's counter, so that a mapped peer's first few cost no cache miss.
func LengthInbox(dataReady uint64, lanes uint32, index uint64) uint64 {
	return dataReady + uint64(lanes-1)*Line + (index+1)*LengthBytes
}

// LengthOutbox returns where the sender's NIC reads that Length. These come before the sender's SLOT_FREE.
func LengthOutbox(slotFree, index uint64) uint64 { return slotFree - (index+1)*LengthBytes }

// The control block that a rank keeps for each peer opens with these. Each
// ring's counters follow, a Line each: SLOT_FREE, the signal counter, and
// DATA_READY for each lane. Those of a user's ring lie between its Lengths.
// The words of [Shape.LaneProbe] come last.
const (
	// Probe is a word for the round trip to a mapped peer at connect.
	Probe = 0
	// Sink takes the results of the atomics that IBGDA posts.
	Sink      = 8
	inboxFree = Line // the SLOT_FREE of the peer's inbox
	inbox     = 2 * Line
	outbox    = inbox + FingerprintBuffers*FingerprintBufferBytes  // where a NIC reads this rank's fingerprints
	llPackets = outbox + FingerprintBuffers*FingerprintBufferBytes // if the shape has them
)

// A Shape sizes the memory that a rank keeps for one peer: the control block,
// the rings that the peer fills, and, if a NIC joins them, the staging rings.
type Shape struct {
	Channels, ChannelBytes, Depth, Lanes int
	// VCs is how many of the virtual channels exist, from the first on.
	VCs int
	// LL puts [LLPackets] in the control block.
	LL bool
}

// ControlBytes is the size of the control block. It fills whole pages of any
// size, since a NIC may order accesses to it and to the rings differently.
func (s Shape) ControlBytes() int {
	const page = 64 << 10
	return (int(s.LaneProbe(Columns(s.Channels), 0)) + page - 1) / page * page
}

// RingBytes is the size of all rings in one direction.
func (s Shape) RingBytes() int { return s.rings() * s.ChannelBytes }

// rings are numbered by VC, and then by channel.
func (s Shape) rings() int { return s.VCs * s.Channels }

func (s Shape) counters() uint64 {
	if s.LL {
		return llPackets + llBytes
	}
	return llPackets
}

func (s Shape) firstUserRing() int { return int(VCUser) * s.Channels }

func (s Shape) slotFree(ring int) uint64 {
	offset := s.counters() + uint64(ring*(2+s.Lanes)*Line)
	if earlier := ring - s.firstUserRing(); earlier >= 0 {
		lengths := (uint64(s.Depth)*LengthBytes + Line - 1) / Line * Line
		offset += uint64(2*earlier+1) * lengths
	}
	return offset
}

func (s Shape) signal(ring int) uint64    { return s.slotFree(ring) + Line }
func (s Shape) dataReady(ring int) uint64 { return s.slotFree(ring) + 2*Line }

// LaneProbe is the offset of the word that one queue pair raises at connect.
func (s Shape) LaneProbe(column, lane int) uint64 {
	return s.slotFree(s.rings()) + uint64(8*(column*s.Lanes+lane))
}

// Control returns a control block whose slots, signals and fingerprints are numbered
// from origin.
//
// SLOT_FREE numbers the first slot not yet read. Slot s goes by lane s%Lanes,
// and a lane's DATA_READY numbers the next slot that it will carry, so a slot
// is ready once that has passed it. FingerprintBuffers are stamped in the same way.
func (s Shape) Control(origin uint64) []byte {
	block := make([]byte, s.ControlBytes())
	put := func(offset, value uint64) { binary.NativeEndian.PutUint64(block[offset:], value) }
	put(inboxFree, origin)
	for n := origin; n != origin+FingerprintBuffers; n++ {
		put(inbox+n%FingerprintBuffers*FingerprintBufferBytes+FingerprintBytes, n)
	}
	for ring := range s.rings() {
		put(s.slotFree(ring), origin)
		put(s.signal(ring), origin)
		for n := origin; n != origin+uint64(s.Lanes); n++ {
			put(s.dataReady(ring)+n%uint64(s.Lanes)*Line, n)
		}
	}
	for ring := s.firstUserRing(); ring < s.rings(); ring++ {
		for index := range uint64(s.Depth) {
			put(LengthInbox(s.dataReady(ring), uint32(s.Lanes), index), origin-1)
		}
	}
	return block
}

// Column is an endpoint's index in its peer's row. Direction is 0 to send and 1
// to receive. The channel past the last carries fingerprints.
func Column(channel, direction int) int { return 2*channel + direction }

// ChannelOf returns the channel of a [Column].
func ChannelOf(column int) int { return column / 2 }

// DirectionOf returns the direction of a [Column].
func DirectionOf(column int) int { return column % 2 }

// Columns is the number of columns in a row.
func Columns(channels int) int { return Column(channels+1, 0) }

// Row returns the endpoints to one peer by column and VC, given the addresses of this rank's
// memory for that peer and of the peer's for this rank. If the peer is not
// mapped, the caller adds the queues and the keys.
func (s Shape) Row(local, remote uint64, mapped bool, origin uint64) [][VCs]Endpoint {
	row := make([][VCs]Endpoint, Columns(s.Channels))
	fresh := Endpoint{Slot: origin, Freed: origin, Signals: origin, Lanes: uint32(s.Lanes), NICs: 1}
	for i := range s.rings() {
		vc, channel := i/s.Channels, i%s.Channels
		ring := uint64(s.ControlBytes() + i*s.ChannelBytes)
		send, recv := fresh, fresh

		send.Ring, send.PeerRing = local+ring+uint64(s.RingBytes()), remote+ring
		if mapped {
			send.Ring = send.PeerRing
		}
		send.Counter = local + s.slotFree(i)
		send.PeerCounter = remote + s.dataReady(i)
		send.Signal = remote + s.signal(i)

		recv.Ring = local + ring
		recv.Counter = local + s.dataReady(i)
		recv.PeerCounter = remote + s.slotFree(i)
		recv.Signal = local + s.signal(i)

		row[Column(channel, 0)][vc], row[Column(channel, 1)][vc] = send, recv
	}
	send, recv := fresh, fresh
	send.Ring, send.PeerRing, send.Counter = local+outbox, remote+inbox, local+inboxFree
	if mapped {
		send.Ring = send.PeerRing
	}
	recv.Ring, recv.PeerCounter = local+inbox, remote+inboxFree
	row[Column(s.Channels, 0)][0], row[Column(s.Channels, 1)][0] = send, recv
	return row
}
