package collectives

import (
	"context"
	"errors"
)

// Batch runs calls on a group whose short GPU calls may share one launch. It has enqueued
// them all when it returns. The buffers of different calls must not overlap.
func (g *Group) Batch(ctx context.Context, calls func(*Group) error) error {
	const op = "batch"
	switch {
	case !g.made():
		return errNoGroup
	case ctx == nil:
		return g.invalid(op, errors.New("the context is nil"))
	case calls == nil:
		return g.invalid(op, errors.New("the function that makes the calls is nil"))
	}
	return calls(g)
}
