// Times `matmul_to` in double under `mpirun -n 2`, against ScaLAPACK's pdgemm on its best grid and block size.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <typeshard/mpi.hpp>
#include <typeshard/typeshard.hpp>
#include <vector>

#include "timing.hpp"

// NOLINTBEGIN(readability-identifier-naming,readability-redundant-declaration)
extern "C" {
void Cblacs_get(int context, int what, int* value);
void Cblacs_gridinit(int* context, const char* order, int rows, int columns);
void pdgemm_(const char*, const char*, const int* m, const int* n, const int* k, const double* alpha, const double* a,
             const int*, const int*, const int* of_a, const double* b, const int*, const int*, const int* of_b,
             const double* beta, double* c, const int*, const int*, const int* of_c);
char* openblas_get_config();
}
// NOLINTEND(readability-identifier-naming,readability-redundant-declaration)

namespace {

using namespace typeshard;

struct tp : Axis<"tp"> {};
using Pair = Mesh<Cpu, tp>;
using Matrix = Shape<dyn, dyn>;

struct Case {
  const char* kind;
  int m, k, n;
};

// Small integers, whose products are exact.
double value_at(Index i, Index j) { return static_cast<double>((i * 7 + j * 13 + i * j % 5) % 9 - 4); }

void require_element(double got, Index i, Index j, Index depth, const char* side) {
  for (Index p = 0; p < depth; ++p) got -= value_at(i, p) * value_at(p, j);
  if (got != 0) throw std::runtime_error(std::string(side) + " gave a wrong result");
}

// A block-cyclic matrix, dealt along dimension `dim`. Its memory is a tensor's, for the same alignment and pages.
struct Cyclic {
  Cyclic(const Pair& mesh, int context, int dim, int block, std::array<int, 2> shape) {
    for (int d = 0; d < 2; ++d) {
      for (int i = 0; i < (d == 0 ? shape[0] : shape[1]); ++i) {
        if (d != dim || i / block % 2 == mesh.rank()) (d == 0 ? rows : columns).push_back(i);
      }
    }
    memory = LocalTensor<double, LocalShape<dyn>>(mesh, LocalShape<dyn>{std::ssize(rows) * std::ssize(columns) + 1});
    double* next = data = memory.mutable_local().data();
    for (const int j : columns) {
      for (const int i : rows) *next++ = value_at(i, j);
    }
    descriptor = {1, context, shape[0], shape[1], block, block, 0, 0, std::max(static_cast<int>(rows.size()), 1)};
  }

  std::vector<int> rows, columns;
  LocalTensor<double, LocalShape<dyn>> memory;
  double* data;
  std::array<int, 9> descriptor{};
};

bench::Work scalapack(const Pair& mesh, const Case& size, int context, int dim, int block) {
  const auto all = std::make_shared<std::array<Cyclic, 3>>(std::array{
      Cyclic(mesh, context, dim, block, {size.m, size.k}), Cyclic(mesh, context, dim, block, {size.k, size.n}),
      Cyclic(mesh, context, dim, block, {size.m, size.n})});
  auto work = [=] {
    const int one = 1;
    const double alpha = 1, beta = 0;
    const auto& [a, b, c] = *all;
    pdgemm_("N", "N", &size.m, &size.n, &size.k, &alpha, a.data, &one, &one, a.descriptor.data(), b.data, &one, &one,
            b.descriptor.data(), &beta, c.data, &one, &one, c.descriptor.data());
  };
  work();
  const Cyclic& c = (*all)[2];
  if (const std::size_t count = c.rows.size() * c.columns.size(); count > 0) {
    require_element(c.data[count - 1], c.rows.back(), c.columns.back(), size.k, "ScaLAPACK");
  }
  return work;
}

template <int Dim>
bench::Work ours(const Pair& mesh, const Case& size) {
  const auto a = tabulate<Shard<Dim>>(mesh, Matrix{size.m, size.k}, value_at);
  const auto b = tabulate<Shard<Dim>>(mesh, Matrix{size.k, size.n}, value_at);
  require_element(to_vector(matmul_to<Shard<Dim>>(a, b)).back(), size.m - 1, size.n - 1, size.k, "typeshard");
  return [=] { matmul_to<Shard<Dim>>(a, b); };
}

// The fastest, by the first rank's clock, and how many calls of it fill a turn.
std::pair<bench::Work, std::int64_t> fastest(const Pair& mesh, const std::vector<bench::Work>& choices) {
  const auto times = broadcast(mesh, bench::median_seconds(choices, std::vector<std::int64_t>(choices.size(), 1), 3));
  const auto best = std::ranges::min_element(times);
  return {*(choices.begin() + (best - times.begin())), 1 + static_cast<std::int64_t>(0.02 / *best)};
}

void compare(const Pair& mesh) {
  std::array<int, 2> contexts{};
  for (std::size_t dim = 0; dim < 2; ++dim) {
    Cblacs_get(-1, 0, &contexts[dim]);
    Cblacs_gridinit(&contexts[dim], "R", dim == 0 ? 2 : 1, dim == 0 ? 1 : 2);
  }
  const auto print = [&](const std::string& line) {
    if (mesh.rank() == 0) std::puts(line.c_str());
  };
  print(std::string("Peer: ScaLAPACK over ") + openblas_get_config() +
        ".\n\n| Case | typeshard, ms | pdgemm, ms | Ratio | Target |\n| --- | --: | --: | --: | --: |");
  const Case cases[] = {{"square", 300, 300, 300}, {"square", 1000, 1000, 1000}, {"square", 2500, 2500, 2500},
                        {"tall", 20000, 200, 200}, {"tall", 5000, 2000, 100},    {"tall", 200, 20000, 200},
                        {"flat", 200, 200, 20000}, {"flat", 100, 2000, 5000},    {"flat", 3000, 64, 3000}};
  double logs = 0;
  char line[200];
  for (const Case& size : cases) {
    std::vector<bench::Work> peers;
    for (const int block : {32, 64, 128, 256, 512}) {
      peers.push_back(scalapack(mesh, size, contexts[0], 0, block));
      peers.push_back(scalapack(mesh, size, contexts[1], 1, block));
    }
    const auto [peer, peer_calls] = fastest(mesh, peers);
    const auto [own, own_calls] = fastest(mesh, {ours<0>(mesh, size), ours<1>(mesh, size)});
    const std::vector<double> times = bench::median_seconds({own, peer}, {own_calls, peer_calls}, 9);
    logs += std::log(times[1] / times[0]);
    std::snprintf(line, sizeof line, "| %s, %d × %d × %d | %.2f | %.2f | %.2f | |", size.kind, size.m, size.k, size.n,
                  times[0] * 1e3, times[1] * 1e3, times[1] / times[0]);
    print(line);
  }
  std::snprintf(line, sizeof line, "| geometric mean | | | %.2f | 1.2 |", std::exp(logs / double{std::size(cases)}));
  print(line);
}

}  // namespace

int main(int argc, char** argv) try {
  // With no support for threads MPI takes no locks, which is its fastest.
  MPI_Init(&argc, &argv);
  mpi::launch<Pair>({2}, compare);
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
