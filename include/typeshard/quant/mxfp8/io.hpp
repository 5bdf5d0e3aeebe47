// Loads and saves quantised tensors as safetensors: values [..., K] in F8_E4M3, and scales [..., K / 32] in F8_E8M0.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "typeshard/io/sharded_file.hpp"
#include "typeshard/quant/load.hpp"
#include "typeshard/quant/mxfp8/tensor.hpp"

namespace typeshard {

namespace op {

template <class... P>
struct quantized<op::load<void, P...>> {
  template <AnyMesh M, AnyShape S>
  static constexpr InferResult infer() {
    return as_quantized(detail::declare<M, P...>(rules::decoded_type, declared_extents<S>, S::is_local));
  }
};

}  // namespace op

namespace detail::mx {

// How many are written at once.
inline constexpr Index staged_blocks = Index{1} << 16;

inline std::string scale_name(const std::string& name) { return name + "_scale"; }

TYPESHARD_COLD inline Array load_blocks(const TensorFiles& files, const std::string& name, const TensorSpec& spec,
                                        const CallSite& site) {
  const Layout layout = checked_layout(spec, site);
  require(rules::quantize(layout).status, spec.mesh, site);
  const StoredTensor& values = files.entry(name);
  if (values.dtype.name != "F8_E4M3") {
    throw_tensor_error(values.file, name,
                       "is stored as " + std::string(values.dtype.name) +
                           "; expected F8_E4M3. To round it, load it in its own type and call quantize");
  }
  // Throws if there is none.
  files.entry(scale_name(name));
  if (files.contains(name + "_scale_inv")) throw_tensor_error(values.file, name, "has scales for tiles too");
  const auto no_rows = [](const quant::Piece& /*piece*/) { return quant::Section{}; };
  Array result = make_blocks(spec.mesh, layout, usual_inputs(layout), no_rows, site);
  quant::load_rows(*result, files, name, {}, {}, {}, site);
  return result;
}

// `positions` has two entries for each tensor: that of its values, and that of its scales.
TYPESHARD_COLD inline FileLayout lay_out_blocks(const std::vector<NamedArray>& tensors, const std::string& file) {
  std::vector<TensorToWrite> stored;
  for (const auto& [name, array] : tensors) {
    const std::vector<Index> blocks(array->layout.extent, array->layout.extent + array->layout.dims - 1);
    std::vector<Index> values = blocks;
    values.back() *= block_values;
    stored.push_back({.name = name, .shape = values, .copied_type = {"F8_E4M3", 8}});
    stored.push_back({.name = scale_name(name), .shape = blocks, .copied_type = {"F8_E8M0", 8}});
  }
  return lay_out_file(stored, file);
}

// Replicas share the work. The positions count from the start of the file.
TYPESHARD_COLD inline void write_blocks(const TensorImpl& x, const OutputFile& file, Index values, Index scales) {
  Layout layout = x.layout;
  layout.extent[layout.dims - 1] = 1;
  const Copy loops = copy_between(own_box(x.mesh, layout), whole_box(layout));
  const HostBlocks piece(x);
  const Range replica = replica_of(x);
  const Range share = share_of(loops.size(), replica.extent, replica.offset);
  for (Index first = share.offset; first < share.offset + share.extent; first += staged_blocks) {
    const Index count = min(staged_blocks, share.offset + share.extent - first);
    const Mxfp8Bytes bytes = piece.bytes(first, count);
    for_each_run(loops, first, first + count, [&](Index from, Index to, Index blocks) {
      file.write(values + to * block_values, &bytes.values[to_size((from - first) * block_values)],
                 blocks * block_values);
      file.write(scales + to, &bytes.scales[to_size(from - first)], blocks);
    });
  }
}

TYPESHARD_COLD inline void save_blocks(const DeviceMesh& mesh, const std::vector<NamedArray>& tensors,
                                       const std::string& path, const CallSite& site) {
  mesh.rank().require_current(site);
  if (!mesh.rank().queue().holds_data()) fail(site, {"a dry run holds no data, so it has nothing to save"});
  require_same(mesh, path, "path", site);
  FileLayout layout;
  together(mesh, site, [&] { layout = lay_out_blocks(tensors, path); });
  require_same(mesh, layout.header.substr(8), "names and shapes, in the same order", site);
  verify_saved(mesh, tensors, site);
  write_shared_file(mesh, path, layout, site, [&](const std::string& temporary) {
    together(mesh, site, [&] {
      OutputFile file(temporary, 0, path);
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        write_blocks(*tensors[i].array, file, layout.positions[2 * i], layout.positions[2 * i + 1]);
      }
      file.finish();
    });
  });
}

}  // namespace detail::mx

/// The stored tensors `name` and `name + "_scale"` as one quantised tensor; each rank reads only its own piece.
/// `shape` is [..., blocks, 32], and may split the stored dimensions further. No communication.
template <class... P, detail::AnyMesh M, detail::AnyShape S>
auto load_mxfp8(const M& mesh, const S& shape, const Safetensors& files, const std::string& name,
                detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::quantized<op::load<void, P...>>, M, S>;
  if constexpr (Inferred::ok) {
    const detail::TensorSpec spec{device_mesh_of(mesh), detail::rules::decoded_type, extents_of(shape),
                                  detail::packed<Inferred>};
    return detail::BuildQuantized<M, Inferred>(
        detail::mx::load_blocks(files_of(files), name, spec, {"load_mxfp8", where}));
  } else {
    detail::Reason<Inferred>::raise();
    return detail::RefusedQuantized<M>();
  }
}

/// Collects quantised tensors, and writes them whole into one safetensors file without gathering any.
class Mxfp8Writer {
 public:
  template <detail::AnyMesh M>
  explicit Mxfp8Writer(const M& mesh) : mesh_(mesh) {}

  /// `x` lies on the writer's mesh, and every rank adds the same tensors in the same order. No communication.
  template <detail::AnyMxfp8 Q>
    requires detail::AnyMesh<typename Q::mesh_type>
  void add(const std::string& name, const Q& x, detail::SourceLocation where = {}) {
    const detail::CallSite site{"add", where};
    const detail::DeviceMesh& mesh = usable(array_of(x), site).mesh;
    if (&mesh != &device_mesh_of(mesh_)) refuse_meshes(device_mesh_of(mesh_), mesh, site);
    tensors_.push_back({name, array_of(x)});
  }

  /// Collective over the mesh, whose ranks must share a file system. The file appears complete or not at all, and a
  /// failure is thrown on every rank.
  void write(const std::filesystem::path& path, detail::SourceLocation where = {}) const {
    detail::mx::save_blocks(device_mesh_of(mesh_), tensors_, path.string(), {"Mxfp8Writer::write", where});
  }

 private:
  detail::MeshHandle mesh_;
  std::vector<detail::NamedArray> tensors_;
};

}  // namespace typeshard
