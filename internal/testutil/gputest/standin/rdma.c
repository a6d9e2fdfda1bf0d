// The calls that serve a NIC.
#include <sys/mman.h>
#include <unistd.h>

#include "standin.h"

static atomic_long flushes;

// Not part of CUDA.
int standin_flushes(void) { return flushes; }

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  REQUIRE_CONTEXT;
  REQUIRE(standin_offers("flush"), NOT_SUPPORTED);
  REQUIRE(target == 0 && scope == 100, INVALID_VALUE);  // the current context, for the owner
  flushes++;
  return 0;
}

// A dma-buf is a file with a copy of the range, which shows a test what was asked for.
int cuMemGetHandleForAddressRange(int* fd, const char* p, size_t n, int type, uint64_t flags) {
  REQUIRE_CONTEXT;
  REQUIRE(standin_offers("dma-buf"), NOT_SUPPORTED);
  REQUIRE(type == 1 && !flags && n > 0 && ((uintptr_t)p | n) % getpagesize() == 0, INVALID_VALUE);
  REQUIRE(standin_exportable(p, n), INVALID_VALUE);
  REQUIRE((*fd = memfd_create("stand-in dma-buf", 0)) >= 0, OUT_OF_MEMORY);
  if (write(*fd, p, n) == (ssize_t)n) return 0;
  close(*fd);
  return OUT_OF_MEMORY;
}
