// Reduction of one tile from all its sources, in order and in one pass.
#pragma once

#include "element.cuh"
#include "mean.cuh"
#include "unaligned.cuh"

namespace ibchan::kernels {

struct alignas(16) Address {
  char* pointer;
  Cache cache;
};

// A Reduction is one tile to reduce. It has:
//   count, source(i)             its operands
//   each_target(write)           which calls write(address, cache) for each place of the result
//   bytes, divisor
//   aligned                      whether all addresses are multiples of 16
//   staging                      the shared memory of its group
//   weight(i), total_weight      only for a weighted fold; all lanes of the warp call weight together

template <class F, class Reduction>
__device__ inline u32 weight(const Reduction& job, u32 source) {
  if constexpr (F::kWeighted) return job.weight(source);
  return 1;
}

template <class F, class Reduction>
__device__ inline u32 total_weight(const Reduction& job) {
  if constexpr (F::kWeighted) return job.total_weight;
  return job.count;
}

// A Reduction in which the source of index `input`, if there is one, is multiplied first.
template <class Reduction, class Element>
struct Scaled : Reduction {
  u32 input;
  Factor<Element> factor;
};

// Turns the words that were read from a source into operands.
template <class Reduction, int kRows>
__device__ inline void scale(const Reduction&, u32, uint4 (&)[kRows]) {}

template <class Reduction, class Element, int kRows>
__device__ inline void scale(const Scaled<Reduction, Element>& job, u32 source, uint4 (&words)[kRows]) {
  if (source != job.input) return;
#pragma unroll
  for (uint4& word : words) word = job.factor.times(word);
}

template <class Acc, int kCount>
__device__ inline bool all_finite(const Acc (&acc)[kCount]) {
  bool finite = true;
#pragma unroll
  for (Acc sum : acc) finite &= isfinite(sum);
  return finite;
}

// Takes a lane's average again from the sources, which it has not yet overwritten, for so many words that lie
// a warp's width apart. That is rare, so it is written to take few registers and little code.
template <class Element, class Word, class Reduction>
__device__ inline void average_again(const Reduction& job, u32 pos, u32 end, u32 words) {
  using F = Mean<Element, false>;
#pragma unroll 1
  for (; words != 0 && pos < end; --words, pos += kWarp * sizeof(Word)) {
    typename F::Acc acc[sizeof(Word) / sizeof(typename F::Stored)];
#pragma unroll
    for (auto& a : acc) a = F::identity();
#pragma unroll 1
    for (u32 r = 0; r < job.count; ++r)
      F::next(acc, load<Word>(job.source(r).pointer + pos, Cache::keep()), 1);
    Word result;
    F::finish(result, acc, job.divisor, job.count);
    job.each_target([&](char* target, Cache cache) { store(target + pos, result, cache); });
  }
}

// A lane's share of a unit of work: kRows 16-byte words, a warp's width apart.
template <class F>
class Accumulator {
 public:
  static constexpr int kPerWord = F::kPerWord;
  static constexpr int kRows = kPerWord > 8 || F::kWeighted ? 2 : 4;  // At most 32 registers.
  static constexpr u32 kUnitBytes = kRows * kRowBytes;

  __device__ Accumulator() {
#pragma unroll
    for (int i = 0; i < kRows * kPerWord; ++i) acc_[i / kPerWord][i % kPerWord] = F::identity();
  }

  __device__ static u32 position(u32 unit) { return unit * kUnitBytes + lane_id() * sizeof(uint4); }

  // Calls f(row, offset) for each of the lane's words from pos that lies below end.
  template <class Visit>
  __device__ static void each_row(u32 pos, u32 end, Visit f) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (pos + row * kRowBytes < end) f(row, row * kRowBytes);
    }
  }

  __device__ void add(const uint4 (&words)[kRows], u32 weight) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) F::next(acc_[row], words[row], weight);
  }

  // Whether a sum has overflowed, though the average that it is for might not.
  template <class Reduction>
  __device__ bool overflowed(const Reduction& job) const {
    return job.divisor > 1 && !finite();
  }

  template <class Reduction>
  __device__ void finish(const Reduction& job, uint4 (&words)[kRows]) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) F::finish(words[row], acc_[row], job.divisor, total_weight<F>(job));
  }

  template <class Reduction>
  __device__ void write(const Reduction& job, u32 pos, u32 end) {
    if constexpr (F::kMayOverflow) {
      if (overflowed(job)) return average_again<typename F::Element, uint4>(job, pos, end, kRows);
    }
    uint4 words[kRows];
    finish(job, words);
    job.each_target([&](char* target, Cache cache) {
      char* out = opaque(target + pos);
      each_row(pos, end, [&](int row, u32 offset) { store(out + offset, words[row], cache); });
    });
  }

 private:
  __device__ bool finite() const {
    bool finite = true;
#pragma unroll
    for (int row = 0; row < kRows; ++row) finite &= all_finite(acc_[row]);
    return finite;
  }

  typename F::Acc acc_[kRows][kPerWord];
};

constexpr u32 kStagingWords = kStagingBytes / sizeof(uint4);

__device__ inline void copy_async(uint4* dst, const char* src, u64 policy) {
  const u32 shared = __cvta_generic_to_shared(dst);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared), "l"(src),
               "l"(policy)
               : "memory");
}

// Reduces [0, end), streaming the operands through shared memory with cp.async. That keeps more loads in
// flight than registers can, also from one unit into the next: with two ranks on an H100, staging in
// registers took a third longer. A lane reads back only what it copied, so no barrier is needed.
template <class F, class Reduction>
__device__ inline void reduce_words(Worker& worker, const Reduction& job, u32 end) {
  using Acc = Accumulator<F>;
  // A worker's staging holds kStages operands.
  constexpr u32 kStages = 6, kStageWords = kStagingWords / kStages;
  static_assert(kStageWords >= Acc::kRows * kWarp);
  struct Fetch {
    Address source;
    u32 pos;
  };
  uint4* const stages = job.staging + worker.index() * kStages * kStageWords + lane_id();
  const u32 units = (end + Acc::kUnitBytes - 1) / Acc::kUnitBytes;

  u32 fetch_pos = Acc::position(worker.first()), fetch_rank = 0, head = 0, tail = 0;
  const auto next = [&] {
    const Fetch f = {job.source(fetch_rank), fetch_pos};
    if (++fetch_rank == job.count) {
      fetch_rank = 0;
      fetch_pos += worker.count() * Acc::kUnitBytes;
    }
    return f;
  };
  const auto fetch = [&](Fetch f) {
    const char* src = opaque(f.source.pointer + f.pos);
    Acc::each_row(f.pos, end, [&](int row, u32 offset) {
      copy_async(stages + head * kStageWords + row * kWarp, src + offset, f.source.cache.policy);
    });
    // Past the last operand the groups are empty, which keeps the count to wait for constant.
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (++head == kStages) head = 0;
  };

  // Addresses are read ahead of the copies, behind which they would queue.
  Fetch ahead[kStages];
#pragma unroll
  for (Fetch& f : ahead) f = next();
  if (worker.first() < units) {
#pragma unroll
    for (u32 i = 0; i + 1 < kStages; ++i) fetch(ahead[i]);
  }
  Fetch pending = ahead[kStages - 1];
  worker.each(units, [&](u32 unit) {
    Acc acc;
#pragma unroll 1
    for (u32 r = 0; r < job.count; ++r) {
      const Fetch now = pending;
      pending = next();
      fetch(now);
      // The oldest copy before the reads of its stage.
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      uint4 words[Acc::kRows];
#pragma unroll
      for (int row = 0; row < Acc::kRows; ++row) words[row] = stages[tail * kStageWords + row * kWarp];
      if (++tail == kStages) tail = 0;
      scale(job, r, words);
      acc.add(words, weight<F>(job, r));
    }
    acc.write(job, Acc::position(unit), end);
  });
}

// Reduces [begin, bytes) at any alignment, and so serves tails too. Operands and results are shifted into
// place as they leave shared memory.
template <class F, class Reduction>
__device__ inline void reduce_unaligned(Worker& worker, const Reduction& job, u32 begin) {
  using Acc = Accumulator<F>;
  constexpr u32 kStageWords = Acc::kRows * kWarp + 1, kStages = kStagingWords / kStageWords;
  uint4* const stages = job.staging + worker.index() * kStagingWords;
  worker.each((job.bytes - begin + Acc::kUnitBytes - 1) / Acc::kUnitBytes, [&](u32 unit) {
    const u32 pos = begin + unit * Acc::kUnitBytes, bytes = min(job.bytes - pos, Acc::kUnitBytes);
    Acc acc;
    uint4 words[Acc::kRows];
#pragma unroll 1
    for (u32 r = 0; r < job.count; ++r) {
      if (r % kStages == 0) {
        __syncwarp();  // The lanes' reads of the stages before the next copies.
#pragma unroll 1
        for (u32 i = 0; i < min(job.count - r, kStages); ++i) {
          const Address source = job.source(r + i);
          stage_in(stages + i * kStageWords, source.pointer + pos, source.cache.policy, bytes);
        }
        await_stages();
      }
      const uint4* stage = stages + r % kStages * kStageWords + lane_id();
      const u32 shift = misalignment(job.source(r).pointer + pos);
#pragma unroll
      for (int row = 0; row < Acc::kRows; ++row)
        words[row] = shifted(stage[row * kWarp], stage[row * kWarp + 1], shift);
      scale(job, r, words);
      acc.add(words, weight<F>(job, r));
    }
    if constexpr (F::kMayOverflow) {
      using Stored = typename F::Stored;
      if (__any_sync(kAllLanes, acc.overflowed(job))) {
        return average_again<typename F::Element, Stored>(job, pos + lane_id() * sizeof(Stored), job.bytes,
                                                          Acc::kUnitBytes / (kWarp * sizeof(Stored)));
      }
    }
    acc.finish(job, words);
    __syncwarp();  // The lanes' reads of the operands before the result replaces them.
#pragma unroll
    for (int row = 0; row < Acc::kRows; ++row) stages[row * kWarp + lane_id()] = words[row];
    __syncwarp();  // Each lane's part of the result before the others' reads.
    job.each_target([&](char* target, Cache cache) { stage_out(target + pos, cache, stages, bytes); });
  });
  __syncwarp();  // Those reads before the next tile's copies.
}

template <class F, class Reduction>
__device__ inline void reduce_tile(Worker& worker, const Reduction& job) {
  const u32 whole = job.aligned ? job.bytes - job.bytes % sizeof(uint4) : 0;
  // The tail comes first, so that what it needs takes no registers from the loop over whole words.
  if (whole != job.bytes) reduce_unaligned<F>(worker, job, whole);
  if (!job.aligned) return;
  using Quick = typename ForTwo<F>::Type;
  if (Quick::kPerWord != F::kPerWord && job.count == 2 && job.divisor == 1) {
    reduce_words<Quick>(worker, job, whole);
  } else {
    reduce_words<F>(worker, job, whole);
  }
}

template <class Element, class Reduction>
__device__ inline void reduce_tile(Op op, Worker& worker, const Reduction& job) {
  with_fold<Element>(op, [&](auto fold) { reduce_tile<decltype(fold)>(worker, job); });
}

}  // namespace ibchan::kernels
