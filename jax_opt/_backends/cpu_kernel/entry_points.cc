// The CPU kernel, as XLA and torch call it.

#include <dlfcn.h>

#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace {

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
