package gpu

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
)

// imageID identifies a slice. As a map key it also keeps the address from being reused.
type imageID struct {
	first *byte
	len   int
}

// A Module is device code loaded on one device.
type Module struct {
	device  *Device
	context cuContext
	handle  cuModule
	version int

	mu      sync.Mutex
	kernels map[string]*Kernel
}

// Load loads a fatbin, a cubin or PTX for the life of the process. Loading the same slice again returns the
// same Module, so its bytes must not change. The driver trusts the lengths inside a binary image.
//
// Loading can wait for running kernels. Call Load and [Module.Kernel] before launching any that waits for a peer.
func (d *Device) Load(image []byte) (*Module, error) {
	if len(image) == 0 {
		return nil, errors.New("gpu: the module image is empty")
	}
	c, err := d.open()
	if err != nil {
		return nil, err
	}
	d.loading.Lock()
	defer d.loading.Unlock()
	id := imageID{&image[0], len(image)}
	if m := d.modules[id]; m != nil {
		return m, nil
	}
	m := &Module{device: d, context: c.cuContext, kernels: map[string]*Kernel{}}
	if m.handle, err = c.load(image); err == nil {
		m.version, err = c.symbolSize(m.handle, versionSymbol)
	}
	if err != nil {
		return nil, fmt.Errorf("gpu: loading a module on GPU %d (sm_%d%d): %w", d.ordinal, d.props.major, d.props.minor, err)
	}
	d.modules[id] = m
	return m, nil
}

// The size of this symbol of <ibchan/version.h> is the version.
const versionSymbol = "ibchan_device_version"

// APIVersion returns the [device.Version] of the headers that the module was built with, or 0 if it uses
// none of them. It does not call the driver.
func (m *Module) APIVersion() int { return m.version }

// A Kernel is a function of a Module, ready to launch.
type Kernel struct {
	module   *Module
	name     string
	handle   cuFunction
	argBytes int  // negative if the driver cannot say
	canWait  bool // it was compiled for a GPU that can start kernels early
}

// Kernel returns the kernel with the given symbol name, which must take one parameter at most.
// It loads the code now, because a load at the first launch could deadlock with a spinning kernel,
// and lets the kernel use all the dynamic shared memory that the device allows.
// The first launch of a kernel with over 1 KiB of stack a thread may still wait for the device.
func (m *Module) Kernel(name string) (*Kernel, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if k := m.kernels[name]; k != nil {
		return k, nil
	}
	k := &Kernel{module: m, name: name}
	if err := k.load(); err != nil {
		return nil, k.failed(err)
	}
	m.kernels[name] = k
	return k, nil
}

// Module returns the module that the kernel is in.
func (k *Kernel) Module() *Module { return k.module }

// Name returns the kernel's symbol name.
func (k *Kernel) Name() string { return k.name }

func (k *Kernel) load() (err error) {
	if strings.ContainsRune(k.name, 0) {
		return errors.New("the name holds a NUL")
	}
	m := k.module
	if k.handle, err = m.context.function(m.handle, k.name, m.device.props.sharedBytes); err != nil {
		return err
	}
	version, err := m.context.ptxVersion(k.handle)
	if err != nil {
		return err
	}
	k.canWait = version >= 90
	// No second parameter is asked for: compute-sanitizer would report the refusal as an error.
	k.argBytes = -1
	if n, err := m.context.paramSize(k.handle); err == nil {
		k.argBytes = n
	}
	return nil
}

// Resident returns how many blocks of the given shape the whole device can hold at once, if it runs nothing else.
func (k *Kernel) Resident(threads, sharedBytes int) (int, error) {
	if err := checkShape(1, threads, sharedBytes); err != nil {
		return 0, k.failed(err)
	}
	n, err := k.module.context.occupancy(k.handle, threads, sharedBytes)
	return n * k.module.device.Multiprocessors(), k.failed(err)
}

// A Launch says how to run a kernel, on a one-dimensional grid.
type Launch struct {
	Blocks, Threads int
	SharedBytes     int    // dynamic shared memory for each block
	Stream          Stream // on the kernel's device
	// Chain, if not nil, puts the kernel behind what the event marks, and has the event mark the kernel. That holds
	// across streams, and at each replay of a graph that captures the launch. Launches that share it take turns.
	Chain *Event
	// Cohort has all blocks start together, once the device has room for them all.
	Cohort bool
	// Early lets the kernel start while the one before it in the stream still runs, if that one allows it. The kernel
	// must then wait for that one itself, as ibchan::begin does. Early does nothing to code for GPUs before sm_90, nor
	// outside a graph to a cohort of over 8 blocks. In a graph, the kernel before waits for Chain too.
	Early bool
	// Prompt is Early but for the first launch of a Chain in a graph, and so holds no other kernel back.
	Prompt bool
}

// Launch enqueues the kernel with a copy of arg as its parameter; see [Arg].
// It makes one call into C and allocates nothing.
func (k *Kernel) Launch(l Launch, arg []byte) error {
	d := k.module.device
	c, err := l.Stream.open(d)
	if err != nil {
		return err
	}
	if err := checkShape(l.Blocks, l.Threads, l.SharedBytes); err != nil {
		return k.failed(err)
	}
	if k.argBytes >= 0 && len(arg) != k.argBytes {
		return k.failed(fmt.Errorf("its parameter has %d bytes, not %d", k.argBytes, len(arg)))
	}
	args := launchArgs{
		function: k.handle, stream: l.Stream.handle,
		blocks: l.Blocks, threads: l.Threads, sharedBytes: l.SharedBytes,
		cohort: l.Cohort, early: (l.Early || l.Prompt) && k.canWait, insists: l.Early,
	}
	if l.Chain != nil {
		if args.chain, err = l.Chain.live(); err != nil {
			return err
		}
		// The driver would find this out only after the kernel had been enqueued.
		if l.Chain.device != d {
			return k.failed(fmt.Errorf("the event is on GPU %d, not %d", l.Chain.device.ordinal, d.ordinal))
		}
	}
	return k.failed(c.launch(args, arg))
}

func (k *Kernel) failed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpu: kernel %q: %w", k.name, err)
}

// checkShape refuses what would not survive conversion to the driver's integers. The driver knows the real limits.
func checkShape(blocks, threads, sharedBytes int) error {
	if min(blocks, threads) < 1 || sharedBytes < 0 || max(blocks, threads, sharedBytes) > math.MaxInt32 {
		return fmt.Errorf("%d blocks of %d threads with %d shared bytes is out of range", blocks, threads, sharedBytes)
	}
	return nil
}
