// Compares the GPU's kernels with the CPU's at sizes that reach their long rows, chunks, tails and unaligned paths.
#include <cmath>
#include <cstdint>

#include "cuda/support.hpp"

namespace {

using namespace typeshard;
using namespace support;

template <class X, class Y>
void check_close(const X& x, const Y& y, double tolerance, detail::SourceLocation where = {}) {
  const auto given = to_vector(x);
  const auto wanted = to_vector(y);
  std::size_t wrong = given.size() == wanted.size() ? 0 : 1;
  for (std::size_t i = 0; i < given.size() && wrong == 0; ++i) {
    const auto want = static_cast<double>(wanted[i]);
    wrong += std::abs(static_cast<double>(given[i]) - want) <= tolerance * (1 + std::abs(want)) ? 0U : 1U;
  }
  if (wrong > 0) ADD_FAIL_CHECK_AT(where.file, where.line, "the GPU's result differs from the CPU's");
}

// Runs one computation on each device.
template <class F>
void compare(const Line& mesh, double tolerance, F compute, detail::SourceLocation where = {}) {
  check_close(compute(mesh), compute(cpu_mesh(mesh)), tolerance, where);
}

template <class Placed, class T = float>
auto noise(const auto& mesh, Index rows, Index columns, int seed = 1) {
  return normal<T, Placed>(mesh, Sides{rows, columns}, Key{seed});
}

TEST_CASE("random numbers have the CPU's bits") {
  on_mesh<Line>({3}, [](Line mesh) {
    for (const Index columns : {1, 3, 50}) {
      compare(mesh, 0, [&](auto on) { return noise<S1, double>(on, 9, columns); });
      compare(mesh, 0, [&](auto on) { return dropout(noise<S1, bf16>(on, 9, columns), 0.4, Key{2}); });
    }
  });
}

TEST_CASE("row kernels agree with the CPU on long rows, aligned or not, whole or split") {
  on_mesh<Line>({2}, [](Line mesh) {
    for (const Index length : {1030, 2 * 4099 + 8}) {
      const auto norm = [&]<class Placed>(auto on, Placed) {
        const auto weight = normal<float, R>(on, Shape<dyn>{length}, Key{3});
        return layer_norm(noise<Placed>(on, 3, length) + 10, weight, weight, 1e-5);
      };
      compare(mesh, 2e-5, [&](auto on) { return norm(on, S0{}); });
      compare(mesh, 2e-5, [&](auto on) { return norm(on, S1{}); });
      compare(mesh, 1e-5, [&](auto on) { return softmax<1>(noise<S0>(on, 3, length)) * length; });
      compare(mesh, 1e-5, [&](auto on) { return softmax<1>(noise<S1>(on, 3, length)) * length; });
      compare(mesh, 0, [&](auto on) { return top_k<1>(noise<S1, bf16>(on, 2, length), 40).indices; });
    }
    for (const auto& sizes : {std::pair<Index, Index>{700, 6}, {3, 3000}}) {
      compare(mesh, 1e-5, [&](auto on) {
        const auto targets =
            tabulate<R>(on, Shape<dyn>{sizes.first}, [](Index i) { return i % 7 == 1 ? -100 : i % 6; });
        return cross_entropy(noise<S1>(on, sizes.first, sizes.second), targets);
      });
    }
  });
}

TEST_CASE("elementwise kernels take aligned rows over several blocks, with scalars and broadcast operands") {
  on_mesh<Line>({1}, [](Line mesh) {
    for (const Index rows : {1, 37, 130}) {
      compare(mesh, 0, [&](auto on) {
        const auto bias = normal<bf16, R>(on, Shape<dyn>{72}, Key{2});
        return cast<float>(2 - (noise<R, bf16>(on, rows, 72) + bias));
      });
    }
  });
}

TEST_CASE("gelu of 16-bit values is off by little more than its rounding, far into its tail") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto x = tabulate<R>(mesh, Shape<dyn>{800}, [](Index i) { return bf16(static_cast<float>(i - 400) / 32); });
    const auto inputs = to_vector(x);
    const auto results = to_vector(gelu(x));
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const double value = static_cast<float>(inputs[i]);
      const double exact = value * std::erfc(-value / std::sqrt(2.0)) / 2;
      wrong += std::abs(static_cast<float>(results[i]) - exact) <= std::abs(exact) / 250 ? 0U : 1U;
    }
    CHECK(wrong == 0);
  });
}

TEST_CASE("the best of a long row are found across its chunks, with ties and NaN") {
  on_mesh<Line>({2}, [](Line mesh) {
    const auto scores = [](const auto& on) {
      return tabulate<S1>(on, Sides{2, 24601}, [](Index i, Index j) {
        return i == 1 && j % 5000 == 4999 ? std::nanf("") : static_cast<float>(j * 37 % 4001);
      });
    };
    compare(mesh, 0, [&](auto on) { return top_k<1>(scores(on), 9).indices; });
    compare(mesh, 0, [&](auto on) { return argmax<1>(scores(on)); });
  });
}

TEST_CASE("softmax rescales as a long row rises, past whole tiles of -inf") {
  on_mesh<Line>({1}, [](Line mesh) {
    compare(mesh, 1e-5, [](auto on) {
      const auto rising = [](Index, Index j) { return j < 5000 ? -HUGE_VALF : static_cast<float>(j) / 2048; };
      return softmax<1>(tabulate<R>(on, Sides{1, 14001}, rising)) * 14001;
    });
  });
}

TEST_CASE("transposes in tiles reach every element, of every size") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto check = [&]<class T>(T) {
      const auto cube = [](auto on) { return normal<T, R>(on, Shape<dyn, dyn, dyn>{67, 3, 130}, Key{1}); };
      compare(mesh, 0, [&](auto on) { return transpose<0, 2>(cube(on)); });
      compare(mesh, 0, [&](auto on) { return transpose<1, 2>(transpose<0, 1>(cube(on))); });
    };
    check(bf16{});
    check(float{});
    check(double{});
  });
}

TEST_CASE("a batch of products is one call, at odd steps and with an operand reused") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto a = normal<float, R>(mesh, Shape<dyn, dyn, dyn>{4, 3, 5}, Key{1});
    const auto b = normal<float, R>(mesh, Shape<dyn, dyn, dyn>{4, 5, 7}, Key{2});
    const auto c = zeros<float, R>(mesh, Shape<dyn, dyn, dyn>{4, 3, 7});
    const detail::Product<float, float> problem{
        3, 7, 5, a.local().data(), b.local().data(), nullptr, c.mutable_local().data()};
    const auto multiply = [&](Index a_step) {
      detail::Kernels<Cuda>::batched_gemm<Transpose::nn>(device_mesh_of(mesh).rank().queue(), problem, 4, a_step, 35);
    };
    multiply(15);
    check_close(c, matmul(to_cpu(a), to_cpu(b)), 1e-5);
    multiply(0);
    check_close(c, matmul(reshape<R>(slice<0>(to_cpu(a), 0, 1), Sides{3, 5}), to_cpu(b)), 1e-5);
  });
}

TEST_CASE("long reductions take several passes and lose nothing") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto whole = [](const auto& on, Index rows, Index columns) {
      return tabulate<R>(on, Sides{rows, columns}, [](Index i, Index j) { return (i * 31 + j * 17) % 1001 - 300; });
    };
    for (const auto& sizes : {std::pair<Index, Index>{2, 30011}, {9003, 3}, {70, 37}}) {
      compare(mesh, 0, [&](auto on) { return sum<0>(whole(on, sizes.first, sizes.second)); });
      compare(mesh, 0, [&](auto on) { return sum<1>(whole(on, sizes.first, sizes.second)); });
    }
    // In bf16, a sum of ones stops at 256.
    const auto ones = zeros<bf16, R>(mesh, Sides{16384, 2}) + 1;
    CHECK(static_cast<float>(to_vector(sum(ones))[0]) == 32768);
    CHECK(static_cast<float>(to_vector(mean<0>(ones))[1]) == 1);
  });
}

TEST_CASE("products agree with the CPU for mixed types and unaligned operands") {
  on_mesh<Line>({2}, [](Line mesh) {
    const auto bias = [](auto on) { return normal<float, R>(on, Shape<dyn>{6}, Key{4}); };
    // Rank 1 reads its rows of the replicated weight in place, at an odd offset.
    compare(mesh, 1e-5,
            [&](auto on) { return linear(noise<R>(on, 5, 7), noise<R>(on, 6, 7, 2), redistribute<S0>(bias(on))); });
    compare(mesh, 1e-5, [&](auto on) { return linear(noise<S0>(on, 5, 40), noise<R, bf16>(on, 6, 40, 2), bias(on)); });
    // Rank 0 has too many rows to read the weights as they are, and rank 1 has few enough.
    compare(mesh, 1e-4,
            [&](auto on) { return linear(noise<S0>(on, 17, 1101), noise<R, bf16>(on, 6, 1101, 2), bias(on)); });
    compare(mesh, 8e-3, [&](auto on) { return linear(noise<S0, bf16>(on, 5, 40), noise<R, f16>(on, 6, 40, 2)); });
    compare(mesh, 8e-3, [&](auto on) {
      return linear(noise<S0, bf16>(on, 5, 40), noise<R, bf16>(on, 6, 40, 2), cast<bf16>(bias(on)));
    });
  });
}

TEST_CASE("the product that gives a weight's gradient reads its left operand transposed") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto check = [&]<class X, class W>(X, W) {
      const auto a = cast<X>(counting<R>(mesh, 4, 3, -5));
      const auto b = cast<W>(counting<R>(mesh, 4, 5, -9));
      const auto c = zeros<X, R>(mesh, Sides{3, 5});
      const detail::Product<X, W> problem{
          3, 5, 4, a.local().data(), b.local().data(), nullptr, c.mutable_local().data()};
      detail::gemm<Cuda, Transpose::tn>(device_mesh_of(mesh).rank(), problem, {"outer", detail::SourceLocation{}});
      check_close(c, matmul(transpose<0, 1>(a), b), 0);
    };
    check(float{}, float{});
    check(bf16{}, float{});
    check(int{}, int{});
  });
}

TEST_CASE("a float bias is added to a 16-bit product before the one rounding") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto x = zeros<bf16, R>(mesh, Shape<1, 1>{}) + 16;
    const auto bias = zeros<float, R>(mesh, Shape<1>{}) - 255.5;
    CHECK(static_cast<float>(to_vector(linear(x, x, bias))[0]) == 0.5F);
  });
}

TEST_CASE("an upload larger than the pinned memory arrives whole, and strided") {
  on_mesh<Line>({2}, [](Line mesh) {
    constexpr Index columns = 18'000'006;
    static const std::vector<std::int64_t> whole = [] {
      std::vector<std::int64_t> values(columns);
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::int64_t>(i);
      return values;
    }();
    const auto own = piece(distribute<S1>(mesh, View{whole.data(), Sides{3, columns / 3}}));
    const Index width = columns / 6;
    std::size_t wrong = 0;
    for (Index i = 0; i < 3 * width; i += 997) {
      wrong += own.at(detail::to_size(i)) == i / width * 2 * width + mesh.rank() * width + i % width ? 0U : 1U;
    }
    CHECK(wrong == 0);
  });
}

}  // namespace
