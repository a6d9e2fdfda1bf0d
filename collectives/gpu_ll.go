package collectives

import (
	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
)

//abigen:export
type (
	llArgs struct {
		comm        abi.Comm
		fingerprint channel.Fingerprint
		call        llCall
		roomy       bool // see gpuExecutor.roomy
	}
	llBatchArgs struct {
		comm            abi.Comm
		fingerprint     channel.Fingerprint
		offers          gpu.Ptr `cuda:"const struct Offers*"` // set if the rank has offered its buffers
		count           uint32
		compares, roomy bool
		calls           [batchCalls]llCall
	}
)

// An llCall is a collective as the LL kernel runs it. A lane keeps a word for each rank. It loads some of them, and exchanges
// some with their ranks in the first turn. In a reduction, a rank that has every peer's word then sets all to their reduction. A two-shot
// call passes that on in a second turn, or else the one word that came. At last the lane stores some of the words.
type llCall struct {
	dst gpu.Ptr
	src gpu.Ptr `cuda:"const char*"`
	// The end of the larger buffer may cut the last shards short.
	shardBytes, wholeBytes uint32
	turns                  [2]llTurn
	// The shards of src and dst go to these ranks in order. If only rank 0's word is loaded, it stands for all.
	loads, stores rankSet
	twoShot       bool
	ownShard      uint8 // the one that a second turn sends
	firstBlock    uint8 // in a batch
	op            Op
}

type llTurn struct{ to, from rankSet }

// A rankSet has a bit for each of up to abi.LLRanks ranks.
type rankSet = uint8

//abigen:export
const (
	packetBytes = warpThreads * wordBytes // the payload of an LL packet
	llWorkers   = 16                      // in a block, at most
	// llPassBytes is what such a block sends each peer before it waits for theirs.
	llPassBytes = llWorkers * packetBytes
)

// mostLLBlocks is how many blocks have packets.
func mostLLBlocks(g ibchan.Geometry) int { return min(g.Channels, abi.LLPackets/llWorkers) }

// llCallOf describes a rank's part in a call.
func llCallOf(c *call, rank, ranks int) llCall {
	all, own, root := rankSet(1<<ranks-1), rankSet(1<<rank), rankSet(1<<c.root)
	// In a call by one turn, these send and those receive.
	senders, receivers := all, all
	if c.fromRoot() {
		senders = root
	} else if c.toRoot() {
		receivers = root
	}
	ifIn := func(ranks, set rankSet) rankSet {
		if ranks&own == 0 {
			return 0
		}
		return set
	}
	turn := func(senders, receivers rankSet) llTurn {
		return llTurn{to: ifIn(senders, receivers&^own), from: ifIn(receivers, senders&^own)}
	}

	l := llCall{dst: c.dst.Ptr(), src: c.src.Ptr(), shardBytes: uint32(c.shard), wholeBytes: uint32(c.shard * ranks), op: c.op}
	loads, stores := rankSet(1), senders
	if c.algorithm == TwoShot {
		// Each owner has a shard of the buffer, which goes through it.
		owners := all
		l.twoShot, l.ownShard = true, uint8(rank)
		if c.collective.HasRoot() && ranks > 1 {
			owners &^= root
			if rank > c.root {
				l.ownShard--
			}
		}
		l.shardBytes, l.wholeBytes = uint32(roundUp(ceilDiv(c.shard, twoShotOwners(c.collective, ranks)), wordBytes)), uint32(c.shard)
		l.turns, loads, stores = [2]llTurn{turn(senders, owners), turn(owners, receivers)}, owners, owners
	} else {
		l.turns[0] = turn(senders, receivers)
		if c.shape.Inputs > 1 {
			loads = all
		}
		if c.reduces() {
			stores = own
		}
	}
	l.loads, l.stores = ifIn(senders, loads), ifIn(receivers, stores)
	return l
}

func (l *llCall) ragged() bool {
	return (uint64(l.dst|l.src)|uint64(l.shardBytes|l.wholeBytes))%wordBytes != 0
}

// roomy reports whether a launch leaves room for the peers that share the GPU, even if all other ranks' next
// collectives have started early.
func (e *gpuExecutor) roomy(blocks int) bool {
	return blocks+(e.sharers-1)*(blocks+e.comm.Geometry().Channels) <= e.comm.Device().Multiprocessors()
}

func (e *gpuExecutor) runLL(c *call, launch gpu.Launch) error {
	l := llCallOf(c, e.comm.Rank(), e.comm.Size())
	shard := int(l.shardBytes)
	blocks := min(max(min(ceilDiv(shard, pieceBytes), fewBlocks), ceilDiv(shard, llPassBytes)), mostLLBlocks(e.comm.Geometry()))
	launch.Blocks, launch.Threads = blocks, (min(ceilDiv(shard, blocks*packetBytes), llWorkers)+1)*warpThreads
	description := c.describe(blocks)
	if l.ragged() || c.offers {
		args := llBatchArgs{comm: e.handle(), fingerprint: description.Fingerprint(), offers: e.offersFor(c), count: 1, compares: !c.offers, roomy: e.roomy(blocks)}
		args.calls[0] = l
		return e.launchStaged(c, e.llBatch.of(c), &args.fingerprint, launch, gpu.Arg(&args))
	}
	args := llArgs{e.handle(), description.Fingerprint(), l, e.roomy(blocks)}
	return e.comm.Launch(e.ll.of(c), launch, gpu.Arg(&args))
}
