// A rank's tensor memory. During a launch, the rank's own thread gets and frees it with no lock and no atomic write.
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

// The memory of dead objects of one type, for the next ones. Any of it can go to `delete`, but whatever is given must
// have been taken, or the list would grow without bound.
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
};

struct Block {
  std::byte* data = nullptr;
  Index bytes = 0;
  Allocator* source = nullptr;
};

class Memory;

// A block that arrays share. It keeps its rank alive, and may die on any thread.
struct Storage : Counted {
  inline Storage(Memory& owner, const Block& memory, Access kind);
  static inline void dispose(Storage* storage) noexcept;
  // Whoever would write in place asks this first, so it also waits for the peers to which the block is lent.
  inline bool is_shared(int known = 1) const;

  Access access;
  Memory& home;
  Block block;
  // The last started transfer that reads it.
  Ticket reader = 0;
  // Keeps memory that another library owns alive.
  Ref<Erased> fsdp_hook;
  Storage* next_returned = nullptr;
};

// Between `keep` and `let_go`, a launch holds the rank. Storage then needs no reference to it, and another thread
// frees nothing itself, but leaves that to the rank's. At other times, everything takes the lock.
class Memory : public Erased {
 public:
  // Before the first allocation.
  void keep() {
    if (stored_ == 0) keeper_.store(this_thread_mark(), std::memory_order_relaxed);
  }

  bool is_kept_here() const { return keeper_.load(std::memory_order_relaxed) == this_thread_mark(); }

  // Peers may read it until `end_loan`, or until the next collective has finished.
  void note_loan(const Storage& storage) { lent_ = &storage; }

  // Taken from on the rank's own thread, and given to only where is_kept_here(), so that a launch holds it.
  FreeList& spare_nodes() { return spare_nodes_; }

  // For a while only, and without keeping it alive. Returns the one that it replaces.
  Allocator* exchange_allocator(Allocator* allocator) { return std::exchange(allocator_, allocator); }

  TYPESHARD_COLD MemoryUse memory() {
    const std::lock_guard lock(mutex_);
    if (is_kept_here()) free_returned();
    use_.system_allocations = pool_.system_allocations();
    return use_;
  }

  // On the rank's own thread.
  [[gnu::noinline]] void deallocate(const Block& block) noexcept {
    if (block.source == nullptr) return;
    const bool locks = !is_kept();
    if (locks) mutex_.lock();
    free(block);
    if (locks) mutex_.unlock();
  }

 protected:
  explicit Memory(std::unique_ptr<Queue> queue) : queue_(std::move(queue)), pool_(*queue_, queue_->is_host()) {}

  virtual void await_borrowers() noexcept = 0;

  // Null data means that there is no room.
  Block try_to_allocate(Index bytes) {
    if (!is_kept() || allocator_ != &pool_ || returned_.load(std::memory_order_relaxed) != nullptr) {
      return allocate_under_lock(bytes);
    }
    return counted(pool_.allocate(to_size(bytes)), bytes);
  }

  void* room_for_storage() { return spare_storage_.take(sizeof(Storage)); }

  // Null is the pool.
  TYPESHARD_COLD void use_allocator(Allocator* allocator) {
    allocator_ = allocator != nullptr ? allocator : &pool_;
    const std::lock_guard lock(mutex_);
    pool_.trim();
  }

  TYPESHARD_COLD void let_go() {
    const std::lock_guard lock(mutex_);
    free_returned();
    for (Index i = 0; is_kept() && i < stored_; ++i) Ref<Erased>::share(*this).release();
    keeper_.store(no_thread, std::memory_order_relaxed);
    pool_.trim();
  }

  std::unique_ptr<Queue> queue_;

 private:
  friend Storage;

  bool is_kept() const { return keeper_.load(std::memory_order_relaxed) != no_thread; }

  Block counted(void* data, Index bytes) {
    if (data == nullptr) return {};
    use_.bytes_in_use += bytes;
    use_.peak_bytes = max(use_.peak_bytes, use_.bytes_in_use);
    return {static_cast<std::byte*>(data), bytes, allocator_};
  }

  [[gnu::noinline]] Block allocate_under_lock(Index bytes) {
    const std::lock_guard lock(mutex_);
    free_returned();
    try {
      return counted(allocator_->allocate(to_size(bytes)), bytes);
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

  void end_loan(const Storage* storage) noexcept {
    if (storage != lent_) return;
    lent_ = nullptr;
    await_borrowers();
  }

  [[gnu::noinline]] void retire(Storage* storage) noexcept {
    end_loan(storage);
    free(storage->block);
    --stored_;
    if (is_kept()) {
      spare_storage_.give(storage);
    } else {
      delete storage;
    }
  }

  TYPESHARD_COLD void free_returned() {
    Storage* next = returned_.load(std::memory_order_relaxed);
    returned_.store(nullptr, std::memory_order_relaxed);
    while (next != nullptr) retire(std::exchange(next, next->next_returned));
  }

  [[gnu::noinline]] void enrol_under_lock() {
    const std::lock_guard lock(mutex_);
    ++stored_;
    Ref<Erased>::share(*this).release();
  }

  [[gnu::noinline]] void take_back(Storage* storage) noexcept {
    // Dropped after the lock, since it may be the last reference.
    Ref<Erased> reference;
    const std::lock_guard lock(mutex_);
    if (is_kept()) {
      storage->next_returned = returned_.load(std::memory_order_relaxed);
      returned_.store(storage, std::memory_order_relaxed);
    } else {
      reference = Ref<Erased>(this);
      retire(storage);
    }
  }

  std::atomic<ThreadMark> keeper_{no_thread};
  // Written under the lock.
  std::atomic<Storage*> returned_{nullptr};
  Index stored_ = 0;
  const Storage* lent_ = nullptr;
  FreeList spare_storage_;
  FreeList spare_nodes_;
  MemoryUse use_;
  Allocator* allocator_ = &pool_;
  Pool pool_;
  std::mutex mutex_;
};

Storage::Storage(Memory& owner, const Block& memory, Access kind) : access(kind), home(owner), block(memory) {
  if (home.is_kept()) {
    ++home.stored_;
  } else {
    home.enrol_under_lock();
  }
}

bool Storage::is_shared(int known) const {
  home.end_loan(this);
  return Counted::is_shared(known);
}

void Storage::dispose(Storage* storage) noexcept {
  // First, and outside the lock, since a fsdp_hook may free tensors of its own.
  if (storage->fsdp_hook) storage->fsdp_hook = {};
  if (storage->home.is_kept_here()) {
    storage->home.retire(storage);
  } else {
    storage->home.take_back(storage);
  }
}

}  // namespace detail
}  // namespace typeshard
