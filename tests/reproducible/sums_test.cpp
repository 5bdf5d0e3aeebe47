// Products and sums in reproducible mode: their bits on any mesh, and their accuracy against the default's.
#include <doctest/doctest.h>

#include <cmath>
#include <complex>
#include <functional>
#include <vector>

#include "reproducible/cases.hpp"

namespace {

using namespace reproduced;

template <class X, class W>
void check_linear(Index m, Index n, Index k) {
  CAPTURE(m);
  CAPTURE(k);
  const Results all = same_on_any_mesh([=](const Plane& mesh) {
    const auto x = normal<X, Shard<0>, Shard<1>>(mesh, Rectangle{m, k}, Key{1}).requires_grad();
    const auto w = normal<W, Replicate, Shard<1>>(mesh, Rectangle{n, k}, Key{2}).requires_grad();
    const auto bias = normal<W, Replicate, Replicate>(mesh, Shape<dyn>{n}, Key{3}).requires_grad();
    const auto y = linear(x, w, bias);
    // The transposed weight splits the sum of the input's gradient.
    const auto z = linear(redistribute<tp, Replicate>(y), transpose<0, 1>(w));
    backward(z, normal<X, Shard<0>, Shard<1>>(mesh, Rectangle{m, k}, Key{4}));
    return values(y, matmul(x, transpose<0, 1>(w)), x.grad(), w.grad(), bias.grad());
  });
  // The first row has the same bits alone.
  const Results row = result_on({1, 2}, {.reproducible = true}, [=](const Plane& mesh) {
    return values(linear(normal<X, Replicate, Shard<1>>(mesh, Rectangle{1, k}, Key{1}),
                         normal<W, Replicate, Shard<1>>(mesh, Rectangle{n, k}, Key{2}),
                         normal<W, Replicate, Replicate>(mesh, Shape<dyn>{n}, Key{3})));
  });
  CHECK(same_bits(row, {all.begin(), all.begin() + n}));
}

TEST_CASE("a product and its gradients have the same bits on any mesh, and with any other rows") {
  for (const Index k : {0, 5, 64, 333, 896, 2500}) check_linear<float, float>(5, 37, k);
  check_linear<float, float>(300, 70, 450);
  check_linear<float, bf16>(19, 45, 3301);
  check_linear<bf16, bf16>(3, 64, 384);
  check_linear<double, double>(7, 9, 1100);
}

TEST_CASE("a contraction over two split dimensions, and products into any placements") {
  same_on_any_mesh([](const Plane& mesh) {
    const auto x = normal<float, Shard<1>, Shard<2>>(mesh, Cuboid{3, 5, 150}, Key{1});
    const auto w = normal<f16, Shard<1>, Shard<2>>(mesh, Cuboid{40, 5, 150}, Key{2});
    const auto a = normal<float, Shard<1>, Shard<0>>(mesh, Rectangle{11, 130}, Key{3}).requires_grad();
    const auto b = normal<float, Shard<0>, Shard<1>>(mesh, Rectangle{130, 130}, Key{4}).requires_grad();
    const auto batches = normal<float, Shard<2>, Shard<0>>(mesh, Cuboid{4, 130, 3}, Key{5}).requires_grad();
    const auto c = matmul_to<Shard<0>, Shard<1>>(a, b);
    const auto d = matmul_to<Shard<1>, Partial<>>(linear_to<Partial<>, Shard<1>>(c, b), batches);
    backward(sum(d));
    return values(linear<2>(x, w), c, d, a.grad(), b.grad(), batches.grad());
  });
}

TEST_CASE("a Partial sum is finished before anything linear is done to it") {
  same_on_any_mesh([](const Plane& mesh) {
    const auto x = normal<float, Shard<0>, Shard<1>>(mesh, Cuboid{9, 200, 6}, Key{1});
    const auto total = sum<0>(sum<0>(x)) * 0.3F + zeros<float, Partial<>, Partial<>>(mesh, Shape<dyn>{6}) - mean(x);
    const auto complex = to_vector(sum<1>(cast<std::complex<double>>(x) * std::complex(0.1, 0.7)));
    Results all =
        values(reshape<Partial<>, Partial<>>(total, Rectangle{2, 3}) / 7.0F, sum(x) * INFINITY, max<1>(x * 0.0F));
    for (const auto& z : complex) all.insert(all.end(), {z.real(), z.imag()});
    return all;
  });
}

using Terms = std::function<float(Index i, Index j)>;

float noise(Index i, Index j) { return float(reference::scrambled(i, j, 1 << 24) - (1 << 23)) / 1234567; }

// Of x [rows, k]: its sums along k, its products with w [rows, k] along k, and, from the transposes, the same sums as
// gradients over a batch.
Results sums_along(const Plane& mesh, Index rows, Index k, const Terms& term) {
  const auto x = tabulate<Replicate, Shard<1>>(mesh, Rectangle{rows, k}, term);
  const auto w =
      tabulate<Replicate, Shard<1>>(mesh, Rectangle{rows, k}, [](Index i, Index j) { return noise(i + 99, j / 2); });
  const auto weight = zeros<float, Replicate, Replicate>(mesh, Rectangle{rows, rows}).requires_grad();
  const auto bias = zeros<float, Replicate, Replicate>(mesh, Shape<dyn>{rows}).requires_grad();
  backward(linear(transpose<0, 1>(w), weight, bias), transpose<0, 1>(x));
  return values(sum<1>(x), bias.grad(), linear(x, w), weight.grad());
}

// The default's kernel for few rows has a chain of its own in each lane, so products are compared with many rows.
TEST_CASE("sums are at least as accurate as by default, with outliers and cancellation") {
  constexpr Index rows = 50, k = 5000;
  const Terms cases[] = {
      noise,
      [](Index i, Index j) { return std::abs(noise(i, j)); },
      [](Index i, Index j) { return noise(i, j) * (j % 997 == i ? 1e6F : 1); },
      [](Index i, Index j) { return noise(i, j) + noise(i + 50, j / 2) * (j % 2 == 0 ? 1e4F : -1e4F); },
      [](Index i, Index j) { return std::ldexp(noise(i, j), int(j % 101) - 110); },
  };
  for (const Terms& term : cases) {
    Results exact(2 * rows * (1 + rows));
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < k; ++j) {
        const double x = term(i, j);
        for (const Index copy : {0, 1}) {
          item(exact, copy * rows + i) += x;
          for (Index c = 0; c < rows; ++c) item(exact, (2 + copy * rows + i) * rows + c) += x * noise(c + 99, j / 2);
        }
      }
    }
    const auto compute = [&](const Plane& mesh) { return sums_along(mesh, rows, k, term); };
    const Results ours = result_on({1, 3}, {.reproducible = true}, compute), usual = result_on({1, 3}, {}, compute);
    const Index ends[] = {0, rows, 2 * rows, (2 + rows) * rows, std::ssize(exact)};
    for (int kind = 0; kind < 4; ++kind) {
      const auto error = [&](const Results& found) {
        double squares = 0;
        for (Index i = ends[kind]; i < ends[kind + 1]; ++i) squares += std::pow(item(found, i) - item(exact, i), 2);
        return std::sqrt(squares);
      };
      CAPTURE(&term - cases);
      CAPTURE(kind);
      CHECK(error(ours) <= error(usual));
    }
  }
}

TEST_CASE("infinities and NaN come out where they do in double") {
  const Terms term = [](Index i, Index j) {
    if (j == 7) return i == 1 || i == 3 ? INFINITY : (i == 2 ? -INFINITY : (i == 4 ? NAN : 1));
    return i == 3 && j == 290 ? -INFINITY : noise(i, j);
  };
  const Results found = same_on_any_mesh([&](const Plane& mesh) { return sums_along(mesh, 5, 300, term); });
  for (const Index first : {0, 5})
    CHECK(same_bits({found.begin() + first + 1, found.begin() + first + 5}, {INFINITY, -INFINITY, NAN, NAN}));
  for (Index i = 0; i < 50; ++i) {
    double expected = 0;
    for (Index j = 0; j < 300; ++j) expected += double{term(i % 25 / 5, j)} * noise(i % 5 + 99, j / 2);
    const double got = item(found, 10 + i);
    CHECK((std::isfinite(expected) ? std::abs(got - expected) < 1e-3 : same_bits({got}, {expected})));
  }
}

TEST_CASE("a sum is exact where a float or a double could not hold its steps") {
  const Results found = same_on_any_mesh([](const Plane& mesh) {
    const auto huge = tabulate<Shard<0>, Shard<0>>(
        mesh, Shape<dyn>{101}, [](Index i) { return i == 100 ? 0x1p1000 : (i < 50 ? 0x1p1023 : -0x1p1023); });
    const auto tiny = tabulate<Shard<0>, Shard<0>>(mesh, Shape<dyn>{100}, [](Index /*i*/) { return 0x1p-1074; });
    const auto spread = tabulate<Shard<0>, Shard<0>>(
        mesh, Shape<dyn>{40000}, [](Index i) { return i % 39999 == 0 ? (i == 0 ? 1e15F : -1e15F) : 0.25F; });
    return values(sum(huge), sum(tiny), sum(spread));
  });
  CHECK(found == Results{0x1p1000, 100 * 0x1p-1074, 39998 * 0.25});
}

}  // namespace
