// What Tensor and LocalTensor have in common: the untyped array, and the operators.
#pragma once

#include <utility>

#include "typeshard/autograd/node.hpp"
#include "typeshard/tensor/infer.hpp"

namespace typeshard::detail {

// Defined with the operations, which the header for sharding alone leaves out.
template <class Checked = void, class Op, class... X>
auto call_op(SourceLocation where, const Op& op, const X&... operands);

template <class Op, class A, class B>
auto call_binary(SourceLocation where, const A& a, const B& b);
template <class Op, class X, class B>
auto call_assign(SourceLocation where, X& x, const B& b);
template <Device D, Element T>
auto start_tracking(const Array& x, SourceLocation where);

}  // namespace typeshard::detail

namespace typeshard::op {

// The operators below name these, which are defined elsewhere.
// clang-format off
struct add; struct subtract; struct multiply; struct divide; struct negate; struct item;
struct less; struct less_equal; struct greater; struct greater_equal;
// clang-format on

/// Tensor. `grad()` and `zero_grad()` too.
struct requires_grad {
  template <AnyTensor X>
  static constexpr InferResult infer() {
    if (Traits<X>::is_refused) return Status{already_refused};
    const DType type = Traits<X>::declared.dtype;
    return is_floating(type) ? Status{} : rules::refuse_integer(type);
  }
};

}  // namespace typeshard::op

namespace typeshard::detail {

// An operator takes no default argument, but the conversion of its operand to this does.
template <class X>
struct Located {
  X& tensor;
  SourceLocation where;

  Located(X& operand, SourceLocation call = {}) : tensor(operand), where(call) {}
};

// An Array on its way into a typed handle. It has no destructor, so the code for each tensor type is a bare call.
struct Released {
  TensorImpl* node;
};

// Other compilers than g++ would find the built-in operators through an implicit conversion, and `x + 1` ambiguous.
#if defined(__clang__) || defined(__CUDACC__)
inline constexpr bool converts_to_refuse = false;
#else
inline constexpr bool converts_to_refuse = true;
#endif

// Shows an optimizer which tensor a model's member holds by now, even if the member has moved or gone. The pointer
// is only compared.
struct Binding : Counted {
  explicit Binding(const TensorImpl* held) : node(held) {}

  const TensorImpl* node;
};

// In a namespace of its own, so that argument-dependent lookup finds nothing else of ours.
namespace base {

class Handle {
 public:
  Handle() = default;
  explicit Handle(TensorImpl* released) : array_(released) {}
  Handle(const Handle& other) noexcept : array_(other.array_) {}
  // The source stays bound too: a model's member may be moved out of the way before it is assigned.
  Handle(Handle&& other) noexcept
      : array_(std::move(other.array_)), binding_(other.binding_) {}  // NOLINT(performance-move-constructor-init)
  Handle& operator=(const Handle& other) noexcept {
    if (this != &other) rebind(Array(other.array_).release());
    return *this;
  }
  Handle& operator=(Handle&& other) noexcept {
    rebind(other.array_.release());
    return *this;
  }
  [[gnu::noinline]] ~Handle() = default;

  /// False if the handle was never assigned, or has been moved from.
  bool has_value() const { return static_cast<bool>(array_); }

  // Compilers quote these lines, in place of every other type's operators.
  // clang-format off
  void operator[](Index) const = delete;  // typeshard: index this rank's piece, x.local(), or the whole, to_vector(x)
  template <class B>
  bool operator==(const B&) const = delete;  // typeshard: equal(x, y) compares elements, and to_vector(x) has an ==
  // clang-format on

 private:
  friend const Array& array_of(const Handle& handle) { return handle.array_; }
  friend const Ref<Binding>& binding_of(const Handle& handle) {
    if (!handle.binding_ || handle.binding_->node != handle.array_.get()) {
      handle.binding_ = Ref<Binding>(new Binding(handle.array_.get()));
    }
    return handle.binding_;
  }

  [[gnu::noinline]] void rebind(TensorImpl* released) noexcept {
    array_ = Array(released);
    if (binding_) binding_->node = released;
  }

  Array array_;
  // Empty until the handle is listed as a parameter.
  mutable Ref<Binding> binding_;
};

// clang-format off
#define TYPESHARD_OPERATOR(symbol, tag) \
  template <class B> requires(TensorOrScalar<B> || AnyExtent<B> || AnyComplex<B>) \
  friend auto operator symbol(Located<const Self> a, const B& b) { return call_binary<op::tag>(a.where, a.tensor, b); } \
  template <class A> requires(AnyExtent<A> || AnyComplex<A>) \
  friend auto operator symbol(const A& a, Located<const Self> b) { return call_binary<op::tag>(b.where, a, b.tensor); }
#define TYPESHARD_ASSIGNMENT(symbol, tag) \
  template <class B> requires(TensorOrScalar<B> || AnyExtent<B> || AnyComplex<B>) \
  friend auto& operator symbol(Located<Self> a, const B& b) { call_assign<op::tag>(a.where, a.tensor, b); return a.tensor; }
// clang-format on

template <class Self>
struct Operators {
  TYPESHARD_OPERATOR(+, add)
  TYPESHARD_OPERATOR(-, subtract)
  TYPESHARD_OPERATOR(*, multiply)
  TYPESHARD_OPERATOR(/, divide)
  TYPESHARD_OPERATOR(<, less)
  TYPESHARD_OPERATOR(<=, less_equal)
  TYPESHARD_OPERATOR(>, greater)
  TYPESHARD_OPERATOR(>=, greater_equal)
  TYPESHARD_ASSIGNMENT(+=, add)
  TYPESHARD_ASSIGNMENT(-=, subtract)
  TYPESHARD_ASSIGNMENT(*=, multiply)
  TYPESHARD_ASSIGNMENT(/=, divide)

  template <class Op = op::negate>
  friend auto operator-(Located<const Self> x) {
    return call_op(x.where, Op{}, x.tensor);
  }

  // Only to refuse. Where it is explicit, clang quotes this line at `float f = x`.
  // clang-format off
  template <class T> requires std::is_arithmetic_v<T>
  explicit(!converts_to_refuse) operator T() const {  // typeshard: a tensor is not a number; read it with item(x)
    CompileError<Traits<Self>::is_refused ? already_refused.id : rule::tensor_as_number.id, op::item, T>::raise();
    return {};
  }
  // clang-format on
};

#undef TYPESHARD_OPERATOR
#undef TYPESHARD_ASSIGNMENT

template <class Self>
class Differentiable : public Operators<Self> {
 public:
  /// Switches tracking on, for every copy of this handle: `backward` will add to `grad()`. If operations made the
  /// tensor, gradients now stop here. Returns the handle.
  auto requires_grad(SourceLocation where = {}) const {
    using Inferred = Infer<op::requires_grad, Self>;
    if constexpr (Inferred::ok) {
      start_tracking<typename Self::device_type, typename Self::element_type>(array_of(self()), where);
    } else {
      Reason<Inferred>::raise();
    }
    return self();
  }

  /// Switches tracking off for every copy of this handle, and frees the gradient. Optimizers, even ones made later,
  /// leave it alone until `requires_grad()`.
  void freeze(SourceLocation where = {}) const { autograd::freeze(array_of(self()), {"freeze", where}); }

  /// With `false`, on every rank, the library trusts memory that is borrowed or that `mutable_local()` has exposed: it
  /// does not hash replicas at each use, nor copy the memory for `backward` or a started transfer. Returns the handle.
  Self run_check(bool is_on, SourceLocation where = {}) const {
    described(array_of(self()), {"run_check", where}).runs_check = is_on;
    return self();
  }

  /// The sum of the gradients since `zero_grad()`, or zeros. No communication.
  Self grad(SourceLocation where = {}) const {
    return Self(autograd::gradient_of(array_of(self()), {"grad()", where}));
  }

  /// Forgets the gradient, and frees its memory.
  void zero_grad(SourceLocation where = {}) const {
    autograd::forget_gradient(array_of(self()), {"zero_grad()", where});
  }

 private:
  const Self& self() const { return static_cast<const Self&>(*this); }
};

}  // namespace base

}  // namespace typeshard::detail

namespace typeshard::op {

/// Tensor. `extent<Dim>()` and `offset<Dim>()`.
template <int Dim>
struct extent {
  template <AnyTensor X>
  static constexpr InferResult infer() {
    if (Traits<X>::is_refused) return Status{already_refused};
    const int dims = Traits<X>::declared.dims;
    return Dim >= 0 && Dim < dims ? Status{}
                                  : Status{rule::shape_dimension, {{Label::dimension, Dim}, {Label::dimensions, dims}}};
  }
};

}  // namespace typeshard::op

namespace typeshard::detail {

// Whether a handle of layout `from` may be one of layout `to`, and whether that takes a check of its sizes.
constexpr bool may_convert(const Layout& from, const Layout& to) {
  return rules::same_tensor(from, to).ok() && pack_placements(from) == pack_placements(to);
}

constexpr bool narrows(const Layout& from, const Layout& to) {
  for (int d = 0; d < to.dims; ++d) {
    if (from.extent[d] == dyn && to.extent[d] != dyn) return true;
  }
  return false;
}

// An empty handle stays empty.
[[gnu::noinline]] inline Array converted(const Array& x, const Extents& declared, const CallSite& site) {
  if (x) require(rules::same_tensor(x->layout, with_shape(x->layout, x->layout.dtype, declared)), x->mesh, site);
  return x;
}

template <class From, class To>
concept ConvertsTo = AnyTensor<From> && !std::same_as<From, To> &&
                     (Traits<From>::is_refused || Traits<To>::is_refused ||
                      (std::same_as<typename Traits<From>::element, typename Traits<To>::element> &&
                       std::same_as<typename Traits<From>::mesh, typename Traits<To>::mesh> &&
                       may_convert(Traits<From>::declared, Traits<To>::declared)));

template <class From, class To>
concept DiffersInPlacementFrom = AnyTensor<From> && !std::same_as<From, To> && !ConvertsTo<From, To> &&
                                 std::same_as<typename Traits<From>::mesh, typename Traits<To>::mesh> &&
                                 (check_element<To, From>(kinds::all).ok()) &&
                                 (rules::same_tensor(Traits<From>::declared, Traits<To>::declared).ok());

template <AnyTensor From, AnyTensor To>
inline constexpr bool converts_explicitly = narrows(Traits<From>::declared, Traits<To>::declared);

}  // namespace typeshard::detail
