// Solves the screened Poisson equation in a periodic box, by re-splitting a complex 3-D array between pencil layouts on
// a 2-D mesh of ranks.
//
// A pencil holds whole lines along one dimension. After a Fourier transform along each of the three, the equation is
// one division for each wave.
#include <CLI/CLI.hpp>
#include <cmath>
#include <complex>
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

using Complex = std::complex<double>;
using Points = Shape<dyn, dyn, dyn>;
using XPencils = Tensor<Complex, Points, Ranks, Shard<1>, Shard<2>>;
using YPencils = Tensor<Complex, Points, Ranks, Shard<0>, Shard<2>>;
using ZPencils = Tensor<Complex, Points, Ranks, Shard<0>, Shard<1>>;

// The phase step of wave `mode` between neighbouring points, out of n.
double phase(Index mode, Index n) { return 2 * std::numbers::pi * double(mode % n) / double(n); }

// The unitary Fourier transform along one dimension. A program for large grids would call an FFT.
template <int Dim>
struct Fourier {
  // A capital letter is a dimension that the kernel needs whole.
  static constexpr Signature signature{Dim == 0 ? "Xyz->Xyz" : (Dim == 1 ? "xYz->xYz" : "xyZ->xyZ")};

  // -1 forwards, and 1 backwards.
  double sign;

  void kernel(auto out, auto in) const {
    const auto [nx, ny, nz] = in.shape().to_array();
    const Index n = Dim == 0 ? nx : (Dim == 1 ? ny : nz);
    const Index stride = Dim == 0 ? ny * nz : (Dim == 1 ? nz : 1);
    const Index blocks = Dim == 0 ? 1 : (Dim == 1 ? nx : nx * ny);
    for (Index mode = 0; mode < n; ++mode) {
      for (Index point = 0; point < n; ++point) {
        const Complex weight = std::polar(1 / std::sqrt(double(n)), sign * phase(mode * point, n));
        for (Index block = 0; block < blocks; ++block) {
          Complex* to = out.data() + (block * n + mode) * stride;
          const Complex* from = in.data() + (block * n + point) * stride;
          for (Index i = 0; i < stride; ++i) to[i] += weight * from[i];
        }
      }
    }
  }
};

// A kernel that is given the wrong pencils does not compile.
static_assert(!allowed<op::custom<Fourier<0>>, YPencils>);

// What the seven-point stencil of u - laplacian(u) multiplies each wave by.
XPencils eigenvalues(const Ranks& mesh, const Points& points) {
  const auto n = points.to_array();
  return tabulate<Shard<1>, Shard<2>>(mesh, points, [&](Index i, Index j, Index k) {
    return Complex(7 - 2 * (std::cos(phase(i, n[0])) + std::cos(phase(j, n[1])) + std::cos(phase(k, n[2]))));
  });
}

// Each change of pencils is an all-to-all within the rows, or within the columns, of the mesh.
ZPencils solve(const ZPencils& f, auto report) {
  const ZPencils z = report("transform z", apply_op(Fourier<2>{-1}, f));
  const YPencils y = report("transform y", apply_op(Fourier<1>{-1}, redistribute<columns, Shard<2>>(z)));
  const XPencils x = report("transform x", apply_op(Fourier<0>{-1}, redistribute<rows, Shard<1>>(y)));
  const XPencils solved = report("divide, invert x", apply_op(Fourier<0>{1}, x / eigenvalues(f.mesh(), f.shape())));
  const YPencils back = report("invert y", apply_op(Fourier<1>{1}, redistribute<rows, Shard<0>>(solved)));
  return report("invert z", apply_op(Fourier<2>{1}, redistribute<columns, Shard<1>>(back)));
}

// A periodic solution, and the right-hand side that the stencil gives it.
struct Problem {
  std::vector<Index> n{29, 22, 17};

  Complex solution(Index i, Index j, Index k) const {
    return std::polar(1.0, 0.3 * double((i + n[0]) % n[0]) + 0.02 * double((j + n[1]) % n[1] * ((k + n[2]) % n[2])));
  }

  Complex source(Index i, Index j, Index k) const {
    Complex f = 7.0 * solution(i, j, k);
    for (Index d = -1; d <= 1; d += 2) f -= solution(i + d, j, k) + solution(i, j + d, k) + solution(i, j, k + d);
    return f;
  }

  ZPencils sampled(const Ranks& mesh, Complex (Problem::*field)(Index, Index, Index) const) const {
    return tabulate<Shard<0>, Shard<1>>(mesh, Points{n[0], n[1], n[2]},
                                        [&](Index i, Index j, Index k) { return (this->*field)(i, j, k); });
  }
};

// The whole solution, on every rank.
std::vector<Complex> solve_on(const Ranks& mesh, const Problem& problem, const char* title) {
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

  double largest = 0;
  for (const Complex error : to_vector(u - problem.sampled(mesh, &Problem::solution))) {
    if (std::isnan(std::abs(error)) || std::abs(error) > largest) largest = std::abs(error);
  }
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
  CLI::App app("Solves the screened Poisson equation on a 3-D grid that is re-split between pencil layouts.");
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
    const std::vector<Complex> sharded = solve_on(mesh, problem, "Sharded");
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
