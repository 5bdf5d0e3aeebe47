// The CPU's Queue, which allocates, copies and fills synchronously, on the rank's own threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>

#if defined(__linux__) && __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include "typeshard/backend/cpu/copy.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard::detail::cpu {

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

}  // namespace typeshard::detail::cpu
