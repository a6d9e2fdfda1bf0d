#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "scope.h"

#define ENTRY(name, suffix, parameters) {#name, #name suffix, &cu.name},

struct ibgpu_entry_points ibgpu_entry_points;
pthread_mutex_t ibgpu_turn = PTHREAD_MUTEX_INITIALIZER;
atomic_ullong ibgpu_used_streams[USED_STREAMS];

static const struct {
  const char *name, *symbol;
  void* slot;
} calls[] = {ALL_CALLS(ENTRY)};

bool ibgpu_open(const char* path, char* why, size_t why_size) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    snprintf(why, why_size, "%s", dlerror());
    return false;
  }
  for (size_t i = 0; i < COUNT(calls); i++) {
    void* function = dlsym(library, calls[i].symbol);
    if (!function && i <= LAST_REQUIRED) {
      snprintf(why, why_size, "%s has no %s", path, calls[i].symbol);
      return false;
    }
    memcpy(calls[i].slot, &function, sizeof function);
  }
  return true;
}

const char* ibgpu_call_name(int call) { return calls[call].name; }

const char* ibgpu_error_name(CUresult code) {
  const char* s = NULL;
  return cu.cuGetErrorName(code, &s) == CUDA_SUCCESS ? s : NULL;
}

const char* ibgpu_error_text(CUresult code) {
  const char* s = NULL;
  return cu.cuGetErrorString(code, &s) == CUDA_SUCCESS ? s : NULL;
}

static size_t min(size_t a, size_t b) { return a < b ? a : b; }

ibgpu_result ibgpu_init(void) {
  scope s = {0};
  int count = 0;
  TRY(s, cuInit, 0);
  TRY(s, cuDeviceGetCount, &count);
  return leave(&s, count);
}

static int attribute(scope* s, CUdevice d, CUdevice_attribute which) {
  int value = 0;
  TRY(*s, cuDeviceGetAttribute, &value, which, d);
  return value;
}

// A driver that lacks a call may not know its attributes either.
static void describe_rdma(scope* s, CUdevice d, ibgpu_properties* p) {
  p->gpu_direct = p->rdma && attribute(s, d, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
  p->dma_buf = cu.cuMemGetHandleForAddressRange && attribute(s, d, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
  if (!cu.cuFlushGPUDirectRDMAWrites) return;
  p->ordered = attribute(s, d, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
               CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
  p->can_flush = attribute(s, d, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                 CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
}

ibgpu_result ibgpu_describe(int ordinal, ibgpu_properties* p) {
  scope s = {0};
  CUdevice d = 0;
  TRY(s, cuDeviceGet, &d, ordinal);
  TRY(s, cuDeviceGetName, p->name, sizeof p->name - 1, d);
  TRY(s, cuDeviceGetUuid, &p->uuid, d);
  TRY(s, cuDeviceGetAttribute, &p->major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, d);
  TRY(s, cuDeviceGetAttribute, &p->minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, d);
  TRY(s, cuDeviceGetAttribute, &p->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, d);
  TRY(s, cuDeviceGetAttribute, &p->l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, d);
  TRY(s, cuDeviceGetAttribute, &p->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, d);
  TRY(s, cuDeviceGetAttribute, &p->rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, d);
  TRY(s, cuDeviceGetAttribute, &p->pci_domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, d);
  TRY(s, cuDeviceGetAttribute, &p->pci_bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, d);
  TRY(s, cuDeviceGetAttribute, &p->pci_device, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, d);
  describe_rdma(&s, d, p);
  p->multicast = cu.cuMulticastAddDevice && cu.cuMulticastBindMem && cu.cuMulticastCreate &&
                 cu.cuMulticastGetGranularity && cu.cuMulticastUnbind &&
                 attribute(&s, d, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED);
  return leave(&s, d);
}

ibgpu_result ibgpu_can_access(CUdevice device, CUdevice peer) {
  scope s = {0};
  int can = 0;
  TRY(s, cuDeviceCanAccessPeer, &can, device, peer);
  return leave(&s, can);
}

ibgpu_result ibgpu_retain(CUdevice device) {
  scope s = {0};
  CUcontext context = NULL;
  TRY(s, cuDevicePrimaryCtxRetain, &context, device);
  return leave(&s, (ibgpu_handle)context);
}

ibgpu_result ibgpu_release(CUdevice device) {
  scope s = {0};
  TRY(s, cuDevicePrimaryCtxRelease, device);
  return s.result;
}

ibgpu_result ibgpu_push(ibgpu_handle context) {
  scope s = {0};
  TRY(s, cuCtxPushCurrent, (CUcontext)context);
  return s.result;
}

ibgpu_result ibgpu_pop(void) {
  scope s = {.pushed = true};
  return leave(&s, 0);
}

ibgpu_result ibgpu_free_bytes(ibgpu_handle context) {
  scope s = enter(context);
  size_t available = 0, total = 0;
  TRY(s, cuMemGetInfo, &available, &total);
  return leave(&s, available);
}

ibgpu_result ibgpu_alloc(ibgpu_handle context, size_t n) {
  scope s = enter(context);
  CUdeviceptr p = 0;
  TRY(s, cuMemAlloc, &p, n);
  return leave(&s, p);
}

ibgpu_result ibgpu_free(ibgpu_handle context, CUdeviceptr p) { RETURN_IN(context, cuMemFree, p); }

ibgpu_result ibgpu_alloc_host(ibgpu_handle context, size_t n) {
  scope s = enter(context);
  void* p = NULL;
  TRY(s, cuMemHostAlloc, &p, n, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  return leave(&s, (ibgpu_handle)p);
}

ibgpu_result ibgpu_free_host(ibgpu_handle context, ibgpu_handle p) {
  RETURN_IN(context, cuMemFreeHost, (void*)p);
}

ibgpu_result ibgpu_register(ibgpu_handle context, ibgpu_handle p, size_t n, bool io) {
  unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  RETURN_IN(context, cuMemHostRegister, (void*)p, n, io ? flags | CU_MEMHOSTREGISTER_IOMEMORY : flags);
}

ibgpu_result ibgpu_unregister(ibgpu_handle context, ibgpu_handle p) {
  RETURN_IN(context, cuMemHostUnregister, (void*)p);
}

ibgpu_result ibgpu_device_pointer(ibgpu_handle context, ibgpu_handle p) {
  scope s = enter(context);
  CUdeviceptr seen = 0;
  TRY(s, cuMemHostGetDevicePointer, &seen, (void*)p, 0);
  return leave(&s, seen);
}

// What the driver knows of an address.
typedef struct {
  int owner;                           // -1 unless it is device or managed memory
  CUdeviceptr range_end, mapping_end;  // a reserved range may hold many mappings, and holes
} place;

static place locate(scope* s, CUdeviceptr p) {
  // Zeroed and wide, because the driver's booleans have no stated width.
  uint64_t managed = 0, mapped = 0, start = 0, size = 0;
  unsigned type = 0;
  int owner = -1;
  CUpointer_attribute range[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                 CU_POINTER_ATTRIBUTE_MAPPED,           CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  void* range_values[] = {&type, &managed, &mapped, &owner, &start, &size};
  TRY(*s, cuPointerGetAttributes, COUNT(range), range, range_values, p);
  if (!ok(s) || !(managed || (type == CU_MEMORYTYPE_DEVICE && mapped))) return (place){.owner = -1};

  place at = {owner, start + size, start + size};
  if (managed) return at;
  // Memory that the driver describes no mapping for is backed throughout.
  if (cu.cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, p) == CUDA_SUCCESS &&
      cu.cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_MAPPING_SIZE, p) == CUDA_SUCCESS &&
      start + size > p)
    at.mapping_end = min(at.range_end, start + size);
  return at;
}

ibgpu_extent ibgpu_measure(ibgpu_handle context, int ordinal, CUdeviceptr p, size_t n) {
  scope s = enter(context);
  size_t good = 0;
  place at = locate(&s, p);
  while (at.owner == ordinal && at.mapping_end > p + good) {
    good = at.mapping_end - p;
    if (good >= n || at.mapping_end == at.range_end) break;
    at = locate(&s, at.mapping_end);
  }
  return (ibgpu_extent){leave(&s, good), at.owner};
}

static CUmemAllocationProp shareable(CUdevice device, bool rdma) {
  return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                               .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                               .location = {CU_MEM_LOCATION_TYPE_DEVICE, device},
                               .allocFlags.gpuDirectRDMACapable = rdma};
}

ibgpu_result ibgpu_granularity(ibgpu_handle context, CUdevice device, bool rdma) {
  scope s = enter(context);
  CUmemAllocationProp prop = shareable(device, rdma);
  size_t n = 0;
  TRY(s, cuMemGetAllocationGranularity, &n, &prop, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return leave(&s, n);
}

ibgpu_result ibgpu_create(ibgpu_handle context, CUdevice device, bool rdma, size_t n) {
  scope s = enter(context);
  CUmemAllocationProp prop = shareable(device, rdma);
  CUmemGenericAllocationHandle memory = 0;
  TRY(s, cuMemCreate, &memory, n, &prop, 0);
  return leave(&s, memory);
}

ibgpu_result ibgpu_export(ibgpu_handle context, ibgpu_handle memory) {
  scope s = enter(context);
  int fd = -1;
  TRY(s, cuMemExportToShareableHandle, &fd, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  return leave(&s, fd);
}

ibgpu_result ibgpu_import(ibgpu_handle context, int fd) {
  scope s = enter(context);
  CUmemGenericAllocationHandle memory = 0;
  TRY(s, cuMemImportFromShareableHandle, &memory, (void*)(intptr_t)fd,
      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return leave(&s, memory);
}

ibgpu_result ibgpu_drop(ibgpu_handle context, ibgpu_handle memory) {
  RETURN_IN(context, cuMemRelease, memory);
}

ibgpu_result ibgpu_map(ibgpu_handle context, CUdevice device, ibgpu_handle memory, size_t n,
                       size_t alignment) {
  scope s = enter(context);
  CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUdeviceptr p = 0;
  bool reserved = TRY(s, cuMemAddressReserve, &p, n, alignment, 0, 0);
  bool mapped = TRY(s, cuMemMap, p, n, 0, memory, 0);
  if (!TRY(s, cuMemSetAccess, p, n, &access, 1)) {
    if (mapped) ALWAYS(s, cuMemUnmap, p, n);
    if (reserved) ALWAYS(s, cuMemAddressFree, p, n);
  }
  return leave(&s, p);
}

ibgpu_result ibgpu_unmap(ibgpu_handle context, CUdeviceptr p, size_t n) {
  scope s = enter(context);
  TRY(s, cuMemUnmap, p, n);
  TRY(s, cuMemAddressFree, p, n);
  return leave(&s, 0);
}

static CUmulticastObjectProp team(unsigned devices, size_t n) {
  return (CUmulticastObjectProp){devices, n, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0};
}

// The minimum, since every window is padded to it.
ibgpu_result ibgpu_multicast_granularity(ibgpu_handle context, unsigned devices, size_t n) {
  scope s = enter(context);
  CUmulticastObjectProp prop = team(devices, n);
  size_t granule = 0;
  TRY(s, cuMulticastGetGranularity, &granule, &prop, CU_MULTICAST_GRANULARITY_MINIMUM);
  return leave(&s, granule);
}

ibgpu_result ibgpu_multicast_create(ibgpu_handle context, unsigned devices, size_t n) {
  scope s = enter(context);
  CUmulticastObjectProp prop = team(devices, n);
  CUmemGenericAllocationHandle object = 0;
  TRY(s, cuMulticastCreate, &object, &prop);
  return leave(&s, object);
}

ibgpu_result ibgpu_multicast_add(ibgpu_handle context, ibgpu_handle object, CUdevice device) {
  RETURN_IN(context, cuMulticastAddDevice, object, device);
}

ibgpu_result ibgpu_multicast_bind(ibgpu_handle context, ibgpu_handle object, ibgpu_handle memory, size_t n) {
  RETURN_IN(context, cuMulticastBindMem, object, 0, memory, 0, n, 0);
}

ibgpu_result ibgpu_multicast_unbind(ibgpu_handle context, ibgpu_handle object, CUdevice device, size_t n) {
  RETURN_IN(context, cuMulticastUnbind, object, device, 0, n);
}

ibgpu_result ibgpu_dma_buf(ibgpu_handle context, CUdeviceptr p, size_t n) {
  scope s = enter(context);
  int fd = -1;
  TRY(s, cuMemGetHandleForAddressRange, &fd, p, n, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  return leave(&s, fd);
}

ibgpu_result ibgpu_flush(ibgpu_handle context) {
  RETURN_IN(context, cuFlushGPUDirectRDMAWrites, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
}

static void download(scope* s, ibgpu_lane lane, CUdeviceptr src, size_t n) {
  take_turn(s);
  TRY(*s, cuMemcpyDtoHAsync, (void*)lane.bounce, src, n, (CUstream)lane.stream);
  end_turn(s);
}

static void upload(scope* s, ibgpu_lane lane, CUdeviceptr dst, size_t n) {
  take_turn(s);
  TRY(*s, cuMemcpyHtoDAsync, dst, (void*)lane.bounce, n, (CUstream)lane.stream);
  end_turn(s);
}

ibgpu_result ibgpu_read(ibgpu_lane lane, uint8_t* dst, CUdeviceptr src, size_t n) {
  scope s = enter(lane.context);
  for (size_t at = 0; at < n && ok(&s); at += lane.size) {
    size_t part = min(n - at, lane.size);
    download(&s, lane, src + at, part);
    if (TRY(s, cuStreamSynchronize, (CUstream)lane.stream)) memcpy(dst + at, (void*)lane.bounce, part);
  }
  return leave(&s, 0);
}

ibgpu_result ibgpu_write(ibgpu_lane lane, CUdeviceptr dst, const uint8_t* src, size_t n) {
  scope s = enter(lane.context);
  for (size_t at = 0; at < n && ok(&s); at += lane.size) {
    size_t part = min(n - at, lane.size);
    memcpy((void*)lane.bounce, src + at, part);
    upload(&s, lane, dst + at, part);
    TRY(s, cuStreamSynchronize, (CUstream)lane.stream);
  }
  return leave(&s, 0);
}

// The driver may run a copy within one device as a kernel, which a full device would never start.
// Copies to and from the host need no multiprocessor.
ibgpu_result ibgpu_copy(ibgpu_lane lane, CUdeviceptr dst, CUdeviceptr src, size_t n) {
  scope s = enter(lane.context);
  for (size_t at = 0; at < n && ok(&s); at += lane.size) {
    size_t part = min(n - at, lane.size);
    download(&s, lane, src + at, part);
    upload(&s, lane, dst + at, part);
  }
  // Even after a failure, the bounce buffer must be idle before its next user gets it.
  if (s.pushed) ALWAYS(s, cuStreamSynchronize, (CUstream)lane.stream);
  return leave(&s, 0);
}

ibgpu_result ibgpu_fill(ibgpu_handle context, ibgpu_handle stream, CUdeviceptr dst, uint8_t b, size_t n) {
  scope s = enter(context);
  TRY(s, cuMemsetD8Async, dst, b, n, (CUstream)stream);
  TRY(s, cuStreamSynchronize, (CUstream)stream);
  return leave(&s, 0);
}

ibgpu_result ibgpu_stream_create(ibgpu_handle context, bool urgent) {
  scope s = enter(context);
  int least = 0, priority = 0;
  CUstream stream = NULL;
  if (urgent) TRY(s, cuCtxGetStreamPriorityRange, &least, &priority);
  TRY(s, cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, priority);
  return leave(&s, (ibgpu_handle)stream);
}

ibgpu_result ibgpu_stream_destroy(ibgpu_handle context, ibgpu_handle stream) {
  RETURN_IN(context, cuStreamDestroy, (CUstream)stream);
}

ibgpu_result ibgpu_stream_sync(ibgpu_handle context, ibgpu_handle stream) {
  RETURN_IN(context, cuStreamSynchronize, (CUstream)stream);
}

ibgpu_result ibgpu_stream_query(ibgpu_handle context, ibgpu_handle stream) {
  RETURN_IN(context, cuStreamQuery, (CUstream)stream);
}

ibgpu_result ibgpu_stream_copy(ibgpu_handle context, ibgpu_handle stream, CUdeviceptr dst, CUdeviceptr src,
                               size_t n) {
  scope s = enter_stream(context, stream);
  TRY(s, cuMemcpyDtoDAsync, dst, src, n, (CUstream)stream);
  return leave(&s, 0);
}

ibgpu_result ibgpu_load(ibgpu_handle context, const char* image, char* log, size_t log_size) {
  scope s = enter(context);
  CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void* values[] = {log, (void*)log_size};
  CUmodule module = NULL;
  TRY(s, cuModuleLoadDataEx, &module, image, COUNT(options), options, values);
  return leave(&s, (ibgpu_handle)module);
}

ibgpu_result ibgpu_symbol_size(ibgpu_handle context, ibgpu_handle module, const char* name) {
  scope s = enter(context);
  CUdeviceptr p = 0;
  size_t size = 0;
  if (ok(&s) && !TRY(s, cuModuleGetGlobal, &p, &size, (CUmodule)module, name) &&
      s.result.code == CUDA_ERROR_NOT_FOUND) {
    s.result.code = CUDA_SUCCESS;
    size = 0;
  }
  return leave(&s, size);
}

ibgpu_result ibgpu_function(ibgpu_handle context, ibgpu_handle module, const char* name, int shared_bytes) {
  scope s = enter(context);
  CUfunction f = NULL;
  int fixed = 0;
  TRY(s, cuModuleGetFunction, &f, (CUmodule)module, name);
  TRY(s, cuFuncLoad, f);
  TRY(s, cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, f);
  TRY(s, cuFuncSetAttribute, f, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes - fixed);
  return leave(&s, (ibgpu_handle)f);
}

ibgpu_result ibgpu_param_size(ibgpu_handle context, ibgpu_handle function) {
  scope s = enter(context);
  size_t offset = 0, size = 0;
  if (ok(&s) && !TRY(s, cuFuncGetParamInfo, (CUfunction)function, 0, &offset, &size) &&
      s.result.code == CUDA_ERROR_INVALID_VALUE) {
    s.result.code = CUDA_SUCCESS;
    size = 0;
  }
  return leave(&s, size);
}

ibgpu_result ibgpu_occupancy(ibgpu_handle context, ibgpu_handle function, int threads, size_t shared_bytes) {
  scope s = enter(context);
  int blocks = 0;
  TRY(s, cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, (CUfunction)function, threads, shared_bytes);
  return leave(&s, blocks);
}

ibgpu_result ibgpu_ptx_version(ibgpu_handle context, ibgpu_handle function) {
  scope s = enter(context);
  int version = 0;
  TRY(s, cuFuncGetAttribute, &version, CU_FUNC_ATTRIBUTE_PTX_VERSION, (CUfunction)function);
  return leave(&s, version);
}
