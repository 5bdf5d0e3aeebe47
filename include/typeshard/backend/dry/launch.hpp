// Runs a function as one rank of a mesh, with no peers, and reports what it cost.
#pragma once

#include <concepts>
#include <memory>
#include <utility>

#include "typeshard/backend/dry/transport.hpp"
#include "typeshard/core/scope_exit.hpp"
#include "typeshard/tensor/launch.hpp"

namespace typeshard {
namespace detail {
namespace dry {

// Checking mode stays off: it compares values with peers, and there are neither.
TYPESHARD_COLD inline Ref<Rank> make_dry_rank(int index, const Hardware& hardware) {
  auto queue = std::make_unique<DryQueue>(hardware);
  auto transport = std::make_unique<DryTransport>(*queue);
  Ref<Rank> rank(new Rank(index, false, std::move(queue), std::move(transport)));
  // Bypass the pool, which would hide when each block is freed.
  rank->exchange_allocator(&rank->queue());
  return rank;
}

inline DryTransport& transport_of(Rank& rank) { return static_cast<DryTransport&>(rank.transport()); }

TYPESHARD_COLD inline DryReport report_of(Rank& rank) {
  DryReport report = queue_of(rank.queue()).report();
  report.traffic = transport_of(rank).report();
  return report;
}

TYPESHARD_COLD inline DryReport run(const Grid& grid, Index index, const Hardware& hardware, Body body,
                                    const CallSite& site) {
  const Index ranks = group_size(grid.layout, ~Mask{0});
  if (index < 0 || index >= ranks) fail(site, {"there is no rank ", index, " in a mesh of ", ranks});
  require_valid(hardware, site);
  const Ref<Rank> rank = make_dry_rank(static_cast<int>(index), hardware);
  rank->schedules().store_all_members();
  const ScopeExit end_launch([&] { rank->close(); });
  body.call(body.function, arrange_in_order(*rank, grid));
  return report_of(*rank);
}

template <class M>
concept DryMesh = AnyMesh<M> && std::same_as<typename M::device_type, Dry>;

}  // namespace dry

// `launch` runs all the ranks of a Dry mesh, each on its own.
template <>
inline Ref<Rank> make_rank<Dry>(const RankInfo& info, std::unique_ptr<Transport> /*host*/) {
  refuse_if_reproducible(info, "Dry");
  return dry::make_dry_rank(info.index, Hardware{});
}

}  // namespace detail

/// Calls `function(mesh)` on this thread, as rank `rank` of a `Dry` mesh of these sizes, and returns what that cost.
template <detail::dry::DryMesh M, class F>
DryReport dry_run(const detail::Sizes& sizes, Index rank, F&& function, const Hardware& hardware = {},
                  detail::SourceLocation where = {}) {
  const detail::CallSite site{"dry_run", where};
  using Instantiated [[maybe_unused]] = decltype(function(std::declval<M&>()));
  auto* pointer = std::addressof(function);
  return detail::dry::run(sizes.applied_to(detail::MeshTraits<M>::grid, -1, site), rank, hardware,
                          detail::body_of<M>(pointer), site);
}

/// What this rank has cost so far, over all views of the mesh.
template <detail::dry::DryMesh M>
DryReport dry_report(const M& mesh, detail::SourceLocation where = {}) {
  return detail::dry::report_of(current_rank(mesh, {"dry_report", where}));
}

/// Leaves all that came before out of the report, such as set-up and a first step. Memory still in use counts.
template <detail::dry::DryMesh M>
void restart_dry_report(const M& mesh, detail::SourceLocation where = {}) {
  detail::Rank& rank = current_rank(mesh, {"restart_dry_report", where});
  detail::dry::queue_of(rank.queue()).restart();
  detail::dry::transport_of(rank).restart();
}

}  // namespace typeshard
