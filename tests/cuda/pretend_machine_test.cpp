// What the back end asks of CUDA, cuBLASLt and NCCL, and what it does when they fail.
#include <barrier>
#include <optional>
#include <thread>

#include "cuda/pretend.hpp"

namespace {

using namespace typeshard;
using namespace support;

TEST_CASE("launch says whether the driver or the GPU is missing") {
  const Machine machine(0);
  const auto failure = [] { return error_of([] { launch<Line>({2}, [](Line) {}); }); };
  CHECK(mentions(failure(), "there is no GPU"));
  doubles::settings().driver_status = cudaErrorStubLibrary;
  CHECK(mentions(failure(), "no NVIDIA driver, only the toolkit's stub"));
  doubles::settings().driver_status = cudaErrorInsufficientDriver;
  doubles::settings().driver_version = 12040;
  CHECK(mentions(failure(), "too old: it supports CUDA 12.4"));
  doubles::settings().driver_version = 0;
  CHECK(mentions(failure(), "there is no NVIDIA driver;"));
  expect_calls({{"cudaGetDeviceCount", 0}}, [] { launch<Mesh<Cpu, tp>>({2}, [](auto) {}); });
}

TEST_CASE("no operation waits for the device, and a repeated step allocates and plans nothing") {
  for (const int gpus : {1, 2}) {
    const Machine machine(gpus);
    std::barrier together(2);
    launch<Line>({2}, [&](Line mesh) {
      const auto step = [&] {
        const auto x = redistribute<R>(counting<S1>(mesh, 4, 6));
        const auto tokens = tabulate<R>(mesh, Shape<4>{}, [](Index i) { return i; });
        cross_entropy(
            linear(redistribute<R>(embedding(counting<S0>(mesh, 4, 6), tokens)) + x, counting<S0>(mesh, 8, 6)), tokens);
        together.arrive_and_wait();
      };
      step();
      expect_calls({{"cudaStreamQuery", 0},
                    {"cudaStreamSynchronize", 0},
                    {"cudaEventQuery", 0},
                    {"a pageable copy", 0},
                    {"cudaMallocFromPoolAsync", 0},
                    {"cublasLtMatmulAlgoGetHeuristic", 0}},
                   step);
      together.arrive_and_wait();
    });
  }
}

TEST_CASE("equal pieces take a named collective, others sends and receives, and one kernel packs all the boxes") {
  const Machine machine(4);
  const auto on_four = [](auto body) { return [=] { launch<Line>({4}, body); }; };
  expect_calls({{"ncclAllGather", 4}, {"ncclSend", 0}, {"kernel", 0}},
               on_four([](Line mesh) { redistribute<R>(counting<S0>(mesh, 8, 8)); }));
  expect_calls({{"ncclAlltoAll", 4}, {"ncclSend", 0}, {"kernel", 4}},
               on_four([](Line mesh) { redistribute<S1>(counting<S0>(mesh, 8, 8)); }));
  expect_calls({{"ncclReduceScatter", 4}, {"kernel", 0}},
               on_four([](Line mesh) { redistribute<S0>(terms(mesh, 8, 1.0F)); }));
  expect_calls({{"ncclAllReduce", 4}, {"kernel", 0}},
               on_four([](Line mesh) { redistribute<R>(terms(mesh, 8, 1.0F)); }));
  // The last rank's piece is empty.
  expect_calls({{"ncclAllGather", 0}, {"ncclSend", 12}, {"ncclRecv", 12}},
               on_four([](Line mesh) { redistribute<R>(counting<S0>(mesh, 5, 8)); }));
}

TEST_CASE("communicators are split for each set of axes, and made for the groups of other views") {
  const Machine machine(8);
  expect_calls(
      {{"ncclCommInitRankConfig", 8}, {"ncclCommSplit", 8 * 6}, {"ncclCommDestroy", 8 * 7}, {"ncclCommAbort", 0}},
      [] { launch<Cube>({2, 2, 2}, [](Cube mesh) { to_vector(counting<S0, R, S1>(mesh, 4, 4)); }); });
  // Only half of the ranks communicate, so a split would never end.
  expect_calls({{"ncclCommInitRankConfig", 4 + 2}, {"ncclCommSplit", 0}}, [] {
    launch<Line>({4}, [](Line mesh) {
      const auto pair = submesh<tp>(refactor<dp, tp>(mesh, {2, 2}));
      if (mesh.rank() < 2) CHECK(to_vector(counting<S0>(pair, 2, 2)) == counted(4));
    });
  });
}

TEST_CASE("with more ranks than GPUs, ranks share them and copy") {
  const Machine machine(2);
  const int peer_copies = doubles::calls("cudaMemcpyPeerAsync");
  expect_calls({{"ncclCommInitRankConfig", 0}}, [] {
    launch<Line>({5}, [](Line mesh) { CHECK(to_vector(redistribute<S1>(counting<S0>(mesh, 7, 6))) == counted(42)); });
  });
  CHECK(doubles::calls("cudaMemcpyPeerAsync") > peer_copies);
}

TEST_CASE("data between GPUs goes through host memory only if that is asked for") {
  const Machine machine(2);
  doubles::settings().peer_group = 1;
  const auto body = [](Line mesh) { CHECK(to_vector(counting<S0>(mesh, 3, 2)) == counted(6)); };
  const std::string refusal = error_of([&] { launch<Line>({3}, body); });
  for (const char* part : {"no peer access to GPU 1", "rank 0 and rank 2 share a GPU", "CudaOptions::host_staging"}) {
    CHECK_MESSAGE(mentions(refusal, part), refusal);
  }
  const CudaOptions settings{.host_staging = true};
  launch<Line>({3}, body, {.cuda = &settings});

  // Processes, of a build without NCCL.
  using detail::gpu::Link;
  const detail::gpu::Topology two_gpus{{{1, 1, 0}, {2, 2, 1}}};
  CHECK(mentions(error_of([&] { two_gpus.choose_link(false, {}); }), "on 2 GPUs, and this build has no NCCL"));
  CHECK(two_gpus.choose_link(true, {}) == Link::host_memory);
  CHECK(detail::gpu::Topology{{{1, 1, 0}, {1, 1, 0}}}.choose_link(false, {}) == Link::host_memory);
}

TEST_CASE("a rank's pool is opened to the GPUs that can reach it") {
  const Machine machine(3);
  doubles::settings().peer_group = 2;
  expect_calls({{"cudaMemPoolSetAccess", 2}}, [] { launch<Line>({3}, [](Line) {}); });
}

TEST_CASE("TF32 is used only when asked for") {
  const Machine machine(1);
  for (const bool tf32 : {false, true}) {
    const CudaOptions settings{.tf32 = tf32};
    const auto body = [&](Line mesh) {
      CHECK(to_vector(linear(counting<R>(mesh, 1, 1, 4097), counting<R>(mesh, 1, 1, 1)))[0] == (tf32 ? 4096 : 4097));
    };
    launch<Line>({1}, body, {.cuda = &settings});
  }
}

TEST_CASE("a bias goes into the product's epilogue, or into a kernel where there is none") {
  const Machine machine(1);
  for (const cublasStatus_t status :
       {CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_INVALID_VALUE}) {
    doubles::settings().bias_status = status;
    const bool has_epilogue = status == CUBLAS_STATUS_SUCCESS;
    launch<Line>({1}, [&](Line mesh) {
      const auto x = cast<bf16>(counting<R>(mesh, 2, 2));
      const auto bias = tabulate<R>(mesh, Shape<dyn>{2}, [](Index i) { return bf16(10 * i); });
      decltype(linear(x, x, bias)) y;
      expect_calls({{"cublasLtMatmul", 1}, {"kernel", has_epilogue ? 0 : 1}}, [&] { y = linear(x, x, bias); });
      CHECK((to_vector(cast<float>(y)) == Floats{1, 13, 3, 23}));
    });
  }
}

TEST_CASE("a full GPU is an error that the rank survives") {
  const Machine machine(1);
  launch<Line>({1}, [](Line mesh) {
    CHECK(mentions(error_of([&] { zeros<float, R>(mesh, Sides{1 << 20, 1 << 20}); }), "out of memory"));
    CHECK(to_vector(counting<R>(mesh, 2, 2)) == counted(4));
  });
}

TEST_CASE("a collective that fails, or never ends, aborts every rank with a message") {
  for (const bool is_reported : {true, false}) {
    const Machine machine(4);
    // The error shows only once the collective is on the stream.
    doubles::break_nccl(3, false);
    const auto body = [&](Plane mesh) {
      const auto x = redistribute<R, R>(counting<S0, S1>(mesh, 4, 4));
      if (mesh.rank() == 3) doubles::break_nccl(3, is_reported);
      to_vector(x);
    };
    expect_calls({{"ncclCommDestroy", 0}}, [&] {
      const std::string message = error_of([&] { launch<Plane>({2, 2}, body, {.timeout = is_reported ? 60 : 1.0}); });
      CHECK_MESSAGE(mentions(message, is_reported ? "NCCL failed on rank 3" : "waiting for NCCL"), message);
    });
  }
}

TEST_CASE("a replay is one launch, and a rank that does not replay is reported") {
  const Machine machine(2);
  const auto body = [](Line mesh) {
    const auto x = counting<S0>(mesh, 4, 4);
    const CudaGraph graph(mesh, [&] { redistribute<R>(redistribute<S1>(x + 1)); });
    graph.replay();
    if (mesh.rank() == 0) graph.replay();
  };
  expect_calls({{"cudaGraphLaunch", 3}},
               [&] { CHECK(mentions(error_of([&] { launch<Line>({2}, body); }), "a rank will never join it")); });
}

TEST_CASE("a graph keeps neither the end of a launch nor an abort waiting") {
  for (const bool fails : {false, true}) {
    const Machine machine(2);
    std::optional<CudaGraph> graphs[2];
    const auto body = [&](Line mesh) {
      const auto x = counting<S0>(mesh, 4, 4);
      const CudaGraph& graph = graphs[mesh.rank()].emplace(mesh, [&] { redistribute<R>(x); });
      graph.replay();
      synchronize(mesh);
      if (!fails || mesh.rank() != 0) return;
      doubles::break_nccl(0, true);
      CHECK(mentions(error_of([&] { synchronize(mesh); }), "NCCL failed"));
      graph.replay();
    };
    CHECK(mentions(error_of([&] { launch<Line>({2}, body); }), fails ? "NCCL failed" : "(no error)"));
  }
}

TEST_CASE("a rank that ends, well or not, leaves another's capture on its GPU alone") {
  for (const bool fails : {false, true}) {
    const Machine machine(1);
    std::latch capturing(1);
    std::latch ending(1);
    const auto body = [&](Line mesh) {
      const auto x = counting<R>(mesh, 2, 2);
      if (mesh.rank() == 1) {
        is_released(capturing);
        // Times out in the middle of a delivery, after which the whole device is waited for.
        const std::string failure = fails ? error_of([&] { redistribute<R>(counting<S0>(mesh, 2, 2)); }) : "";
        ending.count_down();
        if (fails) throw Error(failure);
        return;
      }
      // Also the rank's first product, which must find its cuBLASLt handle made.
      CudaGraph(mesh, [&] {
        linear(x, x);
        capturing.count_down();
        is_released(ending);
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      });
    };
    const std::string message = error_of([&] { launch<Line>({2}, body, {.timeout = fails ? 0.5 : 60}); });
    CHECK_MESSAGE(mentions(message, fails ? "timed out" : "(no error)"), message);
  }
}

TEST_CASE("a tensor may outlive its launch") {
  const Machine machine(1);
  Tensor<float, Sides, Line, R> kept;
  launch<Line>({1}, [&](Line mesh) { kept = counting<R>(mesh, 2, 2); });
  CHECK(mentions(error_of([&] { to_vector(kept); }), "after its launch"));
}

}  // namespace
