// The part of NVRTC's ABI that this package uses. nvrtc_abi_test.go compares it with nvrtc.h.
#ifndef IBCHAN_GPU_NVRTC_ABI_H_
#define IBCHAN_GPU_NVRTC_ABI_H_

#include <stddef.h>

// X(result, name, parameters)
// clang-format off
#define NVRTC_CALLS(X) \
  X(nvrtcResult, nvrtcCompileProgram, (nvrtcProgram, int, const char* const*)) \
  X(nvrtcResult, nvrtcCreateProgram, (nvrtcProgram*, const char*, const char*, int, const char* const*, \
                                      const char* const*)) \
  X(nvrtcResult, nvrtcDestroyProgram, (nvrtcProgram*)) \
  X(nvrtcResult, nvrtcGetCUBIN, (nvrtcProgram, char*)) \
  X(nvrtcResult, nvrtcGetCUBINSize, (nvrtcProgram, size_t*)) \
  X(const char*, nvrtcGetErrorString, (nvrtcResult)) \
  X(nvrtcResult, nvrtcGetProgramLog, (nvrtcProgram, char*)) \
  X(nvrtcResult, nvrtcGetProgramLogSize, (nvrtcProgram, size_t*)) \
  X(nvrtcResult, nvrtcVersion, (int*, int*))
// clang-format on

// The test takes the calls above with the types of nvrtc.h.
#ifndef __NVRTC_H__
typedef struct _nvrtcProgram* nvrtcProgram;
typedef int nvrtcResult;  // an enumeration in nvrtc.h

enum {
  NVRTC_SUCCESS = 0,
  NVRTC_ERROR_OUT_OF_MEMORY = 1,
};
#endif

#endif  // IBCHAN_GPU_NVRTC_ABI_H_
