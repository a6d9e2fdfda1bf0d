// Arithmetic on elements, to the same bits as the host's internal/reduce.
#pragma once

#include "bfloat16.cuh"
#include "float8.cuh"
#include "kernel.cuh"

namespace ibchan::kernels {

// Each data type of IBCHAN_EACH_ELEMENT has an element type here, which says how it is stored, what it is
// combined in, and how the result is rounded.

template <class T, class Wide, class Unsigned>
struct Integer {
  using Stored = T;
  using Acc = Wide;

  static constexpr bool kFloat = false, kMayOverflow = false;
  static constexpr bool kSigned = static_cast<T>(-1) < T{1};
  static constexpr Acc kHighest = static_cast<Acc>(~Unsigned{0} >> (8 * (sizeof(Acc) - sizeof(T)) + kSigned));
  static constexpr Acc kLowest = kSigned ? -kHighest - 1 : 0;
  static constexpr Acc kZero = 0;

  __device__ static Acc widen(Stored v) { return v; }
  __device__ static Stored narrow(Acc v) { return static_cast<Stored>(v); }
  __device__ static Acc add(Acc a, Acc b) { return static_cast<Unsigned>(a) + static_cast<Unsigned>(b); }
  __device__ static Acc mul(Acc a, Acc b) { return static_cast<Unsigned>(a) * static_cast<Unsigned>(b); }
  __device__ static Acc lesser(Acc a, Acc b) { return a < b ? a : b; }
  __device__ static Acc greater(Acc a, Acc b) { return a > b ? a : b; }
  // The sum wraps in the type's own width before it is divided.
  __device__ static Acc divide(Acc sum, u32 n) { return widen(narrow(sum)) / static_cast<Acc>(n); }
};

using Int8 = Integer<signed char, int, u32>;
using Uint8 = Integer<unsigned char, u32, u32>;
using Int32 = Integer<int, int, u32>;
using Uint32 = Integer<u32, u32, u32>;
using Int64 = Integer<long long, long long, u64>;
using Uint64 = Integer<u64, u64, u64>;

// kFillsRange says whether a sum of finite elements can leave the range of T.
template <class T, bool kFillsRange>
struct Real {
  using Acc = T;

  static constexpr bool kFloat = true, kMayOverflow = kFillsRange;
  static constexpr Acc kHighest = __builtin_huge_val();
  static constexpr Acc kLowest = -kHighest;
  static constexpr Acc kZero = -0.0;  // The one zero that leaves both zeros as they are.

  __device__ static Acc add(Acc a, Acc b) { return a + b; }
  __device__ static Acc mul(Acc a, Acc b) { return a * b; }
  // The hardware orders -0 below +0. Between doubles it drops a NaN, which the sum keeps.
  __device__ static double lesser(double a, double b) { return isnan(a) || isnan(b) ? a + b : min(a, b); }
  __device__ static double greater(double a, double b) { return isnan(a) || isnan(b) ? a + b : max(a, b); }
  __device__ static float lesser(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  __device__ static float greater(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  __device__ static Acc divide(Acc sum, u32 n) { return sum / static_cast<Acc>(n); }
};

// Every NaN narrows to the same one: all ones but the sign. The narrow types also convert the two halves of a
// Pair where they lie, which takes half the instructions of parting them first.

struct Float16 : Real<float, false> {
  using Stored = unsigned short;
  using Pair = u32;
  __device__ static Acc widen(Stored v) {
    Acc wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(v));
    return wide;
  }
  __device__ static Acc widen_high(u32 pair) { return widen(pair >> 16); }
  __device__ static u32 narrow(Acc low, Acc high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  __device__ static Stored narrow(Acc v) { return static_cast<Stored>(narrow(v, v)); }
  __device__ static u32 add_pairs(u32 a, u32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

struct BFloat16 : Real<float, true> {
  using Stored = unsigned short;
  using Pair = u32;
  __device__ static Acc widen(u32 low) { return bfloat16::widen_low(low); }
  __device__ static Acc widen_high(u32 pair) { return bfloat16::widen_high(pair); }
  __device__ static u32 narrow(Acc low, Acc high) { return bfloat16::narrow(low, high); }
  __device__ static Stored narrow(Acc v) { return static_cast<Stored>(narrow(v, v)); }
  __device__ static u32 add_pairs(u32 a, u32 b) { return bfloat16::add_pairs(a, b); }
};

template <int kFraction>
struct Float8 : Real<float, false> {
  using Stored = unsigned char;
  using Pair = unsigned short;
  static constexpr Acc kScale = float8::kHalfScale<kFraction>;
  __device__ static Acc widen(Pair low) { return kScale * Float16::widen(float8::to_halves<kFraction>(low)); }
  __device__ static Acc widen_high(Pair pair) {
    return kScale * Float16::widen_high(float8::to_halves<kFraction>(pair));
  }
  __device__ static Pair narrow(Acc low, Acc high) { return float8::from_floats<kFraction>(low, high); }
  __device__ static Stored narrow(Acc v) { return static_cast<Stored>(narrow(v, v)); }
};

using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

struct Float32 : Real<float, true> {
  using Stored = u32;
  __device__ static Acc widen(Stored v) { return __uint_as_float(v); }
  __device__ static Stored narrow(Acc v) { return isnan(v) ? ~0u >> 1 : __float_as_uint(v); }
};

struct Float64 : Real<double, true> {
  using Stored = u64;
  __device__ static Acc widen(Stored v) { return __longlong_as_double(v); }
  __device__ static Stored narrow(Acc v) { return isnan(v) ? ~0ull >> 1 : __double_as_longlong(v); }
};

template <class Element>
constexpr bool is_paired = Element::kFloat && sizeof(typename Element::Stored) < sizeof(float);

// Calls f(i, value) with each element of a word, widened.
template <class Element, class Word, class F>
__device__ inline void each_widened(const Word& word, F f) {
  constexpr int kCount = sizeof word / sizeof(typename Element::Stored);
  if constexpr (is_paired<Element> && kCount > 1) {
    typename Element::Pair pairs[kCount / 2];
    memcpy(pairs, &word, sizeof pairs);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      f(i, Element::widen(pairs[i / 2]));
      f(i + 1, Element::widen_high(pairs[i / 2]));
    }
  } else {
    typename Element::Stored values[kCount];
    memcpy(values, &word, sizeof values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) f(i, Element::widen(values[i]));
  }
}

// Rounds results into out, which is as large as they are when stored.
template <class Element, class Out, int kCount>
__device__ inline void narrow_into(Out& out, const typename Element::Acc (&results)[kCount]) {
  static_assert(sizeof out == kCount * sizeof(typename Element::Stored));
  if constexpr (is_paired<Element> && kCount > 1) {
    typename Element::Pair pairs[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) pairs[i / 2] = Element::narrow(results[i], results[i + 1]);
    memcpy(&out, pairs, sizeof out);
  } else {
    typename Element::Stored values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = Element::narrow(results[i]);
    memcpy(&out, values, sizeof out);
  }
}

// What PreMulSum multiplies a rank's input by. An earlier kernel may write the scalar, so enter comes first.
template <class Element>
class Factor {
  using Stored = typename Element::Stored;

 public:
  __device__ explicit Factor(const Scalar& scalar) : bits_(static_cast<Stored>(scalar.value)) {
    if (scalar.kind == ScalarKind::kInMemory) bits_ = load<Stored>(reinterpret_cast<char*>(scalar.value), {});
  }

  // Multiplies each element of a word, and rounds each product to the element's type.
  template <class Word>
  __device__ Word times(Word word) const {
    typename Element::Acc products[sizeof word / sizeof(Stored)];
    each_widened<Element>(word, [&](int i, auto x) { products[i] = Element::mul(x, Element::widen(bits_)); });
    narrow_into<Element>(word, products);
    return word;
  }

 private:
  Stored bits_;
};

// The fold of one operator over one element type. Avg is a sum that is divided at the end.
//
// Every fold has an accumulator for each element of a word. It starts at identity(), takes each operand's
// word in next, and is rounded in finish. Only a Mean heeds an operand's weight, and the weights' total.
template <class E, Op kOp>
struct Fold {
  using Element = E;
  using Stored = typename Element::Stored;
  using Acc = typename Element::Acc;

  static constexpr int kPerWord = sizeof(uint4) / sizeof(Stored);
  static constexpr bool kWeighted = false;
  // Whether an average that is not finite must be taken again, as a Mean.
  static constexpr bool kMayOverflow = kOp == Op::kSum && Element::kMayOverflow;

  __device__ static Acc identity() {
    return kOp == Op::kSum    ? Element::kZero
           : kOp == Op::kProd ? Acc{1}
           : kOp == Op::kMin  ? Element::kHighest
                              : Element::kLowest;
  }

  template <class Word, int kCount>
  __device__ static void next(Acc (&acc)[kCount], const Word& word, u32) {
    static_assert(sizeof word == kCount * sizeof(Stored));
    each_widened<Element>(word, [&](int i, Acc value) { acc[i] = combine(acc[i], value); });
  }

  template <class Out, int kCount>
  __device__ static void finish(Out& out, Acc (&acc)[kCount], u32 divisor, u32) {
    if (kOp == Op::kSum && divisor > 1) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) acc[i] = Element::divide(acc[i], divisor);
    }
    narrow_into<Element>(out, acc);
  }

 private:
  __device__ static Acc combine(Acc a, Acc b) {
    if constexpr (kOp == Op::kSum) return Element::add(a, b);
    if constexpr (kOp == Op::kProd) return Element::mul(a, b);
    if constexpr (kOp == Op::kMin) return Element::lesser(a, b);
    if constexpr (kOp == Op::kMax) return Element::greater(a, b);
  }
};

// The sum of two operands of a 16-bit type, in that type. It has the bits that Fold gives: float32 has more
// than twice the digits, so its own rounding never shows in such a sum.
template <class Element>
struct SumOfTwo {
  using Acc = u32;
  static constexpr int kPerWord = 4;
  static constexpr bool kWeighted = false, kMayOverflow = false;

  __device__ static Acc identity() { return 0x80008000; }

  __device__ static void next(Acc (&acc)[kPerWord], const uint4& word, u32) {
    const u32 pairs[] = {word.x, word.y, word.z, word.w};
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) acc[i] = Element::add_pairs(acc[i], pairs[i]);
  }

  __device__ static void finish(uint4& out, Acc (&acc)[kPerWord], u32, u32) {
    out = {acc[0], acc[1], acc[2], acc[3]};
  }
};

// The quicker fold, if there is one, for two operands and no divisor.
template <class F>
struct ForTwo {
  using Type = F;
};
template <>
struct ForTwo<Fold<Float16, Op::kSum>> {
  using Type = SumOfTwo<Float16>;
};
template <>
struct ForTwo<Fold<BFloat16, Op::kSum>> {
  using Type = SumOfTwo<BFloat16>;
};

// Calls f with the Fold of an operator.
template <class Element, class F>
__device__ inline void with_fold(Op op, F f) {
  switch (op) {
    case Op::kProd:
      return f(Fold<Element, Op::kProd>{});
    case Op::kMin:
      return f(Fold<Element, Op::kMin>{});
    case Op::kMax:
      return f(Fold<Element, Op::kMax>{});
    default:
      return f(Fold<Element, Op::kSum>{});
  }
}

// Stands for the element of a call that reduces nothing.
struct Bytes {
  static constexpr bool kFloat = false;
};

template <class Element>
constexpr bool is_bytes = false;
template <>
constexpr bool is_bytes<Bytes> = true;

}  // namespace ibchan::kernels
