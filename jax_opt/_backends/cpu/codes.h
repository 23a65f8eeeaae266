// Loads and stores of one-byte codes. kernels_pallas/formats/coded.py explains them.
// Every chunk is whole groups.

#pragma once

#include "kernel.h"

namespace {

typedef uint8_t PairBytes __attribute__((vector_size(kPairLanes), aligned(1), may_alias));
typedef int16_t PairShorts __attribute__((vector_size(2 * kPairLanes)));

// Codes are always taken apart into even and odd ones. If the floats are not, the codes are
// shuffled so that this gives them the floats' order.
INLINE PairBytes Shuffled(PairBytes bytes, bool to_memory) {
  if (kAlternates) return bytes;
  PairBytes shuffled;
  UNROLLED for (int i = 0; i < kPairLanes; ++i)
    shuffled[i] = bytes[to_memory ? i % kLanes * 2 + i / kLanes : i % 2 * kLanes + i / 2];
  return shuffled;
}

INLINE FloatPair LoadCodes(bool is_signed, const char* array, int64_t at) {
  PairBytes bytes = Shuffled(*(const PairBytes*)(array + at), false);
  Ints both;
#if defined(__AVX2__)  // GCC would widen each half by itself
  if (is_signed)
    asm("vpmovsxbw %1, %0" : "=v"(both) : "vm"(bytes));
  else
    asm("vpmovzxbw %1, %0" : "=v"(both) : "vm"(bytes));
#else
  both = (Ints)__builtin_convertvector(bytes, PairShorts);
  if (is_signed) both = (Ints)((PairShorts)both << 8 >> 8);
#endif
  return {(Floats)(is_signed ? both << 16 >> 16 : both & 0xFFFF), (Floats)(both >> 16)};
}

INLINE void StoreCodes(bool is_signed, char* array, int64_t at, FloatPair codes) {
  Words both = Joined((Words)codes.first, (Words)codes.second << 16);
  PairBytes bytes;
#if defined(HAS_AVX512)
  asm("vpmovwb %1, %0" : "=v"(bytes) : "v"(both));
#elif defined(__AVX2__)
  if (is_signed)
    asm("vextracti128 $1, %1, %0\n\tvpacksswb %0, %x1, %0" : "=&x"(bytes) : "x"(both));
  else
    asm("vextracti128 $1, %1, %0\n\tvpackuswb %0, %x1, %0" : "=&x"(bytes) : "x"(both));
#else
  bytes = __builtin_convertvector((PairShorts)both, PairBytes);
#endif
  *(PairBytes*)(array + at) = Shuffled(bytes, true);
}

INLINE void KeepLargest(Floats& largest, FloatPair x, bool is_first) {
  largest = is_first ? Max(x.first, x.second) : Max(largest, Max(x.first, x.second));
}

// In every lane.
INLINE FloatPair LargestLane(Floats x) {
#if defined(__AVX2__)
  Floats other;
#if defined(HAS_AVX512)
  asm("vshuff32x4 $0x4E, %1, %1, %0" : "=v"(other) : "v"(x));
  x = Max(x, other);
  asm("vshuff32x4 $0xB1, %1, %1, %0" : "=v"(other) : "v"(x));
#else
  asm("vperm2f128 $1, %1, %1, %0" : "=x"(other) : "x"(x));
#endif
  x = Max(x, other);
  asm("vpermilps $0x4E, %1, %0" : "=v"(other) : "v"(x));
  x = Max(x, other);
  asm("vpermilps $0xB1, %1, %0" : "=v"(other) : "v"(x));
  return Twice(Max(x, other));
#else
  return Twice(Max(Max(Splat(x[0]), Splat(x[1])), Max(Splat(x[2]), Splat(x[3]))));
#endif
}

INLINE FloatPair LoadScale(const char* array, int64_t at) {
  int16_t high_half;
  std::memcpy(&high_half, array + uint64_t(at) / kGroup * 2, 2);
  return Twice((Floats)((Words)(PairShorts{} + high_half) << 16));
}

INLINE void StoreScale(char* array, int64_t at, FloatPair scale) {
  uint16_t high_half = ((Words)scale.first)[0] >> 16;
  std::memcpy(array + uint64_t(at) / kGroup * 2, &high_half, 2);
}

}  // namespace
