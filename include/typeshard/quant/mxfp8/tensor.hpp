// The typed handle of a tensor that is stored as MXFP8, and how it moves.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "typeshard/quant/mxfp8/array.hpp"
#include "typeshard/tensor/local_tensor.hpp"
#include "typeshard/tensor/redistribute.hpp"

namespace typeshard {

template <detail::AnyShape S, detail::MeshOrAlone M, class... P>
class Mxfp8Tensor;

/// The encodings of a quantised tensor, row-major: `float8_e4m3fn` and `float8_e8m0fnu` to PyTorch.
struct Mxfp8Bytes {
  std::vector<std::uint8_t> values;
  std::vector<std::uint8_t> scales;

  friend bool operator==(const Mxfp8Bytes&, const Mxfp8Bytes&) = default;
};

namespace detail {

template <class X>
inline constexpr bool is_mxfp8 = false;
template <class S, class M, class... P>
inline constexpr bool is_mxfp8<Mxfp8Tensor<S, M, P...>> = true;

template <class X>
concept AnyMxfp8 = is_mxfp8<X>;

// The ordinary tensor type that a quantised one stands for, and the way back.
template <class S, class M, class... P>
struct DecodedType {
  using type = Tensor<bf16, S, M, P...>;
};
template <class S, class D>
struct DecodedType<S, Alone<D>> {
  using type = LocalTensor<bf16, S, D>;
};

template <class X>
struct EncodedType;
template <class T, class S, class M, class... P>
struct EncodedType<Tensor<T, S, M, P...>> {
  using type = Mxfp8Tensor<S, M, P...>;
};
template <class T, class S, class D>
struct EncodedType<LocalTensor<T, S, D>> {
  using type = Mxfp8Tensor<S, Alone<D>>;
};

template <MeshOrAlone M, class Source>
using BuildQuantized = typename EncodedType<typename Build<bf16, M, Source>::type>::type;

template <MeshOrAlone M>
using RefusedQuantized = Mxfp8Tensor<Shape<>, M, Refused>;

constexpr InferResult as_quantized(const InferResult& x) { return x.ok() ? rules::quantize(x.layout) : x; }

// It has no `element`, so the operations on ordinary tensors do not take it.
template <class S, class M, class... P>
struct Traits<Mxfp8Tensor<S, M, P...>> {
  using mesh = M;
  using decoded = typename DecodedType<S, M, P...>::type;
  static constexpr InferResult outcome = as_quantized(Traits<decoded>::outcome);
  static constexpr const Layout& declared = outcome.layout;
  static constexpr bool is_refused = !outcome.ok();
};

namespace mx {

// Reads this rank's piece on the host.
class HostBlocks {
 public:
  explicit HostBlocks(const TensorImpl& x) : groups_(std::ssize(quant::piece_of(x).groups)) {
    if (blocks_in(x.box) > 0) section_.emplace(x.rank(), quant::piece_of(x).sections[0]);
  }

  // Zeros in a dry run.
  TYPESHARD_COLD Mxfp8Bytes bytes(Index first, Index count) const {
    Mxfp8Bytes all{std::vector<std::uint8_t>(to_size(count * block_values)), std::vector<std::uint8_t>(to_size(count))};
    quant::Group group{};
    for (Index b = 0; b < count && section_->has_data(); ++b) {
      section_->get((first + b) / groups_, (first + b) % groups_, group);
      std::memcpy(&all.values[to_size(b * block_values)], group.words, block_values);
      all.scales[to_size(b)] = group.own[0];
    }
    return all;
  }

 private:
  Index groups_;
  std::optional<quant::HostSection> section_;
};

}  // namespace mx
}  // namespace detail

namespace op {

struct quantize;

/// Those of `Op`: a redistribution or a load of a quantised tensor, or a product or a layer in an `Mxfp8` precision.
template <class Op, class Precision = void>
struct quantized;

template <class... P>
struct quantized<op::redistribute<P...>> {
  template <AnyMxfp8 Q>
  static constexpr InferResult infer() {
    if (Traits<Q>::is_refused) return Status{already_refused};
    return as_quantized(op::redistribute<P...>::template infer<typename Traits<Q>::decoded>());
  }
  template <AnyMesh M, AnyMxfp8 Q>
  static constexpr InferResult infer() {
    if (Traits<Q>::is_refused) return Status{already_refused};
    return as_quantized(op::redistribute<P...>::template infer<M, typename Traits<Q>::decoded>());
  }
};

}  // namespace op

/// A tensor of shape [..., blocks, 32] as E4M3 values with one E8M0 scale for each block: 8.25 bits a value. It is
/// Shard or Replicate, and its last dimension is never split. It cannot be written, and copies share their storage.
template <detail::AnyShape S, detail::MeshOrAlone M, class... P>
class Mxfp8Tensor : public detail::base::Handle {
  using Checked = decltype(detail::Explain<op::quantize, M, detail::Traits<Mxfp8Tensor>>::type::raise());

 public:
  using shape_type = S;
  using mesh_type = M;
  using device_type = typename M::device_type;

  /// An empty handle. Using it throws.
  Mxfp8Tensor() = default;
  explicit Mxfp8Tensor(detail::Array&& array) : Handle(array.release()) {}
  explicit Mxfp8Tensor(detail::Released array) : Handle(array.node) {}

  /// Extents convert as a `Tensor`'s do.
  template <detail::AnyMxfp8 Q, class From = typename detail::Traits<Q>::decoded,
            class To = typename detail::Traits<Mxfp8Tensor>::decoded>
    requires detail::ConvertsTo<From, To>
  explicit(detail::converts_explicitly<From, To>) Mxfp8Tensor(const Q& other, detail::SourceLocation where = {})
      : Handle(detail::converted(array_of(other), detail::declared_extents<S>, {"a conversion of tensors", where})
                   .release()) {}

  M mesh(detail::SourceLocation where = {}) const
    requires detail::AnyMesh<M>
  {
    return M(described(array_of(*this), {"mesh()", where}).mesh);
  }

  S shape(detail::SourceLocation where = {}) const {
    return S(described(array_of(*this), {"shape()", where}).layout.extent, detail::Unchecked{});
  }

  /// 33 for each block of this rank's piece.
  Index local_bytes(detail::SourceLocation where = {}) const {
    return detail::mx::blocks_in(described(array_of(*this), {"local_bytes()", where}).box) * detail::mx::block_bytes;
  }
};

/// A quantised tensor that one rank owns, as `LocalTensor` is.
template <detail::AnyShape S, detail::Device D = Cpu>
using LocalMxfp8Tensor = Mxfp8Tensor<S, detail::Alone<D>>;

/// The layout, and which part this rank holds. For the values, print `dequantize<float>(q)`. No communication.
template <detail::AnyMxfp8 Q>
std::string to_string(const Q& q, detail::SourceLocation where = {}) {
  const detail::TensorImpl& node = described(array_of(q), {"to_string", where});
  const std::string layout = describe(node.layout, node.mesh.names());
  return "mxfp8" + layout.substr(layout.find('[')) + ", " +
         describe_holding(*unallocated(node.mesh, node.layout, own_box(node.mesh, node.layout)));
}

template <class Chars, detail::AnyMxfp8 Q>
std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const Q& q) {
  return out << to_string(q);
}

/// As for a `Tensor`. One collective, in which a rank receives 33 bytes for each block that it needs and lacks.
template <class... P, detail::AnyMxfp8 Q>
auto redistribute(const Q& x, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::quantized<op::redistribute<P...>>, Q>;
  using M = typename Q::mesh_type;
  if constexpr (Inferred::ok) {
    return detail::BuildQuantized<M, Inferred>(
        detail::quant::redistribute(array_of(x), nullptr, detail::packed<Inferred>, {"redistribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedQuantized<M>();
  }
}

/// The same, onto another view of the launch's ranks.
template <class... P, detail::AnyMxfp8 Q, detail::AnyMesh M>
auto redistribute(const Q& x, const M& mesh, detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::quantized<op::redistribute<P...>>, M, Q>;
  if constexpr (Inferred::ok) {
    return detail::BuildQuantized<M, Inferred>(detail::quant::redistribute(
        array_of(x), &device_mesh_of(mesh), detail::packed<Inferred>, {"redistribute", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedQuantized<M>();
  }
}

/// This rank's piece. No communication, and no copy.
template <detail::AnyMxfp8 Q>
  requires detail::AnyMesh<typename Q::mesh_type>
auto to_local(const Q& x, detail::SourceLocation where = {}) {
  const detail::TensorImpl& node = usable(array_of(x), {"to_local", where});
  const detail::Layout layout = local_layout(node.layout.dtype, node.box);
  return LocalMxfp8Tensor<typename detail::BuildLocalShape<detail::Traits<Q>>::type, typename Q::device_type>(
      detail::mx::reshaped<typename Q::device_type>(array_of(x), node.rank().alone(), layout,
                                                    detail::quant::piece_of(node).inputs, {"to_local", where}));
}

/// The whole tensor's bytes, on every rank. Collective.
template <detail::AnyMxfp8 Q>
Mxfp8Bytes to_bytes(const Q& x, detail::SourceLocation where = {}) {
  const detail::Array whole = detail::quant::redistribute(array_of(x), nullptr, {}, {"to_bytes", where});
  return detail::mx::HostBlocks(*whole).bytes(0, detail::mx::blocks_in(whole->box));
}

}  // namespace typeshard
