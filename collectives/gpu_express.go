package collectives

import (
	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/layout"
)

// expressArgs mirrors Args in kernels/express.cu.
type expressArgs struct {
	comm                           ibchan.Handle
	call                           channel.Fingerprint
	dst, src                       gpu.Ptr
	shardBytes, stride, wholeBytes uint32
	gathers, op                    uint32
}

const (
	rowBytes       = warpThreads * wordBytes
	expressWorkers = 16 // in a block, at most
)

// expressBytes is the most that the express kernel sends each peer in one call, or zero if the job cannot use it.
func (g Group) expressBytes() int {
	if g.gpu == nil || !g.Mapped || g.comm.Size() > layout.ExpressRanks {
		return 0
	}
	geometry := g.comm.Geometry()
	return min(g.gpu.rowsUpTo, geometry.Channels*geometry.SlotBytes())
}

// goesExpress reports whether a call travels in rows that carry their own flags, in place of slots.
func (g Group) goesExpress(c *call, a Algorithm) bool {
	toEach := c.shard
	switch {
	case a == TwoShot:
		toEach = 2 * ceilDiv(c.shard, g.comm.Size())
	case a != OneShot && !c.exchangesShards(a):
		return false
	}
	return toEach > 0 && toEach <= g.expressBytes()
}

func (e *gpuExecutor) runExpress(c *call, launch gpu.Launch) error {
	size := e.comm.Size()
	shard, stride, whole := c.shard, c.shard, c.shard*size
	switch c.algorithm {
	case OneShot:
		stride, whole = 0, c.shard
	case TwoShot:
		shard = roundUp(ceilDiv(c.shard, size), wordBytes)
		stride, whole = shard, c.shard
	}
	rows := ceilDiv(shard, rowBytes)
	blocks := min(ceilDiv(rows, e.rowsInBlock), e.comm.Geometry().Channels, layout.ExpressRows/expressWorkers)
	launch.Blocks, launch.Threads = blocks, (min(ceilDiv(rows, blocks), expressWorkers)+1)*warpThreads
	description := c.describe(blocks)
	args := expressArgs{
		comm: e.comm.Handle(), call: description.Fingerprint(), dst: c.dst.Ptr(), src: c.src.Ptr(),
		shardBytes: uint32(shard), stride: uint32(stride), wholeBytes: uint32(whole), op: uint32(c.op),
	}
	if c.collective == plan.AllGather || c.algorithm == TwoShot {
		args.gathers = 1
	}
	return e.comm.Launch(e.express.of(c), launch, gpu.Arg(&args))
}
