// A step works on two vectors at once.
//
// Their instructions take turns, which gives the CPU work while it waits for a root or a quotient.
// A pair of bfloat16 is also one whole vector in memory. If every float operand is bfloat16, the
// elements alternate: the first vector takes the even ones and the second the odd ones, since those
// come apart and together again without moving between lanes.

#pragma once

#include "vectors.h"

namespace {

constexpr int kPairLanes = 2 * kLanes;

template <typename Vector>
struct Pair {
  Vector first, second;

  Pair() = default;
  INLINE Pair(Vector first, Vector second) : first(first), second(second) {}
  // Left to itself, GCC may copy a struct in narrower pieces, and a load of a whole vector stalls.
  INLINE Pair(const Pair& other) : first(other.first), second(other.second) {}
  INLINE void operator=(const Pair& other) { first = other.first, second = other.second; }

  template <typename Other>
  INLINE explicit operator Pair<Other>() const {
    return {(Other)first, (Other)second};
  }
};
using FloatPair = Pair<Floats>;
using WordPair = Pair<Words>;
using IntPair = Pair<Ints>;

template <typename Vector>
INLINE Pair<Vector> Twice(Vector x) {
  return {x, x};
}

INLINE WordPair Each(uint32_t word) { return Twice(Words{} + word); }

#define INFIX(symbol, Result)                                           \
  template <typename Vector>                                            \
  INLINE Pair<Result> operator symbol(Pair<Vector> x, Pair<Vector> y) { \
    return {x.first symbol y.first, x.second symbol y.second};          \
  }
INFIX(+, Vector) INFIX(-, Vector) INFIX(*, Vector) INFIX(/, Vector) INFIX(<<, Vector)
INFIX(>>, Vector) INFIX(&, Vector) INFIX(|, Vector) INFIX(^, Vector)
INFIX(==, Ints) INFIX(!=, Ints) INFIX(<, Ints) INFIX(<=, Ints) INFIX(>, Ints) INFIX(>=, Ints)

#define FOR_EACH(Function)                                                   \
  template <typename Vector, typename... Others>                             \
  INLINE Pair<Vector> Function(Pair<Vector> x, Others... y) {                \
    return {Function(x.first, y.first...), Function(x.second, y.second...)}; \
  }
FOR_EACH(Abs) FOR_EACH(Sqrt) FOR_EACH(Min) FOR_EACH(Max)

template <typename Vector>
INLINE Pair<Vector> operator-(Pair<Vector> x) {
  return {-x.first, -x.second};
}

template <typename Vector>
INLINE Pair<Vector> Select(IntPair condition, Pair<Vector> x, Pair<Vector> y) {
  return {condition.first ? x.first : y.first, condition.second ? x.second : y.second};
}

template <typename Target, typename Vector>
INLINE Target Convert(Pair<Vector> x) {
  using To = decltype(Target::first);
  return {__builtin_convertvector(x.first, To), __builtin_convertvector(x.second, To)};
}

// Where each lane's element lies among the pair's.
INLINE WordPair Places(bool alternates) {
  WordPair places;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    places.first[lane] = alternates ? 2 * lane : lane;
    places.second[lane] = alternates ? 2 * lane + 1 : kLanes + lane;
  }
  return places;
}

// The low halves of one and the high halves of the other.
INLINE Words Joined(Words low, Words high) {
#if defined(__AVX2__) && !defined(HAS_AVX512)  // AVX-512 does the plain form in one instruction
  asm("vpblendw $0xAA, %2, %1, %0" : "=x"(low) : "x"(low), "x"(high));
  return low;
#else
  return (low & 0xFFFF) | (high & 0xFFFF0000);
#endif
}

INLINE FloatPair LoadPair(bool alternates, Dtype dtype, const char* array, int64_t at) {
  if (!alternates) return {Load(dtype, array, at), Load(dtype, array, at + kLanes)};
  Words both;
  std::memcpy(&both, array + 2 * at, sizeof both);
  return {(Floats)(both << 16), (Floats)(both & 0xFFFF0000)};
}

// The same where only `count` elements may be left, after which it gives zeros.
INLINE FloatPair LoadFirst(bool alternates, Dtype dtype, const char* array, int64_t at, int64_t count) {
  if (count >= kPairLanes) return LoadPair(alternates, dtype, array, at);
  char padded[sizeof(FloatPair)] = {};
  std::memcpy(padded, array + at * ItemSize(dtype), count * ItemSize(dtype));
  return LoadPair(alternates, dtype, padded, 0);
}

// Float32 values, in the order that the other operands have.
INLINE FloatPair LoadFloats(bool alternates, const float* values) {
  FloatPair x = LoadPair(false, kF32, (const char*)values, 0), taken;
  if (!alternates) return x;
#if defined(__AVX2__) && !defined(HAS_AVX512)  // GCC would move the lanes one by one
  asm("vshufps $0x88, %2, %1, %0\n\tvpermpd $0xD8, %0, %0" : "=x"(taken.first) : "x"(x.first), "x"(x.second));
  asm("vshufps $0xDD, %2, %1, %0\n\tvpermpd $0xD8, %0, %0" : "=x"(taken.second) : "x"(x.first), "x"(x.second));
#else
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    const Floats& half = lane < kLanes / 2 ? x.first : x.second;
    taken.first[lane] = half[2 * lane % kLanes], taken.second[lane] = half[2 * lane % kLanes + 1];
  }
#endif
  return taken;
}

INLINE FloatPair WidenHalves(WordPair x) { return {WidenHalves(x.first), WidenHalves(x.second)}; }

INLINE void StorePair(bool alternates, Dtype dtype, char* array, int64_t at, FloatPair x) {
  if (!alternates) {
    Store(dtype, array, at, x.first);
    Store(dtype, array, at + kLanes, x.second);
    return;
  }
  Words both = Joined((Words)x.first >> 16, (Words)x.second);
  std::memcpy(array + 2 * at, &both, sizeof both);
}

}  // namespace
