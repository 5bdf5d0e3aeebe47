// A program on the public interface, linked with a second translation unit that shares its kernels. Without a GPU it
// must start, and be told why it cannot go on.
#include <cstdio>
#include <cstring>
#include <vector>

#include "typeshard/cuda.hpp"

using namespace typeshard;

struct dp : Axis<"dp", 2> {};
struct tp : Axis<"tp", 3> {};

void keep_kernels();

template <class Device>
std::vector<float> block() {
  std::vector<float> whole;
  launch<Mesh<Device, dp, tp>>([&](auto mesh) {
    auto ramp = [](Index i, Index j) { return static_cast<float>(i - j); };
    auto x = tabulate<Shard<0>, Shard<0>>(mesh, Shape<dyn, 8>{7}, ramp);
    auto w1 = tabulate<Replicate, Shard<0>>(mesh, Shape<10, 8>{}, ramp);
    auto w2 = tabulate<Replicate, Shard<1>>(mesh, Shape<3, 10>{}, ramp);
    auto step = [&] { return linear(relu(linear(redistribute<tp, Replicate>(x), w1)), w2); };
    decltype(step()) y;
    if constexpr (std::same_as<Device, Cuda>) {
      CudaGraph(mesh, [&] { y = step(); }).replay();
      y = to_cuda(to_cpu(y), mesh);
      synchronize(mesh);
    } else {
      y = step();
    }
    const std::vector<float> values = to_vector(y);
    if (mesh.rank() == 0) whole = values;
  });
  return whole;
}

int main() {
  keep_kernels();
  const std::vector<float> expected = block<Cpu>();
  try {
    return block<Cuda>() == expected ? 0 : 1;
  } catch (const Error& error) {
    std::puts(error.what());
    int count = 0;
    const bool has_gpu = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
    return !has_gpu && std::strstr(error.what(), "NVIDIA driver") != nullptr ? 0 : 1;
  }
}
