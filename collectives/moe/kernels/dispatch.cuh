// The stages of a dispatch, apart from its hops.
#pragma once

#include "slots.cuh"
#include "values.cuh"

namespace ibchan::kernels {

extern __shared__ u32 dynamic_shared[];

__device__ inline u32 grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline u32 grid_threads() { return gridDim.x * blockDim.x; }

// These two fill in the choices, and return the number of tokens.

__device__ inline u32 route_by_experts(const Args& a, Choice* choices) {
  for (u32 i = grid_thread(); i < a.in_rows * a.shape.topk; i += grid_threads()) {
    const int expert = a.experts[i];
    if (expert < -1 || expert >= static_cast<int>(a.shape.experts)) {
      abort(a.comm, "token {} names expert {}, and there are {}", i / a.shape.topk, expert, a.shape.experts);
    }
    choices[i] = {expert, a.weights[i]};
  }
  return a.in_rows;
}

__device__ inline u32 route_by_counts(const Args& a, Choice* choices) {
  // This holds each rank's count, and then where its rows start.
  u32* firsts = dynamic_shared;
  for (u32 rank = threadIdx.x; rank < a.comm.size; rank += blockDim.x) firsts[rank] = a.send_counts[rank];
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 rows = 0;
    for (u32 rank = 0; rank < a.comm.size; ++rank) {
      const u32 count = firsts[rank], left = a.in_rows - rows;
      if (count > left) {
        abort(a.comm, "the count for rank {} is {}, and src has {} rows left", rank, static_cast<int>(count),
              left);
      }
      firsts[rank] = rows;
      rows += min(count, left);
    }
    firsts[a.comm.size] = rows;
  }
  __syncthreads();
  const u32 rows = firsts[a.comm.size];
  int rank = 0;
  for (u32 row = grid_thread(); row < rows; row += grid_threads()) {
    while (row >= firsts[rank + 1]) ++rank;
    choices[row] = {rank};
  }
  return rows;
}

// Writes the bytes [begin, end) of a token to its row, as e4m3 and scales.
__device__ inline void quantize_piece(const Shape& s, char* row, const char* token, u32 begin, u32 end) {
  constexpr int kWords = 4;
  for (u32 first = begin; first < end; first += kWords * kWarp * kWordBytes) {
    const auto position = [&](int i) { return first + (i * kWarp + lane_id()) * kWordBytes; };
    uint4 words[kWords] = {};
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (position(i) < end) words[i] = load<uint4>(token + position(i), Cache::stream());
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      float scale;
      const uint2 bytes = quantize(widen(words[i]), scale);
      const u32 value = position(i) / 2;
      if (position(i) >= end) continue;
      store(row + value, bytes, {});
      if (value % kScaleGroup == 0)
        store(row + s.value_bytes + value / kScaleGroup * sizeof scale, scale, {});
    }
  }
}

// Copies the input and its routing to the rank's own slot.
__device__ inline void stage(const Args& a) {
  const Shape& s = a.shape;
  const Head head = {s, slot_at(a, a.tables.state->bank ^ 1, a.tables.inputs[a.comm.rank])};
  const u32 tokens =
      a.kind == Kind::kAllToAll ? route_by_counts(a, head.choices()) : route_by_experts(a, head.choices());
  if (grid_thread() == 0) store(head.bytes, tokens, {});
  __syncwarp();
  char* rows = head.bytes + s.head_bytes;
  if (s.scales != 0) {
    each_piece(1, tokens, s.result_bytes, kCopyBytes, [&](u32, u64 token, u32 begin, u32 end) {
      quantize_piece(s, rows + token * s.row_bytes, a.in + token * s.result_bytes, begin, end);
    });
    return;
  }
  const u64 bytes = u64{tokens} * s.row_bytes;
  for (u64 pos = u64{kCopyBytes} * grid_warp(); pos < bytes; pos += u64{kCopyBytes} * grid_warps()) {
    warp_copy(rows + pos, Cache::keep(), a.in + pos, Cache::stream(), min(bytes - pos, u64{kCopyBytes}));
  }
}

// The block keeps a source's head, numbers its choices of each local expert, and leaves their counts in
// bases. Each warp takes a run of the choices, and counts them before it numbers them.
__device__ inline void number_choices(const Args& a, u32 source) {
  const Shape& s = a.shape;
  const Group block = Group::block();
  const Head theirs = {s, slot_at(a, a.tables.state->bank, a.tables.inputs[source])},
             head = route_of(a, source);
  const u32 tokens = theirs.tokens(), choices = tokens * s.topk;
  copy(block, head.bytes, theirs.bytes, head.used(tokens));
  for (u32 i = block.rank(); i < block.warps() * s.local_experts; i += block.size()) dynamic_shared[i] = 0;
  block.sync();

  const u32 run = divide_up(choices, block.size()) * kWarp;
  const u32 begin = block.warp() * run, end = min(begin + run, choices);
  u32* next = dynamic_shared + block.warp() * s.local_experts;
  // Several loads are in flight at once, since a warp would otherwise spend its time waiting for each.
  const auto each_choice = [&](auto work) {
    constexpr int kAtOnce = 8;
    for (u32 first = begin; first < end; first += kAtOnce * kWarp) {
      Choice loaded[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const u32 i = first + j * kWarp + lane_id();
        loaded[j] = i < end ? head.choice(i) : Choice{-1};
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) work(first + j * kWarp + lane_id(), local_expert(a, loaded[j]));
    }
  };
  each_choice([&](u32, int expert) {
    if (expert >= 0) atomicAdd(next + expert, 1);
  });
  block.sync();
  for (u32 expert = block.rank(); expert < s.local_experts; expert += block.size()) {
    u32 count = 0;
    for (int warp = 0; warp < block.warps(); ++warp) {
      u32& counter = dynamic_shared[warp * s.local_experts + expert];
      const u32 first = count;
      count += counter;
      counter = first;
    }
    a.tables.bases[source * s.local_experts + expert] = count;
  }
  block.sync();
  each_choice([&](u32 i, int expert) {
    const u32 same = __match_any_sync(kAllLanes, expert), before = __popc(same & ((1u << lane_id()) - 1));
    if (expert >= 0) a.tables.indexes[source * s.max_tokens * s.topk + i] = next[expert] + before;
    __syncwarp();  // Every lane has read its counter before one raises it,
    if (expert >= 0 && before == 0) next[expert] += __popc(same);
    __syncwarp();  // and that is done before the next read.
  });
  block.sync();
}

// One thread finds each local expert's first row from the counts, and whether they all fit.
__device__ inline bool place_experts(const Args& a, const u32* counts, u32* firsts) {
  const Shape& s = a.shape;
  const u32 each = a.out_rows / s.local_experts;
  u32 rows = 0;
  for (u32 expert = 0; expert < s.local_experts; ++expert) {
    if (!s.packed && counts[expert] > each) {
      abort(a.comm, "expert {} gets {} rows, and dst has room for {}", a.comm.rank * s.local_experts + expert,
            counts[expert], each);
      return false;
    }
    firsts[expert] = s.packed ? rows : expert * each;
    rows += counts[expert];
  }
  if (rows > a.out_rows)
    abort(a.comm, "rank {} gets {} rows, and dst has room for {}", a.comm.rank, rows, a.out_rows);
  return rows <= a.out_rows;
}

// The block turns the counts in bases into first rows, and gives the caller the counts.
__device__ inline void place_sources(const Args& a) {
  const Shape& s = a.shape;
  const Group block = Group::block();
  State& state = *a.tables.state;
  u32 *counts = dynamic_shared, *firsts = counts + s.local_experts;
  if (block.leader()) state.routed = 0, state.capacity = a.out_rows, state.most_tokens = 0;
  for (u32 expert = block.rank(); expert < s.local_experts; expert += block.size()) counts[expert] = 0;
  block.sync();
  for (u32 i = block.rank(); i < a.comm.size * s.local_experts; i += block.size()) {
    atomicAdd(counts + i % s.local_experts, __ldcg(a.tables.bases + i));
  }
  for (u32 source = block.rank(); source < a.comm.size; source += block.size()) {
    atomicMax(&state.most_tokens, route_of(a, source).tokens());
  }
  block.sync();
  if (!block.all(!block.leader() || place_experts(a, counts, firsts))) return;
  for (u32 expert = block.rank(); expert < s.local_experts; expert += block.size()) {
    if (a.kind == Kind::kDispatch) a.counts[expert] = counts[expert];
    u32 row = firsts[expert];
    for (u32 source = 0; source < a.comm.size; ++source) {
      u32* base = a.tables.bases + source * s.local_experts + expert;
      const u32 count = __ldcg(base);
      if (a.kind == Kind::kAllToAll) a.counts[source] = count;
      *base = row;
      row += count;
    }
  }
}

// Gives each choice of a local expert its row of the output.
__device__ inline void route(const Args& a) {
  for (u32 source = blockIdx.x; source < a.comm.size; source += gridDim.x) number_choices(a, source);
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // The block's counts before its arrival,
    last = atomicAdd(&a.tables.state->routed, 1) == gridDim.x - 1;
    __threadfence();  // and all arrivals before the last block reads the counts.
  }
  if (__syncthreads_or(last)) place_sources(a);
}

// Reads each token once, from wherever it lies on this host, and writes it to all its rows.
__device__ inline void gather(const Args& a) {
  __shared__ u32 all_targets[kBlockThreads];
  const Shape& s = a.shape;
  const State state = *a.tables.state;
  u32* targets = all_targets + (threadIdx.x - lane_id());
  // This is aligned only if every row is.
  const char* any_row = reinterpret_cast<char*>(reinterpret_cast<u64>(a.out) | s.value_bytes);
  each_piece(a.comm.size, state.most_tokens, s.value_bytes, kCopyBytes,
             [&](u32 source, u32 token, u32 begin, u32 end) {
               const char* from = row_at(a, state.bank, a.tables.inputs[source], token, s.row_bytes);
               const int row = lane_row(a, source, token).row;
               const u32 lanes = __ballot_sync(kAllLanes, row >= 0), count = __popc(lanes);
               if (count == 0) return;
               if (row >= 0) targets[__popc(lanes & ((1u << lane_id()) - 1))] = row;
               __syncwarp();
               warp_broadcast(from + begin, Cache::keep(), end - begin, any_row, [&](auto write) {
#pragma unroll 1
                 for (u32 i = 0; i < count; ++i)
                   write(a.out + u64{targets[i]} * s.value_bytes + begin, Cache::stream());
               });
               for (u32 group = lane_id(); begin == 0 && group < s.scales; group += kWarp) {
                 const float scale = load<float>(from + s.value_bytes + group * sizeof scale, {});
                 for (u32 i = 0; i < count; ++i) a.scales[u64{targets[i]} * s.scales + group] = scale;
               }
               __syncwarp();  // Every lane has read the targets before the next piece's replace them.
             });
}

}  // namespace ibchan::kernels
