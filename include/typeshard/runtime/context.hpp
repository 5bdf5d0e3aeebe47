// The device's primitives as an operation calls them: on tensors, with their sizes worked out and checked.
#pragma once

#include <concepts>
#include <span>

#include "typeshard/core/math.hpp"
#include "typeshard/layout/placement.hpp"
#include "typeshard/runtime/broadcast.hpp"
#include "typeshard/runtime/redistribute.hpp"
#include "typeshard/runtime/tape.hpp"
#include "typeshard/runtime/tensor_ref.hpp"

namespace typeshard {
namespace detail {

class OpCall;

// A value that `forward` saves for `backward`, if one of the operands in `needed_by` needs a gradient.
struct SavedArray {
  Array array;
  Mask needed_by = always;
};

// The same before it is saved, with the type in which `backward` gets it.
template <class Value>
struct NeededBy {
  const Value& value;
  Mask operands;
};

template <class Value>
NeededBy<Value> needed_by(Mask operands, const Value& value) {
  return {value, operands};
}

// Declared only for its result type: how `backward` gets a saved value.
const Array& saved_form(const Array& value);
template <class T>
TensorRef<const T> saved_form(const TensorRef<T>& value);
template <class Value>
auto saved_form(const NeededBy<Value>& saved) -> decltype(saved_form(saved.value));

inline SavedArray to_save(const Array& array) { return {array}; }
template <class T>
SavedArray to_save(const TensorRef<T>& x) {
  return {array_of(x)};
}
template <class Value>
SavedArray to_save(const NeededBy<Value>& saved) {
  return {to_save(saved.value).array, saved.operands};
}

// What `forward` returns: the types of the values that it saved, each a TensorRef or an Array.
template <class... Values>
struct [[nodiscard]] Saved {};

// What `reduce_rows` gives for rows that are split. The last two are for the signature check, which one rank runs
// alone.
enum class RowStatistics : std::uint8_t { all_reduced, local, constant };

// The part of a `Context` that does not depend on the device, which the library's operations reach with `->`.
struct OpState {
  OpState(const DeviceMesh& on, const CallSite& where) : mesh(on), site(where) {}

  Rank& rank() const { return mesh.rank(); }
  Queue& queue() const { return mesh.rank().queue(); }

  template <class T>
  TensorRef<T> ref(const Array& array) const {
    return {array, site};
  }

  // Keeps an array until the operation ends.
  [[gnu::noinline]] const Array& keep(Array array) {
    temporaries = Ref<Temporary>(new Temporary{{}, std::move(array), std::move(temporaries)});
    return temporaries->array;
  }

  [[gnu::noinline]] void save(std::initializer_list<SavedArray> values) {
    saved.grow_to(values.size());
    SavedArray* next = saved.begin();
    for (const SavedArray& value : values) *next++ = value;
  }

  struct Temporary : Counted {
    Array array;
    Ref<Temporary> next;
  };

  const DeviceMesh& mesh;
  const CallSite& site;
  // One of these is set, in `forward` and in `backward`.
  OpCall* call = nullptr;
  BackwardContext* grad = nullptr;
  // Whether row statistics have crossed between ranks, and the axes that split the rows that `reduce_rows` was given.
  bool has_communicated = false;
  Mask reduced_axes = 0;
  bool is_user_op = false;
  RowStatistics statistics = RowStatistics::all_reduced;
  FixedArray<SavedArray> saved;
  Ref<Temporary> temporaries;
};

// In reproducible mode, the sum also runs over the other ranks' parts of `k`.
template <Device D, Transpose B, Element X, Element W>
void gemm(Rank& rank, const Product<X, W>& p, const CallSite& site, const SummedDims& k = {}) {
  if (Reproducible* mode = rank.reproducible(); Floating<X> && mode != nullptr) {
    const UntypedProduct untyped{B, dtype_of<X>, dtype_of<W>, p.m, p.n, p.k, p.a, p.b, p.bias, p.c, p.accumulate};
    return mode->gemm(rank, untyped, k, site);
  }
  const Workspace workspace(rank, Kernels<D>::template gemm_workspace_bytes<B>(p), site);
  Kernels<D>::template gemm<B>(rank.queue(), p, workspace.data());
}

[[gnu::noinline]] inline void require_aligned(const TensorImpl* x, const TensorImpl& out, const CallSite& site) {
  if (x == nullptr) fail(site, {"an input is a gradient that is not needed; test it first, or use empty_like"});
  for (int d = x->box.dims - 1, o = out.box.dims - 1; d >= 0 && o >= 0; --d, --o) {
    const Index extent = x->layout.extent[d];
    if (extent == 1 || (extent == out.layout.extent[o] && x->box.offset[d] == out.box.offset[o])) continue;
    fail(site, {"an input does not broadcast to the output: in dimension ", d - x->box.dims, ", their extents, ",
                extent, " and ", out.layout.extent[o], ", differ or are split differently"});
  }
}

// The rows of each group, which lie one group after another.
using Counts = std::span<const Index>;

// How products are computed by default. quant/mxfp8/gemm.hpp has another class with these members.
struct DefaultGemm {
  // Products are linear, so their gradients may be Partial.
  static constexpr PartialGradient partial_gradient = PartialGradient::kept;

  template <Device D, Transpose B, Element X, Element W>
  static void run(Rank& rank, const Product<X, W>& problem, const CallSite& site) {
    gemm<D, B>(rank, problem, site);
  }
};

// One product for each group, as torch._grouped_mm: `counts` gives each its m, or for `tn` its k, and every operand
// holds the groups' matrices one after another.
template <Device D, Transpose B, class Gemm = DefaultGemm, Element X, Element W>
void grouped_gemm(Rank& rank, Product<X, W> p, Counts counts, const CallSite& site) {
  for (const Index count : counts) {
    (B == Transpose::tn ? p.k : p.m) = count;
    if (p.m > 0) Gemm::template run<D, B>(rank, p, site);
    p.a += p.m * p.k;
    p.b += p.k * p.n;
    p.c += p.m * p.n;
  }
}

// Collective: x with these of its Partial axes reduced.
template <Device D, Element T, Reduction Op>
Array all_reduced(const Array& x, Mask axes, const CallSite& site) {
  if (group_size(x->layout, axes) == 1) return x;
  return move_to(*x, {x->mesh, replicated_on(x->layout, axes), Backend<D>::template combine<T, Op>}, site);
}

// An operand of `reduce_rows`: a row's elements lie `step` apart, which is 1 or 0, and rows `stride` apart.
template <Element T>
struct RowInput {
  const T* data;
  Index stride, step;

  TYPESHARD_KERNEL Input<T> of(Index row) const {
    return step != 0 ? Input<T>{data + row * stride} : Input<T>{nullptr, data[row * stride]};
  }
};

template <Reduction Op, class Term>
struct ReduceRows {
  Term term;

  template <class Row, Floating T, Element... Others>
  TYPESHARD_KERNEL void operator()(const Row& row, Wide<T>* out, const T* x, RowInput<Others>... others) const {
    const Wide<T> total = row.reduce(Fold<Op>{}, term, x + row.start(), others.of(row.index)...);
    if (row.thread() == 0) out[row.index] = total;
  }
};

template <class T>
Index bytes_of(const TensorRef<T>& x) {
  return x.numel() * Index{sizeof(T)};
}

}  // namespace detail

/// Runs an operation's work on its device. A functor is a trivially copyable struct whose `operator()` is const and
/// marked `TYPESHARD_KERNEL`. It gets and returns `bf16` and `f16` as `float`, and `bool` and small integers as
/// `std::int32_t`. A dry run counts the bytes, and calls none.
template <detail::Device D>
class Context {
  using Kernels = detail::Kernels<D>;

 public:
  explicit Context(detail::OpState& state) : state_(&state) {}

  detail::OpState* operator->() const { return state_; }

  /// `out[i] = function(in[i]...)`. Inputs broadcast to `out`, and one of them may be `out` itself.
  template <class Function, Element T, class... In>
  void map(const Function& function, const TensorRef<T>& out, const In&... in) const {
    if (!out) return;
    (check_input(in, *out), ...);
    constexpr int count = sizeof...(In);
    const detail::Box* const boxes[] = {detail::box_if_any(in)...};
    Kernels::map(state_->queue(), function, detail::map_loops<count>(out->box, boxes, state_->site), out.data(),
                 detail::input_of(in)...);
  }

  /// `out[i] = function(index, in[i]...)`, where `index` counts row-major through the whole tensor. Inputs have
  /// `out`'s shape.
  template <class Function, Element T, class... In>
  void map_indexed(const Function& function, const TensorRef<T>& out, const TensorRef<In>&... in) const {
    if (!out) return;
    (check_input(in, *out), ...);
    require(((in.numel() == out.numel()) && ...), "map_indexed takes inputs of its output's shape");
    Kernels::map_indexed(state_->queue(), function, copy_between(whole_box(out->layout), out->box), out.data(),
                         static_cast<const In*>(in.data())...);
  }

  /// `function(i, tensors.data()...)` for each i from 0 to `count` - 1, in any order and in parallel.
  template <class Function, class... T>
  void for_each(const Function& function, Index count, const TensorRef<T>&... tensors) const {
    if constexpr (detail::holds_data<D>) {
      Kernels::for_each(state_->queue(), function, count, tensors.data()...);
    } else {
      (tensors.data(), ...);
      Kernels::count_bytes(state_->queue(), (Index{0} + ... + detail::bytes_of(tensors)));
    }
  }

  /// The `Sum`, `Max` or `Min` of `term(x[i], others[i]...)` along x's last dimension, which stays, with extent 1. Each
  /// of the others has x's shape, one value for each row, or one row. Where the dimension is split, one all-reduce.
  template <detail::AnyReduction R, class Term, class T, class... Others>
  auto reduce_rows(R /*reduction*/, const Term& term, const TensorRef<T>& x, const TensorRef<Others>&... others) const {
    using V = detail::Wide<std::remove_const_t<T>>;
    constexpr detail::Reduction op = detail::reduction_value<R>;
    require(x.dims() > 0, "reduce_rows takes a tensor of at least one dimension");
    const detail::Mask axes = axes_splitting(x->layout, detail::bit(x.dims() - 1));
    (check_input(others, *x), ...);
    const detail::Array own = reduction_terms(*x, x.dims() - 1, detail::dtype_of<V>, op, state_->site);
    const auto ready = [&]<class U>(const TensorRef<U>& other) {
      const auto [stride, step] = row_strides(other->box, x->box, state_->site);
      return detail::RowInput<std::remove_const_t<U>>{other.data(), stride, step};
    };
    if constexpr (detail::holds_data<D>) {
      Kernels::for_each_row(state_->queue(), detail::ReduceRows<op, Term>{term}, own->box.count, x.extent(-1),
                            own->as<V>(), static_cast<const T*>(x.data()), ready(others)...);
    } else {
      (ready(others), ...);
      Kernels::count_bytes(state_->queue(), (detail::bytes_of(x) + ... + detail::bytes_of(others)));
    }
    state_->has_communicated |= group_size(x->layout, axes) > 1;
    state_->reduced_axes |= axes;
    if (state_->statistics == detail::RowStatistics::constant && state_->has_communicated && axes != 0) {
      // One term, so that a local size in the functor shows. On a GPU, the host cannot follow a pointer in it.
      V value = 2;
      if constexpr (std::same_as<D, Cpu> || alignof(Term) < alignof(void*)) {
        value = static_cast<V>(term(value, detail::Wide<std::remove_const_t<Others>>(1)...));
      }
      std::uint64_t bits = 0;
      __builtin_memcpy(&bits, &value, sizeof value);
      state_->queue().fill(own->data, own->box.count, sizeof value, bits);
    }
    const detail::Mask across = state_->statistics == detail::RowStatistics::all_reduced ? axes : 0;
    return state_->ref<V>(state_->keep(detail::all_reduced<D, V, op>(own, across, state_->site)));
  }

  /// `c = a b`, of operands that are stored as `How` says. Each is read as a matrix whose rows run along its last
  /// dimension.
  template <Transpose How, Element T, class A, class B>
  void gemm(const TensorRef<T>& c, const TensorRef<A>& a, const TensorRef<B>& b) const {
    if (!c) return;
    const auto rows = [](const auto& x) { return detail::product(x->box.extent, 0, x.dims() - 1); };
    const Index m = rows(c);
    const Index n = c.extent(-1);
    const Index k = How == Transpose::tn ? rows(a) : a.extent(-1);
    require((How == Transpose::tn ? a.extent(-1) : rows(a)) == m && rows(b) == (How == Transpose::nt ? n : k) &&
                b.extent(-1) == (How == Transpose::nt ? k : n),
            "gemm's operands do not have the sizes of its result");
    const detail::Product<T, std::remove_const_t<B>> problem{m, n, k, a.data(), b.data(), nullptr, c.data()};
    detail::gemm<D, How>(state_->rank(), problem, state_->site);
  }

  /// Uninitialised workspace of `like`'s shape, in its element type or in `U`.
  template <class U = void, class T>
  auto empty_like(const TensorRef<T>& like) const {
    using Result = std::conditional_t<std::is_void_v<U>, std::remove_const_t<T>, U>;
    require(static_cast<bool>(like), "empty_like was given a gradient that is not needed");
    const detail::Layout layout = as_type(like->layout, detail::dtype_of<Result>);
    return state_->ref<Result>(state_->keep(allocate(like->mesh, layout, like->box, state_->site)));
  }

  /// A view of x with one more dimension at the end, of extent 1, so that one value for each row broadcasts along it.
  template <class T>
  TensorRef<T> unsqueeze(const TensorRef<T>& x) const {
    if (!x) return x;
    require(x.dims() < detail::max_dims, "unsqueeze would make too many dimensions");
    detail::Layout layout = x->layout;
    detail::Box box = x->box;
    box.offset[box.dims] = 0;
    layout.extent[layout.dims++] = box.extent[box.dims++] = 1;
    return state_->ref<T>(state_->keep(alias(*array_of(x), x->mesh, layout, box)));
  }

  template <class T>
    requires(!std::is_const_v<T>)
  void zero(const TensorRef<T>& out) const {
    if (out) fill_identity(*array_of(out), detail::Reduction::sum);
  }

  /// `forward` returns this, and `backward` then gets the values, in this order.
  template <class... Values>
  auto save_for_backward(const Values&... values) const {
    if (recorder(state_->mesh) != nullptr) state_->save({detail::to_save(values)...});
    return detail::Saved<decltype(detail::saved_form(values))...>{};
  }

  /// Unless `holds`, throws an `Error` with this message, the operation's name and its caller's line.
  void require(bool holds, const char* message) const {
    if (!holds) detail::fail_on(state_->rank().index(), state_->site, detail::join({"typeshard: ", message}));
  }

 private:
  // Pieces can have sizes that broadcast although the whole tensors do not, so a user's inputs are checked as wholes.
  template <class Input>
  void check_input(const Input& x, const detail::TensorImpl& out) const {
    if constexpr (requires { x.numel(); }) {
      if (state_->is_user_op) detail::require_aligned(x.operator->(), out, state_->site);
    }
  }

  detail::OpState* state_;
};

namespace detail {

// function(row, tensors.data()...) for each row: see backend/cpu/row.hpp.
template <Device D, class Function, class... T>
void for_each_row(const Context<D>& ctx, const Function& function, Index rows, Index length, Out<T>... tensors) {
  if constexpr (holds_data<D>) {
    Kernels<D>::for_each_row(ctx->queue(), function, rows, length, tensors.data()...);
  } else {
    ctx.for_each(function, rows, tensors...);
  }
}

// Runs a kernel struct. A device's tuned form of it is an overload of `launch_kernel`, in a file beside its operation.
// Without one, the struct's `run` says how to do it with the primitives. A dry run may go by its `bytes()` instead.
template <Device D, class Kernel>
void run_kernel(Queue& queue, const Kernel& kernel) {
  if constexpr (requires { launch_kernel(D{}, queue, kernel); }) {
    launch_kernel(D{}, queue, kernel);
  } else if constexpr (!holds_data<D> && requires { kernel.bytes(); }) {
    Kernels<D>::count_bytes(queue, kernel.bytes());
  } else {
    kernel.template run<D>(queue);
  }
}

}  // namespace detail
}  // namespace typeshard
