// Which parts of which ranks' pieces fill a rank's halo, or its piece of a rolled tensor.
#pragma once

#include <concepts>
#include <cstdint>
#include <vector>

#include "typeshard/layout/box.hpp"

namespace typeshard {

/// What lies beyond the ends of a dimension: its other end; zeros; or, in a `HaloExchange` only, whatever the program
/// keeps there, such as its own boundary values.
enum class Boundary : std::uint8_t { periodic, zero, unchanged };

/// The widths of a halo along one dimension.
struct Halo {
  Index before = 0;
  Index after = 0;
  Boundary boundary = Boundary::zero;
};

/// Whether cells that lie in the halos of several dimensions are filled. A star-shaped stencil reads none.
enum class Corners : std::uint8_t { fill, skip };

namespace detail {

// Each rank needs its own box, widened by a halo in each dimension. Widths may be negative: a roll by s has the halo
// {s, -s}.
struct HaloPlan {
  Layout layout;
  Halo halo[max_dims] = {};
  Corners corners = Corners::fill;

  // A block of one rank's piece that another rank, or the same, needs.
  struct Block {
    Coordinate peer;
    Box held;
    // Those are the owner's box and the receiver's widened one, which is moved by whole periods to overlap it.
    Box needed;
    // Along how many dimensions it is not the receiver's own piece.
    int halo_dims = 0;
  };

  constexpr bool has_halo(int d) const { return halo[d].before != 0 || halo[d].after != 0; }

  // The axes along which ranks exchange anything.
  constexpr Mask axes() const {
    Mask dims = 0;
    for (int d = 0; d < layout.dims; ++d) dims |= has_halo(d) ? bit(d) : 0;
    return axes_splitting(layout, dims);
  }

  // Unlike `box_of`, these keep the position of an empty piece.
  constexpr Box held(const Coordinate& at) const { return widened(at, 0); }
  constexpr Box needed(const Coordinate& at) const { return widened(at, 1); }

  Digest digest() const {
    auto all = static_cast<Digest>(corners);
    for (const Halo& h : halo)
      all = mix_index(mix_index(mix_index(all, h.before), h.after), static_cast<Index>(h.boundary));
    return all;
  }

  // The most elements that any rank needs and does not hold.
  Index most_received() const {
    Index most = 0;
    for (Index i = 0; i < group_size(layout, ~Mask{0}); ++i) {
      const Coordinate at = coordinate_of(layout.size, layout.axes, i);
      most = max(most, needed(at).count - intersect(needed(at), held(at)).count);
    }
    return most;
  }

  // The blocks that the rank at `self` needs; or, if `is_owner`, those of its own that others need. Both ends get the
  // blocks that pass between them in the same order.
  TYPESHARD_COLD std::vector<Block> blocks(const Coordinate& self, bool is_owner) const {
    std::vector<Block> found{{self, held(self), needed(self)}};
    for (int d = 0; d < layout.dims; ++d) {
      if (!has_halo(d)) continue;
      std::vector<Block> finer;
      for (const Block& block : found) cut(block, d, self, is_owner, finer);
      found.swap(finer);
    }
    return found;
  }

 private:
  constexpr Box widened(const Coordinate& at, Index times) const {
    Box box{layout.dims, 1};
    for (int d = 0; d < layout.dims; ++d) {
      const Range range = range_of(layout, d, at);
      box.offset[d] = range.offset - times * halo[d].before;
      box.extent[d] = range.extent + times * (halo[d].before + halo[d].after);
      box.count *= box.extent[d];
    }
    return box;
  }

  static void set_range(Box& box, int d, Range range) {
    box.offset[d] = range.offset;
    box.extent[d] = range.extent;
    box.count = product(box.extent, 0, box.dims);
  }

  // Tries each rank that dimension d is split over, and each period.
  void cut(Block block, int d, const Coordinate& self, bool is_owner, std::vector<Block>& out) const {
    const Mask along = axes_splitting(layout, bit(d));
    const Index period = layout.extent[d];
    const Index own = index_in_group(layout, along, self);
    const int halo_dims = block.halo_dims;
    for (Index i = 0; period > 0 && i < group_size(layout, along); ++i) {
      block.peer = group_member(layout, along, block.peer, i);
      const Range piece = range_of(layout, d, is_owner ? self : block.peer);
      const Range inner = range_of(layout, d, is_owner ? block.peer : self);
      const Range wanted{inner.offset - halo[d].before, inner.extent + halo[d].before + halo[d].after};
      const bool wraps = halo[d].boundary == Boundary::periodic;
      const Index first = wraps ? -ceil_div(max(-wanted.offset, 0), period) : 0;
      for (Index k = first; k <= (wraps ? (wanted.offset + wanted.extent) / period : 0); ++k) {
        const Index start = wanted.offset - k * period;
        block.halo_dims = halo_dims + (i != own || k != 0 ? 1 : 0);
        if (max(start, piece.offset) >= min(start + wanted.extent, piece.offset + piece.extent) ||
            (corners == Corners::skip && block.halo_dims > 1)) {
          continue;
        }
        set_range(block.held, d, piece);
        set_range(block.needed, d, {start, wanted.extent});
        out.push_back(block);
      }
    }
  }
};

}  // namespace detail
}  // namespace typeshard
