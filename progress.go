package ibchan

import (
	"context"

	"github.com/ibchan/ibchan/internal/fault"
)

func (c *Comm) replyToQuery(peer int) []byte {
	c.alive.RLock()
	defer c.alive.RUnlock()
	if c.freed {
		return nil
	}
	return c.watchdog.Reply(peer)
}

// agreeOnStep opens a collective call on the control links, and fails if any rank makes another.
// The call must go on to exchange something more with all ranks.
func (c *Comm) agreeOnStep(ctx context.Context, op string) error {
	stop := c.watchdog.WatchStep(op, c.callsMade)
	ops, err := c.mesh.Exchange(ctx, []byte(op))
	stop()
	for rank, theirs := range ops {
		if string(theirs) != op {
			return fault.New(ErrMismatch, "rank %d calls %q where rank %d calls %.20q", c.Rank(), op, rank, theirs)
		}
	}
	return err
}

// callsMade counts this rank's collectives. It cannot while kernels that may be some have yet to run.
func (c *Comm) callsMade() (calls uint32, ok bool) {
	k := c.kernels.Load()
	if k == nil {
		calls, _ = c.self.Log.Marks()
		return calls, true
	}
	if k.Busy() {
		return 0, false
	}
	state, err := k.State()
	return state.Last.Call.Sequence, err == nil
}
