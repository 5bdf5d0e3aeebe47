// Finds which ranks share a host, and maps memory that all of those can read.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <vector>

#include "typeshard/comm/mpi/api.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail::mpi {

// One zeroed region for each rank of the host. Not an MPI window, since freeing one waits for every rank, and a rank
// that is unwinding must not wait.
class Segment {
 public:
  // Collective. Ranks of different `domain` count as different hosts, as do all ranks of a machine that is out of
  // shared memory. A region has `bytes_per_peer` for each rank of the host, and then `bytes`.
  TYPESHARD_COLD Segment(MPI_Comm comm, int domain, Index bytes_per_peer, Index bytes)
      : locations_(to_size(count_ranks(comm))) {
    MPI_Comm machine = MPI_COMM_NULL;
    MPI_Comm host = MPI_COMM_NULL;
    check(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine), "MPI_Comm_split_type");
    check(MPI_Comm_split(machine, domain, 0, &host), "MPI_Comm_split");
    ranks_on_machine_ = count_ranks(machine);
    const Index page = sysconf(_SC_PAGESIZE);
    region_bytes_ = ceil_div(count_ranks(host) * bytes_per_peer + bytes, page) * page;
    Location own{rank_in(comm), 0};
    if (count_ranks(host) > 1 && map(host)) {
      own.index = rank_in(host);
      check(MPI_Bcast(&own.host, 1, MPI_INT, 0, host), "MPI_Bcast");
    }
    check(MPI_Allgather(&own, 2, MPI_INT, locations_.data(), 2, MPI_INT, comm), "MPI_Allgather");
    MPI_Comm_free(&host);
    MPI_Comm_free(&machine);
  }
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() { unmap(); }

  void unmap() {
    if (data_ != nullptr) munmap(data_, to_size(regions_ * region_bytes_));
    data_ = nullptr;
  }

  // A host's id is its first rank.
  int host_of(int rank) const { return locations_[to_size(rank)].host; }
  int index_on_host(int rank) const { return locations_[to_size(rank)].index; }
  int ranks_on_host() const { return regions_; }
  // The ranks that compete for this machine's cores.
  int ranks_on_machine() const { return ranks_on_machine_; }

  std::byte* region_of(int rank) const { return data_ + index_on_host(rank) * region_bytes_; }

 private:
  struct Location {
    int host;
    int index;
  };

  // Returns whether every rank succeeded.
  TYPESHARD_COLD bool map(MPI_Comm host) {
    const int index = rank_in(host);
    const Index bytes = count_ranks(host) * region_bytes_;
    const auto name_of_key = [](Digest key) { return join({"/typeshard-", static_cast<Index>(key >> 1U)}); };
    Digest key = mix_index(mix_index(0, getpid()), std::chrono::steady_clock::now().time_since_epoch().count());
    int file = index == 0 ? shm_open(name_of_key(key).c_str(), O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
    const bool sized = index != 0 || (file >= 0 && ftruncate(file, bytes) == 0);
    check(MPI_Bcast(&key, 1, MPI_UINT64_T, 0, host), "MPI_Bcast");
    if (index != 0) file = shm_open(name_of_key(key).c_str(), O_RDWR, 0);
    void* data = MAP_FAILED;
    if (file >= 0 && sized && reserve(file, index)) {
      data = mmap(nullptr, to_size(bytes), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    int mapped = data != MAP_FAILED ? 1 : 0;
    const int code = MPI_Allreduce(MPI_IN_PLACE, &mapped, 1, MPI_INT, MPI_MIN, host);
    // Once unlinked, the memory cannot outlive the job, however that ends.
    if (file >= 0 && index == 0) shm_unlink(name_of_key(key).c_str());
    if (file >= 0) close(file);
    if (code == MPI_SUCCESS && mapped != 0) {
      data_ = static_cast<std::byte*>(data);
      regions_ = count_ranks(host);
    } else if (data != MAP_FAILED) {
      munmap(data, to_size(bytes));
    }
    check(code, "MPI_Allreduce");
    return data_ != nullptr;
  }

  // Allocating the pages now puts them near their writer, and a full file system fails here instead of by SIGBUS.
  bool reserve([[maybe_unused]] int file, [[maybe_unused]] int index) const {
#ifdef __linux__
    return posix_fallocate(file, index * region_bytes_, region_bytes_) == 0;
#else
    return true;
#endif
  }

  std::vector<Location> locations_;
  std::byte* data_ = nullptr;
  int regions_ = 1;
  int ranks_on_machine_ = 1;
  Index region_bytes_ = 0;
};

}  // namespace typeshard::detail::mpi
