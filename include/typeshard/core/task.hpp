// What all of the library's threads have in common: how they start, and how they spin.
#pragma once

namespace typeshard::detail {

// What a thread runs. One type for all, so that std::thread is instantiated once.
struct Task {
  void (*function)(void* owner, int index);
  void* owner;
  int index;

  void operator()() const { function(owner, index); }
};

inline void relax_processor() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A waiting thread spins for some 0.1 ms, then yields for as long, and then sleeps.
inline constexpr int spins_before_yielding = 4000;
inline constexpr int yields_before_sleeping = 200;

}  // namespace typeshard::detail
