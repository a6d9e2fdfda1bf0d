package collectives

import (
	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
)

//abigen:export
type directArgs struct {
	comm abi.Comm
	call channel.Fingerprint
	dst  gpu.Ptr
	src  gpu.Ptr `cuda:"const char*"`
	// offers is set if the rank has offered its buffers.
	offers     gpu.Ptr `cuda:"const struct Offers*"`
	shardBytes uint64
	tileBytes  uint32
	op         Op
	scalar     private.Scalar
}

// A block has a group that sends and one that receives, each of directWorkers worker warps. No
// other split of 16 warps was faster for all numbers of ranks on an H100.
//
//abigen:export
const (
	directWorkers = 8
	directThreads = 2 * (directWorkers + controlWarps) * warpThreads
)

// directTileBytes is how much of a slot the kernel uses with many channels to many mapped peers. It keeps all those rings
// busy at once, and more would push them out of the cache.
const directTileBytes = 32 << 10

// directGeometry returns the part of the job's geometry that the kernel uses.
func (j *job) directGeometry() ibchan.Geometry {
	g := j.geometry
	if j.ranks > 3 && g.Channels > fewBlocks && j.allMapped {
		g.ChannelBytes = min(g.ChannelBytes, g.Depth*directTileBytes)
	}
	return g
}

func (e *gpuExecutor) runDirect(c *call, g ibchan.Geometry, launch gpu.Launch) error {
	direct := needs{chunks: 1, channels: 1, parts: 1, bounded: true}
	tiling := direct.tiling(g, c.shard, pieceBytes, false)
	launch.Blocks, launch.Threads = tiling.replicas, directThreads
	if c.reduces() {
		launch.SharedBytes = directWorkers * stagingBytes
	}
	description := c.describe(tiling.replicas)
	args := directArgs{
		comm: e.handle(), call: description.Fingerprint(),
		dst: c.dst.Ptr(), src: c.src.Ptr(), shardBytes: uint64(c.shard),
		tileBytes: uint32(tiling.tile), op: c.op, scalar: c.scalar, offers: e.offersFor(c),
	}
	kernels := &e.direct
	if c.scales() {
		kernels = &e.scaledDirect
	}
	return e.launchStaged(c, kernels.of(c), &args.call, launch, gpu.Arg(&args))
}
