// Training in reproducible mode, and what the mode refuses.
#include <doctest/doctest.h>

#include <string>
#include <typeshard/dry_run.hpp>
#include <typeshard/train.hpp>

#include "reproducible/cases.hpp"
#include "support/log_sum_exp.hpp"

namespace {

using namespace reproduced;

// The weight is used twice, once through a cast and a reshape.
Results trained(const Plane& mesh, Index micro_batches) {
  constexpr Index rows = 600;
  const auto w = normal<float, Replicate, Shard<0>>(mesh, Rectangle{20, 20}, Key{1}).requires_grad();
  const auto scale = normal<float, Replicate, Replicate>(mesh, Shape<1, dyn>{20}, Key{2}).requires_grad();
  Parameters list;
  list.add("w", w);
  list.add("scale", scale);
  AdamW optimizer(mesh, list);
  Results norms;
  for (int step = 0; step < 2; ++step) {
    accumulate_grad(mesh, [&] {
      for (Index part = 0; part < micro_batches; ++part) {
        const Index first = rows * part / micro_batches, count = rows * (part + 1) / micro_batches - first;
        const auto x = tabulate<Shard<0>, Replicate>(mesh, Rectangle{count, 20}, [=](Index i, Index j) {
          return float(reference::scrambled(first + i, j, 999)) / 777;
        });
        const auto targets =
            tabulate<Shard<0>, Replicate>(mesh, Shape<dyn>{count}, [=](Index i) { return (first + i) % 20; });
        const auto hidden = redistribute<tp, Replicate>(linear(x * scale, w));
        const auto again = reshape<Replicate, Shard<0>>(cast<bf16>(w), Shape<dyn, 1, dyn>{20, 20});
        backward(cross_entropy(linear<2>(unsqueeze<1>(tanh(hidden)), again), targets), double(count) / rows);
      }
    });
    norms.push_back(optimizer.step({.max_norm = 0.1}).grad_norm);
    optimizer.zero_grad();
  }
  Results all = values(w, scale);
  all.insert(all.end(), norms.begin(), norms.end());
  return all;
}

TEST_CASE("weights and the gradients' norm depend neither on the mesh nor on the micro-batches") {
  const Results whole = same_on_any_mesh([](const Plane& mesh) { return trained(mesh, 1); });
  for (const Index parts : {2, 7, 600}) {
    CHECK(same_bits(
        whole, result_on({2, 1}, {.reproducible = true}, [=](const Plane& mesh) { return trained(mesh, parts); })));
  }
  const Results usual = result_on({1, 1}, {}, [](const Plane& mesh) { return trained(mesh, 1); });
  CHECK(whole.back() == doctest::Approx(usual.back()).epsilon(1e-2));
}

TEST_CASE("a micro-batch of one row continues the others' sum") {
  const auto gradient = [](const Plane& mesh, const std::vector<Index>& parts) {
    const auto gain = normal<float, Replicate, Replicate>(mesh, Shape<dyn>{64}, Key{1}).requires_grad();
    accumulate_grad(mesh, [&] {
      for (Index first = 0; const Index rows : parts) {
        const auto x = tabulate<Shard<0>, Replicate>(mesh, Rectangle{rows, 64}, [=](Index i, Index j) {
          return float(reference::scrambled(first + i, j, 999)) / 777;
        });
        backward(sum(rms_norm(x, gain, 1e-5)));
        first += rows;
      }
    });
    return values(gain.grad());
  };
  CHECK(same_bits(same_on_any_mesh([&](const Plane& mesh) { return gradient(mesh, {2, 1, 2, 1}); }),
                  result_on({1, 1}, {.reproducible = true}, [&](const Plane& mesh) { return gradient(mesh, {6}); })));
}

TEST_CASE("micro-batches may use one weight in different ways") {
  const auto gradient = [](const Plane& mesh) {
    const auto w = ones<float, Replicate, Replicate>(mesh, Cuboid{4, 3, 2}).requires_grad();
    const auto numbered = [&](auto shape) {
      return tabulate<Shard<0>, Replicate>(mesh, shape, [](auto... i) { return float((i + ...)); });
    };
    accumulate_grad(mesh, [&] {
      backward(sum(linear<1>(numbered(Rectangle{5, 2}), w)));
      backward(sum(linear<2>(numbered(Cuboid{5, 3, 2}), w)));
      const auto table = reshape<Replicate, Replicate>(w, Rectangle{4, 6});
      backward(sum(embedding(table, arange<Index, Shard<0>, Replicate>(mesh, 3))));
      backward(sum(linear(numbered(Rectangle{5, 6}), reshape<Replicate, Replicate>(w, Rectangle{4, 6}))));
    });
    return values(w.grad());
  };
  CHECK(same_on_any_mesh(gradient) == result_on({1, 1}, {}, gradient));
}

TEST_CASE("slice_scatter along a split dimension has a gradient") {
  const auto gradient = [](const Plane& mesh) {
    const auto source = normal<float, Replicate, Replicate>(mesh, Rectangle{4, 3}, Key{1}).requires_grad();
    const auto x = normal<float, Shard<0>, Shard<1>>(mesh, Rectangle{9, 3}, Key{2});
    backward(sum(slice_scatter<0>(x, source, 2) * x));
    return values(source.grad());
  };
  CHECK(same_on_any_mesh(gradient) == result_on({1, 1}, {}, gradient));
}

struct pair_of_ranks : Axis<"pair", 2> {};

template <bool IsChecked>
struct RowSums {
  static constexpr Signature signature{"rk->r", Linearity::each, Dropped::summed};
  static constexpr bool run_check = IsChecked;
  static void kernel(auto y, auto x) {
    for (Index r = 0; r < y.size(); ++r) {
      for (Index k = 0; k < x.template extent<1>(); ++k) y(r) += x(r, k);
    }
  }
};

TEST_CASE("a kernel is not given a piece's static extents for a whole operand") {
  const auto total = [](auto operation) {
    const auto body = [&](auto mesh) {
      CHECK(item(sum(apply_op(operation, ones<float, Shard<1>>(mesh, Shape<4, 8>{})))) == 32);
    };
    launch<Mesh<Cpu, pair_of_ranks>>({2}, body, {.reproducible = true});
  };
  total(RowSums<true>{});
  CHECK(mentions(error_of([&] { total(RowSums<false>{}); }), "refuses a kernel that needs the static extents"));
}

TEST_CASE("a user's operation gets whole operands") {
  same_on_any_mesh([](const Plane& mesh) {
    const auto x = normal<float, Shard<0>, Shard<1>>(mesh, Rectangle{5, 300}, Key{1}).requires_grad();
    const auto y = apply_op(LogSumExp{}, x);
    backward(sum(y * y));
    return values(y, x.grad());
  });
}

template <class Action>
void check_refused(const std::string& what, const Action& action) {
  const std::string error = error_of([&] { launch<Line>({2}, action, {.reproducible = true}); });
  CHECK_MESSAGE(mentions(error, "reproducible mode refuses " + what), what, ": ", error);
}

TEST_CASE("what would depend on the mesh is refused by name") {
  const auto split = [](const Line& mesh) { return normal<float, Shard<0>>(mesh, Rectangle{4, 4}, Key{1}); };
  const std::string terms = "the terms of a floating Partial<Sum>";
  check_refused(terms, [&](const Line& mesh) { sum(split(mesh)).local(); });
  check_refused(terms, [&](const Line& mesh) { to_local(sum<0>(split(mesh))); });
  check_refused(terms, [&](const Line& mesh) { from_local<Partial<>>(mesh, Rectangle{2, 4}, to_local(split(mesh))); });
  check_refused("a MemoryBudget", [&](const Line& mesh) { matmul_to<Shard<0>>(split(mesh), split(mesh), 1 << 20); });
  check_refused("the gradient of a halo", [&](const Line& mesh) {
    const auto wide = with_halo<0>(split(mesh).requires_grad(), 1, 1, Boundary::zero);
    backward(sum(from_local<Shard<0>>(mesh, Rectangle{8, 4}, wide)));
  });
  check_refused("a gradient that ranks add up", [&](const Line& mesh) {
    const auto w = normal<float, Replicate>(mesh, Rectangle{4, 4}, Key{2}).requires_grad();
    backward(sum(from_local<Shard<0>>(mesh, Rectangle{4, 4}, linear(to_local(split(mesh)), to_local(w)))));
  });
  CHECK(mentions(error_of([] { launch<Line>({1}, [](const Line&) {}, {.bf16_products = true, .reproducible = true}); }),
                 "refuses bf16_products"));
  CHECK(mentions(error_of([] { launch<Mesh<Dry, tp>>({1}, [](const auto&) {}, {.reproducible = true}); }),
                 "on a Cpu mesh only"));
}

}  // namespace
