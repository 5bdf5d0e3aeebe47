// What moving tensors on the CPU takes: its queue, and the reduction of terms. It brings in no compute kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#if defined(__linux__) && __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/backend/cpu/fold.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail {
namespace cpu {

// Allocates, copies and fills synchronously, on the rank's own threads.
// The methods are noinline: in a CPU-only program, g++ would otherwise devirtualize and inline them at every call.
class HostQueue final : public Queue {
 public:
  [[gnu::noinline]] void* allocate(std::size_t bytes) override {
    void* data = ::operator new(bytes, alignment(bytes), std::nothrow);
#ifdef MADV_HUGEPAGE
    if (data != nullptr && bytes >= huge_page) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
  }

  [[gnu::noinline]] void deallocate(void* data, std::size_t bytes) noexcept override {
    ::operator delete(data, alignment(bytes));
  }

  bool is_host() const override { return true; }

  [[gnu::noinline]] void copy(const Copy& copy, Index size, const std::byte* from, std::byte* to) override {
    copy_on_team(copy, size, from, to);
  }

  [[gnu::noinline]] void upload(const Copy& copy, Index size, const std::byte* host, std::byte* to) override {
    copy_on_team(copy, size, host, to);
  }

  [[gnu::noinline]] void download(const std::byte* from, std::byte* host, Index bytes) override {
    copy_on_team(from, host, bytes);
  }

  // Repeatedly doubles the filled prefix, up to a block that stays in the cache.
  [[gnu::noinline]] void fill(std::byte* to, Index count, Index size, std::uint64_t pattern) override {
    in_parallel(count * size, min_grain_bytes, [=](Index begin, Index end) {
      if (pattern == 0) return static_cast<void>(std::memset(to + begin, 0, to_size(end - begin)));
      std::memcpy(to + begin, &pattern, to_size(size));
      for (Index filled = size, step = 0; begin + filled < end; filled += step) {
        step = min(min(filled, 16384), end - begin - filled);
        std::memcpy(to + begin + filled, to + begin, to_size(step));
      }
    });
  }

 private:
  static constexpr std::size_t huge_page = std::size_t{2} << 20U;

  static std::align_val_t alignment(std::size_t bytes) { return std::align_val_t{bytes >= huge_page ? huge_page : 64}; }
};

// 16-bit terms are summed in fp32 and rounded once.
template <Element T, Reduction Op>
struct CombineTerms {
  template <int Bytes>
  TYPESHARD_INLINE static void run(T* result, const std::byte* const* terms, int parts, Index first, Index count) {
    constexpr int w = width<Bytes, T>;
    const T* a = reinterpret_cast<const T*>(terms[0]) + first;
    const T* b = reinterpret_cast<const T*>(terms[1]) + first;
    Index i = 0;
    // The usual case, without a branch.
    for (const Index end = parts == 2 ? count - w : -1; i <= end; i += w) {
      store<w>(result + i, fold<Op>(load<w>(a + i), load<w>(b + i)));
    }
    for (; i < count; i += w) {
      auto total = fold<Op>(load_next<w>(a + i, count - i), load_next<w>(b + i, count - i));
      for (int part = 2; part < parts; ++part) {
        total = fold<Op>(total, load_next<w>(reinterpret_cast<const T*>(terms[part]) + first + i, count - i));
      }
      store_next<w>(result + i, count - i, total);
    }
  }
};

}  // namespace cpu

template <>
struct Backend<Cpu> {
  static std::unique_ptr<Queue> make_queue() { return std::unique_ptr<Queue>(new cpu::HostQueue); }

  template <Element T, Reduction Op>
  static void combine(std::byte* result, const std::byte* const* terms, int parts, Index first, Index count) {
    using Real = RealPart<T>;
    constexpr Index each = AnyComplex<T> ? 2 : 1;
    cpu::dispatch<cpu::CombineTerms<Real, Op>>(reinterpret_cast<Real*>(result), terms, parts, each * first,
                                               each * count);
  }
};

}  // namespace typeshard::detail
