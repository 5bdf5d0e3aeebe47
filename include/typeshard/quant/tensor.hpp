// The typed handle of a quantised weight, and how it moves.
#pragma once

#include <optional>
#include <string>

#include "typeshard/nn/weight.hpp"
#include "typeshard/quant/move.hpp"
#include "typeshard/runtime/print.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

/// In place of a layer's element type: its weights are `QuantizedTensor`s, and its biases are float.
struct Quantized {};

template <detail::AnyShape S, detail::AnyMesh M, class... P>
class QuantizedTensor;

namespace detail {

template <class X>
concept AnyQuantized = Traits<X>::is_packed;

// The quantised tensor that stands for a tensor type.
template <class X>
struct QuantizedLike;
template <class T, class S, class M, class... P>
struct QuantizedLike<Tensor<T, S, M, P...>> {
  using type = QuantizedTensor<S, M, P...>;
};

template <AnyMesh M, class Inferred, bool = Inferred::ok>
struct BuildPacked : QuantizedLike<typename Build<bf16, M, Inferred>::type> {};
template <AnyMesh M, class Inferred>
struct BuildPacked<M, Inferred, false> : QuantizedLike<RefusedTensor<bf16, M>> {};

namespace rules {

// Of what is about to be rounded.
constexpr InferResult unrounded(const InferResult& x) {
  const Mask partial = partial_axes(x.layout);
  return !x.ok() || partial == 0 ? x : refuse_placement(rule::partial_blocks, x.layout, first_of(partial));
}

}  // namespace rules

// It has no `element`, so the operations on ordinary tensors do not take it.
template <class S, class M, class... P>
struct Traits<QuantizedTensor<S, M, P...>> {
  using mesh = M;
  using decoded = Tensor<bf16, S, M, P...>;
  static constexpr bool is_packed = true;
  static constexpr InferResult outcome = rules::unrounded(Traits<decoded>::outcome);
  static constexpr const Layout& declared = outcome.layout;
  static constexpr bool is_refused = !outcome.ok();

  static constexpr auto zeros = quant::zeros;
};

template <>
struct WeightTraits<Quantized> {
  using element = float;
  template <AnyTensor W>
  using type = typename QuantizedLike<W>::type;
};

namespace quant {

// As in Q4_K[...], or Q4_K+Q6_K[...] if its rows differ.
TYPESHARD_COLD inline std::string describe(const TensorImpl& x) {
  std::string names;
  for (const Format* format : formats) {
    if (std::ranges::count(piece_of(x).sections, format, &Section::format) > 0)
      append(names, {names.empty() ? "" : "+", format->name});
  }
  if (piece_of(x).missing_rows > 0) append(names, {names.empty() ? "" : "+", "unloaded"});
  const std::string layout = detail::describe(x.layout, x.mesh.names());
  return join({names, layout.substr(layout.find('[')), ", ",
               describe_holding(*unallocated(x.mesh, x.layout, own_box(x.mesh, x.layout)))});
}

inline std::optional<QuantType> type_of(const Piece& piece) {
  if (piece.sections.empty() || piece.missing_rows > 0) return {};
  const Format* format = piece.sections[0].format;
  if (std::ranges::count(piece.sections, format, &Section::format) != std::ssize(piece.sections)) return {};
  return static_cast<QuantType>(std::ranges::find(formats, format) - formats);
}

}  // namespace quant
}  // namespace detail

namespace op {

/// Those of `Op`, for a redistribution of a `QuantizedTensor`.
template <class Op>
struct keeping_format {
  template <AnyQuantized Q>
  static constexpr InferResult infer() {
    if (Traits<Q>::is_refused) return Status{already_refused};
    return rules::unrounded(Op::template infer<typename Traits<Q>::decoded>());
  }
  template <AnyMesh M, AnyQuantized Q>
  static constexpr InferResult infer() {
    if (Traits<Q>::is_refused) return Status{already_refused};
    return rules::unrounded(Op::template infer<M, typename Traits<Q>::decoded>());
  }
};

}  // namespace op

/// A weight of global shape `S` in a `QuantType`, which is a run-time value. It is Shard or Replicate, and may be split
/// anywhere, even inside a block. It is frozen, and copies share their storage.
template <detail::AnyShape S, detail::AnyMesh M, class... P>
class QuantizedTensor : public detail::base::Handle {
  using Checked = decltype(detail::Explain<op::declare<P...>, M, detail::Traits<QuantizedTensor>>::type::raise());

 public:
  using shape_type = S;
  using mesh_type = M;
  using device_type = typename M::device_type;

  /// An empty handle. Using it throws.
  QuantizedTensor() = default;
  explicit QuantizedTensor(detail::Array&& array) : Handle(array.release()) {}

  /// Extents convert as a `Tensor`'s do.
  template <detail::AnyQuantized Q, class From = typename detail::Traits<Q>::decoded,
            class To = typename detail::Traits<QuantizedTensor>::decoded>
    requires detail::ConvertsTo<From, To>
  explicit(detail::converts_explicitly<From, To>) QuantizedTensor(const Q& other, detail::SourceLocation where = {})
      : Handle(detail::converted(array_of(other), detail::declared_extents<S>, {"a conversion of tensors", where})
                   .release()) {}

  M mesh(detail::SourceLocation where = {}) const { return M(described(array_of(*this), {"mesh()", where}).mesh); }

  S shape(detail::SourceLocation where = {}) const {
    return S(described(array_of(*this), {"shape()", where}).layout.extent, detail::Unchecked{});
  }

  /// Empty if some of it has not been loaded, or if its parts have several.
  std::optional<QuantType> type(detail::SourceLocation where = {}) const {
    return type_of(detail::quant::piece_of(described(array_of(*this), {"type()", where})));
  }

  /// What this rank's piece occupies.
  Index local_bytes(detail::SourceLocation where = {}) const {
    return detail::quant::piece_of(described(array_of(*this), {"local_bytes()", where})).bytes();
  }

  // There is nothing to train.
  void parameters(auto& /*list*/) const {}
};

// Compilers quote these lines.
// clang-format off
template <detail::AnyQuantized Q> void to_vector(const Q&) = delete;  // typeshard: use to_vector(dequantize(q))
template <class A, detail::AnyQuantized Q> void matmul(const A&, const Q&) = delete;  // typeshard: use linear(x, q), or dequantize(q)
template <class A, class B> requires(detail::AnyQuantized<A> || detail::AnyQuantized<B>) void operator+(const A&, const B&) = delete;  // typeshard: dequantize(q) first
template <class A, class B> requires(detail::AnyQuantized<A> || detail::AnyQuantized<B>) void operator*(const A&, const B&) = delete;  // typeshard: dequantize(q) first
// clang-format on

/// The format, the layout, and which part this rank holds. For the values, print `dequantize(q)`. No communication.
template <detail::AnyQuantized Q>
std::string to_string(const Q& q, detail::SourceLocation where = {}) {
  return detail::quant::describe(described(array_of(q), {"to_string", where}));
}

template <class Chars, detail::AnyQuantized Q>
std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const Q& q) {
  return out << to_string(q);
}

/// As for a `Tensor`. One collective, in which a rank receives each group of 32 values that it needs and lacks.
template <class... P, detail::AnyQuantized Q>
auto redistribute(const Q& x, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::keeping_format<op::redistribute<P...>>, Q>;
  using Result = typename detail::BuildPacked<typename Q::mesh_type, Inferred>::type;
  if constexpr (Inferred::ok) {
    return Result(detail::quant::redistribute(array_of(x), nullptr, detail::packed<Inferred>, {"redistribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return Result();
  }
}

/// The same, onto another view of the launch's ranks.
template <class... P, detail::AnyQuantized Q, detail::AnyMesh M>
auto redistribute(const Q& x, const M& mesh, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::keeping_format<op::redistribute<P...>>, M, Q>;
  using Result = typename detail::BuildPacked<M, Inferred>::type;
  if constexpr (Inferred::ok) {
    return Result(detail::quant::redistribute(array_of(x), &device_mesh_of(mesh), detail::packed<Inferred>,
                                              {"redistribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return Result();
  }
}

}  // namespace typeshard
