// Waits for peers, and turns a wait that cannot end into an error that says what each rank is doing.
#pragma once

#include <atomic>
#include <concepts>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "typeshard/comm/mpi/mailbox.hpp"
#include "typeshard/comm/threads/world.hpp"
#include "typeshard/comm/trace.hpp"
#include "typeshard/comm/transport.hpp"
#include "typeshard/core/scope_exit.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail::mpi {

// The messages that a wait needs from one peer. `peer` is -1 if the wait depends on no particular rank.
struct Dependency {
  int peer = -1;
  MessageCounts counts{};
};

// Edge-chasing deadlock detection. A rank that has waited a while sends a probe to the peer that it waits for. That
// peer forwards it if it is waiting too and still owes the message. A probe that returns to its origin proves a cycle.
class DeadlockDetector {
 public:
  DeadlockDetector(MPI_Comm comm, int thread_level, double timeout_seconds)
      : mailbox_(comm),
        rank_(rank_in(comm)),
        any_thread_(thread_level == MPI_THREAD_MULTIPLE),
        timeout_(timeout_seconds),
        sent_(to_size(count_ranks(comm))),
        final_counts_(sent_.size()) {}

  // Under MPI_THREAD_SERIALIZED too, only the program knows when another thread would be safe.
  bool may_call_mpi() const { return any_thread_ || std::this_thread::get_id() == owner_; }

  // With more ranks than cores, spinning only delays the rank that is being waited for.
  void share_host_with(int ranks) {
    spins_ = to_size(ranks) <= std::thread::hardware_concurrency() ? spins_before_yielding : 0;
  }

  // The code that sends a message increments this count.
  MessageCounts& sent_to(int peer) { return sent_[to_size(peer)]; }

  template <std::predicate Ready>
  void await(const Call& call, const Dependency& awaited, Ready ready) {
    if (ready()) return;
    const Traced traced = peer_wait_span(call, awaited.peer);
    for (int i = 0; i < spins_; ++i) {
      if (ready()) return;
      relax_processor();
    }
    await_slow_path(call, awaited, nullptr, [](void* test) -> bool { return (*static_cast<Ready*>(test))(); }, &ready);
  }

  // Throws `reason`, with the statuses that the other ranks report.
  TYPESHARD_COLD void give_up(const Call& call, const char* reason) {
    await_slow_path(call, {}, reason, [](void*) { return false; }, nullptr);
  }

  bool has_failed() const { return failed_.load(std::memory_order_acquire); }

  void throw_if_failed() const {
    if (has_failed()) throw_failure();
  }

  // Keeps the first failure, and has every rank's collectives throw it from now on.
  TYPESHARD_COLD void fail(const std::string& message) {
    const std::lock_guard lock(mutex_);
    fail_locked(message);
    if (may_call_mpi()) broadcast_failure();
  }

  // Like `fail`, without telling the other ranks.
  TYPESHARD_COLD void close(const std::string& message) {
    const std::lock_guard lock(mutex_);
    fail_locked(message);
    left_ = true;
  }

  // Call before the communicator is freed or MPI ends: the NCCL watchdog may still poll from its own thread.
  TYPESHARD_COLD void stop_polling() {
    const std::lock_guard lock(mutex_);
    may_poll_ = false;
  }

  // Handles control messages and checks the current wait, which may be another thread's.
  TYPESHARD_COLD void poll() {
    const std::lock_guard lock(mutex_);
    if (!may_poll_) return;
    for (ControlMessage message; mailbox_.receive(message);) handle(message);
    if (wait_ && !has_failed()) check_wait(*wait_);
    broadcast_failure();
    mailbox_.flush();
  }

  // Tells the others that this rank makes no more calls.
  TYPESHARD_COLD void leave() {
    const std::lock_guard lock(mutex_);
    broadcast_failure();
    if (std::exchange(left_, true)) return;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_) mailbox_.send(peer, {ControlHeader::Kind::leave, rank_, 0, 0, sent_to(peer)});
    }
  }

  // Whether all ranks have left, so that no control message can reach a later communicator that reuses this one's id.
  TYPESHARD_COLD bool have_all_left() {
    poll();
    const std::lock_guard lock(mutex_);
    return departed_ == ranks() - 1 && mailbox_.flush();
  }

 private:
  static constexpr double seconds_before_probe = 0.1;
  // A rank that is computing does not reply. The members of a mismatched collective are all waiting, so they will.
  static constexpr double seconds_for_answers = 0.5;
  static constexpr double seconds_for_members = 5;

  struct Wait {
    const Call* call = nullptr;
    Dependency awaited;
    Digest number = 0;
    // Set once the wait has failed.
    const char* reason = nullptr;
    Backoff since{};
    bool probed = false;
    // By rank; empty until the status requests are sent.
    std::vector<std::string> statuses{};
  };

  int ranks() const { return static_cast<int>(sent_.size()); }

  [[gnu::noinline]] void await_slow_path(const Call& call, const Dependency& awaited, const char* reason,
                                         bool (*ready)(void*), void* test) {
    for (int i = 0; i < 200; ++i) {
      if (ready(test)) return;
      std::this_thread::yield();
    }
    flush_trace();
    set_wait(Wait{&call, awaited, ++waits_, reason});
    const ScopeExit end_wait([this] { set_wait(std::nullopt); });
    // Messages progress only inside MPI calls, so a wait for data stays awake longer.
    const double awake = spins_ > 0 && has_own_core ? microseconds_awake * 1e-6 : 2e-3;
    for (Backoff backoff(awaited.peer < 0 ? 0.1 : awake); !ready(test); backoff.pause()) {
      if (may_call_mpi()) poll();
      throw_if_failed();
    }
  }

  TYPESHARD_COLD void set_wait(std::optional<Wait> wait) {
    const std::lock_guard lock(mutex_);
    wait_ = std::move(wait);
  }

  TYPESHARD_COLD void handle(const ControlMessage& message) {
    const ControlHeader& header = message.header;
    if (header.kind == ControlHeader::Kind::leave) {
      final_counts_[to_size(message.sender)] = header.counts;
      ++departed_;
    } else if (header.kind == ControlHeader::Kind::failure) {
      fail_locked(message.text);
      has_broadcast_ = true;
    } else if (!wait_) {
      return;
    } else if (header.kind == ControlHeader::Kind::status_request) {
      mailbox_.send(message.sender, {ControlHeader::Kind::status_reply, rank_, 0, header.wait}, describe(*wait_->call));
    } else if (header.kind == ControlHeader::Kind::status_reply) {
      if (header.wait == wait_->number) wait_->statuses[to_size(message.sender)] = message.text;
    } else if (wait_->awaited.peer >= 0 && !sent_to(message.sender).at_least(header.counts)) {
      forward_probe(header, *wait_);
    }
  }

  void forward_probe(const ControlHeader& probe, Wait& wait) {
    if (probe.origin == rank_) {
      if (probe.wait == wait.number && wait.reason == nullptr) wait.reason = absence_text;
    } else if (probe.hops < ranks()) {
      mailbox_.send(wait.awaited.peer, {probe.kind, probe.origin, probe.hops + 1, probe.wait, wait.awaited.counts});
    }
  }

  TYPESHARD_COLD void check_wait(Wait& wait) {
    const Dependency& awaited = wait.awaited;
    if (wait.reason == nullptr && awaited.peer >= 0) {
      const std::optional<MessageCounts>& last = final_counts_[to_size(awaited.peer)];
      if (last && !last->at_least(awaited.counts)) wait.reason = absence_text;
      // One probe is enough: that of the last rank to join a cycle goes all the way round.
      if (wait.since.seconds() > seconds_before_probe && !std::exchange(wait.probed, true)) {
        mailbox_.send(awaited.peer, {ControlHeader::Kind::probe, rank_, 0, wait.number, awaited.counts});
      }
    }
    if (wait.reason == nullptr && wait.since.seconds() > timeout_) wait.reason = timeout_text;
    if (wait.reason != nullptr) collect_statuses(wait);
  }

  TYPESHARD_COLD void collect_statuses(Wait& wait) {
    const bool members_only = wait.reason == disagreement_text;
    std::vector<bool> is_member(sent_.size());
    for (const Member& member : wait.call->transfer->members) is_member[to_size(member.rank)] = true;
    const bool asks = wait.statuses.empty();
    if (asks) {
      wait.since = Backoff();
      wait.statuses.resize(sent_.size());
      wait.statuses[to_size(rank_)] = describe(*wait.call);
    }
    bool answered = true;
    for (std::size_t r = 0; r < sent_.size(); ++r) {
      if (!wait.statuses[r].empty() || (members_only && !is_member[r])) continue;
      if (final_counts_[r]) {
        wait.statuses[r] = "returned without making the call";
        continue;
      }
      if (asks) mailbox_.send(static_cast<int>(r), {ControlHeader::Kind::status_request, rank_, 0, wait.number});
      answered = false;
    }
    if (!answered && wait.since.seconds() < (members_only ? seconds_for_members : seconds_for_answers)) return;
    for (std::size_t r = 0; r < sent_.size(); ++r) {
      if (is_member[r] && wait.statuses[r].empty())
        wait.statuses[r] = members_only ? "does not answer" : "has not arrived";
    }
    std::vector<std::string> statuses = wait.statuses;
    fail_locked(list_ranks(wait.reason, statuses.data(), statuses.size()));
  }

  void fail_locked(const std::string& message) {
    if (has_failed()) return;
    message_ = message;
    failed_.store(true, std::memory_order_release);
  }

  TYPESHARD_COLD void broadcast_failure() {
    if (!has_failed() || left_ || std::exchange(has_broadcast_, true)) return;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_) mailbox_.send(peer, {ControlHeader::Kind::failure}, message_);
    }
  }

  [[noreturn]] TYPESHARD_COLD void throw_failure() const { throw Error(message_); }

  Mailbox mailbox_;
  int rank_;
  bool any_thread_;
  std::thread::id owner_ = std::this_thread::get_id();
  double timeout_;
  int spins_ = 0;
  Digest waits_ = 0;
  // Other threads read this only during a wait, when it does not change.
  std::vector<MessageCounts> sent_;
  std::atomic<bool> failed_{false};

  std::mutex mutex_;
  std::optional<Wait> wait_;
  std::vector<std::optional<MessageCounts>> final_counts_;
  int departed_ = 0;
  bool left_ = false;
  bool may_poll_ = true;
  bool has_broadcast_ = false;
  std::string message_;
};

}  // namespace typeshard::detail::mpi
