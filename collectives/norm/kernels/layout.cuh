// Code generated from the Go declarations in collectives/norm, which explain each field. DO NOT EDIT.
#pragma once

#include <stddef.h>

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

constexpr int kLLRanks = 8;
constexpr int kCountsBytes = 128;
constexpr int kDisplacedBytes = 128;
constexpr int kOneShotDepth = 4;
constexpr int kTwoShotDepth = 2;
constexpr int kWarpThreads = 32;
constexpr int kWordBytes = 16;
constexpr int kRows = 2;
constexpr int kMostWorkers = 16;

struct Args {
  Comm comm;
  Fingerprint call;
  Window window;
  char* dst;
  char* residual_out;
  const char* src;
  const char* residual;
  const char* weight;
  unsigned int tokens;
  unsigned int block_tokens;
  unsigned int token_bytes;
  unsigned int pieces;
  unsigned int workers;
  unsigned int piece_bytes;
  unsigned int padded_bytes;
  unsigned int block_window_bytes;
  float hidden;
  float epsilon;
  bool roomy;
};

static_assert(sizeof(Args) == 240, "size");
static_assert(offsetof(Args, call) == 64, "offset");
static_assert(offsetof(Args, window) == 120, "offset");
static_assert(offsetof(Args, dst) == 152, "offset");
static_assert(offsetof(Args, residual_out) == 160, "offset");
static_assert(offsetof(Args, src) == 168, "offset");
static_assert(offsetof(Args, residual) == 176, "offset");
static_assert(offsetof(Args, weight) == 184, "offset");
static_assert(offsetof(Args, tokens) == 192, "offset");
static_assert(offsetof(Args, block_tokens) == 196, "offset");
static_assert(offsetof(Args, token_bytes) == 200, "offset");
static_assert(offsetof(Args, pieces) == 204, "offset");
static_assert(offsetof(Args, workers) == 208, "offset");
static_assert(offsetof(Args, piece_bytes) == 212, "offset");
static_assert(offsetof(Args, padded_bytes) == 216, "offset");
static_assert(offsetof(Args, block_window_bytes) == 220, "offset");
static_assert(offsetof(Args, hidden) == 224, "offset");
static_assert(offsetof(Args, epsilon) == 228, "offset");
static_assert(offsetof(Args, roomy) == 232, "offset");

}  // namespace ibchan::kernels
