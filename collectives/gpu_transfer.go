package collectives

import (
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/quick"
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
		// These are by group, and end with the numbers of flows and warps.
		firstFlow  [transferGroups + 1]uint32
		firstWarp  [transferGroups + 1]uint8
		warpGroups [transferWarps]uint8 // by warp
		roomy      bool                 // set only for a short call: see gpuExecutor.roomy
		words      [256]uint64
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
	transferWarps   = 16
	transferThreads = transferWarps * warpThreads
	// Each group needs one of the hardware's barriers.
	transferGroups = 15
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
	if args.table, err = e.place(e.entries, args.words[:], launch.Stream); err != nil {
		return err
	}
	// A peer's call may have more blocks than fit beside the early ones. But blocks start in order, and this call needs only the first.
	args.roomy = blocks < min(fewBlocks, e.comm.Geometry().Channels) && e.roomy(blocks)
	launch.Blocks, launch.Threads = blocks, transferThreads
	if launch.MappedPeers && flows > 0 && e.hasSoleTransfers() {
		warps := transferWarps
		if vc == abi.VCCollective && blocks < e.comm.Geometry().Channels {
			warps-- // Comparing takes as long as a short transfer, so it gets a warp of its own.
		}
		args.assignFlows(e.weights, sends, warps)
		if int(args.groups) == flows {
			return e.comm.Launch(e.transferMapped, launch, gpu.Arg(&args))
		}
	}
	args.assignFlows(e.weights, sends, transferWarps)
	// The rounding keeps the shapes of launches few.
	launch.SharedBytes = quick.RoundUp(flows*positionBytes, 1<<10)
	return e.comm.Launch(e.transfer, launch, gpu.Arg(&args))
}

// hasSoleTransfers reports whether each flow has one transfer, or one copy within the rank.
func (e *gpuExecutor) hasSoleTransfers() bool {
	want := len(e.flows)
	if int(e.flows[want-1].peer) == e.comm.Rank() {
		want++
	}
	return len(e.transfers) == want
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
	e.flows, e.weights, e.transfers, blocks = e.flows[:0], e.weights[:0], e.transfers[:0], 1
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
		weight := flowWeight
		for _, t := range e.transfers[first:] {
			weight += int(t.bytes)
		}
		if peer == e.comm.Rank() {
			weight /= 2 // Each copy is listed twice.
		}
		e.flows, e.weights, first = append(e.flows, f), append(e.weights, weight), len(e.transfers)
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
	tile := min(quick.RoundUp(blockShare(bytes, g.Channels), pieceBytes), g.SlotBytes())
	return min(quick.CeilDiv(bytes, tile), g.Channels)
}

// flowWeight is the bytes that take about as long as starting a flow.
const flowWeight = 512 << 10

// assignFlows gives the flows that send half of the warps, and those that receive the other half. No group does both.
func (a *transferArgs) assignFlows(weights []int, sends, warps int) {
	a.groups = 0
	if sends > 0 && sends < len(weights) {
		a.addGroups(weights[:sends], warps/2, transferGroups/2)
		weights = weights[sends:]
	}
	a.addGroups(weights, warps-int(a.firstWarp[a.groups]), transferGroups-int(a.groups))
}

// addGroups deals out warps in proportion to the flows' weights, in up to so many groups. Flows that earn no
// warp of their own share a group.
func (a *transferArgs) addGroups(weights []int, warps, groups int) {
	firstFlow, firstWarp, total := a.firstFlow[a.groups], int(a.firstWarp[a.groups]), 0
	for _, w := range weights {
		total += w
	}
	dealt, sum := 0, 0
	endGroup := func(flows, endWarp int) {
		for ; dealt < endWarp; dealt++ {
			a.warpGroups[firstWarp+dealt] = uint8(a.groups)
		}
		a.groups++
		a.firstFlow[a.groups], a.firstWarp[a.groups] = firstFlow+uint32(flows), uint8(firstWarp+endWarp)
	}
	for i, w := range weights {
		sum += w
		if end := (sum*warps + total/2) / total; end > dealt && end < warps && groups > 1 {
			endGroup(i+1, end)
			groups--
		}
	}
	endGroup(len(weights), warps)
}
