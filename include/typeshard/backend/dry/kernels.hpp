// The kernels of a dry run. Each says only how many bytes it would read and write, and products also count FLOPs.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "typeshard/attention/dry.hpp"
#include "typeshard/backend/dry/products.hpp"
#include "typeshard/backend/dry/queue.hpp"
#include "typeshard/core/gradient_arguments.hpp"
#include "typeshard/moe/arguments.hpp"
#include "typeshard/quant/dry.hpp"
#include "typeshard/train/optim/arguments.hpp"

namespace typeshard::detail {
namespace dry {

struct RopeKernels {
  static void tabulate(Queue& q, Index tokens, Index head_dim, RopePairs /*pairs*/, const float* /*frequencies*/,
                       float /*amplitude*/, float* table, const void* /*positions*/) {
    pass(q, 2 * tokens * head_dim, table);
  }
  static void rotate(Queue& q, const Turn& turn, auto* out, const auto* x) {
    pass(q, turn.counts.batch * turn.counts.tokens * turn.counts.heads * turn.counts.length, out, x);
  }
};

struct ExpertKernels {
  // As on a GPU. At inference the CPU needs less, since it computes FC1 in tiles.
  static constexpr Index tile_rows = 0;
  static constexpr Index tile_features = 0;

  // Such a step handles an index and a weight or two.
  static void each(Queue& q, Index count, const auto& /*step*/) { accounts(q).stream(count, 16); }
  static void glu(Queue& q, const auto& p) { pass(q, p.rows * p.features, p.gate, p.up, p.out); }
  static void glu_gradient(Queue& q, const auto& p) {
    pass(q, p.rows * p.features, p.pairs, p.pairs, p.g, p.d_pairs, p.d_pairs);
  }
  template <Floating T>
  static void sum_rows(Queue& q, const RowSum<T>& p) {
    pass(q, p.rows * p.length * (p.terms + 1), p.out);
  }
  static Index sort_scratch_bytes(const SlotSort& /*p*/) { return 0; }
  // CUB's workspace is taken to be a second copy of the keys and the slots.
  static void sort(Queue& q, const SlotSort& p, std::byte* /*workspace*/) {
    accounts(q).use_workspace((accounts(q).hardware().is_gpu ? 3 * p.count : p.bins) * Index{sizeof(Slot)});
    pass(q, p.count, p.keys, p.places, p.slots, p.rows);
  }
};

}  // namespace dry

// The parameters are those of the CPU's kernels.
template <>
struct Kernels<Dry> : dry::ProductKernels {
  using Attention = dry::AttentionKernels;
  using Experts = dry::ExpertKernels;
  using Rope = dry::RopeKernels;

  // clang-format off
  template <Unary Op>
  static void unary(Queue& q, Index count, auto* out, auto* x) { dry::pass(q, count, out, x); }
  template <Binary Op, Element Out, Element T>
  static void binary(Queue& q, const Loops<2>& loops, Out* out, Input<T> a, Input<T> b, const Guard&) {
    dry::pass(q, loops.size(), out, a.data, b.data);
  }
  static void select(Queue& q, const Loops<3>& loops, auto* out, auto condition, auto a, auto b) {
    dry::pass(q, loops.size(), out, condition.data, a.data, b.data);
  }
  static void cast(Queue& q, Index count, auto* out, auto* x) { dry::pass(q, count, out, x); }
  static void swiglu(Queue& q, Index rows, Index length, auto* out, auto* x) { dry::pass(q, rows * length, out, x, x); }

  static void embed(Queue& q, Index count, Index row_bytes, auto...) { dry::accounts(q).stream(count, 2 * row_bytes); }
  static void normal(Queue& q, const Copy& at, std::uint64_t, double, auto* out) { dry::pass(q, at.size(), out); }
  static void dropout(Queue& q, const Copy& at, std::uint64_t, Index, double, auto* out, auto* x) {
    dry::pass(q, at.size(), out, x);
  }

  template <Reduction Op>
  static void reduce(Queue& q, Index outer, Index length, Index inner, auto*, auto* x, auto) {
    dry::pass(q, outer * length * inner, x);
  }
  static void best_of_rows(Queue& q, const Rows& rows, Index, auto*, auto* x) { dry::pass(q, rows, x); }
  static void best_of_parts(Queue& q, Index rows, Index k, auto parts, auto...) { dry::pass(q, rows * k, parts.data); }

  static void moments(Queue& q, const Rows& rows, bool, auto*, auto* x) { dry::pass(q, rows, x); }
  static void normalise(Queue& q, const Rows& rows, bool, auto, double, auto* out, auto* x, auto...) {
    dry::pass(q, rows, out, x);
  }
  static void exponentials(Queue& q, const Rows& rows, auto*, auto* x) { dry::pass(q, rows, x); }
  static void softmax(Queue& q, const Rows& rows, auto, auto* out, auto* x) { dry::pass(q, rows, out, x); }
  static void logit_sums(Queue& q, const Rows& rows, Index, auto*, auto* x, auto...) { dry::pass(q, rows, x); }
  static void sum_losses(Queue& q, const Rows& rows, Index, double, auto parts, auto...) {
    dry::pass(q, rows.count, parts.data);
  }
  static void mean_loss(Queue& q, const Parts<LossSum>& parts, auto*) { dry::pass(q, parts.count, parts.data); }

  template <Unary Op>
  static void slope(Queue& q, Index count, auto* out, auto* g, auto* at) { dry::pass(q, count, out, g, at); }
  static void swiglu_gradient(Queue& q, Index rows, Index length, auto* out, auto* x, auto* g) {
    dry::pass(q, rows * length, out, out, x, x, g);
  }
  static void norm_sums(Queue& q, const auto& p, auto*) { dry::pass(q, p.rows, p.x, p.g); }
  static void norm_gradient(Queue& q, const auto& p, auto) { dry::pass(q, p.rows, p.x, p.g, p.dx, p.products); }
  static void loss_gradient(Queue& q, const auto& p) { dry::pass(q, p.rows, p.logits, p.out); }
  static void add_rows(Queue& q, const auto& p, Index*) { dry::pass(q, p.count * p.length, p.g, p.table, p.table); }
  static void scatter(Queue& q, const Span& span, Index, Index k, auto* out, auto* g, const Index* indices) {
    dry::pass(q, span.outer * k * span.inner, out, g, indices);
  }
  // clang-format on
};

template <>
struct OptimizerKernels<Dry> {
  template <Floating T>
  static void add_squares(Queue& queue, const Elements* pieces, Index count, double* /*total*/) {
    Index elements = 0;
    for (Index i = 0; i < count; ++i) elements += pieces[i].count;
    dry::accounts(queue).stream(elements, sizeof(T));
  }

  template <Floating T, class Rule>
  static void update(Queue& queue, const Update<Rule>* pieces, Index count) {
    Index bytes = 0;
    for (const Update<Rule>* piece = pieces; piece != pieces + count; ++piece) {
      bytes += piece->count * 3 * Index{sizeof(T)};
      queue.label(piece->weight, Holding::parameters);
      const void* const states[] = {piece->master, piece->first, piece->second};
      for (const void* state : states) {
        if (state != nullptr) bytes += piece->count * 2 * Index{sizeof(Wide<T>)};
        queue.label(state, Holding::optimizer_state);
      }
    }
    dry::accounts(queue).stream(bytes, 1);
  }
};

}  // namespace typeshard::detail
