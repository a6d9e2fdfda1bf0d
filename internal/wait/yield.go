package wait

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A yield that lasts hogTime has given the core to a thread that keeps it for whole time slices.
	hogTime = time.Millisecond
	// hogMemory is how long such a thread is then taken to be there.
	hogMemory  = time.Second
	briefSleep = 5 * time.Microsecond
	// leastSlice is the shortest time slice that Linux grants.
	leastSlice = 100 * time.Microsecond
)

// A Yielder paces a poller that may share its core with a thread that spins and never yields, as one does that waits
// in CUDA. A yield to that thread costs the poller milliseconds, but a poller that sleeps takes the core back when it
// wakes. From Linux 6.12 it does so only if it has the shorter time slice, so its thread asks for the shortest.
//
// The poller must not lock its thread for this. Go preempts it every 10 ms, and a locked goroutine comes back from that
// only by way of another thread, which may be queued behind one that spins.
type Yielder struct {
	// Sleeps says that cores are so few that the poller should never yield.
	Sleeps     bool
	sleepUntil time.Duration
	// thread is the one that has the short slice, or zero.
	thread int
}

// Pause calls yield, unless that has lately cost a time slice. Then it sleeps briefly.
func (y *Yielder) Pause(yield func()) {
	if thread := unix.Gettid(); thread != y.thread {
		y.Close()
		y.thread = thread
		setSlice(thread, leastSlice)
	}
	start := time.Since(epoch)
	if y.Sleeps || start < y.sleepUntil {
		sleepBriefly()
		return
	}
	yield()
	if end := time.Since(epoch); end-start >= hogTime {
		y.sleepUntil = end + hogMemory
	}
}

// Close gives the poller's last thread the usual time slice again.
func (y *Yielder) Close() {
	if y.thread != 0 {
		setSlice(y.thread, 0)
		y.thread = 0
	}
}

// setSlice needs no privilege. A system that refuses it costs only speed.
func setSlice(thread int, slice time.Duration) {
	if attr, err := unix.SchedGetAttr(thread, 0); err == nil && attr.Policy == unix.SCHED_NORMAL {
		attr.Runtime = uint64(slice)
		_ = unix.SchedSetAttr(thread, attr, 0)
	}
}

// sleepBriefly does without Go's timers, which would round the time up to a millisecond, and without the thread's timer
// slack, which would add 50 µs. An error, or a change of thread in between, only changes how long a sleep lasts.
func sleepBriefly() {
	const leastSlack, usualSlack = 1, 0
	span := unix.NsecToTimespec(int64(briefSleep))
	_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, leastSlack, 0)
	_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&span)), 0, 0)
	_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, usualSlack, 0)
}
