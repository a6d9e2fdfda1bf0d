// Package soft holds what the software NICs share: registered memory, send
// queues, and the passing of work between Poll and a background goroutine.
package soft

import (
	"errors"
	"fmt"
	"hash/maphash"
	"math"
	"net"
	"sync"
	"sync/atomic"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/cudaspan"
	"github.com/ibchan/ibchan/internal/inuse"
	"github.com/ibchan/ibchan/internal/loan"
)

// A Table is a NIC's registered memory. The zero value is empty.
type Table struct {
	// Revoked, if set, is called when a region can no longer be held but its
	// memory is still valid.
	Revoked func(*Region)
	// IsolatesCopies keeps the program's own calls of CUDA from holding up a copy that one of its kernels waits for.
	IsolatesCopies bool

	regions sync.Map // ib.Key to *Region, under both its keys
	// recent spares most requests the search of regions. A closed region that lingers here can no longer be held.
	recent [256]atomic.Pointer[Region]

	mu     sync.Mutex
	seed   maphash.Seed
	issued uint32
	closed bool
}

// A Region implements [ib.Region].
type Region struct {
	// Rings is set if the owner may lend buffers for the region's slots.
	Rings *loan.Rings

	table         *Table
	mem           ib.Buffer
	copier        cuda.Copier
	addr, size    uint64
	access        ib.Access
	local, remote ib.Key
	// held keeps memory that ibchan allocated alive, in case its owner closes it before the region.
	held *inuse.Memory

	inUse sync.RWMutex // read-locked by each Hold, and locked for good by Close
	once  sync.Once
}

// Register implements [ib.NIC.Register].
func (t *Table) Register(mem ib.Buffer, access ib.Access) (ib.Region, error) {
	addr, size := uint64(mem.GPU.Ptr), mem.GPU.Len
	if mem.Host != nil {
		addr, size = address(mem.Host), len(mem.Host)
	}
	switch {
	case size <= 0:
		return nil, errors.New("register: the memory is empty")
	case mem.Host == nil && (mem.GPU.Device == nil || addr == 0):
		return nil, errors.New("register: the GPU memory has no device or no address")
	case addr+uint64(size) < addr:
		return nil, fmt.Errorf("register: %d bytes at %#x run past the end of the address space", size, addr)
	case access&^(ib.RemoteWrite|ib.RemoteAtomic|ib.RelaxedOrdering|ib.RemoteRead) != 0:
		return nil, fmt.Errorf("register: unknown access bits in %#x", access)
	}
	var copier cuda.Copier
	if mem.Host == nil && t.IsolatesCopies {
		var err error
		if copier, err = cudaspan.Of(mem.GPU).Isolate(); err != nil {
			return nil, fmt.Errorf("register: %w", err)
		}
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.closed:
		return nil, fmt.Errorf("register: %w", net.ErrClosed)
	case t.issued > math.MaxUint32-3:
		return nil, errors.New("register: the NIC has used up its keys; open a new one")
	case t.issued == 0:
		t.seed = maphash.MakeSeed()
	}
	held, err := inuse.At(addr)
	if err != nil {
		return nil, fmt.Errorf("register: %w", err)
	}
	r := &Region{table: t, mem: mem, copier: copier, addr: addr, size: uint64(size), access: access, held: held}
	r.local, r.remote = t.newKey(), t.newKey()
	t.regions.Store(r.local, r)
	t.regions.Store(r.remote, r)
	return r, nil
}

// newKey sends a counter through a randomly keyed Feistel network. That is a
// permutation, so keys look random and yet none ever comes back.
func (t *Table) newKey() ib.Key {
	for {
		t.issued++
		left, right := uint16(t.issued>>16), uint16(t.issued)
		for round := range uint32(8) {
			left, right = right, left^uint16(maphash.Comparable(t.seed, round<<16|uint32(right)))
		}
		if key := ib.Key(left)<<16 | ib.Key(right); key != 0 {
			return key
		}
	}
}

// Close closes every region and refuses new ones.
func (t *Table) Close() {
	t.mu.Lock()
	t.closed = true
	t.mu.Unlock()
	for _, r := range t.regions.Range {
		r.(*Region).revoke()
	}
}

// Source holds the n bytes that a write sends, or that a read fills.
func (t *Table) Source(key ib.Key, addr, n uint64) (Hold, ib.Status) {
	if r := t.find(key); r != nil && r.local == key && r.acquire(addr, n) {
		return Hold{r, int(addr - r.addr), int(n)}, ib.Success
	}
	return Hold{}, ib.LocalProtectionError
}

// Target holds the n bytes that a peer writes.
func (t *Table) Target(key ib.Key, addr, n uint64) (Hold, ib.Status) {
	return t.remote(key, addr, n, ib.RemoteWrite)
}

// Readable holds the n bytes that a peer reads.
func (t *Table) Readable(key ib.Key, addr, n uint64) (Hold, ib.Status) {
	return t.remote(key, addr, n, ib.RemoteRead)
}

// Word holds the word that a peer adds to.
func (t *Table) Word(key ib.Key, addr uint64) (Hold, ib.Status) {
	if addr%wordSize != 0 {
		return Hold{}, ib.RemoteInvalidRequest
	}
	return t.remote(key, addr, wordSize, ib.RemoteAtomic)
}

func (t *Table) remote(key ib.Key, addr, n uint64, need ib.Access) (Hold, ib.Status) {
	if r := t.find(key); r != nil && r.remote == key && r.access&need != 0 && r.acquire(addr, n) {
		return Hold{r, int(addr - r.addr), int(n)}, ib.Success
	}
	return Hold{}, ib.RemoteAccessError
}

func (t *Table) find(key ib.Key) *Region {
	recent := &t.recent[uint8(key)]
	if r := recent.Load(); r != nil && (r.local == key || r.remote == key) {
		return r
	}
	found, _ := t.regions.Load(key)
	r, _ := found.(*Region)
	recent.Store(r)
	return r
}

// acquire fails if the range is not inside the region or Close has begun.
func (r *Region) acquire(addr, n uint64) bool {
	return addr >= r.addr && n <= r.size && addr-r.addr <= r.size-n && r.inUse.TryRLock()
}

// Addr is the address of the first byte.
func (r *Region) Addr() uint64 { return r.addr }

// LocalKey names the region as a source.
func (r *Region) LocalKey() ib.Key { return r.local }

// RemoteKey names the region as a target.
func (r *Region) RemoteKey() ib.Key { return r.remote }

// Close waits for the holds on the region and revokes its keys.
func (r *Region) Close() error {
	r.revoke()
	return nil
}

func (r *Region) revoke() {
	r.once.Do(func() {
		r.inUse.Lock()
		if r.table.Revoked != nil {
			r.table.Revoked(r)
		}
		r.copier.Wait()
		r.held.Release()
		// The keys go last, so that a concurrent Table.Close finds the region and waits.
		r.table.regions.Delete(r.local)
		r.table.regions.Delete(r.remote)
		r.table.recent[uint8(r.local)].CompareAndSwap(r, nil)
		r.table.recent[uint8(r.remote)].CompareAndSwap(r, nil)
	})
}
