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
	op := string(c.collective)
	if err := g.enter(ctx, op); err != nil {
		return err
	}
	defer g.running.Unlock()
	defer g.release()
	if g.host != nil && g.repeatsLL(c) {
		return g.began(ctx, op, func() error { return g.host.runLL(ctx, c) })
	}
	if err := c.check(g.comm, &g.held); err != nil {
		return g.invalid(op, err)
	}
	if c.program != nil {
		c.kernel = &executor
	} else if err := g.choose(c); err != nil {
		return g.invalid(op, err)
	}
	if g.batched && g.batch.open && c.kernel == &llKernel {
		return g.postpone(ctx, c)
	}
	if c.kernel == &hostLLKernel {
		g.rememberLL(c)
	}
	if c.kernel.planned {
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
	err := run()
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
