// Reads one box of a stored tensor, and no other bytes, into dense memory of the caller's element type.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "typeshard/core/element.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/core/loops.hpp"
#include "typeshard/io/file.hpp"
#include "typeshard/io/stored_tensor.hpp"
#include "typeshard/layout/layout.hpp"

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

// Contiguous runs of a stored tensor's elements, all of one length.
struct StoredRuns {
  Index count;
  Index length;
  // The index, in the whole tensor, of a run's first element.
  std::function<Index(Index run)> start;
};

// The runs that `copy` reads. It writes a dense buffer.
inline StoredRuns runs_of(const Copy& copy) {
  const int outer = copy.dims - (has_dense_rows(copy) ? 1 : 0);
  return {product(copy.count, 0, outer), product(copy.count, outer, copy.dims),
          [copy, outer](Index run) { return Cursor<2>(copy, outer, run)[0]; }};
}

// The maximal runs of a box, which may have more dimensions than a Copy. The spans must outlive the result.
inline StoredRuns runs_of(const StoredTensor& tensor, std::span<const Index> shape, std::span<const Index> offset,
                          std::span<const Index> extent) {
  if (!checked_element_count(shape) || !splits_stored_shape(shape, tensor.shape)) throw_shape_error(tensor, shape);
  bool inside = offset.size() == shape.size() && extent.size() == shape.size();
  for (std::size_t d = 0; inside && d < shape.size(); ++d) {
    inside = offset[d] >= 0 && extent[d] >= 0 && extent[d] <= shape[d] - offset[d];
  }
  if (!inside) {
    throw_tensor_error(
        tensor.file, tensor.name,
        "of shape " + list_text(shape) + " has no box of " + list_text(extent) + " at " + list_text(offset));
  }
  std::size_t outer = shape.size();
  Index length = 1;
  for (bool whole = true; whole && outer > 0; whole = extent[outer] == shape[outer]) length *= extent[--outer];
  const auto start = [=](Index run) {
    Index index = 0;
    Index stride = 1;
    for (std::size_t d = shape.size(); d-- > 0; stride *= shape[d]) {
      index += offset[d] * stride;
      if (d >= outer) continue;
      index += run % extent[d] * stride;
      run /= extent[d];
    }
    return index;
  };
  return {length == 0 ? 0 : checked_element_count(extent.first(outer)).value_or(0), length, start};
}

template <ScalarOrComplex From, Element To>
void convert_stored(const StoredTensor& tensor, const char* bytes, Index count, To* out) {
  for (Index i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, bytes + to_size(i) * sizeof(From), sizeof(From));
    if constexpr (Integral<To>) {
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
  } else if constexpr (AnyComplex<To>) {
    if (stored == "C64") return &convert_stored<Complex<float>, To>;
  } else if constexpr (std::same_as<To, bool>) {
    if (stored == "BOOL") return &convert_stored<std::uint8_t, To>;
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
  const char* expected = Floating<To> ? "F16, BF16, F32 or F64" : (AnyComplex<To> ? "C64" : "an integer type");
  throw_tensor_error(tensor.file, tensor.name,
                     "is stored as " + std::string(stored) + ", which cannot be read as " + name_of(dtype_of<To>) +
                         "; expected " + (std::same_as<To, bool> ? "BOOL" : expected));
}

inline void require_unchanged(const InputFile& file, const StoredTensor& tensor) {
  if (file.version() == tensor.version) return;
  throw_tensor_error(tensor.file, tensor.name, "cannot be read: the file has changed since it was opened");
}

template <Element T>
void read_stored_runs(const StoredTensor& tensor, const StoredRuns& runs, T* out) {
  const auto convert_to_out = stored_converter<T>(tensor);
  // Opened for each read, so that hundreds of files on many ranks do not exhaust the process's descriptors.
  const InputFile file(tensor.file);
  require_unchanged(file, tensor);

  const Index element_bytes = tensor.dtype.bits / 8;
  // A byte that is neither 0 nor 1 must not become a bool.
  const bool same_type = !std::same_as<T, bool> && tensor.dtype.name == stored_type_of(dtype_of<T>).name;
  const Index chunk = same_type ? runs.length : min(runs.length, Index{1} << 15);
  std::vector<char> staging(same_type ? 0 : to_size(chunk * element_bytes));
  for (Index run = 0; run < runs.count; ++run) {
    for (Index done = 0; done < runs.length; done += chunk) {
      const Index count = min(chunk, runs.length - done);
      file.read(tensor.position + (runs.start(run) + done) * element_bytes, count * element_bytes,
                same_type ? static_cast<void*>(out) : staging.data());
      if (!same_type) convert_to_out(tensor, staging.data(), count, out);
      out += count;
    }
  }
}

}  // namespace typeshard::detail
