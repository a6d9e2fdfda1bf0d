//go:build cgo

package cuda

/*
#cgo CFLAGS: -Wall
#cgo LDFLAGS: -lpthread
#cgo noescape ibgpu_launch
#cgo nocallback ibgpu_launch
#cgo noescape ibgpu_read
#cgo nocallback ibgpu_read
#cgo noescape ibgpu_write
#cgo nocallback ibgpu_write
#cgo nocallback ibgpu_measure
#cgo nocallback ibgpu_piece_at
#cgo nocallback ibgpu_event_query
#cgo nocallback ibgpu_flush
#include <stdlib.h>
#include "device.h"
#include "driver.h"
#include "launch.h"
#include "memory.h"
#include "module.h"
#include "multicast.h"
#include "share.h"
#include "stream.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/ibchan/ibchan/internal/dl"
)

func status(r C.ibgpu_result) error {
	if r.code == C.CUDA_SUCCESS {
		return nil
	}
	return &driverError{
		call: C.GoString(C.ibgpu_call_name(r.call)),
		code: int(r.code),
		name: C.GoString(C.ibgpu_error_name(r.code)),
		text: C.GoString(C.ibgpu_error_text(r.code)),
	}
}

func value[T ~int | ~int32 | ~uint64 | ~uintptr](r C.ibgpu_result) (T, error) {
	if err := status(r); err != nil {
		return 0, err
	}
	return T(r.value), nil
}

func isOutOfMemory(err error) bool {
	e, ok := errors.AsType[*driverError](err)
	return ok && e.code == C.CUDA_ERROR_OUT_OF_MEMORY
}

// sizeOrZero takes the error absent to mean that there is nothing to measure.
func sizeOrZero(r C.ibgpu_result, absent C.CUresult) (int, error) {
	if r.code == absent {
		return 0, nil
	}
	return value[int](r)
}

func finished(r C.ibgpu_result) (bool, error) {
	if r.code == C.CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return r.code == C.CUDA_SUCCESS, status(r)
}

// first returns a typed pointer, and not an unsafe.Pointer, so that cgo does not search the object around b for Go
// pointers.
func first(b []byte) *C.uint8_t { return (*C.uint8_t)(unsafe.SliceData(b)) }

// oldestDriver is CUDA 12.2, as the driver numbers it.
const oldestDriver = 12020

// bind finds the driver's entry points. One that has them all is new enough, whatever its version.
func bind(path string) error {
	library, err := dl.Open(path, dl.Local)
	if err != nil {
		return err
	}
	symbols, missing := dl.Bind[C.ibgpu_symbols](library)
	later, missingLater := dl.Bind[C.ibgpu_later_symbols](library)
	fallback, missingFallback := dl.Bind[C.ibgpu_fallback_symbols](library)
	if missing != nil || missingLater != nil {
		if version := C.ibgpu_version(fallback); version > 0 && version < oldestDriver {
			return fmt.Errorf("%s is a driver for CUDA %d.%d, which is too old", path, version/1000, version%1000/10)
		}
		if missing != nil {
			return missing
		}
		if missingFallback != nil {
			return missingFallback
		}
	}
	C.ibgpu_bind(symbols, later, fallback)
	return nil
}

// openDriver loads the library and counts its devices.
func openDriver(path string) (int, error) {
	if err := bind(path); err != nil {
		return 0, fmt.Errorf("%w (install NVIDIA driver 535 or later, for CUDA 12.2, or name its library in %s)", err, libraryVariable)
	}
	return value[int](C.ibgpu_init())
}

func describe(ordinal int) (Properties, error) {
	var name [256]C.char
	var uuid C.CUuuid
	d, err := value[cuDevice](C.ibgpu_identify(C.int(ordinal), &name[0], C.int(len(name)-1), &uuid))
	attribute := func(which C.CUdevice_attribute) (n int) {
		if err == nil {
			n, err = value[int](C.ibgpu_attribute(d.c(), which))
		}
		return n
	}
	p := Properties{
		handle:          d,
		Name:            C.GoString(&name[0]),
		UUID:            *(*[16]byte)(unsafe.Pointer(&uuid)),
		Major:           attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
		Minor:           attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
		Multiprocessors: attribute(C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
		SharedBytes:     attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
		rdma:            attribute(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0,
		Pageable:        attribute(C.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0,
		Coherent:        attribute(C.CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED) != 0,
		Multicast:       attribute(C.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) != 0,
		PCIAddress: fmt.Sprintf("%04x:%02x:%02x.0", uint32(attribute(C.CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)),
			attribute(C.CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), attribute(C.CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)),
	}
	p.RDMA = RDMA{
		GPUDirect: p.rdma && attribute(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
		DMABuf:    attribute(C.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
		Ordered:   attribute(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >= C.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
		CanFlush:  attribute(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)&C.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST != 0,
	}
	// Drivers before CUDA 12.3 do not know this attribute.
	fabric, _ := value[int](C.ibgpu_attribute(d.c(), C.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED))
	p.fabric = fabric != 0
	return p, err
}

func (d cuDevice) c() C.CUdevice         { return C.CUdevice(d) }
func (c cuContext) c() C.ibgpu_handle    { return C.ibgpu_handle(c) }
func (m cuMemory) c() C.ibgpu_handle     { return C.ibgpu_handle(m) }
func (e cuEvent) c() C.ibgpu_handle      { return C.ibgpu_handle(e) }
func (f cuFunction) c() C.ibgpu_handle   { return C.ibgpu_handle(f) }
func (s StreamHandle) c() C.ibgpu_handle { return C.ibgpu_handle(s) }
func (p hostAddr) c() C.ibgpu_handle     { return C.ibgpu_handle(p) }
func (p Ptr) c() C.CUdeviceptr           { return C.CUdeviceptr(p) }

func (l copyStream) c() C.ibgpu_copy_stream {
	return C.ibgpu_copy_stream{context: l.context.c(), stream: l.stream.c(), bounce: C.ibgpu_handle(l.bounce), size: bounceBytes, isolated: C.bool(l.isolated), legacy: C.bool(l.legacy)}
}

func (d cuDevice) canAccess(peer cuDevice) (bool, error) {
	can, err := value[int](C.ibgpu_can_access(d.c(), peer.c()))
	return can != 0, err
}

func (d cuDevice) hasPeerAtomics(peer cuDevice) (bool, error) {
	has, err := value[int](C.ibgpu_peer_atomics(d.c(), peer.c()))
	return has != 0, err
}

func (d cuDevice) retain() (cuContext, error) { return value[cuContext](C.ibgpu_retain(d.c())) }
func (d cuDevice) release() error             { return status(C.ibgpu_release(d.c())) }
func (c cuContext) push() error               { return status(C.ibgpu_push(c.c())) }
func (cuContext) pop() error                  { return status(C.ibgpu_pop()) }

func (c cuContext) another(d cuDevice) (cuContext, error) {
	return value[cuContext](C.ibgpu_context_create(c.c(), d.c()))
}

func (c cuContext) destroy() error { return status(C.ibgpu_context_destroy(c.c())) }

func (c cuContext) freeBytes() (int, error)  { return value[int](C.ibgpu_free_bytes(c.c())) }
func (c cuContext) alloc(n int) (Ptr, error) { return value[Ptr](C.ibgpu_alloc(c.c(), C.size_t(n))) }
func (c cuContext) free(p Ptr) error         { return status(C.ibgpu_free(c.c(), p.c())) }

func (c cuContext) allocHost(n int) (Ptr, error) {
	return value[Ptr](C.ibgpu_alloc_host(c.c(), C.size_t(n)))
}

func (c cuContext) freeHost(p Ptr) error {
	return status(C.ibgpu_free_host(c.c(), C.ibgpu_handle(p)))
}

func (c cuContext) register(p hostAddr, n int, io bool) error {
	return status(C.ibgpu_register(c.c(), p.c(), C.size_t(n), C.bool(io)))
}

func (c cuContext) unregister(p hostAddr) error { return status(C.ibgpu_unregister(c.c(), p.c())) }

func (c cuContext) devicePointer(p hostAddr) (Ptr, error) {
	return value[Ptr](C.ibgpu_device_pointer(c.c(), p.c()))
}

// measure returns how many bytes from p on are CUDA's memory that the device can access, which may be more than n.
// If they are fewer, owner is the ordinal of the last memory it looked at, or -1 if that was no device's.
func (c cuContext) measure(ordinal int, p Ptr, n int) (good, owner int, err error) {
	e := C.ibgpu_measure(c.c(), C.int(ordinal), p.c(), C.size_t(n))
	return int(e.result.value), int(e.owner), status(e.result)
}

func (c cuContext) granularity(d cuDevice, rdma, fabric bool) (int, error) {
	return value[int](C.ibgpu_granularity(c.c(), d.c(), C.bool(rdma), C.bool(fabric)))
}

func (c cuContext) create(d cuDevice, rdma, fabric bool, n int) (cuMemory, error) {
	return value[cuMemory](C.ibgpu_create(c.c(), d.c(), C.bool(rdma), C.bool(fabric), C.size_t(n)))
}

func (c cuContext) exportFD(m cuMemory) (int, error) { return value[int](C.ibgpu_export(c.c(), m.c())) }

func (c cuContext) importFD(fd int) (cuMemory, error) {
	return value[cuMemory](C.ibgpu_import(c.c(), C.int(fd)))
}

func (c cuContext) exportFabric(m cuMemory) (FabricHandle, error) {
	var h C.CUmemFabricHandle
	if err := status(C.ibgpu_export_fabric(c.c(), m.c(), &h)); err != nil {
		return FabricHandle{}, err
	}
	return *(*FabricHandle)(unsafe.Pointer(&h)), nil
}

func (c cuContext) importFabric(h FabricHandle) (cuMemory, error) {
	return value[cuMemory](C.ibgpu_import_fabric(c.c(), *(*C.CUmemFabricHandle)(unsafe.Pointer(&h))))
}

func (c cuContext) drop(m cuMemory) error { return status(C.ibgpu_drop(c.c(), m.c())) }

func (c cuContext) mapFor(d cuDevice, m cuMemory, n, alignment int) (Ptr, error) {
	return value[Ptr](C.ibgpu_map(c.c(), d.c(), m.c(), C.size_t(n), C.size_t(alignment)))
}

func (c cuContext) unmap(p Ptr, n int) error { return status(C.ibgpu_unmap(c.c(), p.c(), C.size_t(n))) }

// pieceAt returns the zero Piece if p is not in one of the device's.
func (c cuContext) pieceAt(ordinal int, p Ptr) Piece {
	at := C.ibgpu_piece_at(c.c(), C.int(ordinal), p.c())
	return Piece{Ptr(at.base), int(at.size), bool(at.legacy), uint64(at.buffer_id), uint64(at.block_id)}
}

func (c cuContext) exportIPC(base Ptr) (IPCHandle, error) {
	var h C.CUipcMemHandle
	err := status(C.ibgpu_ipc_export(c.c(), base.c(), &h))
	return *(*IPCHandle)(unsafe.Pointer(&h)), err
}

func (c cuContext) openIPC(h IPCHandle) (Ptr, error) {
	return value[Ptr](C.ibgpu_ipc_open(c.c(), *(*C.CUipcMemHandle)(unsafe.Pointer(&h))))
}

func (c cuContext) closeIPC(p Ptr) error { return status(C.ibgpu_ipc_close(c.c(), p.c())) }

func (c cuContext) retainMapped(p Ptr) (cuMemory, error) {
	return value[cuMemory](C.ibgpu_retain_mapped(c.c(), p.c()))
}

func (c cuContext) reserve(n int) (Ptr, error) {
	return value[Ptr](C.ibgpu_reserve(c.c(), C.size_t(n)))
}

func (c cuContext) unreserve(p Ptr, n int) error {
	return status(C.ibgpu_unreserve(c.c(), p.c(), C.size_t(n)))
}

func (c cuContext) mapAt(d cuDevice, m cuMemory, p Ptr, n int) error {
	return status(C.ibgpu_map_at(c.c(), d.c(), m.c(), p.c(), C.size_t(n)))
}

func (c cuContext) unmapAt(p Ptr, n int) error {
	return status(C.ibgpu_unmap_at(c.c(), p.c(), C.size_t(n)))
}

func (c cuContext) multicastGranularity(t Team) (int, error) {
	return value[int](C.ibgpu_multicast_granularity(c.c(), C.unsigned(t.Devices), C.size_t(t.Bytes), C.bool(t.Fabric)))
}

func (c cuContext) createMulticast(t Team) (cuMemory, error) {
	return value[cuMemory](C.ibgpu_multicast_create(c.c(), C.unsigned(t.Devices), C.size_t(t.Bytes), C.bool(t.Fabric)))
}

func (c cuContext) addDevice(object cuMemory, d cuDevice) error {
	return status(C.ibgpu_multicast_add(c.c(), object.c(), d.c()))
}

func (c cuContext) bind(object, m cuMemory, n int) error {
	return status(C.ibgpu_multicast_bind(c.c(), object.c(), m.c(), C.size_t(n)))
}

func (c cuContext) unbind(object cuMemory, d cuDevice, n int) error {
	return status(C.ibgpu_multicast_unbind(c.c(), object.c(), d.c(), C.size_t(n)))
}

func (c cuContext) dmaBuf(p Ptr, n int) (int, error) {
	return value[int](C.ibgpu_dma_buf(c.c(), p.c(), C.size_t(n)))
}

func (c cuContext) flush() error { return status(C.ibgpu_flush(c.c())) }

func (l copyStream) read(dst []byte, src Ptr) error {
	return status(C.ibgpu_read(l.c(), first(dst), src.c(), C.size_t(len(dst))))
}

func (l copyStream) fetch(src Ptr, n int) error {
	return status(C.ibgpu_fetch(l.c(), src.c(), C.size_t(n)))
}

func (l copyStream) fetchByKernel(kernel cuFunction, src Ptr, n int) error {
	return status(C.ibgpu_fetch_by_kernel(l.c(), kernel.c(), src.c(), C.size_t(n)))
}

func (l copyStream) write(dst Ptr, src []byte, whole bool) error {
	return status(C.ibgpu_write(l.c(), dst.c(), first(src), C.size_t(len(src)), C.bool(whole)))
}

func (l copyStream) copy(dst, src Ptr, n int) error {
	return status(C.ibgpu_copy(l.c(), dst.c(), src.c(), C.size_t(n)))
}

func (c cuContext) fill(s StreamHandle, dst Ptr, b byte, n int) error {
	return status(C.ibgpu_fill(c.c(), s.c(), dst.c(), C.uint8_t(b), C.size_t(n)))
}

func (c cuContext) createStream(urgent bool) (StreamHandle, error) {
	return value[StreamHandle](C.ibgpu_stream_create(c.c(), C.bool(urgent)))
}

func (c cuContext) destroyStream(s StreamHandle) error {
	return status(C.ibgpu_stream_destroy(c.c(), s.c()))
}

func (c cuContext) syncStream(s StreamHandle) error { return status(C.ibgpu_stream_sync(c.c(), s.c())) }

func (c cuContext) queryStream(s StreamHandle) (bool, error) {
	return finished(C.ibgpu_stream_query(c.c(), s.c()))
}

func (c cuContext) copyAsync(s StreamHandle, dst, src Ptr, n int) error {
	return status(C.ibgpu_stream_copy(c.c(), s.c(), dst.c(), src.c(), C.size_t(n)))
}

func (c cuContext) createEvent() (cuEvent, error) { return value[cuEvent](C.ibgpu_event_create(c.c())) }
func (c cuContext) destroyEvent(e cuEvent) error  { return status(C.ibgpu_event_destroy(c.c(), e.c())) }

func (c cuContext) queryEvent(e cuEvent, withoutReplays bool) (bool, error) {
	return finished(C.ibgpu_event_query(c.c(), e.c(), C.bool(withoutReplays)))
}

func (c cuContext) awaitEvent(e cuEvent, s StreamHandle) error {
	return status(C.ibgpu_event_await(c.c(), e.c(), s.c()))
}

// markEvent records marker in a stream, behind e, unless the stream is capturing.
func (c cuContext) markEvent(e, marker cuEvent, s StreamHandle) (recorded bool, _ error) {
	n, err := value[int](C.ibgpu_event_mark(c.c(), e.c(), marker.c(), s.c()))
	return n != 0, err
}

// lastCapture describes the last captured launch. It returns each graph's holder only once, and the caller must
// release it.
func (e cuEvent) lastCapture() (CaptureID, cuNode, cuHolder) {
	last := C.ibgpu_last_capture(e.c())
	return CaptureID(last.id), cuNode(last.kernel), cuHolder(last.holder)
}

func (h cuHolder) held() bool { return bool(C.ibgpu_holder_held(C.ibgpu_handle(h))) }
func (h cuHolder) letGo()     { C.ibgpu_holder_let_go(C.ibgpu_handle(h)) }

// captureID returns zero if the stream is not capturing.
func (c cuContext) captureID(s StreamHandle) (CaptureID, error) {
	return value[CaptureID](C.ibgpu_capture_id(c.c(), s.c()))
}

func (c cuContext) beginCapture(s StreamHandle) error {
	return status(C.ibgpu_capture_begin(c.c(), s.c()))
}

func (c cuContext) endCapture(s StreamHandle, keep bool) (cuGraph, error) {
	return value[cuGraph](C.ibgpu_capture_end(c.c(), s.c(), C.bool(keep)))
}

func (c cuContext) launchGraph(g cuGraph, s StreamHandle) error {
	return status(C.ibgpu_graph_launch(c.c(), C.ibgpu_handle(g), s.c()))
}

func (c cuContext) destroyGraph(g cuGraph) error {
	return status(C.ibgpu_graph_destroy(c.c(), C.ibgpu_handle(g)))
}

func (c cuContext) load(image []byte) (cuModule, error) {
	// The copy is aligned, ends in the NUL that PTX needs, and lives as long as the module, which may load lazily.
	text := C.CString(string(image))
	var log [2048]C.char
	m, err := value[cuModule](C.ibgpu_load(c.c(), text, &log[0], C.size_t(len(log)-1)))
	if err != nil {
		C.free(unsafe.Pointer(text))
		if detail := strings.TrimSpace(C.GoString(&log[0])); detail != "" {
			err = fmt.Errorf("%w: %q", err, detail)
		}
	}
	return m, err
}

// symbolSize returns 0 if the module has no such variable.
func (c cuContext) symbolSize(m cuModule, name string) (int, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return sizeOrZero(C.ibgpu_symbol_size(c.c(), C.ibgpu_handle(m), text), C.CUDA_ERROR_NOT_FOUND)
}

func (c cuContext) function(m cuModule, name string, sharedBytes int) (cuFunction, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return value[cuFunction](C.ibgpu_function(c.c(), C.ibgpu_handle(m), text, C.int(sharedBytes)))
}

// paramSize returns 0 if the function has no parameter. Drivers before CUDA 12.4 cannot say.
func (c cuContext) paramSize(f cuFunction) (int, error) {
	if !C.ibgpu_knows_params() {
		return 0, errors.ErrUnsupported
	}
	return sizeOrZero(C.ibgpu_param_size(c.c(), f.c()), C.CUDA_ERROR_INVALID_VALUE)
}

func (c cuContext) ptxVersion(f cuFunction) (int, error) {
	return value[int](C.ibgpu_ptx_version(c.c(), f.c()))
}

func (c cuContext) occupancy(f cuFunction, threads, sharedBytes int) (int, error) {
	return value[int](C.ibgpu_occupancy(c.c(), f.c(), C.int(threads), C.size_t(sharedBytes)))
}

// launch may overwrite edges.
func (c cuContext) launch(l launchArgs, arg []byte, others []cuEvent, edges []cuNode) (captured bool, _ error) {
	r := C.ibgpu_launch(C.ibgpu_launch_args{
		context:      c.c(),
		function:     l.function.c(),
		stream:       l.stream.c(),
		chain:        l.chain.c(),
		graph_chain:  l.graphChain.c(),
		blocks:       C.unsigned(l.blocks),
		threads:      C.unsigned(l.threads),
		shared_bytes: C.unsigned(l.sharedBytes),
		cooperative:  C.bool(l.cooperative),
		early:        C.bool(l.early),
		remote:       C.bool(l.remote),
		insists:      C.bool(l.insists),
	}, first(arg), C.size_t(len(arg)), (*C.ibgpu_handle)(unsafe.SliceData(others)), C.size_t(len(others)),
		(*C.ibgpu_handle)(unsafe.SliceData(edges)), C.size_t(len(edges)))
	return r.value != 0, status(r)
}
