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

// 16-bit values, in the low halves of their lanes.
INLINE Words LoadHalves(const char* array, int64_t at) {
  Halves halves;
  std::memcpy(&halves, array + 2 * at, sizeof halves);
#if defined(__AVX2__)
  Words code;
  asm("vpmovzxwd %1, %0" : "=v"(code) : "v"(halves));  // GCC takes three steps
  return code;
#else
  return __builtin_convertvector(halves, Words);
#endif
}

INLINE Halves Narrowed(Words code) {
  Halves halves;
#if defined(HAS_AVX512)
  asm("vpmovdw %1, %0" : "=v"(halves) : "v"(code));
#elif defined(__AVX2__)
  asm("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(halves) : "x"(code));
#else
  halves = __builtin_convertvector(code, Halves);
#endif
  return halves;
}

// The values of float16 bits.
INLINE Floats WidenHalves(Words code) {
  // The inverse of the lift in kernels_pallas/formats/rounding.py.
  Words shifted = (code & 0x7FFF) << 13;
  Floats lifted = (Floats)(shifted + (113 << 23));
  Words magnitude = (Words)Min(lifted - 0x1p-14f, lifted * 0.5f);
  magnitude = lifted >= 0x1p17f ? shifted | 0x7F800000 : magnitude;
  return (Floats)(magnitude | (code >> 15) << 31);
}

INLINE Floats Load(Dtype dtype, const char* array, int64_t at) {
  if (dtype == kBf16) return (Floats)(LoadHalves(array, at) << 16);
  Floats x;
#if defined(__AVX2__) && defined(__F16C__)
  if (dtype == kF16) {
    asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(*(const char(*)[2 * kLanes])(array + 2 * at)));
    return x;
  }
#endif
  if (dtype == kF16) return WidenHalves(LoadHalves(array, at));
  std::memcpy(&x, array + 4 * at, sizeof x);
  return x;
}

// A bfloat16 comes in the high half of its lane, and a float16 in the low half.
INLINE void Store(Dtype dtype, char* array, int64_t at, Floats x) {
  if (dtype == kF32) {
    std::memcpy(array + 4 * at, &x, sizeof x);
    return;
  }
  Halves halves = Narrowed(dtype == kBf16 ? (Words)x >> 16 : (Words)x);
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
