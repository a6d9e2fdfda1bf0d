package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/private"
)

// enter admits a call. Unless it fails, the caller must unlock g.running.
func (g *Group) enter(ctx context.Context, op string) error {
	switch {
	case !g.made():
		return errNoGroup
	case ctx == nil:
		return g.invalid(op, errors.New("the context is nil"))
	case g.gpu != nil:
		// Calls only enqueue, so none holds up the next for long.
		g.running.Lock()
	case !g.running.TryLock():
		if err := g.comm.Err(); err != nil {
			return err
		}
		return g.invalid(op, errors.New("another collective is running on this communicator"))
	}
	return nil
}

func (g *Group) run(ctx context.Context, c *call) error {
	if err := g.enter(ctx, string(c.collective)); err != nil {
		return err
	}
	defer g.leave()
	c.scalar = private.GroupOf(g).Scalar
	if c.scales() {
		if c.scalar.Range(c.src.Type().Size()).Overlaps(rangeOf(&c.dst)) {
			return g.invalid(string(c.collective), errors.New("the scalar lies in dst"))
		}
		// Neither peers nor NICs may read an input that has yet to be multiplied, so its window is of no use.
		c.src = ibchan.GPUBytes(c.src.Ptr(), c.src.Len(), c.src.Type())
	}
	request := g.requestOf(c)
	if k := g.recall(&request, c); k != nil {
		return g.runKnown(ctx, k, c)
	}
	return g.runNew(ctx, &request, c)
}

// leave follows enter, for a call that may have held buffers.
func (g *Group) leave() {
	g.release()
	g.running.Unlock()
}

func (g *Group) runNew(ctx context.Context, request *llRequest, c *call) error {
	op := string(c.collective)
	if err := c.check(g.comm, &g.held); err != nil {
		return g.invalid(op, err)
	}
	if c.program != nil {
		c.kernel = &executor
	} else if err := g.choose(c); err != nil {
		return g.invalid(op, err)
	}
	switch {
	case c.kernel == &hostLLKernel || c.kernel == &llKernel:
		return g.runKnown(ctx, g.remember(request, c), c)
	case c.kernel.planned:
		if err := g.loadBuiltin(ctx, c); err != nil {
			return err
		}
		if err := c.fit(g.engine); err != nil {
			return g.invalid(op, err)
		}
	}
	return g.began(ctx, op, func() error {
		if g.gpu != nil {
			if err := g.prepareOffer(ctx, c); err != nil {
				return err
			}
		}
		return c.kernel.launch(ctx, g.engine, *c, g.launch)
	})
}

// abortIfDone is for a call that only enqueues, and so has no wait that ctx could end.
func (g *Group) abortIfDone(ctx context.Context) error {
	if ctx.Err() == nil {
		return nil
	}
	g.comm.Abort(context.Cause(ctx))
	return g.comm.Err()
}

// began runs a call whose arguments are good. Peers will wait for it, so it must
// either go ahead or fail them all.
func (g *Group) began(ctx context.Context, op string, run func() error) error {
	if g.gpu != nil {
		if err := cmp.Or(g.abortIfDone(ctx), g.flush()); err != nil {
			return err
		}
	}
	return g.ended(op, run())
}

// ended fails the communicator for the error of a call that has begun, unless that refuses the whole call.
func (g *Group) ended(op string, err error) error {
	if err == nil || g.comm.Err() != nil {
		return err
	}
	// Only a refusal of the whole call leaves the caller free to make it again. A channel
	// refuses a step once the call is under way.
	switch e, ok := errors.AsType[*ibchan.Error](err); {
	case ok && e.Channel >= 0:
		g.comm.Abort(private.CallFailed(fmt.Errorf("%s: %s", op, e.Detail())))
	case !errors.Is(err, ibchan.ErrInvalid):
		g.comm.Abort(private.CallFailed(fmt.Errorf("%s: %w", op, err)))
	default:
		return err
	}
	return g.comm.Err()
}
