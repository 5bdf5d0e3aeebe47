// Meshes whose ranks are MPI processes. Link with an MPI library of version 3 or later.
#pragma once

#include <concepts>
#include <memory>

#include "typeshard/sharding.hpp"

#include "typeshard/comm/mpi/launch.hpp"

namespace typeshard {
namespace detail::mpi {

template <AnyMesh M>
LaunchSpec launch_spec(const Grid& grid, const LaunchOptions& options, const CallSite& site) {
  using D = typename M::device_type;
  return {grid, options, make_rank<D>, std::same_as<D, Cpu>, site};
}

template <AnyMesh M>
M mesh_on(MPI_Comm comm, const LaunchSpec& spec) {
  if (spec.computes_on_host) keep_team(team_size_of(spec));
  const Ref<Rank> rank = make_process_rank(open_world(comm, spec), spec);
  enter_track({register_job(), rank_in(MPI_COMM_WORLD)}, "");
  rank->schedules().allow_circles();
  return M(arrange_in_order(*rank, spec.grid));
}

}  // namespace detail::mpi

namespace mpi {

/// Calls `function(mesh)` on this thread of every process of the job, and returns when all have. `sizes` lists every
/// axis's size, and their product is the number of processes. Initialises MPI unless the program has, and then
/// finalises it at exit. If `function` throws, the rank and the message are printed and the job is aborted.
template <detail::AnyMesh M, class F>
  requires std::invocable<F&, M&>
void launch(const detail::Sizes& sizes, F&& function, const LaunchOptions& options = {},
            detail::SourceLocation where = {}) {
  const detail::CallSite site{"mpi::launch", where};
  auto* pointer = std::addressof(function);
  detail::mpi::run_job(
      detail::mpi::launch_spec<M>(sizes.applied_to(detail::MeshTraits<M>::grid, -1, site), options, site),
      detail::body_of<M>(pointer));
}

/// The same, for a mesh whose axes all have static sizes.
template <detail::AnyMesh M, class F>
  requires std::invocable<F&, M&>
auto launch(F&& function, const LaunchOptions& options = {}, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::launch, M>>::raise();
  auto* pointer = std::addressof(function);
  detail::mpi::run_job(detail::mpi::launch_spec<M>(detail::MeshTraits<M>::grid, options, {"mpi::launch", where}),
                       detail::body_of<M>(pointer));
}

/// A mesh of the processes of `comm`, in its order, for use on this thread. Collective. The program initialises and
/// finalises MPI, and may go on using `comm` or free it. The mesh lives as long as a handle or a tensor of it does.
template <detail::AnyMesh M>
M adopt(MPI_Comm comm, const detail::Sizes& sizes, const LaunchOptions& options = {},
        detail::SourceLocation where = {}) {
  const detail::CallSite site{"mpi::adopt", where};
  return detail::mpi::mesh_on<M>(
      comm, detail::mpi::launch_spec<M>(sizes.applied_to(detail::MeshTraits<M>::grid, -1, site), options, site));
}

/// The same, for a mesh whose axes all have static sizes.
template <detail::AnyMesh M>
auto adopt(MPI_Comm comm, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::launch, M>>::raise();
  const LaunchOptions options;
  return detail::mpi::mesh_on<M>(
      comm, detail::mpi::launch_spec<M>(detail::MeshTraits<M>::grid, options, {"mpi::adopt", where}));
}

}  // namespace mpi
}  // namespace typeshard
