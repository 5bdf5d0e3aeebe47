// A best-fit allocator for large host blocks: splits huge-page regions and coalesces free blocks, so that freed memory
// serves any other size without a page fault.
#pragma once

#include <cstddef>
#include <new>

#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/ref.hpp"

namespace typeshard::detail {

// There are eight classes of sizes in each doubling.
inline constexpr int size_classes = 8 * 56;

inline int size_class_of(std::size_t bytes) {
  const unsigned long long lines = (bytes - 1) / 64;
  if (lines < 16) return static_cast<int>(lines);
  const int shift = 60 - __builtin_clzll(lines);
  return 8 * shift + static_cast<int>(lines >> shift);
}

// A source of regions other than the system's allocator. It is told of each block before that is used.
struct RegionSource : Erased, Allocator {
  virtual void commit(const std::byte* end) = 0;
};

// Blocks are page-aligned, since memory streams at slightly different page offsets slow each other down.
class Heap {
 public:
  static constexpr std::size_t least_block = std::size_t{32} << 10U;

  explicit Heap(Allocator& system) : system_(&system) {}
  Heap(const Heap&) = delete;
  ~Heap() { trim(); }

  // Call before the first allocation.
  void take_regions_from(RegionSource& source) {
    source_ = Ref<Erased>::share(source);
    system_ = &source;
  }

  // Null if the system is out of memory.
  TYPESHARD_COLD void* allocate(std::size_t bytes) {
    const std::size_t size = (bytes + sizeof(Span) + page - 1) / page * page;
    Span* span = best_fit(size);
    if (span == nullptr) span = add_region(size);
    if (span == nullptr) return nullptr;
    remove_from_free_list(*span);
    if (span->size > size) {
      Span& rest = *new (bytes_of(span) + size) Span{span->size - size, span, span->above};
      if (rest.above != nullptr) rest.above->below = &rest;
      span->above = &rest;
      span->size = size;
      add_to_free_list(rest);
    }
    if (source_) static_cast<RegionSource&>(*source_).commit(bytes_of(span + 1) + bytes);
    return span + 1;
  }

  TYPESHARD_COLD void deallocate(void* data) noexcept {
    Span* span = static_cast<Span*>(data) - 1;
    if (span->above != nullptr && span->above->is_free()) {
      remove_from_free_list(*span->above);
      coalesce_with_next(*span);
    }
    if (span->below != nullptr && span->below->is_free()) {
      span = span->below;
      remove_from_free_list(*span);
      coalesce_with_next(*span);
    }
    add_to_free_list(*span);
  }

  // Gives the regions that hold no block back to the system.
  TYPESHARD_COLD void trim() {
    for (Span* next : free_) {
      while (Span* span = next) {
        next = span->next;
        if (span->below != nullptr || span->above != nullptr) continue;
        remove_from_free_list(*span);
        reserved_bytes_ -= span->size + page;
        system_->deallocate(bytes_of(span + 1) - page, span->size + page);
      }
    }
  }

  Index system_allocations() const { return system_allocations_; }

 private:
  // The header just before a block. `size` includes the header.
  struct alignas(64) Span {
    std::size_t size;
    // Adjacent spans in the region.
    Span* below;
    Span* above;
    // In the free list of its size class: the pointer that points to this span, and the next span.
    Span** link = nullptr;
    Span* next = nullptr;

    bool is_free() const { return link != nullptr; }
  };

  static constexpr std::size_t page = 4096;
  static constexpr Index min_region_bytes = Index{64} << 20;
  static constexpr Index max_growth_bytes = Index{1} << 30;

  static std::byte* bytes_of(Span* span) { return reinterpret_cast<std::byte*>(span); }

  // Looks at only a few spans of each class, so that the time does not grow with the number of blocks.
  Span* best_fit(std::size_t size) const {
    for (int index = size_class_of(size); index < size_classes; ++index) {
      Span* best = nullptr;
      int seen = 0;
      for (Span* span = free_[index]; span != nullptr && seen < 8; span = span->next, ++seen) {
        if (span->size >= size && (best == nullptr || span->size < best->size)) best = span;
      }
      if (best != nullptr) return best;
    }
    return nullptr;
  }

  // Regions double, so there are few of them. The part that is never touched takes no memory.
  Span* add_region(std::size_t size) {
    std::size_t bytes = to_size(min(max(2 * static_cast<Index>(reserved_bytes_), min_region_bytes), max_growth_bytes));
    trim();
    void* region = bytes > size + page ? system_->allocate(bytes) : nullptr;
    if (region == nullptr) {
      bytes = size + page;
      region = system_->allocate(bytes);
    }
    if (region == nullptr) return nullptr;
    ++system_allocations_;
    reserved_bytes_ += bytes;
    Span* span = new (static_cast<std::byte*>(region) + page - sizeof(Span)) Span{bytes - page, nullptr, nullptr};
    add_to_free_list(*span);
    return span;
  }

  TYPESHARD_COLD void add_to_free_list(Span& span) {
    span.link = &free_[size_class_of(span.size)];
    span.next = *span.link;
    if (span.next != nullptr) span.next->link = &span.next;
    *span.link = &span;
  }

  static void remove_from_free_list(Span& span) {
    *span.link = span.next;
    if (span.next != nullptr) span.next->link = span.link;
    span.link = nullptr;
  }

  static void coalesce_with_next(Span& span) {
    span.size += span.above->size;
    span.above = span.above->above;
    if (span.above != nullptr) span.above->below = &span;
  }

  Allocator* system_;
  Ref<Erased> source_;
  Span* free_[size_classes] = {};
  std::size_t reserved_bytes_ = 0;
  Index system_allocations_ = 0;
};

}  // namespace typeshard::detail
