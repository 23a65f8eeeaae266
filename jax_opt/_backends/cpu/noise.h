// The per-element part of kernels_pallas/elementwise/noise.py.

#pragma once

#include "vectors.h"

namespace {

// The hashes of consecutive indices that have the same high word, a vector at a time.
class Hashes {
 public:
  INLINE Hashes(const uint32_t key[2], uint64_t index) {
    uint32_t low = index, high = index >> 32;
    for (int lane = 0; lane < kLanes; ++lane) strided_[lane] = lane;
    strided_ = (strided_ + low) * kIndexStride + (key[0] + high * kMixer);
    second_ = key[1] + high * kSecondMixer;
  }

  INLINE Words Next() {
    Words word = (strided_ ^ strided_ >> 16) * kMixer + second_;
    strided_ += kLanes * kIndexStride;
    return word ^ word >> 15;
  }

 private:
  static constexpr uint32_t kIndexStride = 0x9E3779B1, kMixer = 0x85EBCA6B, kSecondMixer = 0xC2B2AE35;
  Words strided_;
  uint32_t second_;
};

INLINE Words BufferNoise(Words hashed, int buffer) {
  uint32_t multiplier = 1;
#pragma GCC unroll 8
  for (int i = 0; i <= buffer; ++i) multiplier *= 0x915F77F5;
  return hashed * multiplier;
}

}  // namespace
