// MPI initialisation and the first rendezvous, each with a timeout although MPI can cancel neither.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "typeshard/comm/mpi/api.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail::mpi {

class Startup {
 public:
  // Never destroyed, since MPI ends during static destruction.
  static Startup& instance() {
    static auto* const startup = new Startup;
    return *startup;
  }

  // MPI can be initialised only once, so it stays until the process exits. May be called again after a timeout.
  TYPESHARD_COLD void initialise(double timeout_seconds, const CallSite& site) {
    const std::lock_guard lock(mutex_);
    if (!initialised_.valid()) {
      if (query_flag(MPI_Initialized)) return;
      start_main_thread();
    }
    for (Backoff backoff; !is_initialised(); backoff.pause()) {
      if (backoff.seconds() < timeout_seconds + grace_seconds) continue;
      fail_on(-1, site, timeout_text, "MPI cannot start, since not every process of the job has made the call");
    }
    check(initialised_.get(), "MPI_Init_thread");
  }

  // Returns on all processes of `comm`, or throws on all. A barrier that one process has given up on still completes
  // for a late one, so a vote follows it. Each process always starts both, which keeps a retry in step.
  TYPESHARD_COLD void rendezvous(MPI_Comm comm, double timeout_seconds, const CallSite& site) {
    std::list<Rendezvous> one(1);
    Rendezvous& own = one.front();
    check(MPI_Ibarrier(comm, &own.requests[0]), "MPI_Ibarrier");
    const bool has_waited = completes(own.requests, 1, timeout_seconds);
    own.vote = has_waited ? 1 : 0;
    check(MPI_Iallreduce(&own.vote, &own.outcome, 1, MPI_INT, MPI_MIN, comm, &own.requests[1]), "MPI_Iallreduce");
    // If all vote yes, all are polling here. The vote can stall only on a process that has voted no and left.
    const bool is_counted = has_waited && completes(own.requests, 2, std::max(timeout_seconds, grace_seconds));
    if (is_counted && own.outcome == 1) return;
    if (!is_counted) {
      const std::lock_guard lock(mutex_);
      abandoned_.splice(abandoned_.end(), one);
    }
    fail_on(rank_in(comm), site, timeout_text,
            has_waited ? "another process gave up before all had made the call"
                       : "not every process of the communicator has made the call");
  }

 private:
  // Allows for the time that MPI takes even when every process has arrived.
  static constexpr double grace_seconds = 5;

  // MPI may write to this for as long as its requests are pending.
  struct Rendezvous {
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    int vote = 0;
    int outcome = 0;
  };

  static bool completes(MPI_Request* requests, int count, double seconds) {
    for (Backoff backoff; !is_complete(requests, count); backoff.pause()) {
      if (backoff.seconds() >= seconds) return false;
    }
    return true;
  }

  bool is_initialised() const { return initialised_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

  // MPI_Init_thread blocks until every process has called it, and its thread must also be the one that finalises,
  // whichever threads launch and exit. So both run on a thread of their own, which sleeps in between.
  void start_main_thread() {
    std::promise<int> code;
    initialised_ = code.get_future().share();
    main_thread_ = std::thread([this, code = std::move(code), exiting = exiting_.get_future()]() mutable {
      int provided = 0;
      code.set_value(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
      exiting.wait();
      if (!query_flag(MPI_Finalized) && have_all_arrived()) MPI_Finalize();
    });
#ifdef __GLIBC__
    // Finalising waits for every process, and the others may be waiting for one that exits with an error.
    on_exit([](int status, void*) { status == 0 ? finalise() : void(); }, nullptr);
#else
    std::atexit(finalise);
#endif
  }

  // If some have not, MPI_Finalize would hang, whereas exiting without it makes the launcher end the job.
  bool have_all_arrived() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(abandoned_, [](Rendezvous& left) { return completes(left.requests, 2, grace_seconds); });
  }

  static void finalise() {
    Startup& self = instance();
    // A forked child has no such thread.
    if (getpid() != self.process_ || !self.is_initialised()) return;
    self.exiting_.set_value();
    self.main_thread_.join();
  }

  std::mutex mutex_;
  pid_t process_ = getpid();
  std::thread main_thread_;
  std::shared_future<int> initialised_;
  std::promise<void> exiting_;
  std::list<Rendezvous> abandoned_;
};

}  // namespace typeshard::detail::mpi
