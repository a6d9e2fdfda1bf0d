// What the end of a group launches, and in which order. It needs two GPUs of the stand-in driver.
#include "launches.h"

// Streams A and B are of the first GPU, and C is of the second.
#define A streams[0]
#define B streams[1]
#define C streams[2]
#define GROUP(calls) (ncclGroupStart() || (calls) ? ncclInternalError : ncclGroupEnd())

static ncclComm_t comms[2], others[2];
static int* data[2];

static ncclResult_t sum(ncclComm_t comm, CUstream stream) {
  int* mine = data[stream == C];
  return ncclAllReduce(mine, mine, 1, ncclInt, ncclSum, comm, stream);
}

static ncclResult_t send(ncclComm_t comm, CUstream stream) {
  return ncclSend(data[0], 1, ncclInt, 1, comm, stream);
}

// Makes calls that do not depend on each other.
static ncclResult_t sums(int calls, ncclComm_t comm, CUstream stream) {
  ncclResult_t result = ncclSuccess;
  for (int* mine = data[stream == C]; calls > 0 && result == ncclSuccess; calls--, mine++)
    result = ncclAllReduce(mine, mine, 1, ncclInt, ncclSum, comm, stream);
  return result;
}

static void orders(void) {
  OK(GROUP(sums(65, comms[0], A) || sums(64, comms[1], C)));
  LAUNCHED("ACACA");
  OK(GROUP(sum(comms[0], A) || sum(others[0], B) || sum(comms[0], A)));
  LAUNCHED("AAB");
  OK(GROUP(send(comms[0], A) || sum(others[0], B) || send(comms[0], A)));
  LAUNCHED("AB");
}

static void joins_streams(void) {
  OK(GROUP(sum(comms[0], A) || sum(comms[0], B)));
  LAUNCHED("bAAb");
  OK(GROUP(send(comms[0], A) || sum(comms[0], B)));
  LAUNCHED("aBAb");
}

static void simulates(void) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  info.estimatedTime = 7;
  OK(ncclGroupStart() || GROUP(sum(comms[0], A)) || ncclGroupSimulateEnd(&info) || GROUP(0));
  EXPECT(info.estimatedTime < 0);
  LAUNCHED("");
}

static void copies_what_overlaps(void) {
  OK(ncclAllGather(data[0], data[0], 4, ncclInt, comms[0], A));
  LAUNCHED("A");
  OK(ncclAllGather(data[0] + 1, data[0], 4, ncclInt, comms[0], A));
  LAUNCHED("aA");
  // A copy follows the calls before it, which may write its source.
  OK(GROUP(ncclAllGather(data[0] + 1, data[0], 4, ncclInt, comms[0], A) ||
           ncclAllGather(data[0] + 17, data[0] + 16, 4, ncclInt, comms[0], A)));
  LAUNCHED("aAaA");
}

static void refuses(void) {
  int host;
  FAILS(GROUP(sum(comms[0], A) || ncclBcast(data[0], 1, ncclInt, 2, comms[0], A)), ncclInvalidArgument,
        "no rank 2");
  FAILS(GROUP(sum(comms[0], A) || ncclAllReduce(data[0], data[0], 1, ncclInt, ncclNumOps, comms[0], A)),
        ncclInvalidArgument, "unknown operator");
  FAILS(GROUP(ncclBcast(&host, 1, ncclInt, 0, comms[0], A) || sum(comms[0], A)), ncclInvalidArgument,
        "host pointer");
  LAUNCHED("");
  OK(state_of(comms[0]));

  FAILS(GROUP(sum(others[0], B) || sum(comms[0], A) || ncclBcast(&host, 1, ncclInt, 0, comms[0], A)),
        ncclInvalidUsage, "host pointer");
  LAUNCHED("BA");
  FAILS(state_of(comms[0]), ncclInvalidUsage, "ended halfway");
  OK(state_of(others[0]));
}

int main(void) {
  alarm(60);
  watch_launches();
  use_device(1);
  C = new_stream();
  OK(ncclMemAlloc((void**)&data[1], 512));
  use_device(0);
  A = new_stream(), B = new_stream();
  OK(ncclMemAlloc((void**)&data[0], 512) || ncclCommInitAll(comms, 2, NULL) ||
     ncclCommInitAll(others, 2, NULL));
  orders();
  joins_streams();
  simulates();
  copies_what_overlaps();
  refuses();
  for (int rank = 0; rank < 2; rank++) OK(ncclCommAbort(comms[rank]) || ncclCommDestroy(others[rank]));
  puts("passed");
}
