// The loop of a step whose moments are int8. kernels_pallas/formats/int8.py explains the format.
//
// source.py prints each moment's Decode, Measure, Scale and Code. A leaf's kept arrays are the codes
// of all its moments, then their scales. Every stretch that it is given is whole groups.

#pragma once

#include "kernel.h"

namespace {

constexpr int kGroupVectors = kGroup / kLanes;

INLINE Floats LoadCodes(bool is_signed, const char* array, int64_t at) {
  Ints codes;
#if defined(__AVX2__)  // GCC would widen each byte by itself
  const Bytes& bytes = *(const Bytes*)(array + at);
  if (is_signed)
    asm("vpmovsxbd %1, %0" : "=v"(codes) : "m"(bytes));
  else
    asm("vpmovzxbd %1, %0" : "=v"(codes) : "m"(bytes));
#else
  for (int lane = 0; lane < kLanes; ++lane)
    codes[lane] = is_signed ? int8_t(array[at + lane]) : uint8_t(array[at + lane]);
#endif
  return (Floats)codes;
}

INLINE void StoreCodes(char* array, int64_t at, Floats codes) {
#if defined(HAS_AVX512)
  Bytes bytes;
  asm("vpmovdb %1, %0" : "=v"(bytes) : "v"(codes));
#elif defined(__AVX2__)
  Halves bytes;
  asm("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0\n\tvpackuswb %0, %0, %0"
      : "=&x"(bytes)
      : "x"((Words)codes & 0xFF));
#else
  Bytes bytes = __builtin_convertvector((Words)codes, Bytes);
#endif
  std::memcpy(array + at, &bytes, kLanes);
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

INLINE Floats LoadScale(const char* array, int64_t at) {
  uint16_t high_half;
  std::memcpy(&high_half, array + at / kGroup * 2, 2);
  return SplatBits(uint32_t{high_half} << 16);
}

// Decodes the moments of the vector at `at`.
INLINE void LoadMoments(char* const* kept, int64_t at, Floats* moments) {
  UNROLLED for (int m : kOrder) {
    Floats in[] = {LoadCodes(kDtypes[2 + m] == kI8, kept[m], at),
                   LoadScale(kept[kMomentCount + m], at), m == kOrder[0] ? Floats{} : moments[kOrder[0]]};
    Decode(m, in, moments + m);
  }
}

// Encodes one moment of a tile. `values` becomes what they now decode to, if that is a root.
INLINE void StoreMoment(int m, char* const* kept, int64_t tile, int groups, Floats* values,
                        const Floats* roots, const Words* hashed) {
  Floats scales[kTile / kGroup];
  for (int group = 0; group < groups; ++group) {
    Floats largest = {};
    UNROLLED for (int v = 0; v < kGroupVectors; ++v) {
      int i = group * kGroupVectors + v;
      Floats in[] = {values[i], (Floats)BufferNoise(hashed[i], 1 + m), roots[i]};
      Measure(m, in, values + i);
      largest = v ? Max(largest, Abs(values[i])) : Abs(values[i]);
    }
    largest = LargestLane(largest);
    Scale(m, &largest, scales + group);
  }
  for (int group = 0; group < groups; ++group) {
    Floats scale = scales[group];
    uint16_t high_half = ((Words)scale)[0] >> 16;
    std::memcpy(kept[kMomentCount + m] + (tile / kGroup + group) * 2, &high_half, 2);
    UNROLLED for (int v = 0; v < kGroupVectors; ++v) {
      int i = group * kGroupVectors + v;
      Floats in[] = {values[i], scale, (Floats)BufferNoise(hashed[i], 1 + m)};
      Code(m, in, in);
      StoreCodes(kept[m], tile + i * kLanes, in[0]);
      if (kDtypes[2 + m] == kU8) Decode(m, in, values + i);
    }
  }
}

}  // namespace
