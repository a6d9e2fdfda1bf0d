// What all stages share: the slots of the windows, and the division of rows among warps.
#pragma once

#include "layout.cuh"

namespace ibchan::kernels {

// All threads of a block get the same answer: whether the communicator still works.
__device__ inline bool start(const Args& a) {
  enter(a.comm);
  return __syncthreads_and(threadIdx.x != 0 || !failed(a.comm));
}

// The host refuses halves that are out of turn, but does not see the order in which graphs are replayed.
__device__ inline bool may_begin(const Args& a) {
  if (a.tables.state->open == Kind::kNone) return true;
  abort(a.comm, "a graph has sent again before the last send was received");
  return false;
}

// Returns where a slot lies in its window.
__device__ inline u64 slot_offset(const Shape& s, u32 bank, u32 slot) {
  const u32 index =
      slot < s.near_slots ? bank * s.near_slots + slot : bank * s.far_slots + slot - s.near_slots;
  return index * s.slot_bytes;
}

__device__ inline char* slot_at(const Args& a, u32 bank, Place p) {
  const Window& window = p.slot < a.shape.near_slots ? a.near : a.far;
  return mapped_data(a.comm, window, p.rank) + slot_offset(a.shape, bank, p.slot);
}

__device__ inline char* row_at(const Args& a, u32 bank, Place p, u32 token, u32 bytes) {
  return slot_at(a, bank, p) + a.shape.head_bytes + u64{token} * bytes;
}

// The head of a slot, or the copy of one. Others may have written it, so its loads bypass L1 and are bounded.
struct Head {
  const Shape& shape;
  char* bytes;

  __device__ u32 tokens() const { return min(load<u32>(bytes, {}), shape.max_tokens); }
  __device__ Choice* choices() const { return reinterpret_cast<Choice*>(bytes + kChoicesOffset); }
  __device__ u64 used(u32 tokens) const { return kChoicesOffset + u64{tokens} * shape.topk * kChoiceBytes; }

  __device__ Choice choice(u32 i) const {
    const int2 words = load<int2>(reinterpret_cast<char*>(choices() + i), {});
    return {words.x, __int_as_float(words.y)};
  }

  // Lane k gets a token's k'th choice. Other lanes, and all if there is no such token, get no expert.
  __device__ Choice lane_choice(u32 token) const {
    const Choice c = lane_id() < shape.topk ? choice(token * shape.topk + lane_id()) : Choice{-1};
    return token < tokens() ? c : Choice{-1};
  }
};

__device__ inline Head route_of(const Args& a, u32 source) {
  return {a.shape, a.tables.routes + source * a.shape.head_bytes};
}

// Returns the rank of a choice's expert, or -1.
__device__ inline int rank_of(const Shape& s, Choice c) {
  return static_cast<u32>(c.expert) < s.experts ? static_cast<int>(c.expert / s.local_experts) : -1;
}

// Returns the number of a choice's expert among this rank's, or -1.
__device__ inline int local_expert(const Args& a, Choice c) {
  const u32 expert = c.expert - a.comm.rank * a.shape.local_experts;
  return static_cast<u32>(c.expert) < a.shape.experts && expert < a.shape.local_experts
             ? static_cast<int>(expert)
             : -1;
}

// A lane's choice of a token, and the row of the dispatch's output that it has, or -1.
struct Routed {
  int row;
  float weight;
};

__device__ inline Routed lane_row(const Args& a, u32 source, u32 token) {
  const Shape& s = a.shape;
  const u32 index =
      lane_id() < s.topk ? a.tables.indexes[(source * s.max_tokens + token) * s.topk + lane_id()] : 0;
  const Choice c = route_of(a, source).lane_choice(token);
  const int expert = local_expert(a, c);
  if (expert < 0) return {-1};
  return {static_cast<int>(a.tables.bases[source * s.local_experts + expert] + index), c.weight};
}

__device__ inline u32 grid_warp() { return (blockIdx.x * blockDim.x + threadIdx.x) / kWarp; }
__device__ inline u32 grid_warps() { return gridDim.x * blockDim.x / kWarp; }
__device__ inline u32 divide_up(u32 n, u32 unit) { return (n + unit - 1) / unit; }

// Has some warp call work(source, token, begin, end) for every byte of every row. Rows are cut, at multiples
// of unit, only if there are too few to keep all warps busy.
template <class Work>
__device__ inline void each_piece(u32 sources, u32 tokens, u32 row_bytes, u32 unit, Work work) {
  constexpr u32 kPiecesPerWarp = 8;
  const u32 rows = sources * tokens;
  if (rows == 0) return;
  const u32 units = divide_up(row_bytes, unit);
  const u32 bytes = divide_up(units, divide_up(kPiecesPerWarp * grid_warps(), rows)) * unit;
  const u32 pieces = rows * divide_up(row_bytes, bytes);
  for (u32 i = grid_warp(); i < pieces; i += grid_warps()) {
    const u32 row = i % rows, token = row / sources, begin = i / rows * bytes;
    // Neighbouring warps read from different peers. The hash keeps a warp from always getting the same one.
    const u32 source = (row + (token * 0x9e3779b1 >> 16)) % sources;
    work(source, token, begin, min(begin + bytes, row_bytes));
  }
}

}  // namespace ibchan::kernels
