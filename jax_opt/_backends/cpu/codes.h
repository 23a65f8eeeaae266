// Loads and stores of one-byte codes. kernels_pallas/formats/coded.py explains them.
//
// source.py prints each moment's Decode, Measure, Magnitude, Scale and Code, and as Roots the start of
// Code up to its last square root. A leaf's kept arrays are the codes of all its moments, then their
// scales. Every chunk is whole groups.

#pragma once

#include "kernel.h"

namespace {

constexpr int kGroupPairs = kGroup / kPairLanes;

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

// In every lane.
INLINE Floats LargestLane(Floats x) {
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
  return Max(x, other);
#else
  return Max(Max(Splat(x[0]), Splat(x[1])), Max(Splat(x[2]), Splat(x[3])));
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

// `decode` is a printed one, for codes that have no leader.
template <typename Decoder>
INLINE FloatPair LoadCoded(Decoder decode, Dtype dtype, const char* codes, const char* scales,
                           int64_t at) {
  FloatPair in[] = {LoadCodes(dtype == kI8, codes, at), LoadScale(scales, at), {}};
  decode(0, in, in);
  return in[0];
}

#if defined(IS_WEIGHT_CODED)
// Encodes the new weights of the group at `at`, which it overwrites in `values`.
INLINE void StoreWeights(char* codes, char* scales, int64_t at, FloatPair* values,
                         const WordPair* hashed) {
  FloatPair largest = {}, scale;
  for (int v = 0; v < kGroupPairs; ++v) {
    FloatPair in[] = {values[v], (FloatPair)BufferNoise(hashed[v], 0), {}};
    MeasureWeight(0, in, values + v);
    MagnitudeWeight(0, values + v, in);
    largest = Max(largest, in[0]);
  }
  largest = Twice(LargestLane(Max(largest.first, largest.second)));
  ScaleWeight(0, &largest, &scale);
  StoreScale(scales, at, scale);
  for (int v = 0; v < kGroupPairs; ++v) {
    FloatPair in[] = {values[v], scale, (FloatPair)BufferNoise(hashed[v], 0)};
    CodeWeight(0, in, in);
    StoreCodes(kDtypes[1] == kI8, codes, at + v * kPairLanes, in[0]);
  }
}
#endif

#if defined(IS_CODED)
static_assert(kMomentCount <= 2, "a moment is measured against the leader that comes just before it");

// Decodes the moments of the group at `at` into `moments`, and calls `use(v)` for its pair v.
template <typename Use>
INLINE void LoadGroup(char* const* kept, int64_t at, FloatPair* moments, Use use) {
  FloatPair scales[kMomentCount];
  UNROLLED for (int m : kOrder) scales[m] = LoadScale(kept[kMomentCount + m], at);
  UNROLLED for (int v = 0; v < kGroupPairs; ++v) {
    UNROLLED for (int m : kOrder) {
      FloatPair in[] = {LoadCodes(kDtypes[2 + m] == kI8, kept[m], at + v * kPairLanes), scales[m],
                        m == kOrder[0] ? FloatPair{} : moments[kOrder[0]]};
      Decode(m, in, moments + m);
    }
    use(v);
  }
}

// Encodes a tile's moments, one after another. `before(i)` must make pair i of `values` and of
// `hashed`, and `after(i)` is other work. Both run inside these loops, to fill their waits.
template <typename Before, typename After>
INLINE void StoreMoments(char* const* kept, int64_t tile, int groups,
                         FloatPair (*values)[kTilePairs], const WordPair* hashed, Before before,
                         After after) {
  Floats scales[kTile / kGroup];
  // Pass k codes the moment that the pass before it has measured, and measures the next.
  UNROLLED for (int k = 0; k <= kMomentCount; ++k) {
    int coded = k ? kOrder[k - 1] : -1, measured = k < kMomentCount ? kOrder[k] : -1;
    // Roots are slow to arrive, so each group's are started while the group before it is coded.
    FloatPair roots[kGroupPairs][kRootsCount + 1];
    auto start_roots = [&](int group, int v) LAMBDA {
      int i = group * kGroupPairs + v;
      FloatPair in[] = {values[coded][i], Twice(scales[group]), (FloatPair)BufferNoise(hashed[i], 1 + coded)};
      Roots(coded, in, roots[v]);
    };
    UNROLLED for (int v = 0; k && v < kGroupPairs; ++v) start_roots(0, v);
    for (int group = 0; group < groups; ++group) {
      FloatPair scale = k ? Twice(scales[group]) : FloatPair{}, largest = {};
      UNROLLED for (int v = 0; v < kGroupPairs; ++v) {
        int i = group * kGroupPairs + v;
        FloatPair leader = {};
        if (coded < 0) {
          before(i);
        } else {
          FloatPair in[3 + kRootsCount] = {values[coded][i], scale,
                                           (FloatPair)BufferNoise(hashed[i], 1 + coded)};
          UNROLLED for (int r = 0; r < kRootsCount; ++r) in[3 + r] = roots[v][r];
          start_roots(group + 1 < groups ? group + 1 : group, v);
          Code(coded, in, in);
          StoreCodes(kDtypes[2 + coded] == kI8, kept[coded], tile + i * kPairLanes, in[0]);
          Decode(coded, in, &leader);
        }
        if (measured < 0) {
          after(i);
        } else {
          FloatPair* value = values[measured] + i;
          FloatPair in[] = {*value, (FloatPair)BufferNoise(hashed[i], 1 + measured), leader};
          Measure(measured, in, value);
          Magnitude(measured, value, in);
          largest = v ? Max(largest, in[0]) : in[0];
        }
      }
      scales[group] = Max(largest.first, largest.second);
    }
    for (int group = 0; measured >= 0 && group < groups; ++group) {
      FloatPair scale = Twice(LargestLane(scales[group]));
      Scale(measured, &scale, &scale);
      StoreScale(kept[kMomentCount + measured], tile + group * kGroup, scale);
      scales[group] = scale.first;
    }
  }
}
#endif

}  // namespace
