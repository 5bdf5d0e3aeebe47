// In a large group, a rank plans for its circle alone, and all of a circle's members find the same one.
#include <doctest/doctest.h>

#include <cstddef>
#include <random>
#include <vector>

#include "support/ranks.hpp"
#include "support/splits.hpp"
#include "typeshard/backend/dry/launch.hpp"
#include "typeshard/sharding.hpp"

namespace {

using namespace support;
using namespace typeshard;
using detail::DeviceMesh;
using detail::Layout;

using DryPlane = Mesh<Dry, dp, tp>;
using DryCube = Mesh<Dry, dp, cp, tp>;

// Each axis splits one of two dimensions, at some depth, or now and then none.
Layout some_layout(const DeviceMesh& mesh, const detail::Extents& shape, std::mt19937& random) {
  Layout layout = with_shape(mesh.grid().layout, detail::DType::f32, shape);
  for (int a = 0; a < layout.axes; ++a) {
    const auto choice = static_cast<int>(random() % 13);
    if (choice < 12) layout.placement[a] = detail::shard(choice / 9, choice % 3);
  }
  renumber(layout);
  return layout;
}

// The ranks that this one meets. Fails if they do not hold all that it needs.
std::vector<int> ranks_met(const DeviceMesh& source, const Layout& from, const DeviceMesh& target, const Layout& to) {
  const detail::Schedule& schedule = source.rank().schedules().find(source, from, target, to);
  if (schedule.count() == 0) return {source.rank().index()};
  const detail::Stage& stage = schedule.stage(0);
  CHECK(!stage.pads);
  CHECK(stage.transfer.own().rank == source.rank().index());
  std::vector<int> ranks;
  ranks.reserve(stage.transfer.members.size());
  for (const detail::Member& member : stage.transfer.members) ranks.push_back(member.rank);
  return ranks;
}

TEST_CASE("circles hold what their members need, and do not overlap") {
  constexpr std::size_t ranks = 144;
  constexpr std::size_t trials = 120;
  std::vector<std::vector<int>> met(ranks * trials);
  std::vector<Index> group(trials);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    dry_run<DryCube>({2, 9, 8}, static_cast<Index>(rank), [&](const DryCube& mesh) {
      const DeviceMesh& cube = device_mesh_of(mesh);
      const DeviceMesh* views[] = {&cube, &device_mesh_of(refactor<dp, tp>(mesh, {36, 4})),
                                   &device_mesh_of(submesh<tp, cp>(mesh)), &device_mesh_of(split_view(mesh, 1))};
      std::mt19937 random(1);
      for (std::size_t trial = 0; trial < trials; ++trial) {
        const Index lengths[] = {144, 288, 100, 301};
        const detail::Extents shape{2, {lengths[random() % 4], lengths[random() % 4]}};
        const DeviceMesh& source = *views[random() % 4];
        const DeviceMesh& target = *views[random() % 4];
        const Layout from = some_layout(source, shape, random);
        const Layout to = some_layout(target, shape, random);
        met[trial * ranks + rank] = ranks_met(source, from, target, to);
        group[trial] = group_size(from, &source == &target ? detail::move_step(from, to).axes : shard_axes(from));
      }
    });
  }
  int narrowed = 0;
  for (std::size_t trial = 0; trial < trials; ++trial) {
    const auto* all = &met[trial * ranks];
    bool agree = true;
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (const int peer : all[rank]) agree = agree && all[peer] == all[rank];
    }
    CHECK(agree);
    narrowed += all[1].size() > 1 && std::ssize(all[1]) < group[trial] ? 1 : 0;
  }
  CHECK(narrowed >= 10);
}

TEST_CASE("GPUs agree on how to run a large collective in which the first rank has nothing") {
  for (const Index rank : {0, 1, 69}) {
    dry_run<DryPlane>({1, 70}, rank, [](const DryPlane& mesh) {
      const DeviceMesh& view = device_mesh_of(split_view(mesh, 0));
      Layout rows = with_shape(view.grid().layout, detail::DType::f32, {2, {92, 92}});
      Layout columns = rows;
      rows.placement[1] = detail::shard(0);
      columns.placement[1] = detail::shard(1);
      const detail::Transfer& transfer = view.rank().schedules().find(view, rows, view, columns).stage(0).transfer;
      const detail::gpu::TransferPlan planned(transfer, detail::gpu::Reducer::nccl);
      CHECK(planned.first.kind == Collective::exchange);
      CHECK(planned.first.longest == 3 * 3);
    });
  }
}

TEST_CASE("on a million ranks, a plan lists only the few that are involved") {
  dry_run<DryPlane>({1024, 1024}, 5 * 1024 + 7, [](const DryPlane& mesh) {
    const DeviceMesh& plane = device_mesh_of(mesh);
    const DeviceMesh& cube = device_mesh_of(refactor<dp, cp, tp>(mesh, {1024, 512, 2}));
    const auto split = [](const DeviceMesh& on, std::initializer_list<int> depths) {
      Layout layout = with_shape(on.grid().layout, detail::DType::f32, {1, {Index{1} << 30}});
      for (int a = 0; const int depth : depths) layout.placement[a++] = detail::shard(0, depth);
      return layout;
    };
    const Layout rows = split(plane, {0, 1});
    CHECK(ranks_met(plane, rows, plane, split(plane, {1, 0})) == std::vector{5 * 1024 + 7, 7 * 1024 + 5});
    CHECK(ranks_met(plane, rows, cube, split(cube, {0, 1})) == std::vector{5 * 1024 + 6, 5 * 1024 + 7});
    CHECK(ranks_met(plane, rows, cube, split(cube, {0, 1, 2})) == std::vector{5 * 1024 + 7});
  });
}

}  // namespace
