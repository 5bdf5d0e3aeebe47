// Chooses a language model's next tokens.
#pragma once

#include <span>
#include <vector>

#include "typeshard/ops/sampling.hpp"

namespace typeshard {

namespace op {

/// Logits.
struct sample {
  static constexpr InferResult rule(const Layout& logits) {
    return is_floating(logits.dtype) ? argmax<-1>::rule(logits) : InferResult(rules::refuse_integer(logits.dtype));
  }
};

}  // namespace op

/// One token for each row of logits [rows..., vocabulary], on the host of every rank; the likeliest by default. Equal
/// logits and keys give equal tokens on any mesh, so fold the key for each step. `earlier` has each row's tokens so
/// far, for a repetition penalty. Refuses Partial. Along a split vocabulary, one collective of one candidate a row, or
/// of `top_k`, and a second if a piece has more ties with the k-th; only `top_p` without `top_k` gathers the logits.
template <detail::AnyTensor Logits>
auto sample(const Logits& logits, const SamplingOptions& options = {}, Key key = Key{0},
            std::span<const std::vector<Index>> earlier = {}, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::sample, Logits>;
  if constexpr (Inferred::ok) {
    return detail::sample<typename Logits::device_type, typename Logits::element_type>(array_of(logits), options, key,
                                                                                       earlier, {"sample", where});
  } else {
    detail::Reason<Inferred>::raise();
    return std::vector<Index>();
  }
}

}  // namespace typeshard
