// Go cannot call through a function pointer, so NVRTC is called from C.
#pragma once

#include <dlfcn.h>
#include <stdlib.h>

#include "nvrtc_abi.h"

#define POINTER(result, name, parameters) result(*name) parameters;

typedef struct {
  NVRTC_CALLS(POINTER)
} ibrtc_library;

// The caller frees log and cubin, either of which may be null.
typedef struct {
  const char* failure;  // NVRTC's name for the first error, or null
  char *log, *cubin;
  size_t cubin_size;
} ibrtc_output;

// Returns where the loader found the library.
static inline const char* ibrtc_describe(const ibrtc_library* rtc, int* major, int* minor) {
  rtc->nvrtcVersion(major, minor);  // It fails only for a null pointer.
  Dl_info info;
  return dladdr(rtc->nvrtcVersion, &info) ? info.dli_fname : "";
}

// Copies the log or the cubin out of a program.
static inline nvrtcResult fetch(nvrtcProgram program, nvrtcResult (*measure)(nvrtcProgram, size_t*),
                                nvrtcResult (*get)(nvrtcProgram, char*), char** bytes, size_t* size) {
  nvrtcResult code = measure(program, size);
  if (code != NVRTC_SUCCESS || *size == 0) return code;
  *bytes = calloc(*size + 1, 1);
  return *bytes ? get(program, *bytes) : NVRTC_ERROR_OUT_OF_MEMORY;
}

static inline ibrtc_output ibrtc_compile(const ibrtc_library* rtc, const char* name, const char* source,
                                         int headers, const char* const* header_names,
                                         const char* const* header_texts, int flags,
                                         const char* const* flag_texts) {
  ibrtc_output out = {0};
  nvrtcProgram program;
  nvrtcResult code = rtc->nvrtcCreateProgram(&program, source, name, headers, header_texts, header_names);
  if (code == NVRTC_SUCCESS) {
    size_t log_size = 0;
    code = rtc->nvrtcCompileProgram(program, flags, flag_texts);
    fetch(program, rtc->nvrtcGetProgramLogSize, rtc->nvrtcGetProgramLog, &out.log, &log_size);
    if (code == NVRTC_SUCCESS)
      code = fetch(program, rtc->nvrtcGetCUBINSize, rtc->nvrtcGetCUBIN, &out.cubin, &out.cubin_size);
    rtc->nvrtcDestroyProgram(&program);
  }
  if (code != NVRTC_SUCCESS) out.failure = rtc->nvrtcGetErrorString(code);
  return out;
}
