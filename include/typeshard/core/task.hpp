// What all of the library's threads have in common: how they start, how they are told apart, and how they spin.
#pragma once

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

// A waiting thread spins for some 0.1 ms, then yields for as long, and then sleeps.
inline constexpr int spins_before_yielding = 4000;
inline constexpr int yields_before_sleeping = 200;

}  // namespace typeshard::detail
