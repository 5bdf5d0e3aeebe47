// Turns a halo's plan into this rank's messages, after checking the widths that a user gave.
#pragma once

#include <string>
#include <vector>

#include "typeshard/runtime/entry.hpp"
#include "typeshard/runtime/neighbor_exchange.hpp"
#include "typeshard/sharding/halo.hpp"

namespace typeshard::detail {

// A periodic halo that is wider than its tensor repeats it, and each repeat is a message.
inline constexpr Index max_halo_repeats = Index{1} << 16;

TYPESHARD_COLD inline void check_halo(const HaloPlan& plan, const DeviceMesh& mesh, const CallSite& site) {
  double repeats = 1;
  Index widened[max_dims] = {};
  for (int d = 0; d < plan.layout.dims; ++d) {
    const Halo& halo = plan.halo[d];
    const Index extent = plan.layout.extent[d];
    const auto refuse_if = [&](bool is_wrong, const char* text) {
      if (!is_wrong) return;
      fail_on(mesh.rank().index(), site, join({"typeshard: ", text}),
              join({"dimension ", d, ", extent ", extent, ", before ", halo.before, ", after ", halo.after}));
    };
    refuse_if(min(halo.before, halo.after) < 0, "the width of a halo cannot be negative");
    refuse_if(max(halo.before, halo.after) > max_elements, "a piece with its halo has at most 2^58 elements");
    widened[d] = extent + halo.before + halo.after;
    refuse_if(!is_within_limit(widened, d + 1), "a piece with its halo has at most 2^58 elements");
    if (halo.boundary != Boundary::periodic || !plan.has_halo(d)) continue;
    refuse_if(extent == 0, "a dimension of no elements has nothing to fill a periodic halo with");
    repeats *= static_cast<double>(ceil_div(widened[d], extent));
    refuse_if(repeats > max_halo_repeats, "periodic halos repeat a tensor at most 65,536 times; make them narrower");
  }
}

TYPESHARD_COLD inline std::string describe_widths(const HaloPlan& plan) {
  constexpr const char* boundaries[] = {"periodic", "zero", "unchanged"};
  std::string text = plan.corners == Corners::skip ? "; no corners" : "";
  for (int d = 0; d < plan.layout.dims; ++d) {
    const auto [before, after, boundary] = plan.halo[d];
    if (!plan.has_halo(d)) continue;
    append(text, {"; dimension ", d});
    if (before == -after) {
      append(text, {" shifted by ", before});
    } else {
      append(text, {" with ", before, " before and ", after, " after, ", boundaries[static_cast<int>(boundary)]});
    }
  }
  return text;
}

// Fills the widened box. The source holds this rank's piece; or, `in_place`, source and result are both the widened
// box.
TYPESHARD_COLD inline Transfer halo_transfer(const DeviceMesh& mesh, const HaloPlan& plan, bool in_place) {
  MessageList list(mesh, plan.axes());
  for (const bool is_owner : {true, false}) {
    for (const HaloPlan::Block& block : plan.blocks(mesh.coordinate(), is_owner)) {
      if (in_place && block.halo_dims == 0) continue;
      const Box buffer = in_place ? plan.needed(is_owner ? mesh.coordinate() : block.peer) : block.held;
      const Strides strides = row_major_strides(buffer);
      Copy copy = copy_between(block.held, block.needed, &strides);
      for (int d = 0; in_place && d < buffer.dims; ++d) copy.offset[0] += plan.halo[d].before * strides.at[d];
      is_owner ? list.send(block.peer, copy) : list.receive(block.peer, copy);
    }
  }
  return list.transfer(plan.layout, mix(plan.digest(), in_place ? 1 : 0),
                       mesh.rank().queue().is_host() ? 0 : plan.most_received(), describe_widths(plan));
}

// Writes zeros to the cells of the widened box that lie beyond a `Boundary::zero`, but not beyond an unchanged one.
class ZeroBoundary {
 public:
  TYPESHARD_COLD ZeroBoundary(const DeviceMesh& mesh, const HaloPlan& plan, const CallSite& site) {
    const Box all = plan.needed(mesh.coordinate());
    const Strides none{};
    Box filled = plan.corners == Corners::fill ? all : plan.held(mesh.coordinate());
    for (int d = 0; d < all.dims; ++d) {
      if (plan.halo[d].boundary != Boundary::unchanged) continue;
      const Index end = min(filled.offset[d] + filled.extent[d], plan.layout.extent[d]);
      filled.offset[d] = max(filled.offset[d], 0);
      filled.extent[d] = end - filled.offset[d];
    }
    for (int d = 0; d < all.dims; ++d) {
      const Halo& halo = plan.halo[d];
      if (halo.boundary != Boundary::zero) continue;
      for (const auto [first, count] : {Range{-halo.before, halo.before}, Range{plan.layout.extent[d], halo.after}}) {
        Box outside = filled;
        outside.offset[d] = first;
        outside.extent[d] = count;
        outside.count = product(outside.extent, 0, outside.dims);
        if (intersect(outside, all).count > 0) slabs_.push_back(copy_between(outside, all, &none));
      }
    }
    if (slabs_.empty()) return;
    zero_ = allocate_flat(mesh, plan.layout.dtype, 1, site);
    fill_identity(*zero_, Reduction::sum);
  }

  void fill(std::byte* widened) const {
    for (const Copy& slab : slabs_) zero_->rank().queue().copy(slab, zero_->element_size(), zero_->data, widened);
  }

 private:
  // Each repeats the one element.
  std::vector<Copy> slabs_;
  Array zero_;
};

}  // namespace typeshard::detail
