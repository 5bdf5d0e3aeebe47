// Joins tensors along a dimension that none splits. Any kind of Partial passes through.
#pragma once

#include <concepts>
#include <cstddef>
#include <tuple>
#include <type_traits>
#include <vector>

#include "typeshard/ops/reshape.hpp"
#include "typeshard/ops/slice.hpp"

namespace typeshard {
namespace detail {

// Null parts are left out.
constexpr Aligned concat_rule(const Layout* const (&parts)[max_operands], int dim) {
  const Layout& first = *parts[0];
  if (!rules::has_dim(first, dim)) return rules::refuse_dim(first, dim);
  const int d = rules::dim_in(first, dim);
  Pattern pattern;
  pattern.dtype = first.dtype;
  Index total = 0;
  for (const Layout* part : parts) {
    if (part == nullptr) continue;
    if (part->dims != first.dims) return rules::refuse_dims(*part, first.dims);
    if (part->dtype != first.dtype) return rules::refuse_elements(first.dtype, part->dtype);
    const int own_label = first.dims + pattern.count;
    pattern.add(*part, Role::part, 0).label[d] = own_label;
    pattern.whole |= bit(own_label);
    total = total == dyn || part->extent[d] == dyn ? dyn : total + part->extent[d];
  }
  pattern.keep(0, first.dims);
  Aligned aligned(pattern);
  Layout& result = aligned.outcome.layout;
  result.extent[d] = total;
  if (!is_within_limit(result.extent, result.dims)) return Status{rule::too_large, {{Label::extent, total}}};
  return aligned;
}

// It always has `max_operands`, of which the last may be absent.
struct ConcatOp {
  static constexpr const char* name = "concat";
  static constexpr OpTraits traits{.is_untyped = true};

  int dim;

  Aligned rule(const Layout* a, const Layout* b, const Layout* c, const Layout* d, const Layout* e,
               const Layout* f) const {
    return concat_rule({a, b, c, d, e, f}, dim);
  }
  Digest digest(const OpCall& call) const { return digest_of_arguments(dim_of(call, dim)); }

  template <class... T>
  void forward(const UntypedContext& /*ctx*/, Out<std::byte> y, In<T>... parts) const {
    const int d = rules::dim_in(y->layout, dim);
    Index start = 0;
    for (const TensorImpl* part : {array_of(parts).get()...}) {
      if (part == nullptr) break;
      copy(*part, *array_of(y), copy_between(window_at(part->box, d, start), y->box));
      start += part->box.extent[d];
    }
  }
  void backward(const UntypedContext& ctx, In<std::byte> dy) const {
    const int d = rules::dim_in(dy->layout, dim);
    Index start = 0;
    for (int k = 0; k < max_operands; start += ctx->grad->layout(k++).extent[d]) {
      if (!ctx->grad->needs_gradient(k)) continue;
      const Array dx = allocate(ctx->mesh, ctx->grad->gradient_layout(k), ctx->site);
      copy(*dy, *dx, copy_between(dy->box, window_at(dx->box, d, start)));
      ctx->grad->accumulate(k, dx);
    }
  }
};

// Longer lists are joined as a tree.
template <std::same_as<ConcatOp> Op>
[[gnu::noinline]] Array concat_arrays(const Op& op, const Array* const* parts, Index count, SourceLocation where) {
  Array joined[max_operands];
  const Array* operands[max_operands];
  for (int k = 0; k < max_operands; ++k) {
    const Range range = piece_of({0, count}, max_operands, k);
    if (range.extent > 1) joined[k] = concat_arrays(op, parts + range.offset, range.extent, where);
    operands[k] = range.extent == 1 ? parts[range.offset] : (range.extent > 1 ? &joined[k] : &absent_array);
  }
  return Array(run_op(InfoFor<Op, Cpu, void, void, void, void, void, void, void>::value, &op, operands, 0, where));
}

// Stands for any number of parts of one type.
struct PartList {};

}  // namespace detail

namespace op {

template <int Dim>
struct concat {
  static constexpr Kinds elements = kinds::all;

  template <std::same_as<rules::OperandLayout>... Parts>
  static constexpr InferResult rule(const Layout& first, Parts... rest) {
    InferResult joined = first;
    static_cast<void>(((joined = concat_rule({&joined.layout, rest.layout}, Dim).outcome).ok() && ...));
    return joined;
  }
  static constexpr InferResult rule(const Layout& each, std::type_identity<PartList> /*parts*/) {
    InferResult joined = concat_rule({&each}, Dim).outcome;
    if (joined.ok()) joined.layout.extent[rules::dim_in(each, Dim)] = dyn;
    return joined;
  }
};

}  // namespace op

namespace detail {

template <int Dim, class First, class... Rest>
auto call_concat(SourceLocation where, const Array* const* parts, std::size_t count = 1 + sizeof...(Rest)) {
  using Inferred = Infer<op::concat<Dim>, First, Rest...>;
  using Result = typename ResultTensor<typename First::element_type, Inferred, 0>::type;
  if constexpr (Inferred::ok) {
    return Result(concat_arrays(ConcatOp{Dim}, parts, static_cast<Index>(count), where));
  } else {
    Reason<Inferred>::raise();
    return Result();
  }
}

}  // namespace detail

/// Joins two or more tensors along a dimension that none splits. The others line up as they do for `+`.
template <int Dim, detail::AnyTensor A, detail::AnyTensor B>
auto concat(const A& a, const B& b, detail::SourceLocation where = {}) {
  const detail::Array* const listed[] = {&array_of(a), &array_of(b)};
  return detail::call_concat<Dim, A, B>(where, listed);
}
template <int Dim, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C>
auto concat(const A& a, const B& b, const C& c, detail::SourceLocation where = {}) {
  const detail::Array* const listed[] = {&array_of(a), &array_of(b), &array_of(c)};
  return detail::call_concat<Dim, A, B, C>(where, listed);
}
template <int Dim, detail::AnyTensor A, detail::AnyTensor B, detail::AnyTensor C, detail::AnyTensor D>
auto concat(const A& a, const B& b, const C& c, const D& d, detail::SourceLocation where = {}) {
  const detail::Array* const listed[] = {&array_of(a), &array_of(b), &array_of(c), &array_of(d)};
  return detail::call_concat<Dim, A, B, C, D>(where, listed);
}
// A pack leaves no room for the caller's location.
template <int Dim, detail::AnyTensor... X>
  requires(sizeof...(X) > 4)
auto concat(const X&... parts) {
  const detail::Array* const listed[] = {&array_of(parts)...};
  return detail::call_concat<Dim, X...>({}, listed);
}

/// The same for a vector, array or span of one or more tensors. The joined extent is `dyn`.
template <int Dim, class Parts>
  requires detail::AnyTensor<typename Parts::value_type>
auto concat(const Parts& parts, detail::SourceLocation where = {}) {
  if (parts.size() == 0)
    detail::fail({"concat", where}, {"concat needs at least one tensor, to know the other extents"});
  const detail::FixedArray<const detail::Array*> listed(parts.size());
  const detail::Array** next = listed.begin();
  for (const auto& part : parts) *next++ = &array_of(part);
  return detail::call_concat<Dim, typename Parts::value_type, detail::PartList>(where, listed.begin(), listed.size());
}

/// Joins two or more tensors of one shape along a new dimension `Dim` of the result, which is not split.
template <int Dim, detail::AnyTensor... X>
  requires(sizeof...(X) > 1)
auto stack(const X&... parts) {
  if constexpr ((allowed<op::unsqueeze<Dim>, X> && ...)) {
    return concat<Dim>(unsqueeze<Dim>(parts)...);
  } else {
    // One error, not one for each part.
    return unsqueeze<Dim>(std::get<0>(std::tie(parts...)));
  }
}

/// The same for a vector, array or span of one or more tensors. The new extent is `dyn`.
template <int Dim, class Parts>
  requires detail::AnyTensor<typename Parts::value_type>
auto stack(const Parts& parts, detail::SourceLocation where = {}) {
  std::vector<decltype(unsqueeze<Dim>(*parts.begin(), where))> widened;
  widened.reserve(parts.size());
  for (const auto& part : parts) widened.push_back(unsqueeze<Dim>(part, where));
  return concat<Dim>(widened, where);
}

TYPESHARD_MISUSE(concat, dimension_argument, x)

}  // namespace typeshard
