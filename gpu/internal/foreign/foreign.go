//go:build cgo

// Package foreign plays another user of the CUDA driver, such as PyTorch, in the tests of package gpu.
// The driver must be open. All that it allocates lasts as long as the process.
package foreign

/*
#cgo CFLAGS: -Wall
#cgo LDFLAGS: -ldl
#include "foreign.h"
*/
import "C"

import (
	"fmt"

	"github.com/ibchan/ibchan/gpu"
)

// SegmentBytes is the size of each mapping that Segments makes.
const SegmentBytes = C.SEGMENT_BYTES

// CurrentDevice returns the ordinal of this thread's current context, or -1 if it has none.
func CurrentDevice() int { return int(C.foreign_current_device()) }

// Managed allocates managed memory.
func Managed(d *gpu.Device, n int) (gpu.Ptr, error) {
	return allocate(d, func(p *C.CUdeviceptr) C.CUresult { return C.foreign_managed(p, C.size_t(n)) })
}

// Pooled allocates from the device's default memory pool.
func Pooled(d *gpu.Device, n int) (gpu.Ptr, error) {
	return allocate(d, func(p *C.CUdeviceptr) C.CUresult { return C.foreign_pooled(p, C.size_t(n)) })
}

// Segments reserves room for n segments, and maps separate memory at those whose bit is set in mapped.
func Segments(d *gpu.Device, n int, mapped uint32) (gpu.Ptr, error) {
	return allocate(d, func(p *C.CUdeviceptr) C.CUresult { return C.foreign_segments(p, C.int(n), C.uint32_t(mapped)) })
}

// Replace frees the segment at p, and maps new memory in its place.
func Replace(d *gpu.Device, p gpu.Ptr, exportable bool) error {
	var flag C.int
	if exportable {
		flag = 1
	}
	return d.Do(func() error { return status(C.foreign_replace(C.CUdeviceptr(p), flag)) })
}

// Capture runs f while this thread captures a graph on s, in the mode that restricts every thread.
func Capture(s gpu.Stream, f func()) error {
	return s.Device().Do(func() error {
		if err := status(C.foreign_begin_capture(C.uintptr_t(s.Handle()))); err != nil {
			return err
		}
		f()
		return status(C.foreign_end_capture(C.uintptr_t(s.Handle())))
	})
}

func allocate(d *gpu.Device, f func(*C.CUdeviceptr) C.CUresult) (gpu.Ptr, error) {
	var p C.CUdeviceptr
	err := d.Do(func() error { return status(f(&p)) })
	return gpu.Ptr(p), err
}

func status(code C.CUresult) error {
	if code != C.CUDA_SUCCESS {
		return fmt.Errorf("CUDA error %d", code)
	}
	return nil
}

// Follow puts s behind what leader holds now. In a capture, that forks or joins.
func Follow(s, leader gpu.Stream) error {
	return s.Device().Do(func() error { return status(C.foreign_follow(C.uintptr_t(s.Handle()), C.uintptr_t(leader.Handle()))) })
}
