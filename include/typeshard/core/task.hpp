// What all of the library's threads have in common: how they start, how they are told apart, and how they wait.
#pragma once

// The clocks come with <condition_variable>. All of <chrono> would add a twentieth to a small program's build time.
#include <condition_variable>
#include <cstdint>
#include <thread>

namespace typeshard::detail {

// What a thread runs. One type for all, so that std::thread is instantiated once.
struct Task {
  void (*function)(void* owner, int index);
  void* owner;
  int index;

  void operator()() const { function(owner, index); }
};

// Differs between living threads. Every operation asks, so where it can this reads a register instead of making a call.
#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))
using ThreadMark = std::uintptr_t;

inline ThreadMark this_thread_mark() {
  ThreadMark mark = 0;
#ifdef __x86_64__
  asm("mov {%%fs:0, %0|%0, fs:0}" : "=r"(mark));
#else
  asm("mrs %0, tpidr_el0" : "=r"(mark));
#endif
  return mark;
}
#else
using ThreadMark = std::thread::id;

inline ThreadMark this_thread_mark() { return std::this_thread::get_id(); }
#endif

inline const ThreadMark no_thread{};

inline void relax_processor() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void prefetch_for_writing(const void* line) {
#ifdef __x86_64__
  // The builtin asks only to read, unless the whole program is compiled for a newer processor.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

// A waiting thread spins for some 0.1 ms, then yields, and then sleeps.
inline constexpr int spins_before_yielding = 4000;

// A virtual machine can take milliseconds to wake a core, and overlap_work the waker falls asleep in its turn. So a
// thread whose core no other needs keeps it for longer than that.
inline constexpr int microseconds_awake = 20000;
inline thread_local bool has_own_core = false;

// The yielding part of a wait.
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
