package collectives

import (
	"context"
	"slices"

	"github.com/ibchan/ibchan/channel"
	"github.com/ibchan/ibchan/collectives/plan"
	"github.com/ibchan/ibchan/internal/endpoint"
)

// In a long scatter on one host, the receivers read their shards from the root's buffer. They then share the copying that the
// root would do alone. Where every rank sends, this does not pay: the kernel's one copy is no faster than two through the rings.

// singleCopyShardBytes is the shortest shard that gains.
const singleCopyShardBytes = 128 << 10

func (r *hostRun) usesSingleCopy() bool {
	return r.collective == plan.Scatter && r.algorithm == Direct && r.shard >= singleCopyShardBytes && r.job.allMapped
}

// readLoan does the work of a receiver's step if the root has lent the tile, and reports whether it has.
func (t *tile) readLoan(ctx context.Context) (bool, error) {
	if !t.singleCopy || len(t.step.from) == 0 {
		return false, nil
	}
	m, began := &t.step.moves[0], t.meter.Now()
	target := t.locate(&m.targets[0], t.tiling.bytes(m.extent, t.offset), nil, nil)
	read, err := t.peerLoans.Read(ctx, (*endpoint.Receiver)(t.ends.from[0]), target)
	if read {
		t.meter.Copied(t.replica, began)
	}
	return read, err
}

// awaitBlocked waits until one of the blocked conditions holds.
func (e *hostExecutor) awaitBlocked(ctx context.Context) error {
	e.peerLoans.Linger(func() bool { return slices.ContainsFunc(e.blocked, channel.Condition.Holds) })
	return channel.AwaitAny(ctx, e.blocked)
}
