// A rank's intra-op thread pool, and the parallel loop that kernels run on it.
#pragma once

#include <atomic>
#include <concepts>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "typeshard/core/error.hpp"
#include "typeshard/core/fixed_array.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail::cpu {

// The rounding mode and the treatment of subnormals, without the flags that arithmetic raises.
inline std::uint64_t floating_point_mode() {
#if defined(__x86_64__)
  std::uint32_t word = 0;
  asm volatile("stmxcsr %0" : "=m"(word));
  return word & ~0x3FU;
#elif defined(__aarch64__)
  std::uint64_t word = 0;
  asm volatile("mrs %0, fpcr" : "=r"(word));
  return word;
#else
  return 0;
#endif
}

inline void set_floating_point_mode([[maybe_unused]] std::uint64_t mode) {
#if defined(__x86_64__)
  const auto word = static_cast<std::uint32_t>(mode);
  asm volatile("ldmxcsr %0" : : "m"(word) : "memory");
#elif defined(__aarch64__)
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
#endif
}

class Team;

// The team that this thread leads. Null on a thread that works alone, and inside a parallel loop.
inline thread_local Team* current_team = nullptr;

// The thread that makes a team leads it, and destroys it.
class Team {
 public:
  using Part = void (*)(const void* body, Index begin, Index end);

  // Where threads outnumber the cores, spinning only delays the one that is being waited for.
  TYPESHARD_COLD explicit Team(int threads, bool has_cores = true)
      : workers_(to_size(threads - 1)), has_cores_(has_cores), outer_(current_team) {
    has_own_core = has_cores;
    for (int i = 0; i + 1 < threads; ++i) {
      try {
        worker(i).thread = std::thread(Task{work, this, i});
      } catch (const std::exception& error) {
        join_workers();
        fail({"cannot start thread ", i + 2, " of a rank's ", threads, ": ", error.what()});
      }
    }
    current_team = threads > 1 ? this : nullptr;
  }
  TYPESHARD_COLD ~Team() {
    current_team = outer_;
    join_workers();
  }

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  [[gnu::noinline]] void run(Index count, Index grain, Part part, const void* body) {
    const Index grains = ceil_div(count, grain);
    const int used_workers = static_cast<int>(min(size(), grains)) - 1;
    const Index each = grains / (used_workers + 1);
    const Index longer = grains % (used_workers + 1);
    const Job first{part, body, 0, (each + (longer > 0 ? 1 : 0)) * grain, floating_point_mode()};
    Job job = first;
    for (int i = 0; i < used_workers; ++i) {
      job.begin = job.end;
      job.end = min(job.begin + (each + (longer > i + 1 ? 1 : 0)) * grain, count);
      worker(i).job = job;
      worker(i).state.store(posted, std::memory_order_release);
    }
    // A read-modify-write: it precedes a sleeper's increment, and the sleeper sees its job, or it sees the sleeper.
    if (workers_asleep_.count.fetch_add(0) > 0) wake(workers_asleep_);

    current_team = nullptr;
    run_job(first);
    // Take back the job of a worker that is still waking, or has been preempted.
    for (int i = 0; i < used_workers; ++i) {
      if (worker(i).state.load(std::memory_order_relaxed) == posted && claim(worker(i), idle)) run_job(worker(i).job);
    }
    for (int i = 0; i < used_workers; ++i) await(worker(i), idle, leader_asleep_);
    current_team = this;
    if (failure_) rethrow();
  }

 private:
  enum State : std::uint8_t { idle, posted, taken };

  struct Job {
    // Null tells a worker to return.
    Part part;
    const void* body;
    Index begin;
    Index end;
    std::uint64_t mode;
  };

  // Processors fetch cache lines in pairs.
  struct alignas(128) Worker {
    std::atomic<int> state{idle};
    Job job{};
    std::thread thread;
  };

  struct alignas(128) Sleepers {
    std::atomic<int> count{0};
    std::condition_variable signal;
  };

  Worker& worker(int i) const { return workers_[to_size(i)]; }

  static bool claim(Worker& worker, State next) {
    int expected = posted;
    return worker.state.compare_exchange_strong(expected, next);
  }

  static void work(void* owner, int index) {
    Team& team = *static_cast<Team*>(owner);
    Worker& own = team.worker(index);
    has_own_core = team.has_cores_;
    for (;;) {
      team.await(own, posted, team.workers_asleep_);
      if (!claim(own, taken)) continue;
      if (own.job.part == nullptr) return;
      if (own.job.mode != floating_point_mode()) set_floating_point_mode(own.job.mode);
      team.run_job(own.job);
      own.state.store(idle);
      if (team.leader_asleep_.count.load() > 0) team.wake(team.leader_asleep_);
    }
  }

  // Keeps the exception that a serial loop would have thrown first.
  [[gnu::noinline]] void run_job(const Job& job) noexcept {
    try {
      job.part(job.body, job.begin, job.end);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (failure_ && failed_at_ < job.begin) return;
      failure_ = std::current_exception();
      failed_at_ = job.begin;
    }
  }

  [[noreturn]] TYPESHARD_COLD void rethrow() { std::rethrow_exception(std::exchange(failure_, nullptr)); }

  [[gnu::noinline]] void await(const Worker& worker, State state, Sleepers& sleepers) {
    for (int spins = has_own_core ? spins_before_yielding : 0; spins > 0; --spins) {
      if (worker.state.load(std::memory_order_acquire) == state) return;
      relax_processor();
    }
    for (SpinWait spin; worker.state.load(std::memory_order_acquire) != state;) {
      if (!spin.yield()) return sleep(worker, state, sleepers);
    }
  }

  TYPESHARD_COLD void sleep(const Worker& worker, State state, Sleepers& sleepers) {
    // A worker sleeps only once: if the leader took its job back, it must spin again, or it would miss every short job.
    std::unique_lock lock(mutex_);
    ++sleepers.count;
    while (worker.state.load() != state) {
      sleepers.signal.wait(lock);
      if (state == posted) break;
    }
    --sleepers.count;
  }

  TYPESHARD_COLD void wake(Sleepers& sleepers) {
    const std::lock_guard lock(mutex_);
    sleepers.signal.notify_all();
  }

  TYPESHARD_COLD void join_workers() {
    for (Worker& other : workers_) {
      other.job.part = nullptr;
      other.state.store(posted);
    }
    wake(workers_asleep_);
    for (Worker& other : workers_) {
      if (other.thread.joinable()) other.thread.join();
    }
  }

  Sleepers workers_asleep_;
  Sleepers leader_asleep_;
  FixedArray<Worker> workers_;
  bool has_cores_;
  Team* outer_;
  std::mutex mutex_;
  std::exception_ptr failure_;
  Index failed_at_ = 0;
};

// How many threads `in_parallel` would use here: the rank's, or 1 inside a parallel loop.
inline int team_size() { return current_team != nullptr ? current_team->size() : 1; }

// Out of line, so that each body is compiled once.
[[gnu::noinline]] inline void run_parts(Index count, Index grain, Team::Part part, const void* body) {
  if (count > grain && current_team != nullptr) {
    current_team->run(count, max(grain, 1), part, body);
  } else if (count > 0) {
    part(body, 0, count);
  }
}

// Calls body(begin, end) on at most team_size() ranges, none empty, that cover [0, count), and returns when all are
// done. They are as equal as multiples of `grain` can be. Range i goes to thread i unless that is late, so bodies may
// not wait for each other. With a count of team_size() and a grain of 1, `begin` can index workspace memory.
template <std::invocable<Index, Index> Body>
void in_parallel(Index count, Index grain, const Body& body) {
  const Team::Part part = [](const void* erased, Index begin, Index end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  run_parts(count, grain, part, &body);
}

}  // namespace typeshard::detail::cpu
