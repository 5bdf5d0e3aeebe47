// Plays another library that gives its memory away through DLPack.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "typeshard/dlpack.hpp"

namespace support {

// Describes floats on the CPU, with null strides, until a test changes that.
template <class Managed = typeshard::detail::dlpack::Newest>
struct Producer {
  Producer(void* data, std::vector<std::int64_t> extents) : shape(std::move(extents)) {
    managed.dl_tensor = {data, {kDLCPU, 0}, static_cast<int>(shape.size()), {kDLFloat, 32, 1}, shape.data(), nullptr,
                         0};
    if constexpr (requires { managed.version; }) managed.version = {1, 0};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { ++static_cast<Producer*>(self->manager_ctx)->deletions; };
  }
  Producer(const Producer&) = delete;
  Producer& operator=(const Producer&) = delete;
  ~Producer() = default;

  void set_strides(std::vector<std::int64_t> given) {
    strides = std::move(given);
    tensor.strides = strides.data();
  }

  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  Managed managed{};
  DLTensor& tensor = managed.dl_tensor;
  int deletions = 0;
};

}  // namespace support
