// Code generated from the Go declarations in collectives/moe, which explain each field. DO NOT EDIT.
#pragma once

#include <stddef.h>

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

constexpr int kStepBegin = 1;
constexpr int kStepSend = 2;
constexpr int kStepAgree = 4;
constexpr int kStepWait = 8;
constexpr int kStepEnd = 16;
constexpr int kScaleGroup = 128;
constexpr int kBlockThreads = 256;
constexpr int kRouteThreads = 512;
constexpr int kChoicesOffset = 16;
constexpr int kChoiceBytes = 8;
constexpr int kWordBytes = 16;

enum class Kind : unsigned int {
  kNone = 0,
  kDispatch = 1,
  kCombine = 2,
  kAllToAll = 3,
};

struct State {
  unsigned int bank;
  Kind open;
  unsigned int routed;
  unsigned int capacity;
  unsigned int most_tokens;
};

struct Tables {
  State* state;
  char* routes;
  u32* indexes;
  u32* bases;
  const struct Place* inputs;
  const u32* hosts;
  const u32* peers;
  const u32* flushed;
  unsigned int peer_count;
  unsigned int flushed_count;
};

struct Hop {
  const struct Send* sends;
  const struct Put* puts;
  const u32* waits;
  unsigned int send_count;
  unsigned int wait_count;
  bool across;
};

struct Summation {
  const u32* sources;
  const u32* slots;
  const struct Term* terms;
  unsigned int count;
  bool total;
};

struct Shape {
  unsigned long long head_bytes;
  unsigned long long slot_bytes;
  unsigned int near_slots;
  unsigned int far_slots;
  unsigned int experts;
  unsigned int local_experts;
  unsigned int topk;
  unsigned int max_tokens;
  unsigned int row_bytes;
  unsigned int value_bytes;
  unsigned int scales;
  unsigned int result_bytes;
  bool packed;
};

struct Args {
  Comm comm;
  Window near;
  Window far;
  Fingerprint call;
  Shape shape;
  Tables tables;
  Hop hop;
  Summation sum;
  char* in;
  char* out;
  const int* experts;
  const int* send_counts;
  const float* weights;
  float* scales;
  int* counts;
  unsigned int in_rows;
  unsigned int out_rows;
  Kind kind;
  unsigned int channel;
  unsigned int steps;
};

struct alignas(8) Choice {
  int expert;
  float weight;
};

struct Place {
  unsigned int rank;
  unsigned int slot;
};

struct Send {
  unsigned int peer;
  unsigned int first;
  unsigned int end;
};

struct Put {
  unsigned int source;
  unsigned int from;
  unsigned int to;
};

struct Term {
  int order;
  Place place;
};

static_assert(sizeof(State) == 20, "size");
static_assert(offsetof(State, open) == 4, "offset");
static_assert(offsetof(State, routed) == 8, "offset");
static_assert(offsetof(State, capacity) == 12, "offset");
static_assert(offsetof(State, most_tokens) == 16, "offset");
static_assert(sizeof(Tables) == 72, "size");
static_assert(offsetof(Tables, routes) == 8, "offset");
static_assert(offsetof(Tables, indexes) == 16, "offset");
static_assert(offsetof(Tables, bases) == 24, "offset");
static_assert(offsetof(Tables, inputs) == 32, "offset");
static_assert(offsetof(Tables, hosts) == 40, "offset");
static_assert(offsetof(Tables, peers) == 48, "offset");
static_assert(offsetof(Tables, flushed) == 56, "offset");
static_assert(offsetof(Tables, peer_count) == 64, "offset");
static_assert(offsetof(Tables, flushed_count) == 68, "offset");
static_assert(sizeof(Hop) == 40, "size");
static_assert(offsetof(Hop, puts) == 8, "offset");
static_assert(offsetof(Hop, waits) == 16, "offset");
static_assert(offsetof(Hop, send_count) == 24, "offset");
static_assert(offsetof(Hop, wait_count) == 28, "offset");
static_assert(offsetof(Hop, across) == 32, "offset");
static_assert(sizeof(Summation) == 32, "size");
static_assert(offsetof(Summation, slots) == 8, "offset");
static_assert(offsetof(Summation, terms) == 16, "offset");
static_assert(offsetof(Summation, count) == 24, "offset");
static_assert(offsetof(Summation, total) == 28, "offset");
static_assert(sizeof(Shape) == 64, "size");
static_assert(offsetof(Shape, slot_bytes) == 8, "offset");
static_assert(offsetof(Shape, near_slots) == 16, "offset");
static_assert(offsetof(Shape, far_slots) == 20, "offset");
static_assert(offsetof(Shape, experts) == 24, "offset");
static_assert(offsetof(Shape, local_experts) == 28, "offset");
static_assert(offsetof(Shape, topk) == 32, "offset");
static_assert(offsetof(Shape, max_tokens) == 36, "offset");
static_assert(offsetof(Shape, row_bytes) == 40, "offset");
static_assert(offsetof(Shape, value_bytes) == 44, "offset");
static_assert(offsetof(Shape, scales) == 48, "offset");
static_assert(offsetof(Shape, result_bytes) == 52, "offset");
static_assert(offsetof(Shape, packed) == 56, "offset");
static_assert(sizeof(Args) == 472, "size");
static_assert(offsetof(Args, near) == 64, "offset");
static_assert(offsetof(Args, far) == 96, "offset");
static_assert(offsetof(Args, call) == 128, "offset");
static_assert(offsetof(Args, shape) == 184, "offset");
static_assert(offsetof(Args, tables) == 248, "offset");
static_assert(offsetof(Args, hop) == 320, "offset");
static_assert(offsetof(Args, sum) == 360, "offset");
static_assert(offsetof(Args, in) == 392, "offset");
static_assert(offsetof(Args, out) == 400, "offset");
static_assert(offsetof(Args, experts) == 408, "offset");
static_assert(offsetof(Args, send_counts) == 416, "offset");
static_assert(offsetof(Args, weights) == 424, "offset");
static_assert(offsetof(Args, scales) == 432, "offset");
static_assert(offsetof(Args, counts) == 440, "offset");
static_assert(offsetof(Args, in_rows) == 448, "offset");
static_assert(offsetof(Args, out_rows) == 452, "offset");
static_assert(offsetof(Args, kind) == 456, "offset");
static_assert(offsetof(Args, channel) == 460, "offset");
static_assert(offsetof(Args, steps) == 464, "offset");
static_assert(sizeof(Choice) == 8, "size");
static_assert(offsetof(Choice, weight) == 4, "offset");
static_assert(sizeof(Place) == 8, "size");
static_assert(offsetof(Place, slot) == 4, "offset");
static_assert(sizeof(Send) == 12, "size");
static_assert(offsetof(Send, first) == 4, "offset");
static_assert(offsetof(Send, end) == 8, "offset");
static_assert(sizeof(Put) == 12, "size");
static_assert(offsetof(Put, from) == 4, "offset");
static_assert(offsetof(Put, to) == 8, "offset");
static_assert(sizeof(Term) == 12, "size");
static_assert(offsetof(Term, place) == 4, "offset");

}  // namespace ibchan::kernels
