package collectives

import (
	"context"
	"errors"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/channel"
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
	//nolint:unused // Only kernels use the fields.
	gpuOffers struct {
		addresses bufferAddresses // where this rank maps each one's
		complete  bool            // whether all have offered
	}
	// The addresses of a buffer that peers do not touch are zero.
	bufferAddresses struct{ inputs, outputs [abi.LLRanks]uint64 }
)

// An offer is what a call needs in order to try the zero-copy kernel.
type offer struct {
	mine      bufferAddresses
	algorithm Algorithm
	tiling    tiling
}

const (
	// Staging through slots beats an offer and the zero-copy kernel until it has this much to send.
	slotsBesideOfferBytes = 1 << 20
	// From a buffer of this size on, one more launch adds a few percent at most.
	awaitPeersBytes = 24 << 20
)

// findOffer returns the algorithm by which the zero-copy kernel would run the call, and whether peers can map its buffers for that.
// If so, it has them do that, and sets mine. If mine is nil it only asks.
func (g *Group) findOffer(ctx context.Context, c *call, held *ibchan.Hold, mine *bufferAddresses) (_ Algorithm, ok bool, err error) {
	if !g.canOffer(c) || g.algorithm != Auto || c.ownOrder || c.uneven || c.scales() || g.stagingBeatsOffer(c) {
		return Auto, false, nil
	}
	q := query{job: &g.job, entry: c.entry, shard: c.shard, deterministic: g.deterministic, registered: true, offered: true}
	r := g.shortlists[callKind{c.entry, g.deterministic}].choose(q)
	if q.kernel(r) != &zeroCopyKernel {
		return Auto, false, nil
	}
	var inputs, outputs *[abi.LLRanks]uint64
	if mine != nil {
		inputs, outputs = &mine.inputs, &mine.outputs
	}
	share := func(b *ibchan.Buffer, side zeroCopySide, addresses *[abi.LLRanks]uint64) (bool, error) {
		if !side.shared || b.Len() == 0 {
			return true, nil
		}
		span := gpu.Span{Device: g.comm.Device(), Ptr: b.Ptr(), Len: b.Len()}
		return private.Of(g.comm).PeerAddresses(ctx, span, g.launch.Stream, held, addresses)
	}
	sources, targets := c.zeroCopySides(g.ranks)
	if ok, err = share(&c.src, sources, inputs); ok {
		ok, err = share(&c.dst, targets, outputs)
	}
	return r.algorithm, ok, err
}

// stagingBeatsOffer reports whether a call is too short to gain from an offer.
func (j *job) stagingBeatsOffer(c *call) bool {
	q := query{job: j, entry: c.entry, shard: c.shard}
	return q.toEachPeer(c.algorithm)*(q.ranks-1) <= slotsBesideOfferBytes
}

// canOffer reports whether a call is a built-in one that stages in slots, between ranks that have room for offers.
func (j *job) canOffer(c *call) bool {
	return j.hasLL() && j.ranks > 1 && c.algorithm != Auto && c.protocol() == channel.Simple
}

// prepareOffer sets c.offers if the call can try the zero-copy kernel. A long call that cannot makes an empty offer, since
// the program's own kernels can use its blocks' multiprocessors until the last rank has come.
func (g *Group) prepareOffer(ctx context.Context, c *call) (err error) {
	o := &g.gpu.offer
	*o = offer{}
	if o.algorithm, c.offers, err = g.findOffer(ctx, c, &g.held.Hold, &o.mine); err != nil {
		return err
	}
	if c.offers {
		o.tiling = g.zeroCopyTiling(c.collective, c.shard)
	} else {
		if max(c.dst.Len(), c.src.Len()) < awaitPeersBytes || g.geometry.Channels <= fewBlocks || !g.canOffer(c) {
			return nil
		}
		*o, c.offers = offer{}, true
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
	var err error
	if args.mine != (bufferAddresses{}) {
		zeroCopy := *c
		zeroCopy.algorithm, zeroCopy.kernel, zeroCopy.tiling, zeroCopy.digest = e.offer.algorithm, &zeroCopyKernel, e.offer.tiling, 0
		err = e.runZeroCopy(&zeroCopy, first)
	}
	if err == nil {
		err = e.comm.Launch(kernel, launch, arg)
	}
	if errors.Is(err, ibchan.ErrInvalid) {
		return errors.New(err.Error()) // The call has begun, so it can no longer be refused.
	}
	return err
}
