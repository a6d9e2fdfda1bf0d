// The float32 sums that a warp holds at once, and how it loads, rounds and stores them. rounding.go is the
// twin in Go.
#pragma once

#include "../../kernels/bfloat16.cuh"
#include "layout.cuh"

namespace ibchan::kernels {

// A lane has four consecutive elements of each row, so that accesses to both types are coalesced.
constexpr u32 kQuad = 4, kRowElements = kWarp * kQuad, kRows = kPieceElements / kRowElements;

using BFloat16 = unsigned short;

// Four elements, as they lie in memory.
template <class T>
struct Quad;

template <>
struct Quad<float> {
  uint4 words;

  __device__ static Quad of(const float (&v)[kQuad]) {
    return {{__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]), __float_as_uint(v[3])}};
  }

  __device__ static Quad of(const u32 (&bits)[kQuad]) { return {{bits[0], bits[1], bits[2], bits[3]}}; }

  __device__ float value(u32 i) const {
    return __uint_as_float(i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w);
  }
};

template <>
struct Quad<BFloat16> {
  uint2 words;

  // It drops the lower half of each value.
  __device__ static Quad of(const float (&v)[kQuad]) {
    const auto pair = [](float a, float b) {
      return __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x7632);
    };
    return {{pair(v[0], v[1]), pair(v[2], v[3])}};
  }

  __device__ static Quad of(const u32 (&bits)[kQuad]) {
    return {{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16}};
  }

  __device__ float value(u32 i) const {
    const u32 word = i < 2 ? words.x : words.y;
    return i % 2 == 0 ? bfloat16::widen_low(word) : bfloat16::widen_high(word);
  }
};

// Philox4x32-10.
__device__ inline uint4 philox(u64 key, uint4 c) {
  u32 low = key, high = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9, high += 0xbb67ae85) {
    const u64 p = u64{0xd2511f53} * c.x, q = u64{0xcd9e8d57} * c.z;
    c = {u32(q >> 32) ^ c.y ^ low, u32(q), u32(p >> 32) ^ c.w ^ high, u32(p)};
  }
  return c;
}

// A Piece has up to kPieceElements sums. All lanes of a warp make each call.
//
// Each sum comes from an addition, and the only NaN that a GPU gives for one is kQuietNaN.
class Piece {
 public:
  // Adding to -0 changes no number.
  __device__ explicit Piece(u32 count) : count_(count), left_(count - lane_id() * kQuad) {
    each([](float& sum, u32, u32) { sum = -0.0f; });
  }

  // Slots are aligned and have room for whole quads. What lies beyond the count is never stored to dst.

  template <class T>
  __device__ void add_slot(const T* slot) {
    add(load_quads(slot, Cache::keep()));
  }

  // Adds them in order, with the loads of both in flight.
  __device__ void add_slots(const BFloat16* first, const BFloat16* second) {
    const auto a = load_quads(first, Cache::keep()), b = load_quads(second, Cache::keep());
    add(a);
    add(b);
  }

  template <class T>
  __device__ void store_slot(T* slot) const {
    store_quads(slot, Cache::keep());
  }

  template <class T>
  __device__ void add_buffer(const T* p, Cache cache) {
    add(has_quads(p) ? load_quads(p, cache) : load_elements(p));
  }

  __device__ void store_buffer(float* p, Cache cache) const {
    if (has_quads(p)) return store_quads(p, cache);
    u32* to = opaque(reinterpret_cast<u32*>(p) + lane_id() * kQuad);
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
#pragma unroll
      for (u32 i = 0; i < kQuad; ++i) {
        if (has(row, i)) to[row * kRowElements + i] = __float_as_uint(sums_[row][i]);
      }
    }
  }

  __device__ void divide(float divisor) {
    each([=](float& sum, u32, u32) { sum = __fdiv_rn(sum, divisor); });
  }

  // Rounding only carries into the upper half of each sum. A store as bfloat16 then drops the lower half, and
  // so does this.
  __device__ void truncate() {
    each([](float& sum, u32, u32) {
      if (sum == sum) sum = __uint_as_float(__float_as_uint(sum) & 0xffff0000);
    });
  }

  __device__ void round_to_nearest() {
    each([](float& sum, u32, u32) { carry(sum, 0x7fff + (__float_as_uint(sum) >> 16 & 1)); });
  }

  // The piece starts at element `first` of a shard. Two lanes share an octet, so each of them draws the bits
  // for one of two rows, and they swap halves.
  __device__ void round_stochastically(u64 seed, u32 rank, u32 shard, u64 first) {
    const bool odd = lane_id() % 2 != 0;
    const u64 mine = first / kOctet + lane_id() / 2 + odd * (kRowElements / kOctet);
#pragma unroll
    for (u32 row = 0; row < kRows; row += 2) {
      const u64 n = mine + row * (kRowElements / kOctet);
      const uint4 r = philox(seed, {u32(n), u32(n >> 32), shard, rank});
      const u32 a = __shfl_xor_sync(kAllLanes, odd ? r.x : r.z, 1);
      const u32 b = __shfl_xor_sync(kAllLanes, odd ? r.y : r.w, 1);
      carry(sums_[row], odd ? a : r.x, odd ? b : r.y);
      carry(sums_[row + 1], odd ? r.z : a, odd ? r.w : b);
    }
  }

 private:
  template <class T>
  struct Rows {
    Quad<T> quads[kRows];
  };

  template <class F>
  __device__ void each(F f) {
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
#pragma unroll
      for (u32 i = 0; i < kQuad; ++i) f(sums_[row][i], row, i);
    }
  }

  __device__ bool has(u32 row, u32 i = 0) const { return static_cast<int>(row * kRowElements + i) < left_; }

  template <class T>
  __device__ bool has_quads(const T* p) const {
    return count_ % kQuad == 0 && reinterpret_cast<u64>(p) % sizeof(Quad<T>) == 0;
  }

  template <class T>
  __device__ Rows<T> load_quads(const T* p, Cache cache) const {
    const char* from = opaque(reinterpret_cast<const char*>(p + lane_id() * kQuad));
    Rows<T> rows = {};
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      if (has(row))
        rows.quads[row].words = load<decltype(Quad<T>::words)>(from + row * kRowElements * sizeof(T), cache);
    }
    return rows;
  }

  // These loads go through L1, which merges those of a quad.
  template <class T>
  __device__ Rows<T> load_elements(const T* p) const {
    const T* from = opaque(p + lane_id() * kQuad);
    Rows<T> rows;
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      u32 bits[kQuad] = {};
#pragma unroll
      for (u32 i = 0; i < kQuad; ++i) {
        if (has(row, i)) bits[i] = bits_of(from[row * kRowElements + i]);
      }
      rows.quads[row] = Quad<T>::of(bits);
    }
    return rows;
  }

  __device__ static u32 bits_of(float x) { return __float_as_uint(x); }
  __device__ static u32 bits_of(BFloat16 x) { return x; }

  template <class T>
  __device__ void add(const Rows<T>& rows) {
    each([&](float& sum, u32 row, u32 i) { sum = __fadd_rn(sum, rows.quads[row].value(i)); });
  }

  template <class T>
  __device__ void store_quads(T* p, Cache cache) const {
    char* to = opaque(reinterpret_cast<char*>(p + lane_id() * kQuad));
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      if (has(row)) store(to + row * kRowElements * sizeof(T), Quad<T>::of(sums_[row]).words, cache);
    }
  }

  __device__ static void carry(float& sum, u32 amount) {
    if (fabsf(sum) < __uint_as_float(kLargestBFloat16)) sum = __uint_as_float(__float_as_uint(sum) + amount);
  }

  __device__ static void carry(float (&quad)[kQuad], u32 low, u32 high) {
    carry(quad[0], low & 0xffff);
    carry(quad[1], low >> 16);
    carry(quad[2], high & 0xffff);
    carry(quad[3], high >> 16);
  }

  float sums_[kRows][kQuad];
  u32 count_;
  int left_;  // The elements from this lane's first to the end.
};

}  // namespace ibchan::kernels
