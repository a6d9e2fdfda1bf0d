package gpu

import "unsafe"

// Arg returns the bytes of *v, without copying them, for [Kernel.Launch].
// T must hold no Go pointers and have the layout of the kernel's parameter.
func Arg[T any](v *T) []byte {
	if v == nil {
		return nil
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}

// addressOf returns where b starts. It holds only for memory outside Go's heap.
func addressOf(b []byte) hostAddr { return hostAddr(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// hostBytes returns pinned memory as a slice. It is outside Go's heap, and has one address for host and devices.
func hostBytes(p Ptr, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&p)), n)
}
