// The plan of a redistribution between two tensor types, as a constant or for run-time sizes.
#pragma once

#include <iosfwd>
#include <string>
#include <type_traits>

#include "typeshard/sharding/redistribution.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

/// The steps of one redistribution. Get one from `plan`. Ranks are numbered within the mesh.
class Plan {
 public:
  constexpr Plan(const detail::Layout& from, const detail::Layout& to, const detail::AxisNames& names)
      : from_(from), to_(to), names_(names), route_(detail::route_between(from, to)) {}

  /// How many collectives every rank makes: 0, 1, or 2 where a reduction is followed by a move.
  constexpr int collectives() const {
    int count = 0;
    while (collective(count) != Collective::none) ++count;
    return count;
  }

  /// The kind of the i-th collective; `none` past the last.
  constexpr Collective collective(int i) const {
    return i >= 0 && i < route_.count ? route_.step[i].kind : Collective::none;
  }

  /// What `mesh.traffic().bytes_received` grows by on a rank.
  constexpr Index bytes_received(Index rank) const {
    const detail::Coordinate at = coordinate(rank);
    Index elements = 0;
    for (int i = 0; i < route_.count; ++i) elements += detail::elements_received(route_.step[i], at);
    return elements * detail::size_of(from_.dtype);
  }

  /// The most tensor memory that a rank holds at once: its source, its result and any reduced piece in between.
  constexpr Index peak_bytes(Index rank) const {
    const detail::Coordinate at = coordinate(rank);
    Index elements = detail::box_of(from_, at).count;
    for (int i = 0; i < route_.count; ++i) {
      if (!detail::keeps_piece(route_.step[i], at)) elements += detail::box_of(route_.step[i].to, at).count;
    }
    return elements * detail::size_of(from_.dtype);
  }

  /// The same two, for the rank where each is largest.
  constexpr Index max_bytes_received() const { return most(&Plan::bytes_received); }
  constexpr Index max_peak_bytes() const { return most(&Plan::peak_bytes); }

  friend std::string to_string(const Plan& plan) { return plan.describe(); }

  template <class Chars>
  friend std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const Plan& plan) {
    return out << plan.describe();
  }

 private:
  friend const detail::Layout& source_of(const Plan& plan) { return plan.from_; }
  friend const detail::Layout& target_of(const Plan& plan) { return plan.to_; }
  friend const detail::AxisNames& names_of(const Plan& plan) { return plan.names_; }

  constexpr Index ranks() const { return detail::product(from_.size, 0, from_.axes); }

  constexpr detail::Coordinate coordinate(Index rank) const {
    if (rank < 0 || rank >= ranks()) detail::fail({"a plan was asked about rank ", rank, " of a mesh of ", ranks()});
    return detail::coordinate_of(from_.size, from_.axes, rank);
  }

  constexpr Index most(Index (Plan::*measure)(Index) const) const {
    Index largest = 0;
    for (Index rank = 0; rank < ranks(); ++rank) largest = detail::max(largest, (this->*measure)(rank));
    return largest;
  }

  TYPESHARD_COLD friend std::string describe_steps(const Plan& plan) {
    std::string out = detail::join(
        {detail::describe(plan.from_, plan.names_), " -> ", detail::describe_placements(plan.to_, plan.names_), ": "});
    for (int i = 0; i < plan.collectives(); ++i) {
      detail::append(out, {i > 0 ? ", then " : "", detail::name_of(plan.collective(i)), " over ",
                           detail::describe_axes(plan.route_.step[i].axes, plan.names_)});
    }
    return plan.collectives() == 0 ? out + "no communication" : out;
  }

  TYPESHARD_COLD std::string describe() const {
    return detail::join({describe_steps(*this), "; a rank receives at most ", max_bytes_received(),
                         " bytes and holds at most ", max_peak_bytes()});
  }

  detail::Layout from_;
  detail::Layout to_;
  detail::AxisNames names_;
  detail::Route route_;
  detail::Ref<detail::Erased> splits_ = keep_alive(from_.splits);
};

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

// Stands in where a `Plan` or a `ProductPlan` is no constant: any use of it is the error.
template <class Error>
struct NoPlan {
  // clang-format off
#define TYPESHARD_NO_CONSTANT(name, value) \
  constexpr auto name(Index = 0) const { using Raised [[maybe_unused]] = decltype(Error::raise()); return value; }
  // clang-format on
  TYPESHARD_NO_CONSTANT(collectives, 0)
  TYPESHARD_NO_CONSTANT(collective, Collective::none)
  TYPESHARD_NO_CONSTANT(bytes_received, Index{0})
  TYPESHARD_NO_CONSTANT(peak_bytes, Index{0})
  TYPESHARD_NO_CONSTANT(max_bytes_received, Index{0})
  TYPESHARD_NO_CONSTANT(max_peak_bytes, Index{0})
  TYPESHARD_NO_CONSTANT(panels, Index{0})
  TYPESHARD_NO_CONSTANT(flops, 0.0)
  TYPESHARD_NO_CONSTANT(max_flops, 0.0)
  TYPESHARD_NO_CONSTANT(left, *this)
  TYPESHARD_NO_CONSTANT(right, *this)
  TYPESHARD_NO_CONSTANT(result, *this)
#undef TYPESHARD_NO_CONSTANT

  friend std::string to_string(const NoPlan& plan) { return std::to_string(plan.collectives()); }
  template <class Chars>
  friend std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const NoPlan& plan) {
    return out << plan.collectives();
  }
};

template <AnyTensor From, AnyTensor To>
constexpr auto constant_plan() {
  if constexpr (Infer<op::plan<true>, From, To>::ok) {
    return Plan(Traits<From>::declared, Traits<To>::declared, MeshTraits<typename Traits<From>::mesh>::grid.names);
  } else {
    return NoPlan<Reason<Infer<op::plan<true>, From, To>>>{};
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
