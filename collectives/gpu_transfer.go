package collectives

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
)

// These mirror kernels/transfer.cu.
type (
	gpuTransfer struct {
		data  gpu.Ptr
		bytes uint64
		// typ is the type's name or, if the peer is this rank, where to copy from.
		typ                 uint64
		peer                uint32
		group, elementBytes uint8
		receives            bool
	}
	transferArgs struct {
		comm                     ibchan.Handle
		call                     channel.Fingerprint
		agrees, count, groups, _ uint32
		transfers                [maxTransfers]gpuTransfer
	}
)

const (
	maxTransfers    = 96
	transferThreads = 512
	// sideGroups is the most groups that send, and the most that receive.
	sideGroups = 4
)

// distance is how far a transfer goes round the ring of ranks. It is the same at
// both ends, so ranks that take transfers in its order never wait in a circle.
func (e *gpuExecutor) distance(t gpuTransfer) int {
	d := int(t.peer) - e.comm.Rank()
	if t.receives {
		d = -d
	}
	return (d + e.comm.Size()) % e.comm.Size()
}

// order readies transfers for runTransfers.
func (e *gpuExecutor) order(transfers []Transfer) error {
	e.ordered = e.ordered[:0]
	for i := range transfers {
		t := &transfers[i]
		var name [8]byte
		copy(name[:], t.buffer.Type().String())
		encoded := gpuTransfer{
			data: t.buffer.Ptr(), bytes: uint64(t.buffer.Len()), typ: binary.NativeEndian.Uint64(name[:]),
			peer: uint32(t.peer), elementBytes: uint8(t.buffer.Type().Size()), receives: t.receives,
		}
		if t.peer == e.comm.Rank() {
			if encoded.typ = uint64(transfers[mateOf(transfers, i)].buffer.Ptr()); !t.receives || encoded.typ == uint64(encoded.data) {
				continue
			}
		}
		e.ordered = append(e.ordered, encoded)
	}
	slices.SortStableFunc(e.ordered, func(a, b gpuTransfer) int { return cmp.Compare(e.distance(a), e.distance(b)) })
	for i := maxTransfers; i < len(e.ordered); i++ {
		if e.distance(e.ordered[i]) == e.distance(e.ordered[i-maxTransfers]) {
			return fmt.Errorf("more than %d transfers are with rank %d and the rank as far away on the other side; on a GPU, split the call",
				maxTransfers, e.ordered[i].peer)
		}
	}
	return nil
}

// runTransfers launches as many kernels as it takes, and never parts two transfers
// of one distance.
func (e *gpuExecutor) runTransfers(call *channel.Call, agrees bool, launch gpu.Launch) error {
	for left := e.ordered; len(left) > 0 || agrees; agrees = false {
		n := min(len(left), maxTransfers)
		for n < len(left) && e.distance(left[n]) == e.distance(left[n-1]) {
			n--
		}
		args := transferArgs{comm: e.comm.Handle(), call: call.Fingerprint(), count: uint32(n), groups: e.deal(left[:n])}
		if agrees {
			args.agrees = 1
		}
		launch.Blocks, launch.Threads = 1, transferThreads
		for i, t := range left[:n] {
			args.transfers[i], launch.Blocks = t, max(launch.Blocks, channelsOf(int(t.bytes), e.comm.Geometry()))
		}
		if err := e.comm.Launch(e.transfer, launch, gpu.Arg(&args)); err != nil {
			return err
		}
		left = left[n:]
	}
	return nil
}

// channelsOf counts the channels that each_tile gives a share of a transfer.
func channelsOf(bytes int, g ibchan.Geometry) int {
	tile := min(roundUp(ceilDiv(max(bytes, 1), g.Channels), pieceBytes), g.SlotBytes())
	return min(ceilDiv(bytes, tile), g.Channels)
}

// deal gives each peer and direction to a group, and returns how many there are. No
// group both sends and receives.
func (e *gpuExecutor) deal(transfers []gpuTransfer) uint32 {
	var peers, last [2]uint32 // by direction: how many so far, and the last plus one
	side := func(t *gpuTransfer) int {
		if t.receives {
			return 1
		}
		return 0
	}
	for i := range transfers {
		t := &transfers[i]
		if s := side(t); last[s] != t.peer+1 {
			peers[s], last[s] = peers[s]+1, t.peer+1
		}
		t.group = uint8((peers[side(t)] - 1) % sideGroups)
	}
	each := uint32(1) << bits.Len32(min(max(peers[0], peers[1], 1), sideGroups)-1)
	if peers[0] == 0 || peers[1] == 0 {
		return each
	}
	for i := range transfers {
		transfers[i].group += uint8(side(&transfers[i])) * uint8(each)
	}
	return 2 * each
}
