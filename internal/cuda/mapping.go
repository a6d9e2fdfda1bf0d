package cuda

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/ibchan/ibchan/internal/abi"
)

// A Mapping lets a device's kernels read and write memory that CUDA did not allocate.
//
// The driver maps whole pages, and each only once in a process, so mappings share them: one may lie within
// the pages of another, of any device, but not partly so. Those pages must stay in the address space until
// all their mappings are closed.
type Mapping struct {
	ptr   Ptr
	close func() error
}

// MapHost maps ordinary host memory, which must be outside Go's heap.
func (d *Device) MapHost(b []byte) (*Mapping, error) { return d.mapPages(b, hostMemory) }

// MapIO maps another device's registers, such as a NIC's doorbell.
func (d *Device) MapIO(b []byte) (*Mapping, error) { return d.mapPages(b, ioMemory) }

func (d *Device) mapPages(b []byte, kind pageKind) (_ *Mapping, err error) {
	if len(b) == 0 {
		return nil, fmt.Errorf("gpu: no %s to map: the slice is empty", kind)
	}
	c, err := d.open()
	if err != nil {
		return nil, err
	}
	at, page := hostAddr(abi.Addr(b)), hostAddr(os.Getpagesize())
	defer func() {
		if err != nil {
			err = fmt.Errorf("gpu: mapping %d bytes of %s at %#x for GPU %d: %w", len(b), kind, at, d.ordinal, err)
		}
	}()
	r, err := registered.hold(c.cuContext, at-at%page, roundUp(at+hostAddr(len(b)), page), kind)
	if err != nil {
		return nil, err
	}
	base, err := c.devicePointer(r.start)
	if err != nil {
		return nil, errors.Join(err, registered.release(r))
	}
	return &Mapping{ptr: base + Ptr(at-r.start), close: sync.OnceValue(func() error { return registered.release(r) })}, nil
}

// Ptr returns the address at which the device's kernels see the first byte. It need not be the host's.
func (m *Mapping) Ptr() Ptr { return m.ptr }

// Close ends the mapping. If no other mapping shares its pages, Close may wait for every kernel that the process is
// running, and a new mapping of those pages then waits too.
func (m *Mapping) Close() error { return m.close() }

type pageKind string

const (
	hostMemory pageKind = "host memory"
	ioMemory   pageKind = "I/O memory"
)

// A registration is a run of pages that the driver knows.
type registration struct {
	start, end hostAddr
	kind       pageKind
	context    cuContext

	// These belong to the registry's lock.
	holders int           // 0 while the driver is registering or unregistering the pages
	settled chan struct{} // closed when it has done so
}

// A registry holds registrations that do not overlap. It never calls the driver under its lock.
type registry struct {
	mu  sync.Mutex
	all []*registration
}

var registered registry

// hold returns a registration that encloses the pages from start to end, making it if none touches them.
func (t *registry) hold(c cuContext, start, end hostAddr, kind pageKind) (*registration, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for {
		i := slices.IndexFunc(t.all, func(r *registration) bool { return start < r.end && r.start < end })
		if i < 0 {
			return t.add(&registration{start: start, end: end, kind: kind, context: c})
		}
		switch r := t.all[i]; {
		case r.holders == 0:
			settled := r.settled
			t.mu.Unlock()
			<-settled
			t.mu.Lock()
		case start < r.start || r.end < end:
			return nil, fmt.Errorf("the pages from %#x to %#x are mapped already, and hold only part of them: map the whole first", r.start, r.end)
		case r.kind != kind:
			return nil, fmt.Errorf("they are mapped already, as %s", r.kind)
		default:
			r.holders++
			return r, nil
		}
	}
}

// add registers r's pages. The caller holds the lock.
func (t *registry) add(r *registration) (*registration, error) {
	t.all = append(t.all, r)
	err := t.change(r, func() error { return r.context.register(r.start, int(r.end-r.start), r.kind == ioMemory) })
	if err == nil {
		r.holders = 1
		return r, nil
	}
	t.remove(r)
	if r.kind == ioMemory {
		err = fmt.Errorf(`%w (the nvidia kernel module must be loaded with NVreg_RegistryDwords="PeerMappingOverride=1;")`, err)
	}
	return nil, err
}

// release undoes a hold.
func (t *registry) release(r *registration) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r.holders--; r.holders > 0 {
		return nil
	}
	defer t.remove(r)
	if err := t.change(r, func() error { return r.context.unregister(r.start) }); err != nil {
		return fmt.Errorf("gpu: unmapping the %s at %#x: %w", r.kind, r.start, err)
	}
	return nil
}

// change releases the lock during a call to the driver, so that only callers who want r's pages wait for that call.
func (t *registry) change(r *registration, call func() error) error {
	r.settled = make(chan struct{})
	defer close(r.settled)
	t.mu.Unlock()
	defer t.mu.Lock()
	return call()
}

func (t *registry) remove(r *registration) {
	t.all = slices.DeleteFunc(t.all, func(other *registration) bool { return other == r })
}
