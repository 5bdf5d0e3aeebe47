// Starts the ranks of a mesh as threads.
#pragma once

#include <concepts>
#include <memory>
#include <utility>

#include "typeshard/cpu/backend.hpp"
#include "typeshard/runtime/launch.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard {
namespace detail {

template <>
struct Definition<op::launch> {
  template <AnyMesh M>
  static constexpr Outcome judge() {
    return require_static_sizes<M>();
  }
};

// Through a pointer to the pointer, since F may be a function, or const.
template <AnyMesh M, class F>
void call_body(void* pointer, const Arrangement& arrangement) {
  constexpr Index ranks = product(MeshTraits<M>::grid.layout.size, 0, MeshTraits<M>::grid.layout.axes);
  if constexpr (ranks == dyn || ranks > Circle::small_group) arrangement.rank().schedules().allow_circles();
  M mesh(arrangement);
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
            detail::Where where = detail::Where::here()) {
  const detail::Site site{"launch", where};
  // Instantiating a generic lambda here, not further in, shortens the trace of any error inside it.
  using Instantiated [[maybe_unused]] = decltype(function(std::declval<M&>()));
  auto* pointer = std::addressof(function);
  detail::ThreadLaunch::run(sizes.applied_to(detail::MeshTraits<M>::grid, -1, site), options,
                            detail::make_rank<typename M::device_type>, std::same_as<typename M::device_type, Cpu>,
                            detail::body_of<M>(pointer), site);
}

/// The same, for a mesh whose axes all have static sizes.
template <detail::AnyMesh M, class F>
auto launch(F&& function, const LaunchOptions& options = {}, detail::Where where = detail::Where::here()) {
  detail::Reason<detail::Judgement<op::launch, M>>::raise();
  using Instantiated [[maybe_unused]] = decltype(function(std::declval<M&>()));
  auto* pointer = std::addressof(function);
  detail::ThreadLaunch::run(detail::MeshTraits<M>::grid, options, detail::make_rank<typename M::device_type>,
                            std::same_as<typename M::device_type, Cpu>, detail::body_of<M>(pointer), {"launch", where});
}

}  // namespace typeshard
