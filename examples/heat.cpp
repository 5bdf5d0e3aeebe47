// Solves the heat equation in a 3-D box, in the program's own padded arrays. The halos travel while the cells that do
// not read them are updated.
#include <CLI/CLI.hpp>
#include <array>
#include <exception>
#include <iostream>
#include <typeshard/sharding.hpp>
#include <vector>

#include "support/command_line.hpp"
#include "support/run.hpp"

using namespace typeshard;

namespace {

struct rows : Axis<"rows"> {};
struct columns : Axis<"columns"> {};
using Ranks = Mesh<Cpu, rows, columns>;
using Cells = Shape<dyn, dyn, dyn>;
using Padded = View<double, LocalShape<dyn, dyn, dyn>>;

// One explicit step for the cells of a piece: those next to another rank's, or all the others.
void update(const Padded& next, const Padded& u, bool at_edge) {
  const auto [nx, ny, nz] = u.shape().to_array();
  for (Index i = 1; i < nx - 1; ++i) {
    for (Index j = 1; j < ny - 1; ++j) {
      if ((i == 1 || i == nx - 2 || j == 1 || j == ny - 2) != at_edge) continue;
      for (Index k = 1; k < nz - 1; ++k) {
        const double around =
            u(i - 1, j, k) + u(i + 1, j, k) + u(i, j - 1, k) + u(i, j + 1, k) + u(i, j, k - 1) + u(i, j, k + 1);
        next(i, j, k) = u(i, j, k) + (around - 6 * u(i, j, k)) / 8;
      }
    }
  }
}

// The temperatures after `steps` steps, on rank 0. The box is periodic in x, and its other walls are cold.
std::vector<double> simulate(const Ranks& mesh, const Cells& cells, int steps) {
  const auto [nx, ny, nz] = local_shape<Shard<0>, Shard<1>>(mesh, cells).to_array();
  const LocalShape<dyn, dyn, dyn> padded{nx + 2, ny + 2, nz + 2};
  std::vector<double> memory(2 * static_cast<std::size_t>(padded.size()));
  const std::array arrays{Padded{memory.data(), padded}, Padded{memory.data() + padded.size(), padded}};
  const auto exchange_of = [&](const Padded& array) {
    // Along z the padding stays 0, and the inner cells may read it at any time.
    return halo_exchange<Shard<0>, Shard<1>>(
        mesh, cells, array, {{1, 1, Boundary::periodic}, {1, 1, Boundary::zero}, {1, 1, Boundary::unchanged}},
        Corners::skip);
  };
  const std::array halos{exchange_of(arrays[0]), exchange_of(arrays[1])};

  const auto heat = [](Index i, Index j, Index k) { return double((i + 2 * j + 3 * k) % 10); };
  redistribute_into(halos[0].interior(), tabulate<Shard<0>, Shard<1>>(mesh, cells, heat));
  std::size_t now = 0;
  for (int step = 0; step < steps; ++step, now = 1 - now) {
    halos[now].start();
    update(arrays[1 - now], arrays[now], false);
    halos[now].wait();
    update(arrays[1 - now], arrays[now], true);
  }
  return gather(halos[now].interior());
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<Index> points{31, 26, 20};
  const Index ranks = example::default_ranks(4);
  std::vector<Index> sizes{ranks % 2 == 0 ? ranks / 2 : ranks, ranks % 2 == 0 ? 2 : 1};
  int steps = 50;
  CLI::App app("Solves the heat equation on a 3-D grid, with halos that travel while the interior is updated.");
  app.add_option("--points", points, "The grid's points along x, y and z")
      ->expected(3)
      ->check(CLI::Range(1, 512))
      ->capture_default_str();
  app.add_option("--mesh", sizes, "The rows and columns of ranks")
      ->expected(2)
      ->check(CLI::Range(1, 64))
      ->capture_default_str();
  app.add_option("--steps", steps, "The number of time steps")->check(CLI::Range(0, 1000000))->capture_default_str();
  if (const auto status = example::parse(app, argc, argv)) return *status;

  const Cells cells{points[0], points[1], points[2]};
  example::launch<Ranks>({sizes[0], sizes[1]}, [&](const Ranks& mesh) {
    const std::vector<double> sharded = simulate(with_split<rows>(mesh, Balanced{}), cells, steps);
    if (mesh.rank() != 0) return;
    std::cout << steps << " steps of " << cells << " on " << mesh << "; the middle cell is at "
              << sharded[sharded.size() / 2] << ".\n";
    launch<Ranks>({1, 1}, [&](const Ranks& alone) {
      if (simulate(alone, cells, steps) != sharded) throw Error("the sharded result differs");
    });
    std::cout << "One rank gives the same, bit for bit.\n";
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "heat: " << error.what() << '\n';
  return 1;
}
