// Adds two operations of one's own: one from portable primitives, and one with a kernel for each device.
#include <CLI/CLI.hpp>
#include <cmath>
#include <exception>
#include <iostream>
#include <string>
#include <typeshard/typeshard.hpp>

#include "support/command_line.hpp"
#include "support/run.hpp"

using namespace typeshard;

namespace {

struct tp : Axis<"tp"> {};

#ifdef TYPESHARD_WITH_CUDA
// On a GPU, each row gets a block of one thread, which is short to write and slow to run.
__global__ void decaying_sum(Index length, Index first_row, float decay, float* out, const float* x) {
  auto total = static_cast<float>(first_row + blockIdx.x);
  for (Index i = blockIdx.x * length; i < (blockIdx.x + 1) * length; ++i) out[i] = total = decay * total + x[i];
}
#endif

// The dot product of each row with a vector. It is a sum over `k`, so splitting that gives a Partial sum. It uses only
// the context's primitives, and so runs on any device.
struct RowDot {
  static constexpr Signature signature{"rk,k->r", Linearity::each, Dropped::summed};

  struct Times {
    TYPESHARD_KERNEL float operator()(float a, float b) const { return a * b; }
  };

  static auto forward(const auto& ctx, auto y, auto rows, auto vector) {
    ctx.template gemm<Transpose::nt>(ctx.unsqueeze(y), rows, vector);
    return ctx.save_for_backward(rows, vector);
  }

  static void backward(const auto& ctx, auto drows, auto dvector, auto dy, auto rows, auto vector) {
    ctx.map(Times{}, drows, ctx.unsqueeze(dy), vector);
    ctx.template gemm<Transpose::tn>(dvector, ctx.unsqueeze(dy), rows);
  }
};

// A running sum along each row, which decays, and starts from the row's global number. A capital letter is a
// dimension that the kernel needs whole.
struct DecayingSum {
  static constexpr Signature signature{"rK->rK"};
  float decay;

  void kernel(auto out, auto x) const {
    for (Index r = 0; r < x.template extent<0>(); ++r) {
      auto total = static_cast<float>(x.template offset<0>() + r);
      for (Index k = 0; k < x.template extent<1>(); ++k) out(r, k) = total = decay * total + x(r, k);
    }
  }

#ifdef TYPESHARD_WITH_CUDA
  template <class S>
  void kernel(Piece<float, S, Cuda> out, auto x) const {
    if (out.size() == 0) return;
    const auto [rows, length] = x.shape().to_array();
    cudaLaunchConfig_t config{};
    config.gridDim = static_cast<unsigned>(rows);
    config.blockDim = 1;
    config.stream = cuda_stream(out);
    const cudaError_t status =
        cudaLaunchKernelEx(&config, decaying_sum, length, x.template offset<0>(), decay, out.data(), x.data());
    if (status != cudaSuccess) throw Error("a kernel did not launch");
  }
#endif
};

void print(const auto& mesh, const char* name, const auto& x) {
  const std::vector<float> values = to_vector(x);
  if (mesh.rank() != 0) return;
  std::cout << name << ": " << layout_of(x) << " =";
  for (const float value : values) std::cout << ' ' << value;
  std::cout << '\n';
}

template <class Line>
void show(const Line& mesh) {
  const auto by_columns =
      tabulate<Shard<1>>(mesh, Shape<3, 5>{}, [](Index r, Index k) { return static_cast<float>(k - r); });
  auto weights = tabulate<Replicate>(mesh, Shape<5>{}, [](Index k) { return static_cast<float>(k); });
  const auto dots = apply_op(RowDot{}, by_columns, weights.requires_grad());
  print(mesh, "RowDot", dots);
  backward(sum(dots));
  print(mesh, "its vector's gradient", weights.grad());

  // Users' rules are asked, and enforced, like the library's own.
  using Refused = op::custom<DecayingSum>;
  static_assert(!allowed<Refused, decltype(by_columns)>);
  if (mesh.rank() == 0)
    std::cout << "DecayingSum of split rows would not compile:\n  " << refusal<Refused, decltype(by_columns)> << '\n';
  print(mesh, "DecayingSum", apply_op(DecayingSum{0.5F}, redistribute<tp, Shard<0>>(by_columns)));
}

}  // namespace

int main(int argc, char** argv) try {
  Index ranks = example::default_ranks(2);
  std::string device = "cpu";
  CLI::App app("Shows how to add an operation with a checked placement rule.");
  app.add_option("--ranks", ranks, "How many ranks share the work")->check(CLI::Range(1, 4096))->capture_default_str();
  example::add_device_option(app, device);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  example::on_device(device, [&](auto chosen) {
    using Line = Mesh<decltype(chosen), tp>;
    example::launch<Line>({ranks}, show<Line>);
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "custom_op: " << error.what() << '\n';
  return 1;
}
