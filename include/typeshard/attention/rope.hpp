// Rotary position embeddings.
#pragma once

#include <utility>

#include "typeshard/compute/rope.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {
namespace detail {

template <>
struct Definition<op::rope_rotation> : Operation<op::rope_rotation> {
  static constexpr const char* name = "rope_rotation";
  static constexpr InferResult rule(const Layout& positions, std::type_identity<Index> /*head_dim*/ = {},
                                    std::type_identity<RopeOptions> /*options*/ = {}) {
    return rules::rope_rotation(positions, dyn);
  }
  template <class D, class Id>
  static Array run(const Invocation& call, const Typed<D, Id>& positions, Index head_dim, const RopeOptions& options) {
    return compute::rope_table<D, Id>(positions.array, head_dim, options, call);
  }
};

template <>
struct Definition<op::rope> : Operation<op::rope> {
  static constexpr const char* name = "rope";
  static constexpr InferResult rule(const Layout& x, const Layout& table,
                                    std::type_identity<RopePairs> /*pairs*/ = {}) {
    return rules::rope(x, table).outcome;
  }
  template <class D, class T>
  static Array run(const Invocation& call, const Typed<D, T>& x, const Typed<D, float>& table, RopePairs pairs) {
    return compute::rope<D, T>(x.array, table.array, pairs, call);
  }
};

}  // namespace detail

/// The sines and cosines of some positions, which `rope_rotation` works out once for all layers and heads.
template <detail::AnyTensor Table>
struct RopeRotation {
  /// float [tokens, 2, head_dim], split as the positions were.
  Table table;
  RopePairs pairs = RopePairs::halves;
};

/// The `RopeRotation` at integer positions [tokens], which count from the start of the whole sequence. No
/// communication.
template <detail::AnyTensor Positions>
auto rope_rotation(const Positions& positions, Index head_dim, const RopeOptions& options = {},
                   detail::SourceLocation where = {}) {
  auto table = detail::perform<op::rope_rotation, float>(where, positions, head_dim, options);
  return RopeRotation<decltype(table)>{std::move(table), options.pairs};
}

/// Turns each head of x [batch, tokens, ..., head_dim] by its token's rotation. Any dimension but the last may be
/// split, and x may be `Partial<Sum>`. No communication.
template <detail::AnyTensor X, detail::AnyTensor Table>
auto rope(const X& x, const RopeRotation<Table>& rotation, detail::SourceLocation where = {}) {
  return detail::perform<op::rope>(where, x, rotation.table, rotation.pairs);
}

}  // namespace typeshard
