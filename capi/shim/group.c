// Each thread's group of calls.
#include <stdlib.h>

#include "shim.h"

typedef struct {
  ibchan_request* requests;
  size_t count, room;
} list;

// Calls that make or end communicators and windows are kept apart from those that enqueue.
static _Thread_local struct {
  int depth;
  ibchan_result result;
  list making, enqueuing, ending;
} group;

static void forget(ibchan_request* request) {
  free(request->id);
  free(request->excluded);
  free(request->config);
}

static bool append(list* l, ibchan_request request) {
  if (l->count == l->room) {
    const size_t room = 2 * l->room + 4;
    ibchan_request* grown = reallocarray(l->requests, room, sizeof request);
    if (!grown) return false;
    l->requests = grown;
    l->room = room;
  }
  l->requests[l->count++] = request;
  return true;
}

bool in_group(void) { return group.depth > 0; }

ibchan_result spoil_group(ibchan_result result) {
  if (group.depth > 0 && !failed(group.result) && failed(result)) group.result = result;
  return result;
}

ibchan_result issue(ibchan_request request) {
  list* l = request.kind <= KIND_DESTROY_OP ? &group.enqueuing
            : request.kind < KIND_FINALIZE  ? &group.making
                                            : &group.ending;
  if (group.depth > 0 && append(l, request)) return RESULT_SUCCESS;
  const ibchan_result result =
      group.depth > 0 ? fail(RESULT_SYSTEM_ERROR, "out of memory") : submit(&request, 1);
  forget(&request);
  return spoil_group(result);
}

ibchan_result ncclGroupStart(void) {
  group.depth++;
  return RESULT_SUCCESS;
}

// Empties a list, and submits it unless the group has failed. A later success does not hide work in progress.
static ibchan_result finish(list* l, ibchan_result result) {
  if (l->count > 0 && !failed(result)) result = submit(l->requests, l->count) ?: result;
  for (size_t i = 0; i < l->count; i++) forget(&l->requests[i]);
  free(l->requests);
  *l = (list){0};
  return result;
}

ibchan_result ncclGroupEnd(void) {
  if (group.depth == 0) return fail(RESULT_INVALID_USAGE, "ncclGroupEnd: no group is open");
  if (--group.depth > 0) return RESULT_SUCCESS;
  const ibchan_result result = group.result;
  group.result = RESULT_SUCCESS;
  return finish(&group.ending, finish(&group.enqueuing, finish(&group.making, result)));
}

// The start of an ncclSimInfo_t.
typedef struct {
  size_t size;
  unsigned magic, version;
  float microseconds;
} simulation;

// As in NCCL, this ends the group without launching any of it. A negative time means that there is no
// estimate.
EXPORT ibchan_result ncclGroupSimulateEnd(simulation* info) {
  ibchan_result result = RESULT_SUCCESS;
  if (info && info->magic != 0x74685283) {
    result = spoil_group(fail(RESULT_INVALID_ARGUMENT,
                              "ncclGroupSimulateEnd: the info did not start as NCCL_SIM_INFO_INITIALIZER"));
  } else if (info) {
    info->microseconds = -1;
  }
  if (group.depth == 1) {
    list* l = &group.enqueuing;
    size_t kept = 0;
    for (size_t i = 0; i < l->count; i++)
      if (l->requests[i].kind == KIND_DESTROY_OP) l->requests[kept++] = l->requests[i];
    l->count = kept;
  }
  return ncclGroupEnd() ?: result;
}
