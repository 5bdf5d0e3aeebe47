// What the backward pass communicates, keeps and refuses.
#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <typeshard/nn/embedding.hpp>
#include <utility>
#include <vector>

#include "support/gradients.hpp"

namespace {

using namespace support;
using namespace typeshard;

constexpr Index tokens = 12, hidden = 8, ffn = 24;
constexpr Index activation_bytes = tokens * hidden * 4;

using Mlp = GeluMlp<float, dyn, dyn, Plane, tp>;

// A pre-norm block, all of whose parameters are tracked.
struct Block {
  Vector<R, R> norm;
  Mlp mlp;

  explicit Block(const Plane& mesh, std::uint64_t seed = 1)
      : norm(place<Vector<R, R>>(mesh, smooth({hidden}, 1))), mlp(mesh, Shape<dyn, dyn>{hidden, ffn}, Key{seed}) {
    norm.requires_grad();
    mlp.up.weight.requires_grad();
    mlp.up.bias.requires_grad();
    mlp.down.weight.requires_grad();
    mlp.down.bias.requires_grad();
  }

  template <class X>
  X operator()(const X& x) const {
    return x + mlp(rms_norm(x, norm, 1e-5));
  }

  Values gradients() const {
    Values all = values_of(norm.grad());
    for (const Values& more : {values_of(mlp.up.weight.grad()), values_of(mlp.up.bias.grad()),
                               values_of(mlp.down.weight.grad()), values_of(mlp.down.bias.grad())}) {
      all.insert(all.end(), more.begin(), more.end());
    }
    return all;
  }
};

Matrix<S0, S0> split_tokens(const Plane& mesh, Index stream = 2) {
  return place<Matrix<S0, S0>>(mesh, smooth({tokens, hidden}, stream));
}

TEST_CASE("gradients of the layers equal finite differences") {
  on_planes([](Plane mesh) {
    check_gradients<Matrix<S0, S0>, Batch<R, S1>, Matrix<R, S1>>(
        mesh, {smooth({5, 4}, 1), smooth({2, 3, 4}, 2), smooth({4, 3}, 3)},
        [](const auto& x, const auto& gate_up, const auto& down) {
          using Layer = SwiGluMlp<float, dyn, dyn, Plane, tp>;
          return Layer(Layer::gate_up_type(gate_up), Layer::down_type(down))(x);
        },
        [](const Denses& in) { return linear(swiglu(linear(in[0], in[1])), in[2]); }, 1e-5);
  });
}

TEST_CASE("a sequence-parallel norm's weight is summed without being asked") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto weight = place<Vector<R, R>>(mesh, {{2}, {1, 1}}).requires_grad();
    backward(sum(rms_norm(place<Matrix<S0, S0>>(mesh, {{2, 2}, {1, 1, 1, -1}}), weight, 0)));
    CHECK(piece(weight.grad()) == std::vector<float>{2, 0});
  });
}

TEST_CASE("a row-parallel layer's input gets the gradients of every rank's tokens") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto x = place<Matrix<R, S1>>(mesh, {{2, 2}, {1, 1, 1, 1}}).requires_grad();
    const auto y = redistribute<tp, S0>(linear(x, place<Matrix<R, S1>>(mesh, {{1, 2}, {3, 4}})));
    backward(y, place<Matrix<R, S0>>(mesh, {{2, 1}, {1, 2}}));
    CHECK(piece(x.grad()) == (mesh.rank() == 0 ? std::vector<float>{3, 6} : std::vector<float>{4, 8}));
  });
}

TEST_CASE("a sequence-parallel MLP gathers and scatters once each way, and once more if it saves only its piece") {
  on_mesh<Plane>({1, 3}, [](Plane mesh) {
    constexpr Index moved = activation_bytes * 2 / 3;
    const Block block(mesh);
    const auto x = split_tokens(mesh).requires_grad();
    Expect expect(mesh);
    auto y = block.mlp(x);
    expect.spent({2, 2 * moved});
    backward(y, x);
    expect.spent({2, 2 * moved});
    const auto gradient = piece(block.mlp.up.weight.grad());
    expect.spent({});

    block.mlp.up.weight.zero_grad();
    y = {};
    const Index before = mesh.memory().bytes_in_use;
    y = block.mlp(x);
    const Index saved = mesh.memory().bytes_in_use - before;
    y = {};
    {
      const SavePieces scope(mesh);
      y = block.mlp(x);
    }
    CHECK(mesh.memory().bytes_in_use - before == saved - activation_bytes);
    expect.spent({4, 4 * moved});
    backward(y, x);
    expect.spent({3, 3 * moved});
    CHECK(piece(block.mlp.up.weight.grad()) == gradient);
  });
}

TEST_CASE("one gather that feeds three projections has one reduce-scatter, on another view of the ranks too") {
  on_mesh<Plane>({1, 4}, [](Plane mesh) {
    const auto x = split_tokens(mesh).requires_grad();
    const auto square = refactor<dp, tp>(mesh, {2, 2});
    const auto w = place<Matrix<S0, S0>>(square, smooth({ffn, hidden}, 1));
    const auto whole = redistribute<R, R>(redistribute<tp, R>(x), square);
    const auto loss = sum(linear(whole, w)) + sum(relu(linear(whole, w))) + sum(linear(relu(whole), w));
    Expect expect(mesh);
    backward(loss);
    expect.spent({1, activation_bytes * 3 / 4});
  });
}

TEST_CASE("small replicated gradients travel together") {
  const auto collectives = [](const Plane& mesh, const auto& x) {
    const std::vector<Block> blocks{Block(mesh, 1), Block(mesh, 2), Block(mesh, 3)};
    auto y = x;
    for (const Block& block : blocks) y = block(y);
    const Index before = mesh.traffic().collectives;
    backward(y, x);
    return mesh.traffic().collectives - before;
  };
  on_mesh<Plane>({3, 1}, [&](Plane mesh) { CHECK(collectives(mesh, split_tokens(mesh)) == 1); });
  // The first block's input needs no gradient, but its norm does.
  on_mesh<Plane>({1, 2}, [&](Plane mesh) { CHECK(collectives(mesh, split_tokens(mesh)) == 3 * 2 + 1); });
  // One sum over dp, and one over both axes.
  on_mesh<Plane>({2, 2}, [&](Plane mesh) { CHECK(collectives(mesh, split_tokens(mesh)) == 3 * 2 + 2); });
  on_mesh<Plane>({1, 2}, [&](Plane mesh) {
    CHECK(collectives(mesh, place<Matrix<S0, R>>(mesh, smooth({tokens, hidden}, 2))) == 3);
  });
}

TEST_CASE("large gradients are summed in buckets while the pass goes on") {
  on_mesh<Plane>({2, 1}, [](Plane mesh) {
    constexpr Index size = 700'000;
    const auto x = tabulate<S0, R>(mesh, Shape<dyn, 1>{2}, [](Index i, Index /*j*/) { return float(i + 1); });
    std::vector<Vector<R, R>> weights;
    auto loss = sum(x);
    for (const Index length : {size, size, size, size, 3 * size, Index{5}}) {
      weights.push_back(zeros<float, R, R>(mesh, Shape<dyn>{length}).requires_grad());
      loss = loss + sum(x * weights.back()) * weights.size();
    }
    Expect expect(mesh);
    backward(loss);
    expect.spent({3, (7 * size + 5) * 4});
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto gradient = piece(weights[i].grad());
      CHECK(gradient == std::vector<float>(gradient.size(), 3 * float(i + 1)));
    }
  });
}

TEST_CASE("micro-batches add up, and are summed across ranks once") {
  on_mesh<Plane>({3, 1}, [](Plane mesh) {
    const Block apart(mesh);
    const Block together(mesh);
    for (Index i = 0; i < 3; ++i) backward(sum(apart(split_tokens(mesh, i))));
    Expect expect(mesh);
    accumulate_grad(mesh, [&] {
      for (Index i = 0; i < 3; ++i) backward(sum(together(split_tokens(mesh, i))));
      expect.spent({});
      expect.refusal([&] { together.norm.grad(); }, {"unfinished inside accumulate_grad"});
    });
    expect.spent({1, any_bytes});
    expect_close(together.gradients(), apart.gradients(), 1e-6);

    const auto held = together.norm.grad();
    const auto before = piece(held);
    backward(sum(together(split_tokens(mesh))));
    CHECK(piece(held) == before);
    together.norm.zero_grad();
    CHECK(piece(together.norm.grad()) == std::vector<float>(hidden, 0));
  });
}

TEST_CASE("recomputation gives the same bits from less memory") {
  on_planes([](Plane mesh) {
    const auto run = [&](bool recomputes) {
      const Block block(mesh);
      const auto x = split_tokens(mesh).requires_grad();
      const auto other = x * 2;
      const auto twice = [&](const Matrix<S0, S0>& in) { return block(recompute(block, in)) * other; };
      const Index before = mesh.memory().bytes_in_use;
      const auto y = recomputes ? recompute(twice, recompute(twice, x)) : block(block(block(block(x)) * other)) * other;
      const Index saved = mesh.memory().bytes_in_use - before;
      backward(sum(y));
      Values all = block.gradients();
      for (const double value : values_of(x.grad())) all.push_back(value);
      return std::pair(all, saved);
    };
    const auto [expected, plain] = run(false);
    const auto [got, recomputed] = run(true);
    CHECK(got == expected);
    CHECK(recomputed == 2 * split_tokens(mesh).local().size() * 4);
    CHECK(plain > 5 * recomputed);
  });
}

TEST_CASE("saved values are freed as the pass goes, and inference saves none") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    constexpr Index layers = 20;
    const auto x = split_tokens(mesh).requires_grad();
    const Index before = mesh.memory().bytes_in_use;
    const auto chain = [&] {
      auto y = x;
      for (Index i = 0; i < layers; ++i) y = tanh(y);
      return sum(y);
    };
    {
      const NoGrad scope(mesh);
      const auto loss = chain();
      CHECK(mesh.memory().peak_bytes <= before + 2 * activation_bytes);
      CHECK(mentions(error_of([&] { backward(loss); }), "depends on no tensor that requires a gradient"));
    }
    const auto loss = chain();
    backward(loss);
    CHECK(mesh.memory().peak_bytes <= before + (layers + 3) * activation_bytes);
    CHECK(mesh.memory().bytes_in_use == before + activation_bytes + 4);
  });
}

TEST_CASE("activations and norms are made again instead of saved, on another view of the ranks too") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    using X = Matrix<R, R>;
    const auto x = place<X>(mesh, smooth({tokens, hidden}, 1)).requires_grad();
    const auto norm = place<Vector<R, R>>(mesh, smooth({hidden}, 2));
    const auto line = refactor<cp>(mesh, {2});
    const auto w = normal<float, R>(line, Shape<dyn, dyn>{1, hidden}, Key{1}).requires_grad();
    const auto check = [&](const auto& function) {
      const auto project = [&](const X& y) { return linear(redistribute<R>(y, line), w); };
      w.zero_grad();
      backward(sum(project(detach(function(x)))));
      const auto expected = piece(w.grad());
      w.zero_grad();
      const Index before = mesh.memory().bytes_in_use;
      const auto loss = sum(project(function(x)));
      CHECK(mesh.memory().bytes_in_use == before + 4);
      backward(loss);
      CHECK(piece(w.grad()) == expected);
    };
    check([](const X& in) { return gelu(in); });
    check([&](const X& in) { return rms_norm(in, norm, 1e-5); });
    check([&](const X& in) { return layer_norm(in, norm, norm, 1e-5); });
  });
}

TEST_CASE("a gradient takes the memory of the logits, and of a weight's sum so far, unless the user holds that") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    constexpr Index rows = 64, classes = 4000, logit_bytes = rows * classes * 4;
    const auto logits = place<Matrix<R, R>>(mesh, smooth({rows, classes}, 1)).requires_grad();
    const auto targets = zeros<Index, R, R>(mesh, Shape<dyn>{rows});
    const Index before = mesh.memory().bytes_in_use;
    const auto loss = cross_entropy(logits + 1, targets);
    backward(loss);
    CHECK(mesh.memory().peak_bytes < before + logit_bytes * 3 / 2);
    const auto held = logits + 1;
    const auto values = piece(held);
    backward(cross_entropy(held, targets));
    CHECK(piece(held) == values);
  });
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    constexpr Index rows = 40000, table_bytes = rows * hidden * 4;
    const auto table = zeros<float, R, S0>(mesh, Shape<dyn, dyn>{rows, hidden}).requires_grad();
    const auto x = place<Matrix<R, R>>(mesh, {{1, hidden}, Values(hidden, 1)});
    const auto ids = place<Vector<R, R, Index>>(mesh, {{2}, {0, 1}});
    VocabParallelEmbedding<float, dyn, dyn, Plane, tp> lookup(table);
    lookup.padding = 1;
    const auto pass = [&] {
      const auto looked_up = sum(lookup(ids));
      backward(looked_up + sum(linear(x, table)));
    };
    const auto first_rows = [](const auto& gradient) {
      const auto all = piece(gradient);
      return std::vector<float>{all[0], all[hidden], all[2 * hidden]};
    };
    pass();
    pass();
    CHECK(mesh.memory().peak_bytes < 3 * table_bytes);
    const auto held = table.grad();
    pass();
    CHECK(first_rows(held) == std::vector<float>{4, 2, 2});
    CHECK(first_rows(table.grad()) == std::vector<float>{6, 3, 3});
  });
}

TEST_CASE("a frozen tensor gets no gradient until it is tracked again") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto x = split_tokens(mesh).requires_grad();
    const auto w = split_tokens(mesh, 3).requires_grad();
    backward(sum(x * w));
    w.freeze();
    x.zero_grad();
    backward(sum(x * w));
    CHECK(piece(x.grad()) == piece(w));
    CHECK(mentions(error_of([&] { w.grad(); }), "only a tensor on which requires_grad() was called"));
    backward(sum(x * w.requires_grad()));
    CHECK(piece(w.grad()) == piece(x));
  });
}

TEST_CASE("a graph may be deeper than the stack") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    const auto x = zeros<float, R, R>(mesh, Shape<>{}).requires_grad();
    for (const bool is_used : {true, false}) {
      auto y = x;
      for (int i = 0; i < 60'000; ++i) y = redistribute<R, R>(y);
      if (is_used) backward(y);
    }
    CHECK(piece(x.grad()) == std::vector<float>{1});

    // Each of these could be made again from the one before.
    x.zero_grad();
    auto y = silu(x);
    for (int i = 0; i < 60'000; ++i) y = redistribute<R, R>(y);
    backward(y * (y + 1));
    CHECK(piece(x.grad()) == std::vector<float>{0.5});
  });
}

TEST_CASE("recomputation notices a function that has changed, and the gradients that it interrupts cannot be read") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    using X = Matrix<S0, S0>;
    const auto x = split_tokens(mesh).requires_grad();
    const X constants[] = {split_tokens(mesh, 3), split_tokens(mesh, 4)};
    const auto refuses = [&](const auto& loss, const char* words) {
      CHECK(mentions(error_of([&] { backward(loss); }), words));
      CHECK(mentions(error_of([&] { x.grad(); }), "call zero_grad"));
      x.zero_grad();
    };
    const char* changed = "did something else the second time";
    std::uint64_t n = 0;
    const auto scaled = sum(recompute([&](const X& in) { return in * (n + 1); }, x));
    const auto chosen = sum(recompute([&](const X& in) { return in * tanh(constants[n]); }, x));
    const auto drawn =
        sum(recompute([&](const X& in) { return in * normal<float, S0, S0>(mesh, in.shape(), Key{n}); }, x));
    const auto passed = sum(recompute([&](const X& in, std::uint64_t i) { return in * constants[i]; }, x, n));
    const auto counted = sum(recompute([&, n](const X& in) mutable { return in * constants[n++]; }, x));
    n = 1;
    for (const auto& loss : {scaled, chosen, drawn}) refuses(loss, changed);
    backward(passed + counted);
    CHECK(piece(x.grad()) == piece(constants[0] * 2));

    const auto stale = sum(recompute([&](const X& in) { return tanh(in + constants[0]); }, x));
    constants[0].mutable_local();
    refuses(stale, "was written after the forward pass");
  });
}

TEST_CASE("an accumulation that fails leaves no gradient that would depend on the mesh") {
  on_mesh<Plane>({2, 1}, [](Plane mesh) {
    const Block block(mesh);
    const auto interrupted = [&] {
      backward(sum(block(split_tokens(mesh))));
      throw Error("no more data");
    };
    CHECK(error_of([&] { accumulate_grad(mesh, interrupted); }) == "no more data");
    CHECK(mentions(error_of([&] { block.norm.grad(); }), "call zero_grad"));
  });
}

TEST_CASE("16-bit micro-batches add up in fp32") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    const auto w = zeros<bf16, R, R>(mesh, Shape<>{}).requires_grad();
    accumulate_grad(mesh, [&] {
      for (int i = 0; i < 320; ++i) backward(clone(w));
    });
    CHECK(values_of(w.grad()) == Values{320});
  });
}

TEST_CASE("a sum is made where it is smallest, and small split gradients share one") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto table = zeros<float, R, R>(mesh, Shape<dyn, dyn>{100, hidden}).requires_grad();
    const auto w = place<Matrix<R, S0>>(mesh, smooth({ffn, hidden}, 1));
    const auto y = linear(embedding(table, zeros<Index, R, R>(mesh, Shape<dyn>{tokens})), w);
    Expect expect(mesh);
    backward(sum(y));
    expect.spent({1, activation_bytes});

    std::vector<Vector<R, R>> biases;
    auto z = detach(y);
    for (int i = 0; i < 4; ++i) z = z + biases.emplace_back(zeros<float, R, R>(mesh, Shape<dyn>{ffn}).requires_grad());
    backward(sum(z));
    expect.spent({1, 4 * ffn * 4});
    for (const auto& bias : biases) CHECK(piece(bias.grad()) == std::vector<float>(ffn, tokens));
  });
}

TEST_CASE("writing a result into one of its operands leaks nothing, and a gathered constant serves many passes") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const Index before = mesh.memory().bytes_in_use;
    {
      const auto w = split_tokens(mesh).requires_grad();
      const auto state = split_tokens(mesh, 3);
      redistribute_into(state, state * w);
      redistribute_into(w.grad(), w.grad() + w);
      const SavePieces scope(mesh);
      const auto constant = redistribute<R, R>(split_tokens(mesh, 4));
      w.zero_grad();
      for (int pass = 0; pass < 2; ++pass) backward(sum(w * constant));
      CHECK(piece(w.grad()) == piece(split_tokens(mesh, 4) * 2));
    }
    CHECK(mesh.memory().bytes_in_use == before);
  });
}

TEST_CASE("backward refuses what would give a wrong gradient, before it changes any") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const auto x = split_tokens(mesh).requires_grad();
    const auto w = split_tokens(mesh, 3);
    const auto refuses = [&](const auto& loss, const char* words) {
      CHECK(mentions(error_of([&] { backward(loss); }), words));
      CHECK(values_of(x.grad()) == Values(tokens * hidden, 0));
    };
    const auto read = sum(x * w) + sum(x);
    w.mutable_local();
    refuses(read, "was written after the forward pass");

    const auto changed = x + w;
    changed.mutable_local();
    refuses(sum(changed), "was written after the forward pass");
    refuses(sum(detach(x)), "depends on no tensor");
    refuses(sum(to_local(x)), "one rank's own loss");
    CHECK(mentions(error_of([&] { (x * 2).grad(); }), "only a tensor on which requires_grad() was called"));

    const auto loss = sum(x * w);
    backward(loss);
    x.zero_grad();
    refuses(loss, "has already passed through");

    backward(sum(x * w));
    CHECK(piece(x.grad()) == piece(w));
  });
}

}  // namespace
