// Tests QuantizedTensor: its values in every format, how it moves, its products and gradients, and the layers.
#include "gguf_reference.hpp"
#include "support/gradients.hpp"
#include "support/reproducible.hpp"
#include "train/saving.hpp"
#include "typeshard/dry_run.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
namespace gg = gguf_reference;

using Two = Shape<dyn, dyn>;
template <class Dp, class Tp>
using Packed = QuantizedTensor<Two, Plane, Dp, Tp>;

static_assert(std::same_as<decltype(quantize(Matrix<S0, S1>(), QuantType::q8_0)), Packed<S0, S1>>);
static_assert(std::same_as<decltype(linear(Matrix<R, S1>(), Packed<S0, S1>())), Matrix<S1, P>>);
static_assert(!allowed<op::quantized_linear<>, Matrix<R, P>, Packed<R, R>> &&
              !allowed<op::quantized_linear<>, Matrix<R, R, double>, Packed<R, R>> &&
              !allowed<op::quantized_linear<>, Matrix<R, S0>, Packed<R, S0>> &&
              !allowed<op::quantize_rows<>, Matrix<R, P>> &&
              !allowed<op::keeping_format<op::redistribute<R, P>>, Packed<R, R>>);

Dense dense(const gg::Weight& w) { return {w.shape, {w.values.begin(), w.values.end()}}; }

// One of each type. The plain ones' rows are not whole groups.
const std::vector<gg::Weight>& weights() {
  static const std::vector<gg::Weight> all = [] {
    std::vector<gg::Weight> list;
    for (const gg::Type& type : gg::types)
      list.push_back(gg::random_weight(type.name, type, {37, type.values > 1 ? 512 : 75}));
    return list;
  }();
  return all;
}

void with_file(const Sizes& sizes, const std::vector<gg::Weight>& stored,
               const std::function<void(const Plane&, const Gguf&)>& body) {
  stock::in_folder(sizes, [&](const Plane& mesh, const std::filesystem::path& folder) {
    stock::on_first(mesh, [&] { gg::write_gguf(folder / "w.gguf", stored); });
    body(mesh, Gguf(folder / "w.gguf"));
  });
}

// Values that rounding to 8 bits keeps, however their groups are cut: each has the magnitude 0 or 1, times its group's.
Dense representable(const Indices& shape, Index seed) {
  return ref::integers(shape, seed, -1, 1) *
         ref::generate({shape.back()}, [](const Indices& i) { return std::ldexp(1, int(i[0] / 32 % 3)); });
}

double distance(const Values& a, const Dense& b) {
  double error = 0, size = 0;
  for (std::size_t i = 0; i < b.values.size(); ++i) {
    error += std::pow(a.at(i) - b.values[i], 2);
    size += std::pow(b.values[i], 2);
  }
  return std::sqrt(error / size);
}

TEST_CASE("every format keeps its values through loading and any redistribution, even with splits inside blocks") {
  for (const Sizes& sizes : {Sizes{1, 1}, {1, 3}, {2, 2}}) {
    with_file(sizes, weights(), [](const Plane& mesh, const Gguf& file) {
      for (std::size_t i = 0; i < weights().size(); ++i) {
        const gg::Weight& w = weights()[i];
        CAPTURE(w.name);
        const auto q = load_quantized<S0, S1>(mesh, Two{w.shape[0], w.shape[1]}, file, w.name);
        const auto check = [&](const auto& moved) { CHECK(same_bits(values_of(dequantize(moved)), dense(w).values)); };
        CHECK(q.type() == gg::types[i].type);
        CHECK(to_string(q).starts_with(w.name + "[37, "));
        check(q);
        const auto columns = redistribute<S1, S1>(q, split_view(mesh, Index(i)));
        check(columns);
        check(redistribute<R, S0>(columns, mesh));
        const auto whole = redistribute<R, R>(columns);
        const Index collectives = mesh.traffic().collectives;
        const auto sliced = redistribute<S1, S0>(whole);
        CHECK(mesh.traffic().collectives == collectives);
        check(sliced);
      }
    });
  }
}

TEST_CASE("a rank reads, holds and receives only the groups of which it has a part") {
  with_file({1, 3}, {gg::random_weight("w", gg::types[5], {48, 2048})}, [](const Plane& mesh, const Gguf& file) {
    const auto q = load_quantized<R, S1>(mesh, Two{48, 2048}, file, "w");
    // Columns 0 to 683, to 1366, and to 2048, in Q4_K's blocks of 256 and groups of 32.
    const Index blocks = mesh.rank() == 1 ? 4 : 3, groups = 22;
    CHECK(file.bytes_read() == 48 * blocks * 144);
    CHECK(q.local_bytes() == 48 * (groups * 18 + blocks * 4) + groups * 16);
    Expect expect(mesh);
    redistribute<R, R>(q);
    expect.spent({1, 48 * (64 - groups) * 22});
  });
}

TEST_CASE("linear with a quantised weight, and its gradients, are those of the decoded weight") {
  for (const Sizes& sizes : {Sizes{1, 1}, {1, 3}, {2, 2}}) {
    with_file(sizes, weights(), [](const Plane& plain, const Gguf& file) {
      for (std::size_t i = 0; i < weights().size(); ++i) {
        const Dense w = dense(weights()[i]), bias = ref::sample({37}, 2);
        CAPTURE(weights()[i].name);
        const Plane mesh = i % 2 == 0 ? plain : split_view(plain, Index(i));
        const auto q = load_quantized<S0, S1>(mesh, Two{37, w.shape[1]}, file, weights()[i].name);
        for (const Index rows : {0, 1, 11}) {
          const Dense x = representable({rows, w.shape[1]}, 3);
          const auto input = place<Matrix<R, S1>>(mesh, x).requires_grad();
          const auto b = place<Vector<S0, R>>(mesh, bias).requires_grad();
          Expect expect(mesh);
          const auto y = linear(input, q, b);
          expect(y, ref::linear(x, w) + bias);
          if (rows != 11) continue;
          const Dense dy = weighted_backward(y);
          CHECK(distance(values_of(input.grad()), ref::matmul(dy, w)) < 1e-6);
          CHECK(distance(values_of(b.grad()), ref::sum(dy, 0)) < 1e-6);
        }
        const Dense x = ref::sample({9, w.shape[1]}, 4);
        CHECK(distance(values_of(linear(place<Matrix<R, R>>(mesh, x), q)), ref::linear(x, w)) < 0.006);
        // The weight is sliced to fit, and the terms are bf16.
        const auto narrow = linear(place<Matrix<R, S1, bf16>>(mesh, x), redistribute<R, R>(q));
        CHECK(distance(values_of(narrow), ref::linear(x, w)) < 0.012);
        const Dense ids = ref::integers({2, 5}, 5, 0, 36);
        Expect(mesh).exactly(embedding(q, place<Matrix<R, R, Index>>(mesh, ids)), ref::embedding(w, ids));
      }
    });
  }
}

TEST_CASE("quantize gives the same values on any mesh, within half a step of the originals") {
  const Dense x = ref::sample({5, 3, 48}, 1);
  on_planes_and_views([&](const Plane& mesh) {
    for (const auto& [type, steps] :
         {std::pair(QuantType::q8_0, 127.0), {QuantType::q4_0, 8.0}, {QuantType::f32, 1e9}}) {
      const Values whole = values_of(dequantize(quantize<2>(place<Batch<R, R>>(mesh, x), type)));
      CHECK(values_of(dequantize(quantize<2>(place<Batch<S1, S2>>(mesh, x), type))) == whole);
      CHECK(distance(whole, x) < 0.6 / steps);
    }
    Expect expect(mesh);
    const auto w = place<Batch<R, R>>(mesh, x);
    stock::expect_error([&] { quantize(w, QuantType::q4_k); }, {"Q4_K is only read from files", "Q8_0, Q4_0"});
    expect.refusal([&] { linear<2>(w, quantize(w, QuantType::q8_0)); }, {"rows 48, inputs 144"});
    expect.refusal([&] { quantize(w.requires_grad(), QuantType::q8_0); }, {"NoGrad"});
    // What has no finite scale must not pass for a number.
    Dense bad = x;
    bad.values[7] = ref::infinity;
    const auto q = quantize(place<Batch<R, R>>(mesh, bad), QuantType::q4_0);
    CHECK(std::isnan(values_of(dequantize(q))[7]));
    CHECK(!std::isfinite(values_of(linear(place<Batch<R, R>>(mesh, bad), q))[14]));
  });
}

// The same layers, plain or quantised, from one file.
template <class T>
struct Block {
  VocabParallelEmbedding<T, dyn, dyn, Plane, tp, S1> table;
  SelfAttention<T, dyn, Plane, tp> attend;
  SwiGluMlp<T, dyn, dyn, Plane, tp> mlp;

  Block(const Plane& mesh, const Gguf& file, Index kv_heads)
      : table(mesh, Two{11, 32}),
        attend(mesh, {.hidden = 32, .heads = 24, .kv_heads = kv_heads, .head_dim = 12}),
        mlp(mesh, Two{32, 96}, WithBias::no) {
    const auto fill = [&](const auto& weight, const std::string& name, const StoredAs& form = {}) {
      load_into(weight, file, std::same_as<T, float> ? name + "_decoded" : name, form);
    };
    fill(table.weight, "table");
    fill(attend.query.weight, "q");
    fill(attend.key.weight, "k" + std::to_string(kv_heads));
    fill(attend.value.weight, "k" + std::to_string(kv_heads));
    fill(attend.output.weight, "o");
    fill(mlp.gate_up, "up", {.parts = {{0, 1}}, .shape = {96, 32}});
    fill(mlp.gate_up, "gate", {.parts = {{0, 0}}, .shape = {96, 32}});
    fill(mlp.down.weight, "down");
  }

  // The logits, and the gradient of the embeddings. The tokens are split.
  std::pair<Values, Values> run(const Plane& mesh, Index sequences) const {
    const auto x = table(place<Matrix<R, R, Index>>(mesh, ref::slice(ref::integers({2, 7}, 1, 0, 10), 0, 0, sequences)))
                       .requires_grad();
    const auto h = x + attend(x * 0.5F) * 0.2F;
    const auto y = table.tied_head()(h + mlp(h * 0.25F));
    backward(sum(y));
    return {values_of(y), values_of(x.grad())};
  }
};

std::vector<gg::Weight> block_weights() {
  std::vector<gg::Weight> all;
  const auto add = [&](const std::string& name, std::size_t type, const Indices& shape) {
    gg::Weight w = all.emplace_back(gg::random_weight(name, gg::types[type], shape, unsigned(all.size())));
    w.name += "_decoded";
    w.id = 0;
    w.bytes.resize(4 * w.values.size());
    std::memcpy(w.bytes.data(), w.values.data(), w.bytes.size());
    all.push_back(w);
  };
  add("table", 0, {11, 32}), add("q", 1, {288, 32}), add("k1", 8, {12, 32}), add("k3", 9, {36, 32});
  add("o", 3, {32, 288}), add("gate", 2, {96, 32}), add("up", 10, {96, 32}), add("down", 4, {32, 96});
  return all;
}

TEST_CASE("layers hold quantised weights of mixed formats, on any ranks") {
  for (const Sizes& sizes : {Sizes{1, 1}, {1, 2}, {1, 5}}) {
    with_file(sizes, block_weights(), [](const Plane& mesh, const Gguf& file) {
      use_chunks(mesh);
      for (const Index kv_heads : {1, 3}) {
        const auto [y, dx] = Block<Quantized>(mesh, file, kv_heads).run(mesh, 2);
        const auto [plain_y, plain_dx] = Block<float>(mesh, file, kv_heads).run(mesh, 2);
        CHECK(distance(y, {{}, plain_y}) < 0.03);
        CHECK(distance(dx, {{}, plain_dx}) < 0.03);
      }
      const RowParallelLinear<Quantized, dyn, dyn, Plane, tp> layer(mesh, Two{32, 96}, WithBias::no);
      Expect(mesh).refusal([&] { layer(place<Matrix<R, S1>>(mesh, ref::sample({1, 96}, 1))); },
                           {"nothing has been loaded"});
      const SwiGluMlp<Quantized, dyn, dyn, Plane, tp> mlp(mesh, Two{32, 96}, WithBias::no);
      load_into(mlp.gate_up, file, "gate", {.parts = {{0, 0}}, .shape = {96, 32}});
      Expect(mesh).refusal([&] { mlp(place<Matrix<R, R>>(mesh, ref::sample({1, 32}, 1))); },
                           {"96 rows of Q4_1+unloaded"});
      stock::expect_error([&] { load_into(layer.weight, file, "gate"); }, {"'gate' has shape [96, 32]"});
      stock::expect_error([&] { load_into(layer.weight, file, "gate", {.order = {1, 0}}); }, {"cannot be transposed"});
      stock::expect_error([&] { quantize_into(layer.weight, QuantType::q8_0, file, "down"); }, {"cannot be quantised"});
      quantize_into(layer.weight, QuantType::q4_0, file, "gate_decoded", {.order = {1, 0}});
      const auto transposed = transpose<0, 1>(load<float, R, R>(mesh, Two{96, 32}, file, "gate_decoded"));
      CHECK(values_of(dequantize(layer.weight)) == values_of(dequantize(quantize(transposed, QuantType::q4_0))));
    });
  }
}

#ifndef TYPESHARD_TEST_CUDA
TEST_CASE("in reproducible mode quantised layers give one rank's bits on any mesh, and in any batch") {
  for (const Sizes& sizes : {Sizes{1, 2}, {1, 5}}) {
    with_file(sizes, block_weights(), [](const Plane& mesh, const Gguf& file) {
      make_reproducible(mesh);
      const Plane alone = with_split<tp>(mesh, mesh.size() == 2 ? Shares{0, 1} : Shares{1, 0, 0, 0, 0});
      for (const Index kv_heads : {1, 3}) {
        const auto [y, dx] = Block<Quantized>(mesh, file, kv_heads).run(mesh, 2);
        const auto [first_y, first_dx] = Block<Quantized>(alone, file, kv_heads).run(alone, 1);
        CHECK(same_bits({y.begin(), y.begin() + std::ssize(first_y)}, first_y));
        CHECK(same_bits({dx.begin(), dx.begin() + std::ssize(first_dx)}, first_dx));
        CHECK(distance(y, {{}, Block<float>(mesh, file, kv_heads).run(mesh, 2).first}) < 0.03);
      }
    });
  }
}

TEST_CASE("a dry run of a quantised layer has the real one's memory and traffic, and reads no data") {
  with_file({1, 3}, block_weights(), [](const Plane& real, const Gguf& file) {
    const auto run = [&]<class M>(const M& mesh) {
      const RowParallelLinear<Quantized, dyn, dyn, M, tp> layer(mesh, Two{32, 96}, WithBias::no);
      load_into(layer.weight, file, "down");
      const Index before = mesh.traffic().bytes_received;
      layer(zeros<float, R, S1>(mesh, Two{6, 96}));
      redistribute<R, S0>(layer.weight);
      return std::pair(layer.weight.local_bytes(), mesh.traffic().bytes_received - before);
    };
    std::pair<Index, Index> estimate;
    DryReport report;
    // A thread is one rank at a time.
    std::thread([&, rank = real.rank()] {
      report = dry_run<Mesh<Dry, dp, tp>>({1, 3}, rank, [&](const auto& mesh) { estimate = run(mesh); });
    }).join();
    CHECK(file.bytes_read() == 0);
    CHECK(report.flops == 2 * 6 * 32 * 32);
    CHECK(estimate == run(real));
  });
}
#endif

}  // namespace
