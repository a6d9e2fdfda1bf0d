// Streams, and the copies that run in them. All but ibgpu_stream_copy return once the bytes have arrived.
#include <string.h>

#include "scope.h"

// A stream with its pinned bounce buffer.
typedef struct {
  ibgpu_handle context, stream, bounce;
  size_t size;
  // The context has only such streams, so its copies take no turn, which a blocked thread may be holding.
  bool isolated;
  // The device's memory belongs to another context.
  bool legacy;
} ibgpu_copy_stream;

static void download(scope* s, ibgpu_copy_stream copier, CUdeviceptr src, size_t n) {
  if (!copier.isolated) take_turn(s);
  TRY(*s, cuMemcpyDtoHAsync, (void*)copier.bounce, src, n, (CUstream)copier.stream);
  end_turn(s);
}

// The driver gives a write of under about 24 KiB to the compute engine. There a second context waits for a
// time slice while the first runs a kernel: 2.3 ms on an H100. A copy of two rows goes to a copy engine, and
// takes 9 us.
enum { SHORT_WRITE = 64 << 10, ROW_PITCH = SHORT_WRITE / 2 };

// A stream's copy runs in the context that owns the device's memory, but a graph's upload runs in the context
// that its node names. The driver cannot update a node of two rows, so each upload makes a graph, in 16 us.
static void upload_by_graph(scope* s, ibgpu_copy_stream copier, CUdeviceptr dst, CUdeviceptr src,
                            size_t width, size_t rows) {
  const CUDA_MEMCPY3D copy = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .srcDevice = src,
                              .srcPitch = rows == 1 ? width : ROW_PITCH,
                              .srcHeight = rows,
                              .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .dstDevice = dst,
                              .dstPitch = width,
                              .dstHeight = rows,
                              .WidthInBytes = width,
                              .Height = rows,
                              .Depth = 1};
  CUgraph graph;
  CUgraphExec ready;
  if (!TRY(*s, cuGraphCreate, &graph, 0)) return;
  TRY(*s, cuGraphAddMemcpyNode, &(CUgraphNode){0}, graph, NULL, 0, &copy, (CUcontext)copier.context);
  if (TRY(*s, cuGraphInstantiate, &ready, graph, 0)) {
    TRY(*s, cuGraphLaunch, ready, (CUstream)copier.stream);
    ALWAYS(*s, cuStreamSynchronize, (CUstream)copier.stream);
    ALWAYS(*s, cuGraphExecDestroy, ready);
  }
  ALWAYS(*s, cuGraphDestroy, graph);
}

static void upload(scope* s, ibgpu_copy_stream copier, CUdeviceptr dst, size_t n) {
  if (copier.legacy) return upload_by_graph(s, copier, dst, copier.bounce, n, 1);
  if (!copier.isolated) take_turn(s);
  TRY(*s, cuMemcpyHtoDAsync, dst, (void*)copier.bounce, n, (CUstream)copier.stream);
  end_turn(s);
}

static ibgpu_result ibgpu_read(ibgpu_copy_stream copier, uint8_t* dst, CUdeviceptr src, size_t n) {
  scope s = enter(copier.context);
  for (size_t at = 0; at < n && ok(&s); at += copier.size) {
    size_t part = min(n - at, copier.size);
    download(&s, copier, src + at, part);
    if (TRY(s, cuStreamSynchronize, (CUstream)copier.stream)) memcpy(dst + at, (void*)copier.bounce, part);
  }
  return leave(&s, 0);
}

// The next two functions leave up to copier.size bytes in the bounce buffer.

static ibgpu_result ibgpu_fetch(ibgpu_copy_stream copier, CUdeviceptr src, size_t n) {
  scope s = enter(copier.context);
  download(&s, copier, src, n);
  TRY(s, cuStreamSynchronize, (CUstream)copier.stream);
  return leave(&s, 0);
}

// The kernel is that of fetch.ptx.
static ibgpu_result ibgpu_fetch_by_kernel(ibgpu_copy_stream copier, ibgpu_handle kernel, CUdeviceptr src,
                                          size_t n) {
  enum { THREADS = 256 };
  scope s = enter(copier.context);
  const CUlaunchConfig config = {(n + THREADS - 1) / THREADS, 1, 1, THREADS, 1, 1, 0,
                                 (CUstream)copier.stream};
  void* parameters[] = {&copier.bounce, &src, &n};
  TRY(s, cuLaunchKernelEx, &config, (CUfunction)kernel, parameters, NULL);
  TRY(s, cuStreamSynchronize, (CUstream)copier.stream);
  return leave(&s, 0);
}

// Uploads an even number of bytes, through the bounce buffer from an offset on.
static void upload_as_rows(scope* s, ibgpu_copy_stream copier, size_t offset, CUdeviceptr dst,
                           const uint8_t* src, size_t n) {
  const CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .srcDevice = copier.bounce + offset,
                              .srcPitch = ROW_PITCH,
                              .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .dstDevice = dst,
                              .dstPitch = n / 2,
                              .WidthInBytes = n / 2,
                              .Height = 2};
  memcpy((void*)rows.srcDevice, src, n / 2);
  memcpy((void*)(rows.srcDevice + ROW_PITCH), src + n / 2, n / 2);
  if (copier.legacy) return upload_by_graph(s, copier, dst, rows.srcDevice, n / 2, 2);
  TRY(*s, cuMemcpy2DAsync, &rows, (CUstream)copier.stream);
}

// Unless whole is set, the two halves of a short write may arrive apart.
static ibgpu_result ibgpu_write(ibgpu_copy_stream copier, CUdeviceptr dst, const uint8_t* src, size_t n,
                                bool whole) {
  scope s = enter(copier.context);
  for (size_t at = 0; at < n && ok(&s); at += copier.size) {
    size_t part = min(n - at, copier.size);
    if (copier.isolated && !whole && part > 1 && part < SHORT_WRITE) {
      upload_as_rows(&s, copier, 0, dst + at, src + at, part - part % 2);
      // An odd last byte goes with the one before it.
      if (part % 2) upload_as_rows(&s, copier, SHORT_WRITE, dst + n - 2, src + n - 2, 2);
    } else {
      memcpy((void*)copier.bounce, src + at, part);
      upload(&s, copier, dst + at, part);
    }
    ALWAYS(s, cuStreamSynchronize, (CUstream)copier.stream);
  }
  return leave(&s, 0);
}

// The driver may run a copy within one device as a kernel, which a full device would never start.
// Copies to and from the host need no multiprocessor.
static ibgpu_result ibgpu_copy(ibgpu_copy_stream copier, CUdeviceptr dst, CUdeviceptr src, size_t n) {
  scope s = enter(copier.context);
  for (size_t at = 0; at < n && ok(&s); at += copier.size) {
    size_t part = min(n - at, copier.size);
    download(&s, copier, src + at, part);
    upload(&s, copier, dst + at, part);
  }
  // Even after a failure, the bounce buffer must be idle before its next user gets it.
  if (s.pushed) ALWAYS(s, cuStreamSynchronize, (CUstream)copier.stream);
  return leave(&s, 0);
}

static ibgpu_result ibgpu_fill(ibgpu_handle context, ibgpu_handle stream, CUdeviceptr dst, uint8_t b,
                               size_t n) {
  scope s = enter(context);
  TRY(s, cuMemsetD8Async, dst, b, n, (CUstream)stream);
  TRY(s, cuStreamSynchronize, (CUstream)stream);
  return leave(&s, 0);
}

static ibgpu_result ibgpu_stream_create(ibgpu_handle context, bool urgent) {
  scope s = enter(context);
  int least = 0, priority = 0;
  CUstream stream = NULL;
  if (urgent) TRY(s, cuCtxGetStreamPriorityRange, &least, &priority);
  TRY(s, cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, priority);
  return leave(&s, (ibgpu_handle)stream);
}

CALLS(ibgpu_stream_destroy, (ibgpu_handle stream), cuStreamDestroy, (CUstream)stream)
CALLS(ibgpu_stream_sync, (ibgpu_handle stream), cuStreamSynchronize, (CUstream)stream)
CALLS(ibgpu_stream_query, (ibgpu_handle stream), cuStreamQuery, (CUstream)stream)

static ibgpu_result ibgpu_stream_copy(ibgpu_handle context, ibgpu_handle stream, CUdeviceptr dst,
                                      CUdeviceptr src, size_t n) {
  scope s = enter_stream(context, stream);
  TRY(s, cuMemcpyDtoDAsync, dst, src, n, (CUstream)stream);
  return leave(&s, 0);
}
