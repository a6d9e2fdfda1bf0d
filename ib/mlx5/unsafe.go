package mlx5

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

// load32 atomically reads the aligned big-endian word at the start of b, ahead of all later reads.
func load32(b []byte) uint32 {
	var raw [4]byte
	binary.NativeEndian.PutUint32(raw[:], (*atomic.Uint32)(unsafe.Pointer(&b[:4][0])).Load())
	return binary.BigEndian.Uint32(raw[:])
}

// load64 is load32 for 8 bytes.
func load64(b []byte) uint64 {
	var raw [8]byte
	binary.NativeEndian.PutUint64(raw[:], (*atomic.Uint64)(unsafe.Pointer(&b[:8][0])).Load())
	return binary.BigEndian.Uint64(raw[:])
}

// publish atomically copies 8 bytes to dst, which is aligned, after all earlier writes.
func publish(dst, src []byte) {
	(*atomic.Uint64)(unsafe.Pointer(&dst[:8][0])).Store(binary.NativeEndian.Uint64(src))
}
