// For an operation whose outputs read nearby inputs along a split dimension: fetches what this rank's outputs read from
// its neighbours, and returns the gradient of that to them.
#pragma once

#include <cstdint>
#include <utility>

#include "typeshard/ops/indexed.hpp"
#include "typeshard/runtime/neighbor_exchange.hpp"
#include "typeshard/runtime/slicing.hpp"

namespace typeshard {

/// What `pad` puts beyond the ends: its value; the elements before the last, in reverse; or the last, again and again.
enum class PadMode : std::uint8_t { constant, reflect, replicate };

namespace detail {

// Along a dimension of `inputs` elements, output o reads `window` of them, from (o * stride + offset) / divisor on.
struct Reach {
  Index inputs = 0;
  Index stride = 1, offset = 0, divisor = 1, window = 1;
  PadMode mode = PadMode::constant;

  TYPESHARD_KERNEL Index start(Index output) const {
    return divisor == 1 ? output * stride + offset : (output * stride + offset) / divisor;
  }
  TYPESHARD_KERNEL Index inside(Index i) const {
    if (mode == PadMode::reflect) return i < 0 ? -i : i >= inputs ? 2 * (inputs - 1) - i : i;
    return mode == PadMode::replicate ? max(min(i, inputs - 1), 0) : i;
  }
  // As the source of a gather.
  TYPESHARD_KERNEL Index operator()(Index /*at*/, Index output) const { return inside(start(output)); }

  Range read_by(Range outputs) const {
    if (outputs.extent == 0) return {};
    const Index ends[] = {start(outputs.offset), start(outputs.offset + outputs.extent - 1)};
    const Index first = min(ends[0], ends[1]), last = max(ends[0], ends[1]) + window - 1;
    Index low = max_elements, high = -1;
    for (const Index turn : {first, last, max(min(0, last), first), max(min(inputs - 1, last), first)}) {
      low = min(low, inside(turn));
      high = max(high, inside(turn));
    }
    low = max(low, 0);
    return {low, max(min(high + 1, inputs) - low, 0)};
  }
};

class Edges {
 public:
  // `reaches` are those of the dimensions from `first` on. y is split along them as x is.
  Edges(const DeviceMesh& mesh, const Layout& x, const Layout& y, int first, std::initializer_list<Reach> reaches,
        const CallSite& site)
      : mesh_(mesh), x_(x), y_(y), site_(site) {
    for (const Reach& reach : reaches) {
      reach_[first] = reach;
      dims_ |= group_size(x, axes_splitting(x, bit(first))) > 1 ? bit(first) : 0;
      ++first;
    }
    axes_ = axes_splitting(x, dims_);
  }

  // Collective along the axes that split those dimensions.
  [[gnu::noinline]] Array fetch(const Array& x) const {
    if (dims_ == 0) return x;
    MessageList list(mesh_, axes_);
    const Box own = needed(mesh_.coordinate());
    for (Index i = 0; i < group_size(x_, axes_); ++i) {
      list.send(member(i), copy_between(x->box, needed(member(i))));
      list.receive(member(i), copy_between(box_of(x_, member(i)), own));
    }
    Array fetched = allocate(mesh_, x_, own, site_);
    run(list, *x, *fetched, 0);
    return fetched;
  }

  // Zeros, in the wide type, for the gradient of what `fetch` gives.
  Array gradient_room() const { return wide_zeros(mesh_, x_, needed(mesh_.coordinate()), site_); }

  // Collective: this rank's piece of x's gradient. Terms are added in the order of the ranks.
  [[gnu::noinline]] Array send_back(const Array& gradient, const autograd::Sums& sums) const {
    if (dims_ == 0) return gradient;
    MessageList list(mesh_, axes_);
    Array dx = wide_zeros(mesh_, x_, own_box(mesh_, x_), site_);
    const Index self = index_in_group(x_, axes_, mesh_.coordinate());
    Index count = 0;
    for (Index i = 0; i < group_size(x_, axes_); ++i) {
      if (i == self) continue;
      list.send(member(i), with_dense_side(copy_between(gradient->box, box_of(x_, member(i))), 1));
      const Copy back = with_dense_side(copy_between(needed(member(i)), dx->box), 1, count);
      list.receive(member(i), back);
      count += back.size();
    }
    const Array terms = allocate_flat(mesh_, dx->layout.dtype, count, site_);
    run(list, *gradient, *terms, 1);
    copy(*gradient, *dx, copy_between(gradient->box, dx->box));
    for (Index i = 0, first = 0; i < group_size(x_, axes_); ++i) {
      const Box part = intersect(needed(member(i)), dx->box);
      if (i == self || part.count == 0) continue;
      const Array term = alias(*terms, mesh_, dx->layout, part, std::exchange(first, first + part.count));
      store_block(*sums.add(block_of(*dx, part, site_), term, site_), *dx);
    }
    return dx;
  }

 private:
  Coordinate member(Index i) const { return group_member(x_, axes_, mesh_.coordinate(), i); }

  Box needed(const Coordinate& at) const {
    Box box = box_of(x_, at);
    for (int d = 0; d < box.dims; ++d) {
      if (!has(dims_, d)) continue;
      const Range read = reach_[d].read_by(range_of(y_, d, at));
      box.offset[d] = read.offset;
      box.extent[d] = read.extent;
    }
    box.count = product(box.extent, 0, box.dims);
    return box;
  }

  void run(const MessageList& list, const TensorImpl& from, const TensorImpl& to, Digest direction) const {
    Digest purpose = mix_layout(direction, y_);
    for (const Reach& r : reach_) {
      purpose = mix(purpose, digest_of_arguments(r.stride, r.offset, r.divisor, r.window, static_cast<int>(r.mode)));
    }
    Index longest = 0;
    for (Index i = 0; i < group_size(x_, axes_) && !mesh_.rank().queue().is_host(); ++i) {
      const Box box = needed(member(i));
      longest = max(longest, box.count - intersect(box, box_of(x_, member(i))).count);
    }
    NeighborExchange(mesh_.rank(), list.transfer(as_type(x_, from.layout.dtype), purpose, longest))
        .run(from.data, to.data, direction == 0 ? from.lineage : Lineage{}, site_);
  }

  const DeviceMesh& mesh_;
  Layout x_, y_;
  CallSite site_;
  Reach reach_[max_dims];
  Mask dims_ = 0, axes_ = 0;
};

}  // namespace detail
}  // namespace typeshard
