package collectives

import (
	"cmp"
	"context"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// hostLLKernel runs a plan that has one exchange of one tile. It sends each shard with the call's fingerprint.
var hostLLKernel = kernel{
	protocol: channel.LL, serves: query.fitsHostLL, onHost: true,
	launch: func(ctx context.Context, e *engine, c call, _ gpu.Launch) error { return e.host.runLL(ctx, &c) },
}

// hostLLBytes is the longest shard for LL. Beyond it the executor is as fast.
const hostLLBytes = 64 << 10

func (q query) fitsHostLL(Algorithm) bool {
	return q.allMapped && q.small() && q.shard <= min(hostLLBytes, q.geometry.SlotBytes())
}

func (e *hostExecutor) runLL(ctx context.Context, c *call) error {
	e.meter = e.comm.Meter(&e.recent.description, 1)
	err := e.sendLL(ctx, c)
	if err == nil {
		err = cmp.Or(e.receiveLL(ctx, c), e.end(ctx))
	}
	clear(e.sources) // They would keep the caller's buffers alive.
	e.meter.End(err)
	return err
}

// sendLL begins the call, and leaves in e.sources the shard for each rank. Unless it fails, end must follow.
func (e *hostExecutor) sendLL(ctx context.Context, c *call) (err error) {
	rank, src, began := e.comm.Rank(), c.src.Bytes(), e.meter.Now()
	e.sources = e.sources[:0]
	for peer := range e.comm.Size() {
		var shard []byte
		if c.moves(rank, peer) {
			shard = c.shardOf(src, c.shape.Inputs, peer)
		}
		e.sources = append(e.sources, shard)
	}
	if e.agreement, err = e.channels.AgreeLL(ctx, &e.recent.fingerprint, e.sources); err != nil {
		return err
	}
	if c.moves(rank, rank) && !c.reduces() {
		copy(c.shardOf(c.dst.Bytes(), c.shape.Outputs, rank), e.sources[rank]) // while the peers' are on their way
	}
	e.meter.Copied(0, began)
	return nil
}

func (e *hostExecutor) receiveLL(ctx context.Context, c *call) error {
	if err := e.awaitFingerprints(ctx); err != nil || c.dst.Len() == 0 {
		return err
	}
	rank, dst, reduces, began := e.comm.Rank(), c.dst.Bytes(), c.reduces(), e.meter.Now()
	for peer := range e.sources {
		if peer == rank || !c.moves(peer, rank) {
			continue
		}
		e.sources[peer] = e.agreement.Payload(peer, c.shard)
		if !reduces {
			copy(c.shardOf(dst, c.shape.Outputs, peer), e.sources[peer])
		}
	}
	if reduces {
		reduce.Into(dst, e.sources, reduce.Type(c.typ), reduce.Op(c.op), len(e.sources), reduce.Cached)
		e.meter.Reduced(0, began)
	} else {
		e.meter.Copied(0, began)
	}
	for peer := range e.sources {
		if peer != rank && c.moves(peer, rank) {
			e.agreement.ReleasePayload(peer)
		}
	}
	return nil
}

// awaitFingerprints verifies all, and lets no late peer hide another's mismatch.
func (e *hostExecutor) awaitFingerprints(ctx context.Context) error {
	if e.agreement.Arrived() {
		return e.agreement.Verify(ctx)
	}
	for {
		e.blocked = e.blocked[:0]
		if all, err := e.pollFingerprints(ctx); all || err != nil {
			return err
		}
		if err := channel.AwaitAny(ctx, e.blocked); err != nil {
			return err
		}
	}
}

// moves reports whether the call has a shard for one rank from another, or from itself.
func (c *call) moves(from, to int) bool {
	switch c.collective {
	case plan.Broadcast, plan.Scatter:
		return c.shard > 0 && from == c.root
	case plan.ReduceToRoot, plan.Gather:
		return c.shard > 0 && to == c.root
	}
	return c.shard > 0
}

// shardOf returns a rank's shard of a buffer that has one for each rank, or one for all.
func (c *call) shardOf(buffer []byte, shards, rank int) []byte {
	return buffer[quick.Mod(rank, shards)*c.shard:][:c.shard]
}
