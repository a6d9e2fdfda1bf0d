package collectives

import (
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
)

//abigen:export
type (
	zeroCopyArgs struct {
		comm          abi.Comm
		call          channel.Fingerprint
		input, output gpuBuffer
		// offers is set if the rank has offered its buffers.
		offers           gpu.Ptr `cuda:"const struct Offers*"`
		first, bytes     uint64  // this rank's part of the buffers that peers share
		tileBytes        uint32
		team             uint32 // how many blocks share each tile
		sources, targets zeroCopySide
		op               Op
	}
	// A zeroCopySide has the ranks whose inputs the kernel reads, or whose outputs it writes. Unless it is shared, that is only this one.
	zeroCopySide struct {
		first, ranks uint8
		shared       bool
	}
)

// The staging of so many worker warps takes 192 KiB of shared memory, which some GPUs lack.
//
//abigen:export
const zeroCopyWorkers = 16

func (c *call) zeroCopySides(ranks int) (sources, targets zeroCopySide) {
	own, root, all := zeroCopySide{ranks: 1}, zeroCopySide{uint8(c.root), 1, true}, zeroCopySide{0, uint8(ranks), true}
	switch c.collective {
	case plan.ReduceScatter:
		return all, own
	case plan.AllGather:
		return own, all
	case plan.Broadcast:
		return root, all
	case plan.ReduceToRoot:
		return all, root
	}
	return all, all
}

// zeroCopyTiling cuts the buffer of an allreduce, a broadcast or a reduce into a chunk for each rank that works on it.
func (j *job) zeroCopyTiling(c plan.Collective, shard int) tiling {
	n := needs{chunks: 1, channels: 1, parts: 1}
	if c == plan.AllReduce || c.HasRoot() && j.ranks == 2 {
		n.chunks = j.ranks // The one link of a pair carries as much whoever does the work.
	} else if c.HasRoot() {
		n.chunks = twoShotOwners(c, j.ranks)
	}
	return n.tiling(j.geometry, shard, pieceBytes, false)
}

func (e *gpuExecutor) runZeroCopy(c *call, launch gpu.Launch) error {
	c.digest.add(zeroCopyWorkers) // A peer whose GPU takes the executor must not seem to agree.
	description := c.describe(c.tiling.replicas)
	args := zeroCopyArgs{
		comm: e.handle(), call: description.Fingerprint(), input: bufferOnGPU(&c.src), output: bufferOnGPU(&c.dst), offers: e.offersFor(c),
		tileBytes: uint32(c.tiling.tile), team: 1, op: c.op,
	}
	args.sources, args.targets = c.zeroCopySides(e.comm.Size())
	if chunk, owns := c.ownChunk(e.comm.Rank(), e.comm.Size(), c.tiling.chunks); owns {
		args.first, args.bytes = uint64(c.tiling.start(chunk)), uint64(c.tiling.length(chunk))
	}
	// Each block usually takes a range of its own, which spares the TLBs. But an allreduce writes as
	// much as it reads, so DRAM is its limit, and DRAM does better when all blocks share one range.
	if c.collective == plan.AllReduce {
		args.tileBytes, args.team = maxTileBytes, uint32(c.tiling.replicas)
	}
	launch.Blocks, launch.Threads = c.tiling.replicas, (zeroCopyWorkers+controlWarps)*warpThreads
	if c.reduces() {
		launch.SharedBytes = zeroCopyWorkers * stagingBytes
	}
	return e.comm.Launch(e.zeroCopy.of(c), launch, gpu.Arg(&args))
}
