// A rank's tensor memory, which during a launch the rank's thread allocates and frees with no lock or atomic write.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "typeshard/comm/transport.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/core/task.hpp"
#include "typeshard/runtime/pool.hpp"

namespace typeshard {

/// One rank's tensor memory.
struct MemoryUse {
  Index bytes_in_use = 0;
  Index peak_bytes = 0;
  /// How often the pool has gone to the system for more.
  Index system_allocations = 0;
};

namespace detail {

// Recycles the memory of objects of one type. A block from `take` may also go to `delete`, but `give` must get only
// blocks from `take`, or the list would grow without bound.
class FreeList {
 public:
  FreeList() = default;
  FreeList(const FreeList&) = delete;
  FreeList& operator=(const FreeList&) = delete;
  TYPESHARD_COLD ~FreeList() {
    while (first_ != nullptr) ::operator delete(take(0));
  }

  void* take(std::size_t bytes) {
    Link* link = first_;
    if (link == nullptr) return ::operator new(bytes);
    first_ = link->next;
    return link;
  }

  void give(void* object) {
    if constexpr (guards_blocks) {
      ::operator delete(object);
    } else {
      first_ = new (object) Link{first_};
    }
  }

 private:
  struct Link {
    Link* next;
  };

  Link* first_ = nullptr;
};

enum class Access : std::uint8_t {
  ours,       // only the library can write it, so results may share it
  exposed,    // the user may hold a pointer to write through
  read_only,  // borrowed from a pointer to const, and possibly written by its owner
  packed,     // it has no block, and its external owner is a PackedPiece
};

struct Block {
  std::byte* data = nullptr;
  Index bytes = 0;
  Allocator* source = nullptr;
};

class Memory;

// A block that arrays share. It keeps its rank alive, and may be destroyed on any thread.
struct Storage : Counted {
  inline Storage(Memory& owner, const Block& memory, Access kind);
  static inline void dispose(Storage* storage) noexcept;
  // Every in-place write calls this first, so it also waits for peers that are still reading the block.
  inline bool is_shared(int known = 1) const;

  Access access;
  Memory& home;
  Block block;
  // The last asynchronous transfer that reads the block.
  Ticket reader = 0;
  // Keeps memory that another library owns alive.
  Ref<Erased> external_owner;
  Storage* next_deferred = nullptr;
};

// Between `bind_to_thread` and `unbind`, the launch keeps the rank alive. Storage then holds no reference to the rank,
// and other threads defer their frees to the rank's thread. At other times, everything takes the lock.
class Memory : public Erased {
 public:
  // Call before the first allocation.
  void bind_to_thread() {
    if (live_storages_ == 0) bound_thread_.store(current_thread_id(), std::memory_order_relaxed);
  }

  bool is_kept_here() const { return bound_thread_.load(std::memory_order_relaxed) == current_thread_id(); }

  // Peers may go on reading `storage` until `await_readers_of`, or until the next collective has finished.
  void defer_release(const Storage& storage) { read_by_peers_ = &storage; }

  // Call `take` on the rank's thread, and `give` only if is_kept_here(), when the rank is sure to be alive.
  FreeList& spare_nodes() { return impl_free_list_; }

  Heap& heap() { return pool_.heap(); }

  Allocator* allocator() const { return allocator_; }

  // Installs `allocator` temporarily, without owning it. Returns the previous one.
  Allocator* exchange_allocator(Allocator* allocator) { return std::exchange(allocator_, allocator); }

  TYPESHARD_COLD MemoryUse memory() {
    const std::lock_guard lock(mutex_);
    if (is_kept_here()) free_deferred();
    use_.system_allocations = pool_.system_allocations();
    return use_;
  }

  // Call on the rank's own thread.
  [[gnu::noinline]] void deallocate(const Block& block) noexcept {
    if (block.source == nullptr) return;
    const bool locks = !is_bound();
    if (locks) mutex_.lock();
    free(block);
    if (locks) mutex_.unlock();
  }

 protected:
  explicit Memory(std::unique_ptr<Queue> queue) : queue_(std::move(queue)), pool_(*queue_, queue_->is_host()) {}

  virtual void await_peer_reads() noexcept = 0;

  // Null data means out of memory.
  Block try_to_allocate(Index bytes) {
    if (!is_bound() || allocator_ != &pool_ || deferred_frees_.load(std::memory_order_relaxed) != nullptr) {
      return allocate_under_lock(bytes);
    }
    return track(pool_.allocate(to_size(bytes)), bytes);
  }

  void* allocate_storage_object() { return storage_free_list_.take(sizeof(Storage)); }

  // Null selects the pool.
  TYPESHARD_COLD void use_allocator(Allocator* allocator) {
    allocator_ = allocator != nullptr ? allocator : &pool_;
    const std::lock_guard lock(mutex_);
    pool_.trim();
  }

  TYPESHARD_COLD void unbind() {
    const std::lock_guard lock(mutex_);
    free_deferred();
    for (Index i = 0; is_bound() && i < live_storages_; ++i) Ref<Erased>::share(*this).release();
    bound_thread_.store(no_thread, std::memory_order_relaxed);
    pool_.trim();
  }

  std::unique_ptr<Queue> queue_;

 private:
  friend Storage;

  bool is_bound() const { return bound_thread_.load(std::memory_order_relaxed) != no_thread; }

  Block track(void* data, Index bytes) {
    if (data == nullptr) return {};
    use_.bytes_in_use += bytes;
    use_.peak_bytes = max(use_.peak_bytes, use_.bytes_in_use);
    return {static_cast<std::byte*>(data), bytes, allocator_};
  }

  [[gnu::noinline]] Block allocate_under_lock(Index bytes) {
    const std::lock_guard lock(mutex_);
    free_deferred();
    try {
      return track(allocator_->allocate(to_size(bytes)), bytes);
    } catch (const std::bad_alloc&) {
      return {};
    }
  }

  void free(const Block& block) noexcept {
    use_.bytes_in_use -= block.bytes;
    if (block.source == &pool_) {
      pool_.deallocate(block.data, to_size(block.bytes));
    } else if (block.source != nullptr) {
      block.source->deallocate(block.data, to_size(block.bytes));
    }
  }

  void await_readers_of(const Storage* storage) noexcept {
    if (storage != read_by_peers_) return;
    read_by_peers_ = nullptr;
    await_peer_reads();
  }

  [[gnu::noinline]] void destroy(Storage* storage) noexcept {
    await_readers_of(storage);
    free(storage->block);
    --live_storages_;
    if (is_bound()) {
      storage_free_list_.give(storage);
    } else {
      delete storage;
    }
  }

  TYPESHARD_COLD void free_deferred() {
    Storage* next = deferred_frees_.load(std::memory_order_relaxed);
    deferred_frees_.store(nullptr, std::memory_order_relaxed);
    while (next != nullptr) destroy(std::exchange(next, next->next_deferred));
  }

  [[gnu::noinline]] void register_under_lock() {
    const std::lock_guard lock(mutex_);
    ++live_storages_;
    Ref<Erased>::share(*this).release();
  }

  [[gnu::noinline]] void destroy_under_lock(Storage* storage) noexcept {
    // Dropped after the lock, since it may be the last reference.
    Ref<Erased> reference;
    const std::lock_guard lock(mutex_);
    if (is_bound()) {
      storage->next_deferred = deferred_frees_.load(std::memory_order_relaxed);
      deferred_frees_.store(storage, std::memory_order_relaxed);
    } else {
      reference = Ref<Erased>(this);
      destroy(storage);
    }
  }

  std::atomic<ThreadId> bound_thread_{no_thread};
  // Written under the lock.
  std::atomic<Storage*> deferred_frees_{nullptr};
  Index live_storages_ = 0;
  const Storage* read_by_peers_ = nullptr;
  FreeList storage_free_list_;
  FreeList impl_free_list_;
  MemoryUse use_;
  Allocator* allocator_ = &pool_;
  Pool pool_;
  std::mutex mutex_;
};

Storage::Storage(Memory& owner, const Block& memory, Access kind) : access(kind), home(owner), block(memory) {
  if (home.is_bound()) {
    ++home.live_storages_;
  } else {
    home.register_under_lock();
  }
}

bool Storage::is_shared(int known) const {
  home.await_readers_of(this);
  return Counted::is_shared(known);
}

void Storage::dispose(Storage* storage) noexcept {
  // First, and outside the lock, since the external owner may free tensors of its own.
  if (storage->external_owner) storage->external_owner = {};
  if (storage->home.is_kept_here()) {
    storage->home.destroy(storage);
  } else {
    storage->home.destroy_under_lock(storage);
  }
}

}  // namespace detail
}  // namespace typeshard
