// Opens safetensors files, and writes whole ones.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/safetensors_writer.hpp"
#include "typeshard/io/tensor_file.hpp"

namespace typeshard {

namespace detail {

// `raise()` is the error, if a safetensors file cannot hold elements of T.
template <Element T>
using RefusalToWrite =
    std::conditional_t<dtype_of<T> == DType::c128, CompileError<rule::complex_in_file.id, fact::element<T>>,
                       RefusalOfStructs<T>>;

struct NamedView : TensorToWrite {
  template <class T, Index... E>
  NamedView(std::string key, const View<T, Shape<E...>>& view)
      : TensorToWrite{std::move(key), dtype_of<std::remove_const_t<T>>, {}, view.data()} {
    RefusalToWrite<std::remove_const_t<T>>::raise();
    const Extents extents = extents_of(view.shape());
    shape.assign(extents.at, extents.at + extents.dims);
  }
};

}  // namespace detail

/// An open `.safetensors` file, `model.safetensors.index.json` set, or folder that holds either. Opening checks
/// every header.
class Safetensors : public TensorFile {
 public:
  explicit Safetensors(const std::filesystem::path& path) : TensorFile(std::make_shared<detail::TensorFiles>(path)) {}
};

/// Writes whole tensors from host memory, as in `save(path, {{"y", View{data, shape}}})`. The file appears complete
/// or not at all. Call it on one rank.
inline void save(const std::filesystem::path& path, std::initializer_list<detail::NamedView> tensors) {
  const std::vector<detail::TensorToWrite> list(tensors.begin(), tensors.end());
  detail::write_safetensors(path, list);
}

}  // namespace typeshard
