// Borrowed row-major memory, with its shape and its device in its type.
#pragma once

#include <concepts>
#include <type_traits>

#include "typeshard/core/device.hpp"
#include "typeshard/core/element.hpp"
#include "typeshard/layout/shape.hpp"

namespace typeshard {

/// `View{pointer, shape}`: a whole tensor if `S` is a `Shape`, one rank's piece if it is a `LocalShape`.
/// Only a view of host memory can be indexed or iterated; indices are not checked.
template <class T, detail::AnyShape S, detail::Device D = Cpu>
  requires Element<std::remove_const_t<T>>
class View {
  static constexpr bool on_host = std::same_as<D, Cpu>;

 public:
  using element_type = T;
  using value_type = std::remove_const_t<T>;
  using shape_type = S;
  using device_type = D;

  constexpr View(T* data, const S& shape) : data_(data), shape_(shape) {}

  /// Adds const, or forgets static extents.
  template <class U, std::convertible_to<S> Other>
    requires(std::same_as<U, T> || std::same_as<const U, T>)
  constexpr View(const View<U, Other, D>& other) : data_(other.data()), shape_(other.shape()) {}

  constexpr T* data() const { return data_; }
  constexpr Index size() const { return shape_.size(); }
  constexpr S shape() const { return shape_; }
  template <int I>
  constexpr auto extent() const {
    return shape_.template extent<I>();
  }

  constexpr T* begin() const
    requires on_host
  {
    return data_;
  }
  constexpr T* end() const
    requires on_host
  {
    return data_ + size();
  }
  /// By position in memory.
  template <std::integral I>
  constexpr T& operator[](I position) const
    requires on_host
  {
    return data_[position];
  }
  /// By one index for each dimension, counted from the view's own first element.
  template <std::integral... I>
  constexpr T& operator()(I... indices) const
    requires(on_host && sizeof...(I) == S::dims)
  {
    Index position = 0;
    [[maybe_unused]] int d = 0;
    ((position = position * shape_.extents().at[d++] + static_cast<Index>(indices)), ...);
    return data_[position];
  }

 private:
  T* data_;
  S shape_;
};

template <class T, class S>
View(T*, S) -> View<T, S>;

namespace detail {

template <class V>
concept AnyView = std::same_as<V, View<typename V::element_type, typename V::shape_type, typename V::device_type>>;

}  // namespace detail
}  // namespace typeshard
