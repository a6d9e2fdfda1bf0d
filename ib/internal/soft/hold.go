package soft

import (
	"encoding/binary"
	"sync"

	"github.com/ibchan/ibchan/ib"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/cudaspan"
)

const wordSize = 8

// A Hold is a checked range of a region, whose Close waits until the hold is
// released. Only GPU memory makes its methods fail.
type Hold struct {
	Region *Region
	off, n int
}

// Release ends the hold.
func (h Hold) Release() { h.Region.inUse.RUnlock() }

// Slice narrows the range. The result is the same hold, not another.
func (h Hold) Slice(off, n int) Hold { return Hold{h.Region, h.off + off, n} }

// Host returns the bytes, or nil if they are on a GPU.
func (h Hold) Host() []byte {
	if h.Region.mem.Host == nil {
		return nil
	}
	return h.Region.mem.Host[h.off : h.off+h.n]
}

func (h Hold) span() cuda.Span { return cudaspan.Of(h.Region.mem.GPU.Slice(h.off, h.n)) }

// Read copies the range to dst, which has its length.
func (h Hold) Read(dst []byte) error {
	if host := h.Host(); host != nil {
		copy(dst, host)
		return nil
	}
	return h.Region.copier.Read(dst, h.span())
}

// Write fills the range from src, which has its length.
func (h Hold) Write(src []byte) error {
	if host := h.Host(); host != nil {
		copy(host, src)
		return nil
	}
	return h.Region.copier.Write(h.span(), src)
}

// CopyFrom fills the range from src, which has its length.
func (h Hold) CopyFrom(src Hold) error {
	if host := src.Host(); host != nil {
		return h.Write(host)
	}
	if host := h.Host(); host != nil {
		return src.Read(host)
	}
	return h.span().CopyFrom(src.span())
}

// gpuWords serialises adds to GPU memory. The locks belong to the process
// because one word may be registered with several NICs.
var gpuWords [61]struct {
	sync.Mutex
	value [wordSize]byte
}

// Atomic applies a fetch-add or a compare-and-swap to the word that [Table.Word] returned. On a GPU it is
// atomic among this process's software NICs, but not against a kernel's stores.
func (h Hold) Atomic(op ib.Opcode, compare, delta uint64) error {
	if host := h.Host(); host != nil {
		// Either comes after the copies of earlier writes, for whoever waits on the word.
		if op == ib.CompareSwap {
			word(host).CompareAndSwap(compare, compare+delta)
		} else {
			word(host).Add(delta)
		}
		return nil
	}
	w := &gpuWords[uint64(h.span().Ptr)/wordSize%uint64(len(gpuWords))]
	w.Lock()
	defer w.Unlock()
	if err := h.Read(w.value[:]); err != nil {
		return err
	}
	old := binary.LittleEndian.Uint64(w.value[:])
	if op == ib.CompareSwap && old != compare {
		return nil
	}
	return h.Region.copier.ReplaceWord(h.span(), old, old+delta)
}
