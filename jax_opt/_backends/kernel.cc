// The CPU kernel: kernels_pallas/_bodies.py again, vectorised, threaded and in place.
//
// It uses the vector extensions of GCC and Clang, so it builds for any x86 or Arm CPU. With
// -ffp-contract=off every operation is one IEEE operation, so the bits depend neither on the
// CPU nor on how the work is split.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "xla/ffi/api/ffi.h"

#define INLINE inline __attribute__((always_inline))

namespace {

// ---- Vectors and number formats ----

#if defined(__AVX2__)
constexpr int kLanes = 8;  // AVX-512 machines too: memory is the limit, not width
#else
constexpr int kLanes = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

enum Dtype : int32_t { kBf16, kF16, kF32, kE4m3, kE5m2 };  // as DTYPES in _cpu.py
constexpr int64_t ItemSize(Dtype dtype) { return dtype == kF32 ? 4 : dtype < kF32 ? 2 : 1; }

INLINE Floats Splat(float x) { return Floats{} + x; }
INLINE Floats Abs(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
#if defined(__AVX2__)
INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats Sqrt(Floats x) { return _mm256_sqrt_ps(x); }
#else
INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats Sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}
#endif

INLINE Floats Load(Dtype dtype, const char* array, int64_t at) {
  if (dtype == kF32) {
    Floats x;
    std::memcpy(&x, array + 4 * at, sizeof x);
    return x;
  }
  Halves halves;
  std::memcpy(&halves, array + 2 * at, sizeof halves);
#if defined(__AVX2__) && defined(__F16C__)
  if (dtype == kF16) return _mm256_cvtph_ps((__m128i)halves);
#endif
#if defined(__AVX2__)
  Words code = (Words)_mm256_cvtepu16_epi32((__m128i)halves);  // GCC takes three steps
#else
  Words code = __builtin_convertvector(halves, Words);
#endif
  if (dtype == kBf16) return (Floats)(code << 16);
  // The inverse of ShortExponentCode's lift.
  Words shifted = (code & 0x7FFF) << 13;
  Floats lifted = (Floats)(shifted + (113 << 23));
  Words magnitude = (Words)Min(lifted - 0x1p-14f, lifted * 0.5f);
  magnitude = lifted >= 0x1p17f ? shifted | 0x7F800000 : magnitude;
  return (Floats)(magnitude | (code >> 15) << 31);
}

// The next two are explained in kernels_pallas/_rounding.py.
INLINE Words Bf16Code(Floats x, Words noise) {
  return ((Words)x + ((noise >> 16) & (Words)(Abs(x) < 0x1.FEp127f))) >> 16;
}

template <int kBits, int kMantissa, uint32_t kInf, uint32_t kNan>
INLINE Words ShortExponentCode(Floats x, Words noise, float smallest_normal, float largest) {
  constexpr int kDropped = 23 - kMantissa;
  Floats magnitude = Abs(x), clamped = Min(magnitude, Splat(largest));
  Floats lifted = clamped + Max(clamped, Splat(smallest_normal));
  Words code = ((Words)lifted - (Words)Splat(smallest_normal) + (noise >> (32 - kDropped)));
  code = magnitude == __builtin_inff() ? Words{} + kInf : code >> kDropped;
  code = x == x ? code : Words{} + kNan;
  return code | ((Words)x >> 31) << (kBits - 1);
}

INLINE void Store(Dtype dtype, char* array, int64_t at, Floats x, Words noise) {
  if (dtype == kF32) {
    std::memcpy(array + 4 * at, &x, sizeof x);
    return;
  }
  Words code = dtype == kBf16 ? Bf16Code(x, noise)
                              : ShortExponentCode<16, 10, 0x7C00, 0x7E00>(x, noise, 0x1p-14f, 65504);
#if defined(__AVX2__)
  Halves halves = (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)code),
                                           _mm256_extracti128_si256((__m256i)code, 1));
#else
  Halves halves = __builtin_convertvector(code, Halves);
#endif
  std::memcpy(array + 2 * at, &halves, sizeof halves);
}

// XLA's threads flush subnormals and torch's do not; the bits must not depend on the caller.
// Decaying moments also pass through subnormals, which some CPUs handle 100 times slower.
class FlushSubnormals {
 public:
#if defined(__SSE2__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif
 private:
  uint64_t saved_;
};

// ---- Noise, as in kernels_pallas/_noise.py ----

constexpr uint32_t kIndexStride = 0x9E3779B1, kGenerator = 0x915F77F5;

INLINE Words StridedIndices(uint32_t first_index, uint32_t key0) {
  Words strided;
  for (int lane = 0; lane < kLanes; ++lane) strided[lane] = (first_index + lane) * kIndexStride + key0;
  return strided;
}

INLINE Words Hash(Words strided, uint32_t key1) {
  Words word = (strided ^ strided >> 16) * 0x85EBCA6B + key1;
  return word ^ word >> 15;
}

constexpr uint32_t BufferMultiplier(int buffer) {
  return buffer < 0 ? 1 : kGenerator * BufferMultiplier(buffer - 1);
}

// ---- The bodies ----

struct Scalars {  // the first fields of Scalars in kernels_pallas/_rules.py
  float rate, decay, grad_factor, active, keep1, gain1, keep2, gain2, debias2, eps;
};

enum Rule : int32_t { kRound, kSgd, kNesterov, kAdam };  // as in _cpu.py
enum Decay : int32_t { kNoDecay, kL2, kDecoupled };
constexpr int kMaxBuffers = 4;

// For kRound, `grad` is the value, and the one buffer is only written.
struct Leaf {
  Rule rule;
  Decay decay;
  int32_t buffers;  // the weight and its moments
  int32_t emits_update;
  Dtype grad_dtype, weight_dtype, state_dtype;
  int32_t gap_count;
  uint32_t key[2];
  int64_t size;
  const int64_t* gaps;  // (run, gap) pairs, as in kernels_pallas/_indexing.py
  const char* grad;
  const char* weight;
  char* out[kMaxBuffers];  // the new weight or its update; then the moments, in place
};

// Each tile takes two short loops: one long chain from load to square root, division and
// store is more than the CPU can overlap with the next.
INLINE void StepVectors(const Leaf leaf, const Scalars s, int64_t begin, int64_t end, uint32_t index) {
  constexpr int kTile = 256, kAhead = 512;
  Words strided = StridedIndices(index, leaf.key[0]);
  for (int64_t tile = begin; tile < end; tile += kTile) {
    int64_t tile_end = std::min(tile + kTile, end);
    Words hashes[kTile / kLanes];
    Floats directions[kTile / kLanes];

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      Words hashed = hashes[i] = Hash(strided, leaf.key[1]);
      strided += kLanes * kIndexStride;
      __builtin_prefetch(leaf.grad + (at + kAhead) * ItemSize(leaf.grad_dtype));
      __builtin_prefetch(leaf.weight + (at + kAhead) * ItemSize(leaf.weight_dtype));
      auto moment = [&](int buffer) __attribute__((always_inline)) {
        __builtin_prefetch(leaf.out[buffer] + (at + kAhead) * ItemSize(leaf.state_dtype));
        return Load(leaf.state_dtype, leaf.out[buffer], at);
      };
      auto keep = [&](int buffer, Floats value) __attribute__((always_inline)) {
        Store(leaf.state_dtype, leaf.out[buffer], at, value, hashed * BufferMultiplier(buffer));
        return value;
      };
      Floats grad = Load(leaf.grad_dtype, leaf.grad, at) * s.grad_factor;
      if (leaf.decay == kL2) grad += Load(leaf.weight_dtype, leaf.weight, at) * s.decay;

      Floats direction = grad;
      if (leaf.rule == kAdam) {
        Floats mean = moment(1), rms = moment(2);
        mean = keep(1, mean * s.keep1 + grad * s.gain1);
        rms = keep(2, Sqrt(rms * s.keep2 * rms + grad * s.gain2 * grad));
        if (leaf.buffers == 4) {
          Floats peak = moment(3);
          rms = keep(3, peak == peak ? Max(peak, rms) : peak);
        }
        direction = mean / (rms * s.debias2 + s.eps);
      } else if (leaf.buffers == 2) {
        direction = keep(1, moment(1) * s.keep1 + grad * s.gain1);
        if (leaf.rule == kNesterov) direction = grad + direction * s.keep2;
      }
      directions[i] = direction;
    }

    for (int64_t at = tile, i = 0; at < tile_end; at += kLanes, ++i) {
      Floats weight = Load(leaf.weight_dtype, leaf.weight, at);
      Floats descent = directions[i] * s.rate;
      if (leaf.decay == kDecoupled) descent += weight * s.decay;
      Store(leaf.weight_dtype, leaf.out[0], at, weight - descent, hashes[i] * BufferMultiplier(0));
      if (leaf.emits_update) {
        Floats update = leaf.weight_dtype == kF32 ? -descent
                                                  : Load(leaf.weight_dtype, leaf.out[0], at) - weight;
        Store(leaf.weight_dtype, leaf.out[0], at, update, Words{} + 0x80000000);
      }
    }
  }
}

// A copy of the loop with the usual choices made at compile time.
template <Dtype kWeights>
void StepDefaultAdam(Leaf leaf, const Scalars& s, int64_t begin, int64_t end, uint32_t index) {
  leaf.rule = kAdam, leaf.buffers = 3;
  leaf.grad_dtype = leaf.weight_dtype = kWeights, leaf.state_dtype = kBf16;
  StepVectors(leaf, s, begin, end, index);
}

void RoundVectors(const Leaf leaf, int64_t begin, int64_t end, uint32_t index) {
  Words strided = StridedIndices(index, leaf.key[0]);
  for (int64_t at = begin; at < end; at += kLanes, strided += kLanes * kIndexStride) {
    Words noise = Hash(strided, leaf.key[1]) * BufferMultiplier(0);
    Floats x = Load(kF32, leaf.grad, at);
    x = x == x ? x : (Floats)((Words)x | 0x00400000);
    if (ItemSize(leaf.weight_dtype) > 1) {
      Store(leaf.weight_dtype, leaf.out[0], at, x, noise);
      continue;
    }
    Words code = leaf.weight_dtype == kE4m3
                     ? ShortExponentCode<8, 3, 0x7F, 0x7F>(x, noise, 0x1p-6f, 448)
                     : ShortExponentCode<8, 2, 0x7C, 0x7E>(x, noise, 0x1p-14f, 57344);
    Bytes bytes = __builtin_convertvector(code, Bytes);
    std::memcpy(leaf.out[0] + at, &bytes, sizeof bytes);
  }
}

__attribute__((noinline)) void RunVectors(const Leaf& leaf, const Scalars& s, int64_t begin,
                                          int64_t end, uint32_t index) {
  if (leaf.rule == kRound) return RoundVectors(leaf, begin, end, index);
  if (leaf.rule == kAdam && leaf.buffers == 3 && leaf.state_dtype == kBf16 &&
      leaf.grad_dtype == leaf.weight_dtype) {
    if (leaf.weight_dtype == kBf16) return StepDefaultAdam<kBf16>(leaf, s, begin, end, index);
    if (leaf.weight_dtype == kF16) return StepDefaultAdam<kF16>(leaf, s, begin, end, index);
  }
  StepVectors(leaf, s, begin, end, index);
}

// Runs fewer than kLanes elements through the same loop, on padded copies.
void RunTail(const Leaf& leaf, const Scalars& s, int64_t begin, int64_t end, uint32_t index) {
  char padded[2 + kMaxBuffers][sizeof(Floats)] = {};
  auto pad = [&](int slot, const char* array, Dtype dtype) {
    int64_t item = ItemSize(dtype);
    if (array) std::memcpy(padded[slot], array + begin * item, (end - begin) * item);
    return padded[slot];
  };
  Leaf copy = leaf;
  copy.grad = pad(0, leaf.grad, leaf.grad_dtype);
  copy.weight = pad(1, leaf.weight, leaf.weight_dtype);
  copy.out[0] = padded[2];
  for (int b = 1; b < leaf.buffers; ++b) copy.out[b] = pad(2 + b, leaf.out[b], leaf.state_dtype);
  RunVectors(copy, s, 0, kLanes, index);
  for (int b = 0; b < leaf.buffers; ++b) {
    int64_t item = ItemSize(b ? leaf.state_dtype : leaf.weight_dtype);
    std::memcpy(leaf.out[b] + begin * item, copy.out[b], (end - begin) * item);
  }
}

void RunRange(const Leaf& leaf, const Scalars& s, int64_t begin, int64_t end) {
  if (leaf.rule != kRound && s.active == 0) {
    int64_t item = ItemSize(leaf.weight_dtype);
    if (leaf.emits_update) std::memset(leaf.out[0] + begin * item, 0, (end - begin) * item);
    return;
  }
  while (begin < end) {  // one stretch of consecutive indices at a time
    int64_t index = begin, stop = end;
    for (int i = 0; i < leaf.gap_count; ++i) {
      int64_t run = leaf.gaps[2 * i], runs_before = begin / run;
      index += runs_before * leaf.gaps[2 * i + 1];
      stop = std::min(stop, (runs_before + 1) * run);
    }
    int64_t tail = stop - (stop - begin) % kLanes;
    RunVectors(leaf, s, begin, tail, index);
    if (tail < stop) RunTail(leaf, s, tail, stop, index + tail - begin);
    begin = stop;
  }
}

// Sums (gradient * factor)^2 in 32 columns, whatever kLanes is.
double SumSquares(const Leaf& leaf, float factor, int64_t begin, int64_t end) {
  constexpr int kColumns = 32;
  Floats sums[kColumns / kLanes] = {};
  auto add_row = [&](const char* row) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kColumns / kLanes; ++i) {
      Floats x = Load(leaf.grad_dtype, row, i * kLanes) * factor;
      sums[i] += x * x;
    }
  };
  int64_t item = ItemSize(leaf.grad_dtype);
  for (; begin + kColumns <= end; begin += kColumns) add_row(leaf.grad + begin * item);
  char padded[kColumns * sizeof(float)] = {};
  std::memcpy(padded, leaf.grad + begin * item, (end - begin) * item);
  add_row(padded);
  double total = 0;
  for (int i = 0; i < kColumns; ++i) total += sums[i / kLanes][i % kLanes];
  return total;
}

// ---- Threads ----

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

// ---- Entry points for XLA ----

namespace ffi = xla::ffi;

Team PoolTeam(ffi::ThreadPool& pool) {
  return [&pool](int64_t helpers, const std::function<void()>& work) {
    for (helpers = std::min(helpers, pool.num_threads() - 1); helpers > 0; --helpers)
      pool.Schedule(std::function<void()>(work));
    work();
  };
}

char* Data(ffi::AnyBuffer buffer) { return static_cast<char*>(buffer.untyped_data()); }

// Reads one leaf's fields from the list that `_describe` in _cpu.py writes.
Leaf ReadFields(const int64_t*& field) {
  Leaf leaf{Rule(field[0]),  Decay(field[1]), int32_t(field[2]), int32_t(field[3]),
            Dtype(field[4]), Dtype(field[5]), Dtype(field[6]),   int32_t(field[7])};
  leaf.gaps = field + 8;
  field = leaf.gaps + 2 * leaf.gap_count;
  return leaf;
}

ffi::Error RunFromXla(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> scalars,
                      ffi::Buffer<ffi::U32> keys, ffi::RemainingArgs inputs,
                      ffi::RemainingRets outputs, ffi::Span<const int64_t> description) {
  std::vector<Leaf> leaves;
  size_t input = 0, output = 0;
  for (const int64_t* field = description.begin(); field < description.end();) {
    Leaf leaf = ReadFields(field);
    ffi::AnyBuffer grad = *inputs.get<ffi::AnyBuffer>(input++);
    leaf.size = grad.element_count();
    leaf.grad = Data(grad);
    std::copy_n(keys.typed_data() + 2 * leaves.size(), 2, leaf.key);
    if (leaf.rule != kRound) {
      leaf.weight = Data(*inputs.get<ffi::AnyBuffer>(input));
      input += leaf.buffers;  // the moments alias their outputs
    }
    for (int b = 0; b < leaf.buffers; ++b) leaf.out[b] = Data(**outputs.get<ffi::AnyBuffer>(output++));
    leaves.push_back(leaf);
  }
  Scalars s{};
  std::memcpy(&s, scalars.typed_data(), std::min(sizeof s, scalars.size_bytes()));
  Run(leaves.data(), leaves.size(), s, PoolTeam(pool));
  return ffi::Error::Success();
}

ffi::Error SumSquaresFromXla(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> factor,
                             ffi::RemainingArgs grads, ffi::ResultBuffer<ffi::F32> total,
                             ffi::Span<const int64_t> dtypes) {
  std::vector<Leaf> leaves(grads.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    ffi::AnyBuffer grad = *grads.get<ffi::AnyBuffer>(i);
    leaves[i].grad_dtype = Dtype(dtypes[i]);
    leaves[i].size = grad.element_count();
    leaves[i].grad = Data(grad);
  }
  *total->typed_data() = TotalSquares(leaves.data(), leaves.size(), *factor.typed_data(), PoolTeam(pool));
  return ffi::Error::Success();
}

// ---- Entry points for PyTorch ----

// Borrows torch's OpenMP threads where it can: they spin after each operation, and threads
// of our own would have to compete with them.
Team TorchTeam(int64_t threads) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return [threads](int64_t helpers, const std::function<void()>& work) {
    if (helpers > 0 && parallel) {
      auto call = [](void* work) { (*static_cast<std::function<void()>*>(work))(); };
      return parallel(call, const_cast<std::function<void()>*>(&work), threads, 0);
    }
    std::vector<std::thread> team;
    for (helpers = std::min(helpers, threads - 1); helpers > 0; --helpers) team.emplace_back(work);
    work();
    for (std::thread& thread : team) thread.join();
  };
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(halfstep_run, RunFromXla,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int64_t>>("description"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(halfstep_sum_squares, SumSquaresFromXla,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<ffi::Span<const int64_t>>("dtypes"));

// Each row of `table` is a size, then the addresses of the gradient, weight and moments.
extern "C" void halfstep_step_at(const int64_t* fields, const Scalars* s, const uint32_t* keys,
                                 const int64_t* table, int64_t count, int64_t threads) {
  std::vector<Leaf> leaves(count, ReadFields(fields));
  for (Leaf& leaf : leaves) {
    leaf.key[0] = *keys++, leaf.key[1] = *keys++;
    leaf.size = *table++;
    leaf.grad = reinterpret_cast<char*>(*table++);
    for (int b = 0; b < leaf.buffers; ++b) leaf.out[b] = reinterpret_cast<char*>(*table++);
    leaf.weight = leaf.out[0];
  }
  Run(leaves.data(), count, *s, TorchTeam(threads));
}

// Each row of `table` is a gradient's dtype, size and address.
extern "C" float halfstep_sum_squares_at(float factor, const int64_t* table, int64_t count,
                                         int64_t threads) {
  std::vector<Leaf> leaves(count);
  for (Leaf& leaf : leaves) {
    leaf.grad_dtype = Dtype(*table++);
    leaf.size = *table++;
    leaf.grad = reinterpret_cast<char*>(*table++);
  }
  return TotalSquares(leaves.data(), count, factor, TorchTeam(threads));
}

#pragma GCC visibility pop
