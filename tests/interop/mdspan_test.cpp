// Views become std::mdspan and back, with the same memory and the same static extents.
#include <doctest/doctest.h>

#include <array>
#include <concepts>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/mdspan.hpp"

namespace {

#ifdef __cpp_lib_mdspan

using namespace typeshard;
using support::error_of;
using support::mentions;

struct tp : Axis<"tp", 4> {};
using Line = Mesh<Cpu, tp>;

TEST_CASE("a piece is read and written as an mdspan") {
  launch<Line>([](const Line& mesh) {
    const auto x = zeros<float, Shard<0>>(mesh, Shape<5, 2>{});
    const auto piece = to_mdspan(x.mutable_local());
    static_assert(std::same_as<decltype(piece), const std::mdspan<float, std::extents<Index, std::dynamic_extent, 2>>>);
    for (Index i = 0; i < piece.extent(0); ++i) piece[i, 1] = float(x.offset<0>() + i);
    CHECK(to_vector(x) == std::vector<float>{0, 0, 0, 1, 0, 2, 0, 3, 0, 4});

    const auto y = zeros<double, Shard<1>>(mesh, Shape<3, 8>{});
    static_assert(std::same_as<decltype(to_mdspan(y.local())), std::mdspan<const double, std::extents<Index, 3, 2>>>);
    CHECK(to_mdspan(y.local()).data_handle() == y.local().data());
    CHECK(to_mdspan(zeros<float, Replicate>(mesh, Shape<>{}).local()).size() == 1);
  });
}

TEST_CASE("an mdspan is borrowed as a piece, or distributed as a whole") {
  launch<Line>([](const Line& mesh) {
    std::vector<float> memory(6, float(mesh.rank()));
    const std::mdspan<float, std::extents<int, 3, 2>> piece(memory.data());
    const auto x = borrow<Shard<1>>(mesh, Shape<3, 8>{}, from_mdspan<LocalShape>(piece));
    CHECK(x.local().data() == memory.data());
    const std::vector<float> all = to_vector(x);
    CHECK(all[23] == 3);

    const auto whole = from_mdspan<Shape>(std::mdspan(all.data(), 3, 8));
    static_assert(std::same_as<decltype(whole), const View<const float, Shape<dyn, dyn>>>);
    CHECK(support::piece(distribute<Shard<1>>(mesh, whole)) == memory);
  });
}

TEST_CASE("the whole is never taken for a piece") {
  using Whole = std::mdspan<float, std::extents<int, 3, 8>>;
  using Borrow = op::borrow<Shard<1>>;
  CHECK(mentions(refusal<Borrow, Line, Shape<3, 8>, decltype(from_mdspan<LocalShape>(Whole(nullptr)))>,
                 "not the size of this rank's piece"));
  CHECK(mentions(refusal<Borrow, Line, Shape<3, 8>, decltype(from_mdspan<Shape>(Whole(nullptr)))>,
                 "a whole tensor was given"));
}

TEST_CASE("a strided mdspan is taken only if it is dense and row-major") {
  float memory[12] = {};
  const auto strided = [&](int rows, int columns, std::array<int, 2> strides) {
    const std::layout_stride::mapping mapping(std::dextents<int, 2>(rows, columns), strides);
    return from_mdspan<LocalShape>(std::mdspan(&memory[0], mapping));
  };
  CHECK(strided(2, 3, {3, 1}).shape() == LocalShape<2, 3>{});
  CHECK(strided(1, 3, {6, 1}).data() == memory);
  CHECK(strided(0, 3, {6, 2}).size() == 0);
  CHECK(mentions(error_of([&] { strided(2, 3, {6, 1}); }), "extents [2, 3], strides [6, 1]"));
  CHECK(mentions(error_of([&] { strided(2, 3, {1, 2}); }), "not contiguous and row-major"));
  CHECK(from_mdspan<Shape>(std::mdspan<float, std::extents<int>>(&memory[0])).size() == 1);
}

TEST_CASE("a column-major mdspan is borrowed as it is") {
  launch<Line>([](const Line& mesh) {
    float memory[] = {1, 2, 3, 4, 5, 6};
    const std::mdspan<float, std::extents<int, 2, 3>, std::layout_left> columns(&memory[0]);
    CHECK(to_vector(borrow<Replicate>(mesh, Shape<2, 3>{}, columns)) == std::vector<float>{1, 3, 5, 2, 4, 6});
  });
}

#else
TEST_CASE("std::mdspan, which this standard library lacks" * doctest::skip()) {}
#endif

}  // namespace
