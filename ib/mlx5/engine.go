package mlx5

import (
	"time"

	"github.com/ibchan/ibchan/internal/wait"
)

const (
	// turn is the most WQEs that one queue pair starts while others wait.
	turn = 16
	// spins is how many idle passes come before the first pause.
	spins = 8
	// armAfter is about when pauses turn into sleeps. A software NIC that is polled
	// only between sleeps would serve its peers slowly.
	armAfter = 2 * wait.MaxSleep
)

// run is the send engine. It ends when the NIC is closed.
func (n *nic) run() {
	var (
		backoff wait.Backoff
		idle    int
		armed   bool
		seen    uint64 // doorbells of the whole model
		wake    = make(chan struct{}, 1)
		rested  time.Time // when it armed
		nap     = time.NewTimer(0)
	)
	defer nap.Stop()
	for {
		if armed {
			nap.Reset(wait.Tick(wait.Nap(time.Since(rested), wait.MaxSleep/4)))
			select {
			case <-wake:
				armed = false
			case <-nap.C:
			}
		}
		// A peer in this process may be sending here. While it spins, Go hardly looks
		// at sockets, so an inner NIC left to work in the background would starve.
		if doorbells := n.model.doorbells.Load(); doorbells != seen {
			backoff, armed, seen = wait.Backoff{}, false, doorbells
		}
		worked, open := n.pass(!armed)
		switch idle++; {
		case !open:
			return
		case worked:
			backoff, idle, armed = wait.Backoff{}, 0, false
		case idle > spins && !armed && backoff.Pause() > armAfter:
			n.cq.Arm(wake)
			armed, rested = true, time.Now()
		}
	}
}

// pass gives each queue pair a turn.
func (n *nic) pass(poll bool) (worked, open bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return false, false
	}
	for poll {
		count := n.cq.Poll(n.completions[:])
		for _, c := range n.completions[:count] {
			if q := n.bySerial[c.ID>>16]; q != nil {
				q.acknowledge(uint16(c.ID), c.Status)
			}
		}
		worked, poll = worked || count > 0, count == len(n.completions)
	}
	for _, q := range n.qps {
		if q.resting && header(load64(q.rings.Doorbell)) == q.doorbell || q.overrun {
			continue
		}
		before := q.started + q.retired
		q.watch()
		q.start()
		q.retire()
		worked = worked || q.started+q.retired != before
		q.resting = q.retired == q.rung && !q.broken
	}
	return worked, true
}
