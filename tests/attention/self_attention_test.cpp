// The self-attention layer against plain loops, on rank counts that its heads do not divide.
#include <cmath>
#include <cstddef>
#include <vector>

#include "support/gradients.hpp"
#include "typeshard/train.hpp"
#include "typeshard/transformer.hpp"

namespace {

using namespace typeshard;
using support::Cube, support::dp, support::tp, support::R, support::S0, support::S1;
using support::Dense, support::Values;

using Layer = SelfAttention<float, dyn, Cube, tp>;
using Whole = Tensor<float, Shape<dyn, dyn, dyn>, Cube, S0, R, R>;
using Split = Tensor<float, Shape<dyn, dyn, dyn>, Cube, S0, S1, S1>;

constexpr Index batch = 3, tokens = 5, hidden = 7, head_dim = 4;
constexpr double eps = 0.01;

SelfAttentionOptions options_for(Index heads, Index kv_heads, bool has_extras) {
  return {hidden, heads, kv_heads, head_dim, has_extras, has_extras, has_extras, eps};
}

// The input, then the parameters in the order of `each_parameter`. Those that the layer lacks are empty.
using Inputs = std::vector<Values>;
enum Input : std::size_t { input, wq, bq, wk, bk, wv, bv, wo, bo, query_norm, key_norm };

void each_parameter(const Layer& layer, auto visit) {
  visit(layer.query.weight), visit(layer.query.bias), visit(layer.key.weight), visit(layer.key.bias);
  visit(layer.value.weight), visit(layer.value.bias), visit(layer.output.weight), visit(layer.output.bias);
  visit(layer.query_norm.weight), visit(layer.key_norm.weight);
}

Values affine(const double* x, std::size_t length, const Values& w, const Values& bias, std::size_t first,
              std::size_t count) {
  Values y(count);
  for (std::size_t i = 0; i < count; ++i) {
    y[i] = bias.empty() ? 0 : bias[first + i];
    for (std::size_t j = 0; j < length; ++j) y[i] += w[(first + i) * length + j] * x[j];
  }
  return y;
}

Values normed_and_turned(Values head, const Values& norm, std::size_t position) {
  double squares = 0;
  for (const double value : head) squares += value * value;
  for (std::size_t i = 0; i < norm.size(); ++i) head[i] *= norm[i] / std::sqrt(squares / head_dim + eps);
  for (std::size_t i = 0, half = head_dim / 2; i < half; ++i) {
    const double angle = double(position) * std::pow(10000.0, -double(i) / double(half));
    const double first = head[i], second = head[i + half];
    head[i] = first * std::cos(angle) - second * std::sin(angle);
    head[i + half] = second * std::cos(angle) + first * std::sin(angle);
  }
  return head;
}

Values unsharded(const Inputs& in) {
  const std::size_t heads = in[wq].size() / (head_dim * hidden), group = in[wq].size() / in[wk].size();
  Values y;
  for (std::size_t row = 0; row < batch * tokens; ++row) {
    const auto head_of = [&](std::size_t at, Input weight, std::size_t head) {
      return affine(&in[input][at * hidden], hidden, in[weight], in[weight + 1], head * head_dim, head_dim);
    };
    Values mixed(heads * head_dim);
    for (std::size_t head = 0; head < heads; ++head) {
      const Values q = normed_and_turned(head_of(row, wq, head), in[query_norm], row % tokens);
      double total = 0;
      for (std::size_t other = row - row % tokens; other <= row; ++other) {
        const Values k = normed_and_turned(head_of(other, wk, head / group), in[key_norm], other % tokens);
        const Values v = head_of(other, wv, head / group);
        const double weight = std::exp(affine(q.data(), head_dim, k, {}, 0, 1)[0] / std::sqrt(double{head_dim}));
        for (std::size_t i = 0; i < head_dim; ++i) mixed[head * head_dim + i] += weight * v[i];
        total += weight;
      }
      for (std::size_t i = 0; i < head_dim; ++i) mixed[head * head_dim + i] /= total;
    }
    for (const double value : affine(mixed.data(), mixed.size(), in[wo], in[bo], 0, hidden)) y.push_back(value);
  }
  return y;
}

// Gives the layer's parameters values, and returns them after an input's.
Inputs fill(const Layer& layer) {
  Inputs inputs{support::smooth({batch, tokens, hidden}, 0).values};
  each_parameter(layer, [&]<class X>(const X& x) {
    if (!x.has_value()) return void(inputs.emplace_back());
    const Dense values = support::smooth(support::shape_of(array_of(x)->layout), std::ssize(inputs));
    redistribute_into(x, support::place<X>(layer.view(), values));
    inputs.push_back(values.values);
  });
  return inputs;
}

auto rotation_from(const Cube& mesh, Index first, Index count) {
  return rope_rotation(tabulate<R, R, R>(mesh, Shape<dyn>{count}, [=](Index i) { return first + i; }), head_dim);
}

// Along one direction, which is as telling as along all and far quicker.
void expect_gradient(const Values& gradient, Inputs inputs, std::size_t k, const Dense& weights) {
  const Dense direction = support::smooth({std::ssize(gradient)}, 50);
  const auto loss_after = [&](double step) {
    for (std::size_t i = 0; i < gradient.size(); ++i) inputs[k][i] += step * direction.values[i];
    return support::dot({weights.shape, unsharded(inputs)}, weights);
  };
  const double above = loss_after(1e-5);
  const double slope = (above - loss_after(-2e-5)) / 2e-5;
  CHECK(support::dot({direction.shape, gradient}, direction) == doctest::Approx(slope).epsilon(2e-3));
}

void check_training(const Cube& mesh, const SelfAttentionOptions& options, bool with_fsdp) {
  const Layer layer(mesh, options);
  const Inputs inputs = fill(layer);
  if (with_fsdp) fully_shard<dp>(layer);
  Parameters(layer).requires_grad();
  const auto x = support::place<Split>(mesh, {{batch, tokens, hidden}, inputs[input]}).requires_grad();
  const CausalMask mask(mesh, balanced_order(tokens, 1));
  const Split y = [&] {
    const Gathered use(layer);
    CHECK(layer.is_fused() == !with_fsdp);
    return layer(x, rotation_from(mesh, 0, tokens), mask);
  }();
  support::expect_close(support::values_of(y), unsharded(inputs), 1e-5);
  const Dense weights = support::weighted_backward(y);
  expect_gradient(support::values_of(x.grad()), inputs, input, weights);
  std::size_t k = input;
  each_parameter(layer, [&](const auto& w) {
    if (++k; w.has_value()) expect_gradient(support::values_of(gather_grad(w)), inputs, k, weights);
  });
}

TEST_CASE("cross-attention to the whole sequence gives its last tokens' rows, and a mask hides padding") {
  for (const support::Sizes& sizes : {support::Sizes{1, 1, 1}, {2, 1, 3}, {1, 2, 2}}) {
    support::on_mesh<Cube>(sizes, [](Cube mesh) {
      SelfAttentionOptions options = options_for(4, 2, true);
      const Layer causal(mesh, options);
      options.scores.causal = false;
      const Layer layer(mesh, options);
      const Dense all{{batch, tokens, hidden}, fill(layer)[input]};
      const auto x = support::place<Split>(mesh, all);
      const AttentionMask mask(mesh, Shape<batch, tokens>{}, {.lengths = {5, 2, 0}});
      const Dense whole{all.shape, support::values_of(layer(x, NoRotation{}, mask))};
      const Split last = layer.cross_attention(support::place<Split>(mesh, slice(all, 1, 2, 3)), x, mask);
      support::expect_close(support::values_of(last), slice(whole, 1, 2, 3).values, 1e-5);
      CHECK(support::mentions(support::error_of([&] { causal.cross_attention(x, x, mask); }), "causal = false"));
      CHECK(slice(slice(whole, 0, 2, 1), 1, 4, 1).values == support::values_of(layer.output.bias));
    });
  }
}

}  // namespace

TEST_CASE("self-attention has the unsharded values and gradients, whatever its heads and ranks") {
  for (const support::Sizes& sizes : {support::Sizes{1, 1, 1}, {1, 1, 2}, {1, 1, 3}, {2, 1, 2}, {1, 2, 2}, {1, 1, 6}}) {
    support::on_mesh_and_view<Cube>(sizes, [](const Cube& mesh) {
      check_training(mesh, options_for(9, 3, true), false);
      check_training(mesh, options_for(5, 1, true), mesh.size(dp{}) > 1);
      check_training(mesh, options_for(2, 2, false), false);
    });
  }
}

TEST_CASE("decoding from a cache gives the same values, by one all-reduce a call") {
  for (const Index ranks : {1, 2, 4, 5, 6}) {
    support::on_mesh_and_view<Cube>({1, 1, ranks}, [](const Cube& mesh) {
      const Layer layer(mesh, options_for(6, 2, true));
      const Inputs inputs = fill(layer);
      const auto x = support::place<Whole>(mesh, {{batch, tokens, hidden}, inputs[input]});
      auto cache = layer.make_cache<float, On<dp, S0>>(batch, tokens);
      const auto next = [&](Index count) {
        const auto rotation = rotation_from(mesh, cache.length(), count);
        const Index before = mesh.traffic().collectives;
        Whole y = layer(slice<1>(x, cache.length(), count), rotation, cache);
        CHECK(mesh.traffic().collectives - before == (mesh.size() > 1 ? 1 : 0));
        return y;
      };
      auto paged = layer.make_paged_cache<float>();
      paged.schedule({{paged.add_sequence(), tokens}});
      const auto alone = support::place<Tensor<float, Shape<dyn, dyn, dyn>, Cube, R, R, R>>(
          mesh, slice(Dense{{batch, tokens, hidden}, inputs[input]}, 0, 0, 1));
      support::expect_close(support::values_of(layer(alone, rotation_from(mesh, 0, tokens), paged.layer(0))),
                            slice(Dense{{batch, tokens, hidden}, unsharded(inputs)}, 0, 0, 1).values, 1e-5);
      const Whole first = next(3), second = next(1), third = next(1);
      support::expect_close(support::values_of(concat<1>(first, second, third)), unsharded(inputs), 1e-5);
      support::expect_close(support::values_of(layer(x, rotation_from(mesh, 0, tokens))), unsharded(inputs), 1e-5);
    });
  }
}

TEST_CASE("with KV heads replicated, sequence parallelism still takes one gather and one scatter each way") {
  support::on_mesh<Cube>({1, 1, 4}, [](const Cube& mesh) {
    const Layer layer(mesh, options_for(4, 2, false), Key{1});
    REQUIRE(layer.view().size(group_axis{}) == 2);
    const auto x = support::place<Split>(mesh, support::smooth({batch, 8, hidden}, 0)).requires_grad();
    const auto rotation = rotation_from(mesh, 0, 8);
    support::Expect expect(mesh);
    const Split y = layer(x, rotation, CausalMask(mesh, balanced_order(8, 1)));
    const Traffic each_way{2, batch * 6 * hidden * 4 * 2};
    expect.spent(each_way);
    support::weighted_backward(y);
    expect.spent(each_way);
  });
}

TEST_CASE("4 KV heads on 8 ranks lie whole, each on two of them") {
  support::on_mesh<Cube>({1, 1, 8}, [](const Cube& mesh) {
    const Layer layer(mesh, {.hidden = 2, .heads = 8, .kv_heads = 4, .head_dim = 128});
    CHECK(layer.key.weight.local().shape().to_array() == std::array<Index, 3>{1, 128, 2});
    CHECK(layer.key.weight.offset<0>() == mesh.rank() / 2);
    CHECK(layer.query.weight.offset<1>() == mesh.rank() % 2);
  });
  // 9 heads with 3 KV heads, and then a single KV head.
  static_assert(detail::kv_replicas(2, 3, 3) == 1 && detail::kv_replicas(4, 3, 3) == 1 &&
                detail::kv_replicas(5, 3, 3) == 1);
  static_assert(detail::kv_replicas(6, 3, 3) == 2 && detail::kv_replicas(9, 3, 3) == 3 &&
                detail::kv_replicas(3, 1, 5) == 3);
}

TEST_CASE("heads and the order of tokens follow an axis's rule") {
  support::on_mesh<Cube>({1, 1, 2}, [](const Cube& mesh) {
    const auto heads_on = [](const Cube& view, Index heads, Index kv_heads) {
      return Layer(view, options_for(heads, kv_heads, false)).query.weight.local().size() / (head_dim * hidden);
    };
    const Cube view = with_split<tp>(mesh, Shares{1, 2});
    CHECK(heads_on(view, 6, 3) == 2 + 2 * mesh.rank());
    CHECK(heads_on(view, 6, 1) == 2 + 2 * mesh.rank());
    CHECK(heads_on(with_split<tp>(mesh, MultipleOf{2 * head_dim}), 6, 6) == 4 - 2 * mesh.rank());
    CHECK(balanced_order<tp>(6, view) == std::vector<Index>{0, 5, 1, 2, 3, 4});
  });
}

TEST_CASE("a random layer is the same on any mesh, and training keeps Q, K and V fused") {
  support::on_mesh<Cube>({1, 1, 4}, [](const Cube& mesh) {
    const Layer layer(mesh, options_for(6, 2, false), Key{3});
    const auto expected = normal<float, R, R, R>(mesh, Shape<6 * head_dim, hidden>{}, Key{3}.fold(0),
                                                 std::sqrt(2.0 / (6 * head_dim + hidden)));
    CHECK(to_vector(layer.query.weight) == to_vector(expected));
    Sgd optimizer(mesh, layer, {.learning_rate = 0.1});
    support::weighted_backward(layer(support::place<Whole>(mesh, support::smooth({batch, tokens, hidden}, 0))));
    optimizer.step();
    CHECK(to_vector(layer.query.weight) != to_vector(expected));
    CHECK(layer.is_fused());
  });
}

TEST_CASE("an attention layer refuses sizes and inputs that do not fit") {
  support::on_mesh<Cube>({1, 1, 2}, [](const Cube& mesh) {
    support::Expect expect(mesh);
    CHECK(support::mentions(support::error_of([&] { return Layer(mesh, options_for(9, 2, false)); }), "kv_heads 2"));
    const Layer layer(mesh, options_for(2, 2, false));
    const auto wide = support::place<Whole>(mesh, support::smooth({1, 2, hidden + 1}, 0));
    expect.refusal([&] { layer(wide); }, {"extents differ", "SelfAttention"});
  });
}
