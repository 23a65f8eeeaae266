// The gradients' norm.

#pragma once

#include "pairs.h"

namespace {

// Sums (gradient * factor)^2 over at most one chunk, as rows of kColumns. Each column is summed
// in float32, in order, as the Triton kernel's lanes do. In double precision the order of the rest
// all but never shows in the float32 total.
constexpr int64_t kColumns = 1024, kNormChunk = 32 * kColumns;

// `load(at)` gives a pair of vectors, with zeros past the end.
template <typename Load>
INLINE double SumColumns(Load load, float factor, int64_t size) {
  Floats sums[kColumns / kLanes];
  int64_t used = 2 * (size < kColumns ? (size + kPairLanes - 1) / kPairLanes : kColumns / kPairLanes);
  for (int64_t i = 0; i < used; ++i) sums[i] = Floats{};
  for (int64_t at = 0; at < size; at += kPairLanes) {
    FloatPair x = load(at) * Twice(Splat(factor));
    Floats* column = sums + uint64_t(at) % kColumns / kLanes;
    column[0] += x.first * x.first, column[1] += x.second * x.second;
  }
  constexpr int kTotals = 16;  // whatever kLanes is, so that every CPU gives the same bits
  double totals[kTotals] = {}, total = 0;
  for (int64_t i = 0; i < used; ++i)
    for (int lane = 0; lane < kLanes; ++lane) totals[i % (kTotals / kLanes) * kLanes + lane] += sums[i][lane];
  for (double part : totals) total += part;
  return total;
}

template <Dtype kDtype>
double SumChunk(const char* grad, const char*, float factor, int64_t size) {
  auto load = [&](int64_t at) LAMBDA { return LoadFirst(false, kDtype, grad, at, size - at); };
  return SumColumns(load, factor, size);
}

}  // namespace
