// The stages of a combine, apart from its hops.
#pragma once

#include "slots.cuh"
#include "values.cuh"

namespace ibchan::kernels {

// A lane adds this many words at a time.
constexpr int kSumWords = 4;
constexpr u32 kSumBytes = kSumWords * kWarp * kWordBytes;

// The warp adds the bytes [begin, end) of some lanes' rows, each times its lane's weight, in the lanes'
// order. dst may be one of the rows.
__device__ inline void add_rows(char* dst, u32 lanes, const char* row, float weight, u32 begin, u32 end) {
  for (u32 first = begin; first < end; first += kSumBytes) {
    constexpr u32 kStride = kWarp * kWordBytes;
    const u32 pos = first + lane_id() * kWordBytes;
    Values sums[kSumWords] = {};
#pragma unroll 1
    for (u32 left = lanes; left != 0; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const char* from = opaque(
          reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(row), lane)) + pos);
      const float factor = __shfl_sync(kAllLanes, weight, lane);
      uint4 words[kSumWords] = {};
#pragma unroll
      for (int i = 0; i < kSumWords; ++i) {
        if (pos + i * kStride < end) words[i] = load<uint4>(from + i * kStride, Cache::stream());
      }
#pragma unroll
      for (int i = 0; i < kSumWords; ++i) {
        const Values v = widen(words[i]);
#pragma unroll
        for (int j = 0; j < kWordValues; ++j) sums[i].at[j] += factor * v.at[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kSumWords; ++i) {
      if (pos + i * kStride < end) store(dst + pos + i * kStride, narrow(sums[i]), Cache::keep());
    }
  }
}

// Adds this rank's weighted results for each token, in the slot of the token's source.
__device__ inline void weigh(const Args& a) {
  const State state = *a.tables.state;
  const u32 bytes = a.shape.result_bytes;
  if (a.in_rows != state.capacity) {
    return abort(a.comm, "src has {} rows, and the latest dispatch had room for {}", a.in_rows,
                 state.capacity);
  }
  each_piece(
      a.comm.size, state.most_tokens, bytes, kSumBytes, [&](u32 source, u32 token, u32 begin, u32 end) {
        char* dst = row_at(a, state.bank ^ 1, {a.comm.rank, source}, token, bytes);
        const Routed mine = lane_row(a, source, token);
        const u32 lanes = __ballot_sync(kAllLanes, mine.row >= 0);
        if (lanes != 0)
          add_rows(dst, lanes, a.in + static_cast<u64>(max(mine.row, 0)) * bytes, mine.weight, begin, end);
      });
}

constexpr u32 kNoOrder = ~0u;

// Gives the first lanes the warp's distinct orders, from the least up, and the others kNoOrder.
__device__ inline u32 sort_distinct(u32 order) {
  u32 sorted = kNoOrder;
  for (int lane = 0;; ++lane) {
    const u32 least = __reduce_min_sync(kAllLanes, order);
    if (least == kNoOrder) return sorted;
    if (lane == lane_id()) sorted = least;
    if (order == least) order = kNoOrder;
  }
}

// Adds the terms that hold results for each token: those of a host's ranks, or those of the hosts.
__device__ inline void sum(const Args& a) {
  const State state = *a.tables.state;
  const u32 bytes = a.shape.result_bytes;
  const u32 tokens = a.sum.total ? route_of(a, a.comm.rank).tokens() : state.most_tokens;
  if (a.sum.total && a.out_rows != tokens) {
    return abort(a.comm, "dst has {} rows, and the latest dispatch had {} tokens", a.out_rows, tokens);
  }
  each_piece(a.sum.count, tokens, bytes, kSumBytes, [&](u32 i, u32 token, u32 begin, u32 end) {
    const u32 source = a.sum.sources[i];
    const Term* terms = a.sum.terms + i * a.comm.size;
    const int rank = rank_of(a.shape, route_of(a, source).lane_choice(token));
    const u32 order = sort_distinct(rank < 0 ? kNoOrder : terms[rank].order);
    const u32 lanes = __ballot_sync(kAllLanes, order != kNoOrder);
    const char* row = order == kNoOrder ? nullptr : row_at(a, state.bank, terms[order].place, token, bytes);
    char* dst = a.sum.total ? a.out + u64{token} * bytes
                            : row_at(a, state.bank, {a.comm.rank, a.sum.slots[i]}, token, bytes);
    if (a.sum.total || lanes != 0) add_rows(dst, lanes, row, 1, begin, end);
  });
}

}  // namespace ibchan::kernels
