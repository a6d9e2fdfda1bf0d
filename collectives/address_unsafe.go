package collectives

import (
	"unsafe"

	"github.com/ibchan/ibchan"
)

// address is for telling whether buffers overlap. They escape to the heap, where
// nothing moves.
func address(b *ibchan.Buffer) uint64 {
	if b.Memory() == ibchan.GPUMemory {
		return uint64(b.Ptr())
	}
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b.Bytes()))))
}

// bytesOf returns the memory of s, whose elements hold no pointers.
func bytesOf[T gpuInstruction | gpuLane | uint32](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}
