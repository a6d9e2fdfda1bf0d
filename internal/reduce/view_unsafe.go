package reduce

import "unsafe"

// bytesToLine returns how much of b comes before the first cache line that starts in it.
func bytesToLine(b []byte) int {
	return min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(b)))%cacheLine), len(b))
}

// view returns the whole elements in b. They may be misaligned, which amd64
// and arm64 allow.
func view[T number](b []byte) []T {
	size := int(unsafe.Sizeof(T(0)))
	if len(b) < size {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), len(b)/size)
}

// bytesOf is the inverse of view.
func bytesOf[T number](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(T(0))))
}
