// MPI's C interface, with error codes as exceptions, and a backoff for polling.
#pragma once

#if !__has_include(<mpi.h>)
#error "typeshard: <typeshard/mpi.hpp> needs MPI; compile with mpicxx, or depend on typeshard-mpi or typeshard::mpi"
#include <MPI>  // Stops g++, which is silent about a file that __has_include has missed.
#endif

// The C++ bindings, long removed from the standard, need a library of their own and bring warnings.
#if defined(OMPI_SKIP_MPICXX) || defined(MPICH_SKIP_MPICXX)
#include <mpi.h>
#else
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>
#undef OMPI_SKIP_MPICXX
#undef MPICH_SKIP_MPICXX
#endif

#include <chrono>
#include <thread>

#include "typeshard/core/error.hpp"
#include "typeshard/core/task.hpp"

namespace typeshard::detail::mpi {

enum Tag : int { control_tag = 1, vote_tag, data_tag, creation_tag };

[[noreturn]] TYPESHARD_COLD inline void fail_with_code(int code, const char* function) {
  char text[MPI_MAX_ERROR_STRING + 1] = {};
  int length = 0;
  MPI_Error_string(code, text, &length);
  fail({function, " failed: ", text});
}

inline void check(int code, const char* function) {
  if (code != MPI_SUCCESS) fail_with_code(code, function);
}

inline int rank_in(MPI_Comm comm) {
  int rank = 0;
  check(MPI_Comm_rank(comm, &rank), "MPI_Comm_rank");
  return rank;
}

inline int count_ranks(MPI_Comm comm) {
  int size = 0;
  check(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  return size;
}

// Calls a query such as MPI_Initialized.
inline bool query_flag(int (*query)(int*)) {
  int flag = 0;
  query(&flag);
  return flag != 0;
}

inline bool is_complete(MPI_Request* requests, int count = 1) {
  for (int i = 0; i < count; ++i) {
    int complete = 0;
    check(MPI_Test(requests + i, &complete, MPI_STATUS_IGNORE), "MPI_Test");
    if (complete == 0) return false;
  }
  return true;
}

// No process can wake another, so a long wait sleeps, for a small fraction of the time already waited.
class Backoff {
 public:
  explicit Backoff(double awake_seconds = 2e-3) : awake_seconds_(awake_seconds) {}

  double seconds() { return stopwatch_.seconds(); }

  void pause() {
    const double waited = seconds();
    if (waited < awake_seconds_) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::duration<double>(waited < 0.032 ? waited / 32 : 1e-3));
    }
  }

 private:
  Stopwatch stopwatch_;
  double awake_seconds_;
};

}  // namespace typeshard::detail::mpi
