package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/private"
)

const opBatch = abi.BatchName

// Batch passes calls a group whose short calls on GPU memory share launches, which makes them several times as cheap. They
// have all been enqueued when Batch returns, even if calls returns an error. Their results are those of the same calls
// made one by one, so one may read what another wrote.
//
// All ranks must put the same calls in a batch. The calls must not wait for each other's results on the host, or close the
// communicator. A batch within a batch is a part of it. On host memory, and in jobs that cannot use LL, each call runs as usual.
func (g *Group) Batch(ctx context.Context, calls func(*Group) error) (err error) {
	if err := g.enter(ctx, opBatch); err != nil {
		return err
	}
	b := &g.batch
	nested := b.open
	if !nested && calls != nil {
		b.open, b.group = true, g.clone()
		b.group.batched = true
	}
	g.running.Unlock()
	switch {
	case calls == nil:
		return g.invalid(opBatch, errors.New("the function is nil"))
	case nested && !g.batched:
		return g.invalid(opBatch, errors.New("another batch is open on this communicator"))
	case nested:
		return calls(g)
	}
	defer func() {
		g.running.Lock()
		defer g.running.Unlock()
		b.open = false
		err = cmp.Or(g.flush(), err)
		g.release()
	}()
	return calls(&b.group)
}

// An llBatch has the calls by LL that wait for their launch.
type llBatch struct {
	open  bool
	group Group
	calls []batchedCall
}

type batchedCall struct {
	call
	launch        gpu.Launch
	written, read addressRange
}

// release lets go of a call's buffers, unless it may have yet to be launched.
func (e *engine) release() {
	if e.gpu == nil || !e.batch.open {
		e.held.release()
	}
}

// postpone adds a call that has been checked to the batch.
func (g *Group) postpone(ctx context.Context, c *call) error {
	if err := g.abortIfDone(ctx); err != nil {
		return err
	}
	b := &g.batch
	b.calls = append(b.calls, batchedCall{*c, g.launch, rangeOf(&c.dst), rangeOf(&c.src)})
	if len(b.calls) == batchCalls {
		return g.flush()
	}
	return nil
}

// flush launches the batch's calls. Each has been accepted, so an error fails the communicator.
func (e *engine) flush() (err error) {
	b := &e.batch
	switch len(b.calls) {
	case 0:
	case 1:
		err = e.gpu.runLL(&b.calls[0].call, b.calls[0].launch)
	default:
		err = e.gpu.runBatch(b.calls)
	}
	clear(b.calls)
	b.calls = b.calls[:0]
	if err == nil {
		return nil
	}
	e.comm.Abort(private.CallFailed(fmt.Errorf("%s: %s", opBatch, err.Error())))
	return e.comm.Err()
}
