// Tests the norms, embedding and cross-entropy, with their rows or their features split.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::integers;
using ref::sample;
using ref::scalar;

using Tiled = Matrix<S0, S1>;
using Nested = Matrix<Shard<1, 1>, S1>;
using Weight = Vector<R, R>;
using Ids = Vector<R, R, Index>;
using SplitIds = Vector<S0, R, Index>;

static_assert(!allowed<op::rms_norm, Matrix<R, P>, Weight> && !allowed<op::layer_norm, Tiled, Weight, Vector<P, R>>);
static_assert(!allowed<op::rms_norm, Matrix<R, S0>, Vector<R, S0>> && !allowed<op::rms_norm, Weight, Matrix<R, R>>);
static_assert(!allowed<op::rms_norm, Matrix<R, R, Index>, Ids> && !allowed<op::rms_norm, Tiled, Scalar<R, R>>);
static_assert(!allowed<op::layer_norm, Tiled, Weight, Vector<R, R, bf16>>);
static_assert(!allowed<op::embedding, Tiled, Weight> && !allowed<op::embedding, Tiled, SplitIds>);
static_assert(!allowed<op::embedding, Matrix<R, R>, Vector<R, P, Index>>);
static_assert(!allowed<op::cross_entropy, Matrix<R, P>, Ids> && !allowed<op::cross_entropy, Tiled, Weight>);
static_assert(!allowed<op::cross_entropy, Batch<R, R>, Ids> && !allowed<op::cross_entropy, Matrix<S1, R>, SplitIds>);

TEST_CASE("a norm over split features exchanges three numbers a row") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& shape : {Sizes{5, 37}, {3, 2}, {1, 1}, {0, 4}, {2, 0}, {2, 2100}}) {
      const Dense a = sample(shape, 1);
      const Dense w = sample({shape[1]}, 2);
      const Dense b = sample({shape[1]}, 3);
      const auto x = place<Tiled>(mesh, a);
      const auto weight = place<Weight>(mesh, w);
      const auto bias = place<Vector<R, S0>>(mesh, b);
      const Traffic statistics = gathered(mesh.size(tp{}), x.local().extent<0>() * 12);
      expect(typed<Tiled>(layer_norm(x, weight, bias, 1e-3)), layer_norm(a, w, b, 1e-3), statistics);
      expect(typed<Tiled>(rms_norm(x, weight, 0.5)), rms_norm(a, w, 0.5), statistics);
      expect(typed<Nested>(layer_norm(place<Nested>(mesh, a), weight, bias, 1e-3)), layer_norm(a, w, b, 1e-3),
             gathered(mesh.size(), shape[0] * 12));
      const auto rows = place<Matrix<S0, S0>>(mesh, a);
      expect(typed<Matrix<S0, S0>>(layer_norm(rows, weight, weight, 1e-3)), layer_norm(a, w, w, 1e-3));
      expect(rms_norm(rows, weight, 0), rms_norm(a, w, 0));
    }
  });
}

TEST_CASE("norms over several dimensions, in other element types, and of awkward rows") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({4, 3, 5}, 1);
    const Dense w = sample({3, 5}, 2);
    const auto weight = place<Matrix<R, R, bf16>>(mesh, w);
    expect(layer_norm(place<Batch<S2, S1>>(mesh, a), weight, weight, 1e-5), layer_norm(a, w, w, 1e-5),
           gathered(mesh.size(), 48));
    expect(typed<Batch<S0, S0, f16>>(rms_norm(place<Batch<S0, S0, f16>>(mesh, a), weight, 0)), rms_norm(a, w, 0));

    // The mean of the squares, less the square of the mean, would have no digits left.
    Dense far = sample({3, 8}, 3) + scalar(0x1p26);
    far.values[9] = ref::not_a_number;
    far.values[23] = ref::infinity;
    const Dense ones = integers({8}, 0, 1, 2);
    const auto x = place<Matrix<R, S1, double>>(mesh, far);
    const auto unit = place<Vector<R, R, double>>(mesh, ones);
    const Traffic statistics = gathered(mesh.size(tp{}), 72);
    expect(cast<float>(layer_norm(x, unit, unit, 0)), layer_norm(far, ones, ones, 0), statistics);
    expect(rms_norm(x, unit, 0), rms_norm(far, ones, 0), statistics);

    const auto longer = place<Vector<R, R, double>>(mesh, sample({9}, 1));
    expect.refusal([&] { rms_norm(x, longer, 0); }, {"in rms_norm: dimension 0, extent 9, other extent 8"});
    expect.refusal([&] { layer_norm(x, unit, unit, -1); }, {"eps is 0 or more", "in layer_norm: given -1"});
    expect.refusal([&] { rms_norm(x, unit, ref::not_a_number); }, {"eps is 0 or more"});
  });
}

TEST_CASE("embedding takes a table split by rows or by columns") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& size : {Sizes{5, 7, 9}, {1, 1, 3}, {3, 0, 2}, {3, 2, 0}}) {
      Dense table = sample({size[0], size[1]}, 1);
      // A product with one-hot rows would spread this to every id.
      if (size[1] > 0) table.values[0] = ref::infinity;
      const Dense tokens = integers({size[2]}, 2, 0, size[0]);
      const Dense rows = embedding(table, tokens);
      const auto ids = place<SplitIds>(mesh, tokens);
      expect.exactly(typed<Matrix<S0, P>>(embedding(place<Matrix<R, S0>>(mesh, table), ids)), rows);
      expect.exactly(typed<Tiled>(embedding(place<Matrix<R, S1>>(mesh, table), ids)), rows);
      const auto narrow = place<Vector<R, R, std::uint32_t>>(mesh, tokens);
      expect.exactly(typed<Matrix<P, P, bf16>>(embedding(place<Matrix<Shard<0, 1>, S0, bf16>>(mesh, table), narrow)),
                     rows);
    }
    const Dense table = sample({5, 2, 3}, 1);
    const Dense tokens = integers({3, 4}, 2, 0, 5);
    const auto y = embedding(place<Tensor<float, Shape<5, 2, 3>, Plane, R, P>>(mesh, table),
                             place<Matrix<S1, R, Index>>(mesh, tokens));
    expect.exactly(typed<Tensor<float, Shape<dyn, dyn, 2, 3>, Plane, S1, P>>(y), embedding(table, tokens));
  });
}

TEST_CASE("cross_entropy is the mean over the targets that count, wherever they lie") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    for (const Sizes& shape : {Sizes{7, 37}, {5, 3}, {1, 1}, {0, 3}}) {
      const Dense a = sample(shape, 1) * scalar(64);
      Dense t = integers({shape[0]}, 2, 0, shape[1]);
      if (shape[0] > 2) t.values[0] = t.values[1] = -100;
      const auto x = place<Tiled>(mesh, a);
      const auto targets = place<Ids>(mesh, t);
      const Traffic classes = gathered(mesh.size(tp{}), x.local().extent<0>() * 16);
      const Traffic rows = gathered(mesh.size(dp{}), 16);
      const Traffic both{classes.collectives + rows.collectives, classes.bytes_received + rows.bytes_received};
      expect(typed<Scalar<R, R>>(cross_entropy(x, targets)), cross_entropy(a, t), both);
      expect(cross_entropy(x, targets, {.label_smoothing = 0.25}), cross_entropy(a, t, 0.25), both);
      expect(cross_entropy(x, targets, {.label_smoothing = 1}), cross_entropy(a, t, 1), both);
      expect(cross_entropy(place<Nested>(mesh, a), targets), cross_entropy(a, t), gathered(mesh.size(), shape[0] * 16));
      expect(cross_entropy(place<Matrix<R, R>>(mesh, a), place<SplitIds>(mesh, t)), cross_entropy(a, t), rows);
      expect(cross_entropy(place<Matrix<R, R>>(mesh, a), targets), cross_entropy(a, t));
    }
    const Dense a = sample({3, 4, 5}, 3);
    const Dense t = integers({3, 4}, 4, 0, 5);
    const auto loss = cross_entropy(place<Batch<S1, S0, bf16>>(mesh, a), place<Matrix<R, R, std::int32_t>>(mesh, t),
                                    {.ignore_index = 2});
    expect(typed<Scalar<R, R>>(loss), cross_entropy(a, t, 0, 2), gathered(mesh.size(), 16));
  });
}

TEST_CASE("cross_entropy with masked classes, and with nothing to count") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    constexpr double inf = ref::infinity;
    const Dense a{{2, 4}, {-inf, -inf, 1, 2, ref::not_a_number, 0, 0, 0}};
    const auto x = place<Matrix<R, S1>>(mesh, a);
    const Traffic traffic = gathered(mesh.size(tp{}), 32);
    const auto loss = [&](double first, double second, double smoothing = 0) {
      return cross_entropy(x, place<Ids>(mesh, {{2}, {first, second}}), {.label_smoothing = smoothing});
    };
    expect(loss(2, -100), scalar(std::log(1 + std::exp(1.0))), traffic);
    expect(loss(0, -100), scalar(inf), traffic);
    expect(loss(2, -100, 0.1), scalar(inf), traffic);
    expect(loss(2, 3), scalar(ref::not_a_number), traffic);
    expect(loss(-100, -100), scalar(ref::not_a_number), traffic);

    const auto three = place<Ids>(mesh, {{3}, {0, 0, 0}});
    expect.refusal([&] { cross_entropy(x, three); }, {"in cross_entropy: dimension 0, extent 3, other extent 2"});
    const auto two = place<Ids>(mesh, {{2}, {0, 0}});
    expect.refusal([&] { cross_entropy(x, two, {.label_smoothing = 1.5}); }, {"between 0 and 1", "given 1.5"});
  });
}

TEST_CASE("an id or a target out of range is an error, also on ranks that would hold no such row") {
  for (const Index bad : {5, -1}) {
    const std::string facts = "given " + std::to_string(bad) + ", global 5";
    const Dense table = sample({5, 5}, 1);
    const Dense tokens{{5}, {0, 1, double(bad), 3, 4}};
    on_planes([&](Plane mesh) {
      const auto x = place<Matrix<S0, S0>>(mesh, table);
      const auto ids = place<Ids>(mesh, tokens);
      Expect(mesh).refusal([&] { piece(embedding(x, ids)); }, {"out of range", "in embedding", facts.c_str()});
    });
    on_planes([&](Plane mesh) {
      const auto x = place<Nested>(mesh, table);
      const auto ids = place<Ids>(mesh, tokens);
      Expect(mesh).refusal([&] { to_vector(cross_entropy(x, ids)); }, {"out of range", facts.c_str()});
    });
  }
}

}  // namespace
