// Cached blocks go to whoever needs them on their GPU.
#include <barrier>
#include <optional>

#include "cuda/pretend.hpp"

namespace {

using namespace typeshard;
using namespace support;

// Uninitialised, and so quick. A pretend GPU has 2048 MiB.
detail::Ref<detail::Storage> take(const Line& mesh, Index mebibytes) {
  return device_mesh_of(mesh).rank().make_storage(mebibytes << 20, {});
}

TEST_CASE("a rank gets the blocks that another on its GPU has cached") {
  const Machine machine(1);
  std::barrier together(2);
  launch<Line>({2}, [&](Line mesh) {
    for (const int turn : {0, 1, 0}) {
      if (mesh.rank() == turn) CHECK(error_of([&] { take(mesh, 1536); }) == "(no error)");
      together.arrive_and_wait();
    }
  });
}

TEST_CASE("the workspace and a graph get the blocks that the rank has cached") {
  const Machine machine(1);
  launch<Line>({1}, [](Line mesh) {
    const auto x = counting<R>(mesh, 1, 1, 3);
    {
      const auto most = take(mesh, 1920);
      take(mesh, 120);
    }
    CHECK(to_vector(linear(x, x))[0] == 9);
    take(mesh, 1536);
    CudaGraph(mesh, [&] { take(mesh, 1024); }).replay();
  });
}

TEST_CASE("a graph keeps the blocks that its step has freed, for as long as it lives and no longer") {
  const Machine machine(1);
  launch<Line>({1}, [](Line mesh) {
    const auto x = counting<R>(mesh, 2, 2);
    decltype(x + 1) y;
    std::optional<CudaGraph> graph(std::in_place, mesh, [&] {
      y = x + 1 + 1;
      take(mesh, 1536);
      CHECK(mentions(error_of([&] { take(mesh, 1024); }), "out of memory"));
    });
    graph->replay();
    CHECK(to_vector(y) == counted(4, 2));
    graph.reset();
    take(mesh, 1024);
  });
}

}  // namespace
