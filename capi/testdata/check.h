// What the test programs share. They know only NCCL's and CUDA's own headers.
#include <cuda.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                                   \
  if (!(condition)) {                                                                                       \
    printf("%s:%d: %s is false; last error: %s\n", __FILE__, __LINE__, #condition, ncclGetLastError(NULL)); \
    exit(1);                                                                                                \
  }
#define OK(call) EXPECT((call) == 0)
#define FAILS(call, result, text) EXPECT((call) == (result) && strstr(ncclGetLastError(NULL), text))

static void use_device(int ordinal) {
  CUcontext context;
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, ordinal));
  OK(cuCtxPushCurrent(context));
}

static CUstream new_stream(void) {
  CUstream stream;
  OK(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -1));  // The stand-in copies on no other.
  return stream;
}
