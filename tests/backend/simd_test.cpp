// Compares vector loads, stores and reductions with scalar code, on every instruction set that the machine has.
#include "typeshard/backend/cpu/simd.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace {

using namespace typeshard;
using namespace typeshard::detail;
using namespace typeshard::detail::cpu;

std::vector<Isa> machine_isas() {
  std::vector<Isa> isas;
  for (int level = 0; level <= static_cast<int>(machine_isa()); ++level) isas.push_back(static_cast<Isa>(level));
  return isas;
}

struct ReportBytes {
  template <int Bytes>
  TYPESHARD_INLINE static int run() {
    return Bytes;
  }
};

struct MultiplyAdd {
  template <int Bytes>
  TYPESHARD_INLINE static float run(const float* x, float addend) {
    const auto v = load<Bytes / 4>(x);
    return (v * v + addend)[0];
  }
};

struct Copy {
  template <int Bytes, class From, class To>
  TYPESHARD_INLINE static void run(const From* from, To* to, std::size_t count) {
    constexpr int width = Bytes / 4;
    for (std::size_t i = 0; i < count; i += width) store<width>(to + i, load<width>(from + i));
  }
};

struct Tails {
  template <int Bytes, class T>
  TYPESHARD_INLINE static void run(const T* from, Index count, Wide<T> fill, T* whole, T* some) {
    constexpr int width = Bytes / sizeof(Wide<T>);
    const auto v = load_some<width>(from, count, fill);
    store<width>(whole, v);
    store_some<width>(some, count, v);
  }
};

struct Broadcast {
  template <int Bytes>
  TYPESHARD_INLINE static void run(float x, float* to) {
    store<Bytes / 4>(to, broadcast<Bytes / 4>(x));
  }
};

template <class T>
struct Reduced {
  T sum, max;
};

struct Reduce {
  template <int Bytes, class T>
  TYPESHARD_INLINE static Reduced<T> run(const T* from) {
    const auto v = load<Bytes / sizeof(T)>(from);
    return {horizontal_sum(v), horizontal_max(v)};
  }
};

std::size_t count_different(const std::vector<float>& actual, const std::vector<float>& expected) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    count += (std::isnan(expected[i]) ? std::isnan(actual[i]) : bits_of(actual[i]) == bits_of(expected[i])) ? 0U : 1U;
  }
  return count;
}

template <class T>
std::vector<T> every_value() {
  std::vector<T> values(65536);
  for (std::size_t i = 0; i < values.size(); ++i) values[i].bits = static_cast<std::uint16_t>(i);
  return values;
}

}  // namespace

TEST_CASE("dispatch runs the kernel at the width of its instruction set") {
  CHECK(dispatch_on<ReportBytes>(Isa::baseline) == 16);
  if (machine_isa() >= Isa::avx2) CHECK(dispatch_on<ReportBytes>(Isa::avx2) == 32);
  if (machine_isa() >= Isa::avx512) CHECK(dispatch_on<ReportBytes>(Isa::avx512) == 64);
  CHECK(dispatch<ReportBytes>() == vector_bytes(best_isa()));
}

#ifdef __OPTIMIZE__
TEST_CASE("dispatch fuses multiplication and addition where the instruction set can") {
  const std::vector<float> x(16, 1 + 0x1p-13F);
  for (const Isa isa : machine_isas()) {
    if (isa != Isa::baseline) CHECK(dispatch_on<MultiplyAdd>(isa, x.data(), -1 - 0x1p-12F) == 0x1p-26F);
  }
}
#endif

TEST_CASE("TYPESHARD_ISA lowers the instruction set and never raises it") {
  CHECK(capped_isa(Isa::avx512, nullptr) == Isa::avx512);
  CHECK(capped_isa(Isa::avx2, "") == Isa::avx2);
  CHECK(capped_isa(Isa::avx512, "avx2") == Isa::avx2);
  CHECK(capped_isa(Isa::avx512, "baseline") == Isa::baseline);
  CHECK(capped_isa(Isa::avx2, "avx512") == Isa::avx2);
  CHECK_THROWS_WITH_AS(capped_isa(Isa::avx2, "sse"),
                       "typeshard: TYPESHARD_ISA is \"sse\", but must be avx512, avx2 or baseline", Error);
}

TEST_CASE_TEMPLATE("load widens every 16-bit value as the scalar type does", T, bf16, f16) {
  const std::vector<T> values = every_value<T>();
  const std::vector<float> expected(values.begin(), values.end());
  for (const Isa isa : machine_isas()) {
    CAPTURE(isa);
    std::vector<float> actual(values.size());
    dispatch_on<Copy>(isa, values.data(), actual.data(), values.size());
    CHECK(count_different(actual, expected) == 0);
  }
}

TEST_CASE_TEMPLATE("store rounds as the scalar type does, at and around every tie", T, bf16, f16) {
  std::vector<float> values;
  const auto add_around = [&](std::uint32_t bits) {
    for (const std::uint32_t near : {bits - 1, bits, bits + 1}) values.push_back(float_of(near));
  };
  const std::vector<T> halves = every_value<T>();
  for (std::uint32_t i = 0; i < 65536; ++i) {
    add_around(i << 16U);
    add_around(bits_of(halves[i]));
    add_around(bits_of(halves[i] / 2 + halves[(i + 1) % 65536] / 2));
  }
  for (const float overflow : {65520.0F, 0x1.ffp127F}) add_around(bits_of(overflow));
  values.resize(values.size() + 10);
  std::vector<float> expected(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) expected[i] = T(values[i]);
  for (const Isa isa : machine_isas()) {
    CAPTURE(isa);
    std::vector<T> actual(values.size());
    dispatch_on<Copy>(isa, values.data(), actual.data(), values.size());
    CHECK(count_different({actual.begin(), actual.end()}, expected) == 0);
  }
}

TEST_CASE_TEMPLATE("tails touch only their own elements", T, float, double, bf16, f16, std::int32_t, std::uint64_t) {
  for (const Isa isa : machine_isas()) {
    const std::size_t width = to_size(vector_bytes(isa)) / sizeof(Wide<T>);
    for (std::size_t count = 0; count <= width; ++count) {
      std::vector<T> from(count);
      for (std::size_t i = 0; i < count; ++i) from[i] = static_cast<T>(i + 1);
      std::vector<T> whole(width);
      std::vector<T> some(width, T(99));
      dispatch_on<Tails>(isa, from.data(), static_cast<Index>(count), Wide<T>{77}, whole.data(), some.data());
      from.resize(width, T(77));
      CHECK(whole == from);
      from.resize(count);
      from.resize(width, T(99));
      CHECK(some == from);
    }
  }
}

TEST_CASE("broadcast fills every lane and keeps the sign of zero") {
  for (const Isa isa : machine_isas()) {
    for (const float x : {-0.0F, 0.0F, 2.5F}) {
      std::vector<float> actual(to_size(vector_bytes(isa) / 4), 1);
      dispatch_on<Broadcast>(isa, x, actual.data());
      CHECK(count_different(actual, std::vector<float>(actual.size(), x)) == 0);
    }
  }
}

TEST_CASE_TEMPLATE("reductions see every lane", T, float, double, std::int32_t, std::int64_t) {
  for (const Isa isa : machine_isas()) {
    const std::size_t width = to_size(vector_bytes(isa)) / sizeof(T);
    for (std::size_t lane = 0; lane < width; ++lane) {
      std::vector<T> values(width, -5);
      values[lane] = -2;
      const Reduced<T> reduced = dispatch_on<Reduce>(isa, values.data());
      CHECK(reduced.sum == 3 - 5 * static_cast<T>(width));
      CHECK(reduced.max == -2);
      if constexpr (Floating<T>) {
        values[lane] = std::numeric_limits<T>::quiet_NaN();
        CHECK(std::isnan(dispatch_on<Reduce>(isa, values.data()).max));
      }
    }
    if constexpr (Integer<T>) {
      const std::vector<T> values(width, std::numeric_limits<T>::max());
      CHECK(dispatch_on<Reduce>(isa, values.data()).sum == -static_cast<T>(width));
    }
  }
}
