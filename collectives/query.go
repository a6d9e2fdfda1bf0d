package collectives

import (
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// A job is what stays the same for all calls of a communicator.
type job struct {
	ranks, hosts int
	// hostOf and rails are by rank. rails is nil if all NICs can reach each other.
	hostOf, rails []int
	// most and fewest are the ranks of the largest host and of the smallest.
	most, fewest int
	// hostsMapped says that the ranks of each host map each other, and allMapped that all ranks do.
	hostsMapped, allMapped, onGPU bool
	// sockets says that the NICs are the tcp NIC.
	sockets bool
	// fansOut says that the ranks have fanout rings.
	fansOut  bool
	geometry ibchan.Geometry
	// sharedBytes is the shared memory of a block on this rank's GPU. Ranks may differ in
	// it, so no algorithm may be chosen by it.
	sharedBytes int
	model       model
}

func jobOf(comm *ibchan.Comm) job {
	t, network, nic := comm.Topology(), private.Of(comm).Network(), rdmaLink
	if network.TCP && slices.Max(t.Hosts) == 0 {
		nic = loopbackLink
	} else if network.TCP {
		nic = tcpLink
	}
	j := newJob(t.Hosts, comm.Geometry(), nic)
	j.rails, j.allMapped, j.hostsMapped, j.sockets = network.Rails, t.Mapped, network.HostsMapped, network.TCP && !t.Mapped
	j.fansOut = network.FanoutRings != nil
	if device := comm.Device(); device != nil {
		j.onGPU, j.sharedBytes = true, device.SharedBytes()
	}
	return j
}

func newJob(hostOf []int, g ibchan.Geometry, nic link) job {
	sizes := make([]int, slices.Max(hostOf)+1)
	for _, host := range hostOf {
		sizes[host]++
	}
	j := job{ranks: len(hostOf), hosts: len(sizes), hostOf: hostOf, most: slices.Max(sizes), fewest: slices.Min(sizes), geometry: g}
	if j.hosts == 1 {
		// The model is asked only if these ranks do not all map each other.
		j.model = model{hosts: j.ranks, most: 1, fewest: 1, crossings: j.ranks}
	} else {
		j.model = model{hosts: j.hosts, most: j.most, fewest: j.fewest}
		for rank, host := range hostOf {
			if host != hostOf[(rank+1)%j.ranks] {
				j.model.crossings++
			}
		}
	}
	j.model.ranks, j.model.nic, j.model.slot, j.model.window = j.ranks, nic, g.SlotBytes(), g.Channels*g.SlotBytes()
	return j
}

// A query is all that the table's conditions know of a call. It is the same on all ranks, so
// they choose alike. It is passed by value, which keeps it off the heap.
type query struct {
	*job
	*entry
	// shard is the bytes of the largest shard.
	shard int
	// width is that of the call's wide partial results. Zero means 1.
	width         int
	deterministic bool
	// registered says that both buffers are in windows, and multicast that dst's window has it.
	registered, multicast bool
	// offered says that the ranks tell each other where their buffers are.
	offered bool
}

const (
	// smallJob is the most ranks for which Auto links all pairs.
	smallJob = abi.SmallJob

	// Up to these sizes, a call between mapped ranks spends its time on hops and not on bytes.
	oneShotBytes = 256 << 10 // that a rank receives
	starBytes    = 1 << 20   // that a root sends or receives
	pairBytes    = 8 << 20   // between two GPUs
	// lendingPairBytes take so long on a socket that a second hop does not show.
	lendingPairBytes = 256 << 10
	// LL beats zero copy until it has this much to send to each peer, or to all.
	llBesideZeroCopyBytes, allLLBesideZeroCopyBytes = 512 << 10, 1536 << 10
	// llPasses is how often the blocks of an LL kernel may go round before slots and their fences cost less.
	llPasses = 4
	// allLLBytes is the most that every rank sends by LL in a turn. Beyond it slots are quicker, and so is an offer.
	allLLBytes = 3 << 20
)

func always(query) bool { return true }

func (q query) small() bool { return q.ranks <= smallJob }

func (q query) shardsRegistered() bool  { return q.registered && !q.llBeatsZeroCopy(Direct) }
func (q query) shardsMulticast() bool   { return q.multicast && q.shardsRegistered() }
func (q query) buffersRegistered() bool { return q.registered && !q.llBeatsZeroCopy(TwoShot) }

func (q query) oneShotWins() bool {
	if q.ranks != 2 {
		return q.shard*(q.ranks-1) <= q.oneHopBytes(oneShotBytes)
	}
	// A pair sends as much either way. But two shots read less, and fit LL up to twice the size.
	return !q.hasLL() || q.shard < pairBytes && q.fitsLL(OneShot) == q.fitsLL(TwoShot)
}

// isLongLendingPair reports whether two shots beat one on sockets. A pair sends as much either way. But one shot in place
// overwrites what it has just sent, and so must first copy it for a replay.
func (q query) isLongLendingPair() bool {
	return q.ranks == 2 && q.sockets && !q.onGPU && q.shard >= lendingPairBytes
}

// oneHopBytes returns a limit for GPUs as it is for this job. A core copies less in the time of a hop.
func (q query) oneHopBytes(onGPU int) int {
	if q.onGPU {
		return onGPU
	}
	return onGPU / 4
}

// starWins reports whether the root's link carries so little that a second hop would cost more.
func (q query) starWins() bool {
	return q.ranks <= 2 || q.shard*(q.ranks-1) <= q.oneHopBytes(starBytes)
}

// fitsPAT reports whether a slot holds a word from half of all ranks. A barrier sends none.
func (q query) fitsPAT() bool {
	return q.collective == plan.Barrier || q.geometry.SlotBytes() >= q.ranks*wordBytes
}

// fitsTwoLevel reports whether a slot holds a word from each rank of a host, if the call combines their messages.
func (q query) fitsTwoLevel() bool {
	combines := q.collective == plan.Gather || q.collective == plan.Scatter || q.collective == plan.AllToAll && !q.uneven
	return !combines || q.hosts == 1 || q.geometry.SlotBytes() >= q.most*wordBytes
}

// fitsLeader is fitsTwoLevel, but a leader also sends the shards of all ranks in one slot.
func (q query) fitsLeader() bool {
	return q.fitsTwoLevel() && (q.collective != plan.ReduceScatter && q.collective != plan.AllGather || q.fitsPAT())
}

// fitsChain reports whether a slot holds a word of the widest partial result.
func (q query) fitsChain() bool { return q.geometry.SlotBytes() >= reduce.MaxWidth*wordBytes }

// fitsHierarchical reports whether one step can take all ranks of a host, which a GPU limits.
func (q query) fitsHierarchical() bool { return !q.onGPU || q.most < smallJob }

// fitsDirectKernel leaves an allgather to the executor if that can use fanout rings.
func (q query) fitsDirectKernel(Algorithm) bool { return q.small() && (q.reduces || !q.fansOut) }

// hasLL reports whether the job's links have buffers for LL packets.
func (j *job) hasLL() bool { return j.onGPU && j.allMapped && j.ranks <= abi.LLRanks }

// toEachPeer returns the bytes that a direct algorithm sends in each of its exchanges.
func (q query) toEachPeer(a Algorithm) int {
	if a == TwoShot {
		return quick.CeilDiv(q.shard, twoShotOwners(q.collective, q.ranks))
	}
	return q.shard
}

// twoShotOwners counts the ranks that share the buffer of a two-shot call. A root's link has the whole buffer to carry already.
func twoShotOwners(c plan.Collective, ranks int) int {
	if c.HasRoot() {
		return max(ranks-1, 1)
	}
	return ranks
}

// ownChunk returns the chunk that a rank works on. If fewer ranks own a chunk than take part, the root has none.
func (c *call) ownChunk(rank, ranks, owners int) (chunk int, owns bool) {
	switch {
	case !c.collective.HasRoot() || owners == ranks || rank < c.root:
		return rank, true
	case rank == c.root:
		return 0, false
	}
	return rank - 1, true
}

func (q query) fitsLL(a Algorithm) bool {
	most := min(llPasses*llPassBytes*mostLLBlocks(q.geometry), q.geometry.Channels*q.geometry.SlotBytes())
	if a == TwoShot && q.collective.HasRoot() {
		most *= max(q.ranks/2, 1) // A pass has fewer packets than an allreduce's, but two hops by slots cost as much.
	} else if !q.collective.HasRoot() {
		most = min(most, allLLBytes/max(q.ranks-1, 1))
	}
	return q.hasLL() && q.shard > 0 && q.toEachPeer(a) <= most
}

// llBeatsZeroCopy reports whether a call is so short that LL costs less than two peer barriers.
func (q query) llBeatsZeroCopy(a Algorithm) bool {
	sent := q.toEachPeer(a)
	return q.fitsLL(a) && sent <= llBesideZeroCopyBytes && sent*(q.ranks-1) <= allLLBesideZeroCopyBytes
}

// fitsZeroCopyKernel reports whether each block has its shared memory, and an LL packet for its
// peer barriers. A call with a root needs offers: a rank finds a peer's buffer in a window at the offset of its own,
// and only the root has both buffers.
func (q query) fitsZeroCopyKernel(Algorithm) bool {
	return (q.offered || !q.collective.HasRoot()) && q.hasLL() && q.shard > 0 && q.sharedBytes >= zeroCopyWorkers*stagingBytes+fixedSharedBytes &&
		q.zeroCopyTiling(q.collective, q.shard).replicas <= abi.LLPackets
}
