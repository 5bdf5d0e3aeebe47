// Tests attention over whole and split sequences, through a KV cache, and the transfers under its ring.
#include <cmath>

#include "attention/reference.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::AttentionCase;

// The first axis splits the group and the last the KV heads, as when tp is viewed as kv x rep.
template <class Cp, class T = float>
using Q = Queries<S3, Cp, S2, T>;
template <class Cp, class T = float>
using K = Keys<R, Cp, S2, T>;
using Cache = KvCache<float, Cube, On<tp, S2>>;

static_assert(allowed<op::attention, Q<R>, K<R>, K<R>> && allowed<op::ring_attention, Q<S1>, K<S1>, K<S1>, Places<S0>>);
static_assert(!allowed<op::attention, Q<S1>, K<S1>, K<S1>> && !allowed<op::attention, Q<R>, K<R>, K<R>, Places<S0>>);
static_assert(!allowed<op::attention, Q<R>, K<S3>, K<R>> && !allowed<op::attention, Q<R>, K<R>, K<S3>>);
static_assert(!allowed<op::attention, Q<R>, K<R>, K<P>> && !allowed<op::attention, Q<S0>, Keys<R, S2, R>, K<R>>);
static_assert(!allowed<op::attention, K<R>, K<R>, K<R>> && !allowed<op::attention, Q<R>, K<R, bf16>, K<R>>);
static_assert(!allowed<op::ring_attention, Q<S1>, K<S1>, K<S1>, Places<S0, float>>);
static_assert(allowed<op::cached_attention, Q<R>, K<R>, K<R>, K<R, f16>>);
static_assert(!allowed<op::cached_attention, Q<R>, K<R>, K<R>, Keys<R, R, R>>);
static_assert(!allowed<op::cached_attention, Q<R>, K<R>, K<R>, K<S1>>);

const AttentionCase small_cases[] = {
    {2, 7, 3, 3, 4, 6}, {1, 5, 1, 2, 3, 1, 0.75}, {3, 9, 2, 1, 5, 5, 0, false}, {1, 1, 2, 2, 2, 2},
    {0, 3, 2, 2, 2, 2}, {2, 0, 2, 2, 2, 2},       {1, 3, 1, 2, 0, 2},           {1, 3, 1, 2, 2, 0},
};
// Several tiles each way, with short last ones. The last has scores far beyond what exp takes.
const AttentionCase large_cases[] = {
    {1, 101, 1, 3, 64, 64}, {2, 70, 2, 1, 24, 80, 0, false}, {1, 290, 1, 1, 8, 4}, {1, 40, 1, 2, 16, 16, 64}};

AttentionOptions options_of(const AttentionCase& c) { return {c.scale, c.causal}; }

TEST_CASE("attention over split KV heads and groups takes no communication") {
  for (const AttentionCase& c : small_cases) {
    const ref::Attention whole(c, ref::counting(c.tokens));
    for (const Sizes& sizes : {Sizes{1, 1, 1}, {1, 1, 2}, {2, 1, 2}, {4, 1, 1}, {1, 1, 4}}) {
      on_mesh<Cube>(sizes, [&](Cube mesh) {
        Expect expect(mesh);
        const auto k = place<K<R>>(mesh, whole.k);
        const auto v = place<Keys<R, R, R>>(mesh, whole.v);
        expect(typed<Q<R>>(attention(place<Q<R>>(mesh, whole.q), k, v, options_of(c))), whole.y);
      });
    }
  }
}

// A rank receives each key and value that it does not hold, once.
Traffic ring_traffic(const K<S1>& k, const K<S1>& v) {
  const auto own = k.local().shape().to_array();
  const Index lacking = own[0] * (Index{k.extent<1>()} - own[1]) * own[2];
  return {2 * (k.mesh().size(cp{}) - 1), lacking * (Index{k.extent<3>()} + Index{v.extent<3>()}) * 4};
}

void check_ring(const AttentionCase& c, const Sizes& sizes) {
  const ref::Indices order = balanced_order(c.tokens, sizes[1]);
  const ref::Attention whole(c, order);
  on_mesh<Cube>(sizes, [&](Cube mesh) {
    Expect expect(mesh);
    const auto q = place<Q<S1>>(mesh, whole.q);
    const auto k = place<K<S1>>(mesh, whole.k);
    const auto v = place<K<S1>>(mesh, whole.v);
    const Traffic ring = ring_traffic(k, v);
    expect(typed<Q<S1>>(ring_attention(q, k, v, CausalMask(mesh, order), options_of(c))), whole.y, ring);
    expect(ring_attention(q, k, v, place<Places<R>>(mesh, ref::listed(order)), options_of(c)), whole.y, ring);
  });
}

TEST_CASE("ring attention takes any sequence length, and moves each block once") {
  for (const AttentionCase& c : small_cases) {
    for (const Sizes& sizes : {Sizes{1, 1, 2}, {1, 2, 2}, {2, 2, 1}, {1, 3, 1}, {1, 4, 1}}) check_ring(c, sizes);
  }
  for (const AttentionCase& c : large_cases) {
    for (const Sizes& sizes : {Sizes{1, 1, 1}, {1, 2, 1}}) check_ring(c, sizes);
  }
}

TEST_CASE("the mask takes positions in any order, with gaps and ties, on rings of two axes") {
  const AttentionCase c{2, 23, 2, 2, 6, 5};
  const Dense positions = ref::integers({c.tokens}, 5, -3, 30);
  const ref::Indices order(positions.values.begin(), positions.values.end());
  const ref::Attention whole(c, order);
  const ref::Attention in_order(c, ref::counting(c.tokens));
  for (const Sizes& sizes : {Sizes{1, 2, 2}, {2, 1, 2}, {1, 3, 1}}) {
    on_mesh<Cube>(sizes, [&](Cube mesh) {
      Expect expect(mesh);
      using Nested = Keys<S0, Shard<1, 1>, S1>;
      const auto q = place<Queries<S0, Shard<1, 1>, S1>>(mesh, whole.q);
      const auto k = place<Nested>(mesh, whole.k);
      const auto v = place<Nested>(mesh, whole.v);
      const Traffic ring{2 * (sizes[1] * sizes[2] - 1), any_bytes};
      expect(ring_attention(q, k, v, CausalMask(mesh, order)), whole.y, ring);
      expect(ring_attention(q, k, v, CausalMask(mesh, ref::counting(c.tokens))), in_order.y, ring);
      const auto split = place<Tensor<int, Shape<dyn>, Cube, R, Shard<0, 1>, S0>>(mesh, positions);
      expect(ring_attention(q, k, v, split), whole.y, {ring.collectives + 1, any_bytes});

      const auto keys = place<K<R>>(mesh, whole.k);
      const auto values = place<K<R>>(mesh, whole.v);
      expect(attention(place<Q<R>>(mesh, whole.q), keys, values, place<Places<R>>(mesh, positions)), whole.y);
      expect(attention(place<Q<R>>(mesh, whole.q), keys, values, CausalMask(mesh, order)), whole.y);
      // Keys that are whole already take no ring.
      expect(ring_attention(place<Q<S1>>(mesh, whole.q), keys, values, CausalMask(mesh, ref::counting(c.tokens))),
             in_order.y);
    });
  }
}

TEST_CASE("the balanced order is a permutation that gives ranks equal work") {
  CHECK(balanced_order(8, 2) == ref::Indices{0, 1, 6, 7, 2, 3, 4, 5});
  CHECK(balanced_order(5, 1) == ref::counting(5));
  for (Index ranks = 1; ranks <= 6; ++ranks) {
    for (Index tokens = 0; tokens <= 50; ++tokens) {
      ref::Indices order = balanced_order(tokens, ranks);
      const Index piece = (tokens + ranks - 1) / ranks;
      ref::Indices work(static_cast<std::size_t>(ranks));
      for (Index i = 0; i < tokens; ++i) ref::item(work, i / piece) += ref::item(order, i) + 1;
      // No rank has more than one token's work beyond what a piece of average tokens has.
      CHECK(*std::max_element(work.begin(), work.end()) <= piece * (tokens + 1) / 2 + tokens);
      std::sort(order.begin(), order.end());
      CHECK(order == ref::counting(tokens));
    }
  }
  CHECK(mentions(error_of([] { balanced_order(4, 0); }), "given 4 on 0"));
}

Dense tokens_of(const Dense& x, Index first, Index count) {
  ref::Indices shape = x.shape;
  shape[1] = count;
  return ref::generate(shape, [&](ref::Indices index) {
    index[1] += first;
    return x.at(index);
  });
}

// A prompt in two parts, and then tokens one and two at a time.
template <class T>
void check_decoding(const Cube& mesh, const AttentionCase& c, const ref::Attention& whole) {
  Expect expect(mesh);
  KvCache<T, Cube, On<tp, S2>> cache(mesh, Four{c.batch, c.tokens + 3, c.heads, c.head_dim}, c.value_dim);
  const auto feed = [&](Index count) {
    const Index first = cache.length();
    const auto y = attention(place<Q<R>>(mesh, tokens_of(whole.q, first, count)),
                             place<K<R>>(mesh, tokens_of(whole.k, first, count)),
                             place<K<R>>(mesh, tokens_of(whole.v, first, count)), cache, options_of(c));
    expect(typed<Q<R>>(y), tokens_of(whole.y, first, count));
  };
  for (const Index count : {Index{1}, c.tokens - 23, Index{0}, Index{18}, Index{1}, Index{2}, Index{1}}) feed(count);
  CHECK(cache.length() == c.tokens);
  cache.truncate(3);
  feed(1);
}

TEST_CASE("decoding through a cache gives the rows of attention over the whole sequence") {
  for (const AttentionCase& c : {AttentionCase{2, 40, 3, 3, 5, 7, 0.5}, {1, 270, 1, 2, 64, 64}}) {
    const ref::Attention whole(c, ref::counting(c.tokens));
    for (const Sizes& sizes : {Sizes{1, 1, 1}, {2, 1, 2}}) {
      if (c.tokens > 100 && sizes[0] > 1) continue;
      on_mesh<Cube>(sizes, [&](Cube mesh) {
        check_decoding<float>(mesh, c, whole);
        check_decoding<f16>(mesh, c, whole);
      });
    }
  }
}

TEST_CASE("attention names the cause of a mistake, and a refused call leaves the cache as it was") {
  const ref::Attention whole({1, 4, 2, 2, 3, 3}, ref::counting(4));
  on_mesh<Cube>({1, 1, 2}, [&](Cube mesh) {
    Expect expect(mesh);
    const auto q = place<Q<R>>(mesh, whole.q);
    const auto k = place<K<R>>(mesh, whole.k);
    const auto shorter = place<K<R>>(mesh, tokens_of(whole.k, 0, 3));
    expect.refusal([&] { attention(q, k, shorter); }, {"extents differ", "extent 3, other extent 4"});
    expect.refusal([&] { attention(q, k, k, {.scale = -1}); }, {"scale is 0 or more"});
    expect.refusal([&] { ring_attention(q, k, k, CausalMask(mesh, {0, 1})); }, {"a mask has", "given 2, expected 4"});
    CHECK(mentions(error_of([&] { ring_attention(q, k, k, CausalMask()); }), "empty"));

    Cache cache(mesh, Four{1, 7, 2, 3});
    attention(q, k, k, cache);
    expect.refusal([&] { attention(q, k, k, cache); }, {"cache is full", "holds 4 of 7 tokens", "4 more"});
    CHECK(mentions(error_of([&] { cache.truncate(5); }), "4 tokens cannot be cut to 5"));
    CHECK((cache.length() == 4 && cache.capacity() == 7));
    Cache other_heads(mesh, Four{1, 7, 3, 3});
    expect.refusal([&] { attention(q, k, k, other_heads); }, {"extents differ", "extent 3, other extent 2"});
    Cache other_values(mesh, Four{1, 7, 2, 3}, 5);
    expect.refusal([&] { attention(q, k, k, other_values); }, {"extents differ", "extent 3, other extent 5"});
    Cache empty;
    CHECK(mentions(error_of([&] { attention(q, k, k, empty); }), "empty"));
  });
}

TEST_CASE("a NaN key spoils only the queries that see it") {
  ref::Attention whole({1, 20, 1, 1, 4, 4}, ref::counting(20));
  whole.k.values[44] = ref::not_a_number;
  std::fill(whole.y.values.begin() + 44, whole.y.values.end(), ref::not_a_number);
  on_mesh<Cube>({1, 1, 1}, [&](Cube mesh) {
    Expect expect(mesh);
    expect(attention(place<Q<R>>(mesh, whole.q), place<K<R>>(mesh, whole.k), place<K<R>>(mesh, whole.v)), whole.y);
  });
}

TEST_CASE("a passage between two ranks involves no other, and may go one way") {
  on_mesh<Line>({3}, [](Line mesh) {
    if (mesh.rank() == 1) return;
    const detail::DeviceMesh& ranks = device_mesh_of(mesh);
    const bool is_first = mesh.rank() == 0;
    const Dense values[] = {reference::sample({5}, 1), reference::sample({2}, 2)};
    const auto own = place<LocalOf<float, dyn>>(mesh, values[is_first ? 0 : 1]);
    const Layout named = with_shape(ranks.grid().layout, DType::f32, {});
    Expect expect(mesh);
    for (const Index returned : {2, 0}) {
      const detail::FixedArray<detail::Leg> legs(2);
      legs[0] = {ranks.rank_at({{0}}), 1, 5};
      legs[1] = {ranks.rank_at({{2}}), 0, returned};
      const Index count = is_first ? returned : 5;
      const auto room = place<LocalOf<float, dyn>>(mesh, reference::sample({count}, 3));
      detail::SendRecv passage(legs, is_first ? 0 : 1, {ranks, named},
                               is_first || returned > 0 ? array_of(own) : detail::Array(),
                               count > 0 ? array_of(room) : detail::Array(), {"a test", SourceLocation{}});
      passage.wait();
      expect.exactly(room, count > 0 ? values[is_first ? 1 : 0] : Dense{{0}, {}}, {1, 4 * count});
    }
  });
}

}  // namespace
