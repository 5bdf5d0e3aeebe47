// Tests padding, documents, windows and unequal lengths, with a bias, soft-capping, sinks and dropout.
#include <vector>

#include "attention/reference.hpp"
#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;

// The axes split the batch, the tokens and the KV heads.
using Q = Queries<S0, S1, S2>;
using K = Keys<S0, S1, S2>;
using WholeBias = Tensor<float, Five, Cube, R, R, R>;
using KeyBias = Tensor<float, Shape<dyn, 1, dyn>, Cube, R, R, S0>;
using Sinks = Tensor<float, Shape<dyn, dyn>, Cube, R, R, R>;

static_assert(!allowed<op::ring_attention, Q, K, K, Places<R>, Tensor<float, Shape<dyn>, Cube, R, S0, R>>);
static_assert(!allowed<op::ring_attention, Q, K, K, Places<R>, Tensor<float, Shape<dyn>, Cube, P, R, R>>);

static_assert(!allowed<op::ring_attention, Q, K, K, Places<R>, Sinks>);

const Sizes meshes[] = {{1, 1, 1}, {2, 1, 2}, {1, 3, 1}, {3, 2, 1}};

struct Masked {
  Index batch, queries, keys;
  AttentionOptions options{};
  MaskOptions mask{};
  // Where each sequence's documents begin, after the first.
  std::vector<Indices> starts{};

  // Of the tokens' places in their sequences.
  bool sees(Index sequence, Index query, Index key) const {
    query += keys - queries;
    const Index length = mask.lengths.empty() ? keys : item(mask.lengths, sequence);
    bool is_seen = mask.padding_side == PaddingSide::right ? key < length : key >= keys - length;
    is_seen = is_seen && (mask.attention_mask.empty() || item(mask.attention_mask, sequence * keys + key) == 1);
    for (const Index start : starts.empty() ? Indices{} : item(starts, sequence)) {
      is_seen = is_seen && (query >= start) == (key >= start);
    }
    return is_seen && (!options.causal || key <= query) &&
           (options.window_left < 0 || query - key <= options.window_left) &&
           (options.window_right < 0 || key - query <= options.window_right);
  }

  // Lays the tokens out for a ring of so many ranks.
  Masked ordered(Index ranks) const {
    Masked result = *this;
    if (queries == keys) result.mask.order = balanced_order(keys, ranks);
    for (const Indices& own : starts) {
      for (Index i = 0, position = 0; i < keys; ++i) {
        position = std::count(own.begin(), own.end(), i) > 0 ? 0 : position + 1;
        result.mask.position_ids.push_back(position);
      }
    }
    return result;
  }
  Index place_of(Index i) const { return mask.order.empty() ? i : item(mask.order, i); }

  ref::Attention reference(ref::ScoreTerms terms) const {
    terms.is_visible = [this](Index s, Index query, Index key) { return sees(s, place_of(query), place_of(key)); };
    terms.softcap = options.softcap;
    return {{batch, queries, 3, 2, 4, 3},
            {},
            ref::sample({batch, queries, 3, 2, 4}, 1) / ref::scalar(4),
            ref::sample({batch, keys, 3, 4}, 2),
            ref::sample({batch, keys, 3, 3}, 3),
            terms};
  }
};

// `with` adds terms to the mask.
template <class With>
void check(const Cube& mesh, const Masked& c, const ref::Attention& whole, With with) {
  const auto q = place<Q>(mesh, whole.q).requires_grad();
  const auto k = place<K>(mesh, whole.k).requires_grad(), v = place<K>(mesh, whole.v).requires_grad();
  const Q y = ring_attention(q, k, v, with(AttentionMask(mesh, Shape<dyn, dyn>{c.batch, c.keys}, c.mask)), c.options);
  expect_close(values_of(y), whole.y.values, 1e-5);
  backward(sum(y * place<Q>(mesh, whole.dy)));
  expect_close(values_of(q.grad()), whole.dq.values, 2e-5);
  expect_close(values_of(k.grad()), whole.dk.values, 2e-5);
  expect_close(values_of(v.grad()), whole.dv.values, 2e-5);
}

TEST_CASE("padding, documents, windows and unequal lengths, on any ring") {
  const Masked cases[] = {
      {3, 7, 7, {.causal = false}, {.lengths = {7, 0, 3}}},
      {2, 7, 7, {}, {.lengths = {2, 6}, .padding_side = PaddingSide::left}},
      {2, 4, 4, {.window_left = 2}, {.attention_mask = {1, 0, 1, 1, 0, 1, 1, 0}}},
      {2, 9, 9, {.softcap = 1.5}, {.lengths = {8, 9}}, {{1, 4}, {}}},
      {2, 2, 9, {.causal = false}, {.lengths = {5, 9}}},
      {1, 3, 8, {.window_left = 3}},
      {1, 6, 2},
      {2, 3, 0, {.causal = false}},
      // Several tiles each way, of which some are hidden.
      {1, 300, 300, {.window_left = 20}},
      {1, 200, 200, {.causal = false, .window_left = 0, .window_right = 9}},
      {2, 270, 270, {.causal = false}, {.lengths = {270, 200}}, {{100, 101, 140}, {180}}},
  };
  for (const Masked& given : cases) {
    for (const Sizes& sizes : meshes) {
      if (given.keys > 100 && sizes[0] > 1) continue;
      const Masked c = given.ordered(sizes[1]);
      const ref::Attention whole = c.reference({});
      on_mesh<Cube>(sizes, [&](Cube mesh) { check(mesh, c, whole, [](AttentionMask mask) { return mask; }); });
    }
  }
}

TEST_CASE("a bias and sinks get their gradients, also where they broadcast") {
  for (const Masked& c :
       {Masked{2, 5, 5, {.softcap = 2}, {.lengths = {0, 4}}}, Masked{1, 40, 110, {.causal = false}}}) {
    const Dense bias = smooth({c.batch, c.queries, 3, 2, c.keys}, 1), sinks = smooth({3, 2}, 2);
    const Dense by_key = smooth({3, 1, c.keys}, 3);
    const ref::Attention whole = c.reference({.bias = bias, .sinks = sinks});
    const ref::Attention shared = c.reference({.bias = bias * ref::scalar(0) + by_key});
    for (const Sizes& sizes : meshes) {
      on_mesh<Cube>(sizes, [&](Cube mesh) {
        const auto b = place<WholeBias>(mesh, bias).requires_grad();
        const auto s = place<Sinks>(mesh, sinks).requires_grad();
        check(mesh, c, whole, [&](const AttentionMask& mask) { return mask.with_bias(b).with_sinks(s); });
        expect_close(values_of(b.grad()), whole.d_bias.values, 2e-5);
        expect_close(values_of(s.grad()), whole.d_sinks.values, 2e-5);
        const auto small = place<KeyBias>(mesh, by_key).requires_grad();
        check(mesh, c, shared, [&](const AttentionMask& mask) { return mask.with_bias(small); });
        expect_close(values_of(small.grad()), sum(sum(sum(shared.d_bias, 3), 1), 0).values, 2e-5);
      });
    }
  }
}

TEST_CASE("dropout depends on the key and the tokens' places, and not on the mesh or their order") {
  static constexpr Index n = 19;
  for (const Sizes& sizes : meshes) {
    const Masked c = Masked{2, n, n, {}, {.lengths = {n, 11}}}.ordered(sizes[1]);
    on_mesh<Cube>(sizes, [&](Cube mesh) {
      // Equal scores and one-hot values show each probability's factor.
      const auto keys = place<Keys<R, R, R>>(
          mesh, ref::generate({2, n, 3, n}, [](const Indices& i) { return i[1] == i[3] ? double{n} : 0; }));
      const auto q = zeros<float, R, R, R>(mesh, Five{2, n, 3, 2, n});
      const auto drawn = [&](Key key) {
        return values_of(attention(q, keys, keys, AttentionMask(mesh).with_dropout(0.25, key), {.causal = false}));
      };
      const Dense in_order{{2, n, 3, 2, n}, drawn(Key{3})};
      CHECK(in_order.values != drawn(Key{4}));
      CHECK(mean(flatten(in_order < ref::scalar(0.5)), 0)[0] == doctest::Approx(0.25).epsilon(0.02));
      CHECK(max(flatten(in_order), 0)[0] == doctest::Approx(4.0 / 3));
      const Dense kept = ref::generate(in_order.shape, [&](const Indices& i) {
        return in_order.at({i[0], c.place_of(i[1]), i[2], i[3], c.place_of(i[4])});
      });
      check(mesh, c, c.reference({.kept = kept}),
            [](AttentionMask mask) { return mask = mask.with_dropout(0.25, Key{3}); });
    });
  }
}

TEST_CASE("a cache honours a window and soft-capping") {
  for (const AttentionOptions& options : {AttentionOptions{.window_left = 3}, {.window_left = 0, .softcap = 1}}) {
    const ref::Attention whole = Masked{2, 24, 24, options}.reference({});
    on_mesh<Cube>({1, 1, 2}, [&](Cube mesh) {
      KvCache<float, Cube, On<tp, S2>> cache(mesh, Four{2, 24, 3, 4}, 3);
      for (const Index count : {2, 5, 1, 15, 1}) {
        const auto part = [count, first = cache.length()](const Dense& x) { return slice(x, 1, first, count); };
        const auto y =
            attention(place<Queries<R, R, S2>>(mesh, part(whole.q)), place<Keys<R, R, S2>>(mesh, part(whole.k)),
                      place<Keys<R, R, S2>>(mesh, part(whole.v)), cache, options);
        expect_close(values_of(y), part(whole.y).values, 1e-5);
      }
    });
  }
}

TEST_CASE("masks and options that do not fit are refused by name") {
  on_mesh<Cube>({1, 1, 1}, [](Cube mesh) {
    const auto q = zeros<float, S0, S1, S2>(mesh, Five{2, 3, 1, 1, 2});
    const auto k = zeros<float, S0, S1, S2>(mesh, Four{2, 4, 1, 2});
    const auto problem = [&](Index batch, Index keys, const MaskOptions& lists, const AttentionOptions& options = {}) {
      return error_of(
          [&] { ring_attention(q, k, k, AttentionMask(mesh, Shape<dyn, dyn>{batch, keys}, lists), options); });
    };
    CHECK(mentions(problem(2, 4, {.lengths = {1}}), "2 elements in its lengths; given 1"));
    CHECK(mentions(problem(2, 4, {.lengths = {1, 5}}), "0 to 4 in its lengths; given 5"));
    CHECK(mentions(problem(1, 2, {.attention_mask = {1, 2}}), "in its attention_mask; given 2"));
    CHECK(mentions(problem(3, 4, {}), "each sequence"));
    CHECK(mentions(problem(2, 3, {}), "given 3, expected 4"));
    CHECK(mentions(problem(2, 4, {.order = {1, 0, 2, 3}}), "as many queries as keys"));
    CHECK(mentions(problem(1, 4, {.order = {0, 1, 0, 1}}), "are its position_ids"));
    CHECK(mentions(problem(2, 4, {}, {.window_right = 1}), "causal = false"));
    CHECK(mentions(problem(2, 4, {}, {.window_left = -2}), "window"));
    CHECK(mentions(problem(2, 4, {}, {.softcap = -1}), "softcap"));
    CHECK(mentions(error_of([&] { ring_attention(q, k, k, AttentionMask(mesh).with_dropout(2, Key{1})); }), "dropout"));
    const auto bias = zeros<float, R, R, S0>(mesh, Shape<dyn, 1, dyn>{1, 1, 3});
    CHECK(mentions(error_of([&] { ring_attention(q, k, k, AttentionMask(mesh).with_bias(bias)); }), "extents differ"));
  });
}

TEST_CASE("RoPE takes each sequence's own positions, and may rotate part of a head") {
  const Dense x = ref::sample({3, 2, 2, 22}, 1), positions = ref::integers({3, 2}, 2, 0, 9);
  for (const RopePairs pairs : {RopePairs::halves, RopePairs::adjacent}) {
    const Function rotated = [&](const Denses& in) {
      return ref::generate(x.shape, [&](Indices i) {
        const double own = in[0].at(i);
        if (i[3] >= 4) return own;
        const bool is_halved = pairs == RopePairs::halves, is_first = is_halved ? i[3] < 2 : i[3] % 2 == 0;
        const double angle = positions.at({i[0], i[1]}) / ((is_halved ? i[3] % 2 : i[3] / 2) == 0 ? 1 : 4);
        i[3] ^= is_halved ? 2 : 1;
        return own * std::cos(angle) + (is_first ? -1 : 1) * in[0].at(i) * std::sin(angle);
      });
    };
    on_mesh<Cube>({2, 3, 1}, [&](Cube mesh) {
      const auto rotation = rope_rotation(place<Tensor<Index, Shape<dyn, dyn>, Cube, S0, R, R>>(mesh, positions), 22,
                                          {.theta = 16, .pairs = pairs, .rotary_dim = 4});
      check_gradients<K>(mesh, {x}, [&](const K& given) { return rope(given, rotation); }, rotated, 1e-5);
    });
  }
}

}  // namespace
