// Code generated from the Go declarations in collectives, which explain each field. DO NOT EDIT.
#pragma once

#include <stddef.h>

#include <ibchan/ibchan.cuh>

namespace ibchan::kernels {

constexpr int kWarpThreads = 32;
constexpr int kControlWarps = 2;
constexpr int kPieceBytes = 4096;
constexpr int kStagingBytes = 12288;
constexpr int kDirectWorkers = 8;
constexpr int kDirectThreads = 640;
constexpr int kPacketBytes = 512;
constexpr int kLLWorkers = 16;
constexpr int kLLPassBytes = 8192;
constexpr int kLLStageBytes = 528;
constexpr int kExecutorWarps = 20;
constexpr int kGroupBytes = 21504;
constexpr int kFlowThreads = 128;
constexpr int kTransferWarps = 16;
constexpr int kTransferThreads = 512;
constexpr int kTransferGroups = 15;
constexpr int kPositionBytes = 16;
constexpr int kZeroCopyWorkers = 16;
constexpr int kMaxGroups = 4;
constexpr int kWholeExtent = -1;
constexpr int kCachedInstructions = 16;
constexpr int kCachedLanes = 64;
constexpr int kFewBlocks = 8;
constexpr int kBlockBytes = 16384;
constexpr int kFlowUp = 0;
constexpr int kFlowAcross = 1;
constexpr int kFlowDown = 2;
constexpr int kRelayFlows = 3;
constexpr int kHeaderBytes = 16;

enum class Op : unsigned char {
  kSum = 1,
  kProd = 2,
  kMin = 3,
  kMax = 4,
  kAvg = 5,
};

enum class ScalarKind : unsigned char {
  kNoScalar = 0,
  kImmediate = 1,
  kInMemory = 2,
};

struct Scalar {
  unsigned long long value;
  ScalarKind kind;
};

struct DirectArgs {
  Comm comm;
  Fingerprint call;
  char* dst;
  const char* src;
  const struct Offers* offers;
  unsigned long long shard_bytes;
  unsigned int tile_bytes;
  Op op;
  Scalar scalar;
};

struct LLTurn {
  unsigned char to;
  unsigned char from;
};

struct LLCall {
  char* dst;
  const char* src;
  unsigned int shard_bytes;
  unsigned int whole_bytes;
  LLTurn turns[2];
  unsigned char loads;
  unsigned char stores;
  unsigned short first_worker;
  bool two_shot;
  unsigned char own_shard;
  Op op;
  ScalarKind scalar_kind;
  bool ragged;
};

struct LLArgs {
  Comm comm;
  Fingerprint fingerprint;
  LLCall call;
  bool roomy;
};

struct LLBatchArgs {
  Comm comm;
  Fingerprint fingerprint;
  unsigned int count;
  bool compares;
  bool roomy;
  LLCall calls[32];
  unsigned long long scalars[32];
};

struct BufferAddresses {
  unsigned long long inputs[8];
  unsigned long long outputs[8];
};

struct OfferArgs {
  Comm comm;
  Fingerprint call;
  BufferAddresses mine;
  struct Offers* found;
};

struct Offers {
  BufferAddresses addresses;
  bool complete;
};

struct Buffer {
  char* data;
  Window window;
  unsigned long long offset;
};

struct Tiling {
  const u64* offsets;
  unsigned long long shard;
  unsigned long long chunk;
  unsigned int chunks;
  unsigned int tile;
  unsigned int width;
  unsigned int stride;
};

struct Run {
  unsigned int first;
  unsigned int first_lane;
  unsigned char instructions;
  unsigned char lanes;
};

enum class Direction : unsigned char {
  kAny = 0,
  kMappedSends = 1,
  kMappedReceives = 2,
};

struct WarpGroup {
  Run opening;
  unsigned int first_instruction;
  unsigned int instructions;
  unsigned int closing_instructions;
  unsigned int staging;
  unsigned char first_warp;
  unsigned char workers;
  Direction direction;
  bool watched;
  bool keeps_ends;
};

struct Job {
  Comm comm;
  Fingerprint call;
  Buffer input;
  Buffer output;
  Tiling tiling;
  const struct Instruction* instructions;
  const struct Lane* lanes;
  const u32* peers;
  u32* gates;
  char* scratch;
  const struct Offers* offers;
  unsigned long long fanout_rings[8];
  int fanout_channel;
  unsigned int full_rounds;
  unsigned int last_tiles;
  unsigned int peer_ends[3];
  unsigned int groups;
  unsigned int channels;
  unsigned int lag;
  unsigned int scratch_chunks;
  unsigned int scratch_depth;
  unsigned int misalignment;
  Op op;
  bool one_way;
  bool logs;
  bool rotates;
  bool roomy;
  bool brief;
  WarpGroup warp_groups[4];
  Scalar scalar;
};

struct RelayArgs {
  Comm comm;
  Fingerprint call;
  char* dst;
  char* src;
  const struct RelayedMessage* messages;
  const u32* peers;
  const u64* table;
  unsigned int peer_count;
  unsigned int near_peers;
  unsigned int first_message[4];
  unsigned long long words[256];
};

struct TableArgs {
  u64* to;
  unsigned long long count;
  unsigned long long words[256];
};

struct TransferArgs {
  Comm comm;
  Fingerprint call;
  const u64* table;
  unsigned int groups;
  unsigned int flows;
  unsigned int first_flow[16];
  unsigned char first_warp[16];
  unsigned char warp_groups[16];
  bool roomy;
  unsigned long long words[256];
};

struct Flow {
  unsigned int peer;
  unsigned int receives;
  unsigned int first;
  unsigned int end;
};

struct Transfer {
  char* data;
  unsigned long long bytes;
};

struct ZeroCopySide {
  unsigned char first;
  unsigned char ranks;
  bool shared;
};

struct ZeroCopyArgs {
  Comm comm;
  Fingerprint call;
  Buffer input;
  Buffer output;
  const struct Offers* offers;
  unsigned long long first;
  unsigned long long bytes;
  unsigned int tile_bytes;
  unsigned int team;
  ZeroCopySide sources;
  ZeroCopySide targets;
  Op op;
};

enum class Flag : unsigned char {
  kWaits = 1,
  kPassesOn = 2,
  kReceives = 4,
  kReceivesByNIC = 8,
  kClosing = 16,
  kFollows = 32,
  kCopies = 64,
};

struct alignas(16) Instruction {
  unsigned int first_lane;
  unsigned int index;
  unsigned short channel;
  unsigned char lanes;
  unsigned char moves;
  unsigned char lag;
  Flag flags;
  unsigned char run_instructions;
  unsigned char run_lanes;
  unsigned int after[4];
  unsigned char ago[4];
};

enum class Use : unsigned char {
  kNothing = 0,
  kSlot = 1,
  kPost = 2,
  kPut = 3,
  kFlush = 4,
  kGet = 5,
  kExposeGets = 6,
};

struct alignas(2) Usage {
  Use use;
  bool signal;
};

struct End {
  unsigned short peer;
  bool wide;
  int extent;
  unsigned short parts;
  Usage usage;
};

enum class Place : unsigned char {
  kNone = 0,
  kInput = 1,
  kOutput = 2,
  kScratch = 3,
  kSlot = 4,
  kPeerInput = 5,
  kPeerOutput = 6,
  kFanout = 7,
};

struct Operand {
  unsigned int chunk;
  unsigned int rank;
  Place place;
};

enum class Action : unsigned char {
  kNone = 0,
  kCopy = 1,
  kAccumulate = 2,
  kReduce = 3,
  kMulticast = 4,
  kWeightedAccumulate = 5,
  kWeightedReduce = 6,
};

struct alignas(8) Move {
  unsigned char first_source;
  unsigned char sources;
  unsigned char first_target;
  unsigned char targets;
  unsigned char turn;
  unsigned char position;
  unsigned char input;
  Action action;
};

struct alignas(16) Lane {
  End from;
  End to;
  Operand source;
  Operand target;
  Move move;
  int move_extent;
  Operand nic_source;
  unsigned int nic_target;
  unsigned short weight;
  unsigned char moves;
};

struct RelayedMessage {
  unsigned int source;
  unsigned int target;
  unsigned int from;
  unsigned int to;
  bool in_shared;
  bool out_shared;
};

// Calls X(name, Element) for each data type.
#define IBCHAN_EACH_ELEMENT(X) \
  X(int8, Int8) \
  X(uint8, Uint8) \
  X(int32, Int32) \
  X(uint32, Uint32) \
  X(int64, Int64) \
  X(uint64, Uint64) \
  X(float16, Float16) \
  X(bfloat16, BFloat16) \
  X(float32, Float32) \
  X(float64, Float64) \
  X(f8e4m3, Float8E4M3) \
  X(f8e5m2, Float8E5M2)

static_assert(sizeof(Scalar) == 16, "size");
static_assert(offsetof(Scalar, kind) == 8, "offset");
static_assert(sizeof(DirectArgs) == 176, "size");
static_assert(offsetof(DirectArgs, call) == 64, "offset");
static_assert(offsetof(DirectArgs, dst) == 120, "offset");
static_assert(offsetof(DirectArgs, src) == 128, "offset");
static_assert(offsetof(DirectArgs, offers) == 136, "offset");
static_assert(offsetof(DirectArgs, shard_bytes) == 144, "offset");
static_assert(offsetof(DirectArgs, tile_bytes) == 152, "offset");
static_assert(offsetof(DirectArgs, op) == 156, "offset");
static_assert(offsetof(DirectArgs, scalar) == 160, "offset");
static_assert(sizeof(LLTurn) == 2, "size");
static_assert(offsetof(LLTurn, from) == 1, "offset");
static_assert(sizeof(LLCall) == 40, "size");
static_assert(offsetof(LLCall, src) == 8, "offset");
static_assert(offsetof(LLCall, shard_bytes) == 16, "offset");
static_assert(offsetof(LLCall, whole_bytes) == 20, "offset");
static_assert(offsetof(LLCall, turns) == 24, "offset");
static_assert(offsetof(LLCall, loads) == 28, "offset");
static_assert(offsetof(LLCall, stores) == 29, "offset");
static_assert(offsetof(LLCall, first_worker) == 30, "offset");
static_assert(offsetof(LLCall, two_shot) == 32, "offset");
static_assert(offsetof(LLCall, own_shard) == 33, "offset");
static_assert(offsetof(LLCall, op) == 34, "offset");
static_assert(offsetof(LLCall, scalar_kind) == 35, "offset");
static_assert(offsetof(LLCall, ragged) == 36, "offset");
static_assert(sizeof(LLArgs) == 168, "size");
static_assert(offsetof(LLArgs, fingerprint) == 64, "offset");
static_assert(offsetof(LLArgs, call) == 120, "offset");
static_assert(offsetof(LLArgs, roomy) == 160, "offset");
static_assert(sizeof(LLBatchArgs) == 1664, "size");
static_assert(offsetof(LLBatchArgs, fingerprint) == 64, "offset");
static_assert(offsetof(LLBatchArgs, count) == 120, "offset");
static_assert(offsetof(LLBatchArgs, compares) == 124, "offset");
static_assert(offsetof(LLBatchArgs, roomy) == 125, "offset");
static_assert(offsetof(LLBatchArgs, calls) == 128, "offset");
static_assert(offsetof(LLBatchArgs, scalars) == 1408, "offset");
static_assert(sizeof(BufferAddresses) == 128, "size");
static_assert(offsetof(BufferAddresses, outputs) == 64, "offset");
static_assert(sizeof(OfferArgs) == 256, "size");
static_assert(offsetof(OfferArgs, call) == 64, "offset");
static_assert(offsetof(OfferArgs, mine) == 120, "offset");
static_assert(offsetof(OfferArgs, found) == 248, "offset");
static_assert(sizeof(Offers) == 136, "size");
static_assert(offsetof(Offers, complete) == 128, "offset");
static_assert(sizeof(Buffer) == 48, "size");
static_assert(offsetof(Buffer, window) == 8, "offset");
static_assert(offsetof(Buffer, offset) == 40, "offset");
static_assert(sizeof(Tiling) == 40, "size");
static_assert(offsetof(Tiling, shard) == 8, "offset");
static_assert(offsetof(Tiling, chunk) == 16, "offset");
static_assert(offsetof(Tiling, chunks) == 24, "offset");
static_assert(offsetof(Tiling, tile) == 28, "offset");
static_assert(offsetof(Tiling, width) == 32, "offset");
static_assert(offsetof(Tiling, stride) == 36, "offset");
static_assert(sizeof(Run) == 12, "size");
static_assert(offsetof(Run, first_lane) == 4, "offset");
static_assert(offsetof(Run, instructions) == 8, "offset");
static_assert(offsetof(Run, lanes) == 9, "offset");
static_assert(sizeof(WarpGroup) == 36, "size");
static_assert(offsetof(WarpGroup, first_instruction) == 12, "offset");
static_assert(offsetof(WarpGroup, instructions) == 16, "offset");
static_assert(offsetof(WarpGroup, closing_instructions) == 20, "offset");
static_assert(offsetof(WarpGroup, staging) == 24, "offset");
static_assert(offsetof(WarpGroup, first_warp) == 28, "offset");
static_assert(offsetof(WarpGroup, workers) == 29, "offset");
static_assert(offsetof(WarpGroup, direction) == 30, "offset");
static_assert(offsetof(WarpGroup, watched) == 31, "offset");
static_assert(offsetof(WarpGroup, keeps_ends) == 32, "offset");
static_assert(sizeof(Job) == 584, "size");
static_assert(offsetof(Job, call) == 64, "offset");
static_assert(offsetof(Job, input) == 120, "offset");
static_assert(offsetof(Job, output) == 168, "offset");
static_assert(offsetof(Job, tiling) == 216, "offset");
static_assert(offsetof(Job, instructions) == 256, "offset");
static_assert(offsetof(Job, lanes) == 264, "offset");
static_assert(offsetof(Job, peers) == 272, "offset");
static_assert(offsetof(Job, gates) == 280, "offset");
static_assert(offsetof(Job, scratch) == 288, "offset");
static_assert(offsetof(Job, offers) == 296, "offset");
static_assert(offsetof(Job, fanout_rings) == 304, "offset");
static_assert(offsetof(Job, fanout_channel) == 368, "offset");
static_assert(offsetof(Job, full_rounds) == 372, "offset");
static_assert(offsetof(Job, last_tiles) == 376, "offset");
static_assert(offsetof(Job, peer_ends) == 380, "offset");
static_assert(offsetof(Job, groups) == 392, "offset");
static_assert(offsetof(Job, channels) == 396, "offset");
static_assert(offsetof(Job, lag) == 400, "offset");
static_assert(offsetof(Job, scratch_chunks) == 404, "offset");
static_assert(offsetof(Job, scratch_depth) == 408, "offset");
static_assert(offsetof(Job, misalignment) == 412, "offset");
static_assert(offsetof(Job, op) == 416, "offset");
static_assert(offsetof(Job, one_way) == 417, "offset");
static_assert(offsetof(Job, logs) == 418, "offset");
static_assert(offsetof(Job, rotates) == 419, "offset");
static_assert(offsetof(Job, roomy) == 420, "offset");
static_assert(offsetof(Job, brief) == 421, "offset");
static_assert(offsetof(Job, warp_groups) == 424, "offset");
static_assert(offsetof(Job, scalar) == 568, "offset");
static_assert(sizeof(RelayArgs) == 2232, "size");
static_assert(offsetof(RelayArgs, call) == 64, "offset");
static_assert(offsetof(RelayArgs, dst) == 120, "offset");
static_assert(offsetof(RelayArgs, src) == 128, "offset");
static_assert(offsetof(RelayArgs, messages) == 136, "offset");
static_assert(offsetof(RelayArgs, peers) == 144, "offset");
static_assert(offsetof(RelayArgs, table) == 152, "offset");
static_assert(offsetof(RelayArgs, peer_count) == 160, "offset");
static_assert(offsetof(RelayArgs, near_peers) == 164, "offset");
static_assert(offsetof(RelayArgs, first_message) == 168, "offset");
static_assert(offsetof(RelayArgs, words) == 184, "offset");
static_assert(sizeof(TableArgs) == 2064, "size");
static_assert(offsetof(TableArgs, count) == 8, "offset");
static_assert(offsetof(TableArgs, words) == 16, "offset");
static_assert(sizeof(TransferArgs) == 2288, "size");
static_assert(offsetof(TransferArgs, call) == 64, "offset");
static_assert(offsetof(TransferArgs, table) == 120, "offset");
static_assert(offsetof(TransferArgs, groups) == 128, "offset");
static_assert(offsetof(TransferArgs, flows) == 132, "offset");
static_assert(offsetof(TransferArgs, first_flow) == 136, "offset");
static_assert(offsetof(TransferArgs, first_warp) == 200, "offset");
static_assert(offsetof(TransferArgs, warp_groups) == 216, "offset");
static_assert(offsetof(TransferArgs, roomy) == 232, "offset");
static_assert(offsetof(TransferArgs, words) == 240, "offset");
static_assert(sizeof(Flow) == 16, "size");
static_assert(offsetof(Flow, receives) == 4, "offset");
static_assert(offsetof(Flow, first) == 8, "offset");
static_assert(offsetof(Flow, end) == 12, "offset");
static_assert(sizeof(Transfer) == 16, "size");
static_assert(offsetof(Transfer, bytes) == 8, "offset");
static_assert(sizeof(ZeroCopySide) == 3, "size");
static_assert(offsetof(ZeroCopySide, ranks) == 1, "offset");
static_assert(offsetof(ZeroCopySide, shared) == 2, "offset");
static_assert(sizeof(ZeroCopyArgs) == 256, "size");
static_assert(offsetof(ZeroCopyArgs, call) == 64, "offset");
static_assert(offsetof(ZeroCopyArgs, input) == 120, "offset");
static_assert(offsetof(ZeroCopyArgs, output) == 168, "offset");
static_assert(offsetof(ZeroCopyArgs, offers) == 216, "offset");
static_assert(offsetof(ZeroCopyArgs, first) == 224, "offset");
static_assert(offsetof(ZeroCopyArgs, bytes) == 232, "offset");
static_assert(offsetof(ZeroCopyArgs, tile_bytes) == 240, "offset");
static_assert(offsetof(ZeroCopyArgs, team) == 244, "offset");
static_assert(offsetof(ZeroCopyArgs, sources) == 248, "offset");
static_assert(offsetof(ZeroCopyArgs, targets) == 251, "offset");
static_assert(offsetof(ZeroCopyArgs, op) == 254, "offset");
static_assert(sizeof(Instruction) == 48, "size");
static_assert(offsetof(Instruction, index) == 4, "offset");
static_assert(offsetof(Instruction, channel) == 8, "offset");
static_assert(offsetof(Instruction, lanes) == 10, "offset");
static_assert(offsetof(Instruction, moves) == 11, "offset");
static_assert(offsetof(Instruction, lag) == 12, "offset");
static_assert(offsetof(Instruction, flags) == 13, "offset");
static_assert(offsetof(Instruction, run_instructions) == 14, "offset");
static_assert(offsetof(Instruction, run_lanes) == 15, "offset");
static_assert(offsetof(Instruction, after) == 16, "offset");
static_assert(offsetof(Instruction, ago) == 32, "offset");
static_assert(sizeof(Usage) == 2, "size");
static_assert(offsetof(Usage, signal) == 1, "offset");
static_assert(sizeof(End) == 12, "size");
static_assert(offsetof(End, wide) == 2, "offset");
static_assert(offsetof(End, extent) == 4, "offset");
static_assert(offsetof(End, parts) == 8, "offset");
static_assert(offsetof(End, usage) == 10, "offset");
static_assert(sizeof(Operand) == 12, "size");
static_assert(offsetof(Operand, rank) == 4, "offset");
static_assert(offsetof(Operand, place) == 8, "offset");
static_assert(sizeof(Move) == 8, "size");
static_assert(offsetof(Move, sources) == 1, "offset");
static_assert(offsetof(Move, first_target) == 2, "offset");
static_assert(offsetof(Move, targets) == 3, "offset");
static_assert(offsetof(Move, turn) == 4, "offset");
static_assert(offsetof(Move, position) == 5, "offset");
static_assert(offsetof(Move, input) == 6, "offset");
static_assert(offsetof(Move, action) == 7, "offset");
static_assert(sizeof(Lane) == 80, "size");
static_assert(offsetof(Lane, to) == 12, "offset");
static_assert(offsetof(Lane, source) == 24, "offset");
static_assert(offsetof(Lane, target) == 36, "offset");
static_assert(offsetof(Lane, move) == 48, "offset");
static_assert(offsetof(Lane, move_extent) == 56, "offset");
static_assert(offsetof(Lane, nic_source) == 60, "offset");
static_assert(offsetof(Lane, nic_target) == 72, "offset");
static_assert(offsetof(Lane, weight) == 76, "offset");
static_assert(offsetof(Lane, moves) == 78, "offset");
static_assert(sizeof(RelayedMessage) == 20, "size");
static_assert(offsetof(RelayedMessage, target) == 4, "offset");
static_assert(offsetof(RelayedMessage, from) == 8, "offset");
static_assert(offsetof(RelayedMessage, to) == 12, "offset");
static_assert(offsetof(RelayedMessage, in_shared) == 16, "offset");
static_assert(offsetof(RelayedMessage, out_shared) == 17, "offset");

}  // namespace ibchan::kernels
