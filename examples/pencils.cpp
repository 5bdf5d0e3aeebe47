// Solves Poisson's equation in a box, by re-splitting a 3-D array between pencil layouts on a 2-D mesh of ranks.
//
// A pencil holds whole lines along one dimension. Sine transforms along z and y leave one tridiagonal system on each
// line along x.
#include <CLI/CLI.hpp>
#include <cmath>
#include <exception>
#include <iostream>
#include <numbers>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "support/command_line.hpp"
#include "support/run.hpp"

using namespace typeshard;

namespace {

struct rows : Axis<"rows"> {};
struct columns : Axis<"columns"> {};
using Ranks = Mesh<Cpu, rows, columns>;

using Points = Shape<dyn, dyn, dyn>;
using XPencils = Tensor<double, Points, Ranks, Shard<1>, Shard<2>>;
using YPencils = Tensor<double, Points, Ranks, Shard<0>, Shard<2>>;
using ZPencils = Tensor<double, Points, Ranks, Shard<0>, Shard<1>>;

// The phase step of sine wave `mode` between neighbouring points, out of n.
double phase(Index mode, Index n) { return std::numbers::pi * double(mode + 1) / double(n + 1); }

// The orthonormal sine transform along y or z, which is its own inverse. A program for large grids would call an FFT.
template <int Dim>
struct SineTransform {
  // A capital letter is a dimension that the kernel needs whole.
  static constexpr Signature signature{Dim == 1 ? "xYz->xYz" : "xyZ->xyZ"};

  static void kernel(auto out, auto in) {
    const auto [nx, ny, nz] = in.shape().to_array();
    const Index n = Dim == 1 ? ny : nz;
    const Index stride = Dim == 1 ? nz : 1;
    const Index blocks = Dim == 1 ? nx : nx * ny;
    for (Index mode = 0; mode < n; ++mode) {
      for (Index point = 0; point < n; ++point) {
        const double weight = std::sqrt(2 / double(n + 1)) * std::sin(phase(mode, n) * double(point + 1));
        for (Index block = 0; block < blocks; ++block) {
          double* to = out.data() + (block * n + mode) * stride;
          const double* from = in.data() + (block * n + point) * stride;
          for (Index i = 0; i < stride; ++i) to[i] += weight * from[i];
        }
      }
    }
  }
};

// Solves -u(i - 1) + diagonal u(i) - u(i + 1) = f(i) on each line along x, by Thomas's algorithm.
struct TridiagonalSolve {
  static constexpr Signature signature{"Xyz->Xyz"};

  static void kernel(auto u, auto f) {
    const auto [nx, ny, nz] = f.shape().to_array();
    std::vector<double> ratios(static_cast<std::size_t>(nx));
    double* ratio = ratios.data();
    for (Index j = 0; j < ny; ++j) {
      for (Index k = 0; k < nz; ++k) {
        // A line's wave numbers depend on the piece's offset in the whole grid.
        const double along_y = phase(f.template offset<1>() + j, f.template global_extent<1>().value());
        const double along_z = phase(f.template offset<2>() + k, f.template global_extent<2>().value());
        const double diagonal = 6 - 2 * std::cos(along_y) - 2 * std::cos(along_z);
        for (Index i = 0; i < nx; ++i) {
          ratio[i] = 1 / (diagonal - (i > 0 ? ratio[i - 1] : 0));
          u(i, j, k) = ratio[i] * (f(i, j, k) + (i > 0 ? u(i - 1, j, k) : 0));
        }
        for (Index i = nx - 2; i >= 0; --i) u(i, j, k) += ratio[i] * u(i + 1, j, k);
      }
    }
  }
};

// A kernel that is given the wrong pencils does not compile.
static_assert(!allowed<op::custom<TridiagonalSolve>, YPencils>);

// Each change of pencils is an all-to-all within the rows, or within the columns, of the mesh.
ZPencils solve(const ZPencils& f, auto report) {
  const ZPencils z = report("transform z", apply_op(SineTransform<2>{}, f));
  const YPencils y = report("transform y", apply_op(SineTransform<1>{}, redistribute<columns, Shard<2>>(z)));
  const XPencils x = report("solve x", apply_op(TridiagonalSolve{}, redistribute<rows, Shard<1>>(y)));
  const YPencils back = report("invert y", apply_op(SineTransform<1>{}, redistribute<rows, Shard<0>>(x)));
  return report("invert z", apply_op(SineTransform<2>{}, redistribute<columns, Shard<1>>(back)));
}

// A solution that is zero outside the box, and the right-hand side that the seven-point stencil gives it.
struct Problem {
  std::vector<Index> n{29, 22, 17};

  double solution(Index i, Index j, Index k) const {
    const bool is_inside = i >= 0 && i < n[0] && j >= 0 && j < n[1] && k >= 0 && k < n[2];
    return is_inside ? std::cos(0.3 * double(i) + 0.02 * double(j * k)) : 0;
  }

  double source(Index i, Index j, Index k) const {
    double f = 6 * solution(i, j, k);
    for (Index d = -1; d <= 1; d += 2) f -= solution(i + d, j, k) + solution(i, j + d, k) + solution(i, j, k + d);
    return f;
  }

  ZPencils sampled(const Ranks& mesh, double (Problem::*field)(Index, Index, Index) const) const {
    return tabulate<Shard<0>, Shard<1>>(mesh, Points{n[0], n[1], n[2]},
                                        [&](Index i, Index j, Index k) { return (this->*field)(i, j, k); });
  }
};

// The whole solution, on every rank.
std::vector<double> solve_on(const Ranks& mesh, const Problem& problem, const char* title) {
  if (mesh.rank() == 0) std::cout << title << ", on " << mesh.size(rows{}) << " x " << mesh.size(columns{}) << ":\n";
  Index received = 0;
  const ZPencils u = solve(problem.sampled(mesh, &Problem::source), [&](const char* step, const auto& x) {
    const Index bytes = mesh.traffic().bytes_received - received;
    received += bytes;
    if (mesh.rank() != 0) return x;
    std::cout << "  " << step << ": " << layout_of(x) << "; rank 0 holds " << x.local().shape() << " and received "
              << bytes << " bytes\n"
              << std::flush;
    return x;
  });

  // Each rank's largest error is one term of a maximum.
  const ZPencils error = u - problem.sampled(mesh, &Problem::solution);
  const double largest = std::sqrt(to_vector(max(error * error))[0]);
  if (mesh.rank() == 0) std::cout << "  largest error: " << largest << '\n';
  if (!(largest < 1e-9)) throw Error("the result does not solve the equation");
  return to_vector(u);
}

// As near to a square as the number allows.
std::vector<Index> factors_of(Index ranks) {
  auto side = static_cast<Index>(std::sqrt(double(ranks)));
  while (ranks % side != 0) --side;
  return {side, ranks / side};
}

}  // namespace

int main(int argc, char** argv) try {
  Problem problem;
  std::vector<Index> sizes = factors_of(example::default_ranks(6));
  CLI::App app("Solves Poisson's equation on a 3-D grid that is re-split between pencil layouts.");
  app.add_option("--points", problem.n, "The grid's points along x, y and z")
      ->expected(3)
      ->check(CLI::Range(1, 256))
      ->capture_default_str();
  app.add_option("--mesh", sizes, "The rows and columns of ranks")
      ->expected(2)
      ->check(CLI::Range(1, 64))
      ->capture_default_str();
  if (const auto status = example::parse(app, argc, argv)) return *status;

  example::launch<Ranks>({sizes[0], sizes[1]}, [&](const Ranks& mesh) {
    const std::vector<double> sharded = solve_on(mesh, problem, "Sharded");
    if (mesh.rank() != 0) return;
    launch<Ranks>({1, 1}, [&](const Ranks& alone) {
      if (solve_on(alone, problem, "Unsharded") != sharded) throw Error("the sharded result differs");
    });
    std::cout << "The two results are the same, bit for bit.\n";
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "pencils: " << error.what() << '\n';
  return 1;
}
