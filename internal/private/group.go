package private

import (
	"encoding/binary"

	"github.com/ibchan/ibchan/gpu"
	"github.com/ibchan/ibchan/internal/memrange"
)

// Group is the private side of a group of collectives on GPU memory. A copy of the group has its own.
type Group struct {
	// Scalar, if set, multiplies this rank's input to each call, which must be a sum. Each product is rounded to the
	// elements' type. Peers cannot tell, so each may have another scalar or none. One in memory must not lie in the output.
	Scalar Scalar
	// Empty is a kernel that does nothing. Its argument is one byte.
	Empty *gpu.Kernel
}

// A Scalar is one element of a call's type, as kernels take it.
type Scalar struct {
	// Value is not an array of bytes, from which some versions of ptxas put together a wrong address.
	Value uint64
	Kind  ScalarKind
}

// A ScalarKind says what a scalar's value is.
type ScalarKind uint8

// The kinds of scalars.
const (
	NoScalar  ScalarKind = iota
	Immediate            // The value is the element.
	InMemory             // It is the address of the element, which is read when the call runs.
)

// ScalarOf returns the immediate scalar that has an element's bytes.
func ScalarOf(element []byte) Scalar {
	var word [8]byte
	copy(word[:], element)
	return Scalar{binary.LittleEndian.Uint64(word[:]), Immediate}
}

// ScalarAt returns the scalar that is in GPU memory at p.
func ScalarAt(p gpu.Ptr) Scalar { return Scalar{uint64(p), InMemory} }

// Range returns the memory of a scalar of so many bytes, which is empty unless it is InMemory.
func (s Scalar) Range(size int) memrange.Range {
	if s.Kind != InMemory {
		return memrange.Range{}
	}
	return memrange.Of(s.Value, size)
}

// A GroupHolder is embedded in collectives.Group, and adds nothing to its API.
type GroupHolder struct{ group Group }

func (h *GroupHolder) heldGroup() *Group { return &h.group }

// GroupOf returns the private side of a *collectives.Group.
func GroupOf(g interface{ heldGroup() *Group }) *Group { return g.heldGroup() }
