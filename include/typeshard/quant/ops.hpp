// The operations on a quantised weight: `linear`, `embedding`, and the ways from and to an ordinary tensor.
#pragma once

#include <vector>

#include "typeshard/nn/embedding.hpp"
#include "typeshard/quant/product.hpp"
#include "typeshard/quant/tensor.hpp"

namespace typeshard {
namespace detail {
namespace quant {

// Stands for the element type of an operand that is a Piece.
struct Groups {};

template <class T>
concept Activation = Half<T> || std::same_as<T, float>;

// w with rows that run through its last `inputs` dimensions. They do already, unless some have an extent of 1.
[[gnu::noinline]] inline const TensorImpl& with_inputs(OpState* state, const TensorImpl& w, int inputs) {
  const Piece& piece = piece_of(w);
  const CallSite& site = state->site;
  const auto length = [&](int dims) { return product(w.layout.extent, w.layout.dims - dims, w.layout.dims); };
  if (piece.missing_rows > 0) {
    fail_on(w.rank().index(), site,
            "typeshard: nothing has been loaded into some of this quantised weight; use load_into, or assign it",
            join({piece.missing_rows, " rows of ", describe(w)}));
  }
  if (length(inputs) != length(piece.inputs)) {
    fail_on(w.rank().index(), site,
            "typeshard: the weight was quantised in rows of another length than its inputs here; quantize<In> takes "
            "the same In as linear<In>",
            join({"quantised rows ", length(piece.inputs), ", inputs ", length(inputs)}));
  }
  return inputs == piece.inputs ? w : *state->keep(moved(w, w.mesh, w.layout, site, inputs));
}

inline Prepared* prepared_for(const TensorImpl& x, LayerOverlap* layer) {
  if (layer == nullptr) return nullptr;
  if (!layer->prepared) layer->prepared = Ref<Erased>(new Prepared);
  auto* prepared = static_cast<Prepared*>(layer->prepared.get());
  if (std::exchange(prepared->serial, x.serial) != x.serial) prepared->groups = {};
  return prepared;
}

// x's dimensions from `at` on stand for w's outputs, and are split as the piece's are.
inline Layout split_like(Layout x, int at, const TensorImpl& w) {
  for (int a = 0; a < x.axes; ++a) {
    const Placement& held = piece_of(w).held.placement[a];
    if (held != w.layout.placement[a] && held.is_shard()) split_innermost(x, a, at + held.dim);
  }
  return x;
}

// For each id: decodes its row, if it is one of the section's.
template <Floating T>
struct LookUpGroup {
  Panels panels;
  Range rows;
  Index width;

  template <Integer Id>
  TYPESHARD_KERNEL void operator()(Index i, T* y, const Id* ids) const {
    const auto id = static_cast<Index>(ids[i / panels.groups]);
    if (id < rows.offset || id >= rows.offset + rows.extent) return;
    decode_columns(panels, id - rows.offset, i % panels.groups, y + i / panels.groups * width);
  }
};

// The rows of x, which has them whole or is split between groups, in the piece's layout.
template <Activation T>
TYPESHARD_COLD void quantize_rows(const TensorImpl& x, Piece& piece, const Format& format, const CallSite& site) {
  const Range all{0, product(x.layout.extent, 0, x.layout.dims - piece.inputs)};
  const HostSection section(x.rank(), piece, all, format, site);
  std::vector<T> rows;
  const Index step = max(1, (Index{1} << 20) / max(piece.width, 1));
  for (Index row = 0; section.has_data() && row < piece.height; ++row) {
    if (row % step == 0) {
      rows.resize(to_size(min(step, piece.height - row) * piece.width));
      x.rank().queue().download(x.data + row * piece.width * Index{sizeof(T)},
                                reinterpret_cast<std::byte*>(rows.data()), std::ssize(rows) * Index{sizeof(T)});
    }
    for (Index g = 0; const GroupColumns& at : piece.columns) {
      float values[group_values] = {};
      std::copy_n(rows.data() + row % step * piece.width + at.column, at.end, values);
      Group group;
      format.quantize(values, group);
      section.set(row, g++, group);
    }
  }
  piece.sections.push_back(section.finish());
}

// Whether every rank's columns start at groups.
TYPESHARD_COLD inline bool keeps_groups(const Layout& x, int inputs) {
  const Mask axes = axes_splitting(x, dim_range(x.dims - inputs, x.dims));
  for (Index member = 0; member < group_size(x, axes); ++member) {
    for (const Run& run : runs_along(x, box_of(x, group_member(x, axes, {}, member)), x.dims - inputs, x.dims)) {
      if (run.global % group_values != 0) return false;
    }
  }
  return true;
}

template <Activation T>
TYPESHARD_COLD Array quantized(const Array& given, int inputs, QuantType type, const CallSite& site) {
  const Traced traced = operation_span(site);
  OpScope scope = scope_of(given, site);
  const DeviceMesh& mesh = enter({&given}, site);
  const Format& format = format_to_quantize(type, site);
  check_arguments(mesh, {digest_of_arguments(inputs, static_cast<int>(type))}, site);
  // Dropping the gradient in silence would leave a parameter untrained.
  if (recorder(mesh) != nullptr && is_tracked(given)) {
    fail_on(mesh.rank().index(), site, "typeshard: a quantised tensor carries no gradient; quantise it under NoGrad");
  }
  const Layout layout = as_type(given->layout, decoded_type);
  const bool is_in_place = mesh.rank().reproducible() == nullptr && keeps_groups(layout, inputs);
  Ref<Piece> piece(new Piece(is_in_place ? layout : with_whole_rows(layout, inputs), mesh, inputs));
  const Layout held = as_type(piece->held, dtype_of<T>);
  quantize_rows<T>(held == given->layout ? *given : *move_to(*given, {mesh, held}, site), *piece, format, site);
  return finished(scope,
                  moved(*array_with(storage_of(mesh.rank(), std::move(piece), site), mesh, layout), mesh, layout, site),
                  site);
}

}  // namespace quant

template <AnyQuantized Q>
struct KernelElement<Q> {
  using type = quant::Groups;
};

}  // namespace detail

namespace op {

/// Input, weight, and perhaps a bias. `linear` with a `QuantizedTensor`.
template <int Inputs = 1>
struct quantized_linear {
  static constexpr const char* name = "linear";
  static constexpr OpTraits traits{.optional = bit(2), .takes_any_split = true};

  // Of the layer that calls it.
  LayerOverlap* overlap = nullptr;

  // The input is rounded, which is not linear.
  static constexpr Aligned rule(const Layout& x, const Layout& w, const Layout* bias = nullptr) {
    const Mask partial = partial_axes(x);
    if (partial != 0) return InferResult(refuse_placement(rule::partial_not_linear, x, first_of(partial)));
    return rules::linear(x, w, bias, Inputs);
  }
  static Digest digest(const OpCall& /*call*/) { return Inputs - 1; }

  template <Device D, quant::Activation X, Floating B>
  auto forward(const Context<D>& ctx, Out<X> y, In<X> x, In<quant::Groups> given, In<B> given_bias) const {
    if (overlap != nullptr) overlap->finish_gather();
    const TensorImpl* w = &quant::with_inputs(ctx.operator->(), *given, Inputs);
    const quant::Piece& piece = quant::piece_of(*w);
    Array bias = given_bias ? cast_piece<D, float, B>(array_of(given_bias), ctx->site) : Array();
    const int batch = x.dims() - Inputs;
    const auto multiply = [&](const TensorImpl& in, const TensorImpl& out) {
      quant::multiply<D>(ctx->rank(), piece, {0, piece.height}, product(in.box.extent, 0, batch), in.as<const X>(),
                         bias ? bias->as<const float>() : nullptr, out.as<X>(), ctx->site,
                         quant::prepared_for(in, overlap));
    };
    if (ctx->rank().reproducible() == nullptr || piece.held == w->layout) {
      multiply(*x, *array_of(y));
    } else {
      // Each rank computes some outputs from all the inputs.
      const Layout whole = replicated_on(x->layout, axes_splitting(x->layout, dim_range(batch, x.dims())));
      const Array part = allocate(ctx->mesh, quant::split_like(y->layout, batch, *w), ctx->site);
      if (bias) bias = fit(bias, quant::split_like(bias->layout, 0, *w), ctx->site);
      multiply(*move_to(*x, {ctx->mesh, whole}, ctx->site), *part);
      share_memory(*y, *move_to(*part, {ctx->mesh, y->layout}, ctx->site), ctx->site);
    }
    return ctx.save_for_backward(needed_by(bit(0), given));
  }

  // The gradient passes straight through the rounding of x.
  template <Device D, quant::Activation X>
  static void backward(const Context<D>& ctx, In<X> dy, In<quant::Groups> w) {
    BackwardContext& grad = *ctx->grad;
    grad.accumulate_broadcast(2, array_of(dy), dy->layout);
    if (!grad.needs_gradient(0)) return;
    if (Reproducible* mode = ctx->rank().reproducible())
      return mode->product_backward(grad, Transpose::nt, {}, quant::dequantized<D, float>(*w, ctx->site));
    // As for `linear`, the GEMM comes from the tape.
    using G = std::conditional_t<Kernels<D>::has_half_backward_gemm, X, float>;
    const quant::Piece& piece = quant::piece_of(quant::with_inputs(ctx.operator->(), *w, Inputs));
    const Index m = product(dy->box.extent, 0, dy.dims() - (w.dims() - Inputs));
    const autograd::GradKernels& kernels = grad.sums().kernels(dtype_of<X>);
    const Array left = kernels.convert(array_of(dy), dtype_of<G>, ctx->site);
    const Array dx = allocate_flat(ctx->mesh, dtype_of<G>, m * piece.width, ctx->site);
    const auto gemm = [&](Index n, const G* b, G* c) {
      const auto at = [&](const G* data) {
        return new_array(ctx->mesh, dx->layout, dx->box, {}, reinterpret_cast<std::byte*>(const_cast<G*>(data)));
      };
      kernels.gemm({Transpose::nn, m, n, piece.height, *left, *at(b), *at(c), false}, ctx->site);
    };
    quant::multiply_transposed<D, G>(ctx->rank(), piece, {0, piece.height}, m, dx->as<G>(), gemm, ctx->site);
    grad.accumulate_piece(0, dx);
  }
};

/// Table, ids. `embedding` with a `QuantizedTensor`.
struct quantized_embedding {
  static constexpr const char* name = "embedding";
  static constexpr OpTraits traits{.takes_any_split = true};

  static constexpr Aligned rule(const Layout& table, const Layout& ids) {
    if (table.dims < 2) return rules::refuse_dims(table, 2);
    Aligned aligned = embedding::rule(table, ids);
    aligned.outcome.layout.dtype = DType::f32;
    return aligned;
  }

  template <Device D, Integer Id>
  static void forward(const Context<D>& ctx, Out<float> y, In<quant::Groups> table, In<Id> ids) {
    const quant::Piece& piece = quant::piece_of(quant::with_inputs(ctx.operator->(), *table, table.dims() - 1));
    // Reproducible mode holds whole rows, and each of those that a rank looks up is then complete.
    const Mask by_rows = axes_splitting(piece.held, bit(0));
    const Layout layout = piece.held == table->layout ? y->layout : replicated_on(y->layout, by_rows);
    Array rows = allocate(ctx->mesh, layout, ctx->site);
    auto check = id_assert(ctx, table.global_extent(0));
    // Checks the ids, and writes zeros.
    for_each_row(ctx, LookUpRow<decltype(check)>{{0, 0}, check}, ids.numel(), piece.width,
                 ctx->template ref<float>(rows), ids, ctx->template ref<const float>(rows));
    for (const quant::Section& section : piece.sections) {
      const Range held{piece.box.offset[0] + section.local.offset, section.local.extent};
      ctx.for_each(quant::LookUpGroup<float>{section.panels, held, piece.width}, ids.numel() * section.panels.groups,
                   ctx->template ref<float>(rows), ids);
    }
    if (Reproducible* mode = ctx->rank().reproducible())
      rows = fit(mode->merge(rows, by_rows, ctx->site), y->layout, ctx->site);
    share_memory(*y, *rows, ctx->site);
  }
};

/// Tensor. `quantize<In>(x, type)`.
template <int Inputs = 1>
struct quantize_rows {
  static constexpr InferResult rule(const Layout& x) {
    if (x.axes == 0) return Status{rule::local_with_global};
    if (Inputs < 1 || Inputs > x.dims) return rules::refuse_dims(x, Inputs);
    if (!rules::mixes(x.dtype, quant::decoded_type)) return Status{rule::block_elements, {element_fact(x.dtype)}};
    return rules::unrounded(as_type(x, quant::decoded_type));
  }
};

/// `QuantizedTensor`. `dequantize<To>(q)`.
template <class To>
struct dequantize_rows {
  static constexpr const char* name = "dequantize";
  static constexpr OpTraits traits{.takes_any_split = true};
  using result_type = To;

  static constexpr InferResult rule(const Layout& x) {
    if (!quant::Activation<To>) return Status{rule::block_elements, {element_fact(dtype_of<To>)}};
    return as_type(x, dtype_of<To>);
  }

  template <Device D>
  static void forward(const Context<D>& ctx, Out<To> y, In<quant::Groups> x) {
    share_memory(*y, *quant::dequantized<D, To>(*x, ctx->site), ctx->site);
  }
};

}  // namespace op

namespace detail {

template <int Inputs, class S, class M, class... P>
struct AffineFor<Inputs, QuantizedTensor<S, M, P...>> {
  static op::quantized_linear<Inputs> with(LayerOverlap* overlap) { return {overlap}; }
};

template <class S, class M, class... P>
struct LookUpFor<QuantizedTensor<S, M, P...>> {
  static op::quantized_embedding with(Index /*padding*/) { return {}; }
};

}  // namespace detail

/// x as a `QuantizedTensor` of the same shape and placements, in blocks along its last `In` dimensions, with the same
/// values on any mesh. Collective if a split of those falls inside a block. It throws if x is being tracked.
template <int In = 1, detail::AnyTensor X>
auto quantize(const X& x, QuantType type, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::quantize_rows<In>, X>;
  if constexpr (Inferred::ok) {
    return typename detail::BuildPacked<typename X::mesh_type, Inferred>::type(
        detail::quant::quantized<typename X::element_type>(array_of(x), In, type, {"quantize", where}));
  } else {
    detail::Reason<Inferred>::raise();
    if constexpr (detail::AnyMesh<typename Inferred::mesh>) {
      return typename detail::BuildPacked<typename X::mesh_type, Inferred>::type();
    } else {
      return x;
    }
  }
}

/// The values that q stands for, in the same shape and placements.
template <Element T = float, detail::AnyQuantized Q>
auto dequantize(const Q& q, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::dequantize_rows<T>{}, q);
}

/// `linear<In>(x, w)` with a quantised weight. x is not Partial, and gets a gradient.
template <int In = 1, detail::AnyTensor X, detail::AnyQuantized W>
auto linear(const X& x, const W& w, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::quantized_linear<In>{}, x, w, detail::Absent<float>{});
}

/// The same, plus a bias, which gets a gradient too.
template <int In = 1, detail::AnyTensor X, detail::AnyQuantized W, detail::AnyTensor B>
auto linear(const X& x, const W& w, const B& bias, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::quantized_linear<In>{}, x, w, bias);
}

/// `embedding(table, ids)` with a quantised table, in float.
template <detail::AnyQuantized Table, detail::AnyTensor Ids>
auto embedding(const Table& table, const Ids& ids, detail::SourceLocation where = {}) {
  return detail::call_op(where, op::quantized_embedding{}, table, ids);
}

}  // namespace typeshard
