// Keeps a process's large tensors in a memory file that the other ranks of its host map, so that they copy them once.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "typeshard/comm/mpi/segment.hpp"
#include "typeshard/runtime/heap.hpp"

namespace typeshard::detail::mpi {

#ifdef __linux__

inline constexpr Index huge_page = Index{2} << 20;

// Private address space that starts on a huge page, or null. If it is writable, the system counts it as memory.
inline std::byte* reserve_addresses(Index bytes, int protection) {
  void* found = mmap(nullptr, to_size(bytes + huge_page), protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (found == MAP_FAILED) return nullptr;
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(found) % to_size(huge_page);
  std::byte* first = static_cast<std::byte*>(found) + skipped;
  if (skipped > 0) munmap(found, skipped);
  munmap(first + bytes, to_size(huge_page) - skipped);
  return first;
}

// The regions of a rank's `Heap`, each a range of the file. Unlike /dev/shm, a memory file has no size limit of its
// own.
class SharedHeap final : public RegionSource {
 public:
  SharedHeap() = default;
  SharedHeap(const SharedHeap&) = delete;
  ~SharedHeap() override {
    if (file_ >= 0) close(file_);
  }

  int file() const { return file_; }

  TYPESHARD_COLD void* allocate(std::size_t asked) override {
    const Index bytes = ceil_div(static_cast<Index>(asked), huge_page) * huge_page;
    const std::lock_guard lock(mutex_);
    Index offset = 0;
    auto next = regions_.begin();
    for (; next != regions_.end() && next->offset - offset < bytes; ++next) offset = next->offset + next->bytes;
    std::byte* data = reserve_addresses(bytes, PROT_READ | PROT_WRITE);
    if (data == nullptr) return nullptr;
    if ((offset + bytes > bytes_ && ftruncate(file_, offset + bytes) != 0) ||
        mmap(data, to_size(bytes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_, offset) == MAP_FAILED) {
      munmap(data, to_size(bytes));
      return nullptr;
    }
    // A forked child would share these pages with its parent, and could overwrite its tensors.
    madvise(data, to_size(bytes), MADV_DONTFORK);
    madvise(data, to_size(bytes), MADV_HUGEPAGE);
    bytes_ = max(bytes_, offset + bytes);
    regions_.insert(next, {data, bytes, offset, 0});
    return data;
  }

  TYPESHARD_COLD void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    const std::lock_guard lock(mutex_);
    const auto region = find(static_cast<const std::byte*>(data));
    munmap(data, to_size(region->bytes));
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, region->offset, region->bytes);
    regions_.erase(region);
  }

  // Most systems give shared memory huge pages only when asked to collapse it, which Linux 6.1 and later can do.
  // Only the rank's thread changes the list, so it reads it without the lock.
  void commit(const std::byte* end) override {
    constexpr int madv_collapse = 25;
    Region& region = *find(end - 1);
    for (; region.data + region.committed < end; region.committed += huge_page) {
      // A range is collapsed only if it has a page.
      static_cast<void>(*static_cast<volatile const std::byte*>(region.data + region.committed));
      madvise(region.data + region.committed, to_size(huge_page), madv_collapse);
    }
  }

  // Where `data` lies in the file, or -1. Thread-safe, as is `bytes`.
  Index offset_of(const std::byte* data) {
    const std::lock_guard lock(mutex_);
    const auto region = find(data);
    return region == regions_.end() ? -1 : region->offset + (data - region->data);
  }

  Index bytes() {
    const std::lock_guard lock(mutex_);
    return bytes_;
  }

 private:
  struct Region {
    std::byte* data;
    Index bytes, offset, committed;
  };

  std::vector<Region>::iterator find(const std::byte* data) {
    return std::ranges::find_if(regions_, [&](const Region& region) {
      return reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(region.data) <
             to_size(region.bytes);
    });
  }

  int file_ = memfd_create("typeshard", MFD_CLOEXEC);
  Index bytes_ = 0;
  // In the file's order.
  std::vector<Region> regions_;
  std::mutex mutex_;
};

// This rank's heap, and its read-only maps of those of the other ranks on its host.
class PeerHeaps {
 public:
  PeerHeaps() = default;
  PeerHeaps(const PeerHeaps&) = delete;
  ~PeerHeaps() { disconnect(); }

  // Collective. Unless every rank can open its peers' files, as in separate containers, all keep private heaps.
  TYPESHARD_COLD void connect(MPI_Comm comm, const Segment& segment) {
    struct Address {
      std::int64_t process, file, inode;
    };
    const int self = rank_in(comm);
    Ref<SharedHeap> heap(new SharedHeap);
    struct stat status{};
    rlimit limit{};
    // Growing a file past the process's limit would end the process.
    int works =
        fstat(heap->file(), &status) == 0 && getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY
            ? 1
            : 0;
    const Address own{getpid(), heap->file(), static_cast<std::int64_t>(status.st_ino)};
    const dev_t device = status.st_dev;
    std::vector<Address> all(to_size(count_ranks(comm)));
    check(MPI_Allgather(&own, 3, MPI_INT64_T, all.data(), 3, MPI_INT64_T, comm), "MPI_Allgather");
    maps_.resize(all.size());
    for (int peer = 0; peer < count_ranks(comm) && works != 0; ++peer) {
      if (peer == self || segment.host_of(peer) != segment.host_of(self)) continue;
      const Address& theirs = all[to_size(peer)];
      const std::string path = join({"/proc/", theirs.process, "/fd/", theirs.file});
      // Another process may have that number here, so look before opening.
      const bool is_theirs = stat(path.c_str(), &status) == 0 && status.st_dev == device &&
                             static_cast<std::int64_t>(status.st_ino) == theirs.inode;
      const int file = is_theirs ? open(path.c_str(), O_RDONLY | O_CLOEXEC) : -1;
      void* data = mmap(nullptr, to_size(huge_page), PROT_READ, MAP_SHARED, file, 0);
      if (file >= 0) close(file);
      works = data != MAP_FAILED ? 1 : 0;
      if (works != 0) maps_[to_size(peer)] = {static_cast<std::byte*>(data), huge_page};
    }
    check(MPI_Allreduce(MPI_IN_PLACE, &works, 1, MPI_INT, MPI_MIN, comm), "MPI_Allreduce");
    if (works == 0 || segment.ranks_on_host() == 1) return disconnect();
    own_ = std::move(heap);
  }

  void disconnect() {
    for (const Map& map : std::exchange(maps_, {})) {
      if (map.data != nullptr) munmap(map.data, to_size(map.bytes));
    }
    own_ = {};
  }

  SharedHeap* own() const { return own_.get(); }
  Index offset_of(const std::byte* data) const { return own_ ? own_->offset_of(data) : -1; }
  Index own_bytes() const { return own_->bytes(); }

  // The start of a peer's file, of which at least `bytes` are mapped.
  const std::byte* map(int peer, Index bytes) {
    Map& map = maps_[to_size(peer)];
    if (bytes > map.bytes) grow(map, bytes);
    return map.data;
  }

 private:
  struct Map {
    std::byte* data = nullptr;
    Index bytes = 0;
  };

  TYPESHARD_COLD static void grow(Map& map, Index bytes) {
    std::byte* data = reserve_addresses(bytes, PROT_NONE);
    if (data == nullptr ||
        mremap(map.data, to_size(map.bytes), to_size(bytes), MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED) {
      fail({"out of address space for the ", bytes, " bytes of another rank's tensors; raise `ulimit -v`"});
    }
    map = {data, bytes};
  }

  Ref<SharedHeap> own_;
  // By rank.
  std::vector<Map> maps_;
};

#else

using SharedHeap = RegionSource;

// Other systems have no memory files, so all data goes through the buffers.
struct PeerHeaps {
  void connect(MPI_Comm /*comm*/, const Segment& /*segment*/) {}
  void disconnect() {}
  static SharedHeap* own() { return nullptr; }
  static Index offset_of(const std::byte* /*data*/) { return -1; }
  static Index own_bytes() { return 0; }
  static const std::byte* map(int /*peer*/, Index /*bytes*/) { return nullptr; }
};

#endif

}  // namespace typeshard::detail::mpi
