// The kernels of `Round`: loads and stores with no arithmetic between them.

#pragma once

#include "kernel.h"

namespace {

template <Dtype kTarget>
INLINE void RoundVector(const char* source, char* value, int64_t at, Words noise) {
  Floats x = Load(kF32, source, at);
  x = x == x ? x : (Floats)((Words)x | 0x00400000);
  if (ItemSize(kTarget) > 1) return Store(kTarget, value, at, x, noise);
  Words code = kTarget == kE4m3 ? ShortExponentCode<8, 3, 0x7F, 0x7F>(x, noise, 0x1p-6f, 448)
                                : ShortExponentCode<8, 2, 0x7C, 0x7E>(x, noise, 0x1p-14f, 57344);
  Bytes bytes = __builtin_convertvector(code, Bytes);
  std::memcpy(value + at, &bytes, sizeof bytes);
}

template <Dtype kTarget>
void RoundVectors(const Leaf& leaf, int64_t begin, int64_t end, uint64_t index) {
  Hashes hashes(leaf.key, index, false);
  const char* source = leaf.source;
  char* value = leaf.value;
  for (int64_t at = begin; at < end; at += kPairLanes) {
    WordPair noise = BufferNoise(hashes.Next(), 0);
    RoundVector<kTarget>(source, value, at, noise.first);
    RoundVector<kTarget>(source, value, at + kLanes, noise.second);
  }
}

template <Dtype kTarget>
void RoundRange(const Leaf& leaf, int64_t begin, int64_t end) {
  const Dtype dtypes[] = {kF32, kTarget};
  Walk(RoundVectors<kTarget>, dtypes, leaf, begin, end);
}

template <Dtype kTarget>
constexpr Kernel kRounding = {RoundRange<kTarget>, nullptr, 0, 0};

}  // namespace
