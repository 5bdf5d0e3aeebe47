// Tests quantised tensors: their bytes, how they move, their files, and `linear` in MXFP8.
#include <array>
#include <filesystem>
#include <numeric>

#include "reference.hpp"
#include "support/reproducible.hpp"
#include "train/saving.hpp"
#include "typeshard/mxfp8_safetensors.hpp"
#include "typeshard/quantized.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
namespace mxr = mx_reference;

using Blocked = Shape<dyn, dyn, 32>;
template <class Dp, class Tp>
using Mxfp8Batch = Mxfp8Tensor<Blocked, Plane, Dp, Tp>;

struct many : Axis<"many", 32> {};
using Wide = Mesh<Device, many>;
template <class S, class Placement>
using OnWide = Tensor<float, S, Wide, Placement>;

static_assert(std::same_as<decltype(quantize(Batch<S0, S1>())), Mxfp8Batch<S0, S1>>);
static_assert(!allowed<op::quantize, Batch<S0, S2>> && !allowed<op::quantize, Batch<S0, P>> &&
              !allowed<op::quantize, Batch<S0, S1, double>> && !allowed<op::quantize, OnWide<Shape<4, 64>, R>>);
static_assert(!allowed<op::quantized<op::redistribute<R, S2>>, Mxfp8Batch<S0, S1>> &&
              !allowed<op::quantized<op::redistribute<R, P>>, Mxfp8Batch<S0, S1>>);
using Linear = op::quantized<op::linear<>, Mxfp8<>>;
static_assert(allowed<Linear, OnWide<Shape<3, 2048>, S1>, OnWide<Shape<5, 2048>, S1>> &&
              !allowed<Linear, OnWide<Shape<3, 1536>, S1>, OnWide<Shape<5, 1536>, R>> &&
              !allowed<Linear, OnWide<Shape<3, 64>, R>, OnWide<Shape<64, 64>, S0>> &&
              !allowed<Linear, Matrix<R, P>, Matrix<R, R>>);

// [4, 5, 32]
Dense pytorch_inputs() {
  const auto floats = mxr::from_hex<float>(pytorch_blocks::inputs);
  return {{4, 5, 32}, {floats.begin(), floats.end()}};
}

bool same_values(const Values& a, const Values& b) {
  return std::ranges::equal(a, b, [](double x, double y) {
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  });
}

TEST_CASE("quantised bytes are PyTorch's on any mesh, for zeros, ties, subnormals, saturation, infinities and NaN") {
  on_planes([](Plane mesh) {
    const auto x = place<Batch<S0, S1>>(mesh, pytorch_inputs());
    const auto rounded_up = quantize(x);
    const auto floored = quantize<BlockScaling::floor>(x);
    CHECK(mesh.traffic().collectives == 0);
    CHECK(to_bytes(rounded_up) == mxr::pytorch_bytes(BlockScaling::round_up));
    CHECK(to_bytes(floored) == mxr::pytorch_bytes(BlockScaling::floor));
    CHECK(same_values(values_of(dequantize(rounded_up)),
                      mxr::pytorch_values(mxr::pytorch_bytes(BlockScaling::round_up))));
    CHECK(same_values(values_of(dequantize(floored)), mxr::pytorch_values(mxr::pytorch_bytes(BlockScaling::floor))));
    CHECK(same_values(values_of(dequantize(quantize(x, QuantType::mxfp8))), values_of(dequantize(rounded_up))));
  });
}

TEST_CASE("a quantised tensor is stored and sent at 8.25 bits a value") {
  const Dense values = mxr::uneven({5, 3, 32}, 1);
  on_planes([&](Plane mesh) {
    Expect expect(mesh);
    const auto x = place<Batch<S0, S1, bf16>>(mesh, values);
    const auto q = quantize(x);
    CHECK(q.local_bytes() * 8 * 100 == x.local().size() * 825);
    const auto check_move = [&]<class Dp, class Tp>(Dp /*dp*/, Tp /*tp*/) {
      const Traffic before = mesh.traffic();
      redistribute<Dp, Tp>(x);
      const Traffic halves{mesh.traffic().collectives - before.collectives,
                           mesh.traffic().bytes_received - before.bytes_received};
      expect.spent(halves);
      expect.exactly(dequantize<bf16>(typed<Mxfp8Batch<Dp, Tp>>(redistribute<Dp, Tp>(q))),
                     mxr::rounded(values, BlockScaling::round_up),
                     {halves.collectives, halves.bytes_received / 64 * 33});
    };
    check_move(R{}, R{});
    check_move(S1{}, S0{});
    check_move(S0{}, S0{});

    const auto on_line = redistribute<S0>(redistribute<R, R>(q), submesh<tp>(mesh));
    CHECK(to_bytes(on_line) == to_bytes(q));
    CHECK(values_of(dequantize(to_local(q))) == values_of(to_local(dequantize(q))));
    expect.refusal([&] { quantize(place<Batch<R, R>>(mesh, smooth({2, 2, 16}, 1))); }, {"is 32", "given 16"});
    expect.refusal([&] { quantize(place<Batch<R, R>>(mesh, values).requires_grad()); }, {"carries no gradient"});
  });
}

TEST_CASE("18432 features in blocks of 128 go to 32 ranks in whole blocks only") {
  static_assert(!allowed<op::reshape<>, OnWide<Shape<18432>, S0>, Shape<144, 4, 32>> &&
                !allowed<op::quantize, OnWide<Shape<144, 4, 32>, S2>>);
  const Dense values = mxr::uneven({144, 4, 32}, 2);
  on_mesh<Plane>({1, 32}, [&](Plane mesh) {
    const auto q = quantize(place<Batch<R, S0>>(mesh, values));
    const Index rank = mesh.rank();
    CHECK(q.local_bytes() == (rank < 28 ? 5 : rank == 28 ? 4 : 0) * (128 + 4));
    CHECK(to_bytes(q) == to_bytes(quantize(place<Batch<R, R>>(mesh, values))));
  });
}

template <class X, class W, BlockScaling Rule = BlockScaling::round_up>
void check_linear(const Plane& mesh, Index rows, Index out, Index in, double tolerance = 2e-6) {
  const Dense input = mxr::uneven({rows, in}, 1);
  const mxr::Linear layer{mxr::uneven({out, in}, 2), Rule};
  const auto x = place<X>(mesh, input).requires_grad();
  const auto w = place<W>(mesh, layer.w).requires_grad();
  const Index before = mesh.traffic().collectives;
  const auto y = typed<decltype(linear(x, w))>(linear(x, w, Mxfp8<Rule>{}));
  CHECK(mesh.traffic().collectives == before);
  expect_close(values_of(y), layer.forward(input).values, tolerance);
  const Dense dy = mxr::uneven({rows, out}, 3);
  backward(y, place<Matrix<R, R, typename X::element_type>>(mesh, dy));
  expect_close(values_of(x.grad()), layer.input_gradient(dy).values, tolerance);
  expect_close(values_of(w.grad()), layer.weight_gradient(dy, input).values, tolerance);
}

TEST_CASE("linear in MXFP8 rounds each operand of its three products from the original") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    for (const Index rows : {0, 1, 6, 45}) check_linear<Matrix<S0, R>, Matrix<R, S0>>(mesh, rows, 70, 96);
    check_linear<Matrix<S0, R>, Matrix<R, S0>>(mesh, 3, 2, 0);
    check_linear<Matrix<S0, R, bf16>, Matrix<R, S0>>(mesh, 19, 33, 64, 0x1p-8);
  });
  on_mesh<Plane>({2, 3}, [](Plane mesh) {
    Expect expect(mesh);
    check_linear<Matrix<S0, R>, Matrix<R, S0>>(mesh, 64, 94, 32);
    check_linear<Matrix<R, R>, Matrix<R, S1>, BlockScaling::floor>(mesh, 7, 5, 96);
    const auto matrix = [&](Index rows, Index columns) {
      return place<Matrix<R, R>>(mesh, smooth({rows, columns}, 1));
    };
    const auto cut = place<Matrix<R, S1>>(mesh, smooth({2, 64}, 1));
    expect.refusal([&] { linear(matrix(2, 64), cut, Mxfp8<>{}); }, {"would cut", "axis tp, dimension 1, local 22"});
    expect.refusal([&] { linear(matrix(2, 40), matrix(2, 40), Mxfp8<>{}); }, {"whole blocks of 32", "given 40"});
  });
}

TEST_CASE("a Partial gradient is summed before it is rounded") {
  on_mesh<Plane>({1, 2}, [](Plane mesh) {
    const Dense input = mxr::uneven({3, 32}, 1);
    const mxr::Linear layer{mxr::uneven({32, 32}, 2), BlockScaling::round_up};
    const Dense next = mxr::uneven({2, 32}, 3);
    const auto x = place<Matrix<R, R>>(mesh, input).requires_grad();
    backward(sum(linear(linear(x, place<Matrix<R, R>>(mesh, layer.w), Mxfp8<>{}), place<Matrix<R, S0>>(mesh, next))));
    const Dense dy = mxr::times({{3, 2}, Values(6, 1)}, mxr::flipped(next));
    expect_close(values_of(x.grad()), layer.input_gradient(dy).values, 2e-6);
  });
}

TEST_CASE("linear decodes a stored weight, whose blocks need not divide, and gives its input a gradient") {
  const mxr::Linear layer{mxr::uneven({67, 160}, 2), BlockScaling::round_up, true};
  for (const Index rows : {2, 17}) {
    const Dense input = mxr::uneven({rows, 160}, 1);
    const Dense expected = layer.forward(input);
    on_planes([&](Plane mesh) {
      Expect expect(mesh);
      const auto w = quantize(place<Batch<R, R>>(mesh, ref::reshape(layer.w, {67, 5, 32})));
      const auto x = place<Matrix<S0, R>>(mesh, input).requires_grad();
      const auto y = typed<Matrix<S0, P>>(linear(x, redistribute<tp, S1>(w)));
      expect(y, expected);
      const Dense dy = weighted_backward(y);
      expect_close(values_of(x.grad()), layer.input_gradient(dy).values, 2e-6);

      Expect after(mesh);
      const auto blocks = place<Batch<R, S1>>(mesh, ref::reshape(input, {rows, 5, 32}));
      after(typed<Matrix<R, P>>(linear<2>(blocks, w)), expected);
      after(typed<Matrix<S1, P>>(linear(quantize(blocks), redistribute<dp, S0>(w))), expected);
    });
  }
}

TEST_CASE("a stored weight's inputs may be more dimensions than its blocks, in reproducible mode too") {
  const mxr::Linear layer{mxr::uneven({19, 192}, 2), BlockScaling::round_up, true};
  const Dense input = mxr::uneven({3, 192}, 1);
  for (const bool is_reproducible : {false, std::same_as<Device, Cpu>}) {
    on_mesh<Plane>({2, 2}, [&](Plane mesh) {
      if (is_reproducible) make_reproducible(mesh);
      using Four = Shape<dyn, dyn, dyn, dyn>;
      const auto w = quantize(place<Tensor<float, Four, Plane, S0, S1>>(mesh, ref::reshape(layer.w, {19, 3, 2, 32})));
      CHECK(values_of(dequantize(to_local(w))) == values_of(to_local(dequantize(w))));
      const auto x = place<Tensor<float, Four, Plane, R, S1>>(mesh, ref::reshape(input, {3, 3, 2, 32})).requires_grad();
      const auto y = linear<3>(x, w);
      expect_close(values_of(y), layer.forward(input).values, 2e-6);
      const Dense dy = weighted_backward(y);
      expect_close(values_of(x.grad()), layer.input_gradient(dy).values, 2e-6);
    });
  }
}

TEST_CASE("products and gradients larger than one tile") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    // Rows of 32 equal values, which need no rounding.
    const auto steps = [&](Index rows, Index length) {
      return tabulate<R, R>(mesh, Shape<dyn, dyn>{rows, length},
                            [](Index i, Index j) { return float((i + j / 32) % 13 + 1); });
    };
    for (const auto& [rows, out, blocks] : {std::array<Index, 3>{8200, 2, 1}, {17, 2100, 1}, {1, 22000, 3}}) {
      const auto x = steps(rows, 32 * blocks).requires_grad();
      const auto w = steps(out, 32 * blocks);
      const auto y = linear(x, quantize(reshape<R, R>(w, Blocked{out, blocks})));
      CHECK(to_vector(y) == to_vector(linear(x, w)));
      if (rows > 1) continue;
      backward(sum(y));
      CHECK(to_vector(x.grad()) == to_vector(sum<0>(w)));
    }
  });
}

TEST_CASE("quantised tensors are saved as PyTorch saves them, and load on any mesh") {
  const auto beside = std::filesystem::path(__FILE__).parent_path() / "pytorch.safetensors";
  const Safetensors pytorch(std::filesystem::exists(beside) ? beside : "tests/quant/pytorch.safetensors");
  for (const Sizes& sizes : {Sizes{1, 1}, {3, 2}, {1, 4}}) {
    stock::in_folder(sizes, [&](const Plane& mesh, const std::filesystem::path& folder) {
      const auto w = typed<Mxfp8Batch<S0, S1>>(load_mxfp8<S0, S1>(mesh, Blocked{4, 5}, pytorch, "w"));
      CHECK(to_bytes(w) == mxr::pytorch_bytes(BlockScaling::round_up));
      Mxfp8Writer writer(mesh);
      writer.add("w", w);
      writer.add("again", redistribute<R, S1>(w));
      writer.write(folder / "ours");
      const auto flat = quantize(place<Matrix<S0, S0>>(mesh, ref::reshape(pytorch_inputs(), {20, 32})));
      Mxfp8Writer other(mesh);
      other.add("w", flat);
      other.write(folder / "flat");
      CHECK(to_bytes(load_mxfp8<S0, S0>(mesh, flat.shape(), Safetensors(folder / "flat"), "w")) == to_bytes(w));
      const Safetensors ours(folder / "ours");
      CHECK(ours.shape("w") == pytorch.shape("w"));
      CHECK(ours.shape("w_scale") == pytorch.shape("w_scale"));
      CHECK(files_of(ours).entry("w_scale").dtype.name == "F8_E8M0");
      for (const char* name : {"w", "again"}) {
        CHECK(to_bytes(load_mxfp8<S0, S1>(mesh, Blocked{4, 5}, ours, name)) == to_bytes(w));
      }

      CHECK(mentions(error_of([&] { load_mxfp8<S0, S1>(mesh, Blocked{5, 4}, ours, "w"); }), "has shape [4, 160]"));
      CHECK(mentions(error_of([&] { load_mxfp8<S0, S1>(mesh, Blocked{4, 5}, ours, "w_scale"); }), "expected F8_E4M3"));
      writer.add("w_scale", w);
      CHECK(mentions(error_of([&] { writer.write(folder / "ours"); }), "already taken"));
      CHECK(Safetensors(folder / "ours").names().size() == 4);
    });
  }
}

TEST_CASE("every value and every scale decodes as PyTorch's types say, in products too") {
  Mxfp8Bytes bytes;
  for (int i = 0; i < 256 * 32; ++i) bytes.values.push_back(std::uint8_t(i));
  for (int i = 0; i < 256; ++i) bytes.scales.push_back(std::uint8_t(i));
  const io_fixtures::ScratchFolder folder;
  const Safetensors file(folder.write(
      "all",
      io_fixtures::safetensors_bytes(R"({"w":{"dtype":"F8_E4M3","shape":[256,32],"data_offsets":[0,8192]},)"
                                     R"("w_scale":{"dtype":"U8","shape":[256,1],"data_offsets":[8192,8448]}})",
                                     io_fixtures::bytes_of(bytes.values) + io_fixtures::bytes_of(bytes.scales))));
  const Values expected = mxr::pytorch_values(bytes);
  on_mesh<Plane>({1, 1}, [&](Plane mesh) {
    const auto w = load_mxfp8<S0, S1>(mesh, Blocked{256, 1}, file, "w");
    CHECK(same_values(values_of(dequantize(w)), expected));
    for (const Index rows : {1, 20}) {
      const Values y = values_of(linear(place<Matrix<R, R>>(mesh, {{rows, 32}, Values(std::size_t(rows * 32), 1)}), w));
      // Every fourth block holds a NaN.
      for (Index j = 100; j < 140; ++j) {
        const double sum = std::accumulate(expected.begin() + j * 32, expected.begin() + (j + 1) * 32, 0.0);
        CHECK((j % 4 == 3 ? std::isnan(ref::item(y, j)) : ref::item(y, j) == sum));
      }
    }
  });
}

}  // namespace
