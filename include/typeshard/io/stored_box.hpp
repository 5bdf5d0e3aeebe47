// Reads one box of a stored tensor, and no other bytes, into dense memory of the caller's element type.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/stored_tensor.hpp"

namespace typeshard::detail {

// Whether `logical` is `stored` with each dimension kept or split into consecutive ones. Products must not overflow.
inline bool splits_stored_shape(std::span<const Index> logical, std::span<const Index> stored) {
  if (stored.empty()) return logical.empty();
  Index product = 1;
  for (std::size_t taken = 1; taken <= logical.size(); ++taken) {
    product *= logical[taken - 1];
    if (product == stored.front() && splits_stored_shape(logical.subspan(taken), stored.subspan(1))) return true;
  }
  return false;
}

// Describes a box of a stored tensor as maximal contiguous runs of elements, all of one length.
class StoredRuns {
 public:
  StoredRuns(const StoredTensor& tensor, std::span<const Index> shape, std::span<const Index> offset,
             std::span<const Index> extent)
      : shape_(shape), offset_(offset), extent_(extent), outer_dims_(shape.size()) {
    if (!checked_element_count(shape) || !splits_stored_shape(shape, tensor.shape)) {
      throw_tensor_error(tensor.file, tensor.name,
                         "has shape " + list_text(tensor.shape) + "; expected " + list_text(shape));
    }
    bool inside = offset.size() == shape.size() && extent.size() == shape.size();
    for (std::size_t d = 0; inside && d < shape.size(); ++d) {
      inside = offset[d] >= 0 && extent[d] >= 0 && extent[d] <= shape[d] - offset[d];
    }
    if (!inside) {
      throw_tensor_error(
          tensor.file, tensor.name,
          "of shape " + list_text(shape) + " has no box of " + list_text(extent) + " at " + list_text(offset));
    }
    for (bool whole = true; whole && outer_dims_ > 0;) {
      --outer_dims_;
      length_ *= extent[outer_dims_];
      whole = extent[outer_dims_] == shape[outer_dims_];
    }
    count_ = length_ == 0 ? 0 : checked_element_count(extent.first(outer_dims_)).value_or(0);
  }

  Index count() const { return count_; }
  Index length() const { return length_; }

  // The index, in the whole tensor, of the run's first element.
  Index start(Index run) const {
    Index index = 0;
    Index stride = 1;
    for (std::size_t d = shape_.size(); d-- > 0; stride *= shape_[d]) {
      index += offset_[d] * stride;
      if (d >= outer_dims_) continue;
      index += run % extent_[d] * stride;
      run /= extent_[d];
    }
    return index;
  }

 private:
  std::span<const Index> shape_;
  std::span<const Index> offset_;
  std::span<const Index> extent_;
  std::size_t outer_dims_;
  Index length_ = 1;
  Index count_ = 0;
};

template <Scalar From, Element To>
void convert_stored(const StoredTensor& tensor, const char* bytes, Index count, To* out) {
  for (Index i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, bytes + to_size(i) * sizeof(From), sizeof(From));
    if constexpr (Integer<To>) {
      // Unary plus promotes the character types, which std::cmp_less rejects, to plain integers.
      if (std::cmp_less(value, +lowest<To>) || std::cmp_greater(value, +highest<To>)) {
        throw_tensor_error(tensor.file, tensor.name,
                           "holds " + std::to_string(value) + ", which does not fit " + name_of(dtype_of<To>));
      }
    }
    out[i] = convert<To>(value);
  }
}

template <Element To>
auto stored_converter(const StoredTensor& tensor) {
  const std::string_view stored = tensor.dtype.name;
  if constexpr (Floating<To>) {
    if (stored == "F32") return &convert_stored<float, To>;
    if (stored == "F64") return &convert_stored<double, To>;
    if (stored == "BF16") return &convert_stored<bf16, To>;
    if (stored == "F16") return &convert_stored<f16, To>;
  } else {
    if (stored == "I8") return &convert_stored<std::int8_t, To>;
    if (stored == "I16") return &convert_stored<std::int16_t, To>;
    if (stored == "I32") return &convert_stored<std::int32_t, To>;
    if (stored == "I64") return &convert_stored<std::int64_t, To>;
    if (stored == "U8") return &convert_stored<std::uint8_t, To>;
    if (stored == "U16") return &convert_stored<std::uint16_t, To>;
    if (stored == "U32") return &convert_stored<std::uint32_t, To>;
    if (stored == "U64") return &convert_stored<std::uint64_t, To>;
  }
  throw_tensor_error(tensor.file, tensor.name,
                     "is stored as " + std::string(stored) + ", which cannot be read as " + name_of(dtype_of<To>) +
                         (Floating<To> ? "; expected F16, BF16, F32 or F64" : "; expected an integer type"));
}

inline void require_unchanged(const InputFile& file, const StoredTensor& tensor) {
  if (file.version() == tensor.version) return;
  throw_tensor_error(tensor.file, tensor.name, "cannot be read: the file has changed since it was opened");
}

// Returns the number of bytes read.
template <Element T, class Runs>
Index read_stored_runs(const StoredTensor& tensor, const Runs& runs, T* out) {
  const auto convert_to_out = stored_converter<T>(tensor);
  // Opened for each read, so that hundreds of files on many ranks do not exhaust the process's descriptors.
  const InputFile file(tensor.file);
  require_unchanged(file, tensor);

  const Index element_bytes = tensor.dtype.bits / 8;
  const bool same_type = tensor.dtype.name == stored_type_of(dtype_of<T>).name;
  const Index chunk = same_type ? runs.length() : min(runs.length(), Index{1} << 15);
  std::vector<char> staging(same_type ? 0 : to_size(chunk * element_bytes));
  Index bytes_read = 0;
  for (Index run = 0; run < runs.count(); ++run) {
    for (Index done = 0; done < runs.length(); done += chunk) {
      const Index count = min(chunk, runs.length() - done);
      file.read(tensor.position + (runs.start(run) + done) * element_bytes, count * element_bytes,
                same_type ? static_cast<void*>(out) : staging.data());
      if (!same_type) convert_to_out(tensor, staging.data(), count, out);
      out += count;
      bytes_read += count * element_bytes;
    }
  }
  return bytes_read;
}

}  // namespace typeshard::detail
