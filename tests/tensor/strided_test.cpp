// Tensors that borrow strided memory, as sources and targets of redistribution.
#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/typeshard.hpp"

namespace {

using namespace typeshard;
using support::Device;
using support::error_of;
using support::Line;
using support::mentions;
using support::on_mesh;
using support::piece;
using R = Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;
using Matrix = Shape<dyn, dyn>;
using Piece = LocalShape<dyn, dyn>;
using Floats = std::vector<float>;

float value_at(Index i, Index j) { return static_cast<float>(1 + (i * 131 + j) % 9973); }

// This rank's memory for a piece: dense, in padded rows, in padded columns, or in every other element.
template <class P>
struct Memory {
  Memory(const Line& mesh, const Matrix& shape, Index style, bool is_filled) {
    const auto whole = zeros<float, P>(mesh, shape);
    const Piece own(whole.local().shape());
    const auto [rows, columns] = own.to_array();
    const std::array<Index, 2> styles[] = {{columns, 1}, {columns + 3, 1}, {1, rows + 2}, {2 * columns + 1, 2}};
    const auto strides = styles[style % 4];
    expected.assign(static_cast<std::size_t>(5 + rows * strides[0] + columns * strides[1]), -1);
    const Floats blank = expected;
    for (Index i = 0; i < rows * columns; ++i) {
      expected[static_cast<std::size_t>(5 + i / columns * strides[0] + i % columns * strides[1])] =
          value_at(whole.template offset<0>() + i / columns, whole.template offset<1>() + i % columns);
    }
    array = LocalTensor(mesh, View{(is_filled ? expected : blank).data(), LocalShape<dyn>{expected.size()}});
    x = borrow<P>(mesh, shape, StridedView<float, Piece, Device>{array.mutable_local().data() + 5, own, strides});
  }

  Floats expected;
  LocalTensor<float, LocalShape<dyn>, Device> array;
  Tensor<float, Matrix, Line, P> x;
};

// Each rank has another style, and peers are never told.
template <class From, class To>
void check_move(const Line& mesh, const Matrix& shape, Index style) {
  const Memory<From> source(mesh, shape, style + mesh.rank(), true);
  const Memory<To> target(mesh, shape, style / 4 + 3 * Index{mesh.rank()}, false);
  const Index in_use = mesh.memory().bytes_in_use;
  const Index peak = mesh.memory().peak_bytes;
  redistribute_into(target.x, source.x);
  if (std::same_as<Device, Cpu> && !std::same_as<From, R>) CHECK(mesh.memory().peak_bytes == std::max(peak, in_use));
  CHECK(to_vector(target.array) == target.expected);
  CHECK(to_vector(source.array) == source.expected);
  const Floats dense = piece(tabulate<To>(mesh, shape, value_at));
  CHECK(piece(redistribute<To>(source.x)) == dense);
  CHECK(piece(start_redistribute<To>(source.x).wait()) == dense);
}

TEST_CASE("strided memory is read and written in place, and nothing around it is") {
  for (const Index ranks : {1, 2, 4}) {
    on_mesh<Line>({ranks}, [](const Line& mesh) {
      for (Index style = 0; style < 16; ++style) {
        for (const Matrix& shape : {Matrix{5, 7}, style % 5 == 0 ? Matrix{261, 258} : Matrix{2, 1}}) {
          check_move<S0, S1>(mesh, shape, style);
          check_move<S1, R>(mesh, shape, style);
          check_move<R, S0>(mesh, shape, style);
          check_move<S0, S0>(mesh, shape, style);
        }
      }
    });
  }
}

TEST_CASE("strided memory takes part in reductions, gathers and clones, and in place") {
  on_mesh<Line>({3}, [](const Line& mesh) {
    const Matrix shape{4, 5};
    const auto dense = tabulate<R>(mesh, shape, value_at);
    const Memory<Partial<>> terms(mesh, shape, mesh.rank() + 1, true);
    CHECK(to_vector(terms.x) == to_vector(dense * 3));
    const Memory<S1> target(mesh, shape, 2, false);
    redistribute_into(target.x, redistribute<Partial<>>(dense));
    CHECK(to_vector(target.array) == target.expected);
    CHECK(to_vector(clone(target.x) + 0) == to_vector(dense));
    CHECK(gather(target.x, 1) == (mesh.rank() == 1 ? to_vector(dense) : Floats{}));
    CHECK(to_string(target.x) == to_string(redistribute<S1>(dense)));

    const auto square = tabulate<R>(mesh, Matrix{3, 3}, value_at);
    const auto view = square.mutable_local();
    const StridedView<float, Piece, Device> columns{view.data(), view.shape(), {1, 3}};
    redistribute_into(square, borrow<R>(mesh, square.shape(), columns));
    CHECK(piece(square) == piece(tabulate<R>(mesh, square.shape(), [](Index i, Index j) { return value_at(j, i); })));
  });
}

TEST_CASE("what cannot follow strides refuses them by name") {
  on_mesh<Line>({1}, [](const Line& mesh) {
    const Memory<S0> memory(mesh, Matrix{2, 3}, 2, true);
    const auto& x = memory.x;
    for (const auto& message : {error_of([&] { x + x; }), error_of([&] { x.local(); }), error_of([&] { sum(x); }),
                                error_of([&] { x.requires_grad(); }), error_of([&] { to_local(x); })}) {
      CHECK(mentions(message, "borrows strided memory"));
    }
    for (const std::array<Index, 2> strides : {std::array<Index, 2>{0, 1}, {3, -1}, {2, 1}, {1, 1}, {INT64_MAX, 1}}) {
      const StridedView<float, Piece, Device> view{memory.array.mutable_local().data(), Piece{2, 3}, strides};
      CHECK(mentions(error_of([&] { borrow<S0>(mesh, x.shape(), view); }), "a place of its own"));
    }
    float* none = nullptr;
    CHECK(column_major(none, LocalShape<2, 3, 4>{}).strides == std::array<Index, 3>{1, 2, 6});
    CHECK(column_major(none, LocalShape<2, 3, 4>{}, 5).strides == std::array<Index, 3>{1, 5, 15});
  });
}

}  // namespace
