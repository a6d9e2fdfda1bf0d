// Binds the driver's entry points, and names its calls and errors.
#include <string.h>

#include "scope.h"

// The members of cu under the names of their symbols, for package dl to fill.
#define SYMBOL(name, suffix, parameters) CUresult(*name##suffix) parameters;
typedef struct {
  CUDA_CALLS(SYMBOL)
} ibgpu_symbols;

static void ibgpu_bind(const ibgpu_symbols* symbols) { memcpy(&cu, symbols, sizeof cu); }

#define NAME(name, suffix, parameters) #name,
static const char* ibgpu_call_name(int call) { return (const char*[]){CUDA_CALLS(NAME)}[call]; }

static const char* ibgpu_error_name(CUresult code) {
  const char* s = NULL;
  return cu.cuGetErrorName(code, &s) == CUDA_SUCCESS ? s : NULL;
}

static const char* ibgpu_error_text(CUresult code) {
  const char* s = NULL;
  return cu.cuGetErrorString(code, &s) == CUDA_SUCCESS ? s : NULL;
}
