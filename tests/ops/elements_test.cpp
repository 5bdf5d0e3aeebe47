// Tensors of bool, small integers, complex numbers and structs: what moves them, and what computes on them.
#include <algorithm>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/typeshard.hpp"

#ifndef TYPESHARD_TEST_CUDA
#include "typeshard/dry_run.hpp"
#endif

namespace {

using namespace typeshard;
using support::error_of;
using support::Line;
using support::mentions;
using support::on_mesh;

using Single = std::complex<float>;
using Double = std::complex<double>;
using Length = Shape<dyn>;
using Sides = Shape<dyn, dyn>;
template <class T, class P = Shard<0>>
using Matrix = Tensor<T, Sides, Line, P>;

struct Colour {
  std::uint8_t red, green, blue;
  friend bool operator==(const Colour&, const Colour&) = default;
};

struct Position {
  float x, y, z;
};

struct Velocity {
  float x, y, z;
};

// Padded, over-aligned, and with neither a default constructor nor an assignment.
struct alignas(64) Cell {
  explicit Cell(Index number) : flag(number % 2 == 0), id(number) {}
  friend bool operator==(const Cell&, const Cell&) = default;

  bool flag;
  const Index id;
};

template <class Op, class... X>
constexpr bool lacks = refusal<Op, X...> == detail::rule::lacks_operation.text;

static_assert(Element<Cell> && Element<std::byte> && !Element<Shard<0>> && !Element<std::vector<int>> &&
              !Element<int*>);
static_assert(lacks<op::exp, Matrix<Single>> && lacks<op::max<0>, Matrix<Single>> && lacks<op::sum<>, Matrix<bool>>);
static_assert(lacks<op::less, Matrix<Single>, float> && lacks<op::add, Matrix<Colour>, Matrix<Colour>>);
static_assert(lacks<op::matmul, Matrix<std::int8_t>, Matrix<std::int8_t>> && lacks<op::cast<float>, Matrix<Single>>);
static_assert(lacks<op::embedding, Matrix<float>, Matrix<bool, Replicate>>);
static_assert(!allowed<op::multiply, Matrix<float>, Single> && !allowed<op::add, Matrix<std::int8_t>, float>);
static_assert(!allowed<op::requires_grad, Matrix<Single>> && !allowed<op::cast<Colour>, Matrix<float>>);
static_assert(allowed<op::concat<1>, Matrix<Position>, Matrix<Position>> &&
              !allowed<op::concat<1>, Matrix<Position>, Matrix<Velocity>> &&
              !allowed<op::redistribute_into, Matrix<Position>, Matrix<Velocity>>);
static_assert(allowed<op::redistribute<Partial<Max>>, Matrix<bool>> &&
              allowed<op::redistribute<Partial<>>, Matrix<Single>>);
static_assert(!allowed<op::redistribute<Partial<>>, Matrix<bool>> &&
              !allowed<op::redistribute<Partial<>>, Matrix<Colour>> &&
              !allowed<op::redistribute<Partial<Max>>, Matrix<Single>>);

template <class F>
auto listed(Index count, F at) {
  std::vector<decltype(at(0))> values;
  values.reserve(std::size_t(count));
  for (Index i = 0; i < count; ++i) values.push_back(at(i));
  return values;
}

// Long enough for whole vectors and a tail.
constexpr Index rows = 5, columns = 37, count = rows * columns;

template <class F>
auto matrix_of(const Line& mesh, F at) {
  return tabulate<Shard<0>>(mesh, Sides{rows, columns}, [&](Index i, Index j) { return at(i * columns + j); });
}

template <class F>
void check_moves(const Line& mesh, F at) {
  const auto whole = listed(count, at);
  const auto x = matrix_of(mesh, at);
  CHECK(reinterpret_cast<std::uintptr_t>(x.local().data()) % alignof(decltype(at(0))) == 0);
  CHECK(to_vector(redistribute<Shard<1>>(x)) == whole);
  CHECK(to_vector(distribute<Shard<1>>(mesh, Sides{rows, columns}, whole)) == whole);
  CHECK(to_vector(transpose<0, 1>(x)) == listed(count, [&](Index i) { return at(i % rows * columns + i / rows); }));
  CHECK(to_vector(concat<1>(slice<1>(x, 0, 3), slice<1>(x, 3, columns - 3))) == whole);
  CHECK(item(tabulate<Shard<0>>(mesh, Length{1}, [&](Index) { return at(6); })) == at(6));
}

TEST_CASE("elements of any type are made, moved, rearranged and gathered") {
  on_mesh<Line>({4}, [](const Line& mesh) {
    const auto colour = [](Index i) { return Colour{std::uint8_t(i), std::uint8_t(i / 2), std::uint8_t(255 - i)}; };
    check_moves(mesh, [](Index i) { return i % 3 == 0; });
    check_moves(mesh, colour);
    check_moves(mesh, [](Index i) { return Cell(i); });
    CHECK(to_vector(zeros<Colour, Shard<0>>(mesh, Length{7})) == std::vector<Colour>(7));
    CHECK(plan<Matrix<Colour>, Matrix<Colour, Replicate>>(mesh, Sides{5, 2}).bytes_received(3) == 30);

    const auto text = [&](auto at) { return to_string(tabulate<Replicate>(mesh, Length{2}, at)); };
    CHECK(text(colour) == "opaque<3>[2] (tp: Replicate), the whole:\n[<0000ff>, <0100fe>]");
    CHECK(text([](Index i) { return i == 1; }).ends_with("[false, true]"));
    CHECK(text([](Index i) { return std::int8_t(-i); }).ends_with("[0, -1]"));
    CHECK(text([](Index i) { return Single(0.5F, float(1 - 3 * i)); }).ends_with("[0.5+1i, 0.5-2i]"));
  });
}

TEST_CASE("replicas of a struct may differ in their padding, but not in their members") {
  CHECK(detail::is_padded(detail::dtype_of<Cell>));
#ifdef __x86_64__
  CHECK(detail::is_padded(detail::dtype_of<long double>));
#endif
  on_mesh<Line>({2}, [](const Line& mesh) {
    Cell cell(4);
    std::memset(reinterpret_cast<char*>(&cell) + 1, int(mesh.rank()), 7);
    CHECK(item(distribute<Shard<0>>(mesh, View{&cell, Length{1}})) == Cell(4));
  });
  CHECK(mentions(error_of([] {
                   launch<Line>({2}, [](const Line& mesh) {
                     const Position own{1, 2, float(mesh.rank())};
                     item(distribute<Shard<0>>(mesh, View{&own, Length{1}}));
                   });
                 }),
                 "distribute"));
}

TEST_CASE("small integers and bool cast, compare and select") {
  on_mesh<Line>({4}, [](const Line& mesh) {
    const auto byte = [](Index i) { return std::int8_t(i * 7); };
    const auto real = [](Index i) { return i == 1 ? NAN : float(i - 90) * 3.75F; };
    const auto x = matrix_of(mesh, byte);
    const auto y = matrix_of(mesh, real);
    CHECK(to_vector(cast<float>(x)) == listed(count, [&](Index i) { return float(byte(i)); }));
    CHECK(to_vector(cast<std::uint16_t>(x)) == listed(count, [&](Index i) { return std::uint16_t(byte(i)); }));
    CHECK(to_vector(cast<std::uint8_t>(y)) ==
          listed(count, [&](Index i) { return std::uint8_t(i == 1 ? 0 : std::clamp(real(i), 0.0F, 255.0F)); }));
    CHECK(to_vector(cast<bool>(y)) == listed(count, [](Index i) { return i != 90; }));
    CHECK(to_vector(cast<bool>(matrix_of(mesh, [](Index i) { return int(i % 3) * 256; }))) ==
          listed(count, [](Index i) { return i % 3 != 0; }));

    const auto is_negative = cast<bool>(x < 0);
    CHECK(to_vector(where(is_negative, x, 5)) ==
          listed(count, [&](Index i) { return byte(i) < 0 ? byte(i) : std::int8_t{5}; }));
    CHECK(to_vector(equal(where(x, is_negative, true), false)) ==
          listed(count, [&](Index i) { return int(byte(i) > 0); }));
    CHECK(item(max(is_negative)));
    CHECK(!item(min(is_negative)));
    CHECK(mentions(error_of([&] { return x < 128; }), "does not fit"));
  });
}

TEST_CASE("arithmetic on small integers wraps") {
  on_mesh<Line>({4}, [](const Line& mesh) {
    const auto at = [](Index i) { return std::int16_t(i * 977); };
    const auto x = matrix_of(mesh, at);
    CHECK(to_vector(-x * x + 3) == listed(count, [&](Index i) { return std::int16_t(3 - at(i) * at(i)); }));
    CHECK(item(sum(x)) == std::int16_t(977 * count * (count - 1) / 2));
    CHECK(to_vector(max<0>(x)) == listed(columns, [&](Index j) {
            return std::ranges::max(listed(rows, [&](Index i) { return at(i * columns + j); }));
          }));
  });
}

// Parts are small integers, so every result is exact.
template <class T>
void check_complex(const Line& mesh) {
  using Real = typename T::value_type;
  const auto at = [](Index i) { return T(Real(i % 7 - 3), Real(i % 11 - 4)); };
  const auto x = matrix_of(mesh, at);
  const auto row = tabulate<Replicate>(mesh, Length{columns}, at);
  const T turn(0, 2);
  CHECK(to_vector(turn * -x * row + 2 * x / turn - T(1, 5)) ==
        listed(count, [&](Index i) { return turn * -at(i) * at(i % columns) + at(i) * T(0, -1) - T(1, 5); }));
  CHECK(to_vector(full<T, Shard<0>>(mesh, Length{7}, T(1, -2))) == std::vector<T>(7, T(1, -2)));
  CHECK(to_vector(cast<T>(matrix_of(mesh, [](Index i) { return int(i); }))) ==
        listed(count, [](Index i) { return T(Real(i)); }));

  std::vector<T> totals(columns);
  T total;
  for (Index i = 0; i < count; ++i) {
    totals[std::size_t(i % columns)] += at(i);
    total += at(i);
  }
  CHECK(to_vector(redistribute<Shard<0>>(sum<0>(x))) == totals);
  CHECK(item(sum(x) * turn + T(1, 1)) == total * turn + T(1, 1));
  CHECK(item(cast<Double>(sum(x))) == Double(total));
}

TEST_CASE("complex numbers add, multiply, divide and sum, also as Partial terms") {
  on_mesh<Line>({4}, [](const Line& mesh) {
    check_complex<Single>(mesh);
    check_complex<Double>(mesh);
  });
}

#ifndef TYPESHARD_TEST_CUDA

TEST_CASE("a dry run counts the bytes of any element type") {
  dry_run<Mesh<Dry, support::tp>>({2}, 0, [](const auto& mesh) {
    redistribute<Replicate>(zeros<Colour, Shard<0>>(mesh, Length{10}));
    CHECK(mesh.traffic().bytes_received == 15);
    const auto mask = zeros<bool, Shard<0>>(mesh, Sides{2, 4});
    redistribute<Shard<0>>(sum<0>(cast<Double>(mask) * Double(0, 1)));
    CHECK(mesh.traffic().bytes_received == 15 + 32);
  });
}

// Only the imaginary part depends on where a piece starts.
struct Phases {
  static constexpr Signature signature{"ij->ij"};
  bool knows_offset;

  void kernel(auto y, auto x) const {
    const Index first = knows_offset ? x.template offset<0>() * x.shape().to_array()[1] : 0;
    for (Index i = 0; i < x.size(); ++i) y[i] = x[i] + Single(0, float(first + i));
  }
};

TEST_CASE("a user's kernel takes complex numbers, and is held to its signature in both parts") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = matrix_of(mesh, [](Index i) { return Single(float(i), 1); });
    CHECK(to_vector(apply_op(Phases{true}, x)) ==
          listed(count, [](Index i) { return Single(float(i), float(1 + i)); }));
  });
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = matrix_of(mesh, [](Index i) { return Single(float(i), 1); });
    CHECK(mentions(error_of([&] { apply_op(Phases{false}, x); }), "does not keep to its signature"));
  });
}

#endif

}  // namespace
