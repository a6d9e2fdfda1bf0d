package collectives

import (
	"context"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
	"github.com/ibchan/ibchan/internal/quick"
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
		count           uint32
		compares, roomy bool
		calls           [batchCalls]llCall
		// scalars has the values of the calls' scalars. Within an llCall they would lengthen llArgs too.
		scalars [batchCalls]uint64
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
	firstWorker   uint16 // of a batch's launch, which takes the call's first packet
	twoShot       bool
	ownShard      uint8 // the one that a second turn sends
	op            Op
	scalarKind    private.ScalarKind
	// ragged says that some address or length is no multiple of a word.
	ragged bool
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
	// llStageBytes of shared memory hold a packet that is not aligned.
	llStageBytes = packetBytes + wordBytes
)

// mostLLBlocks is how many blocks have packets.
func mostLLBlocks(g ibchan.Geometry) int { return min(g.Channels, abi.LLPackets/llWorkers) }

// An llGrid is the blocks of a launch, and the worker warps of each.
type llGrid struct{ blocks, workers int }

// llGridFor gives each packet a warp if it can. The first few blocks are only half full, which makes them quicker.
func (e *gpuExecutor) llGridFor(packets int) llGrid {
	blocks := min(max(min(quick.CeilDiv(packets, llWorkers/2), fewBlocks), quick.CeilDiv(packets, llWorkers)), mostLLBlocks(e.comm.Geometry()))
	return llGrid{blocks, min(quick.CeilDiv(packets, blocks), llWorkers)}
}

// llLaunch gives a launch its grid, in which each block has one more warp to compare the call. ragged says that some call is.
func (e *gpuExecutor) llLaunch(launch gpu.Launch, g llGrid, ragged bool) gpu.Launch {
	launch.Blocks, launch.Threads = g.blocks, (g.workers+1)*warpThreads
	if ragged {
		launch.SharedBytes = g.workers * e.comm.Size() * llStageBytes
	}
	return launch
}

// packets counts those of a shard.
func (l *llCall) packets() int { return quick.CeilDiv(int(l.shardBytes), packetBytes) }

// llCallOf describes a rank's part in a call, but for the addresses.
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

	l := llCall{shardBytes: uint32(c.shard), wholeBytes: uint32(c.shard * ranks), op: c.op}
	loads, stores := rankSet(1), senders
	if c.algorithm == TwoShot {
		// Each owner has a shard of the buffer, which goes through it.
		owners, shards := all, twoShotOwners(c.collective, ranks)
		if shards < ranks {
			owners &^= root
		}
		shard, _ := c.ownChunk(rank, ranks, shards)
		l.twoShot, l.ownShard = true, uint8(shard)
		l.shardBytes, l.wholeBytes = uint32(quick.RoundUp(quick.CeilDiv(c.shard, shards), wordBytes)), uint32(c.shard)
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

// A gpuLLCall is all that the LL kernels need of a call.
type gpuLLCall struct {
	llCall
	scalar uint64
	// These are for a launch that it has to itself.
	fingerprint channel.Fingerprint
	llGrid
	roomy bool
	// plain serves only a call that is alone, is not ragged and has no scalar.
	plain, general *gpu.Kernel
	// digest has what ranks compare of a call in a batch.
	digest digest
}

// describeLL leaves out the addresses and the scalar.
func (e *gpuExecutor) describeLL(c *call) gpuLLCall {
	l := gpuLLCall{llCall: llCallOf(c, e.comm.Rank(), e.comm.Size()), plain: e.ll.of(c), general: e.llBatch.of(c)}
	l.llGrid = e.llGridFor(l.packets())
	description := c.describe(l.blocks)
	l.fingerprint, l.roomy = description.Fingerprint(), e.roomy(l.blocks)
	c.addTo(&l.digest)
	return l
}

// bind adds what describeLL leaves out.
func (l *gpuLLCall) bind(c *call) {
	l.dst, l.src, l.scalar, l.scalarKind = c.dst.Ptr(), c.src.Ptr(), c.scalar.Value, c.scalar.Kind
	l.ragged = (uint64(l.dst|l.src)|uint64(l.shardBytes|l.wholeBytes))%wordBytes != 0
}

// enqueueLL launches l on the buffers of c, or adds it to the batch.
func (g *Group) enqueueLL(ctx context.Context, l *gpuLLCall, c *call) error {
	l.bind(c)
	if g.inBatch() {
		return g.postpone(ctx, l, c)
	}
	return g.began(ctx, string(c.collective), func() error { return g.gpu.runLL(l, g.launch) })
}

func (e *gpuExecutor) runLL(l *gpuLLCall, launch gpu.Launch) error {
	launch = e.llLaunch(launch, l.llGrid, l.ragged)
	if l.ragged || l.scalarKind != private.NoScalar {
		args := llBatchArgs{comm: e.handle(), fingerprint: l.fingerprint, count: 1, compares: true, roomy: l.roomy}
		args.calls[0], args.scalars[0] = l.llCall, l.scalar
		return e.comm.Launch(l.general, launch, gpu.Arg(&args))
	}
	return e.comm.Launch(l.plain, launch, gpu.Arg(&llArgs{e.handle(), l.fingerprint, l.llCall, l.roomy}))
}
