// One entry for each operation, from which its placements, values, gradients, dry run and devices are all checked. A
// new operation needs an entry here and a row in docs/placement-rules.md.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "attention/reference.hpp"
#include "moe/reference.hpp"
#include "property/samples.hpp"
#include "quant/reference.hpp"

namespace property {

namespace ref = reference;
using Int = std::int32_t;
using Block = detail::mx::Block;

inline constexpr double eps = 0.01;
inline constexpr std::uint64_t seed = 5;
inline constexpr typeshard::BlockScaling scaling = typeshard::BlockScaling::round_up;

inline Dense converted_to(DType type, const Dense& x) {
  if (type == DType::f32) return map(x, [](double v) { return double(float(v)); });
  if (type == DType::f64) return x;
  const double limit = std::ldexp(1, int(8 * size_of(type) - 1));
  Dense y = truncate(x);
  for (double& value : y.values) value = std::isnan(value) ? 0 : std::clamp(value, -limit, limit - 1);
  return y;
}

inline Dense cast_reference(const Step& step, const Denses& in) {
  const DType type = step.expected.layout.dtype;
  return is_floating(step.operands[0].layout.dtype) || is_floating(type) ? converted_to(type, in[0]) : in[0];
}

inline Dense rope_reference(const Step& step, const Denses& in) {
  return ref::generate(in[0].shape, [&](const Indices& i) {
    Indices partner = i;
    partner.back() = sample::partner_of(i.back(), in[0].shape.back(), step.flag);
    return in[0].at(i) * in[1].at({i[1], 0, i.back()}) + in[0].at(partner) * in[1].at({i[1], 1, i.back()});
  });
}

inline Dense attention_reference(const Step& step, const Denses& in) {
  const Indices& q = in[0].shape;
  Indices positions = ref::counting(q[1]);
  for (Index i = 0; in.size() > 3 && i < q[1]; ++i) item(positions, i) = Index(in[3][i]);
  const ref::AttentionCase sizes{q[0], q[1], q[2], q[3], q[4], in[2].shape[3], step.fraction, step.flag};
  return ref::Attention(sizes, positions, in[0], in[1], in[2]).y;
}

inline Dense in_mxfp8(const Dense& x) { return mx_reference::rounded(x, scaling); }

template <class From, class D>
Array cast_from(Call<D> call) {
  const DType to = call.step.expected.layout.dtype;
  if (to == DType::f32) return run<float, From>(call, op::cast<float>{});
  if (to == DType::f64) return run<double, From>(call, op::cast<double>{});
  if (to == DType::i8) return run<std::int8_t, From>(call, op::cast<std::int8_t>{});
  return to == DType::i32 ? run<Int, From>(call, op::cast<Int>{}) : run<Index, From>(call, op::cast<Index>{});
}

template <class D>
Array call_cast(Call<D> call) {
  const DType from = call.in[0]->layout.dtype;
  if (is_floating(from)) return from == DType::f32 ? cast_from<float>(call) : cast_from<double>(call);
  if (from == DType::i8) return cast_from<std::int8_t>(call);
  return from == DType::i32 ? cast_from<Int>(call) : cast_from<Index>(call);
}

template <int Dim>
using SwapWithLast = op::transpose<Dim, -1>;
template <int Dim>
using SwapWithSecondLast = op::transpose<-2, Dim>;

template <class D>
Array call_transpose(Call<D> call) {
  return call.step.other_dim == call.in[0]->layout.dims - 1 ? run_along<SwapWithLast, void, void>(call)
                                                            : run_along<SwapWithSecondLast, void, void>(call);
}

template <class D>
Array call_concat(Call<D> call) {
  const int dim = call.step.dim - (call.step.counts_from_last ? call.in[0]->layout.dims : 0);
  return run<void, void, void, void, void, void, void>(call, detail::ConcatOp{dim});
}

template <class D>
Array call_reshape(Call<D> call) {
  const Layout& target = call.step.expected.layout;
  const detail::Extents shape = extents_of(shape_of(target));
  const detail::InferResult placed = call.step.infers ? rules::reshape(call.in[0]->layout, shape) : target;
  require(placed.status, call.in[0]->mesh, site);
  return run<void, void>(call, detail::ReshapeOp{{}, shape, pack_placements(placed.layout)});
}

template <class D>
Array call_redistribute(Call<D> call) {
  const Array& x = call.in[0];
  const Layout& target = call.step.expected.layout;
  if (x->layout.dtype == DType::i8) return redistribute_as<D, std::int8_t>(x, target);
  if (x->layout.dtype == DType::i16) return redistribute_as<D, std::int16_t>(x, target);
  return is_floating(x->layout.dtype) ? redistribute_as<D, double>(x, target) : redistribute_as<D, Int>(x, target);
}

// Runs `op` with its last operand quantised.
template <class... X, class D, class Op>
Array run_on_blocks(Call<D> call, const Op& op) {
  Arrays in = call.in;
  in.back() = run<Block, float>(Call<D>{call.step, {in.back()}}, op::quantize{scaling});
  return run<float, X..., Block>(Call<D>{call.step, in}, op);
}

// Entries that differ only in their operation and its reference.

template <class Op, Dense (*Function)(const Dense&)>
Entry unary(const char* name, bool has_infinite_slope = false) {
  using T = std::conditional_t<Op::takes_integers, Any, double>;
  return {name,
          [](const Step&, const Denses& in) { return Function(in[0]); },
          [](auto c) { return run<T, T>(c, Op{}); },
          {.weight = 1, .has_infinite_slope = has_infinite_slope}};
}

template <class Op, Dense (*Function)(const Dense&, const Dense&)>
Entry arithmetic(const char* name, bool (*draw)(Draft&) = sample::arithmetic) {
  return {name,
          [](const Step& s, const Denses& in) {
            return is_floating(s.expected.layout.dtype) ? Function(in[0], in[1]) : truncate(Function(in[0], in[1]));
          },
          [](auto c) { return run<Any, Any, Any>(c, Op{{c.step.scalar_value()}}); },
          {.sample = draw, .weight = 6}};
}

template <class Op, Dense (*Function)(const Dense&, const Dense&)>
Entry comparison(const char* name) {
  return {name,
          [](const Step&, const Denses& in) { return Function(in[0], in[1]); },
          [](auto c) { return run<Int, Any, Any>(c, Op{{c.step.scalar_value()}}); },
          {.sample = sample::comparison, .weight = 1}};
}

template <template <int> class Op, Dense (*Function)(const Dense&, Index), class T = Any>
Entry reduction_along(const char* name, bool (*draw)(Draft&)) {
  return {name,
          [](const Step& s, const Denses& in) { return Function(in[0], s.dim); },
          [](auto c) { return run_along<Op, T, T>(c); },
          {.sample = draw, .weight = 1}};
}

template <class Op, Dense (*Function)(const Dense&, Index), class T = Any>
Entry reduction(const char* name, bool (*draw)(Draft&) = nullptr) {
  return {name,
          [](const Step&, const Denses& in) { return Function(flatten(in[0]), 0); },
          [](auto c) { return run<T, T>(c, Op{}); },
          {.sample = draw, .weight = 1}};
}

inline Entry linear_entry(const char* name) {
  return {name,
          [](const Step& s, const Denses& in) {
            return linear(in[0], in[1], s.inputs) + (in.size() > 2 ? in[2] : ref::scalar(0));
          },
          [](auto c) {
            return c.step.inputs == 1 ? run<Any, Any, Any, Any>(c, op::linear<1>{})
                                      : run<Any, Any, Any, Any>(c, op::linear<2>{});
          },
          {.sample = sample::linear, .weight = 2}};
}

inline Entry matmul_entry(const char* name) {
  return {name,
          [](const Step&, const Denses& in) { return matmul(in[0], in[1]); },
          [](auto c) { return run<Any, Any, Any>(c, op::matmul{}); },
          {.weight = 2}};
}

inline Entry slice_entry(const char* name, bool (*draw)(Draft&)) {
  return {name,
          [](const Step& s, const Denses& in) { return slice(in[0], s.dim, s.start, s.length); },
          [](auto c) { return run_along<op::slice, void, void>(c, c.step.start, c.step.length); },
          {.sample = draw, .weight = 2}};
}

inline Dense negated(const Dense& x) { return x * ref::scalar(-1); }
inline Dense greater(const Dense& a, const Dense& b) { return b < a; }
inline Dense greater_equal(const Dense& a, const Dense& b) { return b <= a; }
inline Dense reshaped(const Step& step, const Denses& in) { return reshape(in[0], shape_of(step.expected.layout)); }

inline std::vector<Entry> make_entries() {
  const std::vector<DType> moved{DType::f64, DType::f64, DType::f64, DType::i32, DType::i8, DType::i16};
  using S = const Step&;
  using In = const Denses&;
  using F = double;
  // clang-format off
  return {
      unary<op::negate, negated>("-x"),
      unary<op::relu, ref::relu>("relu"),
      unary<op::abs, ref::abs>("abs"),
      unary<op::silu, ref::silu>("silu"),
      unary<op::gelu, ref::gelu>("gelu"),
      unary<op::gelu_tanh, ref::gelu_tanh>("gelu_tanh"),
      unary<op::exp, ref::exp>("exp"),
      unary<op::log, ref::log>("log"),
      unary<op::sqrt, ref::sqrt>("sqrt", /*has_infinite_slope=*/true),
      unary<op::tanh, ref::tanh>("tanh"),
      unary<op::sigmoid, ref::sigmoid>("sigmoid"),
      arithmetic<op::add, (ref::operator+)>("a + b"),
      arithmetic<op::subtract, (ref::operator-)>("a - b"),
      arithmetic<op::multiply, (ref::operator*)>("a * b"),
      arithmetic<op::divide, (ref::operator/)>("a / b", sample::division),
      comparison<op::less, (ref::operator<)>("a < b"),
      comparison<op::less_equal, (ref::operator<=)>("a <= b"),
      comparison<op::greater, greater>("a > b"),
      comparison<op::greater_equal, greater_equal>("a >= b"),
      comparison<op::equal, ref::equal>("equal"),
      comparison<op::not_equal, ref::not_equal>("not_equal"),
      {"where", [](S, In in) { return where(in[0], in[1], in[2]); },
       [](auto c) { return run<Any, Int, Any, Any>(c, op::where{c.step.scalar_value()}); }, {.sample = sample::where}},
      {"swiglu", [](S, In in) { return swiglu(in[0]); }, [](auto c) { return run<F, F>(c, op::swiglu{}); }},
      {"cast<U>", cast_reference, [](auto c) { return call_cast(c); },
       {.sample = sample::cast, .types = {DType::f32, DType::f64, DType::i32, DType::i64, DType::i8},
        .unrounded = [](S s, In in) { return is_floating(s.expected.layout.dtype) ? in[0] : cast_reference(s, in); }}},
      {"dropout", [](S s, In in) { return dropout(in[0], s.fraction, seed); },
       [](auto c) { return run<F, F>(c, op::dropout{c.step.fraction, typeshard::Key{seed}}); }},
      linear_entry("linear<In>"),
      linear_entry("linear<In> with a bias"),
      matmul_entry("matmul"),
      matmul_entry("matmul by a vector"),
      matmul_entry("matmul of a vector"),
      reduction_along<op::sum, ref::sum>("sum<Dim>", sample::along),
      reduction_along<op::mean, ref::mean, F>("mean<Dim>", sample::along),
      reduction_along<op::max, ref::max>("max<Dim>", sample::extremum_along),
      reduction_along<op::min, ref::min>("min<Dim>", sample::extremum_along),
      reduction<op::sum<>, ref::sum>("sum"),
      reduction<op::mean<>, ref::mean, F>("mean"),
      reduction<op::max<>, ref::max>("max", sample::extremum),
      reduction<op::min<>, ref::min>("min", sample::extremum),
      {"argmax<Dim>", [](S s, In in) { return argmax(in[0], s.dim); },
       [](auto c) { return run_along<op::argmax, Index, Any>(c); }, {.sample = sample::argmax}},
      {"top_k<Dim>", [](S s, In in) { return (s.result == 1 ? ref::top_indices : ref::top_values)(in[0], s.dim, s.length); },
       [](auto c) { return run_along<op::top_k, detail::Types<Any, Index>, Any>(c, c.step.length); },
       {.sample = sample::top_k}},
      {"softmax<Dim>", [](S s, In in) { return softmax(in[0], s.dim); },
       [](auto c) { return run_along<op::softmax, F, F>(c); }, {.sample = sample::along}},
      {"layer_norm", [](S, In in) { return layer_norm(in[0], in[1], in[2], eps); },
       [](auto c) { return run<F, F, F, F>(c, op::layer_norm{{eps}}); }, {.weight = 2}},
      {"rms_norm", [](S, In in) { return rms_norm(in[0], in[1], eps); },
       [](auto c) { return run<F, F, F, F>(c, op::rms_norm{{eps}}); }, {.weight = 2}},
      {"embedding", [](S, In in) { return embedding(in[0], in[1]); },
       [](auto c) { return run<Any, Any, Int>(c, op::embedding{}); }, {.sample = sample::embedding}},
      {"cross_entropy", [](S s, In in) { return cross_entropy(in[0], in[1], s.fraction); },
       [](auto c) { return run<F, F, Int>(c, op::cross_entropy{{{c.step.fraction}}}); }, {.sample = sample::cross_entropy}},
      {"transpose<I, J>", [](S s, In in) { return transpose(in[0], s.dim, s.other_dim); },
       [](auto c) { return call_transpose(c); }, {.sample = sample::transpose, .types = moved, .is_ever_refused = false}},
      slice_entry("slice<Dim>", sample::slice),
      slice_entry("split<Dim>", sample::split),
      {"roll<Dim>", [](S s, In in) { return roll(in[0], s.dim, s.start); },
       [](auto c) { return run_along<op::roll, void, void>(c, c.step.start); },
       {.sample = sample::roll, .weight = 2, .types = moved, .is_ever_refused = false}},
      {"concat<Dim>", [](S s, In in) { return concat(in[0], in[1], s.dim); },
       [](auto c) { return call_concat(c); }, {.sample = sample::concat, .types = moved}},
      {"rope", rope_reference,
       [](auto c) { return run<F, F, float>(c, op::rope{c.step.flag ? typeshard::RopePairs::adjacent : typeshard::RopePairs::halves}); },
       {.sample = sample::rope, .weight = 10, .constants = 0b10}},
      {"attention", attention_reference,
       [](auto c) { return run<F, F, F, F, Int, F, F>(c, op::attention{{{c.step.fraction, c.step.flag}}}); }, {.weight = 10}},
      {"ring_attention", attention_reference,
       [](auto c) { return run<F, F, F, F, Int, F, F>(c, op::ring_attention{{{c.step.fraction, c.step.flag}}}); },
       {.sample = sample::positions, .weight = 10}},
      {"SharedExpert::terms", [](S, In in) { return moe::shared(in[0], in[1], in[2]); },
       [](auto c) { return run<F, F, F, F, F>(c, op::shared_expert{}); },
       {.sample = sample::shared_expert, .weight = 6, .carries = 1}},
      {"RoutedExperts", [](S, In in) { return moe::routed(in[0], in[1], in[2], in[3], in[4]); },
       [](auto c) { return run<F, F, Index, F, F, F>(c, op::routed_experts{{true, {}}}); },
       {.sample = sample::routed_experts, .weight = 10, .carries = 1, .traffic_depends_on_data = true}},
      {"dequantize(quantize(x))", [](S, In in) { return in_mxfp8(in[0]); },
       [](auto c) { return run_on_blocks<>(c, op::dequantize<float>{}); },
       {.weight = 2, .types = {DType::f32}, .constants = 1}},
      {"linear<2>(x, quantize(w))", [](S, In in) { return linear(in_mxfp8(in[0]), in_mxfp8(in[1]), 2); },
       [](auto c) { return run_on_blocks<float>(c, detail::BlockLinearOp<2, scaling, true, float>{}); },
       {.weight = 4, .types = {DType::f32}, .constants = 0b10,
        .unrounded = [](S, In in) { return linear(in[0], in_mxfp8(in[1]), 2); }, .tolerance = 1e-5}},
      // These two have no row, so the generator draws them itself.
      {"reshape", reshaped, [](auto c) { return call_reshape(c); }, {.types = moved}},
      {"redistribute", reshaped, [](auto c) { return call_redistribute(c); }, {.weight = 16, .types = moved, .is_ever_refused = false}},
  };
  // clang-format on
}

inline const std::vector<Entry>& entries() {
  static const std::vector<Entry> list = make_entries();
  return list;
}

inline const Entry& entry_named(const std::string& name) {
  for (const Entry& entry : entries()) {
    if (entry.name == name) return entry;
  }
  throw std::runtime_error("no entry is named " + name);
}

inline bool has_row(const Entry& entry) { return entry.name != "reshape" && entry.name != "redistribute"; }

}  // namespace property
