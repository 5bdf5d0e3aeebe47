// A program lends a launch its own streams, allocator and communicators.
#include <nccl.h>

#include <thread>

#include "cuda/pretend.hpp"

namespace {

using namespace typeshard;
using namespace support;

// What a program that has four GPUs as 2 x 2 already owns. It uses them in the reverse order.
class Engine {
 public:
  Engine() {
    ncclUniqueId ids[5];
    for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int rank = 0; rank < 4; ++rank) {
      threads.emplace_back([this, ids, rank] {
        CudaResources& own = ranks[rank];
        cudaSetDevice(3 - rank);
        cudaStreamCreateWithPriority(&own.stream, cudaStreamNonBlocking, 0);
        own.axes.resize(2);
        ncclCommInitRank(&own.world, 4, ids[0], rank);
        ncclCommInitRank(own.axes.data(), 2, ids[1 + rank % 2], rank / 2);
        ncclCommInitRank(&own.axes[1], 2, ids[3 + rank / 2], rank % 2);
      });
    }
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // The doubles refuse any of these that is gone already.
  ~Engine() {
    for (const CudaResources& own : ranks) {
      for (ncclComm_t comm : {own.world, own.axes[0], own.axes[1]}) ncclCommAbort(comm);
    }
    for (const CudaResources& own : ranks) cudaStreamDestroy(own.stream);
  }

  template <class F>
  void run(bool lends_world, F body) const {
    const CudaOptions settings{.adopt = [&](int rank) {
      CudaResources lent = ranks[rank];
      if (lends_world) lent.axes.clear();
      if (!lends_world) lent.world = nullptr;
      return lent;
    }};
    launch<Plane>({2, 2}, body, {.cuda = &settings});
  }

  CudaResources ranks[4];
};

TEST_CASE("a program's stream, allocator and communicators are used, and left as they were") {
  const Machine machine(4);
  const Engine engine;
  const auto body = [&](Plane mesh) {
    CHECK(cuda_stream(mesh) == engine.ranks[mesh.rank()].stream);
    mesh.set_allocator(std::make_shared<StreamAllocator>(cuda_stream(mesh)));
    auto pending = start_redistribute<tp, R>(counting<S0, S1>(mesh, 5, 7) + 1);
    CHECK(to_vector(pending.wait()) == counted(35, 1));
    CHECK(mesh.memory().system_allocations == 0);
  };
  expect_calls({{"ncclCommInitRankConfig", 0}, {"ncclCommSplit", 8}}, [&] { engine.run(true, body); });
  expect_calls({{"ncclCommInitRankConfig", 0}, {"ncclCommSplit", 0}}, [&] { engine.run(false, body); });
  expect_calls({{"ncclCommInitRankConfig", 4}}, [&] {
    engine.run(false, [](Plane mesh) { CHECK(to_vector(counting<S0, S1>(mesh, 5, 7)) == counted(35)); });
  });
}

TEST_CASE("a failed collective of an adopted communicator is reported, and neither aborted nor waited for") {
  Machine machine(4);
  machine.must_be_clean = false;
  const Engine engine;
  // The error shows only once the collective is on the stream.
  doubles::break_nccl(3, false);
  const auto body = [](Plane mesh) {
    const auto x = redistribute<R, R>(counting<R, S0>(mesh, 4, 4));
    if (mesh.rank() == 0) doubles::break_nccl(3, true);
    to_vector(x);
  };
  expect_calls({{"ncclCommAbort", 0}},
               [&] { CHECK(mentions(error_of([&] { engine.run(false, body); }), "NCCL failed on rank 0")); });
}

TEST_CASE("ranks that disagree leave nothing on an adopted communicator, which could not be aborted") {
  const Machine machine(4);
  const Engine engine;
  const auto body = [](Plane mesh) {
    const auto x = counting<R, S0>(mesh, 4, 4);
    for (int step = 0; step < 2 + mesh.rank() % 2; ++step) redistribute<R, R>(x);
    if (mesh.rank() % 2 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  };
  CHECK(mentions(error_of([&] { engine.run(false, body); }), "returned without making the call"));
  for (const CudaResources& own : engine.ranks) CHECK(cudaStreamQuery(own.stream) == cudaSuccess);
}

TEST_CASE("what a program lends must fit the mesh") {
  const Machine machine(4);
  const Engine engine;
  const auto failure = [&](auto change) {
    const CudaOptions settings{.adopt = [&](int rank) {
      CudaResources lent = engine.ranks[rank];
      change(lent, rank);
      return lent;
    }};
    return error_of([&] { launch<Plane>({2, 2}, [](Plane) {}, {.cuda = &settings}); });
  };
  CHECK(mentions(failure([](CudaResources& lent, int) { std::swap(lent.axes[0], lent.axes[1]); }), "does not fit"));
  CHECK(mentions(failure([](CudaResources& lent, int) { lent.axes.pop_back(); }), "the mesh has 2, given 1"));
  CHECK(mentions(failure([](CudaResources& lent, int) { lent.stream = cudaStreamPerThread; }), "cannot be lent"));
  CHECK(mentions(failure([](CudaResources& lent, int) { lent.device = 4; }), "there is no GPU 4"));
  CHECK(mentions(failure([](CudaResources& lent, int rank) { lent.device = rank; }), "the stream lent to rank"));
  CHECK(mentions(failure([](CudaResources& lent, int rank) { lent.world = rank == 2 ? nullptr : lent.world; }),
                 "same kinds of communicator"));
}

}  // namespace
