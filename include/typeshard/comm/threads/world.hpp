// What the threads of one launch share: how they wait for each other, and how one's failure releases the rest.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <exception>
#include <mutex>
#include <string>
#include <thread>

#include "typeshard/comm/trace.hpp"
#include "typeshard/comm/transport.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail {

TYPESHARD_COLD inline std::string message_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

TYPESHARD_COLD inline std::exception_ptr failure_of(const std::string& message) {
  return std::make_exception_ptr(Error(message));
}

class ThreadWorld {
 public:
  // A wait until `*word == value`. `peer` is the rank that will write it, or -1 if the write is sure to happen.
  struct Condition {
    const std::atomic<Digest>* word = nullptr;
    Digest value = 0;
    int peer = -1;
    // Null if the waiting rank has already returned from the call.
    const Call* call = nullptr;
    // A second place where the value may appear.
    const std::atomic<Digest>* or_word = word;

    bool is_met() const { return word->load() == value || or_word->load() == value; }
  };

  struct Post {
    // Identifies the round that the other fields belong to. They stay valid until every peer has released them.
    std::atomic<Digest> stamp{0};
    // The call's, shifted left. The last bit says whether the call is strided.
    Digest signature = 0;
    const std::byte* data = nullptr;
    LineageSum lineage;
  };

  // A rank is in one collective at a time, so one slot serves all its groups. The two posts alternate, since peers may
  // still be reading the previous one. Aligned to 128 because processors fetch cache lines in pairs.
  struct Slot {
    std::size_t parity_of(Digest stamp) const { return posts[1].stamp.load() == stamp ? 1 : 0; }
    const Post& post_of(Digest stamp) const { return posts[parity_of(stamp)]; }
    const Call& call_of(Digest stamp) const { return *calls[parity_of(stamp)]; }

    alignas(128) Post posts[2];
    alignas(128) std::atomic<Digest> releases[2] = {};
    // Set while this rank reads or writes its peers' memory.
    alignas(128) std::atomic<bool> reading{false};
    // Outside Post, which fills its cache line. Valid as long as the post, unless a successful round defers release.
    const Call* calls[2] = {};

    // Guarded by the mutex.
    Condition asleep_until;
    std::condition_variable wake;
    bool returned = false;
  };

  ThreadWorld(int ranks, double timeout_seconds, bool has_cores)
      : slots_(to_size(ranks)),
        timeout_(timeout_seconds),
        // With more ranks than cores, spinning only delays the rank that is being waited for.
        spins_(has_cores ? spins_before_yielding : 0) {}

  Slot& slot(int rank) { return slots_[to_size(rank)]; }

  [[gnu::noinline]] void await(int rank, const Condition& condition) {
    if (condition.is_met()) return;
    const Traced traced = condition.call != nullptr ? peer_wait_span(*condition.call, condition.peer) : Traced(false);
    for (int i = 0; i < spins_; ++i) {
      if (condition.is_met()) return;
      relax_processor();
    }
    yield_then_sleep(rank, condition);
  }

  // Call after writing a word that others may be waiting for.
  void notify() {
    if (sleepers_.load() > 0) wake_sleepers();
  }

  void throw_if_failed() {
    if (failed_.load()) throw_failure();
  }

  // Keeps the first failure, and has every rank's collectives throw `message` from now on.
  TYPESHARD_COLD void fail(const std::exception_ptr& failure, const std::string& message) {
    const std::lock_guard lock(mutex_);
    fail_locked(failure, message);
  }

  // After a failure, a rank may free what it has posted only once nobody is still reading.
  TYPESHARD_COLD void await_readers() {
    for (const Slot& other : slots_) {
      while (other.reading.load()) std::this_thread::yield();
    }
  }

  TYPESHARD_COLD void mark_returned(int rank) {
    const std::lock_guard lock(mutex_);
    if (slot(rank).returned) return;
    slot(rank).returned = true;
    if (++returned_ == slots_.size()) done_.notify_one();
    for (Slot& other : slots_) {
      if (other.asleep_until.peer == rank) other.wake.notify_one();
    }
  }

  // A thread cannot be stopped from outside. If one keeps a failed launch from ending, at least say what failed.
  TYPESHARD_COLD void report_if_stuck() {
    std::unique_lock lock(mutex_);
    while (returned_ < slots_.size() && !failure_) done_.wait(lock);
    const auto deadline = std::chrono::steady_clock::now() + grace;
    while (returned_ < slots_.size()) {
      if (done_.wait_until(lock, deadline) == std::cv_status::no_timeout || returned_ == slots_.size()) continue;
      std::fprintf(stderr, "%s\ntypeshard: launch is waiting for %zu of its ranks to return\n", message_.c_str(),
                   slots_.size() - returned_);
      return;
    }
  }

  // Valid once every thread has been joined.
  const std::exception_ptr& first_failure() const { return failure_; }

 private:
  TYPESHARD_COLD void yield_then_sleep(int rank, const Condition& condition) {
    for (SpinWait spin; spin.yield();) {
      if (condition.is_met()) return;
    }
    flush_trace();
    // A suspension uses up one interval of the timeout.
    const double interval = timeout_ < 32 ? timeout_ / 32 : 1;
    const std::chrono::microseconds sleep_time(static_cast<Index>(interval * 1e6));
    Stopwatch waited(interval);
    std::unique_lock lock(mutex_);
    Slot& own = slot(rank);
    own.asleep_until = condition;
    ++sleepers_;
    while (!condition.is_met() && !failure_) {
      if (condition.peer < 0) {
        own.wake.wait(lock);
      } else if (is_stuck(rank)) {
        give_up(rank, absence_text);
      } else if (waited.seconds() > timeout_) {
        give_up(rank, timeout_text);
      } else {
        own.wake.wait_until(lock, std::chrono::steady_clock::now() + sleep_time);
      }
    }
    --sleepers_;
    own.asleep_until = {};
    if (!condition.is_met()) throw Error(message_);
  }

  // Deadlock detection. Exact, since a sleeping rank posts nothing while we hold the mutex.
  bool is_stuck(int rank) {
    int at = rank;
    for (std::size_t hops = 0; hops < slots_.size(); ++hops) {
      const Condition& condition = slot(at).asleep_until;
      at = condition.peer >= 0 ? condition.peer : late_neighbor(at);
      if (at < 0 || condition.is_met()) return false;
      if (at == rank || slot(at).returned) return true;
    }
    return false;
  }

  // A rank that waits to be released in a neighbour exchange depends on any neighbour that still waits for a post in
  // it.
  int late_neighbor(int rank) {
    const Call* call = slot(rank).asleep_until.call;
    for (std::size_t i = 0; call != nullptr && call->transfer->message_list && i < call->transfer->members.size();
         ++i) {
      const Condition& theirs = slot(call->transfer->members.rank(i)).asleep_until;
      if (theirs.peer >= 0 && slot(rank).post_of(theirs.value).stamp.load() == theirs.value) {
        return call->transfer->members.rank(i);
      }
    }
    return -1;
  }

  TYPESHARD_COLD void give_up(int rank, const char* reason) {
    if (failure_) return;
    const Condition& own = slot(rank).asleep_until;
    // From here on no member leaves the round, unless the peer that we gave up on has just arrived.
    failed_.store(true);
    const bool may_have_left = own.is_met();
    const FixedArray<std::string> statuses(slots_.size());
    for (std::size_t r = 0; r < slots_.size(); ++r) {
      const Slot& other = slots_[r];
      if (other.returned) {
        append(statuses[r], {"returned without making the call"});
      } else if (other.asleep_until.call != nullptr) {
        append(statuses[r], {describe(*other.asleep_until.call)});
      }
    }
    const Members& members = own.call->transfer->members;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const Post& post = slot(members.rank(i)).post_of(own.value);
      std::string& text = statuses[to_size(members.rank(i))];
      if (!text.empty() || may_have_left) continue;
      append(text, {post.stamp.load() == own.value ? Word(describe(slot(members.rank(i)).call_of(own.value)))
                                                   : Word("has not arrived")});
    }
    const std::string message = list_ranks(reason, statuses.begin(), statuses.size());
    fail_locked(failure_of(message), message);
  }

  TYPESHARD_COLD void fail_locked(const std::exception_ptr& failure, const std::string& message) {
    if (failure_) return;
    failure_ = failure;
    append(message_, {message});
    failed_.store(true);
    done_.notify_one();
    for (Slot& other : slots_) other.wake.notify_one();
  }

  TYPESHARD_COLD void wake_sleepers() {
    const std::lock_guard lock(mutex_);
    for (Slot& other : slots_) {
      if (other.asleep_until.word != nullptr && other.asleep_until.is_met()) other.wake.notify_one();
    }
  }

  [[noreturn]] TYPESHARD_COLD void throw_failure() {
    const std::lock_guard lock(mutex_);
    throw Error(message_);
  }

  static constexpr std::chrono::microseconds grace{5000000};

  FixedArray<Slot> slots_;
  double timeout_;
  int spins_;
  // Every collective reads these two, and only sleeping or failing writes them.
  std::atomic<int> sleepers_{0};
  std::atomic<bool> failed_{false};

  alignas(128) std::mutex mutex_;
  std::exception_ptr failure_;
  std::string message_;
  std::size_t returned_ = 0;
  std::condition_variable done_;
};

}  // namespace typeshard::detail
