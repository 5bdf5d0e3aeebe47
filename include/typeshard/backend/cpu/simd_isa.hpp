// Chooses an instruction set at run time, and runs a kernel that was compiled for it.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"

// A kernel takes its instruction set from the function that it is inlined into, so all of it must be inlined.
#define TYPESHARD_INLINE [[gnu::always_inline]] inline

// clang fuses a * b + c within an expression unasked. g++ needs the second option for that at -O1.
#ifdef __clang__
#define TYPESHARD_FUSED
#else
#define TYPESHARD_FUSED __attribute__((optimize("fp-contract=fast", "expensive-optimizations")))
#endif

#ifdef __x86_64__
#define TYPESHARD_AVX2 __attribute__((target("avx2,fma,f16c"))) TYPESHARD_FUSED
#define TYPESHARD_AVX512 __attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c"))) TYPESHARD_FUSED
#endif

namespace typeshard::detail::cpu {

// In ascending order: a processor that has one has all those before it.
enum class Isa : std::uint8_t { baseline, avx2, avx512 };

constexpr const char* isa_name(Isa isa) {
  constexpr const char* names[] = {"baseline", "avx2", "avx512"};
  return names[static_cast<int>(isa)];
}

constexpr int vector_bytes(Isa isa) { return 16 << static_cast<int>(isa); }

// The widest that this processor and its operating system support.
TYPESHARD_COLD inline Isa machine_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with these two has F16C, which clang 14 cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return wide ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

// `available`, lowered to `cap`, which is a value of TYPESHARD_ISA. Null or empty means no cap.
TYPESHARD_COLD inline Isa capped_isa(Isa available, const char* cap) {
  if (cap == nullptr || *cap == '\0') return available;
  for (int level = 0; level <= static_cast<int>(Isa::avx512); ++level) {
    const auto isa = static_cast<Isa>(level);
    if (__builtin_strcmp(cap, isa_name(isa)) == 0) return isa < available ? isa : available;
  }
  fail({"TYPESHARD_ISA is \"", std::string(cap).substr(0, 60), "\", but must be avx512, avx2 or baseline"});
}

// Decided once, so that all ranks of a process round alike.
[[gnu::noinline]] inline Isa best_isa() {
  static const Isa isa = capped_isa(machine_isa(), std::getenv("TYPESHARD_ISA"));  // NOLINT(concurrency-mt-unsafe)
  return isa;
}

// For a kernel whose result depends on the width of its vectors.
inline Isa isa_for_sums(const Queue& queue) {
  return queue.has_fixed_width && best_isa() > Isa::avx2 ? Isa::avx2 : best_isa();
}

// Whether `isa` can multiply pairs of bf16 at twice the rate of floats. Intel's instruction for that is no quicker.
inline bool multiplies_pairs([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  return isa == Isa::avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <class Kernel, class... Args>
TYPESHARD_FUSED auto run_baseline(Args... args) {
  return Kernel::template run<16>(args...);
}

#ifdef __x86_64__
template <class Kernel, class... Args>
TYPESHARD_AVX2 auto run_avx2(Args... args) {
  return Kernel::template run<32>(args...);
}

template <class Kernel, class... Args>
TYPESHARD_AVX512 auto run_avx512(Args... args) {
  return Kernel::template run<64>(args...);
}
#endif

// Calls `Kernel::run<vector_bytes(isa)>(args...)`, compiled for `isa`, which must not exceed machine_isa().
template <class Kernel, class... Args>
auto dispatch_on([[maybe_unused]] Isa isa, Args... args) {
#ifdef __x86_64__
  if (isa == Isa::avx512) return run_avx512<Kernel>(args...);
  if (isa == Isa::avx2) return run_avx2<Kernel>(args...);
#endif
  return run_baseline<Kernel>(args...);
}

template <class Kernel, class... Args>
auto dispatch(Args... args) {
  return dispatch_on<Kernel>(best_isa(), args...);
}

// What `dispatch` would call.
template <class Kernel, class... Args>
auto best_kernel() {
#ifdef __x86_64__
  const Isa isa = best_isa();
  if (isa == Isa::avx512) return &run_avx512<Kernel, Args...>;
  if (isa == Isa::avx2) return &run_avx2<Kernel, Args...>;
#endif
  return &run_baseline<Kernel, Args...>;
}

}  // namespace typeshard::detail::cpu
