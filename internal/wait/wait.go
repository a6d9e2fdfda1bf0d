// Package wait paces loops that poll memory: they spin, then yield, then sleep.
//
// Whoever writes that memory may be a NIC, a GPU or another process, none of
// which can wake a goroutine, so even the last stage is a poll.
package wait

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	keepFor  = 500 * time.Microsecond
	yieldFor = 2 * time.Millisecond
	// MaxSleep bounds how late a long wait notices its end.
	MaxSleep = time.Millisecond
)

// displaced counts the goroutines that have yielded and not yet run again.
var displaced atomic.Int32

// Contended reports whether a goroutine that has yielded is waiting for a processor.
func Contended() bool { return displaced.Load() != 0 }

// Yield offers the CPU to other goroutines, and then to other threads: ranks
// that outnumber the cores may be waiting for each other.
func Yield() {
	YieldProcessor()
	YieldThread()
}

// YieldProcessor offers the CPU to other goroutines, and not to other threads.
func YieldProcessor() {
	displaced.Add(1)
	runtime.Gosched()
	displaced.Add(-1)
}

// YieldThread offers the CPU to other threads, and not to other goroutines.
func YieldThread() {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // It cannot fail.
}

// A Backoff paces one wait that spinning did not end. The zero value is ready.
type Backoff struct {
	// Alone says that the wait is for another process, and that this one's other goroutines
	// have processors to run on.
	Alone bool
	start time.Time
}

// Pause lets some time pass, and returns how long the wait had lasted.
func (b *Backoff) Pause() time.Duration {
	if b.start.IsZero() {
		b.start = time.Now()
	}
	waited := time.Since(b.start)
	switch {
	case b.Alone && waited < keepFor && !Contended():
		// If no goroutine wants this processor, runtime.Gosched only wakes another thread. That takes so long that the
		// peer starts to wait and yield in turn.
		YieldThread()
	case waited < yieldFor:
		Yield()
	default:
		time.Sleep(min(waited/32, MaxSleep))
	}
	return waited
}

// Until polls done for up to limit, and returns its last answer.
func Until(limit time.Duration, done func() bool) bool {
	var backoff Backoff
	for !done() {
		if backoff.Pause() > limit {
			return done()
		}
	}
	return true
}
