// The gradients' norm.

#pragma once

#include "vectors.h"

namespace {

// Sums (gradient * factor)^2 in 32 columns, whatever kLanes is.
double SumSquares(Dtype dtype, const char* grad, float factor, int64_t begin, int64_t end) {
  constexpr int kColumns = 32;
  Floats sums[kColumns / kLanes] = {};
  auto add_row = [&](const char* row) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kColumns / kLanes; ++i) {
      Floats x = Load(dtype, row, i * kLanes) * factor;
      sums[i] += x * x;
    }
  };
  int64_t item = ItemSize(dtype);
  for (; begin + kColumns <= end; begin += kColumns) add_row(grad + begin * item);
  char padded[kColumns * sizeof(float)] = {};
  std::memcpy(padded, grad + begin * item, (end - begin) * item);
  add_row(padded);
  double total = 0;
  for (int i = 0; i < kColumns; ++i) total += sums[i / kLanes][i % kLanes];
  return total;
}

}  // namespace
