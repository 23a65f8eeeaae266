// Shares the leaves' elements among threads.

#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "bodies.h"

namespace {

struct Chunk {
  const Leaf* leaf;
  int64_t begin, end;
};
constexpr int64_t kChunkSize = 1 << 16;

std::vector<Chunk> Split(const Leaf* leaves, int64_t count) {
  std::vector<Chunk> chunks;
  for (const Leaf* leaf = leaves; leaf < leaves + count; ++leaf)
    for (int64_t at = 0; at < leaf->size; at += kChunkSize)
      chunks.push_back({leaf, at, std::min(at + kChunkSize, leaf->size)});
  return chunks;
}

// Runs `work` on the calling thread, and on at most `helpers` others.
using Team = std::function<void(int64_t helpers, const std::function<void()>& work)>;

// The caller works too, and waits only for chunks that have begun, so a busy pool cannot
// deadlock it. A helper that starts late finds no chunk left and touches only `progress`.
void ForEachChunk(const std::vector<Chunk>& chunks, const Team& team,
                  const std::function<void(int64_t)>& run) {
  struct Progress {
    std::atomic<int64_t> started{0}, finished{0};
  };
  auto progress = std::make_shared<Progress>();
  int64_t count = chunks.size(), elements = 0;
  for (const Chunk& chunk : chunks) elements += chunk.end - chunk.begin;
  team(elements / (2 * kChunkSize), [progress, count, &run] {
    FlushSubnormals flush;
    for (int64_t i; (i = progress->started++) < count; ++progress->finished) run(i);
  });
  while (progress->finished < count) std::this_thread::yield();
}

void Run(const Leaf* leaves, int64_t count, const Scalars& s, const Team& team) {
  std::vector<Chunk> chunks = Split(leaves, count);
  ForEachChunk(chunks, team,
               [&](int64_t i) { RunRange(*chunks[i].leaf, s, chunks[i].begin, chunks[i].end); });
}

float TotalSquares(const Leaf* leaves, int64_t count, float factor, const Team& team) {
  std::vector<Chunk> chunks = Split(leaves, count);
  std::vector<double> sums(chunks.size());
  ForEachChunk(chunks, team, [&](int64_t i) {
    sums[i] = SumSquares(*chunks[i].leaf, factor, chunks[i].begin, chunks[i].end);
  });
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

}  // namespace
