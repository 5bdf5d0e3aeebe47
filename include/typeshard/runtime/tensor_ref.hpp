// What an operation's `forward` and `backward` get for each of their tensors.
#pragma once

#include <type_traits>

#include "typeshard/runtime/array.hpp"

namespace typeshard {

/// A view of this rank's piece of a tensor, dense and row-major, which lasts until the `forward` or `backward` that got
/// it returns. A negative dimension counts from the last. An output gets its memory when that is first asked for.
template <class T>
class TensorRef {
 public:
  TensorRef(const detail::Array& array, const detail::CallSite& site) : array_(&array), site_(&site) {}

  /// False for a gradient that is not needed, which the primitives then skip.
  explicit operator bool() const { return static_cast<bool>(*array_); }

  /// In the device's memory. Null for a gradient that is not needed.
  T* data() const { return *array_ ? array_of(*this)->template as<T>() : nullptr; }

  Index numel() const { return *array_ ? (*array_)->box.count : 0; }
  int dims() const { return *array_ ? (*array_)->box.dims : 0; }
  Index extent(int dim) const { return (*array_)->box.extent[checked(dim)]; }
  /// The global index of the piece's first element.
  Index offset(int dim) const { return (*array_)->box.offset[checked(dim)]; }
  Index global_extent(int dim) const { return (*array_)->layout.extent[checked(dim)]; }

  // The library's operations read the layout and the box through these, which allocate nothing.
  detail::TensorImpl* operator->() const { return array_->get(); }
  detail::TensorImpl& operator*() const { return **array_; }

 private:
  friend const detail::Array& array_of(const TensorRef& x) {
    if (!std::is_const_v<T> && *x.array_ && !(*x.array_)->storage) materialize(**x.array_, *x.site_);
    return *x.array_;
  }

  int checked(int dim) const {
    if (dim < -dims() || dim >= dims())
      detail::fail(*site_, {"a tensor of ", dims(), " dimensions has no dimension ", dim});
    return dim < 0 ? dim + dims() : dim;
  }

  const detail::Array* array_;
  const detail::CallSite* site_;
};

namespace detail {

template <class T>
using In = const TensorRef<const T>&;
template <class T>
using Out = const TensorRef<T>&;

}  // namespace detail
}  // namespace typeshard
