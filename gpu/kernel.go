package gpu

import "github.com/ibchan/ibchan/internal/cuda"

// A Module is device code loaded on one device.
type Module cuda.Module

// Load loads a fatbin, a cubin or PTX for the life of the process. Loading the same slice again returns the
// same Module, so its bytes must not change. The driver trusts the lengths inside a binary image.
//
// Loading can wait for running kernels. Call Load and [Module.Kernel] before launching any that waits for a peer.
func (d *Device) Load(image []byte) (*Module, error) {
	m, err := d.driver().Load(image)
	return (*Module)(m), err
}

// A Kernel is a function of a Module, ready to launch.
type Kernel cuda.Kernel

// Kernel returns the kernel with the given symbol name, which must take one parameter at most.
// It loads the code now, because a load at the first launch could deadlock with a spinning kernel,
// and lets the kernel use all the dynamic shared memory that the device allows.
// The first launch of a kernel with over 1 KiB of stack a thread may still wait for the device.
func (m *Module) Kernel(name string) (*Kernel, error) {
	k, err := (*cuda.Module)(m).Kernel(name)
	return (*Kernel)(k), err
}

// Resident returns how many blocks of the given shape the whole device can hold at once, if it runs nothing else.
func (k *Kernel) Resident(threads, sharedBytes int) (int, error) {
	return (*cuda.Kernel)(k).Resident(threads, sharedBytes)
}

// A Launch says how to run a kernel, on a one-dimensional grid.
type Launch struct {
	Blocks, Threads int
	SharedBytes     int    // dynamic shared memory for each block
	Stream          Stream // on the kernel's device
	// Early lets the kernel start while the one before it in the stream still runs, if that one allows it. The kernel
	// must then wait for that one itself, as ibchan::enter does. Early does nothing to code for GPUs before sm_90,
	// or in a graph on a driver before CUDA 12.3.
	//
	// A communicator's launch of over 8 blocks is early only in a graph, or if it is Independent. If its first launch in a graph is early,
	// the kernel before must wait for the communicator's earlier work too.
	Early bool
	// Prompt is like Early, except that a communicator's first launch in a graph does not start early. So the kernel
	// before it never has to wait for the communicator.
	Prompt bool
	// Remote runs the kernel in CUDA's remote memory-sync domain, on sm_90 and later, as the built-in collectives do. Other kernels'
	// fences then do not wait for its stores to peers. What it shares with those while it runs needs system scope.
	Remote bool
	// Independent says that the blocks may start one by one, as other kernels make room. A communicator still waits until its
	// other communicators leave room for all. To start them together costs about 2 µs, and needs all that room at once.
	Independent bool
	// MappedPeers says that the kernel reaches no peer through a NIC. A communicator then lets its proxies sleep, and so leaves their cores to others.
	MappedPeers bool
}

// Launch enqueues the kernel with a copy of arg as its parameter; see [Arg].
// It makes one call into C and allocates nothing.
// A kernel that drives channels is launched by its communicator instead.
func (k *Kernel) Launch(l Launch, arg []byte) error {
	return (*cuda.Kernel)(k).Launch(cuda.Launch{
		Blocks: l.Blocks, Threads: l.Threads, SharedBytes: l.SharedBytes,
		Stream: cuda.Stream(l.Stream), Early: l.Early, Prompt: l.Prompt, Remote: l.Remote,
	}, arg)
}
