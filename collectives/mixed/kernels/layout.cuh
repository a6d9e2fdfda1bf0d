// Code generated from the Go declarations in collectives/mixed, which explain each field. DO NOT EDIT.
#pragma once

#include <stddef.h>

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

constexpr int kWorkers = 16;
constexpr int kThreads = 608;
constexpr int kPieceElements = 1024;
constexpr int kOctet = 8;
constexpr int kLargestBFloat16 = 2139029504;
constexpr int kQuietNaN = 2147483647;
constexpr int kMaxEnds = 32;

struct Pass {
  unsigned int steps;
  unsigned int lag;
};

enum class Action : unsigned int {
  kSeparate = 1,
  kReadSrc = 2,
  kReadDst = 4,
  kWriteDst = 8,
  kDivide = 16,
  kRoundInput = 32,
  kRoundPartial = 64,
  kRoundResult = 128,
  kReceiveFloat32 = 256,
  kSendFloat32 = 512,
};

struct Args {
  Comm comm;
  Fingerprint call;
  char* dst;
  const char* src;
  const unsigned long long* seed_source;
  unsigned long long seed;
  unsigned long long count;
  unsigned long long shard;
  const char* steps;
  Pass passes[2];
  const unsigned int* peers;
  unsigned int peer_count;
  unsigned int tile;
  Action skips;
  bool gathers;
  bool narrow_src;
  bool stochastic;
};

struct Step {
  unsigned int lag;
  Action does;
  unsigned int ends;
  unsigned int receives;
  unsigned int before;
  unsigned int peers[32];
  unsigned int shards[32];
};

static_assert(sizeof(Pass) == 8, "size");
static_assert(offsetof(Pass, lag) == 4, "offset");
static_assert(sizeof(Args) == 216, "size");
static_assert(offsetof(Args, call) == 64, "offset");
static_assert(offsetof(Args, dst) == 120, "offset");
static_assert(offsetof(Args, src) == 128, "offset");
static_assert(offsetof(Args, seed_source) == 136, "offset");
static_assert(offsetof(Args, seed) == 144, "offset");
static_assert(offsetof(Args, count) == 152, "offset");
static_assert(offsetof(Args, shard) == 160, "offset");
static_assert(offsetof(Args, steps) == 168, "offset");
static_assert(offsetof(Args, passes) == 176, "offset");
static_assert(offsetof(Args, peers) == 192, "offset");
static_assert(offsetof(Args, peer_count) == 200, "offset");
static_assert(offsetof(Args, tile) == 204, "offset");
static_assert(offsetof(Args, skips) == 208, "offset");
static_assert(offsetof(Args, gathers) == 212, "offset");
static_assert(offsetof(Args, narrow_src) == 213, "offset");
static_assert(offsetof(Args, stochastic) == 214, "offset");
static_assert(sizeof(Step) == 276, "size");
static_assert(offsetof(Step, does) == 4, "offset");
static_assert(offsetof(Step, ends) == 8, "offset");
static_assert(offsetof(Step, receives) == 12, "offset");
static_assert(offsetof(Step, before) == 16, "offset");
static_assert(offsetof(Step, peers) == 20, "offset");
static_assert(offsetof(Step, shards) == 148, "offset");

}  // namespace ibchan::kernels
