package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"os"
)

// A refusal ends a visit in which no rank was lost. Rank 0 sends one to say
// why, and a visitor sends one as it gives up.
type refusal struct {
	text string
	late bool // a deadline has passed
}

func (r refusal) Error() string { return r.text }

func (r refusal) Is(target error) bool { return r.late && target == os.ErrDeadlineExceeded }

func (r refusal) frame() frame {
	f := frame{kind: frameRefusal, body: []byte(plain(r.text))}
	if r.late {
		f.arg = 1
	}
	return f
}

func parseRefusal(f frame) refusal { return refusal{plain(string(f.body)), f.arg == 1} }

func isTimeout(err error) bool { return errors.Is(err, os.ErrDeadlineExceeded) }

// expired reports whether ctx has ended at a deadline, and not by choice.
func expired(ctx context.Context) bool {
	return errors.Is(ctx.Err(), context.DeadlineExceeded) || isTimeout(context.Cause(ctx))
}

// errGaveUp is the error of a rank whose ctx ended at the meeting. It keeps only
// the text of the outcome, in which this very rank may be the lost one.
func errGaveUp(ctx context.Context, outcome error) error {
	return fmt.Errorf("%w: %s", context.Cause(ctx), outcome.Error())
}
