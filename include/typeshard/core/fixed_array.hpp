// An owned array whose length is set once. Each std::vector type brings fifty functions into a program's build.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/core/error.hpp"

namespace typeshard::detail {

template <class T>
class FixedArray {
 public:
  explicit FixedArray(std::size_t size = 0) : data_(size == 0 ? nullptr : new T[size]()), size_(size) {}
  FixedArray(const FixedArray&) = delete;
  FixedArray& operator=(const FixedArray&) = delete;
  ~FixedArray() { delete[] data_; }

  // Keeps the elements, and adds default ones.
  TYPESHARD_COLD void grow_to(std::size_t size) {
    FixedArray larger(size);
    for (std::size_t i = 0; i < size_; ++i) larger.data_[i] = data_[i];
    std::swap(data_, larger.data_);
    size_ = size;
  }

  std::size_t size() const { return size_; }
  T* data() const { return data_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](std::size_t i) const { return data_[i]; }

 private:
  T* data_;
  std::size_t size_;
};

}  // namespace typeshard::detail
