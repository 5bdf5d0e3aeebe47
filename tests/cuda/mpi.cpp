// Under mpirun: one process a GPU through NCCL, or processes that share a GPU through the host. It fails by aborting.
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <utility>

#include "typeshard/cuda.hpp"
#include "typeshard/mpi.hpp"

#ifdef TYPESHARD_HOST_KERNELS
#include "cuda/doubles/control.hpp"
#endif

using namespace typeshard;

namespace {

struct dp : Axis<"dp", 2> {};
struct tp : Axis<"tp", 2> {};

void require(bool condition, const char* what) {
  if (!condition) throw Error(what);
}

template <class M>
auto step(const M& mesh) {
  const auto ramp = [](Index i, Index j) { return static_cast<float>(i - j); };
  const auto x = tabulate<Shard<0>, Shard<0>>(mesh, Shape<7, 8>{}, ramp);
  const auto w1 = tabulate<Replicate, Shard<0>>(mesh, Shape<9, 8>{}, ramp);
  const auto w2 = tabulate<Replicate, Shard<1>>(mesh, Shape<3, 9>{}, ramp);
  return [=] {
    auto whole_rows = start_redistribute<tp, Replicate>(x);
    return redistribute<Shard<1>, Replicate>(linear(relu(linear(whole_rows.wait(), w1)), w2));
  };
}

// Every kind of collective, on equal pieces and on uneven ones. The values are whole numbers, so that sums are exact.
template <class T, class M>
std::vector<T> exchanged(const M& mesh, Index size) {
  const auto x = tabulate<Shard<0>, Shard<1>>(mesh, Shape<dyn, dyn, 2>{size, size}, [](Index i, Index j, Index k) {
    return static_cast<T>((i * 3 + j + k) % 7);
  });
  std::vector<T> all;
  const auto keep = [&](const auto& y) {
    for (const T value : to_vector(y)) all.push_back(value);
  };
  keep(redistribute<Shard<0>, Shard<2>>(x));
  keep(redistribute<Shard<1>, Shard<0>>(x));
  keep(redistribute<Shard<1>, Shard<0>>(sum<0>(x)));
  keep(sum(x));
  keep(max<1>(x));
  return all;
}

template <class T, class M>
void check_collectives(const M& mesh) {
  for (const Index size : {1, 5, 8}) {
    require(exchanged<T>(mesh, size) == exchanged<T>(cpu_mesh(mesh), size), "a collective differs from the CPUs'");
  }
}

#ifdef TYPESHARD_HOST_KERNELS
using Grid = Mesh<Cuda, dp, tp>;

template <class F>
void require_error(const char* part, F action) {
  std::string message = "(no error)";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  if (message.find(part) == std::string::npos) throw Error(std::string("expected \"") + part + "\": " + message);
}

// Rank 0 makes all its collectives before any peer has made one, which no barrier would let it.
void check_running_ahead(const Grid& mesh) {
  const auto x = zeros<float, Shard<0>, Shard<0>>(mesh, Shape<4, 8>{});
  to_vector(redistribute<Replicate, Replicate>(x));
  const int threads = doubles::calls("a thread of NCCL");
  if (mesh.rank() != 0) MPI_Barrier(MPI_COMM_WORLD);
  for (int i = 0; i < 50; ++i) redistribute<Replicate, Replicate>(x);
  if (mesh.rank() == 0) MPI_Barrier(MPI_COMM_WORLD);
  synchronize(mesh);
  require(doubles::calls("a thread of NCCL") == threads, "a collective started a thread");
}

enum class Parting : std::uint8_t { disagrees, returns, throws };

// Rank 1 parts from the others after the warm-up, and they go on until CUDA's launch queue is full.
void check_parting(Parting how) {
  const bool leaves = how != Parting::disagrees;
  const auto mesh = mpi::adopt<Grid>(MPI_COMM_WORLD);
  const auto x = zeros<float, Shard<0>, Shard<0>>(mesh, Shape<4, 8>{});
  const auto y = zeros<float, Shard<0>, Shard<0>>(mesh, Shape<dyn, 8>{8});
  to_vector(redistribute<Replicate, Replicate>(x));
  to_vector(redistribute<Replicate, Replicate>(y));
  MPI_Barrier(MPI_COMM_WORLD);
  if (mesh.rank() == 1 && how == Parting::throws) throw std::domain_error("rank 1 gives up");
  if (mesh.rank() == 1 && leaves) return;
  require_error(leaves ? "returned without making the call" : "ranks disagree", [&] {
    mesh.rank() == 1 ? void(redistribute<Replicate, Replicate>(y)) : void(redistribute<Replicate, Replicate>(x));
    for (int i = 0; i < 1100; ++i) x + 1;
    synchronize(mesh);
  });
}

// Other processes cannot ask for what this one has cached.
void check_cache_limit(const Grid& mesh) {
  zeros<float, Replicate, Replicate>(mesh, Shape<dyn, 8>{9 << 20});
  to_vector(step(mesh)());
  require(doubles::reserved_bytes(mesh.rank() % doubles::settings().gpus) < 100 << 20, "a large block stayed cached");
}

void check_on_doubles(const LaunchOptions& options) {
  if (doubles::settings().gpus >= 4) {
    check_running_ahead(mpi::adopt<Grid>(MPI_COMM_WORLD));
    check_parting(Parting::disagrees);
    check_parting(Parting::returns);
    try {
      check_parting(Parting::throws);
    } catch (const std::domain_error&) {  // NOLINT(bugprone-empty-catch)
    }
    return;
  }
  check_cache_limit(mpi::adopt<Grid>(MPI_COMM_WORLD, {2, 2}, options));
  require_error("share a GPU, which NCCL refuses", [] { mpi::adopt<Grid>(MPI_COMM_WORLD); });
  const int gpus = std::exchange(doubles::settings().gpus, 1);
  int device = 0;
  cudaGetDevice(&device);
  require(!to_vector(step(mpi::adopt<Grid>(MPI_COMM_WORLD))()).empty(), "processes on one GPU need an option");
  doubles::settings().gpus = gpus;
  cudaSetDevice(device);
}
#endif

}  // namespace

int main() {
  // For a machine with two or three GPUs.
  const CudaOptions settings{.host_staging = true};
  const LaunchOptions options{.cuda = &settings};
  const auto body = [](auto mesh) {
    const std::vector<float> expected = to_vector(step(cpu_mesh(mesh))());
    const auto on_gpu = step(mesh);
    require(to_vector(on_gpu()) == expected, "the GPUs' result differs from the CPUs'");
    decltype(on_gpu()) y;
    const CudaGraph graph(mesh, [&] { y = on_gpu(); });
    graph.replay();
    require(to_vector(y) == expected, "a replay's result differs from the CPUs'");
    check_collectives<float>(mesh);
    check_collectives<bf16>(mesh);
#ifdef TYPESHARD_HOST_KERNELS
    const bool has_own_gpu = doubles::settings().gpus >= mesh.size();
    int device = -1;
    cudaStreamGetDevice(cuda_stream(mesh), &device);
    require(device == mesh.rank() % doubles::settings().gpus, "a process is on the wrong GPU");
    require(doubles::calls("ncclGetUniqueId") == (has_own_gpu && mesh.rank() == 0 ? 1 : 0),
            "NCCL's id is not rank 0's");
    require((doubles::calls("ncclSend") > 0) == has_own_gpu, "the wrong carrier was used");
#endif
  };
  mpi::launch<Mesh<Cuda, dp, tp>>(body, options);
  try {
    const auto mesh = mpi::adopt<Mesh<Cuda, dp, tp>>(MPI_COMM_WORLD, {2, 2}, options);
    require(to_vector(step(mesh)()) == to_vector(step(cpu_mesh(mesh))()), "an adopted mesh's result differs");
#ifdef TYPESHARD_HOST_KERNELS
    check_on_doubles(options);
#endif
    const auto whole = redistribute<Replicate, Replicate>(step(mesh)());
    const std::vector<float> expected = to_vector(step(cpu_mesh(mesh))());
    MPI_Finalize();
    require(to_vector(whole) == expected, "a result differs after MPI_Finalize");
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return 0;
}
