// roll, with_halo and halo exchanges in place, against index arithmetic on the whole tensor.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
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
using support::Plane;
using support::tp;
using R = Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;
using Matrix = Shape<dyn, dyn>;
using Values = std::vector<double>;

constexpr double untouched = -7;

double value_at(Index i, Index j) { return static_cast<double>(1 + i * 1000 + j); }
Index wrapped(Index i, Index extent) { return (i % extent + extent) % extent; }
std::size_t position(Index i) { return static_cast<std::size_t>(i); }

// A rank's piece along one dimension. An empty one lies where the pieces before it end.
struct Stretch {
  Index whole, first, count;
};

// From the extents that the ranks really hold. `before` says which ranks' pieces come first.
template <int Dim, class X, class Before>
Stretch stretch_of(const X& x, Before before) {
  const auto mesh = x.mesh();
  Stretch stretch{Index{x.template extent<Dim>()}, 0, Index{x.local().template extent<Dim>()}};
  for (Index rank = 0; rank < mesh.size(); ++rank) {
    const Index count = broadcast(mesh, stretch.count, rank);
    stretch.first += before(rank) ? count : 0;
  }
  return stretch;
}

// Calls visit(i, j, number of halos that it lies in) on each cell of a widened piece. An index is -1 beyond a boundary
// that does not wrap.
template <class Visit>
void for_each_cell(const Stretch (&own)[2], const Halo (&halo)[2], Visit visit) {
  const auto source = [&](int d, Index i) {
    if (halo[d].boundary == Boundary::periodic && own[d].whole > 0) return wrapped(i, own[d].whole);
    return i >= 0 && i < own[d].whole ? i : -1;
  };
  const auto is_halo = [&](int d, Index i) { return i < own[d].first || i >= own[d].first + own[d].count ? 1 : 0; };
  for (Index i = own[0].first - halo[0].before; i < own[0].first + own[0].count + halo[0].after; ++i) {
    for (Index j = own[1].first - halo[1].before; j < own[1].first + own[1].count + halo[1].after; ++j) {
      visit(source(0, i), source(1, j), is_halo(0, i) + is_halo(1, j));
    }
  }
}

template <class X>
void check_new_halo(const X& x, const Stretch (&own)[2], const Halo (&halo)[2]) {
  const auto mesh = x.mesh();
  const auto leaf = clone(x).requires_grad();
  const auto y = with_halo<0, -1>(leaf, {halo[0], halo[1]});
  Values expected;
  Values weights;
  Values terms(position(own[0].whole * own[1].whole));
  for_each_cell(own, halo, [&](Index i, Index j, int /*halos*/) {
    expected.push_back(i < 0 || j < 0 ? 0 : value_at(i, j));
    weights.push_back(static_cast<double>((Index{mesh.rank()} * 5 + static_cast<Index>(weights.size())) % 11));
    if (i >= 0 && j >= 0) terms[position(i * own[1].whole + j)] += weights.back();
  });
  CHECK(to_vector(y) == expected);

  const auto weighted = y * LocalTensor(mesh, View{weights.data(), y.shape()});
  backward(from_local<Partial<>, Partial<>>(mesh, Shape<>{}, sum(weighted)));
  const View all_terms{terms.data(), LocalShape<dyn, dyn>{own[0].whole, own[1].whole}};
  CHECK(to_vector(leaf.grad()) == to_vector(from_local<Partial<>, Partial<>>(mesh, x.shape(), all_terms)));
}

template <class... P>
void check_in_place(const Plane& mesh, const Stretch (&own)[2], const Halo (&halo)[2], Corners corners) {
  const Matrix shape{own[0].whole, own[1].whole};
  const LocalShape<dyn, dyn> widened{own[0].count + halo[0].before + halo[0].after,
                                     own[1].count + halo[1].before + halo[1].after};
  const auto padded = LocalTensor<double, LocalShape<dyn, dyn>, Device>(mesh, widened) + untouched;
  const auto exchange = halo_exchange<P...>(mesh, shape, padded.mutable_local(), {halo[0], halo[1]}, corners);
  for (const double scale : {1, 3}) {
    redistribute_into(exchange.interior(), tabulate<P...>(mesh, shape, value_at) * scale);
    if (scale == 1) {
      exchange.run();
    } else {
      exchange.start();
      exchange.wait();
    }
    Values expected;
    for_each_cell(own, halo, [&](Index i, Index j, int halos) {
      const bool is_kept =
          (i < 0 && halo[0].boundary == Boundary::unchanged) || (j < 0 && halo[1].boundary == Boundary::unchanged);
      const double beyond = is_kept ? untouched : 0;
      expected.push_back(halos == 2 && corners == Corners::skip ? untouched
                                                                : (i < 0 || j < 0 ? beyond : scale * value_at(i, j)));
    });
    CHECK(to_vector(padded) == expected);
  }
}

template <class... P, class RowsBefore, class ColumnsBefore>
void check_halos(const Plane& mesh, const Matrix& shape, RowsBefore rows_before, ColumnsBefore columns_before) {
  const auto x = tabulate<P...>(mesh, shape, value_at);
  const Stretch own[] = {stretch_of<0>(x, rows_before), stretch_of<1>(x, columns_before)};
  const Halo cases[][2] = {{{1, 1, Boundary::periodic}, {1, 1, Boundary::periodic}},
                           {{2, 0, Boundary::zero}, {}},
                           {{0, 2, Boundary::zero}, {0, 1, Boundary::zero}},
                           {{0, 3, Boundary::periodic}, {4, 1, Boundary::zero}},
                           {{9, 12, Boundary::periodic}, {2, 7, Boundary::periodic}},
                           {{8, 1, Boundary::unchanged}, {1, 2, Boundary::periodic}},
                           {{1, 1, Boundary::zero}, {1, 1, Boundary::unchanged}}};
  for (const auto& halo : cases) {
    if (halo[0].boundary != Boundary::unchanged && halo[1].boundary != Boundary::unchanged)
      check_new_halo(x, own, halo);
    for (const Corners corners : {Corners::fill, Corners::skip}) check_in_place<P...>(mesh, own, halo, corners);
  }
}

void check_every_layout(const Plane& mesh, const Matrix& shape) {
  const Index across = mesh.size(tp{});
  const Index own = mesh.rank();
  const auto above = [=](Index rank) { return rank < own && rank % across == own % across; };
  const auto left = [=](Index rank) { return rank < own && rank / across == own / across; };
  const auto none = [](Index /*rank*/) { return false; };
  check_halos<S0, S1>(mesh, shape, above, left);
  check_halos<S0, S0>(mesh, shape, [=](Index rank) { return rank < own; }, none);
  check_halos<R, S1>(mesh, shape, none, left);
}

TEST_CASE("halos have their neighbours' edges, on uneven and empty pieces, and their gradients go back") {
  for (const support::Sizes& sizes : {support::Sizes{1, 1}, {2, 2}, {1, 4}, {3, 2}}) {
    on_mesh<Plane>(sizes, [](const Plane& mesh) {
      check_every_layout(mesh, Matrix{5, 3});
      // The second rank along tp holds nothing.
      std::vector<Index> shares{5, 0, 2, 3};
      shares.resize(position(mesh.size(tp{})));
      check_every_layout(with_split<tp>(mesh, Shares(shares)), Matrix{2, 10});
    });
  }
}

TEST_CASE("large halos arrive whole") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const Index own = mesh.rank();
    const Stretch piece_of_rank[] = {{101, own / 2 * 51, 51 - own / 2}, {600, own % 2 * 300, 300}};
    check_in_place<S0, S1>(mesh, piece_of_rank, {{20, 9, Boundary::periodic}, {1, 40, Boundary::periodic}},
                           Corners::fill);
  });
}

TEST_CASE("roll moves only the elements that change rank, and its gradient rolls back") {
  for (const Index ranks : {1, 2, 4, 5}) {
    on_mesh<Line>({ranks}, [](const Line& plain) {
      for (const Line& mesh : {plain, with_split<tp>(plain, Balanced{})}) {
        for (const Index rows : {0, 3, 9}) {
          for (const Index shift : {Index{0}, Index{1}, Index{-2}, Index{4}, Index{31}, Index{INT64_MIN}}) {
            const auto from = [&](Index i) { return wrapped(i - shift % rows, rows); };
            const auto x = tabulate<S0>(mesh, Matrix{rows, 3}, value_at).requires_grad();
            const Index before = mesh.traffic().bytes_received;
            const auto y = roll<0>(x, shift);
            const Index first = x.offset<0>();
            const Index end = first + Index{x.local().extent<0>()};
            Index foreign = 0;
            for (Index i = first; i < end; ++i) foreign += from(i) < first || from(i) >= end ? 3 * 8 : 0;
            CHECK(mesh.traffic().bytes_received - before == foreign);
            const auto expected = tabulate<S0>(mesh, x.shape(), [&](Index i, Index j) { return value_at(from(i), j); });
            CHECK(piece(y) == piece(expected));
            backward(y, expected);
            CHECK(piece(x.grad()) == piece(x));
          }
        }
      }
    });
  }
}

TEST_CASE("roll takes unsplit dimensions, Partial values, local tensors and any element") {
  on_mesh<Line>({3}, [](const Line& mesh) {
    const auto x =
        tabulate<S0>(mesh, Shape<2, 3>{}, [](Index i, Index j) { return static_cast<std::int8_t>(3 * i + j); });
    using Bytes = std::vector<std::int8_t>;
    CHECK(to_vector(roll<-1>(x, 1)) == Bytes{2, 0, 1, 5, 3, 4});
    CHECK(mesh.traffic().collectives == 1);
    CHECK(to_vector(roll<0>(x, 1)) == Bytes{3, 4, 5, 0, 1, 2});
    CHECK(to_vector(roll<0>(max<0>(cast<float>(x)), -1)) == std::vector<float>{4, 5, 3});
    CHECK(to_vector(roll<1>(to_local(redistribute<R>(x)), 2)) == Bytes{1, 2, 0, 4, 5, 3});
  });
}

TEST_CASE("a halo is refused by name if it cannot be filled") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = zeros<float, S0>(mesh, Matrix{4, 0});
    const auto refusal = [&](Index before, Index after, Boundary boundary) {
      return error_of([&] { with_halo<0>(x, before, after, boundary); });
    };
    CHECK(mentions(refusal(-1, 1, Boundary::zero), "cannot be negative"));
    CHECK(mentions(refusal(1, INT64_MAX, Boundary::zero), "at most 2^58"));
    CHECK(mentions(refusal(1, 1 << 20, Boundary::periodic), "at most 65,536 times"));
    CHECK(mentions(refusal(1, 1, Boundary::unchanged), "no halo to leave unchanged"));
    CHECK(mentions(error_of([&] { with_halo<1>(x, 1, 1, Boundary::periodic); }), "a dimension of no elements"));

    const LocalTensor<float, LocalShape<4>, Device> padded(mesh, {});
    const auto exchange = [&](std::initializer_list<Halo> halos) {
      return halo_exchange<S0>(mesh, Shape<4>{}, padded.mutable_local(), halos);
    };
    CHECK(mentions(error_of([&] { exchange({{1, 2}}); }), "given [4], expected [5]"));
    CHECK(mentions(error_of([&] { exchange({{1, 1}, {}}); }), "one Halo for each dimension"));
    const auto halos = exchange({{1, 1}});
    CHECK(mentions(error_of([&] { halos.wait(); }), "no halo exchange is under way"));
    halos.start();
    CHECK(mentions(error_of([&] { halos.run(); }), "wait() first"));
  });
  using X = Tensor<float, Matrix, Line, S0>;
  static_assert(!allowed<op::with_halo<0, -2>, X> && !allowed<op::with_halo<2>, X> && !allowed<op::roll<2>, X>);
  static_assert(!allowed<op::with_halo<0>, Tensor<float, Matrix, Line, Partial<Max>>>);
}

}  // namespace
