package layout

import (
	"encoding/binary"
	"unsafe"
)

// Sizes of the mailboxes of a pair of ranks.
const (
	Mailboxes        = 2
	MailboxBytes     = uint64(unsafe.Sizeof(Mailbox{}))
	FingerprintBytes = uint64(unsafe.Sizeof(Fingerprint{}))
)

// The control block that a rank keeps for each peer opens with these. Each
// channel's counters follow, a Line each: SLOT_FREE, the signal counter, and
// DATA_READY for each lane.
const (
	// Probe is a word for the round trip at connect.
	Probe = 0
	// Sink takes the results of the fetch-adds that IBGDA posts.
	Sink    = 8
	inbox   = Line
	outbox  = inbox + Mailboxes*MailboxBytes  // where a NIC reads this rank's mail
	express = outbox + Mailboxes*MailboxBytes // if the shape has rows
)

// A Shape sizes the memory that a rank keeps for one peer: the control block,
// the rings that the peer fills, and, if a NIC joins them, the staging rings.
type Shape struct {
	Channels, ChannelBytes, Lanes int
	// Express puts [ExpressRows] in the control block.
	Express bool
}

// ControlBytes is the size of the control block. It fills whole pages of any
// size, since a NIC may order accesses to it and to the rings differently.
func (s Shape) ControlBytes() int {
	const page = 64 << 10
	return (int(s.slotFree(s.Channels)) + page - 1) / page * page
}

// RingBytes is the size of all channels' rings in one direction.
func (s Shape) RingBytes() int { return s.Channels * s.ChannelBytes }

func (s Shape) counters() uint64 {
	if s.Express {
		return express + expressBytes
	}
	return express
}

func (s Shape) slotFree(channel int) uint64  { return s.counters() + uint64(channel*(2+s.Lanes)*Line) }
func (s Shape) signal(channel int) uint64    { return s.slotFree(channel) + Line }
func (s Shape) dataReady(channel int) uint64 { return s.slotFree(channel) + 2*Line }

// Control returns a control block whose slots, signals and mail are numbered
// from origin.
//
// SLOT_FREE numbers the first slot not yet read. Slot s goes by lane s%Lanes,
// and a lane's DATA_READY numbers the next slot that it will carry, so a slot
// is ready once that has passed it. Mailboxes are stamped in the same way.
func (s Shape) Control(origin uint64) []byte {
	block := make([]byte, s.ControlBytes())
	put := func(offset, value uint64) { binary.NativeEndian.PutUint64(block[offset:], value) }
	for n := origin; n != origin+Mailboxes; n++ {
		put(inbox+n%Mailboxes*MailboxBytes+FingerprintBytes, n)
	}
	for channel := range s.Channels {
		put(s.slotFree(channel), origin)
		put(s.signal(channel), origin)
		for n := origin; n != origin+uint64(s.Lanes); n++ {
			put(s.dataReady(channel)+n%uint64(s.Lanes)*Line, n)
		}
	}
	return block
}

// Column is an endpoint's place in its peer's row. Direction is 0 to send and 1
// to receive; the mail endpoint is the sender of the channel past the last.
func Column(channel, direction int) int { return 2*channel + direction }

// ChannelOf returns the channel of a [Column].
func ChannelOf(column int) int { return column / 2 }

// DirectionOf returns the direction of a [Column].
func DirectionOf(column int) int { return column % 2 }

// Columns is the number of endpoints in a row.
func Columns(channels int) int { return Column(channels, 0) + 1 }

// Row returns the endpoints to one peer, given the addresses of this rank's
// memory for that peer and of the peer's for this rank. If the peer is not
// mapped, the caller adds the queues and the keys.
func (s Shape) Row(local, remote uint64, mapped bool, origin uint64) []Endpoint {
	row := make([]Endpoint, Columns(s.Channels))
	fresh := Endpoint{Slot: origin, Freed: origin, Signals: origin, Lanes: uint32(s.Lanes), NICs: 1}
	for channel := range s.Channels {
		ring := uint64(s.ControlBytes() + channel*s.ChannelBytes)
		send, recv := fresh, fresh

		send.Ring, send.PeerRing = local+ring+uint64(s.RingBytes()), remote+ring
		if mapped {
			send.Ring = send.PeerRing
		}
		send.Counter = local + s.slotFree(channel)
		send.PeerCounter = remote + s.dataReady(channel)
		send.Signal = remote + s.signal(channel)

		recv.Ring = local + ring
		recv.Counter = local + s.dataReady(channel)
		recv.PeerCounter = remote + s.slotFree(channel)
		recv.Signal = local + s.signal(channel)

		row[Column(channel, 0)], row[Column(channel, 1)] = send, recv
	}
	mail := fresh
	mail.Ring, mail.PeerRing, mail.Counter = local+outbox, remote+inbox, local+inbox
	if mapped {
		mail.Ring = mail.PeerRing
	}
	row[len(row)-1] = mail
	return row
}
