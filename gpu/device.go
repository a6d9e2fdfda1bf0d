package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
)

const libraryVariable = "IBCHAN_LIBCUDA"

// A Device is one GPU. A process has one Device for each, so pointers to them can be compared.
type Device struct {
	ordinal int
	props   properties

	opening sync.Mutex
	opened  atomic.Pointer[primary]

	loading sync.Mutex
	modules map[imageID]*Module
}

var devices = sync.OnceValues(func() ([]*Device, error) {
	n, err := openDriver(cmp.Or(os.Getenv(libraryVariable), "libcuda.so.1"))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	if n == 0 {
		return nil, fmt.Errorf("%w: the driver has no device", ErrUnavailable)
	}
	all := make([]*Device, n)
	for i := range all {
		props, err := describe(i)
		if err != nil {
			return nil, fmt.Errorf("%w: GPU %d: %w", ErrUnavailable, i, err)
		}
		all[i] = &Device{ordinal: i, props: props, modules: map[imageID]*Module{}}
	}
	return all, nil
})

// Devices returns the visible GPUs by ordinal: at least one, or an error that wraps [ErrUnavailable].
// It makes no context. A device gets one when it is first used for more than its properties.
func Devices() ([]*Device, error) {
	all, err := devices()
	return slices.Clone(all), err
}

// Select returns the GPU with the given ordinal or UUID. If name is empty it deals the GPUs out by local rank,
// starting over when there are more ranks than GPUs.
func Select(name string, localRank int) (*Device, error) {
	all, err := devices()
	if err != nil {
		return nil, err
	}
	if name == "" {
		if localRank < 0 {
			return nil, fmt.Errorf("gpu: local rank %d is negative", localRank)
		}
		return all[localRank%len(all)], nil
	}
	var known []string
	for _, d := range all {
		uuid := d.UUID().String()
		if name == strconv.Itoa(d.ordinal) || strings.EqualFold(name, uuid) || strings.EqualFold("GPU-"+name, uuid) {
			return d, nil
		}
		known = append(known, d.String())
	}
	return nil, fmt.Errorf("gpu: no device %q: give the ordinal or UUID of one of %s", name, strings.Join(known, ", "))
}

// Ordinal returns the device's number in this process, which depends on CUDA_VISIBLE_DEVICES.
func (d *Device) Ordinal() int { return d.ordinal }

// UUID returns the device's identity.
func (d *Device) UUID() UUID { return d.props.uuid }

// PCIAddress returns the device's place on the bus as sysfs writes it, such as "0000:3b:00.0".
func (d *Device) PCIAddress() string { return d.props.pciAddress }

// Name returns the product name.
func (d *Device) Name() string { return d.props.name }

// String returns the ordinal, name and UUID.
func (d *Device) String() string {
	return fmt.Sprintf("GPU %d (%s, %s)", d.ordinal, d.Name(), d.UUID())
}

// Capability returns the compute capability.
func (d *Device) Capability() (major, minor int) { return d.props.major, d.props.minor }

// Multiprocessors returns the number of streaming multiprocessors.
func (d *Device) Multiprocessors() int { return d.props.multiprocessors }

// SharedBytes returns the most shared memory that a block can have.
func (d *Device) SharedBytes() int { return d.props.sharedBytes }

// L2Bytes returns the size of the L2 cache.
func (d *Device) L2Bytes() int { return d.props.l2Bytes }

// FreeBytes returns how much of the device's memory is not allocated, by this process or another.
func (d *Device) FreeBytes() (int, error) {
	c, err := d.open()
	if err != nil {
		return 0, err
	}
	return c.freeBytes()
}

// CanAccess reports whether d can map peer's memory with [Device.Import]. A device can access itself.
func (d *Device) CanAccess(peer *Device) (bool, error) {
	if d == nil || peer == nil {
		return false, errNoDevice
	}
	if d == peer {
		return true, nil
	}
	return d.props.handle.canAccess(peer.props.handle)
}

// Do runs f on a locked thread whose current context is the device's, for libraries that expect one.
func (d *Device) Do(f func() error) (err error) {
	c, err := d.open()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := c.push(); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, c.pop()) }()
	return f()
}

// Check returns nil if the n bytes at p are device or managed memory of d, and otherwise says what they are.
// They must lie in one allocation, or in adjacent mappings of one reserved address range. The driver does not
// know how a caching allocator has divided an allocation, so neither does Check. No bytes are always fine.
func (d *Device) Check(p Ptr, n int) error {
	if n == 0 {
		return nil
	}
	if err := (Span{d, p, n}).holds(n); err != nil {
		return err
	}
	c, err := d.open()
	if err != nil {
		return err
	}
	good, owner, err := c.measure(d.ordinal, p, n)
	switch {
	case err != nil:
		return fmt.Errorf("gpu: checking %#x: %w", p, err)
	case good >= n:
		return nil
	case owner >= 0 && owner != d.ordinal:
		return fmt.Errorf("gpu: %#x is memory of GPU %d, not %d", p+Ptr(good), owner, d.ordinal)
	case good == 0:
		return fmt.Errorf("gpu: %#x is a host pointer or freed memory, not memory of GPU %d", p, d.ordinal)
	}
	return fmt.Errorf("gpu: the buffer of %d bytes at %#x runs %d bytes past its allocation", n, p, n-good)
}

var errNoDevice = errors.New("gpu: no device given")
