package custom

import (
	"fmt"

	"github.com/ibchan/ibchan"
)

// SameStart reports whether two buffers, which are in one kind of memory and not empty, start at the same byte.
func SameStart(a, b ibchan.Buffer) bool {
	return a.Ptr() == b.Ptr() && (a.Memory() == ibchan.GPUMemory || &a.Bytes()[0] == &b.Bytes()[0])
}

// CheckType refuses a buffer that has elements of another type.
func CheckType(b ibchan.Buffer, t ibchan.DataType) error {
	if b.Len() > 0 && b.Type() != t {
		return fmt.Errorf("it holds %v, and must hold %v", b.Type(), t)
	}
	return nil
}

// CheckAlignment refuses a buffer in GPU memory that does not start at a multiple of so many bytes.
func CheckAlignment(b ibchan.Buffer, bytes uint64) error {
	if address := uint64(b.Ptr()); b.Len() > 0 && address%bytes != 0 {
		return fmt.Errorf("address %#x is not aligned to %d bytes", address, bytes)
	}
	return nil
}
