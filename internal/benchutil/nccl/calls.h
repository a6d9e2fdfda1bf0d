// Go cannot call through a function pointer, so each of NCCL's has a wrapper.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "abi.h"

#define NCCL_FIELD(result, name, ...) result (*name)(__VA_ARGS__);

typedef struct {
  NCCL_ABI_CALLS(NCCL_FIELD)
} nccl_library;

typedef struct {
  NCCL_ABI_WINDOW_CALLS(NCCL_FIELD)
} nccl_windows;

typedef struct {
  NCCL_ABI_CONFIG_CALLS(NCCL_FIELD)
} nccl_configs;

// Mirrors Collective in Go.
enum {
  NCCL_RUN_REDUCE_SCATTER = 1,
  NCCL_RUN_ALL_GATHER,
  NCCL_RUN_ALL_REDUCE,
  NCCL_RUN_BROADCAST,
  NCCL_RUN_REDUCE
};

// The arguments of a collective. algorithm is an Algorithm of Go's.
typedef struct {
  uintptr_t dst, src, stream;
  size_t count;
  int collective, type, op, root, algorithm;
} nccl_call;

typedef struct {
  uintptr_t data;
  size_t count;
  int peer;
  bool receives;
} nccl_transfer;

static inline int nccl_version(const nccl_library* l, int* version) { return l->ncclGetVersion(version); }

static inline int nccl_new_id(const nccl_library* l, nccl_id* id) { return l->ncclGetUniqueId(id); }

static inline int nccl_init(const nccl_library* l, uintptr_t* comm, const nccl_id* id, int rank, int size,
                            int min_blocks, int max_blocks) {
  nccl_config config = {
      .size = sizeof config,
      .magic = NCCL_ABI_MAGIC,
      .version = NCCL_ABI_VERSION,
      .blocking = NCCL_ABI_UNSET,
      .cgaClusterSize = NCCL_ABI_UNSET,
      .minCTAs = min_blocks,
      .maxCTAs = max_blocks,
  };
  return l->ncclCommInitRankConfig((void**)comm, size, *id, rank, &config);
}

static inline int nccl_async_error(const nccl_library* l, uintptr_t comm) {
  int state = NCCL_ABI_SUCCESS;
  int result = l->ncclCommGetAsyncError((void*)comm, &state);
  if (result != NCCL_ABI_SUCCESS) return result;
  return state == NCCL_ABI_IN_PROGRESS ? NCCL_ABI_SUCCESS : state;
}

static inline int nccl_destroy(const nccl_library* l, uintptr_t comm) {
  return l->ncclCommDestroy((void*)comm);
}

static inline int nccl_abort(const nccl_library* l, uintptr_t comm) { return l->ncclCommAbort((void*)comm); }

// With forceAlgSelection, NCCL fails a call where it would have run another algorithm.
static inline nccl_call_config forcing(int algorithm) {
  static const char* const names[] = {NULL, "RING_SIMPLE", "PAT_SIMPLE"};
  return (nccl_call_config){
      .size = sizeof(nccl_call_config),
      .magic = NCCL_ABI_MAGIC,
      .version = NCCL_ABI_CALL_VERSION,
      .minCTAs = NCCL_ABI_UNSET,
      .maxCTAs = NCCL_ABI_UNSET,
      .nvlsCTAs = NCCL_ABI_UNSET,
      .cgaClusterSize = NCCL_ABI_UNSET,
      .algSelection = names[algorithm],
      .forceAlgSelection = 1,
      .CTAPolicy = NCCL_ABI_UNSET,
  };
}

// Calls a collective, given the arguments between its count and its communicator.
#define COLLECTIVE(name, ...)                                                      \
  (c.algorithm == 0 ? l->name(src, dst, c.count, __VA_ARGS__, (void*)comm, stream) \
                    : configs->name##Config(src, dst, c.count, __VA_ARGS__, (void*)comm, stream, &config))

static inline int nccl_collective(const nccl_library* l, const nccl_configs* configs, uintptr_t comm,
                                  nccl_call c) {
  void *src = (void*)c.src, *dst = (void*)c.dst, *stream = (void*)c.stream;
  const nccl_call_config config = forcing(c.algorithm);
  switch (c.collective) {
    case NCCL_RUN_REDUCE_SCATTER:
      return COLLECTIVE(ncclReduceScatter, c.type, c.op);
    case NCCL_RUN_ALL_GATHER:
      return COLLECTIVE(ncclAllGather, c.type);
    case NCCL_RUN_ALL_REDUCE:
      return COLLECTIVE(ncclAllReduce, c.type, c.op);
    case NCCL_RUN_BROADCAST:
      return COLLECTIVE(ncclBroadcast, c.type, c.root);
    default:
      return COLLECTIVE(ncclReduce, c.type, c.op, c.root);
  }
}

static inline int nccl_group_start(const nccl_library* l) { return l->ncclGroupStart(); }

static inline int nccl_group_end(const nccl_library* l) { return l->ncclGroupEnd(); }

static inline int nccl_send_recv(const nccl_library* l, uintptr_t comm, const nccl_transfer* transfers,
                                 size_t n, int type, uintptr_t stream) {
  int result = l->ncclGroupStart();
  if (result != NCCL_ABI_SUCCESS) return result;
  for (size_t i = 0; i < n && result == NCCL_ABI_SUCCESS; i++) {
    const nccl_transfer* t = &transfers[i];
    result = t->receives ? l->ncclRecv((void*)t->data, t->count, type, t->peer, (void*)comm, (void*)stream)
                         : l->ncclSend((void*)t->data, t->count, type, t->peer, (void*)comm, (void*)stream);
  }
  int ended = l->ncclGroupEnd();  // An open group would take in the thread's later calls.
  return result != NCCL_ABI_SUCCESS ? result : ended;
}

static inline int nccl_alloc(const nccl_windows* l, uintptr_t* data, size_t bytes) {
  return l->ncclMemAlloc((void**)data, bytes);
}

static inline int nccl_free(const nccl_windows* l, uintptr_t data) { return l->ncclMemFree((void*)data); }

static inline int nccl_register(const nccl_windows* l, uintptr_t comm, uintptr_t* window, uintptr_t data,
                                size_t bytes) {
  return l->ncclCommWindowRegister((void*)comm, (void*)data, bytes, (void**)window, NCCL_ABI_SYMMETRIC);
}

static inline int nccl_deregister(const nccl_windows* l, uintptr_t comm, uintptr_t window) {
  return l->ncclCommWindowDeregister((void*)comm, (void*)window);
}

static inline const char* nccl_error_string(const nccl_library* l, int result) {
  return l->ncclGetErrorString(result);
}

static inline const char* nccl_last_error(const nccl_library* l) { return l->ncclGetLastError(NULL); }
