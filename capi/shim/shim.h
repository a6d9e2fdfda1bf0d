// The C layer of the NCCL-compatible library. Enums of nccl.h are ints here, and its other types are named
// for what they hold.
#ifndef IBCHAN_CAPI_SHIM_H_
#define IBCHAN_CAPI_SHIM_H_

#include "../request.h"

#define EXPORT __attribute__((visibility("default")))

// error.c
// Records why a call failed, for ncclGetLastError, and returns the result.
ibchan_result fail(ibchan_result result, const char* format, ...) __attribute__((format(printf, 2, 3)));
// Records a failure without printing it, and returns whether the text differs from the last.
bool remember(const char* text);
// Keeps the value that NCCL's files give NCCL_DEBUG, which only the core reads.
void note_debug_level(const char* level);
static inline bool failed(ibchan_result result) {
  return result != RESULT_SUCCESS && result != RESULT_IN_PROGRESS;
}

// config.c
// The start of an ncclConfig_t of any release. A field that was not set is INT_MIN.
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cluster_size, min_blocks, max_blocks;
} config;
// Says what is wrong with a config, or returns null. The config may be null.
const char* check_config(const config* c);
// Without a config the settings are the parent's, if there is one. NCCL's variables come before both.
ibchan_settings settings_of(const config* c, const ibchan_handle* parent);

// core.c
// Has the core carry out requests of one sort: a single one, or some that only enqueue, or some that wait for
// other ranks. It loads the core first if need be.
ibchan_result submit(ibchan_request* requests, size_t count);
// The GPU of the calling thread's context, or the first if it has none, as in CUDA's runtime.
int current_device(void);

// group.c
// Submits a request, or keeps it for the end of the thread's group. It takes what id, excluded and config
// point to.
ibchan_result issue(ibchan_request request);
bool in_group(void);
// Has a group that is open fail at its end, if result is a failure.
ibchan_result spoil_group(ibchan_result result);
EXPORT ibchan_result ncclGroupStart(void);
EXPORT ibchan_result ncclGroupEnd(void);

// comm.c
ibchan_result check_comm(const char* call, const ibchan_handle* comm);

// Returns from the calling function if an argument is bad.
#define REQUIRE(condition, text) \
  if (!(condition)) return spoil_group(fail(RESULT_INVALID_ARGUMENT, "%s: %s", __func__, text))
#define REQUIRE_CONFIG(c) REQUIRE(!check_config(c), check_config(c))
#define REQUIRE_COMM(comm) \
  if (check_comm(__func__, comm) != RESULT_SUCCESS) return spoil_group(RESULT_INVALID_ARGUMENT)

#endif  // IBCHAN_CAPI_SHIM_H_
