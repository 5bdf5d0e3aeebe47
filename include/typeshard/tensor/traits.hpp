// Reads mesh and tensor types into the values that the rules take, and builds types from the values that they return.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "typeshard/core/device.hpp"
#include "typeshard/layout/placement.hpp"
#include "typeshard/layout/shape.hpp"
#include "typeshard/runtime/device_mesh.hpp"
#include "typeshard/sharding/placements.hpp"

namespace typeshard {

template <class D, detail::AnyAxis... Axes>
class Mesh;

namespace detail {

// Stands for the mesh of a LocalTensor, which has no axes.
template <Device D>
struct Alone {
  using device_type = D;
};

template <class M>
struct MeshTraits {};

template <class D>
struct MeshTraits<Alone<D>> {
  static constexpr Grid grid{};
  static constexpr Status status{};
};

template <AnyAxis... Axes>
constexpr Grid make_grid() {
  Grid grid;
  if constexpr (sizeof...(Axes) <= max_axes) {
    int& a = grid.layout.axes;
    ((grid.layout.size[a] = Axes::size, grid.names.at[a++] = Axes::name), ...);
  }
  return grid;
}

constexpr Status check_grid(const Grid& grid, int axes) {
  if (axes < 1 || axes > max_axes) return {rule::axis_count, {{Label::given, axes}}};
  for (int a = 0; a < axes; ++a) {
    for (int b = 0; b < a; ++b) {
      if (rules::same_text(grid.names.at[a], grid.names.at[b])) return {rule::axis_twice, {{Label::axis, a}}};
    }
  }
  return rules::mesh_sizes(grid.layout, grid.layout.size, axes, false);
}

template <std::size_t N, class First, class... Rest>
struct Nth : Nth<N - 1, Rest...> {};
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
  using type = First;
};

template <class D, class... Axes>
struct MeshTraits<Mesh<D, Axes...>> {
  static constexpr Grid grid = make_grid<Axes...>();
  static constexpr Status status = Device<D> ? check_grid(grid, sizeof...(Axes)) : Status{rule::mesh_device};

  template <Index N>
  using axis = typename Nth<to_size(N), Axes..., void>::type;

  template <class A>
  static constexpr int index_of() {
    [[maybe_unused]] int index = 0;
    return ((std::same_as<A, Axes> || (++index, false)) || ...) ? index : rules::Listed::not_in_mesh;
  }
};

template <class M>
concept MeshOrAlone = requires { MeshTraits<M>::grid; };

template <class M>
inline constexpr bool is_mesh = false;
template <class D, class... Axes>
inline constexpr bool is_mesh<Mesh<D, Axes...>> = true;

template <class M>
concept AnyMesh = is_mesh<M>;

// The placement of the result of a refused operation, which every later one accepts in silence.
struct Refused {};

}  // namespace detail

template <Element T, detail::AnyShape S, detail::MeshOrAlone M, class... P>
class Tensor;

template <Element T, detail::AnyShape S, detail::Device D>
class LocalTensor;

namespace detail {

template <AnyMesh M, class P>
constexpr rules::Listed listed() {
  if constexpr (!AnyPlacement<P>) {
    return {rules::Listed::not_a_placement, {}};
  } else if constexpr (BarePlacement<P>) {
    return {rules::Listed::by_position, Spelling<P>::value};
  } else {
    return {MeshTraits<M>::template index_of<typename Spelling<P>::axis>(), Spelling<P>::value};
  }
}

// The layout that a list of placements gives to a shape. Axes that a list of names leaves out are replicated.
template <MeshOrAlone M, class... P>
constexpr InferResult declare(DType dtype, const Extents& shape, bool is_local) {
  if constexpr ((std::same_as<P, Refused> || ...) || !MeshTraits<M>::status.ok()) {
    return Status{already_refused};
  } else {
    if (shape.is_refused) return Status{already_refused};
    if (is_local) return Status{rule::local_for_global};
    return rules::place(with_shape(MeshTraits<M>::grid.layout, dtype, shape), {listed<M, P>()...});
  }
}

// What an argument's type says. For anything but a tensor, that is just the type.
template <class A>
struct Traits {
  using mesh = void;
  static constexpr std::type_identity<A> declared{};
  static constexpr bool is_refused = false;
};

template <class D, class... Axes>
struct Traits<Mesh<D, Axes...>> {
  using mesh = Mesh<D, Axes...>;
};

template <class T, class S, class M, class... P>
struct Traits<Tensor<T, S, M, P...>> {
  using element = T;
  using mesh = M;
  static constexpr InferResult outcome = declare<M, P...>(dtype_of<T>, declared_extents<S>, S::is_local);
  static constexpr const Layout& declared = outcome.layout;
  static constexpr bool is_refused = !outcome.ok();
};

template <class T, class S, class D>
struct Traits<LocalTensor<T, S, D>> {
  using element = T;
  using mesh = Alone<D>;
  static constexpr InferResult outcome = S::is_local
                                             ? InferResult(with_shape(Layout{}, dtype_of<T>, declared_extents<S>))
                                             : InferResult(Status{rule::global_for_local});
  static constexpr const Layout& declared = outcome.layout;
  static constexpr bool is_refused = !outcome.ok();
};

template <class X>
concept AnyTensor = requires { typename Traits<X>::element; };

template <class X>
concept MeshTensor = AnyTensor<X> && (AnyMesh<typename Traits<X>::mesh> || Traits<X>::is_refused);

template <class X>
concept TensorOrScalar = AnyTensor<X> || Scalar<X>;

// The tensor type on mesh M of `Source::outcome.layout`.
template <class T, class M, class Source, class Dims = std::make_index_sequence<to_size(Source::outcome.layout.dims)>,
          class Axes = std::make_index_sequence<to_size(Source::outcome.layout.axes)>>
struct Build;

template <class T, class M, class Source, std::size_t... D, std::size_t... A>
struct Build<T, M, Source, std::index_sequence<D...>, std::index_sequence<A...>> {
  using type = Tensor<T, Shape<Source::outcome.layout.extent[D]...>, M,
                      typename Decoded<encode_placement(Source::outcome.layout, A)>::type...>;
};

template <class T, class Device, class Source, std::size_t... D>
struct Build<T, Alone<Device>, Source, std::index_sequence<D...>, std::index_sequence<>> {
  using type = LocalTensor<T, LocalShape<Source::outcome.layout.extent[D]...>, Device>;
};

template <class Source, class Dims = std::make_index_sequence<to_size(Source::outcome.layout.dims)>>
struct BuildLocalShape;

template <class Source, std::size_t... D>
struct BuildLocalShape<Source, std::index_sequence<D...>> {
  using type = LocalShape<common_local_extent(Source::outcome.layout, D)...>;
};

template <DType Type>
using ElementOf =
    typename Nth<static_cast<std::size_t>(is_number(Type) ? Type : DType::opaque), float, double, bf16, f16,
                 std::int32_t, std::int64_t, std::uint32_t, std::uint64_t, std::int8_t, std::int16_t, std::uint8_t,
                 std::uint16_t, bool, Complex<float>, Complex<double>, Opaque<to_size(size_of(Type))>>::type;

// Several types can have one DType, so a result keeps its operand's where it can.
template <DType Type, Element Preferred>
using ElementLike = std::conditional_t<Type == dtype_of<Preferred>, Preferred, ElementOf<Type>>;

}  // namespace detail
}  // namespace typeshard
