package gpu

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
)

// maxBytes is beyond any device, and small enough to round up without overflow.
const maxBytes = 1 << 56

// Memory is device memory that its holder must close. Its Span must not be used after that.
type Memory struct {
	Span

	mu       sync.Mutex
	context  cuContext // zero once closed
	base     Ptr
	physical cuMemory // of shared memory
	mapped   int      // the size of shared memory, and otherwise 0
}

// Alloc returns n bytes of device memory with undefined contents.
func (d *Device) Alloc(n int) (*Memory, error) {
	c, err := d.openFor(n)
	if err != nil {
		return nil, err
	}
	p, err := c.alloc(max(n, 1))
	if err != nil {
		return nil, fmt.Errorf("gpu: allocating %d bytes on GPU %d: %w", n, d.ordinal, err)
	}
	return &Memory{Span: Span{d, p, n}, context: c.cuContext, base: p}, nil
}

// AllocShared returns n bytes of zeroed device memory that can be exported to other GPUs and processes, and
// registered with a NIC if the device has GPUDirect RDMA. It takes up a whole number of the device's pages,
// usually of 2 MiB.
func (d *Device) AllocShared(n int) (*Memory, error) {
	m, err := d.mapShared(n, func(c *primary, size int) (cuMemory, error) {
		return c.create(d.props.handle, d.props.rdma, size)
	})
	if err != nil {
		return nil, fmt.Errorf("gpu: allocating %d shareable bytes: %w", n, err)
	}
	// An importer can reach the padding too.
	if err := (Span{d, m.Ptr, m.mapped}).Fill(0); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// Import maps exported memory for d to read and write; n is the length it was allocated with. Its owner may
// be this process or another, and d or a GPU that d can access. The memory lives until all who hold it have
// closed it. Import does not keep f.
func (d *Device) Import(f *os.File, n int) (*Memory, error) {
	m, err := d.mapShared(n, func(c *primary, _ int) (cuMemory, error) { return c.importFile(f) })
	if err != nil {
		return nil, fmt.Errorf("gpu: importing %d bytes: %w", n, err)
	}
	return m, nil
}

func (c cuContext) importFile(f *os.File) (m cuMemory, err error) {
	raw, err := f.SyscallConn()
	if err != nil {
		return 0, err
	}
	if closed := raw.Control(func(fd uintptr) { m, err = c.importFD(int(fd)) }); closed != nil {
		return 0, closed
	}
	return m, err
}

// mapShared maps the physical memory that obtain returns, whose size is n rounded up.
func (d *Device) mapShared(n int, obtain func(c *primary, size int) (cuMemory, error)) (*Memory, error) {
	c, err := d.openFor(n)
	if err != nil {
		return nil, err
	}
	page, err := c.granularity(d.props.handle, d.props.rdma)
	if err != nil {
		return nil, err
	}
	size := roundUp(max(n, 1), page)
	physical, err := obtain(c, size)
	if err != nil {
		return nil, err
	}
	p, err := c.mapFor(d.props.handle, physical, size, 0)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("mapping for GPU %d: %w", d.ordinal, err), c.drop(physical))
	}
	return &Memory{Span: Span{d, p, n}, context: c.cuContext, base: p, physical: physical, mapped: size}, nil
}

// Export returns a new descriptor for memory from [Device.AllocShared], to give to [Device.Import].
// It is closed on exec, and keeps the memory alive until the caller closes it.
func (m *Memory) Export() (*os.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.context == 0 {
		return nil, fmt.Errorf("gpu: exporting memory: %w", os.ErrClosed)
	}
	if m.mapped == 0 {
		return nil, errors.New("gpu: memory from Alloc cannot be exported: use AllocShared")
	}
	f, err := newFile("gpu memory", func() (int, error) { return m.context.exportFD(m.physical) })
	if err != nil {
		return nil, fmt.Errorf("gpu: exporting memory: %w", err)
	}
	return f, nil
}

// newFile wraps the descriptor that open returns, and has it closed on exec.
func newFile(name string, open func() (int, error)) (*os.File, error) {
	// No child may start between the descriptor's birth and its flag.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := open()
	if err != nil {
		return nil, err
	}
	syscall.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), name), nil
}

// Close frees the memory. For memory from [Device.Alloc] it first waits for every kernel that the process is
// running on the device. For shared memory it need not, so the kernels that use it must have finished.
func (m *Memory) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.context
	m.context = 0
	switch {
	case c == 0:
		return nil
	case m.mapped == 0:
		return c.free(m.base)
	}
	return errors.Join(c.unmap(m.base, m.mapped), c.drop(m.physical))
}

// Pinned is page-locked host memory that the kernels of every device can read and write.
type Pinned struct {
	ptr   Ptr
	bytes []byte

	mu      sync.Mutex
	context cuContext // zero once closed
	base    Ptr
}

// AllocPinned returns n bytes of zeroed, page-aligned, pinned host memory.
func (d *Device) AllocPinned(n int) (*Pinned, error) {
	c, err := d.openFor(n)
	if err != nil {
		return nil, err
	}
	// The driver packs small allocations together, so alignment takes a page to spare.
	page := os.Getpagesize()
	base, err := c.allocHost(roundUp(n, page) + page)
	if err != nil {
		return nil, fmt.Errorf("gpu: allocating %d bytes of pinned host memory: %w", n, err)
	}
	ptr := roundUp(base, Ptr(page))
	p := &Pinned{ptr: ptr, bytes: hostBytes(ptr, n), context: c.cuContext, base: base}
	clear(p.bytes)
	return p, nil
}

// Bytes returns the memory as the host sees it. It must not be used after Close.
func (p *Pinned) Bytes() []byte { return p.bytes }

// Ptr returns the address at which kernels see the memory.
func (p *Pinned) Ptr() Ptr { return p.ptr }

// Close frees the memory. It may wait for every kernel that the process is running.
func (p *Pinned) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.context
	if c == 0 {
		return nil
	}
	p.context = 0
	return c.freeHost(p.base)
}

// openFor opens the device for an allocation of n bytes.
func (d *Device) openFor(n int) (*primary, error) {
	if n < 0 || n > maxBytes {
		return nil, fmt.Errorf("gpu: a size of %d bytes is out of range", n)
	}
	return d.open()
}

func roundUp[T int | Ptr | hostAddr](n, unit T) T { return (n + unit - 1) / unit * unit }
