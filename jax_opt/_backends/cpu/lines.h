// The sums of a gradient's squares along its rows and along its columns, for a factored step.
//
// Squares are float32, as `counted_square` in kernels_pallas/rules/factored.py defines them. They
// are summed in double precision, so that the order all but never shows in a float32 result.

#pragma once

#include "pairs.h"

namespace {

typedef double Doubles __attribute__((vector_size(4 * kLanes), aligned(8), may_alias));
typedef uint64_t Longs __attribute__((vector_size(4 * kLanes)));

constexpr float kLargestSquare = 0x1p80f;

// Some rows of one matrix. Their sums replace `rows`, and those of their columns are added to
// `columns`, which has room for one more pair, and counts in kUnit.
struct Strip {
  const char *values, *scales;
  int64_t first, height, width;  // `first` is the index of its first element
  double *rows, *columns;
};

// The even or the odd lanes of floats that are not negative, as doubles over kUnit. Moving their
// bits into place is quicker than a conversion, which would compete with the additions.
constexpr double kUnit = 0x1p896;  // from the two biases of the exponent
INLINE Doubles Widened(Floats x, bool odd) {
  return (Doubles)((odd ? (Longs)x & 0xFFFFFFFF00000000 : (Longs)x << 32) >> 3);
}

// Where a column's sum lies in a strip's `columns`.
INLINE uint64_t PlaceOfColumn(bool alternates, uint64_t column) {
  uint64_t place = column % kPairLanes;
  uint64_t vector = alternates ? place % 2 : place / kLanes;
  uint64_t lane = alternates ? place / 2 : place % kLanes;
  return column - place + vector * kLanes + lane % 2 * kLanes / 2 + lane / 2;
}

// `load(at, count, use)` calls `use(offset, pair)` for each pair of the kSpan elements from `at` on,
// with zeros after the first `count`.
template <int kSpan, bool kChecksSquares, typename Load>
INLINE void SumRows(Load load, float factor, Strip strip) {
  for (int64_t row = 0; row < strip.height; ++row) {
    Doubles of_row[4] = {};
    int64_t first = strip.first + row * strip.width, column = 0;
    auto add = [&](int offset, FloatPair x) LAMBDA {
      x = x * Twice(Splat(factor));
      x = x * x;
      if (kChecksSquares) x = Select(x < Twice(Splat(kLargestSquare)), x, FloatPair{});
      UNROLLED for (int i = 0; i < 4; ++i) {
        Doubles wide = Widened(i < 2 ? x.first : x.second, i % 2);
        of_row[i] += wide;
        ((Doubles*)(strip.columns + column + offset))[i] += wide;
      }
    };
    for (; column + kSpan <= strip.width; column += kSpan) load(first + column, kSpan, add);
    if (column < strip.width) load(first + column, strip.width - column, add);
    Doubles total = (of_row[0] + of_row[1]) + (of_row[2] + of_row[3]);
    strip.rows[row] = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) strip.rows[row] += total[lane] * kUnit;
  }
}

// A square that must not count is rare, and shows in its row's sum. Only then is each one checked.
template <int kSpan, typename Load>
INLINE void SumLines(Load load, float factor, Strip strip) {
  SumRows<kSpan, false>(load, factor, strip);
  for (int64_t row = 0; row < strip.height; ++row) {
    if (strip.rows[row] < kLargestSquare) continue;
    std::memset(strip.columns, 0, (strip.width + kPairLanes) * sizeof(double));
    return SumRows<kSpan, true>(load, factor, strip);
  }
}

template <Dtype kDtype>
void SumPlainLines(float factor, const Strip& strip) {
  auto load = [values = strip.values](int64_t at, int64_t count, auto use) LAMBDA {
    __builtin_prefetch(values + (at + 1024) * ItemSize(kDtype));
    use(0, LoadFirst(kDtype == kBf16, kDtype, values, at, count));
  };
  SumLines<kPairLanes>(load, factor, strip);
}

}  // namespace
