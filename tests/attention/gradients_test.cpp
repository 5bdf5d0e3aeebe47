// Tests the gradients of attention and RoPE, and the memory that attention takes.
#include "support/gradients.hpp"

#include "attention/reference.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::AttentionCase;

template <class T>
using Q = Queries<S3, S1, S2, T>;
template <class T>
using K = Keys<R, S1, S2, T>;

TEST_CASE("the gradients of RoPE and ring attention are their central differences") {
  const AttentionCase c{1, 5, 3, 2, 2, 3};
  const Denses inputs{smooth({1, 5, 3, 2, 2}, 1), smooth({1, 5, 3, 2}, 2), smooth({1, 5, 3, 3}, 3)};
  for (const Sizes& sizes : {Sizes{1, 1, 1}, {2, 1, 2}, {1, 2, 2}, {1, 4, 1}}) {
    const Indices order = balanced_order(c.tokens, sizes[1]);
    // The only pair of a head of two turns by a radian a position.
    const auto turned = [&](const Dense& x) {
      return ref::generate(x.shape, [&](Indices index) {
        const auto angle = double(ref::item(order, index[1]));
        const double own = x.at(index) * std::cos(angle);
        index.back() = 1 - index.back();
        return own + x.at(index) * std::sin(index.back() == 1 ? -angle : angle);
      });
    };
    const Function whole = [&](const Denses& x) {
      return ref::Attention(c, order, turned(x[0]), turned(x[1]), x[2]).y;
    };
    const Dense weights = smooth({1, 5, 3, 2, 3}, 4);
    Denses slopes;
    for (std::size_t i = 0; i < inputs.size(); ++i) slopes.push_back(differences(whole, inputs, i, weights));
    on_mesh<Cube>(sizes, [&](Cube mesh) {
      const auto positions = place<Places<S0>>(mesh, ref::listed(order));
      const auto rotation = rope_rotation(positions, 2);
      const auto q = place<Q<double>>(mesh, inputs[0]).requires_grad();
      const auto k = place<K<double>>(mesh, inputs[1]).requires_grad();
      const auto v = place<K<double>>(mesh, inputs[2]).requires_grad();
      backward(
          sum(ring_attention(rope(q, rotation), rope(k, rotation), v, positions) * place<Q<double>>(mesh, weights)));
      // Sines and cosines are floats.
      expect_close(values_of(q.grad()), slopes[0].values, 1e-6);
      expect_close(values_of(k.grad()), slopes[1].values, 1e-6);
      expect_close(values_of(v.grad()), slopes[2].values, 1e-6);
    });
  }
}

// The values are given whole, so that they are sliced to fit and their gradient is gathered.
template <class T, class KeyTokens = S1>
void check_backward(const AttentionCase& c, const Sizes& sizes, double tolerance) {
  const Indices order = balanced_order(c.tokens, sizes[1]);
  const ref::Attention whole(c, order);
  on_mesh<Cube>(sizes, [&](Cube mesh) {
    const auto q = place<Q<T>>(mesh, whole.q).requires_grad();
    const auto k = place<Keys<R, KeyTokens, S2, T>>(mesh, whole.k).requires_grad();
    const auto v = place<Keys<R, R, R, T>>(mesh, whole.v).requires_grad();
    const auto y = ring_attention(q, k, v, CausalMask(mesh, order), {c.scale, c.causal});
    backward(sum(y * place<Q<T>>(mesh, whole.dy)));
    expect_close(values_of(y), whole.y.values, tolerance);
    expect_close(values_of(q.grad()), whole.dq.values, tolerance);
    expect_close(values_of(k.grad()), whole.dk.values, tolerance);
    expect_close(values_of(v.grad()), whole.dv.values, tolerance);
  });
}

TEST_CASE("attention's gradients on uneven and empty pieces") {
  for (const AttentionCase& c : {AttentionCase{2, 7, 3, 3, 4, 6},
                                 {1, 5, 1, 1, 3, 2, 0.75, false},
                                 {1, 2, 2, 2, 2, 2},
                                 {0, 3, 2, 2, 2, 2},
                                 {1, 0, 2, 2, 2, 2},
                                 {1, 3, 1, 2, 0, 2},
                                 {1, 3, 1, 2, 2, 0}}) {
    for (const Sizes& sizes : {Sizes{1, 1, 1}, {2, 1, 2}, {2, 2, 1}, {1, 3, 1}, {1, 4, 1}})
      check_backward<float>(c, sizes, 1e-5);
  }
}

TEST_CASE("keys that are whole get the sum of every rank's term") {
  check_backward<float, R>({1, 41, 2, 2, 4, 6}, {1, 2, 2}, 1e-5);
}

TEST_CASE("attention's gradients over many tiles, in 32 and 16 bits") {
  for (const AttentionCase& c :
       {AttentionCase{1, 101, 2, 3, 64, 64}, {1, 290, 1, 1, 12, 20}, {2, 70, 1, 1, 80, 8, 0, false}}) {
    for (const Sizes& sizes : {Sizes{1, 1, 1}, {1, 2, 1}}) {
      check_backward<float>(c, sizes, 1e-5);
      check_backward<bf16>(c, sizes, 0x1p-6);
    }
  }
}

// One rank's bytes, inputs included: what the forward pass leaves, and the most up to the end of the backward pass.
// Both are 0 on a process that took no part.
struct Footprint {
  Index kept = 0, peak = 0;
};

Footprint footprint(const AttentionCase& c, Index ranks) {
  Footprint bytes;
  on_mesh<Cube>({1, ranks, 1}, [&](Cube mesh) {
    const Four keys{c.batch, c.tokens, c.heads, c.head_dim};
    const auto q =
        zeros<float, S3, S1, S2>(mesh, Five{c.batch, c.tokens, c.heads, c.group, c.head_dim}).requires_grad();
    const auto k = zeros<float, R, S1, S2>(mesh, keys).requires_grad();
    const auto v = zeros<float, R, S1, S2>(mesh, keys).requires_grad();
    const auto y = ring_attention(q, k, v, CausalMask(mesh, balanced_order(c.tokens, ranks)));
    const Index kept = mesh.memory().bytes_in_use;
    backward(sum(y));
    if (mesh.rank() == 0) bytes = {kept, mesh.memory().peak_bytes};
  });
  return bytes;
}

TEST_CASE("attention's memory is linear in the tokens") {
  const Footprint shorter = footprint({1, 192, 1, 1, 4, 4}, 1);
  const Footprint longer = footprint({1, 768, 1, 1, 4, 4}, 1);
  CHECK(longer.kept == 4 * shorter.kept);
  CHECK(longer.peak <= 4 * shorter.peak);
}

TEST_CASE("activations fall as 1 / cp") {
  const AttentionCase c{16, 16, 1, 8, 128, 128};
  const Footprint alone = footprint(c, 1);
  for (const Index ranks : {2, 4}) {
    const Footprint shared = footprint(c, ranks);
    // Every rank also has the positions; and, in the backward pass, blocks on their way and its kernels' tiles.
    CHECK(shared.kept <= alone.kept / ranks + 8 * c.tokens);
    CHECK(shared.peak <= alone.peak / ranks * 3 / 2);
  }
}

TEST_CASE("the backward pass sends keys and values round once more, and their gradients once") {
  on_mesh<Cube>({1, 3, 1}, [](Cube mesh) {
    const auto q = zeros<float, S3, S1, S2>(mesh, Five{2, 6, 1, 2, 4}).requires_grad();
    const auto k = zeros<float, R, S1, S2>(mesh, Four{2, 6, 1, 4}).requires_grad();
    const auto loss = sum(ring_attention(q, k, k, CausalMask(mesh, balanced_order(6, 3))));
    Expect expect(mesh);
    backward(loss);
    // Two hops, of four blocks of 16 floats.
    expect.spent({8, Index{8} * 16 * 4});

    KvCache<float, Cube, On<tp, S2>> cache(mesh, Four{2, 6, 1, 4});
    const auto whole_q = redistribute<cp, R>(q);
    const auto whole_k = redistribute<cp, R>(k);
    expect.refusal([&] { attention(whole_q, whole_k, whole_k, cache); }, {"KV cache", "NoGrad"});
  });
}

}  // namespace
