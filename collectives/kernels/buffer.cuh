// A caller's buffer, and where it lies in its window if it is registered. Mirrors gpuBuffer in Go.
#pragma once

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

struct Buffer {
  char* data;
  Window window;
  u64 offset;
};

}  // namespace ibchan::kernels
