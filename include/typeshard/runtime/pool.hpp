// A rank's default allocator, which keeps freed blocks so that a repeated step never goes to the system.
#pragma once

#include <cstddef>

#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"

// AddressSanitizer cannot see the end of a tensor, or its release, inside a pooled block.
#ifdef __SANITIZE_ADDRESS__
#define TYPESHARD_EXACT_BLOCKS 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define TYPESHARD_EXACT_BLOCKS 1
#endif
#endif
#ifdef TYPESHARD_EXACT_BLOCKS
#include <sanitizer/asan_interface.h>
#endif

namespace typeshard::detail {

// Sizes are rounded up to one of eight in each doubling. The lists are kept apart from the blocks, which may be on a
// device.
class Pool final : public Allocator {
 public:
  explicit Pool(Allocator& system) : system_(system) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() override { trim(); }

  void* allocate(std::size_t bytes) override {
    const int index = class_of(bytes);
    Link* link = free_[index];
    if (link == nullptr) return grow(index, bytes);
    free_[index] = link->next;
    link->next = spare_;
    spare_ = link;
    expose(link->data, bytes, index);
    return link->data;
  }

  void deallocate(void* data, std::size_t bytes) noexcept override {
    const int index = class_of(bytes);
    expose(data, 0, index);
    Link* link = spare_;
    spare_ = link->next;
    *link = {data, free_[index]};
    free_[index] = link;
  }

  // Gives the free blocks back to the system.
  TYPESHARD_COLD void trim() {
    for (int index = 0; index < classes; ++index) {
      while (const Link* link = free_[index]) {
        free_[index] = link->next;
        expose(link->data, size_of_class(index), index);
        system_.deallocate(link->data, size_of_class(index));
        delete link;
      }
    }
  }

  Index system_allocations() const { return system_allocations_; }

 private:
  // Every block in use has a spare link, so that freeing it cannot fail.
  struct Link {
    void* data;
    Link* next;
  };

  static constexpr int classes = 8 * 56;

  static int class_of(std::size_t bytes) {
    const unsigned long long lines = (bytes - 1) / 64;
    if (lines < 16) return static_cast<int>(lines);
    const int shift = 60 - __builtin_clzll(lines);
    return 8 * shift + static_cast<int>(lines >> shift);
  }

  static std::size_t size_of_class(int index) {
    const Index lines = index < 16 ? index + 1 : Index{9 + index % 8} << (index / 8 - 1);
    return 64 * to_size(lines);
  }

  static void expose([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes, [[maybe_unused]] int index) {
#ifdef TYPESHARD_EXACT_BLOCKS
    ASAN_POISON_MEMORY_REGION(data, size_of_class(index));
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
  }

  TYPESHARD_COLD void* grow(int index, std::size_t bytes) {
    auto* link = new Link{nullptr, spare_};
    void* data = system_.allocate(size_of_class(index));
    if (data == nullptr) {
      trim();
      data = system_.allocate(size_of_class(index));
    }
    if (data == nullptr) {
      delete link;
      return nullptr;
    }
    spare_ = link;
    ++system_allocations_;
    expose(data, bytes, index);
    return data;
  }

  Allocator& system_;
  Link* free_[classes] = {};
  Link* spare_ = nullptr;
  Index system_allocations_ = 0;
};

}  // namespace typeshard::detail

#undef TYPESHARD_EXACT_BLOCKS
