// TensorFile: an open file of named tensors, in any format, and `load`, which reads sharded tensors from it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/io/tensor_files.hpp"
#include "typeshard/tensor/misuse.hpp"
#include "typeshard/tensor/tensor.hpp"

namespace typeshard {

namespace op {

/// Mesh, shape.
template <class T, class... P>
struct load {
  template <AnyMesh M, AnyShape S>
  static constexpr InferResult infer() {
    if (!is_number(dtype_of<T>)) return rules::has_operation(dtype_of<T>, kinds::numbers, rule::needs_number);
    return rules::whole_values(detail::declare<M, P...>(dtype_of<T>, declared_extents<S>, S::is_local));
  }
};

}  // namespace op

namespace detail {

template <Element T>
[[gnu::noinline]] Array load_piece(const TensorFiles& files, const std::string& name, const TensorSpec& spec,
                                   SourceLocation where) {
  const std::span<const Index> shape(spec.shape.at, to_size(spec.shape.dims));
  const auto read = [&](const Box& box, std::byte* host) {
    files.read(name, shape, {box.offset, shape.size()}, {box.extent, shape.size()}, reinterpret_cast<T*>(host));
  };
  using Read = decltype(read);
  // A rank with an empty piece reads nothing, but must throw on a wrong name or shape, as the other ranks do.
  if (!shape.empty()) read(Box{spec.shape.dims}, nullptr);
  return make_filled(
      spec,
      {[](const void* call, const Box& box, std::byte* host) { (*static_cast<const Read*>(call))(box, host); }, &read,
       name.c_str()},
      {"load", where});
}

}  // namespace detail

/// The tensors of a `Safetensors` or a `Gguf`. Copies share the files, and all ranks may use one at once.
class TensorFile {
 public:
  std::vector<std::string> names() const { return files_->names(); }
  bool contains(const std::string& name) const { return files_->contains(name); }
  /// The stored shape, slowest dimension first, as in PyTorch.
  std::vector<Index> shape(const std::string& name) const { return files_->entry(name).shape; }
  /// The format's own name for the type: "F32", "BF16", "I64", "Q4_K" and so on.
  std::string element(const std::string& name) const { return std::string(files_->entry(name).dtype.name); }

  /// Indices [first, first + count) of a tensor's first dimension, converted as by `load`, in host memory.
  template <Element T>
  std::vector<T> rows(const std::string& name, Index first, Index count) const {
    detail::RefusalOfStructs<T>::raise();
    const detail::StoredTensor& stored = files_->entry(name);
    if (stored.shape.empty()) detail::throw_tensor_error(stored.file, name, "is a scalar, which has no rows");
    std::vector<Index> offset(stored.shape.size());
    std::vector<Index> extent = stored.shape;
    offset[0] = first;
    extent[0] = count;
    const detail::StoredRuns runs = runs_of(stored, stored.shape, offset, extent);
    const std::size_t size = detail::to_size(runs.count * runs.length);
    if constexpr (std::same_as<T, bool>) {
      const detail::FixedArray<bool> values(size);
      files_->read(name, runs, values.data());
      return std::vector<bool>(values.begin(), values.end());
    } else {
      std::vector<T> values(size, detail::zeroed<T>());
      if constexpr (is_number(detail::dtype_of<T>)) files_->read(name, runs, values.data());
      return values;
    }
  }

  /// Bytes of tensor data read so far, by all the ranks that share this object.
  Index bytes_read() const { return files_->bytes_read(); }

 protected:
  explicit TensorFile(std::shared_ptr<const detail::TensorFiles> files) : files_(std::move(files)) {}

 private:
  friend const detail::TensorFiles& files_of(const TensorFile& open) { return *open.files_; }

  std::shared_ptr<const detail::TensorFiles> files_;
};

/// The stored tensor `name`, converted to `T`; each rank reads only its own piece. `shape` is the stored shape, or
/// that with dimensions split further, such as [heads, head_dim, hidden] for [heads * head_dim, hidden].
/// `P...` is Shard or Replicate. No communication.
template <Element T, class... P, detail::AnyMesh M, detail::AnyShape S>
auto load(const M& mesh, const S& shape, const TensorFile& files, const std::string& name,
          detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::load<T, P...>, M, S>;
  if constexpr (Inferred::ok) {
    return typename detail::Build<T, M, Inferred>::type(detail::load_piece<T>(
        files_of(files), name, {device_mesh_of(mesh), detail::dtype_of<T>, extents_of(shape), detail::packed<Inferred>},
        where));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedTensor<T, M>();
  }
}

template <class T = void, class... P, detail::AnyMesh M>
  requires(!Element<T>)
auto load(const M& /*mesh*/, const detail::AnyShape auto& /*shape*/, const TensorFile& /*files*/,
          const std::string& /*name*/) {
  return detail::misused<detail::rule::element_first, M, T>();
}

}  // namespace typeshard
