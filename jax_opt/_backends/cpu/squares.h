// The gradients' norm.

#pragma once

#include "vectors.h"

namespace {

// Sums (gradient * factor)^2 over at most one stretch, as rows of kColumns. Each column is summed
// in float32, in order, as the Triton kernel's lanes do. In double precision the order of the rest
// all but never shows in the float32 total.
constexpr int64_t kColumns = 1024, kStretch = 32 * kColumns;

template <Dtype kDtype>
double SumStretch(const char* grad, float factor, int64_t size) {
  Floats sums[kColumns / kLanes];
  int64_t used = size < kColumns ? (size + kLanes - 1) / kLanes : kColumns / kLanes;
  for (int64_t i = 0; i < used; ++i) sums[i] = Floats{};
  auto add = [&](const char* array, int64_t at, uint64_t column) LAMBDA {
    Floats x = Load(kDtype, array, at) * factor;
    sums[column % kColumns / kLanes] += x * x;
  };
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) add(grad, at, at);
  if (at < size) {
    char padded[sizeof(Floats)] = {};
    std::memcpy(padded, grad + at * ItemSize(kDtype), (size - at) * ItemSize(kDtype));
    add(padded, 0, at);
  }
  constexpr int kTotals = 16;  // whatever kLanes is, so that every CPU gives the same bits
  double totals[kTotals] = {}, total = 0;
  for (int64_t i = 0; i < used; ++i)
    for (int lane = 0; lane < kLanes; ++lane) totals[i % (kTotals / kLanes) * kLanes + lane] += sums[i][lane];
  for (double part : totals) total += part;
  return total;
}

double SumSquares(Dtype dtype, const char* grad, float factor, int64_t begin, int64_t end) {
  auto sum = dtype == kBf16 ? SumStretch<kBf16> : dtype == kF16 ? SumStretch<kF16> : SumStretch<kF32>;
  double total = 0;
  for (; begin < end; begin += kStretch)
    total += sum(grad + begin * ItemSize(dtype), factor, end - begin < kStretch ? end - begin : kStretch);
  return total;
}

}  // namespace
