// Adds the residual to a block's tokens and normalizes them. The host's twin is in host.go, and shape.go
// states the order of addition that both keep.
#pragma once

#include "word.cuh"

namespace ibchan::kernels {

constexpr u32 kRowBytes = kWarp * sizeof(uint4);
static_assert(kWarpThreads == kWarp && kWordBytes == sizeof(uint4));

// What a thread has of a piece: a word of each of its warp's rows.
using Words = uint4[kRows];

// The block's tokens lie end to end.
__device__ inline u64 block_offset(const Args& args) {
  return u64{blockIdx.x * args.block_tokens} * args.token_bytes;
}

__device__ inline u32 block_tokens(const Args& args) {
  return min(args.tokens - blockIdx.x * args.block_tokens, args.block_tokens);
}

// A worker thread's place in its block's tokens. The workers take a token a piece at a time.
class Piece {
 public:
  __device__ explicit Piece(const Args& args)
      : args_(args), offset_(first_offset()), token_(block_offset(args)), tokens_left_(block_tokens(args)) {}

  __device__ bool exists() const { return tokens_left_ != 0; }
  __device__ bool is_first() const { return offset_ < args_.piece_bytes; }

  // Returns false if that has ended a token.
  __device__ bool next() {
    offset_ += args_.piece_bytes;
    if (offset_ < args_.padded_bytes) return true;
    offset_ -= args_.padded_bytes;
    token_ += args_.token_bytes;
    --tokens_left_;
    return false;
  }

  // Where a word lies in its token.
  __device__ u32 offset(int row) const { return offset_ + row * kRowBytes; }

  // A word beyond the end of its token is loaded as zero, and is not stored.

  __device__ void load_weights(Words& words) const { load_from(args_.weight, Cache::keep(), words); }

  __device__ void load(const char* buffer, Words& words) const {
    load_from(buffer + token_, Cache::stream(), words);
  }

  // Outputs that stayed in L2 would push the packets out, which makes a long call a fifth slower.
  __device__ void store(char* buffer, const Words& words) const {
    char* to = opaque(buffer + token_ + offset_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (offset(row) < args_.token_bytes) ibchan::store(to + row * kRowBytes, words[row], Cache::stream());
    }
  }

 private:
  __device__ static u32 first_offset() {
    return threadIdx.x / kWarp * kRows * kRowBytes + lane_id() * kWordBytes;
  }

  __device__ void load_from(const char* token, Cache cache, Words& words) const {
    const char* from = opaque(token + offset_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      words[row] = {};
      if (offset(row) < args_.token_bytes) words[row] = ibchan::load<uint4>(from + row * kRowBytes, cache);
    }
  }

  const Args& args_;
  u32 offset_;
  u64 token_;
  u32 tokens_left_;
};

// Adds up the values of kLanes lanes by halves, and gives each the sum.
template <int kLanes>
__device__ inline float sum_of_lanes(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance != 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

// The block's first args.workers warps call this. For each piece in turn it calls sum(piece, words), which
// gives the sum of the ranks' inputs, or false once the communicator has failed.
template <class Element, class Sum>
__device__ inline void normalize(const Args& args, Sum& sum) {
  // A token waits here for its norm. Each thread reads only what it has written.
  extern __shared__ __align__(16) char held[];
  // Tokens take the two in turn, so that one barrier for each is enough.
  __shared__ float warp_squares[2][kMostWorkers];
  const Group workers(0, args.workers * kWarp, 1);
  const auto held_word = [&](const Piece& p, int row) {
    return reinterpret_cast<uint4*>(held + p.offset(row));
  };

  Piece in(args), out(args);
  Words first_weights;
  if (!in.exists()) return;
  in.load_weights(first_weights);
#pragma unroll 1
  for (u32 turn = 0; in.exists(); turn ^= 1) {
    float squares = 0;
    bool ok;
#pragma unroll 1
    do {
      Words residual, words;
      in.load(args.residual, residual);
      ok = sum(in, words);
      if (!ok) break;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        *held_word(in, row) = words[row] = add_words<Element>(words[row], residual[row]);
        const Wide<Element> wide(words[row]);
#pragma unroll
        for (float x : wide.x) squares += x * x;
      }
      in.store(args.residual_out, words);
    } while (in.next());

    squares = sum_of_lanes<kWarp>(squares);
    if (lane_id() == 0) warp_squares[turn][workers.warp()] = squares;
    if (!workers.all(ok)) return;  // Every warp's store before the loads below.
    const u32 warp = lane_id() % kMostWorkers;
    squares = sum_of_lanes<kMostWorkers>(warp < args.workers ? warp_squares[turn][warp] : 0);
    const float scale = __frcp_rn(__fsqrt_rn(__fdiv_rn(squares, args.hidden) + args.epsilon));

#pragma unroll 1
    do {
      Words weights, words;
      memcpy(weights, first_weights, sizeof weights);
      if (!out.is_first()) out.load_weights(weights);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Wide<Element> wide(*held_word(out, row));
        const Wide<Element> weight(weights[row]);
#pragma unroll
        for (int i = 0; i < wide.kCount; ++i) wide.x[i] = wide.x[i] * scale * weight.x[i];
        words[row] = wide.narrow();
      }
      out.store(args.dst, words);
    } while (out.next());
  }
}

}  // namespace ibchan::kernels
