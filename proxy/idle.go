package proxy

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/ibchan/ibchan/internal/wait"
)

// These are the times after its last work at which a worker starts to yield, parks, and parks even though a kernel is
// running.
const (
	spinTime = 4 * time.Microsecond
	idleTime = 200 * time.Microsecond
	busyTime = 100 * time.Millisecond
)

// kernelSpinTime replaces spinTime where kernels post, whose answers take longer to come.
const kernelSpinTime = 16 * time.Microsecond

// restTime is how long a worker of a crowded or helped pool leaves its work to helpers.
const restTime = time.Millisecond

// turnTime is how long a worker goes without yielding to other goroutines, while they have another processor to run
// on. Such a yield wakes a thread, which may move the worker to a core where another thread spins for a whole time
// slice.
const turnTime = 500 * time.Microsecond

// awake counts the process's workers that are not parked.
var awake atomic.Int32

// maxStreak is the most passes that a worker makes without yielding, work or no work.
const maxStreak = 64

// A worker's states.
const (
	running uint32 = iota
	woken          // asked to poll, and has not noticed yet
	parked         // asleep, or about to be after one more pass
	resting        // asleep for restTime
)

// run is the worker's goroutine. If bound, it has a thread of its own.
func (w *worker) run(bound bool) {
	defer close(w.done)
	awake.Add(1)
	defer awake.Add(-1)
	spin, procs := spinTime, runtime.GOMAXPROCS(0)
	if procs == 1 {
		spin = 0 // no producer runs until this yields
	} else if w.pool.cfg.Busy != nil {
		spin = kernelSpinTime
	}
	var (
		epoch                     = time.Now()
		spinEnd, idleEnd, busyEnd time.Duration
		turnEnd, wokenEnd         time.Duration
		yielder                   = wait.Yielder{Sleeps: w.pool.cfg.Tight}
		streak                    int
	)
	timer := time.NewTimer(restTime)
	defer timer.Stop()
	defer yielder.Close()
	if w.pool.keepsThreads {
		go w.forwardWakes()
	}
	for active := true; !w.pool.closed.Load(); {
		worked := false
		if w.mu.TryLock() {
			active = active || w.helped
			worked = w.step(false)
		}
		now := time.Since(epoch)
		if w.state.Load() == woken {
			w.state.Store(running)
			active, wokenEnd = true, now+idleTime
		}
		if worked {
			spinEnd = now + spin
		}
		if worked || active {
			idleEnd, busyEnd, active = now+idleTime, now+busyTime, false
		}
		switch streak++; {
		case w.attended.Load() && (w.pool.cfg.Crowded || now >= wokenEnd):
			w.rest(timer)
			active = true
		case (worked || now < spinEnd) && streak < maxStreak:
		case now < idleEnd:
			streak = 0
			if now >= turnEnd && !w.pool.keepsThreads || int(awake.Load()) >= procs || !bound && wait.Contended() {
				wait.YieldProcessor()
				turnEnd = now + turnTime
			}
			if w.pool.cfg.Busy != nil {
				yielder.Pause(wait.YieldThread) // Where kernels run, threads wait in CUDA.
			} else {
				wait.YieldThread()
			}
		case now < busyEnd && w.busy():
			idleEnd = now + idleTime // Busy may contend with launches, so ask seldom
		default:
			w.park()
			active = true
		}
	}
}

// step makes the goroutine's own pass and releases mu, which the caller holds.
func (w *worker) step(last bool) bool {
	worked, failures := w.pass(false)
	w.helped = false
	if last && !worked {
		w.stats.Parks++
	}
	if failures == nil {
		w.mu.Unlock()
		return worked
	}
	w.reporting.Store(true)
	w.mu.Unlock()
	w.pool.report(failures)
	w.reporting.Store(false)
	return worked
}

func (w *worker) busy() bool {
	return w.pool.cfg.Busy != nil && !w.pool.closed.Load() && w.pool.cfg.Busy()
}

// park sleeps until the worker is woken or a completion arrives. It first makes one more pass, which arms the
// completion queues and finds the descriptors whose producers did not yet see the worker as parked.
func (w *worker) park() {
	select {
	case <-w.wake: // left by an earlier Arm
	default:
	}
	if !w.state.CompareAndSwap(running, parked) {
		return
	}
	slow.resetIdle()
	w.mu.Lock()
	if !w.step(true) && !w.pool.closed.Load() {
		awake.Add(-1)
		if w.pool.keepsThreads {
			wait.SleepWhile(&w.state, parked)
		} else {
			<-w.wake
		}
		awake.Add(1)
	}
	w.state.Store(running)
}

// forwardWakes passes on the completion queues' calls to a worker that parks in its thread.
func (w *worker) forwardWakes() {
	for {
		select {
		case <-w.wake:
			w.wakeUp()
		case <-w.done:
			return
		}
	}
}

// rest keeps the worker off the core that its helper needs.
func (w *worker) rest(timer *time.Timer) {
	w.attended.Store(false)
	if !w.state.CompareAndSwap(running, resting) {
		return
	}
	timer.Reset(restTime)
	select {
	case <-timer.C:
	case <-w.wake:
	}
	w.state.CompareAndSwap(resting, running) // If it has been woken, run must see that.
}

// wakeUp wakes the worker, or restarts its count of idle time. It reports whether the worker was asleep.
func (w *worker) wakeUp() bool {
	if w.state.Load() == woken || w.state.Swap(woken) < parked {
		return false
	}
	if w.pool.keepsThreads {
		wait.WakeThread(&w.state)
		return true
	}
	select {
	case w.wake <- struct{}{}:
	default:
	}
	return true
}
