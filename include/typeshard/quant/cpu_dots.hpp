// Dot products of four bytes in each lane of a vector, for each instruction set that has a way to them.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "typeshard/backend/cpu/simd.hpp"

namespace typeshard::detail::cpu {

enum class ByteDots : std::uint8_t { portable, arm_dotprod, avx2, avx_vnni, avx512_vnni };

// The fastest that `isa` allows on this processor.
TYPESHARD_COLD inline ByteDots byte_dots_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::baseline) return ByteDots::portable;
  if (isa == Isa::avx512 && __builtin_cpu_supports("avx512vnni")) return ByteDots::avx512_vnni;
  // clang 14 cannot ask about AVX-VNNI by name.
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & 16U) != 0 ? ByteDots::avx_vnni : ByteDots::avx2;
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? ByteDots::arm_dotprod : ByteDots::portable;
#elif defined(__ARM_FEATURE_DOTPROD)
  return ByteDots::arm_dotprod;
#else
  return ByteDots::portable;
#endif
}

// Each struct below has:
//   is_unsigned(bits)    whether `add` takes such codes as they are, and not as signed bytes with their zero taken off
//   run(bits)            how many calls of `add` may follow each other before `widen` must take their sums; 0 if it
//   never is add(sums, codes, x)  adds the dot products of each lane's codes with the signed bytes of x look_up(codes,
//   table)
struct PortableDots {
  using Words = Vec<std::uint32_t, 4>;

  static constexpr bool is_unsigned(int /*bits*/) { return true; }
  static constexpr int run(int /*bits*/) { return 0; }
  template <int Bits>
  static void add(Words& sums, const Words& codes, const Words& x) {
    using Halves = Vec<std::int16_t, 8>;
    using Ints = Vec<std::int32_t, 4>;
    const Halves low =
        same_bits<Halves>(codes & 0x00ff00ffU) * (same_bits<Halves>(same_bits<Vec<std::uint16_t, 8>>(x) << 8U) >> 8);
    const Halves high = same_bits<Halves>(codes >> 8U & 0x00ff00ffU) * (same_bits<Halves>(x) >> 8);
    for (const Halves& pairs : {low, high})
      sums +=
          same_bits<Words>((same_bits<Ints>(same_bits<Words>(pairs) << 16U) >> 16) + (same_bits<Ints>(pairs) >> 16));
  }
  static void look_up(Words& codes, const Words& table) {
    auto bytes = same_bits<Vec<std::uint8_t, 16>>(codes);
    for (int i = 0; i < 16; ++i) bytes[i] = same_bits<Vec<std::uint8_t, 16>>(table)[bytes[i]];
    codes = same_bits<Words>(bytes);
  }
};

#ifdef __aarch64__
struct ArmDots : PortableDots {
  static constexpr bool is_unsigned(int bits) { return bits < 8; }
  template <int Bits>
  TYPESHARD_INLINE static void add(Words& sums, const Words& codes, const Words& x) {
    // sdot, by its encoding: the assembler refuses its name unless the whole program is for Armv8.2.
    asm(".ifndef .Ltypeshard_v0\n"
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".set .Ltypeshard_v\\n, \\n\n"
        ".endr\n"
        ".endif\n"
        ".inst 0x4e809400 + .Ltypeshard_%0 + .Ltypeshard_%1 * 32 + .Ltypeshard_%2 * 65536"
        : "+w"(sums)
        : "w"(codes), "w"(x));
  }
  TYPESHARD_INLINE static void look_up(Words& codes, const Words& table) {
    asm("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(codes) : "w"(table));
  }
};
#endif

#ifdef __x86_64__
// Sums pairs of products in 16 bits, which codes of 8 bits would overflow unless they are signed.
struct Avx2Dots {
  using Words = Vec<std::uint32_t, 8>;

  static constexpr bool is_unsigned(int bits) { return bits < 8; }
  static constexpr int run(int bits) { return bits < 8 ? 128 >> bits : 1; }
  template <int Bits>
  TYPESHARD_AVX2 static void add(Words& sums, const Words& codes, const Words& x) {
    Words left = codes, right = x, pairs;
    if constexpr (Bits == 8) {
      asm("vpabsb {%1, %0|%0, %1}" : "=x"(left) : "x"(codes));
      asm("vpsignb {%2, %1, %0|%0, %1, %2}" : "=x"(right) : "x"(x), "x"(codes));
    }
    asm("vpmaddubsw {%2, %1, %0|%0, %1, %2}" : "=x"(pairs) : "x"(left), "x"(right));
    using Halves = Vec<std::uint16_t, 16>;
    sums = reinterpret_cast<Words>(reinterpret_cast<Halves>(sums) + reinterpret_cast<Halves>(pairs));
    // Or g++ would put off the additions, and keep every product on the stack.
    asm("" : "+x"(sums));
  }
  TYPESHARD_AVX2 static void widen(Words& wide, Words& narrow) {
    asm("vpmaddwd {%1, %0, %0|%0, %0, %1}" : "+x"(narrow) : "xm"(Words{} + 0x00010001U));
    wide += narrow;
    asm("" : "+x"(wide));
    narrow = Words{};
  }
  TYPESHARD_AVX2 static void look_up(Words& codes, const Words& table) {
    asm("vpshufb {%0, %1, %0|%0, %1, %0}" : "+x"(codes) : "x"(table));
  }
};

struct AvxVnniDots : Avx2Dots {
  static constexpr bool is_unsigned(int /*bits*/) { return true; }
  static constexpr int run(int /*bits*/) { return 0; }
  template <int Bits>
  TYPESHARD_AVX2 static void add(Words& sums, const Words& codes, const Words& x) {
    asm("%{vex%} vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+x"(sums) : "x"(codes), "x"(x));
  }
};

struct Avx512VnniDots {
  using Words = Vec<std::uint32_t, 16>;

  static constexpr bool is_unsigned(int /*bits*/) { return true; }
  static constexpr int run(int /*bits*/) { return 0; }
  template <int Bits>
  TYPESHARD_AVX512 static void add(Words& sums, const Words& codes, const Words& x) {
    asm("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sums) : "v"(codes), "v"(x));
  }
  TYPESHARD_AVX512 static void look_up(Words& codes, const Words& table) {
    asm("vpshufb {%0, %1, %0|%0, %1, %0}" : "+v"(codes) : "v"(table));
  }
};

// g++ 12 may take two instructions for these.
TYPESHARD_AVX2 inline void broadcast_word(const std::uint32_t& from, Vec<std::uint32_t, 8>& to) {
  asm("vpbroadcastd {%1, %0|%0, %1}" : "=x"(to) : "m"(from));
}
TYPESHARD_AVX512 inline void broadcast_word(const std::uint32_t& from, Vec<std::uint32_t, 16>& to) {
  asm("vpbroadcastd {%1, %0|%0, %1}" : "=v"(to) : "m"(from));
}
// It widens signed bytes one at a time.
TYPESHARD_AVX2 inline void sign_extend(const void* from, Vec<std::int32_t, 8>& to) {
  asm("vpmovsxbd {%1, %0|%0, %1}" : "=x"(to) : "m"(*static_cast<const char(*)[8]>(from)));
}
TYPESHARD_AVX512 inline void sign_extend(const void* from, Vec<std::int32_t, 16>& to) {
  asm("vpmovsxbd {%1, %0|%0, %1}" : "=v"(to) : "m"(*static_cast<const char(*)[16]>(from)));
}
#endif

inline void broadcast_word(const std::uint32_t& from, Vec<std::uint32_t, 4>& to) { to = broadcast<4>(from); }
inline void sign_extend(const void* from, Vec<std::int32_t, 4>& to) {
  to = load<4>(static_cast<const std::int8_t*>(from));
}

}  // namespace typeshard::detail::cpu
