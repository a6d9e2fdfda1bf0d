package reduce

import "runtime"

// A FloatMode is a thread's floating-point control register.
//
// Go expects the default, but does not set it: its threads inherit the mode of the process. A C library that was built with
// -ffast-math turns on flush-to-zero when it is loaded, and any C call may change the rounding of its thread.
type FloatMode uint64

// UseDefaultMode makes the goroutine's arithmetic that of IEEE 754 until Restore is called on the result.
func UseDefaultMode() FloatMode {
	runtime.LockOSThread() // The next thread could have another mode.
	was := getMode()
	if was&modeControls != defaultMode {
		setMode(defaultMode)
	}
	return was
}

// Restore follows [UseDefaultMode].
func (was FloatMode) Restore() {
	if was&modeControls != defaultMode {
		setMode(was)
	}
	runtime.UnlockOSThread()
}
