// Each operation's gradient equals finite differences of the unsharded reference, on even, short and empty pieces.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "support/gradients.hpp"
#include "typeshard/experts.hpp"

namespace {

using namespace support;
using namespace typeshard;
namespace ref = reference;

template <class Dp, class Tp>
using V = Vector<Dp, Tp, double>;
template <class Dp, class Tp>
using M = Matrix<Dp, Tp, double>;
template <class Dp, class Tp>
using B = Batch<Dp, Tp, double>;

const Dense five_by_three = smooth({5, 3}, 1);

TEST_CASE("gradients of functions of one element") {
  on_planes([](Plane mesh) {
    const auto activations = [](const auto& x) { return relu(x) + silu(x) * gelu(x) - gelu_tanh(x) * tanh(x); };
    const auto others = [](const auto& x) { return log(exp(x) + sigmoid(x)) * sqrt(sigmoid(x)); };
    check_gradients<M<S0, S1>>(mesh, {five_by_three * ref::scalar(3)}, activations,
                               [&](const Denses& in) { return activations(in[0]); });
    check_gradients<M<S0, S1>>(mesh, {five_by_three}, others, [&](const Denses& in) { return others(in[0]); });
    check_gradients<M<S0, S1>>(
        mesh, {five_by_three}, [](const auto& x) { return dropout(2 / (x + 3) - -x * 4 + x / 5, 0.5, Key{3}); },
        [](const Denses& in) {
          return dropout(ref::scalar(2) / (in[0] + ref::scalar(3)) + in[0] * ref::scalar(4.2), 0.5, 3);
        });
  });
}

TEST_CASE("gradients of operands that broadcast, are sliced to fit, or are counted once") {
  on_planes([](Plane mesh) {
    const Dense flags = ref::integers({5, 3}, 1, 0, 2);
    const auto condition = place<Matrix<R, R, std::int32_t>>(mesh, flags);
    check_gradients<M<S0, P>, V<R, R>, M<R, R>>(
        mesh, {five_by_three, smooth({3}, 2), smooth({5, 3}, 3) + ref::scalar(2)},
        [&](const auto& a, const auto& b, const auto& c) { return where(condition, (a - b) * b / c, c); },
        [&](const Denses& in) { return where(flags, (in[0] - in[1]) * in[1] / in[2], in[2]); });
  });
}

TEST_CASE("gradients of products") {
  on_planes([](Plane mesh) {
    check_gradients<B<S0, S2>, M<R, S1>, V<R, R>>(
        mesh, {smooth({3, 2, 5}, 1), smooth({4, 5}, 2), smooth({4}, 3)},
        [](const auto& x, const auto& w, const auto& b) { return linear(x, w, b); },
        [](const Denses& in) { return linear(in[0], in[1]) + in[2]; });
    check_gradients<M<R, S0>, B<S0, R>>(
        mesh, {five_by_three, smooth({2, 3, 4}, 2)}, [](const auto& a, const auto& b) { return matmul(a, b); },
        [](const Denses& in) { return matmul(in[0], in[1]); });
  });
}

TEST_CASE("gradients along split dimensions") {
  on_planes([](Plane mesh) {
    check_gradients<M<S0, S1>>(
        mesh, {five_by_three},
        [](const auto& x) {
          const auto best = redistribute<R, R>(max<1>(x)) * redistribute<R, R>(min(x));
          return best + sum<1>(top_k<1>(softmax<0>(x), 2).values) + mean<1>(x);
        },
        [](const Denses& in) {
          const Dense& x = in[0];
          return max(x, 1) * min(flatten(x), 0) + sum(top_values(softmax(x, 0), 1, 2), 1) + mean(x, 1);
        });
    check_gradients<M<S0, S1>, V<R, R>, V<R, S0>>(
        mesh, {smooth({3, 5}, 1), smooth({5}, 2), smooth({5}, 3)},
        [](const auto& x, const auto& w, const auto& b) { return rms_norm(layer_norm(x, w, b, 0.01), b, 0.02); },
        [](const Denses& in) { return rms_norm(layer_norm(in[0], in[1], in[2], 0.01), in[2], 0.02); });
  });
}

TEST_CASE("gradients of shape operations") {
  on_planes([](Plane mesh) {
    check_gradients<M<S1, R>, M<R, P>>(
        mesh, {five_by_three, smooth({2, 3}, 2)},
        [](const auto& a, const auto& b) {
          const auto joined = transpose<0, 1>(slice<0>(concat<0>(clone(a), b), 1, 6));
          return swiglu(redistribute<tp, R>(reshape<S0, P>(joined, Shape<dyn, 2, 3>{3})));
        },
        [](const Denses& in) {
          return swiglu(ref::reshape(transpose(slice(concat(in[0], in[1], 0), 0, 1, 6), 0, 1), {3, 2, 3}));
        });
  });
}

TEST_CASE("a tied embedding and head get one gradient, with the mean over the targets that count anywhere") {
  on_planes([](Plane mesh) {
    const Dense ids{{5}, {4, 0, 4, 2, 4}};
    const Dense targets{{5}, {1, -100, -100, 4, 0}};
    check_gradients<M<R, S0>>(
        mesh, {five_by_three},
        [&](const auto& table) {
          const auto x = redistribute<tp, R>(embedding(table, place<Vector<S0, R, Index>>(mesh, ids)));
          return cross_entropy(linear(x, table), place<Vector<S0, R, std::int32_t>>(mesh, targets), {0.1});
        },
        [&](const Denses& in) { return cross_entropy(linear(embedding(in[0], ids), in[0]), targets, 0.1); });
  });
}

TEST_CASE("gradients pass through every kind of redistribution") {
  on_planes([](Plane mesh) {
    const auto squared = [](const Denses& in) { return in[0] * in[0]; };
    check_gradients<M<P, S1>>(
        mesh, {five_by_three},
        [&](const auto& x) {
          const auto into = zeros<double, S1, S0>(mesh, x.shape());
          redistribute_into(into, start_redistribute<S0, S0>(x).wait());
          return into * redistribute<R, R>(redistribute<Partial<Max>, R>(x));
        },
        squared);
    const auto on_line = [&](const auto& x) {
      const auto y = redistribute<S0>(x, refactor<cp>(mesh, {mesh.size()}));
      return y * y;
    };
    check_gradients<M<S1, P>>(mesh, {five_by_three}, on_line, squared);
  });
}

TEST_CASE("copies of a smaller mesh count once if they repeat each other, and add up if they do not") {
  on_planes([](Plane mesh) {
    const auto row = submesh<tp>(mesh);
    const auto squared = [](const Denses& in) { return in[0] * in[0]; };
    const auto on_row = [&](const auto& x) { return redistribute<S0>(x, row) * redistribute<R>(x, row); };
    check_gradients<M<S1, R>>(mesh, {five_by_three}, on_row, squared);
    check_gradients<M<S1, R>>(
        mesh, {five_by_three}, [&](const auto& x) { return redistribute<S0, S1>(on_row(x), mesh); }, squared);
    // Each copy multiplies by its own number.
    check_gradients<M<R, R>>(
        mesh, {five_by_three},
        [&](const auto& x) {
          const auto own = redistribute<S0>(x, row) * (mesh.coordinate(dp{}) + 1);
          return from_local<P, S0>(mesh, x.shape(), to_local(own));
        },
        [n = double(mesh.size(dp{}))](const Denses& in) { return in[0] * ref::scalar(n * (n + 1) / 2); });
  });
}

TEST_CASE("where each copy of a smaller mesh has its own loss, a tensor on the larger gets the gradients' mean") {
  on_planes([](Plane mesh) {
    const auto row = submesh<tp>(mesh);
    const Index factor = mesh.coordinate(dp{}) + 1;
    const Values mean(5, double(mesh.size(dp{}) + 1) / 2);
    const auto x = place<V<R, S0>>(mesh, smooth({5}, 1)).requires_grad();
    backward(sum(redistribute<S0>(x, row)) * factor);
    expect_close(values_of(x.grad()), mean, 1e-14);
    x.zero_grad();
    backward(sum(from_local<S0>(row, x.shape(), to_local(x))) * factor);
    expect_close(values_of(x.grad()), mean, 1e-14);
  });
}

TEST_CASE("repeated work counts once whichever ranks repeat it") {
  on_planes([](Plane mesh) {
    const auto row = submesh<tp>(mesh);
    const auto column = submesh<dp>(mesh);
    check_gradients<M<S1, R>>(
        mesh, {five_by_three},
        [&](const auto& x) {
          return redistribute<S1, R>(redistribute<S0>(redistribute<S1>(x, column), row), mesh) * x;
        },
        [](const Denses& in) { return in[0] * in[0]; });

    // Data parallelism by hand: each row has a weight of its own, which its ranks share.
    const auto w = place<Tensor<double, Shape<>, Line, R>>(row, ref::scalar(3)).requires_grad();
    backward(from_local<P, R>(mesh, Shape<>{}, to_local(w * w)));
    CHECK(piece(w.grad()) == Values{6});
  });
}

TEST_CASE("the gradients of a Partial maximum add up") {
  on_planes([](Plane mesh) {
    const auto x = place<V<S0, Partial<Max>>>(mesh, smooth({5}, 1)).requires_grad();
    for (int pass = 0; pass < 2; ++pass) backward(sum(redistribute<R, S0>(x)));
    CHECK(values_of(x.grad()) == Values(5, 2));
  });
}

TEST_CASE("gradients flow through local tensors, to tensors and to local leaves alike") {
  on_planes([](Plane mesh) {
    check_gradients<M<S0, R>, V<R, R>>(
        mesh, {five_by_three, smooth({3}, 2)},
        [&](const auto& x, const auto& w) {
          return from_local<S0, R>(mesh, x.shape(), tanh(to_local(x) * to_local(w)));
        },
        [](const Denses& in) { return tanh(in[0] * in[1]); });
    check_gradients<M<R, R>, LocalOf<double, dyn>>(
        mesh, {five_by_three, smooth({3}, 2)},
        [&](const auto& x, const auto& w) {
          return redistribute<S0, S1>(from_local<R, R>(mesh, x.shape(), tanh(to_local(x) * w))) * x;
        },
        [](const Denses& in) { return tanh(in[0] * in[1]) * in[0]; });
    check_gradients<M<S0, S1>>(
        mesh, {smooth({5, 7}, 1)},
        [&](const auto& x) { return from_local<S0, Partial<Max>>(mesh, Shape<dyn>{5}, max<1>(to_local(x))); },
        [](const Denses& in) { return max(in[0], 1); });
  });
}

TEST_CASE("elements that tie for a maximum share its gradient, wherever they are") {
  on_planes([](Plane mesh) {
    const auto x = place<V<S0, S0>>(mesh, {{5}, {7, 1, 7, -2, 7}}).requires_grad();
    backward(max(x));
    expect_close(values_of(x.grad()), {1. / 3, 0, 1. / 3, 0, 1. / 3}, 1e-12);
  });
}

TEST_CASE("gradients have their values' types, across casts and in 16 bits") {
  on_planes([](Plane mesh) {
    const Denses inputs{smooth({5, 9}, 1), smooth({3, 9}, 2)};
    const auto network = [](const Denses& in) { return gelu(linear(in[0], in[1])); };
    check_gradients<M<S0, R>, M<R, S0>>(
        mesh, inputs,
        [](const auto& x, const auto& w) { return cast<double>(gelu(linear(cast<float>(x), cast<f16>(w)))); }, network,
        4e-3);
    check_gradients<Matrix<S0, R, bf16>, Matrix<R, S0, bf16>>(
        mesh, inputs, [](const auto& x, const auto& w) { return gelu(linear(x, w)); }, network, 3e-2);
  });
}

TEST_CASE("the vector kernels give the slopes in float, far into the tails") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    Dense x = smooth({75}, 1) * ref::scalar(9);
    x.values.insert(x.values.end(), {0, 1e-30, -1e-30, 80, -80, 3e4, -3e4});
    x.shape = {Index(x.values.size())};
    const auto slope = [&](auto function) {
      const auto leaf = place<Vector<R, S0>>(mesh, x).requires_grad();
      backward(sum(function(leaf)));
      const Dense step = ref::scalar(1e-5);
      expect_close(values_of(leaf.grad()), ((function(x + step) - function(x - step)) / (step + step)).values, 3e-6);
    };
    slope([](const auto& v) { return gelu(v); });
    slope([](const auto& v) { return gelu_tanh(v); });
    slope([](const auto& v) { return silu(v); });
  });
}

TEST_CASE("gradients of a grouped linear layer, with an empty group") {
  on_mesh<Line>({1}, [](Line mesh) {
    const std::vector<Index> counts{2, 0, 3};
    check_gradients<LocalOf<double, dyn, dyn>, LocalOf<double, dyn, dyn, dyn>>(
        mesh, {five_by_three, smooth({3, 4, 3}, 2)},
        [&](const auto& x, const auto& w) { return GroupedLinear(w)(x, counts); },
        [](const Denses& in) {
          const auto weight = [&](Index g) { return drop(slice(in[1], 0, g, 1), 0); };
          return concat(linear(slice(in[0], 0, 0, 2), weight(0)), linear(slice(in[0], 0, 2, 3), weight(2)), 0);
        });
  });
}

#ifndef TYPESHARD_TEST_CUDA
// The dot products of x's rows with w.
struct RowDots {
  static constexpr Signature signature{"nk,k->n", Linearity::each, Dropped::summed};

  void kernel(auto y, auto x, auto w) const {
    for (Index i = 0; i < x.size(); ++i) y.data()[i / w.size()] += x.data()[i] * w.data()[i % w.size()];
  }

  void backward(auto dx, auto dw, auto dy, auto x, auto w) const {
    for (Index i = 0; i < x.size(); ++i) {
      dx.data()[i] = dy.data()[i / w.size()] * w.data()[i % w.size()];
      dw.data()[i % w.size()] += dy.data()[i / w.size()] * x.data()[i];
    }
  }
};

struct ForwardOnly {
  static constexpr Signature signature{"nk->nk"};
  void kernel(auto y, auto x) const { std::copy(x.data(), x.data() + x.size(), y.data()); }
};

TEST_CASE("a user's backward kernel is written for whole tensors, and is right for pieces and terms") {
  on_planes([](Plane mesh) {
    const auto dots = [](const auto& x, const auto& w) { return apply_op(RowDots{}, x, w); };
    const auto expected = [](const Denses& in) { return sum(in[0] * in[1], 1); };
    check_gradients<M<S0, S1>, V<R, R>>(mesh, {five_by_three, smooth({3}, 2)}, dots, expected);
    check_gradients<M<P, R>, V<R, R>>(mesh, {five_by_three, smooth({3}, 2)}, dots, expected);

    const auto x = place<M<S0, R>>(mesh, five_by_three).requires_grad();
    CHECK(mentions(error_of([&] { backward(sum(apply_op(ForwardOnly{}, x))); }), "the operation has no gradient"));
  });
}
#endif

}  // namespace
