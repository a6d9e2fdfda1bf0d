#include "calls.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

nccl_library* nccl_open(const char* path, char* why, size_t why_size) {
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  nccl_library* l = handle ? malloc(sizeof *l) : NULL;
#define NCCL_LOOK_UP(result, name, ...) &&(l->name = dlsym(handle, #name))
  if (l NCCL_ABI_CALLS(NCCL_LOOK_UP)) {
    l->has_windows = true NCCL_ABI_WINDOW_CALLS(NCCL_LOOK_UP);
    return l;
  }
  const char* reason = dlerror();
  snprintf(why, why_size, "%s", reason ? reason : "out of memory");
  free(l);
  return NULL;
}

int nccl_version(const nccl_library* l, int* version) { return l->ncclGetVersion(version); }

int nccl_new_id(const nccl_library* l, nccl_id* id) { return l->ncclGetUniqueId(id); }

int nccl_init(const nccl_library* l, uintptr_t* comm, const nccl_id* id, int rank, int size, int blocks) {
  nccl_config config = {
      .size = sizeof config,
      .magic = NCCL_ABI_MAGIC,
      .version = NCCL_ABI_VERSION,
      .blocking = NCCL_ABI_UNSET,
      .cgaClusterSize = NCCL_ABI_UNSET,
      .minCTAs = blocks,
      .maxCTAs = blocks,
  };
  void* made = NULL;
  int result = l->ncclCommInitRankConfig(&made, size, *id, rank, &config);
  *comm = (uintptr_t)made;
  return result;
}

int nccl_async_error(const nccl_library* l, uintptr_t comm) {
  int state = NCCL_ABI_SUCCESS;
  int result = l->ncclCommGetAsyncError((void*)comm, &state);
  if (result != NCCL_ABI_SUCCESS) return result;
  return state == NCCL_ABI_IN_PROGRESS ? NCCL_ABI_SUCCESS : state;
}

int nccl_destroy(const nccl_library* l, uintptr_t comm) { return l->ncclCommDestroy((void*)comm); }

int nccl_abort(const nccl_library* l, uintptr_t comm) { return l->ncclCommAbort((void*)comm); }

int nccl_reduce_scatter(const nccl_library* l, uintptr_t comm, uintptr_t dst, uintptr_t src, size_t count,
                        int type, int op, uintptr_t stream) {
  return l->ncclReduceScatter((void*)src, (void*)dst, count, type, op, (void*)comm, (void*)stream);
}

int nccl_all_gather(const nccl_library* l, uintptr_t comm, uintptr_t dst, uintptr_t src, size_t count,
                    int type, uintptr_t stream) {
  return l->ncclAllGather((void*)src, (void*)dst, count, type, (void*)comm, (void*)stream);
}

int nccl_all_reduce(const nccl_library* l, uintptr_t comm, uintptr_t dst, uintptr_t src, size_t count,
                    int type, int op, uintptr_t stream) {
  return l->ncclAllReduce((void*)src, (void*)dst, count, type, op, (void*)comm, (void*)stream);
}

int nccl_broadcast(const nccl_library* l, uintptr_t comm, uintptr_t dst, uintptr_t src, size_t count,
                   int type, int root, uintptr_t stream) {
  return l->ncclBroadcast((void*)src, (void*)dst, count, type, root, (void*)comm, (void*)stream);
}

int nccl_reduce(const nccl_library* l, uintptr_t comm, uintptr_t dst, uintptr_t src, size_t count, int type,
                int op, int root, uintptr_t stream) {
  return l->ncclReduce((void*)src, (void*)dst, count, type, op, root, (void*)comm, (void*)stream);
}

int nccl_send_recv(const nccl_library* l, uintptr_t comm, const nccl_transfer* transfers, size_t n, int type,
                   uintptr_t stream) {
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

int nccl_alloc(const nccl_library* l, uintptr_t* data, size_t bytes) {
  void* made = NULL;
  int result = l->ncclMemAlloc(&made, bytes);
  *data = (uintptr_t)made;
  return result;
}

int nccl_free(const nccl_library* l, uintptr_t data) { return l->ncclMemFree((void*)data); }

int nccl_register(const nccl_library* l, uintptr_t comm, uintptr_t* window, uintptr_t data, size_t bytes) {
  void* made = NULL;
  int result = l->ncclCommWindowRegister((void*)comm, (void*)data, bytes, &made, NCCL_ABI_SYMMETRIC);
  *window = (uintptr_t)made;
  return result;
}

int nccl_deregister(const nccl_library* l, uintptr_t comm, uintptr_t window) {
  return l->ncclCommWindowDeregister((void*)comm, (void*)window);
}

const char* nccl_error_string(const nccl_library* l, int result) { return l->ncclGetErrorString(result); }

const char* nccl_last_error(const nccl_library* l) { return l->ncclGetLastError(NULL); }
