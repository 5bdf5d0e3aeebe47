// The plan between two tensor types, as a constant or for run-time sizes.
#pragma once

#include <type_traits>

#include "typeshard/sharding/plan.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

namespace op {

/// Source, target. As a constant, or for run-time sizes.
template <bool IsConstant = true>
struct plan {
  template <AnyTensor From, AnyTensor To>
  static constexpr InferResult infer() {
    // These types may never be completed, which is what reports a mistake in one.
    if (Traits<From>::is_refused) return Traits<From>::outcome;
    if (Traits<To>::is_refused && std::is_same_v<typename Traits<From>::mesh, typename Traits<To>::mesh>)
      return Traits<To>::outcome;
    const InferResult outcome = op::redistribute_into::infer<From, To>();
    const bool is_known = is_static(Traits<From>::declared) && is_static(Traits<To>::declared);
    return outcome.ok() && IsConstant && !is_known ? Status{rule::plan_is_dynamic} : outcome;
  }
};

}  // namespace op

namespace detail {

// Stands in where there is no constant: asking it for a number is the error.
template <AnyTensor From, AnyTensor To>
struct NoPlan {
  using Inferred = Infer<op::plan<true>, From, To>;

  // clang-format off
#define TYPESHARD_NO_CONSTANT(name, value) \
  constexpr auto name(Index = 0) const { using Raised [[maybe_unused]] = decltype(Reason<Inferred>::raise()); return value; }
  // clang-format on
  TYPESHARD_NO_CONSTANT(collectives, 0)
  TYPESHARD_NO_CONSTANT(collective, Collective::none)
  TYPESHARD_NO_CONSTANT(bytes_received, Index{0})
  TYPESHARD_NO_CONSTANT(peak_bytes, Index{0})
  TYPESHARD_NO_CONSTANT(max_bytes_received, Index{0})
  TYPESHARD_NO_CONSTANT(max_peak_bytes, Index{0})
#undef TYPESHARD_NO_CONSTANT
};

template <AnyTensor From, AnyTensor To>
constexpr auto constant_plan() {
  if constexpr (Infer<op::plan<true>, From, To>::ok) {
    return Plan(Traits<From>::declared, Traits<To>::declared, MeshTraits<typename Traits<From>::mesh>::grid.names);
  } else {
    return NoPlan<From, To>{};
  }
}

TYPESHARD_COLD inline Plan plan_for_sizes(const DeviceMesh& mesh, const Extents& shape, const Layout& from,
                                          const Layout& to, SourceLocation where) {
  const Layout whole = with_shape(mesh.grid().layout, from.dtype, shape);
  for (const Layout* declared : {&from, &to}) require(rules::same_tensor(whole, *declared), mesh, {"plan", where});
  return {with_placements(whole, pack_placements(from)), with_placements(whole, pack_placements(to)), mesh.names()};
}

template <AnyTensor From, AnyTensor To>
struct Planner : decltype(constant_plan<From, To>()) {
  template <Index... E>
  auto operator()(const typename Traits<From>::mesh& mesh, const Shape<E...>& shape, SourceLocation where = {}) const {
    Reason<Infer<op::plan<false>, From, To>>::raise();
    return plan_for_sizes(device_mesh_of(mesh), extents_of(shape), Traits<From>::declared, Traits<To>::declared, where);
  }
};

}  // namespace detail

/// The `Plan` of redistributing a `From` into a `To`: a constant if all their sizes are static, and otherwise
/// `plan<From, To>(mesh, shape)`. No communication.
template <class From, class To>
  requires detail::MeshTensor<std::remove_cvref_t<From>> && detail::MeshTensor<std::remove_cvref_t<To>>
inline constexpr detail::Planner<std::remove_cvref_t<From>, std::remove_cvref_t<To>> plan{
    detail::constant_plan<std::remove_cvref_t<From>, std::remove_cvref_t<To>>()};

}  // namespace typeshard
