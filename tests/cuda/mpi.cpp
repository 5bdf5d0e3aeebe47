// Under mpirun: one process a GPU through NCCL, or processes that share a GPU through the host. It fails by aborting.
#include <cstdio>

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

}  // namespace

int main() {
  mpi::launch<Mesh<Cuda, dp, tp>>([](auto mesh) {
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
  });
  try {
    const auto mesh = mpi::adopt<Mesh<Cuda, dp, tp>>(MPI_COMM_WORLD);
    require(to_vector(step(mesh)()) == to_vector(step(cpu_mesh(mesh))()), "an adopted mesh's result differs");
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return 0;
}
