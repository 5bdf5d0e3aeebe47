// Memory that is shared through DLPack is used in the order of both libraries' streams.
#include <doctest/doctest.h>

#if __has_include(<dlpack/dlpack.h>)

#include <thread>

#include "cuda/pretend.hpp"
#include "interop/producer.hpp"

namespace {

using namespace typeshard;
using namespace support;

__global__ void write_all(float* to, int count, float value) {
  for (int i = 0; i < count; ++i) to[i] = value;
}

// Another library, with a stream and some floats on the current GPU. The doubles run its work only when they must.
class Neighbour {
 public:
  static constexpr int count = 9;

  explicit Neighbour(bool has_stream) {
    if (has_stream) cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
    cudaMallocAsync(&memory, count * sizeof(float), stream);
  }
  Neighbour(const Neighbour&) = delete;
  Neighbour& operator=(const Neighbour&) = delete;
  ~Neighbour() {
    cudaFreeAsync(memory, stream);
    cudaStreamSynchronize(stream);
    if (stream != nullptr) cudaStreamDestroy(stream);
  }

  void write(float value) const {
    const cudaLaunchConfig_t config{{}, {}, stream};
    cudaLaunchKernelEx(&config, write_all, static_cast<float*>(memory), count, value);
  }

  void copy(const void* from) const { cudaMemcpyAsync(memory, from, 32, cudaMemcpyDeviceToDevice, stream); }

  Floats read() const {
    Floats values(8);
    cudaMemcpyAsync(values.data(), memory, 32, cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return values;
  }

  cudaStream_t stream = nullptr;
  void* memory = nullptr;
};

TEST_CASE("an imported piece is read after its producer's writes, and before it reuses the memory") {
  const Machine machine(2);
  for (const bool has_stream : {true, false}) {
    launch<Line>({2}, [=](const Line& mesh) {
      const Neighbour neighbour(has_stream);
      Producer<> producer(neighbour.memory, {2, 4});
      producer.tensor.device = {kDLCUDA, mesh.rank()};
      producer.tensor.byte_offset = 4;
      neighbour.write(3);
      const auto y = from_dlpack<float, S0>(mesh, Sides{4, 4}, &producer.managed, {.stream = neighbour.stream}) * 2.0F;
      CHECK(producer.deletions == 1);
      neighbour.write(5);
      CHECK(neighbour.read() == Floats(8, 5));
      CHECK(to_vector(y) == Floats(16, 6));
    });
  }
}

TEST_CASE("an exported piece is read after our writes, and before we reuse the memory") {
  const Machine machine(2);
  for (const bool has_stream : {true, false}) {
    launch<Line>({2}, [=](const Line& mesh) {
      const Neighbour neighbour(has_stream);
      const auto x = counting<S0>(mesh, 4, 4);
      for (const bool is_reused : {false, true}) {
        const float factor = is_reused ? 3 : 2;
        auto* managed = to_dlpack(x * factor, {.stream = neighbour.stream});
        const void* memory = managed->dl_tensor.data;
        CHECK(managed->dl_tensor.device.device_type == kDLCUDA);
        CHECK(managed->dl_tensor.device.device_id == mesh.rank());
        neighbour.copy(memory);
        // That thread's current GPU is 0.
        std::thread([=] { managed->deleter(managed); }).join();
        if (is_reused) {
          CHECK(zeros<float, S0>(mesh, Sides{4, 4}).local().data() == memory);
          synchronize(mesh);
        }
        CHECK(neighbour.read() == counted(8, factor * 8 * float(mesh.rank()), factor));
      }
    });
  }
}

TEST_CASE("a piece on a GPU outlives its launch") {
  const Machine machine(1);
  const Neighbour neighbour(true);
  detail::dlpack::Newest* managed = nullptr;
  launch<Line>({1},
               [&](const Line& mesh) { managed = to_dlpack(counting<S0>(mesh, 2, 4), {.stream = neighbour.stream}); });
  neighbour.copy(managed->dl_tensor.data);
  managed->deleter(managed);
  CHECK(neighbour.read() == counted(8));
}

TEST_CASE("memory elsewhere, and sharing inside a capture, are refused") {
  const Machine machine(2);
  launch<Line>({1}, [](const Line& mesh) {
    for (const DLDevice device : {DLDevice{kDLCPU, 0}, DLDevice{kDLCUDA, 1}}) {
      Producer<> producer(nullptr, {0, 4});
      producer.tensor.device = device;
      CHECK(
          mentions(error_of([&] { from_dlpack<float, S0>(mesh, Sides{0, 4}, &producer.managed); }), "expected cuda:0"));
      CHECK(producer.deletions == 1);
    }
    const auto x = counting<S0>(mesh, 2, 4);
    CHECK(
        mentions(error_of([&] { CudaGraph(mesh, [&] { static_cast<void>(to_dlpack(x)); }); }), "cannot share memory"));

    auto* managed = to_dlpack(x);
    const CudaGraph graph(mesh, [&] { managed->deleter(managed); });
    graph.replay();
    CHECK(to_vector(x) == counted(8));
  });
}

}  // namespace

#else
TEST_CASE("DLPack on Cuda, whose header is not installed" * doctest::skip()) {}
#endif
