package gputest

// These functions ask the stand-in driver about itself. Without it they do nothing, and return -1.

// Registrations returns how many ranges of host memory and of I/O memory this process has registered.
func Registrations() (host, io int) { return ask("registrations", 0, ""), ask("registrations", 1, "") }

// Objects returns how many things the stand-in has made and not destroyed.
func Objects() int { return ask("objects", 0, "") }

// Retained returns how often a device has had its primary context retained.
func Retained(device int) int { return ask("retained", device, "") }

// Flushes returns how often the stand-in has flushed RDMA writes.
func Flushes() int { return ask("flushes", 0, "") }

// Edges returns how many more edges have been added to graphs than removed.
func Edges() int { return ask("edges", 0, "") }

// EarlyLaunches returns how many launches have asked for programmatic dependent launch.
func EarlyLaunches() int { return ask("early_launches", 0, "") }

// RemoteLaunches returns how many launches have asked for the remote memory-sync domain.
func RemoteLaunches() int { return ask("remote_launches", 0, "") }

// ParameterSum returns the sum of the bytes that a driver before CUDA 12.4 has read from lists of parameters.
func ParameterSum() int { return ask("parameter_sum", 0, "") }

// Misuses returns how many multicast calls the stand-in has refused for their order, size or alignment.
func Misuses() int { return ask("misuses", 0, "") }

// FailMulticast makes one driver call fail on one device of the stand-in, whenever it concerns a multicast
// object. "multimem.st" loses the last word of that device's stores, and "" mends all.
func FailMulticast(call string, device int) { ask("fail", device, call) }

// OpenGate ends the stand-in's kernels that wait at a gate: see [Gate].
func OpenGate(gate byte) { ask("open_gate", int(gate), "") }

// Blocked returns how many calls the real driver would have held up until a gate opened.
func Blocked() int { return ask("blocked", 0, "") }

// Stall keeps whoever unregisters memory or opens an IPC handle waiting, as a running kernel could, until Resume.
// It returns how many are waiting.
func Stall() int { return ask("stall", 1, "") }

// Resume ends a Stall.
func Resume() { ask("stall", 0, "") }

// HoldUp blocks the calls that a thread blocks by freeing memory while a kernel runs, until the returned function is called.
// Those are a stream's copies of cuMemAlloc's memory, the launch of package transfer's copies, and the destruction of events.
func HoldUp() (end func()) {
	ask("hold_up", 1, "")
	return func() { ask("hold_up", 0, "") }
}
