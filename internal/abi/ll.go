package abi

import "unsafe"

// Up to LLRanks GPUs that map each other exchange short messages by the LL (low latency)
// protocol. Its packets carry their own flags, and so need no counter and no fence. See
// collectives/kernels/ll_packet.cuh.
//
//abigen:export
const (
	LLRanks = 8
	// LLPackets is how many packets a rank keeps for each peer, in two copies each.
	LLPackets = 512
	// LLOffset is the packets' distance from the first fingerprint buffer that the peer fills.
	LLOffset = uint32(llPackets - inbox)
	// OfferOffset is the same for the peer's [Offer], which follows them.
	OfferOffset = LLOffset + 2*LLPackets*uint32(unsafe.Sizeof(LLPacket{}))
)

const llBytes = uint64(OfferOffset-LLOffset) + Line

// An Offer says where a rank maps the buffers of a peer's call. See collectives/kernels/offer.cuh.
//
//abigen:export
type Offer struct {
	Input, Output uint64
	// Number is that of the call's fingerprint among those that the peer has sent.
	Number uint64
}

// An LLState is how far the packets of one index have got.
//
//abigen:export
type LLState struct {
	// Turn counts their exchanges.
	Turn uint32
	// Flags has a byte of the flags that the next copy's words were last sent with, by rank, and then a byte of those
	// that they last came with. The other copy's two bytes follow.
	Flags uint32
}

// A LLPacket is an LL packet: 16 bytes from each lane of a warp. The lowest bit of every word is its flag.
//
//abigen:export
type LLPacket struct {
	Words [64]uint64
	// Displaced has the lowest bits of the lanes' first and second words in its high halves, and the flag in its low.
	Displaced [2]uint64
	_         [Line - 16]byte
}
