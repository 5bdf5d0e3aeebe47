// Triangles of matrices, and one-hot rows. None communicates.
#pragma once

#include <type_traits>

#include "typeshard/ops/op.hpp"

namespace typeshard {
namespace detail {

template <bool IsLower>
struct Triangle {
  static constexpr const char* name = IsLower ? "tril" : "triu";
  static constexpr OpTraits traits{.takes_any_split = true};
  static constexpr Kinds elements = kinds::ordered;

  Index diagonal = 0;

  // For each row of this rank's piece.
  struct Function {
    Range rows;
    Index first_column, diagonal;

    template <class Row, Element T>
    TYPESHARD_KERNEL void operator()(const Row& row, T* y, const T* x) const {
      const Index edge = rows.offset + row.index % rows.extent + diagonal - first_column;
      for (Index i = row.thread(); i < row.length; i += Row::threads) {
        y[row.start() + i] = (IsLower ? i <= edge : i >= edge) ? x[row.start() + i] : convert<T>(Wide<T>{});
      }
    }
  };

  static constexpr InferResult rule(const Layout& x) {
    return x.dims < 2 ? rules::refuse_dims(x, 2) : rules::pointwise(x, Role::factor, false);
  }

  template <Device D, Element T>
  void forward(const Context<D>& ctx, Out<T> y, In<T> x) const {
    const Function function{
        {x.offset(-2), x.extent(-2)}, x.offset(-1), max(min(diagonal, max_elements), -max_elements)};
    for_each_row(ctx, function, product(x->box.extent, 0, x.dims() - 1), x.extent(-1), y, x);
  }
  template <Device D, Floating T>
  void backward(const Context<D>& ctx, Out<T> dx, In<T> dy) const {
    forward(ctx, dx, dy);
  }
};

template <class Assert>
struct SetOne {
  Assert check;

  template <Element T, Integer Id>
  TYPESHARD_KERNEL void operator()(Index i, T* y, const Id* ids) const {
    const auto id = static_cast<Index>(ids[i]);
    if (id < 0 || id >= check.limit) return check.raise(id);
    y[i * check.limit + id] = convert<T>(Wide<T>{1});
  }
};

}  // namespace detail

namespace op {

struct tril : Triangle<true> {};
struct triu : Triangle<false> {};

/// Ids, classes.
template <class T = Index>
struct one_hot {
  static constexpr const char* name = "one_hot";
  using result_type = T;

  Index classes;

  constexpr InferResult rule(const Layout& ids, bool is_known = true) const {
    if (is_floating(ids.dtype)) return rules::refuse_floating(ids.dtype);
    if (!is_one_of(dtype_of<T>, kinds::ordered)) return rules::has_operation(dtype_of<T>, kinds::ordered);
    if (ids.dims == max_dims) return Status{rule::too_large, {{Label::dimensions, ids.dims + 1}}};
    if (is_known && classes < 0) return Status{rule::range_outside, {{Label::given, classes}}};
    InferResult y = rules::elementwise({{ids, 0, Role::opaque}}, dtype_of<T>).outcome;
    y.layout.extent[y.layout.dims++] = classes;
    return is_within_limit(y.layout.extent, y.layout.dims) ? y : Status{rule::too_large, {{Label::given, classes}}};
  }
  template <AnySize Classes>
  static constexpr InferResult rule(const Layout& ids, std::type_identity<Classes> /*classes*/) {
    const Status status = check_scope<Classes>(ids);
    return status.ok() ? one_hot{static_size<Classes>}.rule(ids, false) : status;
  }

  template <Device D, Element Y, Integer Id>
  void forward(const Context<D>& ctx, Out<Y> y, In<Id> ids) const {
    ctx.zero(y);
    auto check = id_assert(ctx, classes);
    ctx.for_each(SetOne<decltype(check)>{check}, ids.numel(), y, ids);
  }
};

}  // namespace op

/// Zeroes what lies above `diagonal` in the last two dimensions; 0 is the main one, and 1 the next above. Keeps x's
/// type, which may be `Partial<Sum>`.
template <detail::AnyTensor X>
auto tril(const X& x, Index diagonal = 0, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::tril{{diagonal}}, x);
}

/// The same for what lies below it.
template <detail::AnyTensor X>
auto triu(const X& x, Index diagonal = 0, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::triu{{diagonal}}, x);
}

/// ids [batch...] gives [batch..., classes], with a 1 at each id. The new extent is static if `classes` is a static
/// `Global`, and is not split. An id out of range throws.
template <Element T = Index, detail::AnyTensor Ids, detail::AnySize Classes>
auto one_hot(const Ids& ids, Classes classes, detail::SourceLocation where = {}) {
  return detail::call_op<detail::Infer<op::one_hot<T>, Ids, Classes>>(where,
                                                                      op::one_hot<T>{static_cast<Index>(classes)}, ids);
}

}  // namespace typeshard
