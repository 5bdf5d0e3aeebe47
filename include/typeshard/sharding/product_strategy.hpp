// One way to run a sharded product: the dimension that each mesh axis splits, the panels, and what those cost.
#pragma once

#include "typeshard/sharding/product_labels.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail {

inline constexpr Index no_budget = max_elements * 16;

// Tensor number `output` is to be made from the other two.
struct ShardedProduct {
  Layout tensor[3] = {};
  ProductLabels labels{};
  int output = 2;
  Index budget = no_budget;

  friend constexpr bool operator==(const ShardedProduct&, const ShardedProduct&) = default;

  // A 16-bit result is rounded once, so it must come from one GEMM; and GPUs accumulate only in floating types.
  constexpr bool can_accumulate() const {
    const DType type = tensor[output].dtype;
    const bool has_one_type = output != 2 || (tensor[0].dtype == type && tensor[1].dtype == type);
    return has_one_type && (type == DType::f32 || type == DType::f64);
  }
};

class ProductStrategy {
 public:
  ProductStrategy() = default;

  // For each axis, `split` has the label that it splits, as `dim`, or is Replicate.
  TYPESHARD_COLD constexpr ProductStrategy(const ShardedProduct& product, const Placement (&splits)[max_axes])
      : product_(product) {
    for (int a = 0; a < max_axes; ++a) split_[a] = splits[a];
    for (int l = 0; l < ProductLabels::most; ++l) width_[l] = labels().extent[l];
    for (int t = 0; t < 3; ++t) {
      local_[t] = local_layout_of(t, product.tensor[t]);
      route_[t] = t == product.output ? route_between(local_[t], product.tensor[t])
                                      : route_between(product.tensor[t], local_[t]);
    }
  }

  constexpr const ShardedProduct& product() const { return product_; }
  constexpr const ProductLabels& labels() const { return product_.labels; }
  constexpr const Placement& split(int axis) const { return split_[axis]; }
  // The placements in which the ranks multiply.
  constexpr const Layout& local(int t) const { return local_[t]; }
  constexpr const Route& route(int t) const { return route_[t]; }
  // The extent of a panel along a label.
  constexpr Index width(int label) const { return width_[label]; }

  // The same for any tensor with the labels of number t. The output, and the bias, are terms of a sum along the axes
  // that split a label which they lack.
  constexpr Layout local_layout_of(int t, Layout layout) const {
    for (int a = 0; a < layout.axes; ++a) {
      Placement& p = layout.placement[a] = {};
      if (!split_[a].is_shard()) continue;
      if (const int dim = labels().dim_of(t, split_[a].dim); dim >= 0) {
        p = shard(dim, split_[a].order);
      } else if ((t == product_.output || t == 3) && is_contracted(split_[a].dim)) {
        p = partial(Reduction::sum);
      }
    }
    return layout;
  }

  constexpr bool is_contracted(int label) const { return !has(labels().in[product_.output], label); }
  constexpr Index panels(int label) const {
    return width_[label] > 0 ? ceil_div(labels().extent[label], width_[label]) : 1;
  }

  constexpr Index panels() const {
    Index count = 1;
    for (int l = 0; l < ProductLabels::most; ++l) count *= panels(l);
    return count;
  }

  // Panels are visited in row-major order of the labels, with the contracted ones last, so that the output moves once.
  // This is the number of panels from one step along `label` to the next.
  constexpr Index stride(int label) const {
    Index count = 1;
    for (int l = 0; l < ProductLabels::most; ++l) {
      if (is_contracted(l) != is_contracted(label) ? is_contracted(l) : l > label) count *= panels(l);
    }
    return count;
  }

  // The number of panels in a row that use the same part of tensor t.
  constexpr Index reuse(int t) const {
    Index count = panels();
    for (int l = 0; l < ProductLabels::most; ++l) {
      if (has(labels().in[t], l) && panels(l) > 1) count = min(count, stride(l));
    }
    return count;
  }

  // How often each element of tensor t is moved.
  constexpr Index passes(int t) const {
    Index parts = 1;
    for (int l = 0; l < ProductLabels::most; ++l) parts *= has(labels().in[t], l) ? panels(l) : 1;
    return panels() / reuse(t) / parts;
  }

  // The part of tensor t that panel number `index` uses.
  constexpr Box window(int t, Index index) const {
    Box box = whole_box(local_[t]);
    box.count = 1;
    for (int d = 0; d < box.dims; box.count *= box.extent[d++]) {
      const int label = labels().of[t][d];
      if (label == ProductLabels::broadcast || panels(label) == 1) continue;
      box.offset[d] = index / stride(label) % panels(label) * width_[label];
      box.extent[d] = min(width_[label], box.extent[d] - box.offset[d]);
    }
    return box;
  }

  constexpr Index bytes_received(int t, const Coordinate& at) const {
    Index elements = 0;
    for (int i = 0; i < route_[t].count; ++i) elements += elements_received(route_[t].step[i], at);
    return elements * size_of(local_[t].dtype) * (is_paneled_ ? passes(t) : 1);
  }

  constexpr Index bytes_received(const Coordinate& at) const {
    return bytes_received(0, at) + bytes_received(1, at) + bytes_received(2, at);
  }

  // A double, since the count can pass 2^63. A null `at` stands for the rank with the largest pieces.
  constexpr double flops(const Coordinate* at) const {
    double count = 2;
    Mask counted = 0;
    for (int t = 0; t < 3; counted |= labels().in[t++]) {
      const Box box = piece(local_[t], at);
      for (int d = 0; d < box.dims; ++d) {
        const int label = labels().of[t][d];
        if (label != ProductLabels::broadcast && !has(counted, label)) count *= static_cast<double>(box.extent[d]);
      }
    }
    return count;
  }

  // The memory that a rank needs besides its pieces of the three tensors. One panel travels while another is
  // multiplied, so there are two of each.
  TYPESHARD_COLD constexpr Index buffer_bytes(const Coordinate* at) const {
    Index bytes = 0;
    for (int t = 0; t < 3; ++t) {
      const bool is_cut = is_paneled_ && reuse(t) < panels();
      const bool is_output = t == product_.output;
      Index elements = is_cut ? panel_elements(t, product_.tensor[t], at) : 0;
      for (int i = 0; i < route_[t].count; ++i) {
        elements += panel_elements(t, is_output ? route_[t].step[i].from : route_[t].step[i].to, at);
      }
      bytes += elements * (is_cut ? 2 : 1) * size_of(local_[t].dtype);
      // A gradient's GEMM may take fp32 copies, and round its output into another.
      if (product_.output != 2 && size_of(local_[t].dtype) == 2)
        bytes += panel_elements(t, local_[t], at) * (is_output ? 6 : 4);
    }
    return bytes;
  }

  // Narrows the panels until the buffers fit the budget, and returns whether they do. Only labels that no axis splits
  // are cut, so that every rank has work in every panel.
  TYPESHARD_COLD constexpr bool fit_budget() {
    if (product_.budget == no_budget || fits()) return true;
    is_paneled_ = true;
    Mask free = product_.can_accumulate() ? labels().all() : labels().in[product_.output];
    for (const Placement& p : split_) free &= p.is_shard() ? ~bit(p.dim) : ~Mask{0};
    // With one label cut, nothing travels twice.
    int best = -1;
    Index best_width = 0;
    for (int l = 0; l < ProductLabels::most; ++l) {
      if (!has(free, l)) continue;
      const Index width = widest(l);
      if (width > best_width) best = l;
      best_width = max(best_width, width);
    }
    if (best >= 0) width_[best] = ceil_div(width_[best], ceil_div(width_[best], best_width));
    while (!fits()) {
      int longest = -1;
      for (int l = 0; l < ProductLabels::most; ++l) {
        if (has(free, l) && width_[l] > (longest < 0 ? 1 : width_[longest])) longest = l;
      }
      if (longest < 0 || panels() > most_panels) return false;
      width_[longest] = ceil_div(width_[longest], 2);
    }
    return panels() <= most_panels;
  }

  static constexpr Index most_panels = Index{1} << 16;

 private:
  static constexpr Box piece(const Layout& layout, const Coordinate* at) {
    return at != nullptr ? box_of(layout, *at) : largest_box(layout);
  }

  constexpr Index panel_elements(int t, const Layout& layout, const Coordinate* at) const {
    const Box box = piece(layout, at);
    Index count = 1;
    for (int d = 0; d < box.dims; ++d) {
      const int label = labels().of[t][d];
      count *= label == ProductLabels::broadcast ? box.extent[d] : min(box.extent[d], width_[label]);
    }
    return count;
  }

  constexpr bool fits() const { return buffer_bytes(nullptr) <= product_.budget; }

  // The widest panels that fit if only this label is cut; 0 if none does.
  constexpr Index widest(int label) {
    const Index whole = width_[label];
    Index low = 0;
    for (Index high = whole - 1; low < high;) {
      width_[label] = low == 0 ? 1 : (low + high + 1) / 2;
      if (fits()) {
        low = width_[label];
      } else {
        high = width_[label] - 1;
      }
    }
    width_[label] = whole;
    return low;
  }

  ShardedProduct product_;
  Placement split_[max_axes];
  Layout local_[3];
  Route route_[3];
  Index width_[ProductLabels::most] = {};
  bool is_paneled_ = false;
};

}  // namespace typeshard::detail
