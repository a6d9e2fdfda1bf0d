package collectives

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ibchan/ibchan"
	"github.com/ibchan/ibchan/internal/cuda"
	"github.com/ibchan/ibchan/internal/memrange"
)

// A holder holds the buffers of a call, or of a batch.
type holder struct {
	ibchan.Hold
	// usable has GPU memory that is held, and that the driver has vouched for. Buffers tend to share allocations.
	usable [4]memrange.Range
	found  int
}

func (h *holder) release() {
	h.Release()
	h.usable = [len(h.usable)]memrange.Range{}
}

func (h *holder) knows(b *ibchan.Buffer) bool {
	w, _ := b.Window()
	if w != nil || b.Len() == 0 {
		return false
	}
	r := rangeOf(b)
	return slices.ContainsFunc(h.usable[:], func(u memrange.Range) bool { return u.Contains(r) })
}

func checkBuffers(comm *ibchan.Comm, held *holder, dst, src *ibchan.Buffer) error {
	if err := checkBuffer(comm, held, dst); err != nil {
		return fmt.Errorf("dst: %w", err)
	}
	if err := checkBuffer(comm, held, src); err != nil {
		return fmt.Errorf("src: %w", err)
	}
	if dst.Type() != src.Type() {
		return fmt.Errorf("dst holds %v and src holds %v", dst.Type(), src.Type())
	}
	return nil
}

func checkBuffer(comm *ibchan.Comm, held *holder, b *ibchan.Buffer) error {
	wrong := b.Validate(comm)
	if wrong == nil {
		return checkMemory(comm, held, b)
	}
	// That the memory has been closed would explain the rest.
	return cmp.Or(held.Add(comm, *b), wrong)
}

// checkMemory is for a buffer of the right form. It first adds b to held, so that what it finds stays true until that is released.
func checkMemory(comm *ibchan.Comm, held *holder, b *ibchan.Buffer) error {
	device := comm.Device()
	known := device != nil && held.knows(b)
	if !known {
		if err := held.Add(comm, *b); err != nil {
			return err
		}
	}
	w, _ := b.Window()
	if device == nil || b.Len() == 0 || w != nil || known {
		return nil
	}
	n, err := (*cuda.Device)(device).Reach(cuda.Ptr(b.Ptr()), b.Len())
	held.usable[held.found%len(held.usable)] = memrange.Of(address(b), n)
	held.found++
	return err
}

func rangeOf(b *ibchan.Buffer) memrange.Range { return memrange.Of(address(b), b.Len()) }

// checkCounts refuses counts that do not divide b among the ranks.
func checkCounts(name string, counts []int, ranks int, bufferName string, b *ibchan.Buffer) error {
	if len(counts) != ranks {
		return fmt.Errorf("%s has %d entries for %d ranks", name, len(counts), ranks)
	}
	total := b.Len() / b.Type().Size()
	left := total
	for rank, count := range counts {
		if count < 0 {
			return fmt.Errorf("%s[%d] is %d", name, rank, count)
		}
		left -= count
		if left < 0 {
			return fmt.Errorf("%s adds up to more than the %d elements of %s", name, total, bufferName)
		}
	}
	if left != 0 {
		return fmt.Errorf("%s adds up to %d, but %s has %d elements", name, total-left, bufferName, total)
	}
	return nil
}
