// View: non-owning row-major memory, with its shape and device in its type.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "typeshard/core/device.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/core/ref.hpp"
#include "typeshard/layout/shape.hpp"

namespace typeshard {
namespace detail {

[[noreturn]] TYPESHARD_COLD inline void fail_outside_view(Index index, Index extent, bool is_local) {
  fail({"an index is outside a view",
        is_local ? "; a piece is indexed from 0 to its own local extent, not by global indices" : "", ": index ", index,
        ", extent ", extent});
}

// Keeps a tensor's memory alive for the views of it.
struct ViewedMemory : Erased {
  bool is_stale = false;
};

[[noreturn]] TYPESHARD_COLD inline void fail_as_stale_view() {
  fail(
      {"a view is stale: its tensor has been written since, and had to leave memory that other tensors share; call "
       "local() again"});
}

// A shared helper, so that wrong indices on both a kernel's result and its operand give a single compile error.
template <int Given, int Dimensions>
auto refuse_indices() {
  static_assert(
      Given == Dimensions,
      "typeshard: v(i, j, ...) takes one index for each dimension; write v[i] for the i-th element in memory");
}

}  // namespace detail

/// `View{pointer, shape}`: a whole tensor if `S` is a `Shape`, one rank's piece if it is a `LocalShape`.
/// Only a view of host memory can be indexed or iterated; an index outside it throws, unless NDEBUG is defined.
template <class T, detail::AnyShape S, detail::Device D = Cpu>
  requires std::is_trivially_copyable_v<T>
class View {
  static constexpr bool on_host = std::same_as<D, Cpu>;

 public:
  using element_type = T;
  using value_type = std::remove_const_t<T>;
  using shape_type = S;
  using device_type = D;

  constexpr View(T* data, const S& shape) : data_(data), shape_(shape) {}
  View(T* data, const S& shape, detail::Ref<detail::ViewedMemory> memory)
      : data_(data), shape_(shape), memory_(std::move(memory)) {}

  /// Adds const, or makes static extents dyn.
  template <class U, std::convertible_to<S> Other>
    requires(std::same_as<U, T> || std::same_as<const U, T>)
  constexpr View(const View<U, Other, D>& other)
      : data_(other.data()), shape_(other.shape()), memory_(memory_of(other)) {}

  constexpr T* data() const {
    if (memory_ && memory_->is_stale) detail::fail_as_stale_view();
    return data_;
  }
  constexpr Index size() const { return shape_.size(); }
  constexpr S shape() const { return shape_; }
  template <int Dim>
  constexpr auto extent() const {
    return shape_.template extent<Dim>();
  }

  constexpr T* begin() const
    requires on_host
  {
    return data();
  }
  constexpr T* end() const
    requires on_host
  {
    return data_ + size();
  }
  /// Indexes by position in memory.
  template <std::integral Int>
  constexpr T& operator[](Int position) const
    requires on_host
  {
    return data()[checked(static_cast<Index>(position), size())];
  }
  /// Takes one index for each dimension, counted from the view's own first element.
  template <std::integral... Int>
  constexpr T& operator()(Int... indices) const
    requires(on_host && sizeof...(Int) == S::dims)
  {
    Index position = 0;
    [[maybe_unused]] int d = 0;
    [[maybe_unused]] const Index* extents = extents_of(shape_).at;
    ((position = position * extents[d] + checked(static_cast<Index>(indices), extents[d]), ++d), ...);
    return data()[position];
  }
  template <std::integral... Int>
  auto& operator()(Int... /*indices*/) const
    requires(on_host && sizeof...(Int) != S::dims)
  {
    detail::refuse_indices<sizeof...(Int), S::dims>();
    return *data_;
  }

 private:
  friend constexpr const detail::Ref<detail::ViewedMemory>& memory_of(const View& view) { return view.memory_; }

  static constexpr Index checked(Index index, [[maybe_unused]] Index extent) {
#ifndef NDEBUG
    if (index < 0 || index >= extent) detail::fail_outside_view(index, extent, S::is_local);
#endif
    return index;
  }

  T* data_;
  S shape_;
  // Null unless this is a view of a tensor.
  detail::Ref<detail::ViewedMemory> memory_;
};

template <class T, class S>
View(T*, S) -> View<T, S>;

namespace detail {

template <class V>
concept AnyView = std::same_as<V, View<typename V::element_type, typename V::shape_type, typename V::device_type>> &&
                  Element<typename V::value_type>;

}  // namespace detail
}  // namespace typeshard
