// Whom a rank waits for in a neighbour exchange between threads, and what happens when neighbours disagree.
#include <doctest/doctest.h>

#include <atomic>
#include <thread>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/dry_run.hpp"

namespace {

using namespace typeshard;
using support::error_of;
using support::mentions;
using support::tp;
using Line = Mesh<Cpu, tp>;

template <class M>
auto counted(const M& mesh) {
  return tabulate<Shard<0>>(mesh, Shape<10>{}, [](Index i) { return static_cast<float>(i); });
}

TEST_CASE("a rank gets its halo before distant ranks have made the call") {
  std::atomic<bool> has_halo{false};
  launch<Line>({5}, [&](const Line& mesh) {
    while (mesh.rank() >= 3 && !has_halo) std::this_thread::yield();
    const auto y = with_halo<0>(counted(mesh), 1, 1, Boundary::zero);
    if (mesh.rank() == 0) has_halo = true;
    if (mesh.rank() == 4) CHECK(to_vector(y) == std::vector<float>{7, 8, 9, 0});
  });
}

TEST_CASE("a halo exchange starts before the neighbour's does") {
  std::atomic<bool> has_started{false};
  launch<Line>({2}, [&](const Line& mesh) {
    std::vector<int> cells{-1, mesh.rank(), -1};
    const auto exchange = halo_exchange<Shard<0>>(mesh, Shape<2>{}, View{cells.data(), LocalShape<3>{}}, {{1, 1}});
    while (mesh.rank() == 1 && !has_started) std::this_thread::yield();
    exchange.start();
    has_started = true;
    exchange.wait();
    CHECK(cells == (mesh.rank() == 0 ? std::vector{0, 0, 1} : std::vector{0, 1, 0}));
  });
}

TEST_CASE("a dry run counts the bytes of halos, rolls and gathers") {
  dry_run<Mesh<Dry, tp>>({5}, 0, [](const auto& mesh) {
    const auto x = counted(mesh);
    with_halo<0>(x, 1, 3, Boundary::periodic);
    roll<0>(x, 1);
    gather(x);
    CHECK(mesh.traffic().bytes_received == 4 * (4 + 1 + 8));
  });
}

TEST_CASE("neighbours that pass other shifts, roots or tensors get an error") {
  const auto failure = [](void (*body)(const Line&)) { return error_of([&] { launch<Line>({3}, body); }); };
  const auto shifts = failure([](const Line& mesh) { roll<0>(counted(mesh), mesh.rank() == 1 ? 2 : 1); });
  CHECK(mentions(shifts, "called roll"));
  CHECK(mentions(shifts, "shifted by 2"));
  const auto roots = failure([](const Line& mesh) { (void)broadcast(mesh, 1, mesh.rank() / 2); });
  CHECK(mentions(roots, "called broadcast"));
  CHECK(mentions(roots, "; root 1"));
  const auto mixes_types = [](const Line& mesh) {
    if (mesh.rank() == 0) (void)broadcast(mesh, 1.0F);
    if (mesh.rank() != 0) (void)broadcast(mesh, 1);
  };
  CHECK(mentions(failure(mixes_types), "C++ type"));
  CHECK(mentions(failure([](const Line& mesh) { with_halo<0>(counted(mesh), mesh.rank(), 1, Boundary::zero); }),
                 "dimension 0 with 1 before and 1 after, zero"));
  CHECK(mentions(failure([](const Line& mesh) { with_halo<0>(counted(mesh) * mesh.rank(), 1, 1, Boundary::zero); }),
                 "ranks disagree"));
  const auto swaps_fields = [](const Line& mesh) {
    int cells[2][3] = {};
    const auto u = halo_exchange<Shard<0>>(mesh, Shape<3>{}, View{cells[0], LocalShape<3>{}}, {{1, 1}});
    const auto v = halo_exchange<Shard<0>>(mesh, Shape<3>{}, View{cells[1], LocalShape<3>{}}, {{1, 1}});
    (mesh.rank() == 1 ? u : v).run();
  };
  CHECK(mentions(failure(swaps_fields), "ranks disagree"));
}

TEST_CASE("data-parallel replicas may exchange halos a different number of times") {
  launch<Mesh<Cpu, support::dp, tp>>({2, 2}, [](const auto& mesh) {
    int cells[3] = {};
    const auto halos = halo_exchange<Replicate, Shard<0>>(mesh, Shape<2>{}, View{cells, LocalShape<3>{}}, {{1, 1}});
    for (int step = 0; step < 10 + mesh.rank() / 2; ++step) halos.run();
    CHECK(broadcast(mesh, int{mesh.rank()}, 3) == 3);
  });
}

}  // namespace
