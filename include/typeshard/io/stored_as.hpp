// StoredAs: how a tensor in memory differs from its form in another program's file.
#pragma once

#include <iterator>
#include <span>
#include <string>
#include <vector>

#include "typeshard/io/stored_box.hpp"
#include "typeshard/runtime/array.hpp"

namespace typeshard {

/// How a tensor is rearranged when it is stored: by these optional steps, in this order.
struct StoredAs {
  struct Part {
    int dimension = 0;
    Index first = 0;
    Index count = 1;
  };

  /// Keeps only these indices of these dimensions: `{{0, 1}}` is the up projection in a [2, ffn, hidden] weight.
  std::vector<Part> parts{};
  /// The dimensions in their new order: `{1, 0}` transposes a matrix.
  std::vector<int> order{};
  /// The final shape, which may merge consecutive dimensions.
  std::vector<Index> shape{};
};

namespace detail {

inline int dimension_at(const StoredAs& form, int position) {
  return form.order.empty() ? position : form.order[to_size(position)];
}

// The box of x that `form` selects, with its dimensions in the file's order. `error_prefix` starts any error message.
TYPESHARD_COLD inline Box stored_window(const TensorImpl& x, const StoredAs& form, const std::string& error_prefix,
                                        const CallSite& site) {
  const Layout& layout = x.layout;
  const auto require = [&](bool holds, const std::string& problem) {
    if (!holds) fail_on(x.rank().index(), site, error_prefix + problem, describe(layout, x.mesh.names()));
  };
  require(partial_axes(layout) == 0, "it is Partial; redistribute it first");

  Box part = whole_box(layout);
  Mask sliced = 0;
  for (const StoredAs::Part& p : form.parts) {
    require(p.dimension >= 0 && p.dimension < layout.dims && !has(sliced, p.dimension),
            join({"a part names dimension ", p.dimension, ", which it lacks or which another part has named"}));
    require(p.first >= 0 && p.count >= 0 && p.count <= layout.extent[p.dimension] - p.first,
            join({"dimension ", p.dimension, " has no ", p.count, " indices from ", p.first}));
    sliced |= bit(p.dimension);
    part.offset[p.dimension] = p.first;
    part.extent[p.dimension] = p.count;
  }

  Mask named = 0;
  for (const int d : form.order) named |= d >= 0 && d < layout.dims ? bit(d) : 0;
  require(form.order.empty() || (std::ssize(form.order) == layout.dims && named == dim_range(0, layout.dims)),
          "the order must name each of its dimensions once");
  Box window{layout.dims, product(part.extent, 0, part.dims)};
  for (int d = 0; d < layout.dims; ++d) {
    window.offset[d] = part.offset[dimension_at(form, d)];
    window.extent[d] = part.extent[dimension_at(form, d)];
  }

  const std::span<const Index> selected(window.extent, to_size(layout.dims));
  require(form.shape.empty() || splits_stored_shape(selected, form.shape),
          "merging dimensions of " + list_text(selected) + " cannot give " + list_text(form.shape));
  return window;
}

}  // namespace detail
}  // namespace typeshard
