// Starts the ranks of a mesh as threads.
#pragma once

#include <concepts>
#include <memory>
#include <utility>

#include "typeshard/backend/cpu/backend.hpp"
#include "typeshard/runtime/launch.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard {

namespace op {

/// Mesh. Launching it without a list of sizes.
struct launch {
  template <AnyMesh M>
  static constexpr InferResult infer() {
    return require_static_sizes<M>();
  }
};

}  // namespace op

namespace detail {

// Through a pointer to the pointer, since F may be a function, or const.
template <AnyMesh M, class F>
void call_body(void* pointer, const DeviceMesh& device_mesh) {
  constexpr Index ranks = product(MeshTraits<M>::grid.layout.size, 0, MeshTraits<M>::grid.layout.axes);
  if constexpr (ranks == dyn || ranks > ConnectedPeers::small_group) device_mesh.rank().schedules().allow_circles();
  M mesh(device_mesh);
  (**static_cast<F**>(pointer))(mesh);
}

template <AnyMesh M, class F>
Body body_of(F*& function) {
  return {call_body<M, F>, static_cast<void*>(&function)};
}

}  // namespace detail

/// Calls `function(mesh)` once on every rank, each on a thread of its own, and returns when all have. `sizes` lists
/// every axis's size. If a rank throws, the others are released, and the failure that came first is rethrown.
template <detail::AnyMesh M, class F>
auto launch(const detail::Sizes& sizes, F&& function, const LaunchOptions& options = {},
            detail::SourceLocation where = {}) {
  const detail::CallSite site{"launch", where};
  // Instantiating a generic lambda here, not further in, shortens the trace of any error inside it.
  using Instantiated [[maybe_unused]] = decltype(function(std::declval<M&>()));
  auto* pointer = std::addressof(function);
  detail::ThreadLaunch::run(sizes.applied_to(detail::MeshTraits<M>::grid, -1, site), options,
                            detail::make_rank<typename M::device_type>, std::same_as<typename M::device_type, Cpu>,
                            detail::body_of<M>(pointer), site);
}

/// The same, for a mesh whose axes all have static sizes.
template <detail::AnyMesh M, class F>
auto launch(F&& function, const LaunchOptions& options = {}, detail::SourceLocation where = {}) {
  detail::Reason<detail::Infer<op::launch, M>>::raise();
  using Instantiated [[maybe_unused]] = decltype(function(std::declval<M&>()));
  auto* pointer = std::addressof(function);
  detail::ThreadLaunch::run(detail::MeshTraits<M>::grid, options, detail::make_rank<typename M::device_type>,
                            std::same_as<typename M::device_type, Cpu>, detail::body_of<M>(pointer), {"launch", where});
}

}  // namespace typeshard
