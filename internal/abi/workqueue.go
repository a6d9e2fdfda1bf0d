package abi

import "unsafe"

// WorkQueue is an mlx5 queue pair as the owner of an IBGDA endpoint sees it. The
// endpoint has an array of them, one for each lane.
//
// A descriptor becomes one or two WQEs, of which only the last asks for a CQE.
// One thread may post while another polls, so no field is written by both.
//
//abigen:export
type WorkQueue struct {
	WQEs uint64
	CQEs uint64
	// SendRecord is zero if a goroutine rings for the owner. Doorbell is then a
	// word of host memory, which that goroutine watches.
	SendRecord uint64
	Doorbell   uint64
	CQRecord   uint64
	// Sink is where the results of atomics go, unread.
	Sink uint64
	// Produced numbers the next WQE, and Consumed the next CQE.
	Produced uint64
	Consumed uint64
	Number   uint32
	SinkKey  uint32
	WQECount uint32
	CQECount uint32

	// The rest is of the whole endpoint, and is kept with lane 0.

	// Completed numbers the first descriptor that has not yet taken effect.
	Completed uint64
	// Tickets is the address of Depth words, which say what lane each outstanding
	// descriptor took. One lane needs none.
	Tickets uint64
	Lanes   uint32
	Depth   uint32
	// Expendable is set if a descriptor that fails counts as completed.
	Expendable uint32
	_          [20]byte
}

// ProducedOffset is where a WorkQueue counts its requests.
const ProducedOffset = uint64(unsafe.Offsetof(WorkQueue{}.Produced))

// A Failure is what an error CQE says: from the lowest byte, the syndrome, the
// vendor's syndrome, and then the lane plus one. Zero is none.
type Failure uint32

// Syndromes returns the standard code and the vendor's.
func (f Failure) Syndromes() (code, vendor uint8) { return uint8(f), uint8(f >> 8) }

// Lane returns the lane whose queue pair failed.
func (f Failure) Lane() int { return int(f>>16) - 1 }
