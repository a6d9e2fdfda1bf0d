package collectives

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
)

// A rank registers and captures by itself, so only the kernels can find out whether all ranks' buffers are mapped. See
// kernels/offer.cuh.
//
//abigen:export
type (
	offerArgs struct {
		comm  abi.Comm
		call  channel.Fingerprint
		mine  bufferAddresses // where each rank maps this one's buffers
		found gpu.Ptr         `cuda:"struct Offers*"`
	}
	gpuOffers struct {
		addresses bufferAddresses // where this rank maps each one's
		complete  bool            // whether all have offered
	}
	// The addresses of a buffer that peers do not touch are zero.
	bufferAddresses struct{ inputs, outputs [abi.LLRanks]uint64 }
)

// An offer is what a call needs in order to try the zero-copy kernel.
type offer struct {
	mine   bufferAddresses
	tiling tiling
}

// findOffer sets c.offers if the call would go zero-copy on windows, and peers can map its buffers.
func (g *Group) findOffer(ctx context.Context, c *call) (err error) {
	if c.protocol() != channel.Simple || c.algorithm == Auto || g.algorithm != Auto || c.uneven || g.ranks == 1 {
		return nil
	}
	q := query{job: &g.job, entry: c.entry, shard: c.shard, deterministic: g.deterministic, registered: true}
	if !q.hasLL() || q.kernel(g.shortlists[callKind{c.entry, g.deterministic}].choose(q)) != &zeroCopyKernel {
		return nil
	}
	o := &g.gpu.offer
	*o, c.offers = offer{tiling: g.zeroCopyTiling(c.collective, c.shard)}, true
	share := func(b *ibchan.Buffer, addresses *[abi.LLRanks]uint64) {
		// The kernel takes peers' buffers to be aligned as its own are.
		if c.offers = c.offers && b.Ptr()%wordBytes == 0; c.offers {
			span := gpu.Span{Device: g.comm.Device(), Ptr: b.Ptr(), Len: b.Len()}
			c.offers, err = private.Of(g.comm).PeerAddresses(ctx, span, g.launch.Stream, &g.held.Hold, addresses)
		}
	}
	if c.reduces() {
		share(&c.src, &o.mine.inputs)
	}
	if c.collective != plan.ReduceScatter {
		share(&c.dst, &o.mine.outputs)
	}
	if !c.offers {
		return err
	}
	return g.gpu.need(&g.gpu.offers, abi.SizeOf[gpuOffers]())
}

// offersFor returns where a call's kernels find the ranks' offers, or zero if this rank makes none.
func (e *gpuExecutor) offersFor(c *call) gpu.Ptr {
	if !c.offers {
		return 0
	}
	return e.offers.Ptr
}

// launchStaged launches a call's staged kernel, behind those that try zero copy if the rank offers its buffers.
func (e *gpuExecutor) launchStaged(c *call, kernel *gpu.Kernel, fingerprint *channel.Fingerprint, launch gpu.Launch, arg []byte) error {
	if !c.offers {
		return e.comm.Launch(kernel, launch, arg)
	}
	first := launch
	first.Blocks, first.Threads, first.SharedBytes = 1, warpThreads, 0
	args := offerArgs{comm: e.handle(), call: *fingerprint, mine: e.offer.mine, found: e.offers.Ptr}
	if err := e.comm.Launch(e.offerBuffers, first, gpu.Arg(&args)); err != nil {
		return err
	}
	zeroCopy := *c
	zeroCopy.algorithm, zeroCopy.kernel, zeroCopy.tiling, zeroCopy.digest = ZeroCopy, &zeroCopyKernel, e.offer.tiling, 0
	err := e.runZeroCopy(&zeroCopy, first)
	if err == nil {
		err = e.comm.Launch(kernel, launch, arg)
	}
	if errors.Is(err, ibchan.ErrInvalid) {
		return errors.New(err.Error()) // The call has begun, so it can no longer be refused.
	}
	return err
}
