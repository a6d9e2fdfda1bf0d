package ibchan

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/ibchan/ibchan/internal/bootstrap"
)

// A pair of ranks makes its link once, a step at a time, so one tag serves.
const linkTag bootstrap.Tag = 1

// gather returns every rank's value.
func gather[T any](ctx context.Context, c *Comm, mine T) ([]T, error) {
	msg, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	msgs, err := c.mesh.Exchange(ctx, msg)
	if err != nil {
		return nil, err
	}
	all := make([]T, len(msgs))
	for rank, msg := range msgs {
		if err := json.Unmarshal(msg, &all[rank]); err != nil {
			return nil, errOutOfStep(rank, err)
		}
	}
	return all, nil
}

// A refusedError is a failure that both ends of a pair know of, after which they
// are still in step and can try another path.
type refusedError struct{ error }

func (e refusedError) Unwrap() error { return e.error }

func isRefused(err error) bool {
	_, ok := errors.AsType[refusedError](err)
	return ok
}

// refuse returns a step's failure once a further exchange has shown that the others live.
// A rank that dies just after its part of a step may fail ours, and is then the better report.
func refuse(cause, exchange error) error {
	if exchange != nil {
		return exchange
	}
	return refusedError{cause}
}

// An outcome is how a step went on one rank.
type outcome[T any] struct {
	Value T
	Error string
}

func outcomeOf[T any](value T, cause error) outcome[T] {
	if cause != nil {
		return outcome[T]{value, cause.Error()}
	}
	return outcome[T]{Value: value}
}

// poll ends a step that all ranks take, and returns their values. If the step
// failed on any, all get the same refusedError.
func poll[T any](ctx context.Context, c *Comm, mine T, cause error) ([]T, error) {
	all, err := gather(ctx, c, outcomeOf(mine, cause))
	values := make([]T, len(all))
	for rank, o := range all {
		if values[rank] = o.Value; o.Error != "" {
			return nil, refuse(reported(rank, o.Error), c.mesh.Barrier(ctx))
		}
	}
	return values, err
}

// together runs steps on all ranks, until one fails on any.
func together(ctx context.Context, c *Comm, steps ...func() error) error {
	for _, step := range steps {
		if _, err := poll(ctx, c, true, step()); err != nil {
			return err
		}
	}
	return nil
}

// swap ends a step that this rank and peer both take. It tells the peer of mine,
// or of cause if the step failed here, and returns the peer's value. If the step
// failed at either end, both get a refusedError.
func swap[T any](ctx context.Context, c *Comm, peer int, mine T, cause error) (T, error) {
	var theirs outcome[T]
	msg, err := json.Marshal(outcomeOf(mine, cause))
	if err == nil {
		msg, err = c.trade(ctx, peer, msg)
	}
	if err != nil {
		return theirs.Value, err
	}
	switch err := json.Unmarshal(msg, &theirs); {
	case err != nil:
		return theirs.Value, errOutOfStep(peer, err)
	case cause == nil && theirs.Error == "":
		return theirs.Value, nil
	case cause == nil:
		cause = reported(peer, theirs.Error)
	}
	_, err = c.trade(ctx, peer, nil)
	return theirs.Value, refuse(cause, err)
}

func (c *Comm) trade(ctx context.Context, peer int, msg []byte) ([]byte, error) {
	if err := c.mesh.Send(ctx, peer, linkTag, msg); err != nil {
		return nil, err
	}
	return c.mesh.Recv(ctx, peer, linkTag)
}

// inStep runs steps at both ends of a pair, until one fails at either.
func inStep(ctx context.Context, c *Comm, peer int, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if _, err := swap(ctx, c, peer, true, step(ctx)); err != nil {
			return err
		}
	}
	return nil
}

func reported(rank int, text string) error { return fmt.Errorf("rank %d reports %q", rank, text) }

func errOutOfStep(rank int, err error) error {
	return fmt.Errorf("%w: rank %d is making another call: %w", ErrMismatch, rank, err)
}
