// Turns termination signals into a flag, so that a training run can finish its step and save.
#pragma once

#include <poll.h>

#include <atomic>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <vector>

#include "typeshard/typeshard.hpp"

namespace example {

inline std::atomic<bool> interrupted{false};

// A second SIGINT or SIGTERM is fatal, unless it comes within 500 ms: `timeout` and launchers send each signal twice,
// to the process and to its group.
inline void on_interrupt(int signal) {
  static std::atomic<std::int64_t> first_milliseconds[2];
  interrupted = true;
  if (signal != SIGINT && signal != SIGTERM) return;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const std::int64_t now = std::int64_t{1000} * time.tv_sec + time.tv_nsec / 1'000'000;
  std::int64_t first = 0;
  if (first_milliseconds[signal == SIGINT ? 0 : 1].compare_exchange_strong(first, now) || now - first < 500) return;
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// Makes these set `interrupted`: Ctrl-C, `kill`, a closed terminal, a closed pipe, the warnings that schedulers send
// and mpirun forwards, and the CPU time limit.
inline void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = on_interrupt;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2, SIGXCPU}) {
    // Under nohup, the run is meant to outlive its terminal.
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (signal != SIGHUP || before.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);
  }
}

// Waits until `stream` is writable. Returns false once interrupted: a stalled reader, such as mpirun while it ends a
// job, must not delay the save.
inline bool wait_for_reader(std::FILE* stream) {
  pollfd wanted{fileno(stream), POLLOUT, 0};
  while (::poll(&wanted, 1, 50) <= 0) {
    if (interrupted) return false;
  }
  return true;
}

// Open MPI's mpirun follows SIGTERM with SIGKILL, after a time that only its own command line can change.
inline bool is_killed_soon_after_sigterm() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr && std::getenv("OMPI_MCA_odls_base_sigkill_timeout") == nullptr;
}

struct everyone : typeshard::Axis<"everyone"> {};

// Whether any rank has been asked to stop. One small all-gather, so that all stop after the same step.
template <class M>
bool should_stop(const M& mesh) {
  using namespace typeshard;

  const auto asked = tabulate<Shard<0>>(refactor<everyone>(mesh, {mesh.size()}), Shape<dyn>{mesh.size()},
                                        [](Index /*rank*/) { return interrupted ? 1.0F : 0.0F; });
  return to_vector(asked) != std::vector<float>(static_cast<std::size_t>(mesh.size()));
}

}  // namespace example
