// Times transposes, re-layouts and halo exchanges under `mpirun -n 2`, against FFTW, ScaLAPACK and hand-written MPI.
#include <fftw3-mpi.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <complex>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <typeshard/mpi.hpp>
#include <typeshard/sharding.hpp>
#include <vector>

#include "timing.hpp"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void Cblacs_get(int context, int what, int* value);
void Cblacs_gridinit(int* context, const char* order, int rows, int columns);
void Cblacs_gridexit(int context);
void Cpdgemr2d(int m, int n, double* a, int ia, int ja, int* of_a, double* b, int ib, int jb, int* of_b, int context);
}
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace typeshard;

struct tp : Axis<"tp"> {};
using Pair = Mesh<Cpu, tp>;
using Matrix = Shape<dyn, dyn>;
using Piece = LocalShape<dyn, dyn>;
using Complex = std::complex<double>;
using Doubles = std::vector<double>;

double value_at(Index i, Index j, Index k = 0) { return static_cast<double>((i * 7919 + j * 31 + k) % 100003); }
std::size_t size(Index count) { return static_cast<std::size_t>(count); }

void require(bool holds, const std::string& side) {
  if (!holds) throw std::runtime_error(side + " gave a wrong result");
}

void report(const Pair& mesh, const std::string& name, const bench::Work& ours, const bench::Work& peer,
            double target) {
  std::vector<std::int64_t> calls;
  for (const bench::Work& side : {ours, peer}) {
    side();
    const double seconds = broadcast(mesh, bench::seconds_per_call(side, 3));
    calls.push_back(1 + static_cast<std::int64_t>(0.01 / seconds));
  }
  const Doubles times = bench::median_seconds({ours, peer}, calls, 15);
  if (mesh.rank() != 0) return;
  std::printf("| %s | %.2f | %.2f | %.2f | %g |\n", name.c_str(), times[0] * 1e6, times[1] * 1e6, times[1] / times[0],
              target);
}

std::string times(Index a, Index b) { return std::to_string(a) + " × " + std::to_string(b); }

void transpose(const Pair& mesh, Index rows, Index columns) {
  const auto element = [](Index i, Index j) { return Complex(value_at(i, j), value_at(j, i)); };
  const auto x = tabulate<Shard<0>>(mesh, Matrix{rows, columns}, element);
  const auto expected =
      tabulate<Shard<0>>(mesh, Matrix{columns, rows}, [&](Index j, Index i) { return element(i, j); });
  const auto is_right = [&](const Complex* y) {
    return std::equal(expected.local().begin(), expected.local().end(), y);
  };

  const Piece own{columns, Index{x.local().extent<0>()}};
  const auto transposed = borrow<Shard<1>>(mesh, expected.shape(), column_major(x.local().data(), own));
  const auto y = zeros<Complex, Shard<0>>(mesh, expected.shape());
  const bench::Work ours = [&] { redistribute_into(y, transposed); };
  ours();
  require(is_right(y.local().data()), "typeshard");

  // FFTW's buffers are tensors too, so that both sides have the same alignment and pages.
  std::array<std::ptrdiff_t, 4> part{};
  const Index room =
      fftw_mpi_local_size_2d_transposed(rows, columns, MPI_COMM_WORLD, &part[0], &part[1], &part[2], &part[3]);
  const auto buffer = [&] {
    return LocalTensor<Complex, LocalShape<dyn>>(mesh, LocalShape<dyn>{room}).mutable_local();
  };
  const auto in = buffer();
  const auto out = buffer();
  fftw_plan plan = fftw_mpi_plan_many_transpose(
      rows, columns, 2, FFTW_MPI_DEFAULT_BLOCK, FFTW_MPI_DEFAULT_BLOCK, reinterpret_cast<double*>(in.data()),
      reinterpret_cast<double*>(out.data()), MPI_COMM_WORLD, FFTW_PATIENT | FFTW_DESTROY_INPUT);
  std::ranges::copy(x.local(), in.data());
  fftw_execute(plan);
  require(is_right(out.data()), "FFTW");
  report(mesh, "transpose " + times(rows, columns) + ", against FFTW", ours, [&] { fftw_execute(plan); }, 1.5);
  fftw_destroy_plan(plan);
}

// A column-major piece in a program's own array, as both libraries see it. Rank 0 has `first` rows or columns.
template <int Dim>
struct Blocks {
  Blocks(const Pair& mesh, Index rows, Index columns, Index first) {
    const Pair view = with_split<tp>(mesh, Shares{first, (Dim == 0 ? rows : columns) - first});
    const auto whole =
        tabulate<Shard<Dim>>(view, Matrix{rows, columns}, [](Index i, Index j) { return value_at(i, j); });
    const auto [height, width] = whole.local().shape().to_array();
    for (Index j = 0; j < width; ++j) {
      for (Index i = 0; i < height; ++i) expected.push_back(whole.local()(i, j));
    }
    data = expected;
    x = borrow<Shard<Dim>>(view, whole.shape(), column_major(data.data(), Piece{height, width}));
    Cblacs_get(-1, 0, &descriptor[1]);
    Cblacs_gridinit(&descriptor[1], "R", Dim == 0 ? 2 : 1, Dim == 0 ? 1 : 2);
    const auto as_int = [](Index n) { return static_cast<int>(n); };
    descriptor = {1,
                  descriptor[1],
                  as_int(rows),
                  as_int(columns),
                  as_int(Dim == 0 ? first : rows),
                  as_int(Dim == 0 ? columns : first),
                  0,
                  0,
                  as_int(height)};
  }
  Blocks(const Blocks&) = delete;
  ~Blocks() { Cblacs_gridexit(descriptor[1]); }

  Doubles expected;
  Doubles data;
  Tensor<double, Matrix, Pair, Shard<Dim>> x;
  std::array<int, 9> descriptor{};
};

// From halves of the rows.
template <int Dim>
void relayout(const Pair& mesh, const std::string& target, Index rows, Index columns, Index first) {
  Blocks<0> from(mesh, rows, columns, (rows + 1) / 2);
  Blocks<Dim> to(mesh, rows, columns, first);
  const bench::Work ours = [&] { redistribute_into(to.x, from.x); };
  const bench::Work peer = [&] {
    Cpdgemr2d(static_cast<int>(rows), static_cast<int>(columns), from.data.data(), 1, 1, from.descriptor.data(),
              to.data.data(), 1, 1, to.descriptor.data(), from.descriptor[1]);
  };
  for (const bench::Work* side : {&ours, &peer}) {
    std::ranges::fill(to.data, -1);
    (*side)();
    require(to.data == to.expected, side == &ours ? "typeshard" : "ScaLAPACK");
  }
  report(mesh, times(rows, columns) + ", rows to " + target + ", against `pdgemr2d`", ours, peer, 3);
}

// The exchange that a program would write by hand, for a halo of one cell.
class HandWrittenHalo {
 public:
  HandWrittenHalo(double* padded, const std::array<int, 3>& extents, int split, int peer)
      : padded_(padded), extents_(extents), split_(split), peer_(peer) {
    const int last = extents[size(split)] - 1;
    const std::array<int, 4> planes{0, last, last - 1, 1};
    for (std::size_t face = 0; face < 4; ++face) {
      std::array<int, 3> counts{extents[0] - 2, extents[1] - 2, extents[2] - 2};
      std::array<int, 3> starts{1, 1, 1};
      counts[size(split)] = 1;
      starts[size(split)] = planes[face];
      MPI_Type_create_subarray(3, extents.data(), counts.data(), starts.data(), MPI_ORDER_C, MPI_DOUBLE, &faces_[face]);
      MPI_Type_commit(&faces_[face]);
    }
  }
  HandWrittenHalo(const HandWrittenHalo&) = delete;
  ~HandWrittenHalo() {
    for (MPI_Datatype& face : faces_) MPI_Type_free(&face);
  }

  void run() {
    std::array<MPI_Request, 4> requests{};
    for (std::size_t side = 0; side < 2; ++side) {
      MPI_Irecv(padded_, 1, faces_[side], peer_, static_cast<int>(side), MPI_COMM_WORLD, &requests[side]);
      MPI_Isend(padded_, 1, faces_[2 + side], peer_, static_cast<int>(side), MPI_COMM_WORLD, &requests[2 + side]);
    }
    const Index nx = extents_[0] - 2;
    const Index ny = extents_[1] - 2;
    const Index nz = extents_[2] - 2;
    const auto row = [&](Index i, Index j) { return padded_ + (i * (ny + 2) + j) * (nz + 2); };
    for (Index j = 1; j <= ny && split_ != 0; ++j) {
      std::copy_n(row(nx, j) + 1, nz, row(0, j) + 1);
      std::copy_n(row(1, j) + 1, nz, row(nx + 1, j) + 1);
    }
    for (Index i = 1; i <= nx; ++i) {
      std::copy_n(row(i, ny) + 1, nz, row(i, 0) + 1);
      std::copy_n(row(i, 1) + 1, nz, row(i, ny + 1) + 1);
      for (Index j = 1; j <= ny && split_ != 2; ++j) {
        row(i, j)[0] = row(i, j)[nz];
        row(i, j)[nz + 1] = row(i, j)[1];
      }
    }
    MPI_Waitall(4, requests.data(), MPI_STATUSES_IGNORE);
  }

 private:
  double* padded_;
  std::array<int, 3> extents_;
  int split_;
  int peer_;
  std::array<MPI_Datatype, 4> faces_{};
};

template <int Dim>
void halo(const Pair& mesh, Index side) {
  const Shape<dyn, dyn, dyn> shape{side, side, side};
  const auto x = tabulate<Shard<Dim>>(mesh, shape, value_at);
  const auto own = x.local().shape().to_array();
  const LocalShape<dyn, dyn, dyn> widened{own[0] + 2, own[1] + 2, own[2] + 2};
  Doubles padded(size(widened.size()));
  const Halo one{1, 1, Boundary::periodic};
  const auto exchange =
      halo_exchange<Shard<Dim>>(mesh, shape, View{padded.data(), widened}, {one, one, one}, Corners::skip);
  const auto as_int = [&](std::size_t d) { return static_cast<int>(own[d] + 2); };
  HandWrittenHalo by_hand(padded.data(), {as_int(0), as_int(1), as_int(2)}, Dim, 1 - mesh.rank());

  Doubles expected;
  for (Index at = 0; at < widened.size(); ++at) {
    std::array<Index, 3> cell{at / as_int(2) / as_int(1) - 1, at / as_int(2) % as_int(1) - 1, at % as_int(2) - 1};
    int halos = 0;
    for (std::size_t d = 0; d < 3; ++d) {
      halos += cell[d] < 0 || cell[d] == own[d] ? 1 : 0;
      cell[d] = (cell[d] + (d == Dim ? x.template offset<Dim>() : 0) + side) % side;
    }
    expected.push_back(halos > 1 ? -1 : value_at(cell[0], cell[1], cell[2]));
  }
  const bench::Work ours = [&] { exchange.run(); };
  const bench::Work peer = [&] { by_hand.run(); };
  for (const bench::Work* work : {&ours, &peer}) {
    std::ranges::fill(padded, -1);
    redistribute_into(exchange.interior(), x);
    (*work)();
    require(padded == expected, work == &ours ? "typeshard" : "MPI");
  }
  report(mesh, "halos of " + std::to_string(side) + "³, dimension " + std::to_string(Dim) + ", against MPI", ours, peer,
         1);
}

}  // namespace

int main(int argc, char** argv) try {
  // With no support for threads MPI takes no locks, which is its fastest.
  MPI_Init(&argc, &argv);
  fftw_mpi_init();
  mpi::launch<Pair>({2}, [](const Pair& mesh) {
    if (mesh.rank() == 0) {
      std::printf(
          "Peers: %s; ScaLAPACK; Open MPI.\n\n| Case | typeshard, µs | Peer, µs | Ratio | Target |\n| --- | --: | --: "
          "| --: | --: |\n",
          static_cast<const char*>(fftw_version));
    }
    for (const auto& [rows, columns] :
         {std::array<Index, 2>{32, 32}, {129, 251}, {512, 512}, {1001, 777}, {2048, 2048}}) {
      transpose(mesh, rows, columns);
    }
    for (const auto& [rows, columns] : {std::array<Index, 2>{33, 47}, {512, 512}, {3001, 2003}}) {
      relayout<1>(mesh, "columns", rows, columns, (columns + 1) / 2);
      relayout<0>(mesh, "shares of 3 to 1", rows, columns, rows * 3 / 4);
    }
    for (const Index side : {9, 64, 255}) {
      halo<0>(mesh, side);
      halo<2>(mesh, side);
    }
  });
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
