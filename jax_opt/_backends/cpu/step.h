// The loads and stores around one rule's arithmetic.
//
// source.py prints that arithmetic as Preparation, Direction and Descent, defines the constants
// that are used here, and then includes this file. With -ffp-contract=off every operation is one
// IEEE operation, so the bits depend neither on the CPU nor on how the work is split.

#include "kernel.h"
#if defined(IS_INT8)
#include "int8.h"
#endif

namespace {

constexpr int kKeptCount = sizeof kDtypes / sizeof *kDtypes - 2;  // moments, and any scales
constexpr Dtype kWeights = kDtypes[1];

// Each tile takes several short loops: one long chain from load to square root, division and
// store is more than the CPU can overlap with the next.
void StepVectors(const Leaf& leaf, int64_t begin, int64_t end, uint64_t index) {
  constexpr int kAhead = 512;
  // Local copies, since a store might change `leaf` for all that the compiler knows.
  char *value = leaf.value, *arrays[2 + kKeptCount] = {(char*)leaf.source, (char*)leaf.weight};
  UNROLLED for (int m = 0; m < kKeptCount; ++m) arrays[2 + m] = leaf.moments[m];
  Floats in[kScalarCount + 2 + kMomentCount], *operands = in + kScalarCount;
  UNROLLED for (int i = 0; i < kScalarCount; ++i) in[i] = Splat(leaf.scalars[i]);
  Hashes hashes(leaf.key, index);

  for (int64_t tile = begin; tile < end; tile += kTile) {
    int64_t tile_end = tile + kTile < end ? tile + kTile : end;
    Words hashed[kTile / kLanes];
    Floats directions[kTile / kLanes];
#if defined(IS_INT8)
    Floats moments[kMomentCount][kTile / kLanes];
#endif

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      hashed[i] = hashes.Next();
      UNROLLED for (int k = 0; k < 2 + kMomentCount; ++k) {
        __builtin_prefetch(arrays[k] + (at + kAhead) * ItemSize(kDtypes[k]));
        if (kDtypes[k] <= kF32) operands[k] = Load(kDtypes[k], arrays[k], at);
      }
      Floats out[1 + kMomentCount];
#if defined(IS_INT8)
      LoadMoments(arrays + 2, at, operands + 2);
      Direction(in, out);
      UNROLLED for (int m = 0; m < kMomentCount; ++m) moments[m][i] = out[1 + m];
#else
      Direction(in, out);
      UNROLLED for (int m = 1; m <= kMomentCount; ++m)
        Store(kDtypes[1 + m], arrays[1 + m], at, out[m], BufferNoise(hashed[i], m));
#endif
      directions[i] = out[0];
    }

#if defined(IS_INT8)
    UNROLLED for (int m : kOrder)
      StoreMoment(m, arrays + 2, tile, (tile_end - tile) / kGroup, moments[m], moments[kOrder[0]],
                  hashed);
#endif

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

const Kernel kKernel = {StepRange, Prepare, kNumberCount, kKeptCount};

}  // namespace

extern "C" __attribute__((visibility("default"))) const void* halfstep_kernel() { return &kKernel; }
