// Compares the matrix product with a plain double-precision one, on every instruction set that the machine has.
#include "typeshard/backend/cpu/gemm.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

namespace {

using namespace typeshard;
using namespace typeshard::detail;
using namespace typeshard::detail::cpu;

constexpr Order k_last = Order::k_last;
constexpr Order k_first = Order::k_first;
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct Size {
  Index m, n, k;
};

// Starts one element into its storage and ends where that does. Gaps hold NaN, which spoils any result that reads one.
struct Matrix {
  Matrix(Index rows, Index columns, Index gap)
      : ld(columns + gap), values(to_size(1 + (rows == 0 ? 0 : rows * ld - gap)), not_a_number) {}
  double& at(Index i, Index j) { return values[to_size(1 + i * ld + j)]; }

  Index ld;
  std::vector<double> values;
};

// Multiples of 1/16 up to 4 fit every element type, and their dot products are exact in a float. So each result must
// equal the reference rounded once, whatever the order of the sum.
Matrix random_matrix(Index rows, Index columns, Index gap, std::uint32_t seed) {
  Matrix matrix(rows, columns, gap);
  for (Index i = 0; i < rows; ++i) {
    for (Index j = 0; j < columns; ++j) {
      seed = seed * 1664525U + 1013904223U;
      matrix.at(i, j) = static_cast<double>(seed >> 25U) / 16 - 4;
    }
  }
  return matrix;
}

enum class Start : std::uint8_t { zero, bias, result };

struct Case {
  Case(Size sizes, Order a_order, Order b_order, Index gap, Start from)
      : size(sizes),
        start(from),
        a(a_order == k_last ? random_matrix(size.m, size.k, gap, 1) : random_matrix(size.k, size.m, gap, 1)),
        b(b_order == k_last ? random_matrix(size.n, size.k, gap, 2) : random_matrix(size.k, size.n, gap, 2)),
        bias(random_matrix(1, size.n, 0, 3)),
        before(start == Start::result ? random_matrix(size.m, size.n, gap, 4) : Matrix(size.m, size.n, gap)),
        c(size.m, size.n, gap) {
    solve(a_order, b_order);
  }

  void solve(Order a_order, Order b_order) {
    for (Index i = 0; i < size.m; ++i) {
      for (Index j = 0; j < size.n; ++j) {
        double sum = start == Start::bias ? bias.at(0, j) : start == Start::result ? before.at(i, j) : 0;
        for (Index p = 0; p < size.k; ++p) {
          sum += (a_order == k_last ? a.at(i, p) : a.at(p, i)) * (b_order == k_last ? b.at(j, p) : b.at(p, j));
        }
        c.at(i, j) = sum;
      }
    }
  }

  Size size;
  Start start;
  Matrix a, b, bias, before, c;
};

template <class T>
[[gnu::noinline]] std::vector<T> stored_as(const std::vector<double>& values) {
  std::vector<T> stored(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) stored[i] = static_cast<T>(values[i]);
  return stored;
}

template <class T>
[[gnu::noinline]] Index differences(const std::vector<T>& actual, const std::vector<double>& exact) {
  Index count = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double value = actual[i];
    count += (std::isnan(exact[i]) ? std::isnan(value) : value == static_cast<T>(exact[i])) ? 0 : 1;
  }
  return count;
}

// Starts full of NaN, and has a line after its end that must stay so.
class Workspace {
 public:
  explicit Workspace(Index bytes) : lines_(to_size(ceil_div(bytes, 64) + 1)) {
    std::memset(lines_.data(), 0xff, lines_.size() * sizeof(Line));
  }
  void* data() { return lines_.data(); }
  [[nodiscard]] bool overran() const {
    bool changed = false;
    for (const unsigned char byte : lines_.back().bytes) changed = changed || byte != 0xff;
    return changed;
  }

 private:
  struct alignas(64) Line {
    unsigned char bytes[64];
  };
  std::vector<Line> lines_;
};

template <class X, class W>
struct Product {
  Order a_order, b_order;
  Index (*scratch_bytes)(const Gemm<X, W>&, Isa);
  void (*run)(const Gemm<X, W>&, void*, Isa);
};

template <Order A, Order B, class X, class W>
constexpr Product<X, W> product{A, B, gemm_scratch_bytes<A, B, X, W>, gemm<A, B, X, W>};

template <class X, class W>
[[gnu::noinline]] std::vector<X> multiply(const Product<X, W>& tested, const Case& test, Isa isa,
                                          bool rounds_a = false) {
  const auto a = stored_as<X>(test.a.values);
  const auto b = stored_as<W>(test.b.values);
  const auto bias = stored_as<Wide<X>>(test.bias.values);
  auto c = stored_as<X>(test.before.values);
  const Gemm<X, W> g{test.size.m,
                     test.size.n,
                     test.size.k,
                     a.data() + 1,
                     test.a.ld,
                     b.data() + 1,
                     test.b.ld,
                     test.start == Start::bias ? bias.data() + 1 : nullptr,
                     c.data() + 1,
                     test.c.ld,
                     test.start == Start::result,
                     rounds_a};
  Workspace scratch(tested.scratch_bytes(g, isa));
  tested.run(g, scratch.data(), isa);
  CHECK_FALSE(scratch.overran());
  return c;
}

template <class X, class W>
[[gnu::noinline]] void check(const Product<X, W>& tested, const Case& test) {
  for (int level = 0; level <= static_cast<int>(machine_isa()); ++level) {
    const auto isa = static_cast<Isa>(level);
    INFO(test.size.m, " x ", test.size.n, " x ", test.size.k, " on ", doctest::String(isa_name(isa)));
    CHECK(differences(multiply(tested, test, isa), test.c.values) == 0);
  }
}

// Each is just past a boundary of some path: a vector, a tile, a block of columns, of depth or of rows.
constexpr Size sizes[] = {{0, 5, 5},     {5, 0, 5},      {0, 0, 0},      {3, 70, 0},     {1, 1, 1},      {8, 8, 8},
                          {1, 67, 64},   {2, 130, 79},   {3, 5, 129},    {4, 64, 65},    {5, 81, 100},   {7, 66, 1031},
                          {8, 1031, 9},  {9, 21, 150},   {16, 13, 257},  {6, 64, 16},    {13, 131, 17},  {35, 3, 577},
                          {50, 1, 33},   {49, 66, 1025}, {19, 17, 2100}, {2051, 3, 2},   {2, 128, 20},   {101, 7, 70},
                          {13, 70, 300}, {48, 200, 13},  {20, 1100, 12}, {67, 1030, 10}, {17, 65, 2050}, {2, 2061, 69},
                          {4, 1181, 67}, {65, 64, 1},    {66, 1216, 8}};

template <class X, class W>
[[gnu::noinline]] void check_sizes(const Product<X, W>& tested) {
  for (const Size size : sizes) {
    check(tested, Case(size, tested.a_order, tested.b_order, 0, Start::bias));
    check(tested, Case(size, tested.a_order, tested.b_order, 3, Start::zero));
    check(tested, Case(size, tested.a_order, tested.b_order, 1, Start::result));
  }
}

template <class X, class W>
void check_orders() {
  SUBCASE("k_last, k_last") { check_sizes(product<k_last, k_last, X, W>); }
  SUBCASE("k_last, k_first") { check_sizes(product<k_last, k_first, X, W>); }
  SUBCASE("k_first, k_last") { check_sizes(product<k_first, k_last, X, W>); }
  SUBCASE("k_first, k_first") { check_sizes(product<k_first, k_first, X, W>); }
}

}  // namespace

TEST_CASE("gemm of floats in every order") { check_orders<float, float>(); }

TEST_CASE("gemm of doubles in every order") { check_orders<double, double>(); }

TEST_CASE("gemm of 16-bit types in every order") { check_orders<bf16, f16>(); }

// A's type and order meet B's only in kernels that see floats, so every pair in every order would add only build time.
TEST_CASE("gemm of the other pairs of types") {
  SUBCASE("float, bf16") { check_sizes(product<k_last, k_last, float, bf16>); }
  SUBCASE("float, f16") { check_sizes(product<k_last, k_first, float, f16>); }
  SUBCASE("bf16, float") { check_sizes(product<k_last, k_last, bf16, float>); }
  SUBCASE("bf16, bf16 in pairs") { check_sizes(product<k_last, k_last, bf16, bf16>); }
  SUBCASE("bf16, bf16") { check_sizes(product<k_first, k_first, bf16, bf16>); }
  SUBCASE("f16, float") { check_sizes(product<k_first, k_first, f16, float>); }
  SUBCASE("f16, bf16") { check_sizes(product<k_last, k_first, f16, bf16>); }
  SUBCASE("f16, f16") { check_sizes(product<k_last, k_last, f16, f16>); }
}

TEST_CASE("gemm over several blocks of both rows and depth") {
  check(product<k_first, k_last, bf16, f16>, Case({389, 2, 5500}, k_first, k_last, 1, Start::bias));
}

TEST_CASE("gemm gives the same bits on any number of threads") {
  constexpr Size large[] = {{1, 1500, 300}, {7, 333, 1100}, {40, 200, 150}, {100, 5, 3000},
                            {131, 129, 70}, {700, 9, 90},   {7, 64, 3000}};
  for (const auto& tested : {product<k_last, k_last, float, float>, product<k_last, k_first, float, float>,
                             product<k_first, k_first, float, float>}) {
    for (const Size size : large) {
      Case test(size, tested.a_order, tested.b_order, 1, size.m % 2 == 0 ? Start::bias : Start::result);
      // Thirds are inexact, so that the order of a sum shows.
      for (double& value : test.a.values) value /= 3;
      const std::vector<float> alone = multiply(tested, test, machine_isa());
      for (const int threads : {2, 3, 7}) {
        const Team team(threads, false);
        const std::vector<float> shared = multiply(tested, test, machine_isa());
        CHECK(std::memcmp(alone.data(), shared.data(), alone.size() * sizeof(float)) == 0);
      }
    }
  }
}

TEST_CASE("threads share a large product evenly, and leave a small one alone") {
  constexpr Sharing sharing{6, 64, 4};
  const WorkSplit large = share_out(1024, 576, 576, sharing, 32);
  CHECK(large.count <= 32);
  CHECK(large.rows * large.columns < 1024 * 576 / 26);
  CHECK(share_out(1, 4096, 1024, sharing, 8).count == 8);
  CHECK(share_out(8, 128, 32, sharing, 8).count == 1);
}

TEST_CASE("a shallow gemm writes a large aligned result, which bypasses the cache") {
  const Case test({1027, 1088, 9}, k_first, k_first, 0, Start::zero);
  const auto a = stored_as<float>(test.a.values);
  const auto b = stored_as<float>(test.b.values);
  const auto [m, n, k] = test.size;
  for (int level = 0; level <= static_cast<int>(machine_isa()); ++level) {
    Workspace result(m * n * 4);
    auto* c = static_cast<float*>(result.data());
    const Gemm<float, float> g{m, n, k, a.data() + 1, m, b.data() + 1, n, nullptr, c, n};
    Workspace scratch(gemm_scratch_bytes<k_first, k_first>(g, static_cast<Isa>(level)));
    gemm<k_first, k_first>(g, scratch.data(), static_cast<Isa>(level));
    CHECK(std::equal(c, c + m * n, test.c.values.begin() + 1));
    CHECK_FALSE(result.overran());
  }
}

TEST_CASE("a shallow gemm writes a large result that is not aligned, on one thread and on three") {
  const Case test({1027, 1088, 9}, k_first, k_first, 3, Start::zero);
  for (const int threads : {1, 3}) {
    const Team team(threads, false);
    check(product<k_first, k_first, float, float>, test);
  }
}

TEST_CASE("gemm rounds A to bf16 only where that is allowed") {
  Case test({50, 70, 66}, k_last, k_last, 0, Start::bias);
  const Case rounded = test;
  for (double& value : test.a.values) value += value * 0x1p-10;
  const auto tested = product<k_last, k_last, float, bf16>;
  const std::vector<float> exact = multiply(tested, test, machine_isa());
  const std::vector<float> quick = multiply(tested, test, machine_isa(), true);
  CHECK(differences(exact, rounded.c.values) > 0);
  if (multiplies_pairs(machine_isa())) {
    CHECK(differences(quick, rounded.c.values) == 0);
  } else {
    CHECK(std::memcmp(exact.data(), quick.data(), exact.size() * sizeof(float)) == 0);
  }
}

TEST_CASE("gemm of doubles keeps digits that a float lacks") {
  for (const Size size : {Size{2, 70, 70}, Size{50, 70, 70}}) {
    Case test(size, k_last, k_last, 0, Start::bias);
    for (double& value : test.a.values) value += 0x1p-30;
    test.solve(k_last, k_last);
    check(product<k_last, k_last, double, double>, test);
  }
}

TEST_CASE("gemm keeps an infinity to its own row and column") {
  for (const Size size : {Size{3, 67, 67}, Size{53, 67, 67}}) {
    for (const auto& tested : {product<k_last, k_last, float, float>, product<k_last, k_first, float, float>}) {
      Case test(size, tested.a_order, tested.b_order, 0, Start::bias);
      test.a.at(size.m - 1, 66) = std::numeric_limits<double>::infinity();
      test.b.at(66, 66) = std::numeric_limits<double>::infinity();
      test.solve(tested.a_order, tested.b_order);
      check(tested, test);
    }
  }
}

TEST_CASE_TEMPLATE("gemm of integers wraps", T, std::int32_t, std::int64_t, std::uint32_t, std::uint64_t) {
  constexpr T top = std::numeric_limits<T>::max();
  const T a[] = {1, 2, top, top};
  const T b[] = {3, 4, top, 0};
  const T bias[] = {10, 20};
  std::vector<T> c(4);
  const Gemm<T, T> g{2, 2, 2, a, 2, b, 2, bias, c.data(), 2};
  CHECK(gemm_scratch_bytes<k_last, k_last>(g) == 0);
  // top is -1 or 2^(bits - 1) - 1. Either way top * top is 1, an even multiple is negated, and an odd one keeps a top.
  constexpr T wrapped = std::is_signed_v<T> ? std::numeric_limits<T>::min() : 0;
  gemm<k_last, k_last>(g, nullptr);
  CHECK(c == std::vector<T>{21, wrapped + 19, wrapped + 3, 21});
  gemm<k_last, k_first>(g, nullptr);
  CHECK(c == std::vector<T>{11, 24, wrapped + 8, 16});
  gemm<k_first, k_first>(g, nullptr);
  CHECK(c == std::vector<T>{14, 24, 17, 28});
}
