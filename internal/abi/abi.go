// Package abi states, once, the memory that goroutines, kernels, proxies and
// peers share. The C and CUDA view, device/include/ibchan/layout.h, is generated
// from the marked declarations. The built-in kernels' arguments are stated beside
// their launches, and internal/cmd/abigen generates their headers too.
//
// Addresses are plain integers because they belong to a GPU or to another
// process as often as to this one. Counters are cumulative and never reset.
package abi

import (
	"strings"
	"time"
)

//go:generate go run ../cmd/abigen ../..

// Line is the distance between words that different parties write: one GPU
// cache line, or the two that a CPU prefetches together.
//
//abigen:export
const Line = 128

// SmallJob is the most ranks that all link to each other at the start, and compare
// their calls with each other. In a larger job only neighbours are sure to.
//
//abigen:export
const SmallJob = 32

// A VC is a virtual channel. Every channel has one for each kind of call, with its own ring
// and counters, so that no call can take the bytes or the signals of another kind. They share
// the channel's queue pairs, and so one of them is used at a time.
type VC uint16

// The virtual channels.
//
//abigen:export
const (
	// VCCollective carries the collectives and the plans of package collectives.
	VCCollective VC = iota
	// VCTransfer carries its sends and receives.
	VCTransfer
	// VCUser is what the user's own goroutines and kernels drive.
	VCUser

	VCs = 3
)

// Comm is what a kernel knows of its communicator.
//
//abigen:export
type Comm struct {
	// Endpoints is the address of Size rows of 2*(Channels+1) columns: each channel's sender
	// and receiver, and then those for fingerprints. A column has an endpoint for each VC.
	Endpoints uint64
	// State is the address of a State in GPU memory, which Size rows of Channels+1
	// tallies follow: that of fingerprints, and then each channel's.
	State uint64
	// Trace is the address of a TraceHead in GPU memory, or zero without a profiler.
	Trace uint64
	// Status is the address of a Status in host memory, which a PeerStatus for each
	// rank follows.
	Status       uint64
	TimeoutNanos uint64
	Rank         uint32
	Size         uint32
	Channels     uint32
	Depth        uint32
	SlotBytes    uint32
	QueueDepth   uint16
	// VC is the virtual channel that the kernel drives.
	VC VC
}

// Endpoint is the state of one (peer, channel, direction) on one VC. Posted, Completed and
// Flushes belong to the queue that all VCs share, and count only in the first one's endpoint.
//
//abigen:export
type Endpoint struct {
	// Ring is where the owner fills or reads slots: its own ring if it receives,
	// else the peer's mapped ring or, with a Queue, the staging ring.
	Ring uint64
	// Counter is what the owner waits on: SLOT_FREE, or lane 0's DATA_READY.
	Counter uint64
	// PeerCounter is what it raises: lane 0's DATA_READY, or SLOT_FREE.
	PeerCounter uint64
	// Queue is the address of a QueueHead, or zero if the peer is mapped.
	Queue uint64
	// Slot numbers the next slot to fill or read.
	Slot uint64
	// Freed is the value last seen in SLOT_FREE, or last put there by a receiver of fingerprints.
	Freed uint64
	// Posted numbers the next descriptor.
	Posted uint64
	// Completed is the value last seen in the QueueHead.
	Completed uint64
	// PeerRing is the ring's address at the peer.
	PeerRing uint64
	// Keys is the address of one Keys for each NIC.
	Keys uint64
	// Signal is the address of the signal counter, which is at the receiver.
	Signal uint64
	// Signals counts the signals sent or awaited. The endpoints for fingerprints have none, and
	// count here the labels sent and received.
	Signals uint64
	// Flushes counts a receiver's requests for a flush, which it makes after each
	// wait if NeedsFlush is set. A sender makes one after its gets, but counts those in the QueueHead,
	// and keeps here the lock of the warps that share it.
	Flushes uint64
	// WorkQueues is the address of a WorkQueue for each lane if the owner posts to
	// the NIC itself. No descriptors then follow the QueueHead.
	WorkQueues uint64
	// Lanes is zero until the peer has been linked.
	Lanes      uint32
	NICs       uint32
	NeedsFlush uint32
	// MaxPut is the most bytes that one descriptor may write, or zero for no limit.
	MaxPut uint32
}

// Keys are one NIC's keys to the memory that joins two ranks.
//
//abigen:export
type Keys struct {
	LocalControl  uint32
	RemoteControl uint32
	LocalRing     uint32
	RemoteRing    uint32
}

// Window is what a kernel knows of a window.
//
//abigen:export
type Window struct {
	// Addrs is the address of each rank's base address, mapped here if it can be.
	Addrs uint64
	// Keys is the address of a WindowKeys for each rank and NIC. A rank's are set once it is linked.
	Keys  uint64
	Bytes uint64
	// Multicast is an address at which a store reaches every rank's part, or zero.
	Multicast uint64
}

// WindowKeys are the keys to both parts of a window, on one NIC of a link. The local one depends on the
// peer too, since links may go through different NICs.
//
//abigen:export
type WindowKeys struct {
	Local  uint32
	Remote uint32
}

// QueueHead opens a descriptor queue. The descriptors follow it.
//
//abigen:export
type QueueHead struct {
	// Completed numbers the first descriptor that has not yet taken effect.
	Completed uint64
	// A kernel raises FlushWanted to have the NIC's writes to its GPU made visible,
	// and the proxy then raises Flushed to match. Both start at zero.
	FlushWanted uint64
	Flushed     uint64
	_           [Line - 24]byte
}

// Descriptor asks a proxy for a write, a signal, or a write and then a signal.
//
//abigen:export
type Descriptor struct {
	Local  uint64
	Remote uint64
	Bytes  uint64
	// Signal is the remote counter that gets Add, or zero for none.
	Signal    uint64
	Add       uint64
	LocalKey  uint32
	RemoteKey uint32
	SignalKey uint32
	Lane      uint32
	// Stamp is the descriptor's number plus one. Storing it publishes the rest.
	Stamp uint64
}

// ReadBit is the bit of a descriptor's Lane that turns its write into a read.
//
//abigen:export
const ReadBit = 31

// Label is what a sender says of its next message. It fits the smallest slot.
type Label struct {
	Count uint64
	Type  [8]byte
}

// A Length lets the receiver of a user's message check it. The sender of a slot writes one if the slot
// opens a message or is not full. A ring has one Length for each slot at each end: see [LengthInbox] and [LengthOutbox].
//
//abigen:export
type Length struct {
	// Slot numbers the slot. Any other number means that the slot came without a Length.
	Slot uint64
	// Bytes counts those of the message, from this slot on.
	Bytes uint64
}

// State is what a communicator's kernels share across launches.
//
//abigen:export
type State struct {
	// Failed is set by the first thread to find or hear of an error.
	Failed uint32
	// History hashes all calls so far, and Last is the last of them.
	History uint32
	Last    LogEntry
	_       [Line - 72]byte
	// Blocks counts the thread blocks that have started, whether or not they may go ahead.
	Blocks uint64
	// Rotations rises by LaunchTickets with each launch whose first channel depends on how many came before.
	Rotations uint64
	// Readers counts the threads of a launch that have ended their reads of peers' buffers, and returns to zero with the last.
	Readers uint32
	// Looked has when a wait for a peer last read the host's flags. Peers share the words in turn.
	Looked [16]uint32
	_      [Line - 84]byte
	LL     [LLPackets]LLState
}

// Tally counts what has happened on one channel to one peer.
//
//abigen:export
type Tally struct {
	Bytes  uint64
	Posts  uint64
	Stalls uint64
	_      [8]byte
}

// Status carries errors between the host and kernels.
//
//abigen:export
type Status struct {
	// Failed is set by the host to end all kernels.
	Failed uint32
	// While Hold is set, a kernel that has failed does not end.
	Hold uint32
	_    [Line - 8]byte
	// Fault is set by a kernel, after the fields below.
	Fault   Fault
	Awaited Awaited
	Peer    int32
	Channel int32
	Failure Failure
	_       [4]byte
	Mine    Fingerprint
	Theirs  Fingerprint
	_       [56]byte
	Log     CallLog
}

// Cause returns the text that ibchan::abort has written over Mine and Theirs. It is empty for any other range fault.
func (s *Status) Cause() string {
	return strings.TrimRight(string(AsBytes([]Fingerprint{s.Mine, s.Theirs})), "\x00")
}

// PeerStatus is what the host and kernels tell each other of one peer.
//
//abigen:export
type PeerStatus struct {
	// Gone is set by the host when the peer has left.
	Gone uint32
	// Ahead is set by the host when the peer has begun built-in collective number Sequence, and
	// all that it sent before has arrived. No message can come until this rank has begun that too.
	Ahead    uint32
	Sequence uint32
	_        [4]byte
	// Stalled is by Stall. A wait stores here how many times StallTime it has lasted,
	// whenever the host has taken the last value and left zero.
	Stalled [Stalls]uint32
}

// StallTime is how long a wait lasts before anybody looks for the reason, 134 ms. A kernel can
// count it by a shift.
const StallTime = time.Nanosecond << stallShift

//abigen:export
const stallShift = 27

// A Stall is a kind of long wait.
type Stall uint32

// The kinds of wait. An earlier kind says more about which rank is late.
//
//abigen:export
const (
	// StallCall is a wait for the peer to begin a collective.
	StallCall Stall = iota
	// StallMessage is a wait on another VC than VCCollective.
	StallMessage
	// StallData is a wait within a collective.
	StallData
	// StallNIC is a wait for this rank's own requests.
	StallNIC

	Stalls = 4
)

// Fault is why a kernel gave up.
type Fault uint32

// The faults. Zero is none.
//
//abigen:export
const (
	FaultTimeout Fault = iota + 1
	FaultPeerLeft
	FaultMismatch
	FaultRange
	FaultUnlinked
	FaultCompletion
	FaultPeerAhead
)

// StallOf returns the kind of a long wait.
func StallOf(vc VC, awaited Awaited) Stall {
	switch {
	case awaited == AwaitedCall:
		return StallCall
	case awaited == AwaitedCompletion:
		return StallNIC
	case vc == VCCollective:
		return StallData
	}
	return StallMessage
}

// Awaited is what a wait is for.
type Awaited uint32

// The things to wait for.
//
//abigen:export
const (
	AwaitedData Awaited = iota + 1
	AwaitedSlot
	AwaitedCompletion
	AwaitedSignal
	AwaitedCall
)

func (a Awaited) String() string {
	switch a {
	case AwaitedData:
		return "waiting for data"
	case AwaitedSlot:
		return "waiting for a free slot"
	case AwaitedCompletion:
		return "waiting for the NIC"
	case AwaitedSignal:
		return "waiting for a signal"
	case AwaitedCall:
		return "waiting for the peer to make the call, on the channel that compares calls"
	}
	return "waiting"
}

// Reached reports whether a counter has got to want, also across a wrap.
func Reached(counter, want uint64) bool { return int64(counter-want) >= 0 }
