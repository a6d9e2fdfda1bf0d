// What the collectives' kernels share, and what Go takes for granted of the device API.
#pragma once

#include "layout.cuh"

namespace ibchan::kernels {

static_assert(kWarpThreads == kWarp && kPieceBytes == kCopyBytes && kControlWarps == Pipeline::kControlWarps);

constexpr int kCacheLine = 128;

// Begins the definition of a kernel, which has its multiprocessor's registers to itself.
#define IBCHAN_KERNEL(name, threads, Args) \
  extern "C" __global__ __launch_bounds__(threads, 1) void name(const __grid_constant__ Args args)

// Reports whether the ranks have all offered their buffers for this call: see offer.cuh.
__device__ inline bool all_offered(const Offers* offers) {
  return offers != nullptr && __ldcg(reinterpret_cast<const char*>(&offers->complete)) != 0;
}

// Deals out a tile to the workers in pieces, and calls f(pos, bytes) on this warp's pieces.
template <class F>
__device__ inline void each_piece(Worker& worker, u32 bytes, F f) {
  worker.each((bytes + kCopyBytes - 1) / kCopyBytes,
              [&](u32 piece) { f(piece * kCopyBytes, min(bytes - piece * kCopyBytes, kCopyBytes)); });
}

}  // namespace ibchan::kernels
