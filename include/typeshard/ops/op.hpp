// Connects an operation's struct to the driver, and gives its results their types. docs/architecture.md has the
// members that such a struct may have.
#pragma once

#include <concepts>
#include <tuple>
#include <type_traits>
#include <utility>

#include "typeshard/autograd/engine.hpp"
#include "typeshard/ops/member_digest.hpp"
#include "typeshard/ops/op_call.hpp"
#include "typeshard/tensor/local_tensor.hpp"
#include "typeshard/tensor/misuse.hpp"
#include "typeshard/tensor/tensor.hpp"

// Catches `name(x, dim)` and its like, only to refuse it by the rule named. The last argument makes a result from x.
// clang-format off
#define TYPESHARD_MISUSE(name, broken, ...) \
  template <class... Rest> \
  auto name(const detail::base::Handle&, const Rest&...) { \
    [[maybe_unused]] auto x = detail::misused<detail::rule::broken, detail::AnyRank, Rest...>(); return __VA_ARGS__; }
// clang-format on

namespace typeshard::detail {

template <class Op>
inline constexpr OpTraits traits_of{};
template <class Op>
  requires requires { Op::traits; }
inline constexpr OpTraits traits_of<Op> = Op::traits;

template <class... T>
struct Types {};

template <class Op>
struct Boxed final : Erased {
  explicit Boxed(const void* given) : op(*static_cast<const Op*>(given)) {}
  Op op;

  static Ref<Erased> copy(const void* from, const void*& copied) {
    auto* box = new Boxed(from);
    copied = &box->op;
    return Ref<Erased>(box);
  }
};

// The parts of an OpInfo that do not depend on the device or the element types.
template <class Op, std::size_t... K>
struct UntypedParts {
  // The tape keeps no copy of such an operation, and passes null.
  static constexpr bool is_stateless = std::is_empty_v<Op> && std::is_trivially_default_constructible_v<Op>;

  static const Op& self([[maybe_unused]] const void* op) {
    if constexpr (is_stateless) {
      static constexpr Op stateless{};
      return stateless;
    } else {
      return *static_cast<const Op*>(op);
    }
  }

  static Aligned ask(const void* op, const rules::OperandLayout* operands, [[maybe_unused]] int result) {
    if constexpr (requires { Op::rule_of_result(result, operands); }) {
      return Op::rule_of_result(result, operands);
    } else {
      return self(op).rule(operands[K]...);
    }
  }

  static constexpr bool has_static_rule = requires(const rules::OperandLayout* operands) {
    requires requires { Op::rule_of_result(0, operands); } || requires { Op::rule(operands[K]...); };
  };

  static constexpr auto independent_dims() {
    decltype(OpInfo::independent_dims) function = nullptr;
    if constexpr (requires(const Op& op, const OpCall& call) { op.independent_dims(call); }) function = ask_dims<>;
    return function;
  }
  template <class = void>
  static Mask ask_dims(const void* op, const OpCall& call) {
    return self(op).independent_dims(call);
  }

  static constexpr bool has_digest = requires(const Op& op, const OpCall& call) { op.digest(call); };

  static Digest digest(const void* op, [[maybe_unused]] const OpCall& call) {
    if constexpr (has_digest) {
      return self(op).digest(call);
    } else {
      return digest_of_members(self(op));
    }
  }
};

template <class T>
inline constexpr DType dtype_or_any = DType::f32;
template <Element T>
inline constexpr DType dtype_or_any<T> = dtype_of<T>;

template <class Value>
decltype(auto) restored_as(const OpState& state, const Array& array) {
  if constexpr (std::is_reference_v<Value>) {
    return array;
  } else {
    return Value(array, state.site);
  }
}

// nvcc 13 crashes on a requires-expression that expands both a class's packs and a member's.
template <class Op, class... Arguments>
concept HasBackward = requires(const Op& op, const Arguments&... arguments) { op.backward(arguments...); };

template <class Op, Device D, class Results, class Operands, class R, class K>
struct TypedOp;

// Operation Op on device D, with results of element types Y and operands of element types X.
template <class Op, Device D, class... Y, class... X, std::size_t... R, std::size_t... K>
struct TypedOp<Op, D, Types<Y...>, Types<X...>, std::index_sequence<R...>, std::index_sequence<K...>> {
  using Parts = UntypedParts<Op, K...>;
  static constexpr OpTraits traits = traits_of<Op>;
  static constexpr bool is_differentiable = traits.is_untyped || ((Floating<Y> || ...) && (Floating<X> || ...));

  static auto call_forward(const Op& op, OpCall& call) {
    return op.forward(Context<D>(call), call.ref<Y>(call.result(R))..., call.ref<const X>(call.operand(K))...);
  }

  static void forward(const void* op, OpCall& call) {
    if constexpr (((std::same_as<X, double> && is_differentiable) || ...)) (bridge_results<X>(call, K), ...);
    static_cast<void>(call_forward(Parts::self(op), call));
  }

  template <class From>
  static void bridge_results([[maybe_unused]] OpCall& call, [[maybe_unused]] int k) {
    (autograd::bridge<D, From, Y>(call.given(k)), ...);
  }

  template <class... S>
  static constexpr bool writes_gradients = HasBackward<Op, Context<D>, Out<X>..., In<Y>..., S...>;
  // Such a `backward` is not given room for its operands' gradients, and calls `ctx->grad` instead.
  template <class... S>
  static constexpr bool accumulates_gradients = HasBackward<Op, Context<D>, In<Y>..., S...>;

  template <class Positions, class... S>
  struct Backward;
  template <std::size_t... J, class... S>
  struct Backward<std::index_sequence<J...>, S...> {
    static_assert(sizeof...(S) <= max_saved, "typeshard: an operation saves at most 10 values; save fewer");

    static void run(const void* op, OpState& state) {
      const BackwardContext& grad = *state.grad;
      if constexpr (writes_gradients<S...>) {
        Parts::self(op).backward(Context<D>(state), state.ref<X>(grad.dx[K])..., state.ref<const Y>(grad.dy[R])...,
                                 restored_as<S>(state, grad.saved[J])...);
      } else {
        Parts::self(op).backward(Context<D>(state), state.ref<const Y>(grad.dy[R])...,
                                 restored_as<S>(state, grad.saved[J])...);
      }
    }
  };

  static constexpr GradFn grad_fn(const void* /*nothing_saved*/) { return grad_fn(static_cast<Saved<>*>(nullptr)); }

  template <class... S>
  static constexpr GradFn grad_fn(Saved<S...>* /*saved*/) {
    GradFn fn{traits.kind, traits.partial_gradient, fail_without_backward, sizeof...(K), sizeof...(R)};
    fn.keeps_order |= traits.keeps_order;
    if constexpr (is_differentiable) {
      if constexpr (writes_gradients<S...> || accumulates_gradients<S...>) {
        fn.backward = Backward<std::index_sequence_for<S...>, S...>::run;
        fn.writes_gradients = writes_gradients<S...>;
        if constexpr (!Parts::is_stateless) fn.copy = Boxed<Op>::copy;
        if constexpr (traits.rematerialize) fn.rematerialize = rematerialize_op;
        if constexpr (requires { &Op::labels; }) fn.labels = Op::labels;
      }
    }
    return fn;
  }

  static constexpr auto digest() {
    decltype(OpInfo::digest) function = nullptr;
    if constexpr (Parts::has_digest || !std::is_empty_v<Op>) function = Parts::digest;
    return function;
  }
};

template <class Op, Device D, class Results, class Operands>
struct InfoOf;
template <class Op, Device D, class... Y, class... X>
struct InfoOf<Op, D, Types<Y...>, Types<X...>> {
  using Typed = TypedOp<Op, D, Types<typename InKernels<Y>::type...>, Types<typename InKernels<X>::type...>,
                        std::index_sequence_for<Y...>, std::index_sequence_for<X...>>;
  using SavedValues = decltype(Typed::call_forward(std::declval<const Op&>(), std::declval<OpCall&>()));

  static constexpr OpInfo value{Typed::grad_fn(static_cast<SavedValues*>(nullptr)),
                                Op::name,
                                mix_text(0, Op::name),
                                Typed::traits,
                                {dtype_or_any<Y>...},
                                {Typed::Parts::ask, Typed::Parts::has_static_rule},
                                Typed::digest(),
                                Typed::forward,
                                Typed::Parts::independent_dims()};
};

// What an operation that `is_untyped` gets on every device. It uses only the queue.
using UntypedContext = Context<Cpu>;

template <class>
struct AsByte {
  using type = std::byte;
};

template <class Op, Device D, class Results, class... X>
using InfoFor =
    std::conditional_t<traits_of<Op>.is_untyped, InfoOf<Op, Cpu, Types<std::byte>, Types<typename AsByte<X>::type...>>,
                       InfoOf<Op, D, Results, Types<X...>>>;

// The driver's shortcut for an operation that is a map of its `Function`, where overhead would outweigh the kernel: two
// operands of one layout that is not Partial, with nothing to record.
template <class Op, class Info, Device D, Element T>
[[gnu::noinline]] TensorImpl* run_dense(const Op& op, const Array* const* given, UnitDims units, SourceLocation where) {
  const Array& a = *given[0];
  const Array& b = *given[1];
  const CallSite site{Op::name, where};
  const DeviceMesh& mesh = described(a, site).mesh;
  if (!b || a->layout != b->layout || partial_axes(a->layout) != 0 || recorder(mesh) != nullptr) {
    return run_op(Info::value, &op, given, units, where);
  }
  Traced traced = operation_span(site);
  const OpScope scope(mesh.rank(), site, Info::value.name_digest);
  enter_operand(a, mesh, site);
  enter_operand(b, mesh, site);
  Array y = allocate(mesh, a->layout, a->box, site);
  Kernels<D>::map(mesh.rank().queue(), typename Op::Function{}, DenseLoop{y->box.count}, y->as<T>(),
                  Input<T>{a->as<T>()}, Input<T>{b->as<T>()});
  finish(scope, *y, site);
  trace_result(traced, y.get());
  return y.release();
}

// Runs an operation on arrays, for the library's own use: Y is the result's element type, and X the operands'.
template <Device D, class Y, class... X, class Op, std::same_as<Array>... Arrays>
Array run_on_arrays(const Op& op, const CallSite& site, const Arrays&... operands) {
  const Array* const given[] = {&operands...};
  return Array(run_op(InfoFor<Op, D, Types<Y>, X...>::value, &op, given, 0, site.where, nullptr, site.operation));
}

// Operands of `call_op` that are no typed tensors.
template <class T>
struct ArrayOf {
  using element_type = T;
  Array array;
  friend const Array& array_of(const ArrayOf& x) { return x.array; }
};

template <class T>
struct Absent {
  using element_type = T;
  friend const Array& array_of(const Absent& /*x*/) { return absent_array; }
};

// The type in which kernels see an operand's elements.
template <class X>
struct KernelElement {
  using type = typename X::element_type;
};

// Two integer types can have one DType. Kernels see both as the one that the result has.
template <class T, class First>
using SeenAs = std::conditional_t<Integral<T> && Integral<First> && dtype_or_any<T> == dtype_or_any<First>, First, T>;

template <class... X>
constexpr UnitDims unit_dims_of() {
  UnitDims units = 0;
  unsigned shift = 0;
  const auto add = [&]<class A>(A* /*type*/) {
    if constexpr (AnyTensor<A>) units |= UnitDims{unit_dims(Traits<A>::declared)} << shift;
    shift += 8;
  };
  (add(static_cast<X*>(nullptr)), ...);
  return units;
}

// The element types of the results: `Op::result_type`, which is a std::tuple if there are several. `void` stands for
// the default.
template <class Stated, class Default>
struct ResultElements {
  using type = Types<std::conditional_t<std::is_void_v<Stated>, Default, Stated>>;
};
template <class... Stated, class Default>
struct ResultElements<std::tuple<Stated...>, Default> {
  using type = Types<std::conditional_t<std::is_void_v<Stated>, Default, Stated>...>;
};

template <class Op>
struct StatedResult {
  using type = void;
};
template <class Op>
  requires requires { typename Op::result_type; }
struct StatedResult<Op> {
  using type = typename Op::result_type;
};

// The type of result number R. The results have one layout, unless this is specialised.
template <class T, class Inferred, std::size_t R, bool = Inferred::ok>
struct ResultTensor : Build<T, typename Inferred::mesh, Inferred> {};
template <class T, class Inferred, std::size_t R>
struct ResultTensor<T, Inferred, R, false> {
  using type = RefusedTensor<T, typename Inferred::mesh>;
};

template <class Inferred, class Elements>
struct ResultTensors;
template <class Inferred, class Y>
struct ResultTensors<Inferred, Types<Y>> : ResultTensor<Y, Inferred, 0> {};
template <class Inferred, class... Y>
  requires(sizeof...(Y) > 1)
struct ResultTensors<Inferred, Types<Y...>> {
  template <std::size_t... R>
  static auto wrap(TensorImpl* const* results, std::index_sequence<R...> /*positions*/) {
    return std::tuple(typename ResultTensor<Y, Inferred, R>::type(Released{results[R]})...);
  }
  static auto wrap(TensorImpl* const* results) { return wrap(results, std::index_sequence_for<Y...>{}); }
  using type = decltype(wrap(nullptr));
};

// The typed front of every operation, and all of it that is compiled again for each shape. It returns a tensor, or a
// std::tuple of them. `Checked` is the `Infer` that decides on the call, where that is not Op's own of the operands.
template <class Checked, class Op, class... X>
auto call_op(SourceLocation where, const Op& op, const X&... operands) {
  using Inferred = std::conditional_t<std::is_void_v<Checked>, Infer<Op, X...>, Checked>;
  using First = typename KernelElement<typename Nth<to_size(traits_of<Op>.result_like), X...>::type>::type;
  using Like = std::conditional_t<Element<First>, First, float>;
  using Default = ElementLike<Inferred::ok ? Inferred::outcome.layout.dtype : dtype_of<Like>, Like>;
  using Y = typename ResultElements<typename StatedResult<Op>::type, Default>::type;
  using Results = ResultTensors<Inferred, Y>;
  if constexpr (Inferred::ok) {
    using Info = InfoFor<Op, typename Inferred::mesh::device_type, Y, SeenAs<typename KernelElement<X>::type, Like>...>;
    constexpr UnitDims units = unit_dims_of<X...>();
    const Array* const given[] = {&array_of(operands)...};
    if constexpr (requires { Results::wrap(nullptr); }) {
      TensorImpl* results[max_results] = {};
      results[0] = run_op(Info::value, &op, given, units, where, results + 1);
      return Results::wrap(results);
    } else if constexpr (traits_of<Op>.is_binary_map && Floating<Like> && (AnyTensor<X> && ...)) {
      using D = typename Inferred::mesh::device_type;
      return typename Results::type(Released{run_dense<Op, Info, D, Like>(op, given, units, where)});
    } else {
      return typename Results::type(Released{run_op(Info::value, &op, given, units, where)});
    }
  } else {
    Reason<Inferred>::raise();
    return typename Results::type();
  }
}

// Sizes that are arguments of an operation on x may be plain integers, or extents of x's own kind.
template <AnySize... Sizes>
constexpr Status check_scope(const Layout& x) {
  if (x.axes > 0) return (LocalExtent<Sizes> || ...) ? Status{rule::local_for_global} : Status{};
  return (GlobalExtent<Sizes> || ...) ? Status{rule::global_for_local} : Status{};
}

// The tag of an operation whose first member is the dimension that it works along. That is a value, so that the
// operation is compiled once for all dimensions.
template <class Op, int Dim>
struct Along {
  static constexpr Kinds elements = kinds_taken_by<Op>();

  template <class... Arguments>
  static constexpr Op make(Arguments... arguments) {
    if constexpr (sizeof...(Arguments) > 0) {
      return {Dim, arguments...};
    } else {
      Op op{};
      op.dim = Dim;
      return op;
    }
  }
  template <std::same_as<rules::OperandLayout>... Layouts>
  static constexpr Aligned rule(Layouts... layouts) {
    return make().rule(layouts...);
  }
};

// The dimension of the first operand that `dim` names.
inline int dim_of(const OpCall& call, int dim) { return rules::dim_in(call.operand(0)->layout, dim); }

// The dimensions of the first operand before that one, as `independent_dims`.
inline Mask dims_before(const OpCall& call, int dim) {
  const Layout& x = call.given(0)->layout;
  return rules::has_dim(x, dim) ? dim_range(0, rules::dim_in(x, dim)) : 0;
}

[[noreturn]] TYPESHARD_COLD inline void report_id(const DeviceAssert& failed, Index id) {
  refuse(failed.rank, failed.site, {rule::id_outside, {{Label::given, id}, {Label::global, failed.limit}}}, {});
}

// What a kernel raises at an id that is not under `limit`.
template <Device D>
auto id_assert(const Context<D>& ctx, Index limit) {
  return Kernels<D>::arm(ctx->queue(), {report_id, ctx->rank().index(), ctx->site, limit});
}

// Lets an output take over the memory of a saved value, if nothing else can see that.
template <class T>
void overwrite_if_free(Out<T> out, In<T> saved) {
  if (out && autograd::is_free(array_of(saved))) share_memory(*out, *saved, {});
}

inline void require_fraction(double value, const char* name, const DeviceMesh& mesh, const CallSite& site) {
  if (value >= 0 && value <= 1) return;
  fail_on(mesh.rank().index(), site, join({"typeshard: ", name, " lies between 0 and 1"}),
          "given " + std::to_string(value));
}

inline void require_scale(double value, const char* name, const DeviceMesh& mesh, const CallSite& site) {
  if (value >= 0) return;
  fail_on(mesh.rank().index(), site, join({"typeshard: ", name, " is 0 or more"}), "given " + std::to_string(value));
}

}  // namespace typeshard::detail
