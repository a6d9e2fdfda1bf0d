package collectives

import (
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
)

// In llArgs, rank r's shard starts at r*stride in the larger buffer, whose end may cut it short.
//
//abigen:export
type llArgs struct {
	comm                           abi.Comm
	call                           channel.Fingerprint
	dst                            gpu.Ptr
	src                            gpu.Ptr `cuda:"const char*"`
	shardBytes, stride, wholeBytes uint32
	gathers                        uint32 // whether every rank gets every result
	op                             Op
}

//abigen:export
const (
	packetBytes = warpThreads * wordBytes // the payload of an LL packet
	llWorkers   = 16                      // in a block, at most
)

func (e *gpuExecutor) runLL(c *call, launch gpu.Launch) error {
	size := e.comm.Size()
	shard, stride, whole := c.shard, c.shard, c.shard*size
	switch c.algorithm {
	case OneShot:
		stride, whole = 0, c.shard
	case TwoShot:
		shard = roundUp(ceilDiv(c.shard, size), wordBytes)
		stride, whole = shard, c.shard
	}
	packets := ceilDiv(shard, packetBytes)
	blocks := min(ceilDiv(shard, pieceBytes), e.comm.Geometry().Channels, abi.LLPackets/llWorkers)
	launch.Blocks, launch.Threads = blocks, (min(ceilDiv(packets, blocks), llWorkers)+1)*warpThreads
	description := c.describe(blocks)
	args := llArgs{
		comm: e.handle(), call: description.Fingerprint(), dst: c.dst.Ptr(), src: c.src.Ptr(),
		shardBytes: uint32(shard), stride: uint32(stride), wholeBytes: uint32(whole), op: c.op,
	}
	kernels := &e.ll
	if (int(args.dst|args.src)|shard|whole)%wordBytes != 0 {
		kernels = &e.llRagged
	}
	if c.collective == plan.AllGather || c.algorithm == TwoShot {
		args.gathers = 1
	}
	return e.comm.Launch(kernels.of(c), launch, gpu.Arg(&args))
}
