// What the C layer asks of the Go core. The two are built and shipped together.
#ifndef IBCHAN_CAPI_REQUEST_H_
#define IBCHAN_CAPI_REQUEST_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// NCCL's numbers.
typedef enum {
  RESULT_SUCCESS,
  RESULT_CUDA_ERROR,
  RESULT_SYSTEM_ERROR,
  RESULT_INTERNAL_ERROR,
  RESULT_INVALID_ARGUMENT,
  RESULT_INVALID_USAGE,
  RESULT_REMOTE_ERROR,
  RESULT_IN_PROGRESS,
} ibchan_result;

enum { IBCHAN_ID_BYTES = 128, IBCHAN_MESSAGE_BYTES = 1024 };

typedef struct {
  char bytes[IBCHAN_ID_BYTES];
} ibchan_id;

// The fields of an ncclConfig_t that have an effect. A limit of zero means no limit.
typedef struct {
  bool nonblocking;
  int min_blocks, max_blocks;
} ibchan_settings;

// An ncclComm. It is never freed, so a handle that has been destroyed is refused and does no harm.
typedef struct {
  uint64_t magic;
  uint64_t key;  // The Go core's key to the communicator.
  ibchan_settings settings;
  // For a split or a shrink the core sets these once it has connected: size last, and atomically.
  int rank, size, device;
} ibchan_handle;

typedef enum {
  // These kinds only enqueue work, on the caller's thread.
  KIND_ALL_REDUCE,
  KIND_REDUCE_SCATTER,
  KIND_ALL_GATHER,
  KIND_BROADCAST,
  KIND_REDUCE,
  KIND_GATHER,
  KIND_SCATTER,
  KIND_ALL_TO_ALL,
  KIND_SEND,
  KIND_RECV,
  KIND_DESTROY_OP,
  // These kinds return at once, even in a group.
  KIND_ASYNC_ERROR,
  KIND_CREATE_OP,
  KIND_REGISTER,
  KIND_CALL_OBJECT,
  // The kinds from here on may take long.
  KIND_UNIQUE_ID,
  KIND_GROW_ID,
  KIND_NEW_HANDLE,
  KIND_AWAIT,
  KIND_ALLOC,
  KIND_FREE,
  KIND_DEREGISTER,
  KIND_DESTROY_OBJECT,
  KIND_ABORT,
  KIND_COUNTERS,
  KIND_VARIABLE,
  // These kinds also wait for other ranks, so those of a group run concurrently.
  KIND_INIT,
  KIND_SPLIT,
  KIND_SHRINK,
  KIND_GROW,
  KIND_WINDOW,
  KIND_CREATE_OBJECT,
  KIND_FINALIZE,
  KIND_REVOKE,
  KIND_DESTROY,
} ibchan_kind;

// The core fills in the value, from the environment or NCCL's files.
typedef struct {
  const char* name;
  char value[64];
} ibchan_variable;

// The arguments of a Create function of ibchan.h.
typedef struct {
  enum { OBJECT_NORM, OBJECT_MIXED, OBJECT_DISPATCHER, OBJECT_ALL_TO_ALL } kind;
  int hidden;  // Or the bytes of a row.
  int type, experts, top_k, max_rows, channel;
  bool fp8, packed;
} ibchan_object_config;

// The arguments of its other functions.
typedef struct {
  enum {
    FUNCTION_NORM,
    FUNCTION_MIXED_ALL_REDUCE,
    FUNCTION_MIXED_REDUCE_SCATTER,
    FUNCTION_DISPATCH,
    FUNCTION_COMBINE,
    FUNCTION_ALL_TO_ALL,
  } function;
  uint64_t object, src, dst;
  uint64_t src_rows, dst_rows;  // Tokens, rows or elements.
  uint64_t residual, residual_out, weights, scales, counts;
  uint64_t routes;  // The tokens' experts, or the counts to send.
  uint64_t seed, seed_at;
  int type, op;
  float epsilon;
  bool sends, receives, rounds, stochastic;
} ibchan_object_call;

// Each kind reads only the fields that NCCL's function has.
typedef struct {
  ibchan_kind kind;
  int type, op;
  int peer;  // Or the root.
  ibchan_handle* comm;
  uint64_t src, dst, count, stream;
  // For a new communicator. An init or a grow finds its rank, size and device in made.
  ibchan_handle* made;
  ibchan_id* id;
  int color, key;
  int* excluded;
  // A call that waits for other ranks goes on after the core has returned RESULT_IN_PROGRESS.
  bool nonblocking;
  // A scalar is at src, in host memory if immediate. A shrink that is immediate ends running kernels.
  int immediate;
  int device;
  // Where the handle of a window or an object goes, perhaps at the end of a group.
  uintptr_t* window;
  uint64_t answer[2];
  ibchan_variable* variable;
  ibchan_object_config* config;
  ibchan_object_call* call;
} ibchan_request;

typedef struct {
  char text[IBCHAN_MESSAGE_BYTES];
  bool printed;  // The core has written the message to stderr.
} ibchan_message;

// Carries out requests, and describes the first failure in message.
typedef ibchan_result ibchan_submit_function(ibchan_request* requests, size_t count, ibchan_message* message);

#endif  // IBCHAN_CAPI_REQUEST_H_
