package collectives

import (
	"cmp"
	"context"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/endpoint"
	"github.com/ibchan/ibchan/internal/quick"
	"github.com/ibchan/ibchan/internal/reduce"
)

// hostLLKernel runs a plan that has one exchange of one tile. It sends each shard with the call's fingerprint.
// It needs no launch, since each of its calls is a knownCall.
var hostLLKernel = kernel{protocol: channel.LL, serves: query.fitsHostLL, onHost: true}

// LL serves a call whose shards for all peers add up to hostLLBytes or less. Beyond that the executor is as fast.
const (
	hostLLBytes = 128 << 10
	// Whatever the number of peers, LL serves shards of up to leastHostLLShard, and none above mostHostLLShard.
	leastHostLLShard, mostHostLLShard = 16 << 10, 64 << 10
)

func (j *job) hasHostLL() bool { return j.allMapped && j.ranks <= smallJob }

func (q query) fitsHostLL(Algorithm) bool {
	return q.hasHostLL() && q.shard <= min(mostHostLLShard, q.geometry.SlotBytes()) &&
		(q.shard <= leastHostLLShard || q.shard*(q.ranks-1) <= hostLLBytes)
}

// A hostLLCall is all that hostLLKernel needs of a call but its buffers.
type hostLLCall struct {
	shape                     plan.Shape
	shard, root               int
	fromRoot, toRoot, reduces bool
	typ                       reduce.Type
	op                        reduce.Op
	description               channel.Call
	fingerprint               abi.Fingerprint
}

func (l *hostLLCall) set(c *call) {
	l.shape, l.shard, l.root = c.shape, c.shard, c.root
	l.fromRoot, l.toRoot = c.fromRoot(), c.toRoot()
	l.reduces, l.typ, l.op = c.reduces(), reduce.Type(c.typ), reduce.Op(c.op)
	l.description = c.describe(1)
	l.fingerprint = llFingerprint(l.description)
}

// llFingerprint vouches for a slot, so that of a user's own collective of the same name must not match it.
func llFingerprint(call channel.Call) abi.Fingerprint {
	d := digest(call.Digest)
	d.add(uint64(channel.LL))
	call.Digest = uint32(d)
	return endpoint.Compared(endpoint.Fingerprint(call.Fingerprint()))
}

// moves reports whether the call has a shard for one rank from another, or from itself.
func (l *hostLLCall) moves(from, to int) bool {
	return l.shard > 0 && (!l.fromRoot || from == l.root) && (!l.toRoot || to == l.root)
}

// input returns the shard that goes to a rank. A buffer has one for each rank, or one for all.
func (l *hostLLCall) input(c *call, rank int) []byte {
	return c.src.Bytes()[quick.Mod(rank, l.shape.Inputs)*l.shard:][:l.shard]
}

// output returns the place of the shard that comes from a rank.
func (l *hostLLCall) output(c *call, rank int) []byte {
	return c.dst.Bytes()[quick.Mod(rank, l.shape.Outputs)*l.shard:][:l.shard]
}

// runLL runs l on the buffers of c.
func (e *hostExecutor) runLL(ctx context.Context, l *hostLLCall, c *call) error {
	e.meter = e.comm.Meter(&l.description, 1)
	err := e.sendLL(ctx, l, c)
	if err == nil {
		err = cmp.Or(e.receiveLL(ctx, l, c), e.end(ctx))
	}
	clear(e.sources) // They would keep the caller's buffers alive.
	e.meter.End(err)
	return err
}

// sendLL begins the call, and leaves in e.sources the shard for each rank. Unless it fails, end must follow.
func (e *hostExecutor) sendLL(ctx context.Context, l *hostLLCall, c *call) (err error) {
	rank, began := e.comm.Rank(), e.meter.Now()
	e.sources = e.sources[:0]
	for peer := range e.comm.Size() {
		var shard []byte
		if l.moves(rank, peer) {
			shard = l.input(c, peer)
		}
		e.sources = append(e.sources, shard)
	}
	if e.agreement, err = e.channels.AgreeLL(ctx, &l.fingerprint, e.sources, nil); err != nil {
		return err
	}
	if l.moves(rank, rank) && !l.reduces {
		copy(l.output(c, rank), e.sources[rank]) // while the peers' are on their way
	}
	e.meter.Copied(0, began)
	return nil
}

func (e *hostExecutor) receiveLL(ctx context.Context, l *hostLLCall, c *call) error {
	rank := e.comm.Rank()
	if err := e.awaitFingerprints(ctx); err != nil || l.shard == 0 || l.shape.Outputs == 0 {
		return err
	}
	began := e.meter.Now()
	for peer := range e.sources {
		if peer == rank || !l.moves(peer, rank) {
			continue
		}
		e.sources[peer] = e.agreement.Payload(peer, l.shard)
		if !l.reduces {
			copy(l.output(c, peer), e.sources[peer])
		}
	}
	if l.reduces {
		reduce.Into(c.dst.Bytes(), e.sources, l.typ, l.op, len(e.sources), reduce.Cached)
		e.meter.Reduced(0, began)
	} else {
		e.meter.Copied(0, began)
	}
	for peer := range e.sources {
		if peer != rank && l.moves(peer, rank) {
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
