// A stand-in for libnccl. Its reduce-scatter hangs until it is aborted, and other calls at most print.
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../../internal/benchutil/nccl/abi.h"

// A communicator is the address of its flag here, at its most blocks, or at 0 if they have no limit.
static atomic_int aborted[65];
static int own;
static size_t allocated;

int ncclGetVersion(int* version) { return *version = 29901, 0; }
int ncclGetUniqueId(nccl_id* id) { return id->bytes[127] = 42, 0; }

int ncclCommInitRankConfig(void** comm, int size, nccl_id id, int rank, nccl_config* config) {
  fprintf(stderr, "rank %d of %d on %s: id %d, %s%d blocks\n", rank, size, getenv("NCCL_HOSTID"),
          id.bytes[127], config->minCTAs == config->maxCTAs ? "" : "up to ", config->maxCTAs);
  return own = rank, *comm = &aborted[config->maxCTAs == NCCL_ABI_UNSET ? 0 : config->maxCTAs], 0;
}

static int blocks(void* comm) { return (atomic_int*)comm - aborted; }

int ncclCommGetAsyncError(void* comm, int* state) { return *state = 0; }
int ncclCommDestroy(void* comm) { return fprintf(stderr, "%d destroys %d\n", own, blocks(comm)), 0; }

int ncclCommAbort(void* comm) {
  return fprintf(stderr, "NCCL was aborted with %d blocks\n", blocks(comm)), aborted[blocks(comm)] = 1, 0;
}

int ncclAllGather(const void* src, void* dst, size_t count, int type, void* comm, void* stream) {
  return fprintf(stderr, "%d gathers %zu with %d\n", own, count, blocks(comm)), 0;
}

int ncclReduceScatter(const void* src, void* dst, size_t count, int type, int op, void* comm, void* stream) {
  while (!aborted[blocks(comm)]) usleep(1000);
  return 3;
}

int ncclAllReduce(const void* src, void* dst, size_t count, int type, int op, void* comm, void* stream) {
  return fprintf(stderr, "%d: allreduce %zu, op %d, %p to %p\n", own, count, op, src, dst), 0;
}

int ncclBroadcast(const void* src, void* dst, size_t count, int type, int root, void* comm, void* stream) {
  return fprintf(stderr, "%d: broadcast %zu, root %d, %p to %p\n", own, count, root, src, dst), 0;
}

int ncclReduce(const void* src, void* dst, size_t count, int type, int op, int root, void* comm,
               void* stream) {
  return fprintf(stderr, "%d: reduce %zu, op %d, root %d, %p to %p\n", own, count, op, root, src, dst), 0;
}

// Only allgather has PAT, and the other collectives have no choice at all.
int ncclAllGatherConfig(const void* src, void* dst, size_t count, int type, void* comm, void* stream,
                        const nccl_call_config* c) {
  return fprintf(stderr, "%d: allgather by %s\n", own, c->algSelection), 0;
}

int ncclAllReduceConfig(const void* src, void* dst, size_t count, int type, int op, void* comm, void* stream,
                        const nccl_call_config* c) {
  if (strcmp(c->algSelection, "RING_SIMPLE") != 0) return NCCL_ABI_INVALID_ARGUMENT;
  return ncclAllReduce(src, dst, count, type, op, comm, stream);
}

int ncclReduceScatterConfig(void) { return NCCL_ABI_INVALID_USAGE; }
int ncclBroadcastConfig(void) { return NCCL_ABI_INVALID_USAGE; }
int ncclReduceConfig(void) { return NCCL_ABI_INVALID_USAGE; }

int ncclGroupStart(void) { return fputs("group: start\n", stderr), 0; }
int ncclGroupEnd(void) { return fputs("group: end\n", stderr), 0; }

int ncclSend(const void* src, size_t count, int type, int peer, void* comm, void* stream) {
  return fprintf(stderr, "%d: send %zu at %p to %d\n", own, count, src, peer), 0;
}

int ncclRecv(void* dst, size_t count, int type, int peer, void* comm, void* stream) {
  return fprintf(stderr, "%d: receive %zu at %p from %d\n", own, count, dst, peer), 0;
}

// Nothing runs, so nothing need be at these addresses.
int ncclMemAlloc(void** data, size_t bytes) { return *data = (void*)(allocated += 0x10000), 0; }
int ncclMemFree(void* data) { return fprintf(stderr, "%d: free %p\n", own, data), 0; }
int ncclCommWindowRegister(void* comm, void* data, size_t bytes, void** window, int flags) {
  return fprintf(stderr, "%d registers %p with %d\n", own, data, blocks(comm)), *window = data, 0;
}
int ncclCommWindowDeregister(void* comm, void* window) { return 0; }

#ifdef AS_IBCHAN
int ibchanGetCounters(void) { return 0; }
#endif

const char* ncclGetErrorString(int result) { return "failed"; }
const char* ncclGetLastError(void* comm) { return ""; }
