// The sums of a gradient's squares along its rows and along its columns, for a factored step.
//
// Squares are float32, as `counted_square` in kernels_pallas/rules/factored.py defines them. They
// are summed in double precision, so that the order all but never shows in a float32 result.

#pragma once

#include "pairs.h"

namespace {

typedef double Doubles __attribute__((vector_size(4 * kLanes), aligned(8), may_alias));
typedef float HalfFloats __attribute__((vector_size(2 * kLanes)));

// Some rows of one matrix. Their sums replace `rows`, and those of their columns are added to
// `columns`, which is padded to whole pairs and has the order of the pairs' lanes.
struct Strip {
  const char *values, *scales;
  int64_t first, height, width;  // `first` is the index of its first element
  double *rows, *columns;
};

INLINE Doubles Widened(Floats x, int half) {
  HalfFloats part;
  std::memcpy(&part, (const char*)&x + half * sizeof part, sizeof part);
#if defined(__AVX2__)  // GCC would convert each quarter by itself
  Doubles wide;
  asm("vcvtps2pd %1, %0" : "=v"(wide) : "vm"(part));
  return wide;
#else
  return __builtin_convertvector(part, Doubles);
#endif
}

// `load(at, count)` gives a pair of vectors, with zeros after the first `count` elements.
template <typename Load>
INLINE void SumLines(Load load, float factor, Strip strip) {
  for (int64_t row = 0; row < strip.height; ++row) {
    Doubles of_row[4] = {};
    auto add = [&](int64_t column, int64_t count) LAMBDA {
      FloatPair x = load(strip.first + row * strip.width + column, count) * Twice(Splat(factor));
      x = x * x;
      x = Select(x < Twice(Splat(0x1p80f)), x, FloatPair{});
      UNROLLED for (int i = 0; i < 4; ++i) {
        Doubles wide = Widened(i < 2 ? x.first : x.second, i % 2);
        of_row[i] += wide;
        ((Doubles*)(strip.columns + column))[i] += wide;
      }
    };
    int64_t column = 0;
    for (; column + kPairLanes <= strip.width; column += kPairLanes) add(column, kPairLanes);
    if (column < strip.width) add(column, strip.width - column);
    Doubles total = (of_row[0] + of_row[1]) + (of_row[2] + of_row[3]);
    strip.rows[row] = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) strip.rows[row] += total[lane];
  }
}

template <Dtype kDtype>
void SumPlainLines(float factor, const Strip& strip) {
  auto load = [values = strip.values](int64_t at, int64_t count) LAMBDA {
    return LoadFirst(kDtype == kBf16, kDtype, values, at, count);
  };
  SumLines(load, factor, strip);
}

}  // namespace
