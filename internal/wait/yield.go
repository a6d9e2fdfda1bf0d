package wait

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A yield that lasts hogTime has given the core to a thread that keeps it for whole time slices.
	hogTime = time.Millisecond
	// hogMemory is how long such a thread is then taken to be there.
	hogMemory  = 100 * time.Millisecond
	briefSleep = 5 * time.Microsecond
)

// A Yielder paces a poller that may share its core with a thread that spins and never yields, as one does that waits
// in CUDA. A yield to that thread costs the poller milliseconds, but a poller that sleeps takes the core back when it
// wakes. The zero value is ready.
type Yielder struct{ sleepUntil time.Duration }

// Pause calls yield, unless that has lately cost a time slice. Then it sleeps briefly.
func (y *Yielder) Pause(yield func()) {
	start := time.Since(epoch)
	if start < y.sleepUntil {
		sleepBriefly()
		return
	}
	yield()
	if end := time.Since(epoch); end-start >= hogTime {
		y.sleepUntil = end + hogMemory
	}
}

// sleepBriefly does without Go's timers, which would round the time up to a millisecond, and without the thread's timer
// slack, which would add 50 µs. An error only changes how long it sleeps.
func sleepBriefly() {
	const leastSlack, usualSlack = 1, 0
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, leastSlack, 0, 0, 0)
	_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(briefSleep))), nil)
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, usualSlack, 0, 0, 0)
}
