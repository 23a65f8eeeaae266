// Vectors, and their loads and stores in each number format.
//
// These are the vector extensions of GCC and Clang, so the kernel builds for any x86 or Arm CPU.
// The few x86 instructions that they do not reach are written as assembly: <immintrin.h> would
// treble the time that each rule's kernel takes to build.

#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

namespace {

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HAS_AVX512
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));

enum Dtype : int32_t { kBf16, kF16, kF32, kE4m3, kE5m2, kI8, kU8 };  // as DTYPES in source.py
constexpr int64_t ItemSize(Dtype dtype) { return dtype == kF32 ? 4 : dtype < kF32 ? 2 : 1; }

INLINE Floats Splat(float x) { return x - Floats{}; }  // adding zero would lose the sign of -0
INLINE Floats Abs(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
#if defined(__AVX2__)
INLINE Floats Min(Floats a, Floats b) {
  asm("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}
INLINE Floats Max(Floats a, Floats b) {
  asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}
INLINE Floats Sqrt(Floats x) {
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
}
#else
INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats Sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
#endif

INLINE Words Min(Words a, Words b) { return a < b ? a : b; }
INLINE Words Max(Words a, Words b) { return a > b ? a : b; }
INLINE Ints Min(Ints a, Ints b) { return a < b ? a : b; }
INLINE Ints Max(Ints a, Ints b) { return a > b ? a : b; }

INLINE Floats Load(Dtype dtype, const char* array, int64_t at) {
  if (dtype == kF32) {
    Floats x;
    std::memcpy(&x, array + 4 * at, sizeof x);
    return x;
  }
  Halves halves;
  std::memcpy(&halves, array + 2 * at, sizeof halves);
#if defined(__AVX2__) && defined(__F16C__)
  if (dtype == kF16) {
    Floats x;
    asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(halves));
    return x;
  }
#endif
#if defined(__AVX2__)
  Words code;
  asm("vpmovzxwd %1, %0" : "=v"(code) : "v"(halves));  // GCC takes three steps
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

// The next two are explained in kernels_pallas/formats/rounding.py.
INLINE Words WithNoise(Floats x, Words noise) {  // its high half is the bfloat16
#if defined(HAS_AVX512)  // where an addition takes a mask at no cost
  return Abs(x) < 0x1.FEp127f ? (Words)x + (noise >> 16) : (Words)x;
#else
  return (Words)x + ((noise >> 16) & (Words)(Abs(x) < 0x1.FEp127f));
#endif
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
  if (ItemSize(dtype) == 1) {
    Words code = dtype == kE4m3 ? ShortExponentCode<8, 3, 0x7F, 0x7F>(x, noise, 0x1p-6f, 448)
                                : ShortExponentCode<8, 2, 0x7C, 0x7E>(x, noise, 0x1p-14f, 57344);
    *(Bytes*)(array + at) = __builtin_convertvector(code, Bytes);
    return;
  }
  Words code = dtype == kBf16 ? WithNoise(x, noise) >> 16
                              : ShortExponentCode<16, 10, 0x7C00, 0x7E00>(x, noise, 0x1p-14f, 65504);
#if defined(HAS_AVX512)
  Halves halves;
  asm("vpmovdw %1, %0" : "=v"(halves) : "v"(code));
#elif defined(__AVX2__)
  Halves halves;
  asm("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(halves) : "x"(code));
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
  FlushSubnormals() : saved_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved_); }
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
