// kernels_pallas/_bodies.py again, vectorised and in place.
//
// With -ffp-contract=off every operation is one IEEE operation, so the bits depend neither on
// the CPU nor on how the work is split.

#pragma once

#include <algorithm>

#include "vectors.h"

namespace {

// ---- Noise, as in kernels_pallas/_noise.py ----

constexpr uint32_t kIndexStride = 0x9E3779B1, kGenerator = 0x915F77F5;

INLINE Words StridedIndices(uint32_t first_index, uint32_t key0) {
  Words strided;
  for (int lane = 0; lane < kLanes; ++lane) strided[lane] = (first_index + lane) * kIndexStride + key0;
  return strided;
}

INLINE Words Hash(Words strided, uint32_t key1) {
  Words word = (strided ^ strided >> 16) * 0x85EBCA6B + key1;
  return word ^ word >> 15;
}

constexpr uint32_t BufferMultiplier(int buffer) {
  return buffer < 0 ? 1 : kGenerator * BufferMultiplier(buffer - 1);
}

// ---- The bodies ----

struct Scalars {  // the first fields of Scalars in kernels_pallas/_rules.py
  float rate, decay, grad_factor, active, keep1, gain1, keep2, gain2, debias2, eps;
};

enum Rule : int32_t { kRound, kSgd, kNesterov, kAdam };  // as in _cpu.py
enum Decay : int32_t { kNoDecay, kL2, kDecoupled };
constexpr int kMaxBuffers = 4;

// For kRound, `grad` is the value, and the one buffer is only written.
struct Leaf {
  Rule rule;
  Decay decay;
  int32_t buffers;  // the weight and its moments
  int32_t emits_update;
  Dtype grad_dtype, weight_dtype, state_dtype;
  int32_t gap_count;
  uint32_t key[2];
  int64_t size;
  const int64_t* gaps;  // (run, gap) pairs, as in kernels_pallas/_indexing.py
  const char* grad;
  const char* weight;
  char* out[kMaxBuffers];  // the new weight or its update; then the moments, in place
};

// Each tile takes two short loops: one long chain from load to square root, division and
// store is more than the CPU can overlap with the next.
INLINE void StepVectors(const Leaf leaf, const Scalars s, int64_t begin, int64_t end, uint32_t index) {
  constexpr int kTile = 256, kAhead = 512;
  Words strided = StridedIndices(index, leaf.key[0]);
  for (int64_t tile = begin; tile < end; tile += kTile) {
    int64_t tile_end = std::min(tile + kTile, end);
    Words hashes[kTile / kLanes];
    Floats directions[kTile / kLanes];

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      Words hashed = hashes[i] = Hash(strided, leaf.key[1]);
      strided += kLanes * kIndexStride;
      __builtin_prefetch(leaf.grad + (at + kAhead) * ItemSize(leaf.grad_dtype));
      __builtin_prefetch(leaf.weight + (at + kAhead) * ItemSize(leaf.weight_dtype));
      auto moment = [&](int buffer) __attribute__((always_inline)) {
        __builtin_prefetch(leaf.out[buffer] + (at + kAhead) * ItemSize(leaf.state_dtype));
        return Load(leaf.state_dtype, leaf.out[buffer], at);
      };
      auto keep = [&](int buffer, Floats value) __attribute__((always_inline)) {
        Store(leaf.state_dtype, leaf.out[buffer], at, value, hashed * BufferMultiplier(buffer));
        return value;
      };
      Floats grad = Load(leaf.grad_dtype, leaf.grad, at) * s.grad_factor;
      if (leaf.decay == kL2) grad += Load(leaf.weight_dtype, leaf.weight, at) * s.decay;

      Floats direction = grad;
      if (leaf.rule == kAdam) {
        Floats mean = moment(1), rms = moment(2);
        mean = keep(1, mean * s.keep1 + grad * s.gain1);
        rms = keep(2, Sqrt(rms * s.keep2 * rms + grad * s.gain2 * grad));
        if (leaf.buffers == 4) {
          Floats peak = moment(3);
          rms = keep(3, peak == peak ? Max(peak, rms) : peak);
        }
        direction = mean / (rms * s.debias2 + s.eps);
      } else if (leaf.buffers == 2) {
        direction = keep(1, moment(1) * s.keep1 + grad * s.gain1);
        if (leaf.rule == kNesterov) direction = grad + direction * s.keep2;
      }
      directions[i] = direction;
    }

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      Floats weight = Load(leaf.weight_dtype, leaf.weight, at);
      Floats descent = directions[i] * s.rate;
      if (leaf.decay == kDecoupled) descent += weight * s.decay;
      Store(leaf.weight_dtype, leaf.out[0], at, weight - descent, hashes[i] * BufferMultiplier(0));
      if (leaf.emits_update) {
        Floats update = leaf.weight_dtype == kF32 ? -descent
                                                  : Load(leaf.weight_dtype, leaf.out[0], at) - weight;
        Store(leaf.weight_dtype, leaf.out[0], at, update, Words{} + 0x80000000);
      }
    }
  }
}

// A copy of the loop with the usual choices made at compile time.
template <Dtype kWeights>
void StepDefaultAdam(Leaf leaf, const Scalars& s, int64_t begin, int64_t end, uint32_t index) {
  leaf.rule = kAdam, leaf.buffers = 3;
  leaf.grad_dtype = leaf.weight_dtype = kWeights, leaf.state_dtype = kBf16;
  StepVectors(leaf, s, begin, end, index);
}

void RoundVectors(const Leaf leaf, int64_t begin, int64_t end, uint32_t index) {
  Words strided = StridedIndices(index, leaf.key[0]);
  for (int64_t at = begin; at < end; at += kLanes, strided += kLanes * kIndexStride) {
    Words noise = Hash(strided, leaf.key[1]) * BufferMultiplier(0);
    Floats x = Load(kF32, leaf.grad, at);
    x = x == x ? x : (Floats)((Words)x | 0x00400000);
    if (ItemSize(leaf.weight_dtype) > 1) {
      Store(leaf.weight_dtype, leaf.out[0], at, x, noise);
      continue;
    }
    Words code = leaf.weight_dtype == kE4m3
                     ? ShortExponentCode<8, 3, 0x7F, 0x7F>(x, noise, 0x1p-6f, 448)
                     : ShortExponentCode<8, 2, 0x7C, 0x7E>(x, noise, 0x1p-14f, 57344);
    Bytes bytes = __builtin_convertvector(code, Bytes);
    std::memcpy(leaf.out[0] + at, &bytes, sizeof bytes);
  }
}

__attribute__((noinline)) void RunVectors(const Leaf& leaf, const Scalars& s, int64_t begin,
                                          int64_t end, uint32_t index) {
  if (leaf.rule == kRound) return RoundVectors(leaf, begin, end, index);
  if (leaf.rule == kAdam && leaf.buffers == 3 && leaf.state_dtype == kBf16 &&
      leaf.grad_dtype == leaf.weight_dtype) {
    if (leaf.weight_dtype == kBf16) return StepDefaultAdam<kBf16>(leaf, s, begin, end, index);
    if (leaf.weight_dtype == kF16) return StepDefaultAdam<kF16>(leaf, s, begin, end, index);
  }
  StepVectors(leaf, s, begin, end, index);
}

// Runs fewer than kLanes elements through the same loop, on padded copies.
void RunTail(const Leaf& leaf, const Scalars& s, int64_t begin, int64_t end, uint32_t index) {
  char padded[2 + kMaxBuffers][sizeof(Floats)] = {};
  auto pad = [&](int slot, const char* array, Dtype dtype) {
    int64_t item = ItemSize(dtype);
    if (array) std::memcpy(padded[slot], array + begin * item, (end - begin) * item);
    return padded[slot];
  };
  Leaf copy = leaf;
  copy.grad = pad(0, leaf.grad, leaf.grad_dtype);
  copy.weight = pad(1, leaf.weight, leaf.weight_dtype);
  copy.out[0] = padded[2];
  for (int b = 1; b < leaf.buffers; ++b) copy.out[b] = pad(2 + b, leaf.out[b], leaf.state_dtype);
  RunVectors(copy, s, 0, kLanes, index);
  for (int b = 0; b < leaf.buffers; ++b) {
    int64_t item = ItemSize(b ? leaf.state_dtype : leaf.weight_dtype);
    std::memcpy(leaf.out[b] + begin * item, copy.out[b], (end - begin) * item);
  }
}

void RunRange(const Leaf& leaf, const Scalars& s, int64_t begin, int64_t end) {
  if (leaf.rule != kRound && s.active == 0) {
    int64_t item = ItemSize(leaf.weight_dtype);
    if (leaf.emits_update) std::memset(leaf.out[0] + begin * item, 0, (end - begin) * item);
    return;
  }
  while (begin < end) {  // one stretch of consecutive indices at a time
    int64_t index = begin, stop = end;
    for (int i = 0; i < leaf.gap_count; ++i) {
      int64_t run = leaf.gaps[2 * i], runs_before = begin / run;
      index += runs_before * leaf.gaps[2 * i + 1];
      stop = std::min(stop, (runs_before + 1) * run);
    }
    int64_t tail = stop - (stop - begin) % kLanes;
    RunVectors(leaf, s, begin, tail, index);
    if (tail < stop) RunTail(leaf, s, tail, stop, index + tail - begin);
    begin = stop;
  }
}

// Sums (gradient * factor)^2 in 32 columns, whatever kLanes is.
double SumSquares(const Leaf& leaf, float factor, int64_t begin, int64_t end) {
  constexpr int kColumns = 32;
  Floats sums[kColumns / kLanes] = {};
  auto add_row = [&](const char* row) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kColumns / kLanes; ++i) {
      Floats x = Load(leaf.grad_dtype, row, i * kLanes) * factor;
      sums[i] += x * x;
    }
  };
  int64_t item = ItemSize(leaf.grad_dtype);
  for (; begin + kColumns <= end; begin += kColumns) add_row(leaf.grad + begin * item);
  char padded[kColumns * sizeof(float)] = {};
  std::memcpy(padded, leaf.grad + begin * item, (end - begin) * item);
  add_row(padded);
  double total = 0;
  for (int i = 0; i < kColumns; ++i) total += sums[i / kLanes][i % kLanes];
  return total;
}

}  // namespace
