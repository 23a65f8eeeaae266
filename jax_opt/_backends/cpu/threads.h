// Shares the leaves' elements among threads.

#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "kernel.h"
#include "lines.h"
#include "squares.h"

namespace {

template <typename Array>
struct Chunk {
  const Array* leaf;
  int64_t begin, end;
};
constexpr int64_t kChunkSize = 1 << 16;

template <typename Array>
std::vector<Chunk<Array>> Split(const std::vector<Array>& leaves) {
  std::vector<Chunk<Array>> chunks;
  for (const Array& leaf : leaves)
    for (int64_t at = 0; at < leaf.size; at += kChunkSize)
      chunks.push_back({&leaf, at, std::min(at + kChunkSize, leaf.size)});
  return chunks;
}

// Runs `work` on the calling thread, and on at most `helpers` others.
using Team = std::function<void(int64_t helpers, const std::function<void()>& work)>;

// The caller works too, and waits only for chunks that have begun, so a busy pool cannot
// deadlock it. A helper that starts late finds no chunk left and touches only `progress`.
template <typename Chunks>
void ForEachChunk(const Chunks& chunks, const Team& team,
                  const std::function<void(int64_t)>& run) {
  struct Progress {
    std::atomic<int64_t> started{0}, finished{0};
  };
  auto progress = std::make_shared<Progress>();
  int64_t count = chunks.size(), elements = 0;
  for (const auto& chunk : chunks) elements += chunk.end - chunk.begin;
  team(elements / (2 * kChunkSize), [progress, count, &run] {
    FlushSubnormals flush;
    for (int64_t i; (i = progress->started++) < count; ++progress->finished) run(i);
  });
  while (progress->finished < count) std::this_thread::yield();
}

void Run(const std::vector<Leaf>& leaves, const Team& team) {
  auto chunks = Split(leaves);
  ForEachChunk(chunks, team, [&](int64_t i) {
    chunks[i].leaf->kernel->run(*chunks[i].leaf, chunks[i].begin, chunks[i].end);
  });
}

struct Gradient {
  int64_t dtype, size;
  const char* data;
  const Kernel* adder = nullptr;  // if the data are codes, which this kernel can decode
  const char* scales = nullptr;
};

double SumSquares(const Gradient& grad, float factor, int64_t begin, int64_t end) {
  Dtype dtype = grad.adder ? kI8 : Dtype(grad.dtype);
  auto sum = dtype == kBf16 ? SumChunk<kBf16> : dtype == kF16 ? SumChunk<kF16> : SumChunk<kF32>;
  if (grad.adder) sum = grad.adder->sum_squares;
  double total = 0;
  for (; begin < end; begin += kNormChunk)
    total += sum(grad.data + begin * ItemSize(dtype),
                 grad.adder ? grad.scales + begin / kGroup * 2 : nullptr, factor,
                 std::min(end - begin, kNormChunk));
  return total;
}

float TotalSquares(const std::vector<Gradient>& grads, float factor, const Team& team) {
  auto chunks = Split(grads);
  std::vector<double> sums(chunks.size());
  ForEachChunk(chunks, team, [&](int64_t i) {
    auto [grad, begin, end] = chunks[i];
    sums[i] = SumSquares(*grad, factor, begin, end);
  });
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

struct FactoredGradient {
  Gradient stored;
  int64_t matrices, height, width;
};

// Fills `sums`, which holds zeros, with each gradient's sums of rows and then of columns.
void TotalLines(const std::vector<FactoredGradient>& grads, float factor, double* sums,
                const Team& team) {
  constexpr int64_t kStripHeight = 512;  // their columns' sums take 1/64 byte an element
  struct Part {
    const Gradient* stored;
    int64_t begin, end, width;
    double *rows, *columns;
    std::vector<double> own_columns;
  };
  std::vector<Part> parts;
  for (const auto& [stored, matrices, height, width] : grads) {
    double* columns = sums + matrices * height;
    for (int64_t matrix = 0; matrix < matrices; ++matrix, columns += width)
      for (int64_t top = matrix * height, end = top + height; top < end; top += kStripHeight)
        parts.push_back({&stored, top * width, std::min(top + kStripHeight, end) * width, width,
                         sums + top, columns, std::vector<double>(width + kPairLanes)});
    sums = columns;
  }
  ForEachChunk(parts, team, [&](int64_t i) {
    auto& [stored, begin, end, width, rows, columns, own_columns] = parts[i];
    auto sum = stored->adder            ? stored->adder->sum_lines
               : stored->dtype == kBf16 ? SumPlainLines<kBf16>
               : stored->dtype == kF16  ? SumPlainLines<kF16>
                                        : SumPlainLines<kF32>;
    int64_t height = (end - begin) / width;
    sum(factor, {stored->data, stored->scales, begin, height, width, rows, own_columns.data()});
  });
  for (const Part& part : parts) {
    bool alternates = part.stored->adder || part.stored->dtype == kBf16;
    for (int64_t column = 0; column < part.width; ++column)
      part.columns[column] += part.own_columns[PlaceOfColumn(alternates, column)] * kUnit;
  }
}

}  // namespace
