// Collectives through NCCL wait for no peer and start no thread, and ranks that part ways still get an error.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <filesystem>
#include <latch>
#include <set>
#include <thread>

#include "cuda/pretend.hpp"
#include "typeshard/runtime/ragged.hpp"

namespace {

using namespace typeshard;
using namespace support;

std::set<std::string> running_threads() {
  std::set<std::string> ids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) ids.insert(entry.path());
  return ids;
}

// More than CUDA's launch queue holds, so that the thread blocks behind a collective that does not end.
void fill_launch_queue(const auto& x) {
  for (int i = 0; i < 1100; ++i) x + 1;
}

// Leaves every route, kernel and block of the tests below used once.
void warm_up(const auto& x) {
  const auto first = redistribute<R>(x);
  const auto second = redistribute<R>(x);
  x + 1;
  to_vector(first);
}

TEST_CASE("a rank makes many small collectives before its peers make one, and no thread is started") {
  const Machine machine(3);
  std::barrier together(3);
  std::latch ahead(1);
  launch<Line>({3}, [&](Line mesh) {
    const auto x = counting<S0>(mesh, 3, 4);
    const auto uneven = counting<S0>(mesh, 4, 4);
    const auto half = terms(mesh, 4, bf16(1));
    const CudaGraph graph(mesh, [&] { redistribute<R>(x); });
    const auto step = [&] {
      redistribute<R>(x);
      start_redistribute<R>(uneven).wait();
      graph.replay();
      return redistribute<R>(half);
    };
    to_vector(step());
    together.arrive_and_wait();
    const std::set<std::string> threads = running_threads();
    const int made_by_nccl = doubles::calls("a thread of NCCL");
    if (mesh.rank() != 0) CHECK(is_released(ahead));
    for (int i = 0; i < 50; ++i) step();
    if (mesh.rank() == 0) ahead.count_down();
    CHECK(static_cast<float>(to_vector(step())[3]) == 3);
    CHECK(std::ranges::includes(threads, running_threads()));
    CHECK(doubles::calls("a thread of NCCL") == made_by_nccl);
    together.arrive_and_wait();
  });
}

TEST_CASE("one rank may wait for its GPU while its peers do not") {
  const Machine machine(2);
  std::latch seen(1);
  launch<Line>({2}, [&](Line mesh) {
    const auto x = counting<S0>(mesh, 2, 4);
    warm_up(x);
    const auto whole = redistribute<R>(x);
    if (mesh.rank() == 1) CHECK(is_released(seen));
    CHECK(to_vector(whole) == counted(8));
    if (mesh.rank() == 0) seen.count_down();
  });
}

TEST_CASE("ranks that disagree after the warm-up see no result, and are told of the first call that differs") {
  enum class Then : std::uint8_t { reads, takes_stream, exports, returns, launches, synchronises };
  for (const Then then :
       {Then::reads, Then::takes_stream, Then::exports, Then::returns, Then::launches, Then::synchronises}) {
    // The second is the same call to NCCL, which would mix the two tensors up.
    for (const Index rows : {4, 2}) {
      const Machine machine(2);
      std::atomic<bool> has_read = false;
      const auto body = [&](Line mesh) {
        const auto x = counting<S0>(mesh, 4, 2);
        const auto other = counting<S0>(mesh, rows, 4);
        warm_up(x);
        warm_up(other);
        cudaStream_t stream = cuda_stream(mesh);
        const auto whole = redistribute<R>(mesh.rank() == 0 ? x : other);
        redistribute<R>(x);
        if (then == Then::reads) to_vector(whole);
        if (then == Then::takes_stream) cuda_stream(mesh);
        if (then == Then::exports) detail::gpu::StreamSync(device_mesh_of(mesh).rank(), nullptr, true);
        if (then < Then::returns) has_read = true;
        if (then == Then::launches) fill_launch_queue(x);
        if (then == Then::synchronises) cudaStreamSynchronize(stream);
      };
      const std::string message = error_of([&] { launch<Line>({2}, body); });
      for (const std::string& part :
           {std::string("ranks disagree"), std::string("float[4, 2]"), "float[" + std::to_string(rows) + ", 4]"}) {
        CHECK_MESSAGE(mentions(message, part), message);
      }
      CHECK_FALSE(has_read.load());
    }
  }
}

TEST_CASE("a rank that returns or throws after the warm-up releases peers that are blocked in CUDA") {
  for (const bool throws : {false, true}) {
    for (const bool is_inside_nccl : {false, true}) {
      const Machine machine(2);
      const int full = doubles::calls("a launch into a full queue");
      const auto body = [&](Line mesh) {
        const auto x = counting<S0>(mesh, 2, 4);
        warm_up(x);
        const CudaGraph graph(mesh, [&] { redistribute<R>(x); });
        if (mesh.rank() == 1) {
          detail::gpu::poll_until(
              [&](double waited) { return doubles::calls("a launch into a full queue") > full || waited > 5; });
          if (throws) throw Error("the first failure");
          return;
        }
        redistribute<R>(x);
        for (int i = 0; i < 600; ++i) x + 1;
        for (int i = 0; i < 600; ++i) is_inside_nccl ? void(redistribute<R>(x)) : void(x + 1);
      };
      const std::string message = error_of([&] { launch<Line>({2}, body); });
      CHECK_MESSAGE(mentions(message, throws ? "the first failure" : "returned without making the call"), message);
    }
  }
}

TEST_CASE("a ragged exchange with a new peer does not wait inside NCCL, where nobody would learn of its absence") {
  const Machine machine(2);
  const auto body = [](Line mesh) {
    const auto exchange = [&](int peer) {
      detail::RaggedRoutes routes(device_mesh_of(mesh), 1);
      routes.lanes.resize(2);
      for (detail::RaggedLane& lane : routes.lanes) lane.longest = 1;
      routes.lanes[detail::to_size(peer)].sent = routes.lanes[detail::to_size(peer)].received = 1;
      exchange_rows(routes, detail::RaggedRoutes::Way::out, array_of(to_local(counting<R>(mesh, 1, 2))),
                    {"exchange", detail::SourceLocation{}});
    };
    exchange(mesh.rank());
    if (mesh.rank() == 0) exchange(1);
  };
  const std::string message = error_of([&] { launch<Line>({2}, body, {.timeout = 20}); });
  CHECK_MESSAGE(mentions(message, "returned without making the call"), message);
}

TEST_CASE("a collective that fails or never ends releases a rank that is blocked in CUDA") {
  for (const bool is_reported : {true, false}) {
    const Machine machine(2);
    std::barrier together(2);
    const auto body = [&](Line mesh) {
      const auto x = counting<S0>(mesh, 2, 4);
      warm_up(x);
      cudaStream_t stream = cuda_stream(mesh);
      together.arrive_and_wait();
      if (mesh.rank() == 1) doubles::break_nccl(1, false);
      redistribute<R>(x);
      if (mesh.rank() == 1) doubles::break_nccl(1, is_reported);
      cudaStreamSynchronize(stream);
    };
    const std::string message = error_of([&] { launch<Line>({2}, body, {.timeout = is_reported ? 60 : 1.0}); });
    CHECK_MESSAGE(mentions(message, is_reported ? "NCCL failed on rank 1" : "waiting for NCCL"), message);
  }
}

// Like cudaMalloc and cudaFree, pinning takes the lock of the whole process.
struct LockingAllocator final : StreamAllocator {
  using StreamAllocator::StreamAllocator;

  void* allocate(std::size_t bytes) override {
    void* data = nullptr;
    cudaHostAlloc(&data, 1, cudaHostAllocDefault);
    cudaFreeHost(data);
    return StreamAllocator::allocate(bytes);
  }
};

TEST_CASE("a thread takes the driver's lock only once its peers have launched their collectives") {
  const Machine machine(2);
  launch<Line>({2}, [&](Line mesh) {
    const auto x = counting<S0>(mesh, 2, 4);
    warm_up(x);
    const auto run_ahead = [&] {
      if (mesh.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(30));
      redistribute<R>(x);
    };
    run_ahead();
    zeros<float, R>(mesh, Sides{99, 99});
    run_ahead();
    relu(x);
    run_ahead();
    detail::gpu::pin(1);
    run_ahead();
    mesh.set_allocator(std::make_shared<LockingAllocator>(cuda_stream(mesh)));
    run_ahead();
    x + 1;
  });
}

TEST_CASE("a communicator that does not block is waited for, even where NCCL does not ask for that") {
  const Machine machine(2);
  const auto body = [](Line mesh) { CHECK(to_vector(redistribute<R>(counting<S0>(mesh, 2, 4)) + 1) == counted(8, 1)); };
  doubles::settings().nccl_never_blocks = true;
  doubles::settings().nccl_version = 22304;
  launch<Line>({2}, body);
  doubles::settings().nccl_version = 22105;
  CHECK(mentions(error_of([&] { launch<Line>({2}, body); }),
                 "2.22 or later is needed, and this program has loaded 2.21"));
}

}  // namespace
