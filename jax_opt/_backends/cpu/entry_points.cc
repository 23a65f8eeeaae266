// The CPU kernel's runtime, as XLA and torch call it.

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace {

std::mutex kernels_mutex;
std::map<int64_t, const Kernel*> kernels;

const Kernel* FindKernel(int64_t id) {
  std::lock_guard<std::mutex> lock(kernels_mutex);
  auto found = kernels.find(id);
  return found == kernels.end() ? nullptr : found->second;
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

// For each leaf, `description` has its kernel's number, how many of its `moments` are written, its
// number of gaps, the gaps and, if it has factors, its numbers of matrices, rows and columns.
ffi::Error RunFromXla(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> scalars,
                      ffi::Buffer<ffi::U32> keys, ffi::RemainingArgs operands,
                      ffi::RemainingRets results, ffi::Span<const int64_t> description) {
  std::vector<Leaf> leaves;
  size_t operand = 0, result = 0;
  const uint32_t* key = keys.typed_data();
  for (const int64_t* field = description.begin(); field < description.end(); key += 4) {
    Leaf& leaf = leaves.emplace_back();
    if (!(leaf.kernel = FindKernel(*field++)))
      return ffi::Error::Internal(
          "this program calls a halfstep CPU kernel that this process has not loaded; "
          "trace it here, or make it with backend='xla'");
    int64_t written = *field++;
    leaf.gap_count = *field++, leaf.gaps = field;
    field += 2 * leaf.gap_count;
    if (leaf.kernel->factor_count)
      leaf.matrices = *field++, leaf.height = *field++, leaf.width = *field++;
    std::copy_n(scalars.typed_data(), std::min<size_t>(scalars.element_count(), kMostScalars),
                leaf.scalars);
    leaf.key[0] = key[0], leaf.key[1] = key[1];
    leaf.origin = key[2] | uint64_t{key[3]} << 32;
    ffi::AnyBuffer source = *operands.get<ffi::AnyBuffer>(operand++);
    leaf.size = source.element_count();
    leaf.source = Data(source);
    leaf.weight = Data(*operands.get<ffi::AnyBuffer>(operand++));
    leaf.value = Data(**results.get<ffi::AnyBuffer>(result++));
    for (int m = 0; m < leaf.kernel->moment_count; ++m, ++operand)  // results alias their operands
      leaf.moments[m] = m < written ? Data(**results.get<ffi::AnyBuffer>(result++))
                                    : Data(*operands.get<ffi::AnyBuffer>(operand));
  }
  Run(leaves, PoolTeam(pool));
  return ffi::Error::Success();
}

ffi::Error SumSquaresFromXla(ffi::ThreadPool pool, ffi::Buffer<ffi::F32> factor,
                             ffi::RemainingArgs operands, ffi::ResultBuffer<ffi::F32> total,
                             ffi::Span<const int64_t> dtypes) {
  std::vector<Gradient> grads;
  for (size_t i = 0; i < operands.size(); ++i) {
    ffi::AnyBuffer grad = *operands.get<ffi::AnyBuffer>(i);
    grads.push_back({dtypes[i], int64_t(grad.element_count()), Data(grad)});
  }
  *total->typed_data() = TotalSquares(grads, *factor.typed_data(), PoolTeam(pool));
  return ffi::Error::Success();
}

// ---- Entry points for PyTorch ----

// Borrows torch's OpenMP threads where it can: they spin after each operation, and threads
// of our own would have to compete with them. A negative number asks for threads of our own.
Team TorchTeam(int64_t request) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return [request](int64_t helpers, const std::function<void()>& work) {
    int64_t threads = std::abs(request);
    if (helpers > 0 && parallel && request > 0) {
      auto call = [](void* work) { (*static_cast<std::function<void()>*>(work))(); };
      return parallel(call, const_cast<std::function<void()>*>(&work), threads, 0);
    }
    std::vector<std::thread> team;
    try {
      for (helpers = std::min(helpers, threads - 1); helpers > 0; --helpers) team.emplace_back(work);
    } catch (const std::exception&) {  // those that did start do all the work
    }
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

extern "C" void halfstep_register(int64_t id, const Kernel* kernel) {
  std::lock_guard<std::mutex> lock(kernels_mutex);
  kernels[id] = kernel;
}

// `table` has the fields of torch_bridge/_routes/table.py, each for all `count` tensors.
// `numbers` and `seeds` have a row for each group. Returns 1, with nothing written, if memory runs out.
extern "C" int halfstep_step_at(int64_t id, const int64_t* table, const float* numbers,
                                const uint32_t* seeds, int64_t count, int64_t gap_count,
                                int64_t threads) try {
  const Kernel* kernel = FindKernel(id);
  std::vector<Leaf> leaves(count);
  std::vector<int64_t> gaps(2 * gap_count * count);
  FlushSubnormals flush;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t* field = table + row - count;
    auto next = [&] { return *(field += count); };
    Leaf& leaf = leaves[row];
    leaf.kernel = kernel;
    leaf.size = next();
    leaf.origin = next();
    int64_t position = next(), group = next(), steps = next(), rate_bits = next();
    double recent_rate;
    std::memcpy(&recent_rate, &rate_bits, sizeof recent_rate);
    leaf.source = reinterpret_cast<char*>(next());
    leaf.weight = leaf.value = reinterpret_cast<char*>(next());
    for (int m = 0; m < kernel->moment_count; ++m) leaf.moments[m] = reinterpret_cast<char*>(next());
    if (kernel->factor_count) leaf.matrices = next(), leaf.height = next(), leaf.width = next();
    leaf.gap_count = gap_count, leaf.gaps = gaps.data() + 2 * gap_count * row;
    for (int64_t i = 0; i < 2 * gap_count; ++i) gaps[2 * gap_count * row + i] = next();
    kernel->prepare(numbers + group * kernel->number_count, seeds + 2 * group, steps, position,
                    recent_rate, leaf);
  }
  Run(leaves, TorchTeam(threads));
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

// `table` has the gradients' sizes, then their addresses, then their dtypes. If `adder` is not 0, it
// is the kernel that adds to these gradients, which are codes, and the last are their scales' addresses.
extern "C" float halfstep_sum_squares_at(int64_t adder, float factor, const int64_t* table,
                                         int64_t count, int64_t threads) {
  const Kernel* kernel = adder ? FindKernel(adder) : nullptr;
  std::vector<Gradient> grads;
  for (const int64_t* row = table; row < table + count; ++row)
    grads.push_back({row[2 * count], row[0], reinterpret_cast<char*>(row[count]), kernel,
                     reinterpret_cast<char*>(row[2 * count])});
  return TotalSquares(grads, factor, TorchTeam(threads));
}

// `table` has the gradients' addresses, their dtypes or scales as above, and their numbers of
// matrices, rows and columns. Returns 1 if memory runs out.
extern "C" int halfstep_sum_lines_at(int64_t adder, float factor, const int64_t* table, int64_t count,
                                     double* sums, int64_t threads) try {
  const Kernel* kernel = adder ? FindKernel(adder) : nullptr;
  std::vector<FactoredGradient> grads;
  for (const int64_t* row = table; row < table + count; ++row) {
    Gradient stored = {row[count], 0, reinterpret_cast<char*>(row[0]), kernel,
                       reinterpret_cast<char*>(row[count])};
    grads.push_back({stored, row[2 * count], row[3 * count], row[4 * count]});
  }
  TotalLines(grads, factor, sums, TorchTeam(threads));
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

#pragma GCC visibility pop
