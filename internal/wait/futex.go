package wait

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are futex's operations within one process.
const (
	futexWait = 128
	futexWake = 129
)

// SleepWhile blocks the caller's thread until word no longer holds value. Whoever changes it must then call [WakeThread].
// Unlike a goroutine that waits on a channel, the caller goes on in the same thread, and needs no other to wake it.
func SleepWhile(word *atomic.Uint32, value uint32) {
	for word.Load() == value {
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(value), 0, 0, 0) // Any error means to look again.
	}
}

// WakeThread follows a change of a word that a thread may sleep on.
func WakeThread(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, 1) // It cannot fail.
}
