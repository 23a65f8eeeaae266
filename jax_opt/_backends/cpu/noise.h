// The per-element part of kernels_pallas/elementwise/noise.py.

#pragma once

#include "pairs.h"

namespace {

// The hashes of consecutive indices that have the same high word, a pair of vectors at a time.
class Hashes {
 public:
  INLINE Hashes(const uint32_t key[2], uint64_t index, bool alternates) {
    uint32_t low = index, high = index >> 32;
    strided_ = (Places(alternates) + Each(low)) * Each(kIndexStride) + Each(key[0] + high * kMixer);
    second_ = key[1] + high * kSecondMixer;
  }

  INLINE WordPair Next() {
    WordPair word = (strided_ ^ strided_ >> Each(16)) * Each(kMixer) + Each(second_);
    strided_ = strided_ + Each(kPairLanes * kIndexStride);
    return word ^ word >> Each(15);
  }

 private:
  static constexpr uint32_t kIndexStride = 0x9E3779B1, kMixer = 0x85EBCA6B, kSecondMixer = 0xC2B2AE35;
  WordPair strided_;
  uint32_t second_;
};

INLINE WordPair BufferNoise(WordPair hashed, int buffer) {
  uint32_t multiplier = 1;
#pragma GCC unroll 8
  for (int i = 0; i <= buffer; ++i) multiplier *= 0x915F77F5;
  return hashed * Each(multiplier);
}

}  // namespace
