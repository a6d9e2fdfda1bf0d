// What compiler_cgo.go calls.
#ifndef IBCHAN_GPU_COMPILER_H_
#define IBCHAN_GPU_COMPILER_H_

#include <stdbool.h>
#include <stddef.h>

typedef struct {
  int major, minor;
  const char* path;  // where the loader found it
} ibrtc_library;

// The caller frees log and cubin, either of which may be null.
typedef struct {
  const char* failure;  // NVRTC's name for the first error, or null
  char *log, *cubin;
  size_t cubin_size;
} ibrtc_output;

// Opens NVRTC and finds every entry point, or says why it could not.
bool ibrtc_open(const char* path, ibrtc_library* library, char* why, size_t why_size);

ibrtc_output ibrtc_compile(const char* name, const char* source, int headers, const char* const* header_names,
                           const char* const* header_texts, int flags, const char* const* flag_texts);

#endif  // IBCHAN_GPU_COMPILER_H_
