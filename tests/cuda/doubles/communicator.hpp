// A pretend NCCL communicator, and the post by which its members reach each other.
#pragma once

#include <nccl.h>

#include <optional>
#include <set>

#include "machine.hpp"

struct ncclComm {
  // Common to all members.
  std::string clique;
  int ranks;
  int rank;
  int device;
  bool blocks;
  // What a call that answered ncclInProgress has yet to do; true once it has.
  std::function<bool()> unfinished{};
  int polls = 0;
  ncclResult_t error = ncclSuccess;
  // How many threads are blocked in a call of it.
  int callers = 0;
  std::thread::id launcher{};
  bool is_aborted = false;
  bool is_finalised = false;
  std::map<std::string, int> counters{};
  // The algorithms and peers that it has set up.
  std::set<std::string> connections{};
  std::vector<std::weak_ptr<doubles::Capture>> captures{};
};

namespace doubles {

// The next letter in a series between two members. Both ends count, so letters match in order.
std::string next_letter(ncclComm& comm, const char* series, int from, int to);
void post(const std::string& letter, std::string contents);
std::optional<std::string> collect(const std::string& letter);

// With TYPESHARD_PRETEND_NETWORK set to a folder, letters are files in it, so members may be other processes.
bool spans_processes();
bool is_broken(const ncclComm& comm);

void require_ready(ncclComm_t comm);
// Does `task` now if the communicator blocks, and else only as its state is polled.
ncclResult_t carry_out(Entry& entry, ncclComm& comm, std::function<bool()> task, int most_seconds = 60);

// Does `job` now, or in a group at its end.
ncclResult_t now_or_at_group_end(Entry& entry, std::function<ncclResult_t(Entry&)> job);
// Lets its peers' threads know that it will launch nothing more.
void forget_launches(const ncclComm& comm);

}  // namespace doubles
