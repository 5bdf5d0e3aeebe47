// Adds up the terms of a gradient, with the least communication that gives the placements asked for.
#pragma once

#include <utility>

#include "typeshard/autograd/node.hpp"
#include "typeshard/core/kernel.hpp"
#include "typeshard/runtime/entry.hpp"

namespace typeshard::detail::autograd {

// c [m, n] from a and b, which have its type. Each starts at its element `first`.
struct GradGemm {
  Transpose how;
  Index m, n, k;
  const TensorImpl &a, &b, &c;
  bool accumulate = false;
  Index a_first = 0, b_first = 0, c_first = 0;
};

// The arithmetic of the backward pass on one device: a table for float and the 16-bit types, and one for double.
// Gradients call it through these pointers, so that a program without a backward pass does not compile it.
struct GradKernels {
  Array (*convert)(const Array& x, DType to, const CallSite& site);
  // Of the two pieces. Reuses a's memory if nothing else holds it.
  Array (*add)(Array a, const Array& b, const CallSite& site);
  Array (*scale)(const Array& x, double factor, const CallSite& site);
  Combine (*combine)(DType type);
  // Undoes broadcasting: sums x, which has the extents of `from`, down to those of `to`, for a gradient of `type`.
  Array (*sum_to)(Array x, Box from, const Box& to, DType type, const CallSite& site);
  // The type in which `gemm` takes operands of these two.
  DType (*gemm_type)(Queue& queue, DType a, DType b);
  void (*gemm)(const GradGemm& problem, const CallSite& site);
  // Collective: the gradient of a Partial maximum or minimum, as that of this rank's term.
  Array (*to_winning_terms)(const Array& dy, const Array& terms, const CallSite& site);
};

// Whether nothing else could see a write to x.
inline bool is_free(const Array& x) {
  return !x->is_shared() && !x->storage->is_shared() && x->storage->access == Access::ours;
}

inline Index largest_bytes(const Layout& layout) { return largest_box(layout).count * size_of(layout.dtype); }

// The placements of a finished gradient of a value that lies like this.
constexpr Layout whole_layout(const Layout& value) { return replicated_on(value, partial_axes(value)); }

// Tells the collectives of one node from those of another, so that ranks whose graphs differ get an error.
inline Digest purpose_of(const GradNode& node) {
  return node.is_leaf() ? mix_index(1, node.sequence) : mix_text(0, node.site.operation);
}

// Work to do while a gradient travels.
struct Overlapped {
  void (*run)(void* state) = nullptr;
  void* state = nullptr;
};

class Sums {
 public:
  void provide(DType wide, const GradKernels& kernels) { (wide == DType::f64 ? in_double_ : in_float_) = &kernels; }

  const GradKernels& kernels(DType type) const { return type == DType::f64 ? *in_double_ : *in_float_; }

  Array convert(const Array& x, DType to, const CallSite& site) const {
    const DType from = x->layout.dtype;
    return from == to ? x : kernels(from == DType::f64 ? from : to).convert(x, to, site);
  }

  Array add(Array a, const Array& b, const CallSite& site) const {
    return a ? kernels(b->layout.dtype).add(std::move(a), b, site) : b;
  }

  Array scale(const Array& x, double factor, const CallSite& site) const {
    return kernels(x->layout.dtype).scale(x, factor, site);
  }

  Request request(const DeviceMesh& mesh, const Layout& layout, Digest purpose) const {
    return {mesh, layout, kernels(layout.dtype).combine(layout.dtype), purpose};
  }

  void accumulate(GradNode& node, Array part, const ReplicaSet* replica_set = nullptr) const {
    if (node.is_leaf()) replica_set = nullptr;
    if (Reproducible* mode = part->rank().reproducible()) return mode->accumulate(node, std::move(part), replica_set);
    // Micro-batches add up in fp32, where in 16 bits the later ones would be rounded away.
    if (node.is_waiting && size_of(node.layout.dtype) == 2) {
      convert_terms(node, DType::f32);
      part = convert(part, DType::f32, node.site);
    }
    if (node.is_leaf()) label(*part, Holding::gradients);
    Ref<Term>* end = &node.terms;
    for (; *end; end = &(*end)->next) {
      Term& term = **end;
      if (term.replica_set != replica_set || term.value->layout != part->layout) continue;
      term.value = add(std::move(term.value), part, node.site);
      if (node.is_leaf()) label(*term.value, Holding::gradients);
      return;
    }
    *end = Ref<Term>(new Term{{}, std::move(part), replica_set, {}});
  }

  // What a part of this layout would be added to, for a kernel to do that itself; or an empty handle. Whether there
  // is one is the same on every rank, so that replicas round alike.
  static Array open_sum(GradNode& node, const Layout& layout, const ReplicaSet* replica_set) {
    if (node.mesh.rank().reproducible() != nullptr) return {};
    Array* sum = nullptr;
    for (Term* term = node.terms.get(); term != nullptr; term = term->next.get()) {
      if ((node.is_leaf() || term->replica_set == replica_set) && term->value->layout == layout) sum = &term->value;
    }
    if (sum == nullptr && node.gradient && !node.is_placeholder &&
        without_trivial_axes(node.gradient->layout) == without_trivial_axes(layout)) {
      sum = &node.gradient;
    }
    if (sum == nullptr) return {};
    if (!is_free(*sum)) *sum = duplicate(**sum, (*sum)->mesh, (*sum)->layout, (*sum)->box, node.site);
    if (node.is_leaf()) label(**sum, Holding::gradients);
    return *sum;
  }

  void convert_terms(GradNode& leaf, DType type) const {
    for (Term* term = leaf.terms.get(); term != nullptr; term = term->next.get()) {
      term->value = convert(term->value, type, leaf.site);
      label(*term->value, Holding::gradients);
    }
  }

  // Removes the first of the node's terms that this replica set holds; an empty handle if there is none.
  static Array pop_term(GradNode& node, const ReplicaSet* replica_set) {
    Ref<Term>* link = &node.terms;
    while (*link && (*link)->replica_set != replica_set) link = &(*link)->next;
    if (!*link) return {};
    const Ref<Term> term = std::move(*link);
    *link = std::move(term->next);
    return std::move(term->value);
  }

  // Removes and sums the node's terms that this replica set holds. Along the axes in `pending` the sum stays Partial if
  // a term is.
  Array take(GradNode& node, const ReplicaSet* replica_set, Mask pending, Overlapped work = {}) const {
    const Layout whole = whole_layout(node.layout);
    Mask unsummed = 0;
    int count = 0;
    for (const Term* term = node.terms.get(); term != nullptr; term = term->next.get()) {
      if (term->replica_set != replica_set) continue;
      unsummed |= partial_axes(term->value->layout) & ~shard_axes(whole);
      ++count;
    }
    // Terms that are summed before they are reduced are reduced once.
    const Layout common = summed_on(whole, count > 1 ? unsummed : unsummed & pending);
    Array sum;
    while (Array term = pop_term(node, replica_set)) {
      sum = add(std::move(sum), moved(std::move(term), common, node, work), node.site);
    }
    return moved(std::move(sum), summed_on(whole, unsummed & pending), node, work);
  }

  // Where this only finishes sums, the other holders of x, such as the other operand of `+`, are spared doing so.
  Array moved(Array x, const Layout& layout, const GradNode& node, Overlapped work = {}) const {
    if (x->layout == layout) return x;
    Mask axes = 0;
    for (int a = 0; a < layout.axes; ++a) axes |= x->layout.placement[a] != layout.placement[a] ? bit(a) : 0;
    const ChunkSize least = x->rank().chunk_size(x->mesh, axes & ~replica_axes(x->layout));
    Request wanted = request(x->mesh, layout, purpose_of(node));
    // All ranks must set this alike, whether or not they have work.
    wanted.overlaps_product = least.rows > 0 && largest_bytes(x->layout) >= least.bytes;
    const bool overlaps = wanted.overlaps_product && work.run != nullptr;
    AsyncWork move(*x, wanted, nullptr, overlaps ? Overlap::with_compute : Overlap::none, node.site);
    if (overlaps) work.run(work.state);
    Array result = move.wait(node.site);
    if (!x->is_shared() || replicated_on(x->layout, partial_axes(x->layout) & ~partial_axes(layout)) != layout) {
      return result;
    }
    x->layout = layout;
    x->storage = result->storage;
    x->data = result->data;
    return x;
  }

 private:
  const GradKernels* in_float_ = nullptr;
  const GradKernels* in_double_ = nullptr;
};

}  // namespace typeshard::detail::autograd
