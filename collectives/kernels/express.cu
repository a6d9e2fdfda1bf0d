// Short direct collectives between a few ranks that map each other, on rows in place of slots.
//
// A warp takes 512 bytes of each shard at a time, from its loads to its stores, and waits for no other warp.
// The last warp of block 0 compares the call meanwhile.
#include <ibchan/ibchan.cuh>

#include "element.cuh"
#include "row.cuh"

namespace ibchan::kernels {

constexpr int kMaxThreads = 17 * kWarp;

// Mirrors expressArgs in Go. Rank r's shard starts at r * stride in the larger buffer, and may be cut short by
// its end.
struct Args {
  Comm comm;
  Fingerprint call;
  char* dst;
  const char* src;
  u32 shard_bytes, stride, whole_bytes;
  u32 gathers;  // Whether every rank gets every result.
  Op op;

  // How much of a rank's shard lies at and after pos.
  __device__ int left(u32 rank, u32 pos) const {
    return min(static_cast<int>(shard_bytes - pos), static_cast<int>(whole_bytes - rank * stride - pos));
  }
};
static_assert(sizeof(Args) == 160);

__device__ __noinline__ Word load_bytes(const char* p, int n) {
  unsigned char bytes[sizeof(Word)] = {};
#pragma unroll
  for (int i = 0; i < sizeof bytes; ++i) {
    if (i < n) bytes[i] = load<unsigned char>(p + i, {});
  }
  Word w;
  memcpy(&w, bytes, sizeof w);
  return w;
}

__device__ __noinline__ void store_bytes(char* p, int n, Word w) {
  unsigned char bytes[sizeof w];
  memcpy(bytes, &w, sizeof w);
#pragma unroll
  for (int i = 0; i < sizeof bytes; ++i) {
    if (i < n) store(p + i, bytes[i], {});
  }
}

__device__ inline bool is_word(const char* p, int left) {
  return left >= static_cast<int>(sizeof(Word)) && reinterpret_cast<u64>(p) % sizeof(Word) == 0;
}

// These touch no more than left bytes.

__device__ inline Word load_word(const char* p, int left) {
  Word w = {};
  if (is_word(p, left)) w = load<Word>(p, {});
  if (__builtin_expect(!is_word(p, left) && left > 0, 0)) w = load_bytes(p, left);
  return w;
}

__device__ inline void store_word(char* p, int left, Word w) {
  if (is_word(p, left)) store(p, w, {});
  if (__builtin_expect(!is_word(p, left) && left > 0, 0)) store_bytes(p, left, w);
}

template <class Element>
__device__ inline Word reduce(const Args& args, const Word (&words)[kRanks]) {
  constexpr int kCount = sizeof(Word) / sizeof(typename Element::Stored);
  typename Element::Stored values[kCount];
  with_fold<Element>(args.op, [&](auto fold) {
    using F = decltype(fold);
    typename F::Acc acc[kCount];
#pragma unroll
    for (auto& a : acc) a = F::kIdentity;
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank == args.comm.size) break;
      memcpy(values, &words[rank], sizeof values);
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] = F::next(acc[i], values[i]);
    }
    F::finish(values, acc, args.op == Op::kAvg ? args.comm.size : 1);
  });
  Word w;
  memcpy(&w, values, sizeof w);
  return w;
}

// Takes the row at pos of each shard through its turns: one to reduce, one to gather, or both.
template <class Element>
__device__ inline bool swap_rows(const Args& args, Meter& meter, Row& row, u32 pos) {
  constexpr bool kReduces = !is_bytes<Element>;
  const Comm& comm = args.comm;
  Word words[kRanks] = {};
  const auto offer = [&](Word own) {
#pragma unroll
    for (Word& w : words) w = own;
  };
  if constexpr (kReduces) {
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank < comm.size) words[rank] = load_word(args.src + rank * args.stride + pos, args.left(rank, pos));
    }
  } else {
    offer(load_word(args.src + pos, args.left(0, pos)));
  }
  if (__any_sync(kAllLanes, failed(comm))) return false;

#pragma unroll 1
  for (bool reduces = kReduces;; reduces = false) {
    meter.time(comm, Meter::kCopying, [&] { row.send(words); });
    if (!row.receive(words)) return false;
    if (!reduces) break;
    if constexpr (kReduces) meter.time(comm, Meter::kReducing, [&] { offer(reduce<Element>(args, words)); });
    if (args.gathers) continue;
    store_word(args.dst + pos, args.left(0, pos), words[0]);
    return true;
  }
#pragma unroll
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank < comm.size) store_word(args.dst + rank * args.stride + pos, args.left(rank, pos), words[rank]);
  }
  return true;
}

// Tallies what a block sends each peer, a lane to a peer, as one post for each turn of a pass.
__device__ inline void count(const Args& args, u32 block_bytes, bool reduces) {
  const u32 peer = lane_id();
  if (peer >= args.comm.size || peer == args.comm.rank) return;
  u32 bytes = 0, posts = 0;
  for (u32 pos = blockIdx.x * block_bytes; pos < args.shard_bytes; pos += gridDim.x * block_bytes) {
    const auto part = [&](u32 rank) { return min(max(args.left(rank, pos), 0), static_cast<int>(block_bytes)); };
    bytes += (reduces ? part(peer) : 0) + (args.gathers ? part(args.comm.rank) : 0);
    posts += reduces + args.gathers;
  }
  ibchan_tally* t = detail::tally(args.comm, {static_cast<int>(peer), static_cast<int>(blockIdx.x)});
  atomicAdd(&t->bytes, bytes);
  atomicAdd(&t->posts, posts);
}

template <class Element>
__device__ inline void express(const Args& args) {
  __shared__ Meter meter;
  const Comm& comm = args.comm;
  // The shuffle tells the compiler that a warp's lanes stay together.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), workers = blockDim.x / kWarp - 1;
  begin(comm);
  meter.start(comm);
  bool ok = true;
  if (warp < workers) {
    const u32 index = blockIdx.x * workers + warp;
    Row row(comm, index);
#pragma unroll 1
    for (u32 pos = index * kRowBytes; ok && pos < args.shard_bytes; pos += gridDim.x * workers * kRowBytes) {
      ok = swap_rows<Element>(args, meter, row, pos + lane_id() * sizeof(Word));
    }
    row.save();
  } else if ((ok = blockIdx.x != 0 || agree(comm, args.call))) {
    count(args, workers * kRowBytes, !is_bytes<Element>);
  }
  meter.stop(comm, args.call, gridDim.x, workers, ok);
}

#define EXPRESS(name, Element)                                                                        \
  extern "C" __global__ __launch_bounds__(kMaxThreads,                                                \
                                          1) void express_##name(const __grid_constant__ Args args) { \
    express<Element>(args);                                                                           \
  }

EXPRESS(bytes, Bytes)
IBCHAN_EACH_ELEMENT(EXPRESS)

}  // namespace ibchan::kernels
