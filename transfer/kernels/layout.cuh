// Code generated from the Go declarations in transfer, which explain each field. DO NOT EDIT.
#pragma once

#include <stddef.h>

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {


struct alignas(32) Run {
  unsigned long long dst;
  unsigned long long src;
  unsigned long long bytes;
};

struct Hold {
  unsigned long long released;
};

static_assert(sizeof(Run) == 32, "size");
static_assert(offsetof(Run, src) == 8, "offset");
static_assert(offsetof(Run, bytes) == 16, "offset");
static_assert(sizeof(Hold) == 8, "size");

}  // namespace ibchan::kernels
