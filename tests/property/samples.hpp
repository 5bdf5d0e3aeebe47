// How entries draw the arguments that the table does not describe. Each function returns false to reject a draw.
#pragma once

#include <algorithm>
#include <cmath>

#include "property/step.hpp"

namespace property::sample {

// Lets operand k be a scalar, if it is like one and has the type of operand `other`.
inline void offer_scalar(Draft& draft, Index k, Index other) {
  const Layout plain = with_placements(with_shape(draft.layout(k), draft.layout(other).dtype, {}), {});
  if (k != draft.step.carried && draft.layout(k) == plain && draft.random.percent(70)) draft.step.scalar = k;
}

inline bool arithmetic(Draft& draft) {
  offer_scalar(draft, 0, 1);
  offer_scalar(draft, 1, 0);
  return true;
}

// The step before cannot promise that an integer divisor is not 0.
inline bool division(Draft& draft) {
  Values& divisors = draft.operand(1).whole.values;
  std::replace(divisors.begin(), divisors.end(), 0, 3);
  return (draft.step.carried != 1 || is_floating(draft.layout(1).dtype)) && arithmetic(draft);
}

inline bool comparison(Draft& draft) {
  draft.type = DType::i32;
  return arithmetic(draft);
}

inline bool where(Draft& draft) {
  draft.type = draft.layout(1).dtype;
  offer_scalar(draft, 2, 1);
  return true;
}

inline bool cast(Draft& draft) {
  constexpr DType types[] = {DType::f32, DType::f64, DType::f64, DType::f64,
                             DType::i32, DType::i32, DType::i64, DType::i8};
  while (draft.type == draft.layout(0).dtype) draft.type = types[draft.random.below(8)];
  return true;
}

inline bool linear(Draft& draft) { return draft.step.inputs <= 2; }

inline bool along(Draft& draft) { return can_name(draft.step.dim, draft.layout(0).dims); }

inline bool extremum_along(Draft& draft) {
  draft.is_defined = draft.extent() > 0;
  return along(draft);
}

inline bool extremum(Draft& draft) {
  draft.is_defined = reference::count_of(shape_of(draft.layout(0))) > 0;
  return true;
}

inline bool argmax(Draft& draft) {
  draft.type = DType::i64;
  return extremum_along(draft);
}

// A length from `start` on, which is sometimes one too many.
inline bool split(Draft& draft) {
  const Index room = draft.extent() - draft.step.start;
  draft.is_defined = !draft.random.percent(5);
  draft.new_extent = draft.step.length = draft.is_defined ? draft.random.below(room + 1) : room + 1;
  return along(draft);
}

inline bool slice(Draft& draft) {
  draft.step.start = draft.random.below(draft.extent() + 1);
  return split(draft);
}

inline bool roll(Draft& draft) {
  draft.step.start = draft.random.below(4 * draft.extent() + 1) - 2 * draft.extent();
  return along(draft);
}

inline bool top_k(Draft& draft) {
  draft.step.result = draft.step.flag ? 1 : 0;
  if (draft.step.flag) draft.type = DType::i64;
  return split(draft);
}

inline bool concat(Draft& draft) {
  draft.new_extent = draft.extent() + draft.layout(1).extent[draft.step.dim];
  return true;
}

inline bool transpose(Draft& draft) { return along(draft) && draft.step.other_dim >= draft.layout(0).dims - 2; }

inline bool ids_below(Draft& draft, Index limit, Index percent_ignored) {
  if (limit == 0) return false;
  for (double& id : draft.operand(1).whole.values)
    id = draft.random.percent(percent_ignored) ? -100 : double(draft.random.below(limit));
  return true;
}

inline bool embedding(Draft& draft) { return ids_below(draft, draft.layout(0).extent[0], 0); }

inline bool cross_entropy(Draft& draft) { return ids_below(draft, shape_of(draft.layout(0)).back(), 20); }

// The element of a head that RoPE rotates together with element i.
inline Index partner_of(Index i, Index head_dim, bool is_adjacent) {
  return is_adjacent ? i + 1 - 2 * (i % 2) : (i + head_dim / 2) % head_dim;
}

// Only a table that `rope_rotation` could have made.
inline bool rope(Draft& draft) {
  const Indices shape = shape_of(draft.layout(1));
  if (shape[1] != 2 || shape[2] % 2 != 0) return false;
  draft.operand(1).whole = reference::generate(shape, [&](const Indices& i) {
    const Index partner = partner_of(i[2], shape[2], draft.step.flag);
    const auto angle = double((i[0] + 1) * (std::min(i[2], partner) + 1));
    return double(float(i[1] == 0 ? std::cos(angle) : (i[2] < partner ? -1 : 1) * std::sin(angle)));
  });
  return true;
}

inline bool positions(Draft& draft) {
  Values& positions = draft.operand(3).whole.values;
  for (Index i = 0; i < length_of(positions); ++i) {
    item(positions, i) = double(i);
    std::swap(item(positions, i), item(positions, draft.random.below(i + 1)));
  }
  return true;
}

// A layer's type gives its two weights one element type, the 2 of gate and up, and splits along its own axes only.
// `lead` is 1 if their first dimension is the experts.
inline bool expert_weights(Draft& draft, Index first, int lead) {
  Layout& gate_up = draft.layout(first);
  Layout& down = draft.layout(first + 1);
  gate_up = with_placements(gate_up, {});
  down = with_placements(down, {});
  const Index ep = lead > 0 ? draft.random.below(down.axes) : -1;
  const Index tp = draft.random.below(down.axes);
  if (tp != ep) gate_up.placement[tp] = down.placement[tp] = detail::shard(lead + 1, 0);
  if (ep >= 0) gate_up.placement[ep] = down.placement[ep] = detail::shard(0, 0);
  return gate_up.dtype == down.dtype && gate_up.extent[lead] == 2;
}

inline bool shared_expert(Draft& draft) { return expert_weights(draft, 1, 0); }

// As from a router: each token chooses different experts, and its choices lie as it does.
inline bool routed_experts(Draft& draft) {
  const Index experts = draft.layout(3).extent[0];
  const Index chosen = shape_of(draft.layout(1)).back();
  if (chosen == 0 || chosen > experts) return false;
  Values& ids = draft.operand(1).whole.values;
  for (Index i = 0, id = 0; i < length_of(ids); ++i) {
    id = i % chosen == 0 ? draft.random.below(experts) : (id + 1) % experts;
    item(ids, i) = double(id);
  }
  for (const Index k : {1, 2}) draft.layout(k) = with_placements(draft.layout(k), pack_placements(draft.layout(0)));
  return expert_weights(draft, 3, 1);
}

}  // namespace property::sample
