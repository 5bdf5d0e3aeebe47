// In reproducible mode, a sequence's results depend neither on the rest of the batch nor on how it is read.
#include <doctest/doctest.h>

#include <typeshard/transformer.hpp>
#include <vector>

#include "reproducible/cases.hpp"

namespace {

using namespace reproduced;

constexpr Index hidden = 40, length = 230;

using Rows = Tensor<float, Cuboid, Plane, Replicate, Replicate>;

struct Block {
  SelfAttention<float, dyn, Plane, tp> attention;
  SwiGluMlp<float, dyn, dyn, Plane, tp> mlp;
  RmsNorm<float, dyn, Plane> norm;

  Block(const Plane& mesh, Index window)
      : attention(mesh,
                  {.hidden = hidden, .heads = 6, .kv_heads = 3, .head_dim = 20, .scores = {.window_left = window}},
                  Key{1}),
        mlp(mesh, Rectangle{hidden, 150}, Key{2}),
        norm(mesh, Shape<dyn>{hidden}, 1e-5) {}

  // Token i of each row is number `token(row, i)` of the sequence, or, if that is negative, of another.
  template <class Keys, class Token>
  Results operator()(Index rows, Index tokens, Keys&& keys, const Token& token) const {
    const Plane mesh = norm.weight.mesh();
    const Rows x = tabulate<Replicate, Replicate>(mesh, Cuboid{rows, tokens, hidden}, [&](Index row, Index i, Index j) {
      return float(reference::scrambled(token(row, i) + 1000, j, 2000) - 1000) / 300;
    });
    const auto positions = tabulate<Replicate, Replicate>(
        mesh, Rectangle{rows, tokens}, [&](Index row, Index i) { return std::max<Index>(token(row, i), 0); });
    const Results all = values(log_softmax<-1>(mlp(norm(x + attention(x, rope_rotation(positions, 20), keys)))));
    Results own;
    for (Index i = 0; i < rows * tokens; ++i) {
      if (token(i / tokens, i % tokens) >= 0)
        own.insert(own.end(), all.begin() + i * hidden, all.begin() + (i + 1) * hidden);
    }
    return own;
  }
};

Results in_training(const Plane& mesh, Index window) {
  const Block block(mesh, window);
  block.attention.query.weight.requires_grad();
  return block(1, length, AttentionMask(mesh), [](Index /*row*/, Index i) { return i; });
}

// The sizes of the chunks repeat.
template <class Read>
Results in_chunks(const std::vector<Index>& sizes, const Read& read) {
  Results all;
  for (Index first = 0, chunk = 0; first < length; ++chunk) {
    const Index count = std::min(item(sizes, chunk % std::ssize(sizes)), length - first);
    const Results part = read(std::exchange(first, first + count), count);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

TEST_CASE("a token has the same bits in training, in any chunk of a prompt, and decoded, through either cache") {
  for (const Index window : {-1, 110}) {
    CAPTURE(window);
    const Results expected = same_on_any_mesh([=](const Plane& mesh) { return in_training(mesh, window); });
    for (const std::vector<Index>& sizes : {std::vector<Index>{1}, {100, 1, 7, 33}}) {
      CHECK(same_bits(expected, result_on({1, 2}, {.reproducible = true}, [&](const Plane& mesh) {
                        const Block block(mesh, window);
                        auto cache = block.attention.make_cache<float>(1, length);
                        return in_chunks(sizes, [&](Index first, Index count) {
                          return block(1, count, cache, [=](Index /*row*/, Index i) { return first + i; });
                        });
                      })));
      CHECK(same_bits(expected, result_on({1, 2}, {.reproducible = true}, [&](const Plane& mesh) {
                        const Block block(mesh, window);
                        auto cache = block.attention.make_paged_cache<float>();
                        const Index other = cache.add_sequence(), own = cache.add_sequence();
                        return in_chunks(sizes, [&](Index first, Index count) {
                          cache.schedule({{other, 2}, {own, count}});
                          return block(1, 2 + count, cache.layer(0),
                                       [=](Index /*row*/, Index i) { return i < 2 ? -1 : first + i - 2; });
                        });
                      })));
    }
  }
}

TEST_CASE("a sequence has the same bits beside others, after padding, and packed between other documents") {
  for (const Index window : {-1, 110}) {
    const Results expected =
        result_on({1, 1}, {.reproducible = true}, [=](const Plane& mesh) { return in_training(mesh, window); });
    for (const Index before : {0, 3, 45, 101}) {
      for (const bool is_packed : {false, true}) {
        CAPTURE(before);
        CAPTURE(is_packed);
        CHECK(same_bits(expected, result_on({1, 3}, {.reproducible = true}, [=](const Plane& mesh) {
                          const Index tokens = before + length + 9;
                          const auto token = [=](Index row, Index i) {
                            return row == 1 && i >= before && i < before + length ? i - before : -1 - i;
                          };
                          MaskOptions lists;
                          for (Index i = 0; i < 2 * tokens; ++i) {
                            const Index own = token(i / tokens, i % tokens);
                            if (is_packed) lists.position_ids.push_back(own >= 0 ? own : i % 5);
                            if (!is_packed) lists.attention_mask.push_back(own >= 0 || i < tokens ? 1 : 0);
                          }
                          return Block(mesh, window)(2, tokens, AttentionMask(mesh, Rectangle{2, tokens}, lists),
                                                     token);
                        })));
      }
    }
  }
}

TEST_CASE("attention with a bias, sinks and dropout, on split tokens and groups") {
  same_on_any_mesh([](const Plane& mesh) {
    const auto q = normal<float, Shard<1>, Shard<3>>(mesh, Shape<dyn, dyn, dyn, dyn, dyn>{2, 110, 2, 3, 8}, Key{1})
                       .requires_grad();
    const auto k =
        normal<float, Shard<1>, Replicate>(mesh, Shape<dyn, dyn, dyn, dyn>{2, 110, 2, 8}, Key{2}).requires_grad();
    const auto bias =
        normal<float, Shard<0>, Replicate>(mesh, Shape<dyn, 1, dyn, dyn>{110, 3, 110}, Key{3}).requires_grad();
    const auto sinks = normal<float, Replicate, Shard<1>>(mesh, Rectangle{2, 3}, Key{4}).requires_grad();
    const auto y = ring_attention(
        q, k, k, AttentionMask(mesh).with_bias(bias).with_sinks(sinks).with_dropout(0.1, Key{5}), {.softcap = 9});
    backward(sum(y * y));
    return values(y, q.grad(), k.grad(), bias.grad(), sinks.grad());
  });
}

}  // namespace
