package ibchan

import (
	"context"

	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/transport"
)

func (c *Comm) replyToQuery(peer int) []byte {
	c.alive.RLock()
	defer c.alive.RUnlock()
	if c.freed {
		return nil
	}
	return c.watchdog.Reply(peer)
}

// A step is a call on the control links, and the number of collectives before it.
type step struct {
	Op    string
	Calls uint32
}

// agreeOnStep opens a collective call on the control links, and fails if any rank makes another.
// The call must go on to exchange something more with all ranks.
func (c *Comm) agreeOnStep(ctx context.Context, op string) error {
	stop := c.watchdog.WatchStep(op, c.callsMade)
	// A rank that only sends can end a collective that another has left out. Kernels may not have run yet, and are not counted.
	var calls uint32
	if c.kernels.Load() == nil {
		calls, _ = c.callsMade()
	}
	all, err := transport.Gather(ctx, c.mesh, step{op, calls})
	stop()
	for rank, theirs := range all {
		switch {
		case theirs.Op != op:
			return fault.New(ErrMismatch, "rank %d calls %q where rank %d calls %.20q", c.Rank(), op, rank, theirs.Op)
		case theirs.Calls != calls:
			return fault.New(ErrMismatch, "rank %d calls %q after %d collectives, and rank %d after %d", c.Rank(), op, calls, rank, theirs.Calls)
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
