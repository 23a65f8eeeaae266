// The loads and stores around one rule's arithmetic.
//
// source.py prints that arithmetic as Preparation, Direction and Descent, defines the constants
// that are used here, and then includes this file. With -ffp-contract=off every operation is one
// IEEE operation, so the bits depend neither on the CPU nor on how the work is split.

#include "kernel.h"

namespace {

constexpr int kOperandCount = sizeof kDtypes / sizeof *kDtypes, kMomentCount = kOperandCount - 2;
constexpr Dtype kWeights = kDtypes[1];

#define UNROLLED _Pragma("GCC unroll 32")

// Each tile takes two short loops: one long chain from load to square root, division and
// store is more than the CPU can overlap with the next.
void StepVectors(const Leaf& leaf, int64_t begin, int64_t end, uint64_t index) {
  constexpr int kTile = 256, kAhead = 512;
  // Local copies, since a store might change `leaf` for all that the compiler knows.
  char *value = leaf.value, *arrays[kOperandCount] = {(char*)leaf.source, (char*)leaf.weight};
  UNROLLED for (int m = 0; m < kMomentCount; ++m) arrays[2 + m] = leaf.moments[m];
  Floats in[kScalarCount + kOperandCount], *operands = in + kScalarCount;
  UNROLLED for (int i = 0; i < kScalarCount; ++i) in[i] = Splat(leaf.scalars[i]);
  Hashes hashes(leaf.key, index);

  for (int64_t tile = begin; tile < end; tile += kTile) {
    int64_t tile_end = tile + kTile < end ? tile + kTile : end;
    Words hashed[kTile / kLanes];
    Floats directions[kTile / kLanes];

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      hashed[i] = hashes.Next();
      UNROLLED for (int k = 0; k < kOperandCount; ++k) {
        __builtin_prefetch(arrays[k] + (at + kAhead) * ItemSize(kDtypes[k]));
        operands[k] = Load(kDtypes[k], arrays[k], at);
      }
      Floats out[1 + kMomentCount];
      Direction(in, out);
      directions[i] = out[0];
      UNROLLED for (int m = 1; m <= kMomentCount; ++m)
        Store(kDtypes[1 + m], arrays[1 + m], at, out[m], BufferNoise(hashed[i], m));
    }

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      Floats weight = Load(kWeights, arrays[1], at), descent;
      operands[0] = weight, operands[1] = directions[i];
      Descent(in, &descent);
      Store(kWeights, value, at, weight - descent, BufferNoise(hashed[i], 0));
      if (kEmitsUpdate) {
        Floats update = kWeights == kF32 ? -descent : Load(kWeights, value, at) - weight;
        Store(kWeights, value, at, update, Words{} + 0x80000000);
      }
    }
  }
}

void StepRange(const Leaf& leaf, int64_t begin, int64_t end) {
  constexpr int64_t kItem = ItemSize(kWeights);
  if (leaf.scalars[kActive] != 0)
    Walk(StepVectors, kDtypes, leaf, begin, end);
  else if (kEmitsUpdate)
    std::memset(leaf.value + begin * kItem, 0, (end - begin) * kItem);
}

// The order of inputs and outputs is that of `trace_preparation` in the printer.
void Prepare(const float* numbers, const uint32_t* seed, uint64_t count, uint32_t position,
             Leaf& leaf) {
  Floats in[kNumberCount + 5], out[kScalarCount + 2], *next = in;
  for (int i = 0; i < kNumberCount; ++i) *next++ = Splat(numbers[i]);
  const uint32_t words[] = {seed[0], seed[1], uint32_t(count), uint32_t(count >> 32), position};
  for (uint32_t word : words) *next++ = SplatBits(word);
  Preparation(in, out);
  for (int i = 0; i < kScalarCount; ++i) leaf.scalars[i] = out[i][0];
  for (int i = 0; i < 2; ++i) leaf.key[i] = ((Words)out[kScalarCount + i])[0];
}

const Kernel kKernel = {StepRange, Prepare, kNumberCount, kMomentCount};

}  // namespace

extern "C" __attribute__((visibility("default"))) const void* halfstep_kernel() { return &kKernel; }
