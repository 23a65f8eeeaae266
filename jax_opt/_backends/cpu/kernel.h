// What the runtime and each rule's library know of one another, and the walk over a leaf.

#pragma once

#include "pairs.h"

namespace {

constexpr int kMostMoments = 8, kMostScalars = 32;
constexpr int kGroup = 64;  // the codes that share a scale, as in kernels_pallas/formats/coded.py
constexpr int kTile = 512;  // the elements that a step's loops take in turn
constexpr int kTilePairs = kTile / kPairLanes;

struct Kernel;
struct Strip;

struct Leaf {
  const Kernel* kernel;
  int64_t size;
  uint32_t key[2];
  uint64_t origin;      // the index of its first element in the whole array
  const int64_t* gaps;  // (run, gap) pairs, as in kernels_pallas/elementwise/indexing.py
  int64_t gap_count;
  const char* source;  // the gradient, or the values to round
  const char* weight;
  char* value;  // the new weight, or its update
  char* moments[kMostMoments];  // then the scales of those, the weight and the source; the factors
  int64_t matrices, height, width;  // of the whole array, if there are factors
  float scalars[kMostScalars];
};

struct Kernel {
  void (*run)(const Leaf&, int64_t begin, int64_t end);
  // Derives a leaf's scalars and key.
  void (*prepare)(const float* numbers, const uint32_t* seed, uint64_t count, uint32_t position,
                  float recent_rate, Leaf&);
  int number_count;  // the hyperparameters, then the factor of the gradients
  int moment_count;  // of all the arrays in a leaf's `moments`
  int factor_count;
  // For a kernel that adds to a coded gradient: the sum of squares of one chunk of such codes.
  double (*sum_squares)(const char* codes, const char* scales, float factor, int64_t size);
  void (*sum_lines)(float factor, const Strip&);  // likewise, and its lanes alternate
};

// Runs whole pairs of vectors, whose first element has the given index.
using Loop = void (*)(const Leaf&, int64_t begin, int64_t end, uint64_t index);

// Runs fewer than kPairLanes elements through the same loop, on padded copies.
void RunTail(Loop loop, const Dtype* dtypes, const Leaf& leaf, int64_t begin, int64_t end,
             uint64_t index) {
  char padded[3 + kMostMoments][sizeof(FloatPair)] = {};
  auto pad = [&](int slot, const char* array, Dtype dtype) {
    int64_t item = ItemSize(dtype);
    std::memcpy(padded[slot], array + begin * item, (end - begin) * item);
    return padded[slot];
  };
  auto put_back = [&](char* array, const char* copy, Dtype dtype) {
    std::memcpy(array + begin * ItemSize(dtype), copy, (end - begin) * ItemSize(dtype));
  };
  int moments = leaf.kernel->moment_count - leaf.kernel->factor_count;
  Leaf copy = leaf;
  copy.source = pad(0, leaf.source, dtypes[0]);
  copy.weight = pad(1, leaf.weight, dtypes[1]);
  copy.value = pad(2, leaf.value, dtypes[1]);  // some steps leave it as it is
  for (int m = 0; m < moments; ++m) copy.moments[m] = pad(3 + m, leaf.moments[m], dtypes[2 + m]);
  loop(copy, 0, kPairLanes, index);
  put_back(leaf.value, copy.value, dtypes[1]);
  for (int m = 0; m < moments; ++m) put_back(leaf.moments[m], copy.moments[m], dtypes[2 + m]);
}

// `dtypes` are those of the source, the value and the moments.
void Walk(Loop loop, const Dtype* dtypes, const Leaf& leaf, int64_t begin, int64_t end) {
  auto lesser = [](int64_t a, int64_t b) { return a < b ? a : b; };
  while (begin < end) {  // one chunk of consecutive indices with one high word at a time
    uint64_t index = leaf.origin + begin;
    int64_t stop = end;
    for (int i = 0; i < leaf.gap_count; ++i) {
      int64_t run = leaf.gaps[2 * i], runs_before = begin / run;
      index += runs_before * leaf.gaps[2 * i + 1];
      stop = lesser(stop, (runs_before + 1) * run);
    }
    stop = lesser(stop, begin + (int64_t{1} << 32) - uint32_t(index));
    int64_t tail = stop - (stop - begin) % kPairLanes;
    loop(leaf, begin, tail, index);
    if (tail < stop) RunTail(loop, dtypes, leaf, tail, stop, index + tail - begin);
    begin = stop;
  }
}

}  // namespace
