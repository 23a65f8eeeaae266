// Vectors, and their loads and stores in each number format.
//
// These are the vector extensions of GCC and Clang, so the kernel builds for any x86 or Arm CPU.

#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace {

#if defined(__AVX2__)
constexpr int kLanes = 8;  // AVX-512 machines too: memory is the limit, not width
#else
constexpr int kLanes = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

enum Dtype : int32_t { kBf16, kF16, kF32, kE4m3, kE5m2 };  // as DTYPES in _cpu.py
constexpr int64_t ItemSize(Dtype dtype) { return dtype == kF32 ? 4 : dtype < kF32 ? 2 : 1; }

INLINE Floats Splat(float x) { return Floats{} + x; }
INLINE Floats Abs(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
#if defined(__AVX2__)
INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats Sqrt(Floats x) { return _mm256_sqrt_ps(x); }
#else
INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats Sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
#endif

INLINE Floats Load(Dtype dtype, const char* array, int64_t at) {
  if (dtype == kF32) {
    Floats x;
    std::memcpy(&x, array + 4 * at, sizeof x);
    return x;
  }
  Halves halves;
  std::memcpy(&halves, array + 2 * at, sizeof halves);
#if defined(__AVX2__) && defined(__F16C__)
  if (dtype == kF16) return _mm256_cvtph_ps((__m128i)halves);
#endif
#if defined(__AVX2__)
  Words code = (Words)_mm256_cvtepu16_epi32((__m128i)halves);  // GCC takes three steps
#else
  Words code = __builtin_convertvector(halves, Words);
#endif
  if (dtype == kBf16) return (Floats)(code << 16);
  // The inverse of ShortExponentCode's lift.
  Words shifted = (code & 0x7FFF) << 13;
  Floats lifted = (Floats)(shifted + (113 << 23));
  Words magnitude = (Words)Min(lifted - 0x1p-14f, lifted * 0.5f);
  magnitude = lifted >= 0x1p17f ? shifted | 0x7F800000 : magnitude;
  return (Floats)(magnitude | (code >> 15) << 31);
}

// The next two are explained in kernels_pallas/_rounding.py.
INLINE Words Bf16Code(Floats x, Words noise) {
  return ((Words)x + ((noise >> 16) & (Words)(Abs(x) < 0x1.FEp127f))) >> 16;
}

template <int kBits, int kMantissa, uint32_t kInf, uint32_t kNan>
INLINE Words ShortExponentCode(Floats x, Words noise, float smallest_normal, float largest) {
  constexpr int kDropped = 23 - kMantissa;
  Floats magnitude = Abs(x), clamped = Min(magnitude, Splat(largest));
  Floats lifted = clamped + Max(clamped, Splat(smallest_normal));
  Words code = ((Words)lifted - (Words)Splat(smallest_normal) + (noise >> (32 - kDropped)));
  code = magnitude == __builtin_inff() ? Words{} + kInf : code >> kDropped;
  code = x == x ? code : Words{} + kNan;
  return code | ((Words)x >> 31) << (kBits - 1);
}

INLINE void Store(Dtype dtype, char* array, int64_t at, Floats x, Words noise) {
  if (dtype == kF32) {
    std::memcpy(array + 4 * at, &x, sizeof x);
    return;
  }
  Words code = dtype == kBf16 ? Bf16Code(x, noise)
                              : ShortExponentCode<16, 10, 0x7C00, 0x7E00>(x, noise, 0x1p-14f, 65504);
#if defined(__AVX2__)
  Halves halves = (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)code),
                                           _mm256_extracti128_si256((__m256i)code, 1));
#else
  Halves halves = __builtin_convertvector(code, Halves);
#endif
  std::memcpy(array + 2 * at, &halves, sizeof halves);
}

// XLA's threads flush subnormals and torch's do not; the bits must not depend on the caller.
// Decaying moments also pass through subnormals, which some CPUs handle 100 times slower.
class FlushSubnormals {
 public:
#if defined(__SSE2__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif
 private:
  uint64_t saved_;
};

}  // namespace
