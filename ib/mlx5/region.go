package mlx5

import (
	"math/bits"
	"sync"

	"github.com/ibchan/ibchan/ib"
)

// regions holds a NIC's open regions by local key. The zero value is empty.
type regions struct {
	mu    sync.Mutex
	byKey map[ib.Key]*region
}

type region struct {
	ib.Region
	table      *regions
	key        ib.Key
	addr, size uint64
}

func (t *regions) add(inner ib.Region, size int) *region {
	r := &region{Region: inner, table: t, key: inner.LocalKey(), addr: inner.Addr(), size: uint64(size)}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byKey == nil {
		t.byKey = make(map[ib.Key]*region)
	}
	t.byKey[r.key] = r
	return r
}

func (r *region) Close() error {
	r.table.mu.Lock()
	if r.table.byKey[r.key] == r { // After an earlier Close, the key may be another's.
		delete(r.table.byKey, r.key)
	}
	r.table.mu.Unlock()
	return r.Region.Close()
}

func (r *region) holds(addr uint64, length uint32) bool {
	return addr >= r.addr && uint64(length) <= r.size && addr-r.addr <= r.size-uint64(length)
}

// check requires a data segment to lie inside the region that its key names.
func (t *regions) check(key ib.Key, addr uint64, length uint32) *violation {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch r := t.byKey[key]; {
	case r == nil && t.byKey[ib.Key(bits.ReverseBytes32(uint32(key)))] != nil:
		return violated(codeProtection, "the local key %#x is in the wrong byte order", key)
	case r == nil:
		return violated(codeProtection, "the local key %#x is not that of an open region", key)
	case r.holds(addr, length):
		return nil
	case r.holds(bits.ReverseBytes64(addr), 1):
		return violated(codeProtection, "the local address %#x is in the wrong byte order", addr)
	default:
		return violated(codeProtection, "%d bytes at %#x are outside the local key's region, %d bytes at %#x", length, addr, r.size, r.addr)
	}
}
