// Writes sharded tensors into one plain safetensors file, in the form that another program expects.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "typeshard/autograd/node.hpp"
#include "typeshard/io/safetensors.hpp"
#include "typeshard/io/sharded_file.hpp"
#include "typeshard/io/stored_as.hpp"

namespace typeshard {

namespace detail {

TYPESHARD_COLD inline ShardToWrite rearranged(const std::string& name, const Array& x, DType dtype,
                                              const StoredAs& form, const CallSite& site) {
  described(x, site);
  ShardToWrite tensor(name, autograd::stored(x));
  const std::string error_prefix = join({"typeshard: ", in_quotes(name), " cannot be stored: "});
  tensor.window = stored_window(*tensor.array, form, error_prefix, site);
  if (dtype != tensor.dtype && !(is_floating(dtype) && is_floating(tensor.dtype))) {
    fail_on(x->rank().index(), site,
            join({error_prefix, "only floating types convert, and it was asked for as ", name_of(dtype),
                  "; cast it first"}),
            describe(tensor.array->layout, tensor.array->mesh.names()));
  }
  tensor.dtype = dtype;
  tensor.order = form.order;
  const std::span<const Index> selected(tensor.window.extent, to_size(tensor.window.dims));
  const std::span<const Index> shape = form.shape.empty() ? selected : std::span<const Index>(form.shape);
  tensor.shape = {static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.at);
  return tensor;
}

}  // namespace detail

/// Collects sharded tensors, and writes them whole into one safetensors file without gathering any.
class SafetensorsWriter {
 public:
  /// The tensors may be on any views of `mesh`; submeshes that add the same name must hold the same value.
  template <detail::AnyMesh M>
  explicit SafetensorsWriter(const M& mesh) : mesh_(mesh) {}

  /// `x` is Shard or Replicate, or a parameter that `fully_shard` has split. It is read by `write`, and stored as
  /// `T`, by default its own element type. No communication.
  template <class T = void, detail::MeshTensor X>
    requires(std::is_void_v<T> || Element<T>)
  void add(const std::string& name, const X& x, const StoredAs& form = {}, detail::SourceLocation where = {}) {
    using Stored = std::conditional_t<std::is_void_v<T>, typename X::element_type, T>;
    detail::RefusalToWrite<std::conditional_t<is_number(detail::dtype_of<typename X::element_type>), Stored,
                                              typename X::element_type>>::raise();
    tensors_.push_back(detail::rearranged(name, array_of(x), detail::dtype_of<Stored>, form, {"add", where}));
  }

  /// Concatenates `x` to the tensor added last, along a dimension of the stored shape, as for a fused QKV matrix. `x`
  /// must be on the same mesh, and is stored in the same type.
  template <detail::MeshTensor X>
  void append(int dimension, const X& x, const StoredAs& form = {}, detail::SourceLocation where = {}) {
    detail::RefusalToWrite<typename X::element_type>::raise();
    join(dimension, array_of(x), form, {"append", where});
  }

  /// Adds the tensor `stored_name` of `files` byte for byte, if safetensors has its type. Every rank makes the same
  /// calls. Its file stays open, and so may be replaced or removed before `write`. No communication.
  TYPESHARD_COLD void copy(const std::string& name, const TensorFile& files, const std::string& stored_name) {
    const detail::StoredTensor& source = files_of(files).entry(stored_name);
    if (source.dtype.block != 1) {
      detail::throw_tensor_error(source.file, source.name,
                                 "is stored as " + std::string(source.dtype.name) + ", which safetensors cannot hold");
    }
    std::shared_ptr<const detail::InputFile>& file = open_files_[source.file];
    if (device_mesh_of(mesh_).index() == 0) {
      if (!file || file->version() != source.version) file = std::make_shared<detail::InputFile>(source.file);
      require_unchanged(*file, source);
    }
    copies_.push_back({name, source, file});
  }

  /// Collective over the mesh, whose ranks must share a file system. The file appears complete or not at all, and a
  /// failure is thrown on every rank. Tensors that are split into short rows take an all-to-all for each 2 MiB.
  void write(const std::filesystem::path& path, detail::SourceLocation where = {}) const {
    const detail::CallSite site{"SafetensorsWriter::write", where};
    const detail::Traced traced = detail::operation_span(site);
    const detail::DeviceMesh& mesh = device_mesh_of(mesh_);
    mesh.rank().require_current(site);
    require_same(mesh, path.string(), "path", site);
    std::string copied;
    for (const detail::CopiedTensor& tensor : copies_) {
      copied.append(tensor.name).append(" ").append(tensor.source.dtype.name);
      copied.append(detail::list_text(tensor.source.shape)).append(" ");
    }
    require_same(mesh, copied, "copied tensors", site);
    const detail::ShardedFile file(mesh, tensors_, path.string(), site, copies_);
    write_shared_file(mesh, path.string(), file.layout(), site,
                      [&](const std::string& temporary) { file.write(temporary, path.string()); });
  }

 private:
  TYPESHARD_COLD void join(int dimension, const detail::Array& x, const StoredAs& form, const detail::CallSite& site) {
    if (tensors_.empty()) detail::fail(site, {"there is nothing to append to; call add first"});
    detail::ShardToWrite& first = tensors_.back();
    detail::ShardToWrite next = detail::rearranged(first.name, x, first.dtype, form, site);
    if (&next.array->mesh != &first.array->mesh) refuse_meshes(first.array->mesh, next.array->mesh, site);
    bool fits = dimension >= 0 && dimension < first.shape.dims && next.shape.dims == first.shape.dims &&
                (first.appended.empty() || dimension == first.appended_along);
    for (int d = 0; fits && d < first.shape.dims; ++d) fits = d == dimension || next.shape.at[d] == first.shape.at[d];
    if (!fits) {
      detail::fail(site, {detail::in_quotes(first.name), " of shape ",
                          detail::describe_extents(stored_shape(first).at, first.shape.dims), " cannot take ",
                          detail::describe_extents(next.shape.at, next.shape.dims), " along dimension ", dimension,
                          "; all its parts must follow each other along one dimension, and agree in the others"});
    }
    first.appended_along = dimension;
    first.appended.push_back(std::move(next));
  }

  detail::MeshHandle mesh_;
  std::vector<detail::ShardToWrite> tensors_;
  std::vector<detail::CopiedTensor> copies_;
  std::map<std::string, std::shared_ptr<const detail::InputFile>> open_files_;
};

}  // namespace typeshard
