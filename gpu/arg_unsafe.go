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
