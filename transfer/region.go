package transfer

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/abi"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/cudaspan"
	"github.com/ibchan/ibchan/internal/inuse"
	"github.com/ibchan/ibchan/nvl"
)

// Access says what peers may do to a region. With none, it serves only as the local side of requests.
type Access uint8

// The rights.
const (
	Readable Access = 1 << iota
	Writable
)

var errRegionClosed = fmt.Errorf("the local region is closed: %w", net.ErrClosed)

// A Region is memory that is registered with an endpoint, for all its peers.
type Region struct {
	memory
	e       *Endpoint
	token   token
	access  Access
	keys    map[*nic]ib.Region
	export  *export // nil unless peers on this host can map it
	segment *nvl.Segment
	pinned  *pinned
	held    *inuse.Memory // keeps memory that ibchan allocated, in case its owner closes it first
	users   users         // the requests that have it as their local side
	close   func() error

	// The endpoint's lock guards these.
	holders map[holder]struct{}
	closing bool
}

// memory is a range of the host's or of a GPU's, as this process addresses it.
type memory struct {
	bytes []byte
	span  gpu.Span // if bytes is nil
	// copier reaches span from host memory, in a way that the program's calls of CUDA cannot block.
	copier cuda.Copier
}

func gpuMemory(span gpu.Span) (m memory, err error) {
	m.span = span
	m.copier, err = cudaspan.Of(span).Isolate()
	return m, err
}

func (m memory) onGPU() bool { return m.bytes == nil }

func (m memory) addr() uint64 {
	if m.onGPU() {
		return uint64(m.span.Ptr)
	}
	return abi.Addr(m.bytes)
}

// users counts the requests that use something. idle is closed when it is closed and the last has ended.
type users struct {
	inuse.Count
	idle chan struct{}
}

func (u *users) init() {
	u.idle = make(chan struct{})
	u.Free = func(bool) error {
		close(u.idle)
		return nil
	}
}

// pinned keeps a slice of Go's heap in place. It does nothing to other memory.
type pinned struct{ runtime.Pinner }

func pin(b []byte) *pinned {
	p := new(pinned)
	p.Pin(&b[0])
	return p
}

func (p *pinned) unpin() {
	if p != nil {
		p.Unpin()
	}
}

// Register registers host memory that the process can write, such as a Go slice or an mmap.
// It must stay valid until the region is closed.
func (e *Endpoint) Register(b []byte, access Access) (*Region, error) {
	return e.register(access, func(r *Region) error {
		if len(b) == 0 {
			return invalid("the memory is empty")
		}
		r.bytes, r.pinned = b, pin(b)
		return nil
	})
}

// RegisterGPU registers memory of the endpoint's GPU, from cudaMalloc or the virtual memory calls.
// It must stay valid until the region is closed.
func (e *Endpoint) RegisterGPU(span gpu.Span, access Access) (*Region, error) {
	return e.register(access, func(r *Region) (err error) {
		switch {
		case span.Len <= 0:
			return invalid("the memory is empty")
		case e.cfg.GPU == nil || span.Device != e.cfg.GPU:
			return invalid("the memory is not on the endpoint's GPU: set Config.GPU to its device")
		}
		if err := (*cuda.Device)(span.Device).Check(cuda.Ptr(span.Ptr), span.Len); err != nil {
			return invalid("%w", err)
		}
		if r.memory, err = gpuMemory(span); err != nil {
			return err
		}
		return r.exportGPU()
	})
}

// Alloc returns a region of n zeroed bytes of host memory, which closing it frees.
// Peers on this host map it, which is the fastest path for host memory.
func (e *Endpoint) Alloc(n int, access Access) (*Region, error) {
	return e.register(access, func(r *Region) (err error) {
		if n <= 0 {
			return invalid("the size is %d, and must be at least 1", n)
		}
		if r.segment, err = nvl.Alloc(n, nil); err != nil {
			return err
		}
		r.bytes = r.segment.Bytes()
		if e.segments == nil || access == 0 {
			return nil
		}
		r.export = &export{Bytes: n, Keys: []uint64{e.lastKey.Add(1)}}
		return e.segments.Offer(r.export.Keys[0], r.segment)
	})
}

// register calls place to give a new region its memory.
func (e *Endpoint) register(access Access, place func(*Region) error) (*Region, error) {
	r := &Region{e: e, access: access, keys: make(map[*nic]ib.Region), holders: make(map[holder]struct{})}
	_, _ = rand.Read(r.token[:]) // It never fails.
	r.users.init()
	r.close = sync.OnceValue(r.release)
	if err := r.open(place); err != nil {
		return nil, errors.Join(fmt.Errorf("transfer: register: %w", err), r.Close())
	}
	return r, nil
}

func (r *Region) open(place func(*Region) error) (err error) {
	e := r.e
	switch {
	case r.access&^(Readable|Writable) != 0:
		return invalid("unknown access bits in %#x", r.access)
	case e.alive.Err() != nil:
		return errEndpointClosed
	}
	if err := place(r); err != nil {
		return err
	}
	if r.held, err = inuse.At(r.addr()); err != nil {
		return invalid("the memory: %w", err)
	}
	var rights ib.Access
	if r.access&Readable != 0 {
		rights |= ib.RemoteRead
	}
	if r.access&Writable != 0 {
		rights |= ib.RemoteWrite | ib.RelaxedOrdering
	}
	for _, n := range e.networks {
		for _, nic := range n.nics {
			registered, err := nic.Register(ib.Buffer{Host: r.bytes, GPU: r.span}, rights)
			if err != nil {
				return err
			}
			r.keys[nic] = registered
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.alive.Err() != nil {
		return errEndpointClosed
	}
	e.regions[r.token] = r
	return nil
}

// Descriptor returns 20 bytes that any peer of the endpoint can give to [Peer.Open].
func (r *Region) Descriptor() []byte { return append([]byte(descriptorPrefix), r.token[:]...) }

// Bytes returns the region's host memory, or nil if it is on a GPU.
func (r *Region) Bytes() []byte { return r.bytes }

// Len returns the size in bytes.
func (r *Region) Len() int { return max(len(r.bytes), r.span.Len) }

// Close ends the requests that use the region, here and at peers. If it returns nil, nothing touches
// the memory any more. It may be repeated.
//
// A peer on this host that has the region open copies with no NIC to refuse it, so Close waits until that
// peer agrees or dies. If it is stopped for the whole timeout, Close fails, and the memory must not be reused.
func (r *Region) Close() error { return r.close() }

// abandoned keeps the memory of regions that a stopped peer may yet touch.
var abandoned sync.Map

func (r *Region) release() error {
	_ = r.users.Close() // Its Free cannot fail.
	unsafe := r.revoke()
	<-r.users.idle
	r.copier.Wait()
	var err error
	for _, registered := range r.keys {
		err = errors.Join(err, registered.Close())
	}
	if r.export != nil {
		for _, key := range r.export.Keys {
			r.e.segments.Withdraw(key)
		}
	}
	if err = errors.Join(unsafe, err); err != nil {
		abandoned.Store(r, nil)
	} else {
		r.pinned.unpin()
		r.held.Release()
		if r.segment != nil {
			err = r.segment.Close()
		}
	}
	r.e.mu.Lock()
	defer r.e.mu.Unlock()
	delete(r.e.regions, r.token)
	if err != nil {
		return fmt.Errorf("transfer: close a region: %w", err)
	}
	return nil
}
