// What a kernel gets from Go, and the words that all headers use.
#pragma once

#include <ibchan/layout.h>

namespace ibchan {

using u32 = unsigned int;
using u64 = unsigned long long;

// Go fills in these three. Any thread may read or copy them, and none may change them. Only the fields named
// here are promised.

// One rank's communicator, from Comm.Handle in Go, until that is closed. Its shape is Go's channel.Geometry.
using Comm = ibchan_comm;  // Fields: rank, size, channels, depth, slot_bytes.

// Registered memory of which every rank has a part, from Window.Handle in Go, which owns that memory.
using Window = ibchan_window;  // Fields: bytes.

// All that ranks must agree on in a collective call, from Call.Fingerprint in Go.
using Fingerprint = ibchan_fingerprint;

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

// The thread's place in its warp. Blocks have one dimension.
__device__ inline int lane_id() { return threadIdx.x % kWarp; }

}  // namespace ibchan
