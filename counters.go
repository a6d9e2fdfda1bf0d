package ibchan

import (
	"errors"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/ibgda"
)

// Counters say how a rank's requests have reached its NICs, from Connect on.
type Counters struct {
	// Descriptors counts what proxies have posted for IBRC.
	Descriptors uint64
	// WQEs counts the work requests that the owners of channels have written for
	// IBGDA, and AssistedDoorbells those that a proxy has rung for them.
	WQEs              uint64
	AssistedDoorbells uint64
}

// Counters returns the counts so far. It fails once the communicator is closed.
func (c *Comm) Counters() (n Counters, err error) {
	if c.word == nil {
		return n, errNotConnected
	}
	c.alive.RLock()
	defer c.alive.RUnlock()
	if c.freed {
		return n, c.Err()
	}
	if pool := c.wiring.Pool; pool != nil {
		n.Descriptors = pool.Stats().Descriptors
	}
	if c.network != nil && c.network.direct != nil {
		n.AssistedDoorbells = c.network.direct.assisted.Load()
	}
	c.eachDirectQueue(func(_, _ int, q *ibgda.Queue) {
		wqes, failure := q.WQEs(func(addr uint64) (uint64, error) {
			if c.device == nil {
				return hostBlock(addr, 8).readWord(0)
			}
			return block{span: gpu.Span{Device: c.device, Ptr: gpu.Ptr(addr), Len: 8}}.readWord(0)
		})
		n.WQEs, err = n.WQEs+wqes, errors.Join(err, failure)
	})
	return n, err
}
