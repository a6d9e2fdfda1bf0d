package ibchan

import (
	"context"
	"errors"
	"time"

	"github.com/ibchan/ibchan/internal/fault"
	"github.com/ibchan/ibchan/internal/wait"
)

// These limits, with those of the control links and the tcp NIC, keep Close under a second.
const (
	drainLimit   = 400 * time.Millisecond
	ackLimit     = 100 * time.Millisecond // It is a part of drainLimit.
	compareLimit = 100 * time.Millisecond
	unmapLimit   = 50 * time.Millisecond
	retireLimit  = 150 * time.Millisecond
)

const opClose = "close"

var errClosed = fault.New(ErrClosed, "the communicator is closed")

// Close ends this rank's part in the job, and frees its windows and all else
// that it holds. Calls that are waiting return [ErrClosed]. Peers carry on, and
// fail only if they wait for this rank, or if it is too starved of CPU to send its goodbye in 200 ms.
//
// Close first gives transfers and kernels in flight 400 ms to finish; call
// [Comm.Wait] to give kernels longer. If they do not, it aborts the communicator
// and says so. The time does not run while a link with transfers in flight is failing over
// and its peer answers. [Comm.Abort] ends that wait.
//
// If a recent call only sent, Close takes up to 100 ms to compare it with the peers', and
// returns [ErrMismatch] if it differs. It waits for no peer beyond that, and may be repeated. Memory that
// a call is still using is freed when that call returns, and on a GPU when the communicator's
// own kernels have ended and all graphs that have captured a call are destroyed. The profiler
// gets its last events before Close returns, unless that takes it over 150 ms.
func (c *Comm) Close() error {
	if c.close == nil {
		return nil
	}
	return c.close()
}

func (c *Comm) shutDown() error {
	var errs []error
	if !c.awaitIdle() {
		errs = append(errs, c.fail(opClose, fault.New(ErrAborted, "work was still in flight after %v", drainLimit)))
	}
	errs = append(errs, c.watchdog.Leave(compareLimit))
	c.links.CloseBuffers(unmapLimit)
	_ = c.word.Fail(fault.At(opClose, c.Rank(), errClosed))
	c.unclosed.end()
	if c.mesh != nil {
		errs = append(errs, c.mesh.Close())
	}
	// Peers have now heard, so none will finish a call with what the stream writes next.
	c.releaseStreams()
	// A collective step that the mesh has woken may still hold memory.
	c.control.Lock()
	defer c.control.Unlock()
	c.links.WaitForLate()
	c.alive.Lock()
	c.freed = true
	c.alive.Unlock()

	// Whatever touches memory goes before the memory does.
	errs = append(errs, c.links.Stop())
	// Unmapping would crash a call that is in a long copy or its own callback, and the
	// profiler may be slow. Close waits for neither.
	freed := make(chan error, 1)
	quiet := make(chan struct{})
	go func() {
		c.quiesce()
		close(quiet)
		freed <- c.free()
	}()
	select {
	case <-quiet:
		errs = append(errs, <-freed)
	case <-time.After(retireLimit):
	}
	return errors.Join(errs...)
}

// awaitIdle reports false if this rank's work is still in flight when its time is up.
//
// It also stays a little for peers that lack an acknowledgement. If a failing link has lost that, only the failover can
// tell them that their data has arrived.
func (c *Comm) awaitIdle() bool {
	began := time.Now()
	since := began // Each reply of a peer in a failover starts the time again.
	for backoff := new(wait.Backoff); c.Err() == nil; backoff.Pause() {
		var stay time.Duration
		for peer, underWay := range c.links.Failovers {
			delivered, repliedAt := c.watchdog.Delivered(peer, began)
			switch {
			case underWay && (!delivered || !c.links.IdleTo(peer)):
				stay = drainLimit
				if repliedAt.After(since) && repliedAt.Sub(began) < c.cfg.Timeout {
					since = repliedAt
				}
			case !delivered:
				stay = max(stay, ackLimit)
			}
		}
		switch waited := time.Since(since); {
		case waited >= stay && c.idle():
			return true
		case waited > drainLimit:
			return c.idle()
		}
	}
	return true
}

// quiesce waits for all that still reads the communicator's memory on the host.
func (c *Comm) quiesce() {
	if c.channels.Set != nil {
		c.channels.Retire()
	}
	if k := c.kernels.Load(); k != nil {
		k.Quiesce(retireLimit / 2)
	}
	if c.events != nil {
		<-c.events.Stop()
	}
}

func (c *Comm) free() error {
	err := c.links.CloseWindows()
	if k := c.kernels.Load(); k != nil {
		return errors.Join(err, k.Close())
	}
	return errors.Join(err, c.memory.Close())
}

// drain is [private.Comm.Drain].
func (c *Comm) drain(ctx context.Context) error {
	var backoff wait.Backoff
	for c.Wait(ctx) == nil && !c.delivered() {
		if ctx.Err() != nil {
			return c.fail("wait", context.Cause(ctx))
		}
		backoff.Pause()
	}
	return c.Err()
}

// delivered is idle for callers that may race with Close.
func (c *Comm) delivered() bool {
	c.alive.RLock()
	defer c.alive.RUnlock()
	return c.freed || c.idle()
}

// idle reports whether all that this rank began has reached its peers.
func (c *Comm) idle() bool {
	if k := c.kernels.Load(); k != nil && k.Busy() {
		return false
	}
	return c.links.Idle()
}

// releaseStreams lets kernels that have failed end. The communicator has failed or closed.
func (c *Comm) releaseStreams() {
	c.alive.RLock()
	defer c.alive.RUnlock()
	if k := c.kernels.Load(); k != nil && !c.freed {
		k.ReleaseStreams()
	}
}
