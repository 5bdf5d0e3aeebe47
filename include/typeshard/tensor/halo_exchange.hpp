// Refreshes the halos of a program's own padded array, in place.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <utility>

#include "typeshard/runtime/halo.hpp"
#include "typeshard/tensor/strided.hpp"

namespace typeshard {
namespace detail {

struct PaddedArray final : Erased {
  // `memory` is one flat array over the whole of the padded one.
  TYPESHARD_COLD PaddedArray(const DeviceMesh& mesh, const HaloPlan& plan, Array memory, const CallSite& site)
      : padded(std::move(memory)), zeros(mesh, plan, site), exchange(mesh.rank(), halo_transfer(mesh, plan, true)) {}

  void start(Overlap overlap, const CallSite& site) {
    usable(padded, site);
    if (is_started) fail_on(padded->rank().index(), site, "typeshard: a halo exchange is under way; wait() first", "");
    const Traced traced = operation_span(site);
    zeros.fill(padded->data);
    exchange.start(padded->data, padded->data, {.digests = padded->lineage.digests}, overlap, site);
    is_started = true;
  }

  void wait(const CallSite& site) {
    described(padded, site);
    if (!is_started) fail_on(padded->rank().index(), site, "typeshard: no halo exchange is under way; start() one", "");
    is_started = false;
    exchange.wait();
  }

  Array padded;
  ZeroBoundary zeros;
  NeighborExchange exchange;
  bool is_started = false;
};

// Returns the padded array's state, and sets `interior`.
TYPESHARD_COLD inline Ref<Erased> pad(const TensorSpec& spec, const Foreign& view, const Ref<ViewedMemory>& owner,
                                      std::initializer_list<Halo> halos, Corners corners, Array& interior,
                                      const CallSite& site) {
  const DeviceMesh& mesh = spec.mesh;
  HaloPlan plan{checked_layout(spec, site), {}, corners};
  if (halos.size() != to_size(plan.layout.dims)) {
    fail_on(mesh.rank().index(), site,
            "typeshard: a halo exchange takes one Halo for each dimension; write {} for none",
            join({"given ", static_cast<Index>(halos.size()), ", dimensions ", plan.layout.dims}));
  }
  for (int d = 0; d < plan.layout.dims; ++d) plan.halo[d] = halos.begin()[d];
  check_halo(plan, mesh, site);
  const Box all = plan.needed(mesh.coordinate());
  const Strides strides = row_major_strides(all);
  Index first = 0;
  for (int d = 0; d < all.dims; ++d) {
    first += plan.halo[d].before * strides.at[d];
    if (view.shape.at[d] == all.extent[d]) continue;
    fail_on(mesh.rank().index(), site,
            "typeshard: the padded array is not the size of this rank's piece with its halos; add their widths to "
            "local_shape<Placements...>(mesh, shape)",
            join({"given ", describe_extents(view.shape.at, all.dims), ", expected ",
                  describe_extents(all.extent, all.dims)}));
  }
  auto* data = const_cast<std::byte*>(view.bytes(mesh, site));
  const auto borrow_part = [&](const Layout& layout, const Box& box, Index offset) {
    Array x = borrowed(mesh, layout, box, data + offset * size_of(spec.dtype), Access::exposed, site);
    if (owner) x->storage->external_owner = Ref<Erased>::share(*owner);
    x->lent_view = owner.get();
    return x;
  };
  const Box own = own_box(mesh, plan.layout);
  interior = borrow_part(plan.layout, own, own.count > 0 ? first : 0);
  set_strides(*interior, strides.at, site);
  return Ref<Erased>(new PaddedArray(mesh, plan, borrow_part(plan.layout, all, 0), site));
}

}  // namespace detail

/// Fills the halos of one padded array from the neighbours' arrays, as often as asked. Get one from `halo_exchange`.
/// Copies share their state, and dropping the last waits for an exchange that is under way.
template <detail::AnyTensor X>
class HaloExchange {
 public:
  HaloExchange(X interior, detail::Ref<detail::Erased> state)
      : interior_(std::move(interior)), state_(std::move(state)) {}

  /// Collective along the axes that split a dimension with a halo. A rank waits only for its neighbours.
  void run(detail::SourceLocation where = {}) const {
    state(where).start(detail::Overlap::none, {"HaloExchange::run", where});
    wait(where);
  }

  /// The same, while this rank computes. Until `wait`, it may read the interior, and may not otherwise use the array.
  void start(detail::SourceLocation where = {}) const {
    state(where).start(detail::Overlap::with_compute, {"HaloExchange::start", where});
  }

  void wait(detail::SourceLocation where = {}) const { state(where).wait({"HaloExchange::wait", where}); }

  /// The tensor whose pieces are the arrays without their halos. It borrows them, strided.
  const X& interior() const { return interior_; }

 private:
  detail::PaddedArray& state(detail::SourceLocation where) const {
    if (!state_) detail::fail({"HaloExchange", where}, {"a halo exchange was used after it was moved from"});
    return static_cast<detail::PaddedArray&>(*state_);
  }

  X interior_;
  detail::Ref<detail::Erased> state_;
};

namespace op {

/// Mesh, shape, view.
template <class... P>
struct halo_exchange {
  template <AnyMesh M, AnyShape S, AnyView V>
  static constexpr InferResult infer() {
    using Padded = typename V::shape_type;
    const InferResult outcome = rules::whole_values(
        detail::declare<M, P...>(dtype_of<typename V::value_type>, declared_extents<S>, S::is_local));
    if (!outcome.ok()) return outcome;
    if (!Padded::is_local) return Status{rule::global_for_local};
    if (!std::same_as<typename V::device_type, typename M::device_type>) return Status{rule::different_devices};
    if (std::is_const_v<typename V::element_type>) return Status{rule::const_halo};
    if (Padded::dims == S::dims) return outcome;
    return Status{rule::dimension_count, {{Label::dimensions, Padded::dims}, {Label::expected, S::dims}}};
  }
};

}  // namespace op

/// A `HaloExchange` for `padded`: a view of this rank's piece of a tensor of global shape `shape`, surrounded by one
/// `Halo` for each dimension. The memory must outlive it. `P...` is Shard or Replicate. No communication.
template <class... P, detail::AnyMesh M, detail::AnyShape S, detail::AnyView V>
auto halo_exchange(const M& mesh, const S& shape, const V& padded, std::initializer_list<Halo> halos,
                   Corners corners = Corners::fill, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::halo_exchange<P...>, M, S, V>;
  using T = typename V::value_type;
  if constexpr (Inferred::ok) {
    using X = typename detail::Build<T, M, Inferred>::type;
    detail::Array interior;
    auto state = detail::pad({device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>},
                             detail::foreign(padded, extents_of(padded.shape())), memory_of(padded), halos, corners,
                             interior, {"halo_exchange", where});
    return HaloExchange<X>(X(std::move(interior)), std::move(state));
  } else {
    detail::Reason<Inferred>::raise();
    return HaloExchange<detail::RefusedTensor<T, M>>({}, {});
  }
}

}  // namespace typeshard
