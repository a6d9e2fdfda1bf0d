// Streams, and the copies that run in them.
#include <string.h>

#include "scope.h"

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
