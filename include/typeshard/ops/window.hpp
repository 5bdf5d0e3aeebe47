// The window that a convolution or a pooling slides over the last one or two dimensions.
#pragma once

#include "typeshard/ops/edges.hpp"

namespace typeshard {

/// A size along the height and the width, or one for both.
struct Size2d {
  Index height, width;

  constexpr Size2d(Index both) : height(both), width(both) {}
  constexpr Size2d(Index along_height, Index along_width) : height(along_height), width(along_width) {}
};

namespace detail {

// Along one dimension.
struct Slide {
  Index kernel = 1, stride = 1, padding = 0, dilation = 1;

  TYPESHARD_KERNEL Index input_of(Index output, Index tap) const { return output * stride - padding + tap * dilation; }
  // The output that reads `input` with that tap; -1 if there is none.
  TYPESHARD_KERNEL Index output_of(Index input, Index tap) const {
    const Index shifted = input + padding - tap * dilation;
    return shifted < 0 ? -1 : stride == 1 ? shifted : shifted % stride == 0 ? shifted / stride : -1;
  }
  constexpr Index span() const { return (kernel - 1) * dilation + 1; }
  Reach reach(Index inputs) const { return {.inputs = inputs, .stride = stride, .offset = -padding, .window = span()}; }
};

inline constexpr Rule window_options{-2,
                                     "typeshard: a kernel size, a stride and a dilation lie between 1 and 2^20, and a "
                                     "padding between 0 and 2^20; in a pooling, it is at most half the kernel"};
inline constexpr Rule window_too_large{-2, "typeshard: the kernel is larger than the padded input; pad it more"};

// A window of one dimension has a height of 1.
struct Window {
  int dims = 2;
  // Not so at compile time, where the outputs' extents are then dyn.
  bool has_sizes = false;
  Slide slide[2] = {};
  bool ceil_mode = false;

  // Gives the last dimensions of `y` the outputs' extents, in place of the inputs'.
  constexpr InferResult applied_to(InferResult y, bool is_pooling) const {
    for (int s = 2 - dims; s < 2 && y.ok(); ++s) {
      constexpr Index most = Index{1} << 20;
      const Slide& w = slide[s];
      Index& extent = y.layout.extent[y.layout.dims - 2 + s];
      if (!has_sizes || extent == dyn || (w.kernel == dyn && !is_pooling)) {
        extent = dyn;
        continue;
      }
      if (min(min(w.kernel, w.stride), w.dilation) < 1 || w.padding < 0 ||
          max(max(w.kernel, w.stride), max(w.dilation, w.padding)) > most || (is_pooling && 2 * w.padding > w.kernel)) {
        return Status{window_options, {{Label::dimension, y.layout.dims - 2 + s}}};
      }
      const Index room = extent + 2 * w.padding - w.span() + (ceil_mode ? w.stride - 1 : 0);
      if (room < 0 || extent == 0) return Status{window_too_large, {{Label::extent, extent}, {Label::given, w.span()}}};
      // No window starts in the padding at the end.
      extent = room / w.stride + (ceil_mode && room / w.stride * w.stride >= extent + w.padding ? 0 : 1);
    }
    return y;
  }

  Digest digest() const {
    Digest all = ceil_mode ? 1 : 0;
    for (const Slide& w : slide) all = mix(all, digest_of_arguments(w.kernel, w.stride, w.padding, w.dilation));
    return all;
  }

  Edges edges(const OpState& state, const Layout& x, const Layout& y) const {
    const Reach last = slide[1].reach(x.extent[x.dims - 1]);
    if (dims == 1) return {state.mesh, x, y, x.dims - 1, {last}, state.site};
    return {state.mesh, x, y, x.dims - 2, {slide[0].reach(x.extent[x.dims - 2]), last}, state.site};
  }
};

// The part of each plane that a rank reads, and the part that it writes, in global positions.
struct Planes {
  Slide slide[2];
  Range in[2] = {{0, 1}, {0, 1}}, out[2] = {{0, 1}, {0, 1}};

  Planes(const Window& window, const Box& x, const Box& y) {
    for (int s = 2 - window.dims; s < 2; ++s) {
      slide[s] = window.slide[s];
      in[s] = {x.offset[x.dims - 2 + s], x.extent[x.dims - 2 + s]};
      out[s] = {y.offset[y.dims - 2 + s], y.extent[y.dims - 2 + s]};
    }
  }

  TYPESHARD_KERNEL Index inputs() const { return in[0].extent * in[1].extent; }
  TYPESHARD_KERNEL Index outputs() const { return out[0].extent * out[1].extent; }

  // Local positions along dimension s, through a tap; -1 in the padding, or where this rank has no such output.
  TYPESHARD_KERNEL Index read_by(int s, Index output, Index tap) const {
    return within(in[s], slide[s].input_of(out[s].offset + output, tap));
  }
  TYPESHARD_KERNEL Index reader_of(int s, Index input, Index tap) const {
    return within(out[s], slide[s].output_of(in[s].offset + input, tap));
  }

 private:
  TYPESHARD_KERNEL static Index within(const Range& range, Index at) {
    return at >= range.offset && at < range.offset + range.extent ? at - range.offset : -1;
  }
};

}  // namespace detail
}  // namespace typeshard
