// A rank's piece between its neighbours' edges, as a new LocalTensor.
#pragma once

#include <concepts>
#include <cstddef>
#include <vector>

#include "typeshard/ops/op.hpp"
#include "typeshard/runtime/halo.hpp"

namespace typeshard {
namespace detail {

// Runs on `to_local(x)`, so that the engine carries its gradient back to x's mesh as it does any piece's.
struct WithHalo {
  static constexpr const char* name = "with_halo";
  static constexpr OpTraits traits{.is_untyped = true};
  const DeviceMesh* mesh;
  HaloPlan plan;
  // x's.
  Digests lineage;

  InferResult rule(const Layout& piece) const { return local_layout(piece.dtype, plan.needed(mesh->coordinate())); }

  Digest digest(const OpCall& /*call*/) const { return plan.digest(); }

  void forward(const UntypedContext& ctx, Out<std::byte> y, In<std::byte> x) const {
    ZeroBoundary(*mesh, plan, ctx->site).fill(y.data());
    NeighborExchange(ctx->rank(), halo_transfer(*mesh, plan, false)).run(x.data(), y.data(), {lineage}, ctx->site);
  }

  // The blocks go back to their owners, where they lie one after another in the order of `blocks`. Each is then added
  // to the gradient in that order, so every run gives the same bits.
  void backward(const UntypedContext& ctx, Out<std::byte> dx, In<std::byte> dy) const {
    if (ctx->rank().reproducible() != nullptr) {
      refuse_as_irreproducible(ctx->rank(), ctx->site,
                               "the gradient of a halo, whose terms depend on the mesh; use roll or pad");
    }
    const Coordinate& self = mesh->coordinate();
    const auto halo_blocks = [&](const Coordinate& at, bool is_owner) {
      std::vector<HaloPlan::Block> blocks = plan.blocks(at, is_owner);
      std::erase_if(blocks, [](const HaloPlan::Block& block) { return block.halo_dims == 0; });
      return blocks;
    };
    MessageList list(*mesh, plan.axes());
    // Only the receiver's end of a message is told where the result holds it.
    for (const auto& block : halo_blocks(self, false)) {
      list.send(block.peer, with_dense_side(copy_between(block.needed, block.held), 1));
    }
    const std::vector<HaloPlan::Block> own = halo_blocks(self, true);
    Index count = 0;
    for (const auto& block : own) {
      const Copy back = with_dense_side(copy_between(block.needed, block.held), 1, count);
      list.receive(block.peer, back);
      count += back.size();
    }
    const DType type = dy->layout.dtype;
    const Array returned = allocate_flat(ctx->mesh, type, count, ctx->site);
    const Index longest = ctx->queue().is_host() ? 0 : plan.most_received();
    NeighborExchange(ctx->rank(), list.transfer(as_type(plan.layout, type), mix(plan.digest(), 2), longest))
        .run(dy.data(), returned->data, {}, ctx->site);

    const TensorImpl& sums = *array_of(dx);
    copy(*dy, sums, copy_between(plan.needed(self), plan.held(self)));
    Index first = 0;
    for (const auto& block : own) {
      const Box part = intersect(block.held, block.needed);
      Array sum = allocate_flat(ctx->mesh, type, part.count, ctx->site);
      const Array term = alias(*returned, sum->mesh, sum->layout, sum->box, std::exchange(first, first + part.count));
      copy(sums, *sum, copy_between(block.held, part));
      copy(*ctx->grad->sums().add(std::move(sum), term, ctx->site), sums, copy_between(part, block.held));
    }
  }
};

[[gnu::noinline]] inline Array make_with_halo(const Array& x, std::initializer_list<int> dims, const Halo* halos,
                                              const CallSite& site) {
  const OpScope scope(described(x, site).rank(), site);
  const DeviceMesh& mesh = enter({&x}, site);
  WithHalo op{&mesh, {x->layout}, x->lineage.digests};
  for (const int dim : dims) {
    op.plan.halo[rules::dim_in(x->layout, dim)] = *halos;
    if ((halos++)->boundary != Boundary::unchanged) continue;
    fail_on(mesh.rank().index(), site,
            "typeshard: a new tensor has no halo to leave unchanged; pass Boundary::periodic or Boundary::zero", "");
  }
  check_arguments(mesh, {op.plan.digest()}, site);
  check_halo(op.plan, mesh, site);
  return run_on_arrays<Cpu, std::byte, std::byte>(op, site, piece_as_local(x, site));
}

}  // namespace detail

namespace op {

template <int... Dims>
struct with_halo {
  static constexpr Kinds elements = kinds::all;

  static constexpr InferResult rule(const Layout& x) {
    if (sizeof...(Dims) == 0) return Status{rule::dimension_argument};
    if (reduction_of(x) != Reduction::sum) {
      return refuse_placement(rule::partial_extremum, x, first_of(partial_axes(x)));
    }
    Layout piece{x.dtype, x.dims};
    for (int d = 0; d < x.dims; ++d) piece.extent[d] = common_local_extent(x, d);
    Mask named = 0;
    for (const int dim : std::initializer_list<int>{Dims...}) {
      if (!rules::has_dim(x, dim)) return rules::refuse_dim(x, dim);
      const int d = rules::dim_in(x, dim);
      if (has(named, d)) return Status{rule::dimension_twice, {{Label::dimension, d}}};
      named |= bit(d);
      piece.extent[d] = dyn;
    }
    return piece;
  }
};

}  // namespace op

/// This rank's piece, or its term of a `Partial<Sum>`, as a `LocalTensor` that is wider by a `Halo` along each of
/// `Dims`, corners included. A halo may span several ranks. Collective along the axes that split those dimensions.
template <int... Dims, detail::AnyTensor X, std::size_t Count>
auto with_halo(const X& x, const Halo (&halos)[Count], detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::with_halo<Dims...>, X>;
  using T = typename X::element_type;
  if constexpr (Inferred::ok && Count != sizeof...(Dims)) {
    detail::CompileError<detail::rule::halo_count.id, op::with_halo<Dims...>, Halo[Count]>::raise();
    return detail::RefusedTensor<T, typename Inferred::mesh>();
  } else if constexpr (Inferred::ok) {
    using Result = typename detail::Build<T, detail::Alone<typename X::device_type>, Inferred>::type;
    return Result(detail::make_with_halo(detail::array_for_piece(x, {"with_halo", where}), {Dims...}, &halos[0],
                                         {"with_halo", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, typename Inferred::mesh>();
  }
}

/// The same, with one halo for all of `Dims`.
template <int... Dims, detail::AnyTensor X>
auto with_halo(const X& x, Index before, Index after, Boundary boundary, detail::SourceLocation where = {}) {
  Halo halos[sizeof...(Dims) + (sizeof...(Dims) == 0 ? 1 : 0)];
  for (Halo& halo : halos) halo = {before, after, boundary};
  return with_halo<Dims...>(x, halos, where);
}

}  // namespace typeshard
