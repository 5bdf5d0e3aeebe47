// Thread basics: the entry point, a cheap thread id, spin-waiting, and the clock for timeouts.
#pragma once

// The clocks come with <condition_variable>. All of <chrono> would add a twentieth to a small program's build time.
#include <condition_variable>
#include <cstdint>
#include <thread>

#include "typeshard/core/read_ahead.hpp"

namespace typeshard::detail {

// Leaves out the time during which the process was stopped.
// No system clock halts for SIGSTOP, a frozen container or a debugger. So callers read the stopwatch at least every
// `interval` seconds, and a longer gap between two readings counts as one interval.
class Stopwatch {
 public:
  // The default suits a loop that polls.
  explicit Stopwatch(double interval = 0.02) : interval_(interval) {}

  double seconds() {
    const auto now = std::chrono::steady_clock::now();
    const double gap = std::chrono::duration<double>(now - last_).count();
    last_ = now;
    return total_ += gap < interval_ ? gap : interval_;
  }

 private:
  double interval_;
  double total_ = 0;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

// What a thread runs. One type for all, so that std::thread is instantiated once.
struct Task {
  void (*function)(void* owner, int index);
  void* owner;
  int index;

  void operator()() const { function(owner, index); }
};

// Unique among live threads. Every operation reads it, so where possible it comes from a register, not from a call.
#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))
using ThreadId = std::uintptr_t;

inline ThreadId current_thread_id() {
  ThreadId id = 0;
#ifdef __x86_64__
  asm("mov {%%fs:0, %0|%0, fs:0}" : "=r"(id));
#else
  asm("mrs %0, tpidr_el0" : "=r"(id));
#endif
  return id;
}
#else
using ThreadId = std::thread::id;

inline ThreadId current_thread_id() { return std::this_thread::get_id(); }
#endif

inline const ThreadId no_thread{};

inline void relax_processor() {
  if (read_ahead.step()) return;
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void prefetch_for_writing(const void* line) {
#ifdef __x86_64__
  // __builtin_prefetch emits a read prefetch unless the whole program is compiled for a newer processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

// A waiting thread spins for about 0.1 ms, then yields, and then sleeps.
inline constexpr int spins_before_yielding = 4000;

// A virtual machine can take milliseconds to wake a core, and meanwhile the waking thread falls asleep too. So a thread
// with a core to itself yields for longer than that before it sleeps.
inline constexpr int microseconds_awake = 20000;
inline thread_local bool has_own_core = false;

class SpinWait {
 public:
  // Returns false once it is time to sleep.
  [[gnu::noinline]] bool yield() {
    std::this_thread::yield();
    if (!has_own_core) return ++yields_ < 200;
    const auto now = std::chrono::steady_clock::now();
    if (yields_++ == 0) end_ = now + std::chrono::microseconds(microseconds_awake);
    return now < end_;
  }

 private:
  int yields_ = 0;
  std::chrono::steady_clock::time_point end_;
};

}  // namespace typeshard::detail
