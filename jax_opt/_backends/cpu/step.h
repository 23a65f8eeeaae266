// The loads and stores around one rule's arithmetic.
//
// source.py prints that arithmetic as Preparation, the two parts of Direction, and Descent, defines
// the constants that are used here, and then includes this file. With -ffp-contract=off each
// operation is one of IEEE's, so the bits depend neither on the CPU nor on how the work is split.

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
      Store(kF32, (char*)products, done, of_row * Load(kF32, (const char*)of_column, column), Words{});
    while (done < stop) products[done++] = of_row * of_column[column++];
  }
  return {1, products};
}

// Each tile takes several short loops: one long chain from load to square root, division and
// store is more than the CPU can overlap with the next. Each loop has at most one root or quotient,
// and beside it work that need not wait for that.
void StepVectors(const Leaf& leaf, int64_t begin, int64_t end, uint64_t index) {
  constexpr int kAhead = 512;
  // Local copies, since a store might change `leaf` for all that the compiler knows.
  char *value = leaf.value, *arrays[2 + kKeptCount] = {(char*)leaf.source, (char*)leaf.weight};
  UNROLLED for (int m = 0; m < kKeptCount; ++m) arrays[2 + m] = leaf.moments[m];
  FloatPair in[kScalarCount + 3 + kMomentCount + kCarriedCount], *operands = in + kScalarCount;
  UNROLLED for (int i = 0; i < kScalarCount; ++i) in[i] = Twice(Splat(leaf.scalars[i]));
  Hashes hashes(leaf.key, index, kAlternates);

  for (int64_t tile = begin; tile < end; tile += kTile) {
    int pairs = (end - tile < kTile ? end - tile : kTile) / kPairLanes;
    WordPair hashed[kTilePairs];
    FloatPair carried[kTilePairs][kCarriedCount];
    FloatPair directions[kTilePairs], moments[kMomentCount + 1][kTilePairs];
    float products[kTile];
    TileFactors factors;
    if (kFactorCount) factors = FindFactors(leaf, index + tile - begin, pairs * kPairLanes, products);

    auto load_weight = [&](int64_t at) LAMBDA {
#if defined(IS_WEIGHT_CODED)
      return LoadCoded(DecodeWeight, kWeights, arrays[1], arrays[2 + kWeightScales], at);
#else
      return LoadPair(kAlternates, kWeights, arrays[1], at);
#endif
    };
    auto start = [&](int i) LAMBDA {
      int64_t at = tile + i * kPairLanes;
      UNROLLED for (int k = 0; k < 2 + kMomentCount; ++k) {
        if (k != 1 || kWritesValue) __builtin_prefetch(arrays[k] + (at + kAhead) * ItemSize(kDtypes[k]));
        if (kDtypes[k] <= kF32) operands[k] = LoadPair(kAlternates, kDtypes[k], arrays[k], at);
      }
#if defined(IS_WEIGHT_CODED)
      operands[1] = load_weight(at);
#endif
#if defined(IS_SOURCE_CODED)
      operands[0] = LoadCoded(DecodeSource, kDtypes[0], arrays[0],
                              arrays[1 + kKeptCount - kFactorCount], at);
#endif
      if (kFactorCount)
        operands[2 + kMomentCount] =
            Twice(Splat(factors.shared)) * LoadFloats(kAlternates, factors.own + i * kPairLanes);
      hashed[i] = kCopies ? Each(0) : (WordPair)operands[0];  // as `with_source` in noise.py
      if (kDtypes[0] != kBf16) hashed[i] = hashed[i] & Each(0xFFFF0000);
      DirectionToRoot(in, carried[i]);
    };
    auto direct = [&](int i) LAMBDA {
      FloatPair out[1 + kMomentCount];
      UNROLLED for (int k = 0; k < kCarriedCount; ++k) operands[k] = carried[i][k];
      DirectionFromRoot(in, out);
      hashed[i] = hashed[i] ^ hashes.Next();
      directions[i] = out[0];
      UNROLLED for (int m = 0; m < kMomentCount; ++m) moments[m][i] = out[1 + m];
    };
    auto descend = [&](int i) LAMBDA {
      if (!kWritesValue) return;
      int64_t at = tile + i * kPairLanes;
      FloatPair weight = kCopies ? FloatPair{} : load_weight(at), descent;
      operands[0] = weight, operands[1] = directions[i];
      Descent(in, &descent);
      FloatPair exact = kCopies ? directions[i] : weight - descent;
#if defined(IS_WEIGHT_CODED)
      directions[i] = exact;  // until its group is complete
      if (int first = i + 1 - kGroupPairs; (i + 1) % kGroupPairs == 0)
        StoreWeights(value, arrays[2 + kWeightScales], tile + first * kPairLanes, directions + first,
                     hashed + first);
#else
      StorePair(kAlternates, kWeights, value, at, exact, BufferNoise(hashed[i], 0));
#endif
      if (kEmitsUpdate) {
        FloatPair update =
            kWeights == kF32 ? -descent : LoadPair(kAlternates, kWeights, value, at) - weight;
        StorePair(kAlternates, kWeights, value, at, update, Each(0x80000000));
      }
    };

#if defined(IS_CODED)
    for (int i = 0; i < pairs; i += kGroupPairs)
      LoadGroup(arrays + 2, tile + i * kPairLanes, operands + 2,
                [&](int v) LAMBDA { start(i + v); });
    StoreMoments(arrays + 2, tile, pairs / kGroupPairs, moments, hashed, direct, descend);
#else
    for (int i = 0; i < pairs; ++i) start(i);
    for (int i = 0; i < pairs; ++i) {
      direct(i);
      UNROLLED for (int m = 0; m < kMomentCount; ++m)
        StorePair(kAlternates, kDtypes[2 + m], arrays[2 + m], tile + i * kPairLanes, moments[m][i],
                  BufferNoise(hashed[i], 1 + m));
    }
    for (int i = 0; i < pairs; ++i) descend(i);
#endif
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
  FloatPair in[kNumberCount + 5], out[kScalarCount + 2], *next = in;
  for (int i = 0; i < kNumberCount; ++i) *next++ = Twice(Splat(numbers[i]));
  const uint32_t words[] = {seed[0], seed[1], uint32_t(count), uint32_t(count >> 32), position};
  for (uint32_t word : words) *next++ = (FloatPair)Each(word);
  Preparation(in, out);
  for (int i = 0; i < kScalarCount; ++i) leaf.scalars[i] = out[i].first[0];
  for (int i = 0; i < 2; ++i) leaf.key[i] = ((Words)out[kScalarCount + i].first)[0];
}

#if defined(ADDS_TO_A_GRADIENT)
double SumCodedChunk(const char* codes, const char* scales, float factor, int64_t size) {
  auto load = [&](int64_t at) LAMBDA { return LoadCoded(Decode, kDtypes[2], codes, scales, at); };
  return SumColumns(load, factor, size);
}

void SumCodedLines(float factor, const Strip& strip) {
  auto load = [codes = strip.values, scales = strip.scales](int64_t at, int64_t, auto use) LAMBDA {
    __builtin_prefetch(codes + at + 2048);
    FloatPair scale = LoadScale(scales, at);
    UNROLLED for (int offset = 0; offset < kGroup; offset += kPairLanes) {
      FloatPair in[] = {LoadCodes(kDtypes[2] == kI8, codes, at + offset), scale, {}};
      Decode(0, in, in);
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
