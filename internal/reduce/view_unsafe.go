package reduce

import "unsafe"

// bytesToLine returns how much of b comes before the first cache line that starts in it.
func bytesToLine(b []byte) int {
	return min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(b)))%cacheLine), len(b))
}

// View returns the memory of s as whole elements of another type. Neither type holds pointers. The elements may be
// misaligned, which amd64 and arm64 allow.
func View[To, From any](s []From) []To {
	var from From
	var to To
	n := uintptr(len(s)) * unsafe.Sizeof(from) / unsafe.Sizeof(to)
	if n == 0 {
		return nil
	}
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), n)
}
