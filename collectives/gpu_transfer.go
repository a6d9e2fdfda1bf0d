package collectives

import (
	"math/bits"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
)

// The transfer kernel's table holds the flows, and then the transfers.
//
//abigen:export
type (
	transferArgs struct {
		comm          abi.Comm
		call          channel.Fingerprint
		table         gpu.Ptr `cuda:"const u64*"` // or zero if the table fits words
		groups, flows uint32
		firstFlow     [2*sideGroups + 1]uint32 // by group
		words         [256]uint64
	}
	gpuFlow struct {
		peer, receives uint32
		first, end     uint32 // its transfers
	}
	// A copy within the rank takes two of these: its target, and then its source.
	gpuTransfer struct {
		data  gpu.Ptr
		bytes uint64
	}
)

//abigen:export
const (
	transferThreads = 512
	// sideGroups is the most groups that send, and the most that receive.
	sideGroups = 4
	// positionBytes is the shared memory that a flow takes.
	positionBytes = 16
)

// runTransfers carries out all transfers in one launch, so that a call either sends nothing
// or goes ahead whole.
func (e *gpuExecutor) runTransfers(call *channel.Call, vc abi.VC, s *schedule, launch gpu.Launch) (err error) {
	blocks := e.encodeTransfers(s)
	flows := len(e.flows)
	if flows == 0 && vc != abi.VCCollective {
		return nil
	}
	args := transferArgs{comm: private.Of(e.comm).PreparedHandle(vc), call: call.Fingerprint(), flows: uint32(flows)}
	sends := slices.IndexFunc(s.flows, func(f flow) bool { return f.receives })
	if sends < 0 {
		sends = len(s.flows)
	}
	args.assignFlows(sends, flows-sends)
	if args.table, err = e.place(e.entries, args.words[:], launch.Stream); err != nil {
		return err
	}
	// The rounding keeps the shapes of launches few.
	launch.Blocks, launch.Threads, launch.SharedBytes = blocks, transferThreads, roundUp(flows*positionBytes, 1<<10)
	return e.comm.Launch(e.transfer, launch, gpu.Arg(&args))
}

// place copies a call's table to the words of its argument, and returns zero. If it does not fit, place
// stores it on the GPU and returns where.
func (e *gpuExecutor) place(table []byte, words []uint64, stream gpu.Stream) (gpu.Ptr, error) {
	if copy(abi.AsBytes(words), table) == len(table) {
		return 0, nil
	}
	err := e.store(table, stream)
	return e.table.Ptr, err
}

// encodeTransfers fills e.entries with the kernel's table, and returns how many blocks it needs.
// Copies within the rank make a last flow, which counts as one that receives.
func (e *gpuExecutor) encodeTransfers(s *schedule) (blocks int) {
	e.flows, e.transfers, blocks = e.flows[:0], e.transfers[:0], 1
	addTransfer := func(i int) {
		b := &s.transfers[i].buffer
		e.transfers = append(e.transfers, gpuTransfer{b.Ptr(), uint64(b.Len())})
		blocks = max(blocks, channelsOf(b.Len(), e.comm.Geometry()))
	}
	first := 0
	endFlow := func(peer int, receives bool) {
		f := gpuFlow{peer: uint32(peer), first: uint32(first), end: uint32(len(e.transfers))}
		if receives {
			f.receives = 1
		}
		e.flows, first = append(e.flows, f), len(e.transfers)
	}
	for _, f := range s.flows {
		for _, i := range f.indexes {
			addTransfer(i)
		}
		endFlow(f.peer, f.receives)
	}
	for n, i := range s.ownRecvs {
		if !s.inPlace(n) {
			addTransfer(i)
			addTransfer(s.ownSends[n])
		}
	}
	if len(e.transfers) > first {
		endFlow(e.comm.Rank(), true)
	}
	e.entries = append(append(e.entries[:0], abi.AsBytes(e.flows)...), abi.AsBytes(e.transfers)...)
	return blocks
}

// channelsOf counts the channels that the kernel gives a share of a transfer.
func channelsOf(bytes int, g ibchan.Geometry) int {
	tile := min(roundUp(blockShare(bytes, g.Channels), pieceBytes), g.SlotBytes())
	return min(ceilDiv(bytes, tile), g.Channels)
}

// assignFlows shares the flows among a power of two of groups. No group both sends and receives.
func (a *transferArgs) assignFlows(sends, receives int) {
	each := 1 << bits.Len(uint(min(max(sends, receives, 1), sideGroups)-1))
	first := 0
	for _, flows := range []int{sends, receives} {
		for g := 1; g <= each && flows > 0; g++ {
			a.groups++
			a.firstFlow[a.groups] = uint32(first + flows*g/each)
		}
		first += flows
	}
	a.groups = max(a.groups, 1)
}
