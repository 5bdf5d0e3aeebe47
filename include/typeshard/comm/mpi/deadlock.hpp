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
#include "typeshard/core/task.hpp"

namespace typeshard::detail::mpi {

// What a wait needs from one peer. With no peer, it needs only time.
struct Awaited {
  int peer = -1;
  Signals signals{};
};

// A rank that has waited a while sends a probe to the peer that it waits for, which passes it on if it is waiting too
// and has yet to send what was asked. A probe that comes back has proved a deadlock.
class DeadlockDetector {
 public:
  DeadlockDetector(MPI_Comm comm, int thread_level, double timeout_seconds)
      : mailbox_(comm),
        rank_(rank_in(comm)),
        any_thread_(thread_level == MPI_THREAD_MULTIPLE),
        timeout_(timeout_seconds),
        sent_(to_size(count_ranks(comm))),
        farewells_(sent_.size()) {}

  // Under MPI_THREAD_SERIALIZED too, only the program knows when another thread would be safe.
  bool may_call_mpi() const { return any_thread_ || std::this_thread::get_id() == owner_; }

  // With more ranks than cores, spinning only delays the rank that is being waited for.
  void share_host_with(int ranks) {
    spins_ = to_size(ranks) <= std::thread::hardware_concurrency() ? spins_before_yielding : 0;
  }

  // Kept up to date by whoever sends a signal.
  Signals& sent_to(int peer) { return sent_[to_size(peer)]; }

  template <std::predicate Ready>
  void await(const Call& call, const Awaited& awaited, Ready ready) {
    if (ready()) return;
    const Traced traced = peer_wait_span(call, awaited.peer);
    for (int i = 0; i < spins_; ++i) {
      if (ready()) return;
      relax_processor();
    }
    linger(call, awaited, nullptr, [](void* test) -> bool { return (*static_cast<Ready*>(test))(); }, &ready);
  }

  // Throws `reason`, with what the other ranks say that they are doing.
  TYPESHARD_COLD void give_up(const Call& call, const char* reason) {
    linger(call, {}, reason, [](void*) { return false; }, nullptr);
  }

  bool has_failed() const { return failed_.load(std::memory_order_acquire); }

  void throw_if_failed() const {
    if (has_failed()) throw_failure();
  }

  // Keeps the first failure, and has every rank's collectives throw it from now on.
  TYPESHARD_COLD void fail(const std::string& message) {
    const std::lock_guard lock(mutex_);
    fail_locked(message);
    if (may_call_mpi()) announce();
  }

  // The same, without telling anyone.
  TYPESHARD_COLD void close(const std::string& message) {
    const std::lock_guard lock(mutex_);
    fail_locked(message);
    left_ = true;
  }

  // Before the communicator, or MPI, goes: a GPU's watchdog may still poll from its own thread.
  TYPESHARD_COLD void stop_polling() {
    const std::lock_guard lock(mutex_);
    may_poll_ = false;
  }

  // Answers the mail and looks after the current wait, which may be another thread's.
  TYPESHARD_COLD void poll() {
    const std::lock_guard lock(mutex_);
    if (!may_poll_) return;
    for (Letter letter; mailbox_.receive(letter);) read(letter);
    if (wait_ && !has_failed()) examine(*wait_);
    announce();
    mailbox_.flush();
  }

  // Tells the others that this rank makes no more calls.
  TYPESHARD_COLD void leave() {
    const std::lock_guard lock(mutex_);
    announce();
    if (std::exchange(left_, true)) return;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_) mailbox_.send(peer, {Notice::Kind::farewell, rank_, 0, 0, sent_to(peer)});
    }
  }

  // Whether all have left, so that no notice can reach a later communicator that reuses this one's identity.
  TYPESHARD_COLD bool is_settled() {
    poll();
    const std::lock_guard lock(mutex_);
    return departed_ == ranks() - 1 && mailbox_.flush();
  }

 private:
  static constexpr double seconds_before_probe = 0.1;
  // A rank that is computing does not answer. The members of a disagreement are all waiting, so they will.
  static constexpr double seconds_for_answers = 0.5;
  static constexpr double seconds_for_members = 5;

  struct Wait {
    const Call* call = nullptr;
    Awaited awaited;
    Digest number = 0;
    // Set once the wait is given up.
    const char* reason = nullptr;
    Backoff since{};
    bool probed = false;
    // By rank, once the others have been asked.
    std::vector<std::string> doing{};
  };

  int ranks() const { return static_cast<int>(sent_.size()); }

  [[gnu::noinline]] void linger(const Call& call, const Awaited& awaited, const char* reason, bool (*ready)(void*),
                                void* test) {
    for (int i = 0; i < 200; ++i) {
      if (ready(test)) return;
      std::this_thread::yield();
    }
    flush_trace();
    set_wait(Wait{&call, awaited, ++waits_, reason});
    try {
      // Messages move only while MPI is called, so a wait for data stays awake longer.
      const double awake = spins_ > 0 && has_own_core ? microseconds_awake * 1e-6 : 2e-3;
      for (Backoff patience(awaited.peer < 0 ? 0.1 : awake); !ready(test); patience.pause()) {
        if (may_call_mpi()) poll();
        throw_if_failed();
      }
    } catch (...) {
      set_wait(std::nullopt);
      throw;
    }
    set_wait(std::nullopt);
  }

  TYPESHARD_COLD void set_wait(std::optional<Wait> wait) {
    const std::lock_guard lock(mutex_);
    wait_ = std::move(wait);
  }

  TYPESHARD_COLD void read(const Letter& letter) {
    const Notice& notice = letter.notice;
    if (notice.kind == Notice::Kind::farewell) {
      farewells_[to_size(letter.sender)] = notice.signals;
      ++departed_;
    } else if (notice.kind == Notice::Kind::status) {
      fail_locked(letter.text);
      announced_ = true;
    } else if (!wait_) {
      return;
    } else if (notice.kind == Notice::Kind::question) {
      mailbox_.send(letter.sender, {Notice::Kind::answer, rank_, 0, notice.wait}, describe(*wait_->call));
    } else if (notice.kind == Notice::Kind::answer) {
      if (notice.wait == wait_->number) wait_->doing[to_size(letter.sender)] = letter.text;
    } else if (wait_->awaited.peer >= 0 && !sent_to(letter.sender).cover(notice.signals)) {
      follow(notice, *wait_);
    }
  }

  void follow(const Notice& probe, Wait& wait) {
    if (probe.origin == rank_) {
      if (probe.wait == wait.number && wait.reason == nullptr) wait.reason = absence_text;
    } else if (probe.hops < ranks()) {
      mailbox_.send(wait.awaited.peer, {probe.kind, probe.origin, probe.hops + 1, probe.wait, wait.awaited.signals});
    }
  }

  TYPESHARD_COLD void examine(Wait& wait) {
    const Awaited& awaited = wait.awaited;
    if (wait.reason == nullptr && awaited.peer >= 0) {
      const std::optional<Signals>& farewell = farewells_[to_size(awaited.peer)];
      if (farewell && !farewell->cover(awaited.signals)) wait.reason = absence_text;
      // One probe is enough: that of the last rank to join a cycle goes all the way round.
      if (wait.since.seconds() > seconds_before_probe && !std::exchange(wait.probed, true)) {
        mailbox_.send(awaited.peer, {Notice::Kind::probe, rank_, 0, wait.number, awaited.signals});
      }
    }
    if (wait.reason == nullptr && wait.since.seconds() > timeout_) wait.reason = timeout_text;
    if (wait.reason != nullptr) inquire(wait);
  }

  TYPESHARD_COLD void inquire(Wait& wait) {
    const bool members_only = wait.reason == disagreement_text;
    std::vector<bool> is_member(sent_.size());
    for (const Member& member : wait.call->transfer->members) is_member[to_size(member.rank)] = true;
    const bool asks = wait.doing.empty();
    if (asks) {
      wait.since = Backoff();
      wait.doing.resize(sent_.size());
      wait.doing[to_size(rank_)] = describe(*wait.call);
    }
    bool answered = true;
    for (std::size_t r = 0; r < sent_.size(); ++r) {
      if (!wait.doing[r].empty() || (members_only && !is_member[r])) continue;
      if (farewells_[r]) {
        wait.doing[r] = "returned without making the call";
        continue;
      }
      if (asks) mailbox_.send(static_cast<int>(r), {Notice::Kind::question, rank_, 0, wait.number});
      answered = false;
    }
    if (!answered && wait.since.seconds() < (members_only ? seconds_for_members : seconds_for_answers)) return;
    for (std::size_t r = 0; r < sent_.size(); ++r) {
      if (is_member[r] && wait.doing[r].empty()) wait.doing[r] = members_only ? "does not answer" : "has not arrived";
    }
    std::vector<std::string> doing = wait.doing;
    fail_locked(list_ranks(wait.reason, doing.data(), doing.size()));
  }

  void fail_locked(const std::string& message) {
    if (has_failed()) return;
    message_ = message;
    failed_.store(true, std::memory_order_release);
  }

  TYPESHARD_COLD void announce() {
    if (!has_failed() || left_ || std::exchange(announced_, true)) return;
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_) mailbox_.send(peer, {Notice::Kind::status}, message_);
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
  // Other threads read it only during a wait, when it stands still.
  std::vector<Signals> sent_;
  std::atomic<bool> failed_{false};

  std::mutex mutex_;
  std::optional<Wait> wait_;
  std::vector<std::optional<Signals>> farewells_;
  int departed_ = 0;
  bool left_ = false;
  bool may_poll_ = true;
  bool announced_ = false;
  std::string message_;
};

}  // namespace typeshard::detail::mpi
