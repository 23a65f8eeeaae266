// The loads, stores and loops around one body's arithmetic.
//
// source.py defines the constants that are used here and prints Preparation, includes this file, and
// then prints StepVectors. With -ffp-contract=off each operation is one of IEEE's, so the bits depend
// neither on the CPU nor on how the work is split.

#include "codes.h"
#include "lines.h"
#include "squares.h"

namespace {

constexpr int kKeptCount = sizeof kDtypes / sizeof *kDtypes - 2;  // all in a leaf's `moments`
constexpr Dtype kWeights = kDtypes[1];

// The product of an element's two factors is `shared` times its entry in `own`.
struct TileFactors {
  float shared;
  const float* own;
};

// Finds them as `factor_places` in indexing.py does. A tile of several rows needs `products`.
INLINE TileFactors FindFactors(const Leaf& leaf, uint64_t index, int count, float* products) {
  auto factors = (const float* const*)leaf.moments + kKeptCount - kFactorCount;
  int64_t row = index / leaf.width, column = index % leaf.width;
  if (column + count <= leaf.width)
    return {factors[0][row], factors[1] + row / leaf.height * leaf.width + column};
  // A padded tail may reach past the last row.
  for (int done = 0; done < count && row < leaf.matrices * leaf.height; ++row, column = 0) {
    const float of_row = factors[0][row], *of_column = factors[1] + row / leaf.height * leaf.width;
    int stop = count - done < leaf.width - column ? count : done + leaf.width - column;
    for (; done + kLanes <= stop; done += kLanes, column += kLanes)
      Store(kF32, (char*)products, done, of_row * Load(kF32, (const char*)of_column, column));
    while (done < stop) products[done++] = of_row * of_column[column++];
  }
  return {1, products};
}

// A pair's indices. A hash starts by multiplying them, and most of that then leaves the loop.
struct Indices {
  uint32_t first;
  INLINE WordPair operator*(WordPair x) const {
    return Places(kAlternates) * x + Each(first * x.first[0]);
  }
};

// The values at element `at` of operand `k`, each of which stands for `kSpan` elements.
template <int k, int kSpan>
INLINE auto Read(const char* array, int64_t at) {
  if constexpr (kSpan > 1) return LoadScale(array, at);
  else if constexpr (kDtypes[k] == kI8) return (IntPair)LoadCodes(true, array, at);
  else if constexpr (ItemSize(kDtypes[k]) == 1) return (WordPair)LoadCodes(false, array, at);
  else return LoadPair(kAlternates, kDtypes[k], array, at);
}

template <int k, int kSpan>
INLINE void Write(char* array, int64_t at, FloatPair values) {
  if (kSpan > 1) return StoreScale(array, at, values);
  if (ItemSize(kDtypes[k]) == 1) return StoreCodes(kDtypes[k] == kI8, array, at, values);
  StorePair(kAlternates, kDtypes[k], array, at, values);
}

INLINE void Prefetch(char* const* arrays, int64_t at) {
  UNROLLED for (int k = 0; k < kStreamCount; ++k)
    if (k != 1 || kWritesValue) __builtin_prefetch(arrays[k] + (at + kTile) * ItemSize(kDtypes[k]));
}

// The addresses are copied, since a store might change `leaf` for all that the compiler knows.
#define BEGIN_STEP                                                                                \
  char *value = leaf.value, *arrays[2 + kKeptCount] = {(char*)leaf.source, (char*)leaf.weight}; \
  UNROLLED for (int m = 0; m < kKeptCount; ++m) arrays[2 + m] = leaf.moments[m];
#define FOR_EACH_TILE for (int64_t tile = begin; tile < end; tile += kTile)
#define BEGIN_TILE                                                   \
  const int64_t stop = end - tile < kTile ? end : tile + kTile; \
  float products[kTile];                                           \
  TileFactors factors;                                             \
  if (kFactorCount) factors = FindFactors(leaf, index + tile - begin, stop - tile, products);
constexpr int kPairsAtOnce = kIsCoded ? kGroup / kPairLanes : 1;
#define FOR_EACH_GROUP for (int64_t group = 0, at = tile; at < stop; ++group, at += kGroup)
#define FOR_EACH_ELEMENT                                                           \
  for (int64_t group = 0, i = 0, at = tile; at < stop; ++group) \
    UNROLLED for (int pair = 0; pair < kPairsAtOnce; ++pair, ++i, at += kPairLanes)

// Printed after this file.
void StepVectors(const Leaf& leaf, int64_t begin, int64_t end, uint64_t index);

void StepRange(const Leaf& leaf, int64_t begin, int64_t end) {
  constexpr int64_t kItem = ItemSize(kWeights);
  if (leaf.scalars[kActive] != 0)
    Walk(StepVectors, kDtypes, leaf, begin, end);
  else if (kEmitsUpdate)
    std::memset(leaf.value + begin * kItem, 0, (end - begin) * kItem);
}

// The order of inputs and outputs is that of `trace_preparation` in the printer.
void Prepare(const float* numbers, const uint32_t* seed, uint64_t count, uint32_t position,
             float recent_rate, Leaf& leaf) {
  FloatPair in[kNumberCount + 6], out[kScalarCount + 2], *next = in;
  for (int i = 0; i < kNumberCount; ++i) *next++ = Twice(Splat(numbers[i]));
  const uint32_t words[] = {seed[0], seed[1], uint32_t(count), uint32_t(count >> 32), position};
  for (uint32_t word : words) *next++ = (FloatPair)Each(word);
  *next = Twice(Splat(recent_rate));
  Preparation(in, out);
  for (int i = 0; i < kScalarCount; ++i) leaf.scalars[i] = out[i].first[0];
  for (int i = 0; i < 2; ++i) leaf.key[i] = ((Words)out[kScalarCount + i].first)[0];
}

#if defined(ADDS_TO_A_GRADIENT)
double SumCodedChunk(const char* codes, const char* scales, float factor, int64_t size) {
  auto load = [&](int64_t at) LAMBDA {
    FloatPair in[] = {(FloatPair)Read<2, 1>(codes, at), LoadScale(scales, at)};
    Decode(in, in);
    return in[0];
  };
  return SumColumns(load, factor, size);
}

void SumCodedLines(float factor, const Strip& strip) {
  auto load = [codes = strip.values, scales = strip.scales](int64_t at, int64_t, auto use) LAMBDA {
    __builtin_prefetch(codes + at + 2048);
    FloatPair scale = LoadScale(scales, at);
    UNROLLED for (int offset = 0; offset < kGroup; offset += kPairLanes) {
      FloatPair in[] = {(FloatPair)Read<2, 1>(codes, at + offset), scale};
      Decode(in, in);
      use(offset, in[0]);
    }
  };
  SumLines<kGroup>(load, factor, strip);
}
#else
constexpr auto SumCodedChunk = nullptr, SumCodedLines = nullptr;
#endif

const Kernel kKernel = {StepRange, Prepare, kNumberCount, kKeptCount, kFactorCount,
                        SumCodedChunk, SumCodedLines};

}  // namespace

extern "C" __attribute__((visibility("default"))) const void* halfstep_kernel() { return &kKernel; }
