// Layers that overlap their collectives give the values, gradients and traffic of those that do not.
#include <cstdint>
#include <typeshard/train.hpp>
#include <vector>

#include "support/gradients.hpp"

namespace {

using namespace typeshard;
using namespace support;

struct Outcome {
  std::vector<Values> values;
  Traffic traffic;
};

enum class Saving : std::uint8_t { all, pieces, recomputed, fully_sharded };

// Two micro-batches through three residual blocks, of which the first two share their weights.
template <class X>
Outcome train(const Plane& mesh, const Indices& shape, Saving saving) {
  using T = typename X::element_type;
  const Index hidden = shape.back();
  const SwiGluMlp<T, dyn, dyn, Plane, tp> gated(mesh, Shape<dyn, dyn>{hidden, 7}, Key{1});
  const GeluMlp<T, dyn, dyn, Plane, tp> plain(mesh, Shape<dyn, dyn>{hidden, 5}, Key{2});
  if (saving == Saving::fully_sharded) fully_shard<dp>(gated);
  Parameters(gated).requires_grad();
  Parameters(plain).requires_grad();
  const X x = place<X>(mesh, smooth(shape, 3)).requires_grad();
  const auto model = [&](X h) {
    const Gathered use(gated);
    for (int i = 0; i < 2; ++i) h = h + gated(h);
    return h + plain(h);
  };
  const Traffic before = mesh.traffic();
  X y;
  accumulate_grad(mesh, [&] {
    for (int i = 0; i < 2; ++i) {
      if (saving == Saving::pieces) {
        const SavePieces scope(mesh);
        y = model(x);
      } else {
        y = saving == Saving::recomputed ? recompute(model, x) : model(x);
      }
      weighted_backward(y);
    }
  });
  const Traffic after = mesh.traffic();
  return {{values_of(y), values_of(x.grad()), values_of(gather_grad(gated.gate_up)),
           values_of(gather_grad(gated.down.weight)), values_of(plain.up.weight.grad()),
           values_of(plain.up.bias.grad()), values_of(plain.down.weight.grad()), values_of(plain.down.bias.grad())},
          {after.collectives - before.collectives, after.bytes_received - before.bytes_received}};
}

template <class X>
void check_overlap(const Indices& shape, double tolerance) {
  for (const Sizes& sizes : {Sizes{1, 2}, {1, 3}, {2, 2}}) {
    on_mesh<Plane>(sizes, [&](const Plane& mesh) {
      for (const Saving saving : {Saving::all, Saving::pieces, Saving::recomputed, Saving::fully_sharded}) {
        device_mesh_of(mesh).rank().force_chunk_size({});
        const Outcome whole = train<X>(mesh, shape, saving);
        use_chunks(mesh);
        const Outcome chunked = train<X>(mesh, shape, saving);
        for (std::size_t k = 0; k < whole.values.size(); ++k)
          expect_close(chunked.values[k], whole.values[k], tolerance);
        CHECK(chunked.traffic.collectives == whole.traffic.collectives);
        CHECK(chunked.traffic.bytes_received == whole.traffic.bytes_received);
      }
    });
  }
}

TEST_CASE("overlap changes neither the gradients nor the traffic, however activations are saved") {
  check_overlap<Batch<S0, S1>>({3, 11, 4}, 1e-5);
  check_overlap<Batch<S0, S1>>({1, 2, 3}, 1e-5);
  check_overlap<Matrix<S0, R>>({13, 4}, 1e-5);
  check_overlap<Matrix<S0, S0, bf16>>({13, 4}, 3e-2);
}

TEST_CASE("replicas of a gradient have the same bits, although each rank gets dy's chunks in its own order") {
  on_mesh<Plane>({1, 3}, [](const Plane& mesh) {
    use_chunks(mesh);
    const Dense rows = smooth({40, 5}, 1), dy = smooth({40, 6}, 3);
    const auto w = place<Matrix<R, R>>(mesh, smooth({6, 5}, 2)).requires_grad();
    backward(redistribute<R, S0>(linear(place<Matrix<R, R>>(mesh, rows), w)), place<Matrix<R, S0>>(mesh, dy));
    Expect expect(mesh);
    expect(w.grad(), matmul(transpose(dy, 0, 1), rows));
  });
}

TEST_CASE("copies of a submesh may differ in whether they delay a gradient") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto line = submesh<tp>(mesh);
    const auto gradient_with = [&](detail::ChunkSize size) {
      device_mesh_of(mesh).rank().force_chunk_size(size);
      const auto x = place<Matrix<R, R>>(mesh, smooth({15, 4}, 1)).requires_grad();
      const auto own = to_local(redistribute<S0, R>(tanh(x)));
      const auto w = normal<float, S0>(line, Shape<dyn, dyn>{6, 4}, Key{1}).requires_grad();
      const Shape<dyn, dyn> shape{Index{own.extent<0>()}, 4};
      const auto y = redistribute<R>(linear(from_local<R>(line, shape, own), w));
      backward(sum(from_local<S0, R>(mesh, Shape<dyn, dyn>{15, 6}, to_local(y))));
      return values_of(x.grad());
    };
    // The copies' inputs have 128 and 112 bytes.
    expect_close(gradient_with({1, 60}), gradient_with({}), 1e-5);
  });
}

}  // namespace
