// Norms, embeddings and the loss.
#pragma once

#include "typeshard/compute/indexed.hpp"
#include "typeshard/compute/rows.hpp"
#include "typeshard/ops/perform.hpp"

namespace typeshard {

/// The last argument of `cross_entropy`, with PyTorch's meanings.
struct CrossEntropyOptions {
  double label_smoothing = 0;
  Index ignore_index = -100;
};

namespace detail {

template <>
struct Definition<op::layer_norm> : Operation<op::layer_norm> {
  static constexpr const char* name = "layer_norm";
  static constexpr InferResult rule(const Layout& x, const Layout& w, const Layout& b,
                                    std::type_identity<double> /*eps*/ = {}) {
    return rules::norm(x, w, &b).outcome;
  }
  template <class D, class T, class W>
  static Array run(const Invocation& call, const Typed<D, T>& x, const Typed<D, W>& w, const Typed<D, W>& b,
                   double eps) {
    return compute::norm<D, T, W>(x.array, w.array, &b.array, eps, call);
  }
};

template <>
struct Definition<op::rms_norm> : Operation<op::rms_norm> {
  static constexpr const char* name = "rms_norm";
  static constexpr InferResult rule(const Layout& x, const Layout& w, std::type_identity<double> /*eps*/ = {}) {
    return rules::norm(x, w, nullptr).outcome;
  }
  template <class D, class T, class W>
  static Array run(const Invocation& call, const Typed<D, T>& x, const Typed<D, W>& w, double eps) {
    return compute::norm<D, T, W>(x.array, w.array, nullptr, eps, call);
  }
};

template <>
struct Definition<op::embedding> : Operation<op::embedding> {
  static constexpr const char* name = "embedding";
  static constexpr InferResult rule(const Layout& table, const Layout& ids,
                                    std::type_identity<Index> /*padding*/ = {}) {
    return rules::embedding(table, ids).outcome;
  }
  template <class D, class T, class Id>
  static Array run(const Invocation& call, const Typed<D, T>& table, const Typed<D, Id>& ids, Index padding = -1) {
    return compute::embedding<D, Id>(table.array, ids.array, padding, call);
  }
};

template <>
struct Definition<op::cross_entropy> : Operation<op::cross_entropy> {
  static constexpr const char* name = "cross_entropy";
  static constexpr InferResult rule(const Layout& logits, const Layout& targets,
                                    std::type_identity<CrossEntropyOptions> /*options*/ = {}) {
    return rules::cross_entropy(logits, targets).outcome;
  }
  template <class D, class T, class Id>
  static Array run(const Invocation& call, const Typed<D, T>& logits, const Typed<D, Id>& targets,
                   const CrossEntropyOptions& options) {
    return compute::cross_entropy<D, T, Id>(logits.array, targets.array, options.ignore_index, options.label_smoothing,
                                            call);
  }
};

}  // namespace detail

/// Normalises over as many trailing dimensions as `weight` has, then scales and shifts. Refuses Partial. If those
/// dimensions are split, one collective of three numbers a row.
template <detail::AnyTensor X, detail::AnyTensor W, detail::AnyTensor B>
auto layer_norm(const X& x, const W& weight, const B& bias, double eps, detail::SourceLocation where = {}) {
  return detail::perform<op::layer_norm>(where, x, weight, bias, eps);
}

/// Like `layer_norm`, by the root mean square and without a shift.
template <detail::AnyTensor X, detail::AnyTensor W>
auto rms_norm(const X& x, const W& weight, double eps, detail::SourceLocation where = {}) {
  return detail::perform<op::rms_norm>(where, x, weight, eps);
}

/// Rows of table [rows, features...] at ids [batch...], as [batch..., features...]. A table split by rows gives
/// `Partial<Sum>`; other splits carry over. An id out of range throws. No communication.
template <detail::AnyTensor Table, detail::AnyTensor Ids>
auto embedding(const Table& table, const Ids& ids, detail::SourceLocation where = {}) {
  return detail::perform<op::embedding>(where, table, ids);
}

/// The mean loss of logits [rows..., classes] over the targets [rows...] that are not ignored, as a replicated
/// scalar, a float for 16-bit logits; NaN if all are. Split classes exchange four numbers a row, and split rows two
/// numbers in all.
template <detail::AnyTensor Logits, detail::AnyTensor Targets>
auto cross_entropy(const Logits& logits, const Targets& targets, const CrossEntropyOptions& options = {},
                   detail::SourceLocation where = {}) {
  return detail::perform<op::cross_entropy>(where, logits, targets, options);
}

}  // namespace typeshard
