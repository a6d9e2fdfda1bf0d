// What foreign.go calls. The allocators use the current context.
#include <dlfcn.h>
#include <stdlib.h>

#include "../../../internal/cuda/cuda_types.h"

enum { SEGMENT_BYTES = 2 << 20 };

static void* find(const char* symbol) {
  const char* path = getenv("IBCHAN_LIBCUDA");
  return dlsym(dlopen(path && *path ? path : "libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol);
}

// The named function of the driver, given its parameter types.
#define DRIVER(symbol, ...) ((CUresult (*)(__VA_ARGS__))find(#symbol))

typedef unsigned long long flags;

static int foreign_current_device(void) {
  CUdevice device;
  return DRIVER(cuCtxGetDevice, CUdevice*)(&device) == CUDA_SUCCESS ? device : -1;
}

static CUresult foreign_managed(CUdeviceptr* p, size_t n) {
  const unsigned attach_global = 1;
  return DRIVER(cuMemAllocManaged, CUdeviceptr*, size_t, unsigned)(p, n, attach_global);
}

static CUresult foreign_pooled(CUdeviceptr* p, size_t n) {
  CUresult r = DRIVER(cuMemAllocAsync, CUdeviceptr*, size_t, CUstream)(p, n, NULL);
  return r ? r : DRIVER(cuStreamSynchronize, CUstream)(NULL);
}

static CUresult map_segment(CUdeviceptr p, CUmemAllocationHandleType handles) {
  CUmemLocation here = {CU_MEM_LOCATION_TYPE_DEVICE, foreign_current_device()};
  CUmemAllocationProp prop = {CU_MEM_ALLOCATION_TYPE_PINNED, handles, here};
  CUmemAccessDesc access = {here, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle m;
  CUresult r = DRIVER(cuMemCreate, void*, size_t, void*, flags)(&m, SEGMENT_BYTES, &prop, 0);
  if (!r) r = DRIVER(cuMemMap, CUdeviceptr, size_t, size_t, __typeof__(m), flags)(p, SEGMENT_BYTES, 0, m, 0);
  if (!r) r = DRIVER(cuMemSetAccess, CUdeviceptr, size_t, void*, size_t)(p, SEGMENT_BYTES, &access, 1);
  return r ? r : DRIVER(cuMemRelease, __typeof__(m))(m);
}

static CUresult foreign_replace(CUdeviceptr p, int exportable) {
  CUresult r = DRIVER(cuMemUnmap, CUdeviceptr, size_t)(p, SEGMENT_BYTES);
  return r ? r : map_segment(p, exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0);
}

static CUresult foreign_segments(CUdeviceptr* p, int n, uint32_t mapped) {
  size_t size = (size_t)n * SEGMENT_BYTES;
  CUresult r =
      DRIVER(cuMemAddressReserve, CUdeviceptr*, size_t, size_t, CUdeviceptr, flags)(p, size, 0, 0, 0);
  for (int i = 0; i < n && !r; i++)
    if (mapped >> i & 1)
      r = map_segment(*p + (size_t)i * SEGMENT_BYTES, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return r;
}

static CUresult foreign_begin_capture(uintptr_t stream) {
  const CUstreamCaptureMode global = 0;
  return DRIVER(cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode)((CUstream)stream, global);
}

static CUresult foreign_end_capture(uintptr_t stream) {
  void* graph;
  CUresult r = DRIVER(cuStreamEndCapture, CUstream, void**)((CUstream)stream, &graph);
  return r ? r : DRIVER(cuGraphDestroy, void*)(graph);
}

static CUresult foreign_follow(uintptr_t stream, uintptr_t leader) {
  CUevent e;
  CUresult r = DRIVER(cuEventCreate, CUevent*, unsigned)(&e, CU_EVENT_DISABLE_TIMING);
  if (r) return r;
  r = DRIVER(cuEventRecord, CUevent, CUstream)(e, (CUstream)leader);
  if (!r) r = DRIVER(cuStreamWaitEvent, CUstream, CUevent, unsigned)((CUstream)stream, e, 0);
  return DRIVER(cuEventDestroy_v2, CUevent)(e) ?: r;
}
