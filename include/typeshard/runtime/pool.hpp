// A rank's default caching allocator, which keeps freed blocks so that a repeated step never goes to the system.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/runtime/heap.hpp"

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

#ifdef TYPESHARD_EXACT_BLOCKS
inline constexpr bool guards_blocks = true;
#else
inline constexpr bool guards_blocks = false;
#endif

class Pool;

// Lists pools that draw on one device, so that any of them can have the others trimmed when it runs out.
class PoolRegistry {
 public:
  virtual void remove(Pool& pool) noexcept = 0;

 protected:
  ~PoolRegistry() = default;
};

// Sizes are rounded up to their class. Free lists are stored outside the blocks, which may be device memory. Large host
// blocks come from a Heap instead.
class Pool final : public Allocator {
 public:
  explicit Pool(Allocator& system, bool is_host = false)
      : system_(system), heap_from_(is_host && !guards_blocks ? Heap::least_block : ~std::size_t{0}), heap_(system) {}
  ~Pool() override {
    if (registry_ != nullptr) registry_->remove(*this);
    is_pinned_ = false;
    trim();
  }

  // Lets other threads call `trim` and `idle_bytes`. Call before the first allocation, and only for device memory.
  void share(PoolRegistry& registry) {
    registry_ = &registry;
    heap_from_ = 0;
  }

  Heap& heap() { return heap_; }

  // While the pool is pinned, `trim` does nothing: a CUDA graph goes on using the blocks that its step has freed.
  void pin(bool is_pinned) { is_pinned_ = is_pinned; }

  void* allocate(std::size_t bytes) override {
    if (bytes >= heap_from_) return registry_ == nullptr ? heap_.allocate(bytes) : allocate_shared(bytes);
    const int index = size_class_of(bytes);
    return free_[index] != nullptr ? take(index, bytes) : grow(index, bytes);
  }

  void deallocate(void* data, std::size_t bytes) noexcept override {
    if (bytes >= heap_from_) return registry_ == nullptr ? heap_.deallocate(data) : deallocate_shared(data, bytes);
    give(data, bytes);
  }

  // Gives the free blocks back to the system.
  TYPESHARD_COLD void trim() {
    if (is_pinned_) return;
    const std::lock_guard lock(mutex_);
    heap_.trim();
    for (int index = 0; index < size_classes; ++index) {
      while (const Link* link = free_[index]) {
        free_[index] = link->next;
        set_bounds(link->data, size_of_class(index), index);
        system_.deallocate(link->data, size_of_class(index));
        delete link;
      }
    }
  }

  // The bytes in cached free blocks, not counting the heap's.
  TYPESHARD_COLD std::size_t idle_bytes() {
    const std::lock_guard lock(mutex_);
    std::size_t bytes = 0;
    for (int index = 0; index < size_classes; ++index) {
      for (const Link* link = free_[index]; link != nullptr; link = link->next) bytes += size_of_class(index);
    }
    return bytes;
  }

  Index system_allocations() const { return system_allocations_ + heap_.system_allocations(); }

 private:
  // `unused_links_` holds one for every block in use, so that freeing cannot fail.
  struct Link {
    void* data;
    Link* next;
  };

  static std::size_t size_of_class(int index) {
    const Index lines = index < 16 ? index + 1 : Index{9 + index % 8} << (index / 8 - 1);
    return 64 * to_size(lines);
  }

  // Tells AddressSanitizer that only the first `bytes` of the block may be used.
  static void set_bounds([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes, [[maybe_unused]] int index) {
#ifdef TYPESHARD_EXACT_BLOCKS
    ASAN_POISON_MEMORY_REGION(data, size_of_class(index));
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
  }

  void* take(int index, std::size_t bytes) {
    Link* link = free_[index];
    free_[index] = link->next;
    link->next = unused_links_;
    unused_links_ = link;
    set_bounds(link->data, bytes, index);
    return link->data;
  }

  void give(void* data, std::size_t bytes) noexcept {
    const int index = size_class_of(bytes);
    set_bounds(data, 0, index);
    Link* link = unused_links_;
    unused_links_ = link->next;
    *link = {data, free_[index]};
    free_[index] = link;
  }

  // Grows outside the lock, since the system may then trim this pool.
  [[gnu::noinline]] void* allocate_shared(std::size_t bytes) {
    const int index = size_class_of(bytes);
    {
      const std::lock_guard lock(mutex_);
      if (free_[index] != nullptr) return take(index, bytes);
    }
    return grow(index, bytes);
  }

  [[gnu::noinline]] void deallocate_shared(void* data, std::size_t bytes) noexcept {
    const std::lock_guard lock(mutex_);
    give(data, bytes);
  }

  TYPESHARD_COLD void* grow(int index, std::size_t bytes) {
    std::unique_ptr<Link> link(new Link{nullptr, unused_links_});
    void* data = system_.allocate(size_of_class(index));
    if (data == nullptr) {
      trim();
      data = system_.allocate(size_of_class(index));
    }
    if (data == nullptr) return nullptr;
    unused_links_ = link.release();
    ++system_allocations_;
    set_bounds(data, bytes, index);
    return data;
  }

  Allocator& system_;
  // 0 in a shared pool, so that unshared pools need no second test to skip the lock.
  std::size_t heap_from_;
  Link* unused_links_ = nullptr;
  Link* free_[size_classes] = {};
  Heap heap_;
  Index system_allocations_ = 0;
  bool is_pinned_ = false;
  PoolRegistry* registry_ = nullptr;
  std::mutex mutex_;
};

}  // namespace typeshard::detail

#undef TYPESHARD_EXACT_BLOCKS
