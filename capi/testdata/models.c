// The functions of ibchan.h, on two GPUs of the stand-in driver. That runs no kernel, so the test looks at
// what is launched, and at which buffer is refused when it is too short.
#include "../include/ibchan.h"
#include "launches.h"

enum { BYTES = 2 << 20, HIDDEN = 256, TOKENS = 4, TOP_K = 2, EXPERTS = 6, ROWS = 9, BUFFERS = 6 };

static ncclComm_t comms[2];
static char* memory[BUFFERS];
static void* at[BUFFERS];

#define A streams[0]

// Makes an object on both ranks. The call has the rank's number in r.
#define CREATE(call)                    \
  OK(ncclGroupStart());                 \
  for (int r = 0; r < 2; r++) OK(call); \
  OK(ncclGroupEnd());                   \
  LAUNCHED("")

// The call must take buffers of exactly these sizes, and refuse each by its name if it is any shorter.
#define NEEDS(call, ...)                                                           \
  {                                                                                \
    const struct {                                                                 \
      const char* name;                                                            \
      size_t bytes;                                                                \
    } needs[] = {__VA_ARGS__};                                                     \
    const int count = sizeof needs / sizeof *needs;                                \
    for (int cut = 0; cut <= count; cut++) {                                       \
      for (int i = 0; i < count; i++) at[i] = end_of(i, needs[i].bytes, i == cut); \
      if (cut < count) FAILS(call, ncclInvalidArgument, needs[cut].name);          \
    }                                                                              \
    LAUNCHED("");                                                                  \
    OK(call);                                                                      \
    EXPECT(launched_some());                                                       \
  }

static int launched_some(void) {
  const int some = launched[0] == 'A';
  memset(launched, 0, sizeof launched);
  return some;
}

static void* end_of(int buffer, size_t bytes, int cut) {
  return memory[buffer] + BYTES - bytes + (!cut ? 0 : bytes % 16 == 0 ? 16 : 8);
}

static void norm(void) {
  ibchanNorm_t norms[2];
  FAILS(ibchanNormCreate(NULL, HIDDEN, ncclFloat16, comms[0]), ncclInvalidArgument, "is null");
  FAILS(ibchanNormCreate(norms, HIDDEN, ncclFloat16, NULL), ncclInvalidArgument, "the communicator is null");
  CREATE(ibchanNormCreate(&norms[r], HIDDEN, ncclFloat16, comms[r]));
  const size_t all = 2 * TOKENS * HIDDEN;
#define NORM(tokens, epsilon) \
  ibchanAllReduceNorm(at[0], at[1], at[2], at[3], at[4], tokens, epsilon, norms[0], A)
  NEEDS(NORM(TOKENS, 0), {" Src:", all}, {" Residual:", all}, {" Weight:", 2 * HIDDEN}, {" Dst:", all},
        {" ResidualOut:", all});
  FAILS(NORM(TOKENS, -2), ncclInvalidArgument, "epsilon is -2");
  FAILS(NORM((size_t)1 << 55 | TOKENS, 0), ncclInvalidArgument, "too large");
  OK(ncclGroupStart());
  FAILS(NORM(TOKENS, 0), ncclInvalidArgument, "in a group");
  EXPECT(ncclGroupEnd() == ncclInvalidArgument);
  FAILS(ibchanCombine(at[0], 1, at[1], 1, ibchanBothHalves, (void*)norms[0], A), ncclInvalidArgument,
        "another kind");

  ibchanNorm_t none = norms[0];
  FAILS(ibchanNormCreate(&none, HIDDEN, ncclInt32, comms[0]), ncclInvalidArgument, "must be bfloat16");
  EXPECT(none == NULL);
  OK(ibchanDestroy(none) || ibchanDestroy(norms[0]));
  FAILS(NORM(TOKENS, 0), ncclInvalidArgument, "has been destroyed");
  FAILS(ibchanDestroy(norms[0]), ncclInvalidArgument, "given up before");
  LAUNCHED("");
}

static void mixed(void) {
  ibchanMixed_t reducers[2];
  CREATE(ibchanMixedCreate(&reducers[r], comms[r]));
  NEEDS(ibchanMixedAllReduce(at[0], at[1], 64, ncclBfloat16, ncclAvg, NULL, reducers[0], A), {"src:", 128},
        {"dst:", 256});
  NEEDS(ibchanMixedReduceScatter(at[0], at[1], 64, ncclFloat, ncclSum, &((ibchanRounding){1, 0, at[2]}),
                                 reducers[0], A),
        {"src:", 512}, {"dst:", 256}, {"seed", 8});
  FAILS(ibchanMixedAllReduce(at[0], at[1], 64, ncclFloat, 77, &(ibchanRounding){0}, reducers[0], A),
        ncclInvalidArgument, "operator is 77");
}

static void experts(void) {
  for (int fp8 = 0; fp8 < 2; fp8++) {
    ibchanDispatcher_t d[2];
    const ibchanDispatcherConfig config = {EXPERTS, TOP_K, HIDDEN, TOKENS, .fp8 = fp8, .channel = 1};
    CREATE(ibchanDispatcherCreate(&d[r], &config, comms[r]));
#define DISPATCH(halves) \
  ibchanDispatch(at[0], at[1], at[2], TOKENS, at[3], at[5], at[4], ROWS, halves, d[0], A)
#define INPUTS                                                                \
  {"src.Values", 2 * TOKENS * HIDDEN}, {"src.Experts", 4 * TOKENS * TOP_K}, { \
    "src.Weights", 4 * TOKENS* TOP_K                                          \
  }
    if (fp8) {
      NEEDS(DISPATCH(ibchanBothHalves), INPUTS, {"dst.Values", ROWS * HIDDEN},
            {"dst.Counts", 4 * EXPERTS / 2}, {"dst.Scales", 4 * ROWS * HIDDEN / 128});
    } else {
      FAILS(DISPATCH(0), ncclInvalidArgument, "ibchanHalves_t");
      NEEDS(DISPATCH(ibchanSendHalf), INPUTS);
      FAILS(DISPATCH(ibchanSendHalf), ncclInvalidArgument, "on channel 1 has been sent and not yet received");
      at[3] = end_of(3, 2 * ROWS * HIDDEN, 0), at[4] = memory[4];
      OK(DISPATCH(ibchanRecvHalf));
      EXPECT(launched_some());
    }
    NEEDS(ibchanCombine(at[0], ROWS, at[1], TOKENS, ibchanBothHalves, d[0], A), {"src", 2 * ROWS * HIDDEN},
          {"dst", 2 * TOKENS * HIDDEN});
  }
  ibchanAllToAll_t a[2];
  CREATE(ibchanAllToAllCreate(&a[r], 48, TOKENS, 0, comms[r]));
  NEEDS(ibchanAllToAllRows(at[0], at[1], TOKENS, at[2], at[3], ROWS, ibchanBothHalves, a[0], A),
        {"src", 48 * TOKENS}, {"sendCounts", 8}, {"dst", 48 * ROWS}, {"recvCounts", 8});
}

static size_t free_bytes(void) {
  size_t left, total;
  OK(cuMemGetInfo(&left, &total));
  return left;
}

// A communicator's end is that of its objects, and of the second communicator behind them.
static void ends(void) {
  ibchanNorm_t norms[2];
  CREATE(ibchanNormCreate(&norms[r], HIDDEN, ncclFloat16, comms[r]));
  // This fails the second communicator, which the first must report.
  ibchanAllToAll_t a[2];
  CREATE(ibchanAllToAllCreate(&a[r], 48, TOKENS, 0, comms[r]));
  OK(ibchanAllToAllRows(memory[0], (int32_t*)memory[1], 1, NULL, NULL, 0, ibchanSendHalf, a[0], A));
  EXPECT(state_of(comms[0]) == ncclSuccess);
  ibchanDestroy(a[0]);
  EXPECT(state_of(comms[0]) != ncclSuccess);

  OK(ncclCommRevoke(comms[0], 0));
  FAILS(NORM(0, 0), ncclInvalidUsage, "revoked");
  OK(ncclCommAbort(comms[0]) || ncclCommDestroy(comms[1]));
  FAILS(NORM(0, 0), ncclInvalidArgument, "has been destroyed");
}

int main(void) {
  use_device(0);
  A = new_stream();
  watch_launches();
  for (int i = 0; i < BUFFERS; i++) OK(cuMemAlloc((CUdeviceptr*)&memory[i], BYTES));
  const size_t before = free_bytes();
  OK(ncclCommInitAll(comms, 2, NULL));
  const size_t alone = before - free_bytes();
  norm();
  EXPECT(before - free_bytes() > 2 * alone);  // Only now does the second communicator exist.
  mixed();
  experts();
  ends();
  EXPECT(before - free_bytes() < alone / 16);  // A few small tables are kept for the next communicator.
  puts("passed");
}
