// A table of embeddings whose rows are split between ranks, and the output head that shares it.
#pragma once

#include <utility>

#include "typeshard/nn/linear.hpp"
#include "typeshard/ops/embedding.hpp"

namespace typeshard {
namespace detail {

// The operation that looks up the rows of a table of type W.
template <AnyWeight W>
struct LookUpFor {
  static op::embedding with(Index padding) { return {padding}; }
};

}  // namespace detail

/// `ids [...] -> [..., Hidden]`, with the rows split along axis `A`, where the ids are Replicate. The output is
/// `Output` on that axis, as for `RowParallelLinear`.
template <detail::FloatingLayerElement T, Index Rows, Index Hidden, detail::AnyMesh M, detail::AnyAxis A,
          detail::BarePlacement Output = Replicate>
class VocabParallelEmbedding {
  using Checked = decltype(detail::Reason<detail::Infer<op::axes<A>, M>>::raise());

 public:
  using weight_type = detail::WeightOn<T, Shape<Rows, Hidden>, M, A, Shard<0>>;
  using head_type = ColumnParallelLinear<T, Rows, Hidden, M, A>;

  weight_type weight;
  /// A row that gets no gradient from being looked up; -1 for none.
  Index padding = -1;

  VocabParallelEmbedding() = default;
  explicit VocabParallelEmbedding(weight_type table) : weight(std::move(table)) {}

  /// Zeros, to be loaded.
  VocabParallelEmbedding(const M& mesh, const Shape<Rows, Hidden>& shape, detail::SourceLocation where = {})
      : weight(detail::zeros_of<weight_type>(mesh, extents_of(shape), where)) {}

  /// Xavier-normal values, the same on any mesh.
  VocabParallelEmbedding(const M& mesh, const Shape<Rows, Hidden>& shape, Key key, detail::SourceLocation where = {})
      : weight(detail::xavier_normal<weight_type>(mesh, shape, key, where)) {}

  void parameters(auto& list) const { list.add("weight", weight); }

  /// The layer that scores each row by this same weight. Its logits are split along `A`, as `cross_entropy` and
  /// `sample` take them.
  head_type tied_head() const { return head_type(weight); }

  template <detail::AnyTensor Ids>
  auto operator()(const Ids& ids, detail::SourceLocation where = {}) const {
    return redistribute<A, typename detail::Innermost<Output>::type>(
        detail::call_op(where, detail::LookUpFor<weight_type>::with(padding), weight, ids), where);
  }
};

}  // namespace typeshard
