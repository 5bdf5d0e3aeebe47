// Reads and writes experts' weights, converting between a layer's gate/up layout and a file's.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#include "typeshard/io/export.hpp"
#include "typeshard/io/safetensors.hpp"
#include "typeshard/moe/expert_weights.hpp"

namespace typeshard {

/// Where a file keeps the [out, in] matrices of experts. In the names of routed experts, `{}` stands for an expert's
/// number; without it, the experts are one tensor's first dimension.
struct StoredExperts {
  /// If `up` is empty, this is gate and up in one matrix [2 * ffn, hidden].
  std::string gate{};
  std::string up{};
  std::string down{};
  /// That one matrix alternates this many gate rows and up rows; 0 if it has two halves.
  Index interleave = 0;
};

namespace detail {

// The matrices of a layer of sizes [experts, hidden, ffn] or [hidden, ffn] in a file.
class StoredMatrices {
 public:
  StoredMatrices(const StoredExperts& given, const Extents& sizes, const DeviceMesh& mesh, const CallSite& site)
      : names(given),
        lead(sizes.dims - 2),
        experts(lead > 0 ? sizes.at[0] : 1),
        hidden(sizes.at[lead]),
        ffn(sizes.at[lead + 1]) {
    if (names.interleave < 0 || (names.interleave > 0 && !is_fused())) {
      fail_on(mesh.rank().index(), site, "typeshard: only a fused gate/up matrix is interleaved, by 1 row or more",
              join({"given ", names.interleave}));
    }
    require(rules::whole_blocks(ffn, names.interleave), mesh, site);
  }

  bool is_fused() const { return names.up.empty(); }
  bool is_stacked(const std::string& name) const { return lead > 0 && name.find("{}") == std::string::npos; }

  std::string name_of(std::string name, Index expert) const {
    return lead == 0 || is_stacked(name) ? name : name.replace(name.find("{}"), 2, std::to_string(expert));
  }

  // How many features, from this one on, lie together both in the file and in a layer's blocks.
  Index run_from(Index feature, Index block) const {
    const auto left = [&](Index size) { return size > 0 ? size - feature % size : ffn - feature; };
    return min(left(block), left(names.interleave));
  }

  // `half` is 0 for a gate and 1 for an up projection.
  Index row_of(Index half, Index feature) const {
    if (!is_fused()) return feature;
    const Index block = names.interleave > 0 ? names.interleave : ffn;
    return (feature / block * 2 + half) * block + feature % block;
  }

  const StoredExperts& names;
  int lead;
  Index experts, hidden, ffn;
};

template <Element T>
class ExpertReader {
 public:
  ExpertReader(const TensorFiles& files, const StoredMatrices& stored, Index block)
      : files_(files), stored_(stored), block_(block) {}

  // A rank with an empty piece reads nothing, but must refuse a wrong name or shape like the others.
  void check_names() const {
    for (Index e = 0; e < stored_.experts; ++e) {
      for (const Index half : {0, 1}) read_pairs(e, half, {}, nullptr);
      read_down(e, {}, nullptr);
    }
  }

  static void fill_gate_up(const void* reader, const Box& box, std::byte* host) {
    const auto& self = *static_cast<const ExpertReader*>(reader);
    const Range features = self.features_of(box, self.stored_.lead + (self.block_ > 0 ? 0 : 1));
    const Index block = self.block_ > 0 ? self.block_ : features.extent;
    const Index hidden = self.stored_.hidden;
    T* out = reinterpret_cast<T*>(host);
    const Range experts = self.experts_of(box);
    for (Index e = 0; e < experts.extent; ++e, out += 2 * features.extent * hidden) {
      for (Index f = 0, count = 0; f < features.extent; f += count) {
        count = min(self.stored_.run_from(features.offset + f, self.block_), features.extent - f);
        for (const Index half : {0, 1}) {
          self.read_pairs(experts.offset + e, half, {features.offset + f, count},
                          out + ((f / block * 2 + half) * block + f % block) * hidden);
        }
      }
    }
  }

  static void fill_down(const void* reader, const Box& box, std::byte* host) {
    const auto& self = *static_cast<const ExpertReader*>(reader);
    const Range features = self.features_of(box, self.stored_.lead + 1);
    const Range experts = self.experts_of(box);
    for (Index e = 0; e < experts.extent; ++e) {
      self.read_down(experts.offset + e, features,
                     reinterpret_cast<T*>(host) + e * self.stored_.hidden * features.extent);
    }
  }

 private:
  Range experts_of(const Box& box) const {
    return stored_.lead > 0 ? Range{box.offset[0], box.extent[0]} : Range{0, 1};
  }

  Range features_of(const Box& box, int dim) const {
    return {box.offset[dim] * max(block_, 1), box.extent[dim] * max(block_, 1)};
  }

  void read_pairs(Index expert, Index half, Range features, T* out) const {
    const StoredExperts& names = stored_.names;
    const Range rows{features.extent > 0 ? stored_.row_of(half, features.offset) : 0, features.extent};
    read(half == 0 || stored_.is_fused() ? names.gate : names.up, expert, (stored_.is_fused() ? 2 : 1) * stored_.ffn,
         stored_.hidden, rows, {0, stored_.hidden}, out);
  }

  void read_down(Index expert, Range features, T* out) const {
    read(stored_.names.down, expert, stored_.hidden, stored_.ffn, {0, stored_.hidden}, features, out);
  }

  void read(const std::string& name, Index expert, Index height, Index width, Range rows, Range columns, T* out) const {
    const Index shape[] = {stored_.experts, height, width};
    const Index offset[] = {expert, rows.offset, columns.offset};
    const Index extent[] = {1, rows.extent, columns.extent};
    const std::size_t skip = stored_.is_stacked(name) ? 0 : 1;
    files_.read(stored_.name_of(name, expert), {shape + skip, 3 - skip}, {offset + skip, 3 - skip},
                {extent + skip, 3 - skip}, out);
  }

  const TensorFiles& files_;
  const StoredMatrices& stored_;
  Index block_;
};

// Takes part of a weight into a file: a new tensor, or if `appended_along` is not -1, more rows of the one before.
using AddPart = std::function<void(const std::string& name, const StoredAs& form, bool is_down, int appended_along)>;

TYPESHARD_COLD inline void for_each_stored_part(const StoredMatrices& stored, Index block, const AddPart& add_part) {
  const StoredExperts& names = stored.names;
  const int lead = stored.lead;
  const int pair_dim = block > 0 ? lead + 1 : lead;
  // `form` is that of one expert's matrix.
  const auto add = [&](const std::string& name, Index expert, StoredAs form, bool is_down, bool continues) {
    const bool is_stacked = stored.is_stacked(name);
    if (is_stacked && expert > 0) return;
    if (is_stacked) form.shape.insert(form.shape.begin(), stored.experts);
    if (!is_stacked && lead > 0) form.parts.push_back({0, expert});
    add_part(stored.name_of(name, expert), form, is_down, continues ? int{is_stacked} : -1);
  };
  for (Index e = 0; e < stored.experts; ++e) {
    if (!stored.is_fused() || (names.interleave == 0 && block > 0)) {
      for (const Index half : {0, 1}) {
        add(half == 0 || stored.is_fused() ? names.gate : names.up, e,
            {.parts = {{pair_dim, half}}, .shape = {stored.ffn, stored.hidden}}, false, half == 1 && stored.is_fused());
      }
    } else if (names.interleave == block) {
      add(names.gate, e, {.shape = {2 * stored.ffn, stored.hidden}}, false, false);
    } else {
      for (Index row = 0, count = 0; row < 2 * stored.ffn; row += count) {
        const Index half = row / names.interleave % 2;
        const Index f = row / names.interleave / 2 * names.interleave + row % names.interleave;
        count = stored.run_from(f, block);
        StoredAs form{.parts = {{pair_dim, half}, {pair_dim + 1, block > 0 ? f % block : f, count}},
                      .shape = {count, stored.hidden}};
        if (block > 0) form.parts.push_back({lead, f / block});
        add(names.gate, e, std::move(form), false, row > 0);
      }
    }
    add(names.down, e, {.shape = {stored.hidden, stored.ffn}}, true, false);
  }
}

template <class Layer>
concept ExpertLayer = PairLayout<typename Layer::pairs_type> && AnyShape<typename Layer::sizes_type>;

}  // namespace detail

/// A `SharedExpert` of sizes [hidden, ffn], or `RoutedExperts` of sizes [experts, hidden, ffn], in its own gate/up
/// layout and element type, whatever the file's are. A `Quantized` layer keeps the file's formats, and needs
/// <typeshard/quantized_files.hpp>. Each rank reads only its own piece. No communication.
template <detail::ExpertLayer Layer>
Layer load_experts(const typename Layer::mesh_type& mesh, const typename Layer::sizes_type& sizes,
                   const TensorFile& files, const StoredExperts& names, detail::SourceLocation where = {}) {
  using GateUp = typename Layer::gate_up_type;
  using Down = typename Layer::down_type;
  constexpr Index block = Layer::pairs_type::block;
  const detail::CallSite site{"load_experts", where};
  const detail::DeviceMesh& ranks = device_mesh_of(mesh);
  const detail::MlpExtents shapes = detail::checked_mlp(ranks, extents_of(sizes), block, site);
  const detail::StoredMatrices stored(names, extents_of(sizes), ranks, site);
  if constexpr (!detail::AnyTensor<GateUp>) {
    if (stored.is_fused() && names.interleave != block) {
      fail_on(ranks.rank().index(), site,
              "typeshard: a quantised layer takes a fused gate/up matrix only in its own layout",
              detail::join({"interleave ", names.interleave, ", the layer's ", block}));
    }
    Layer layer(mesh, sizes, where);
    for_each_stored_part(stored, block,
                         [&](const std::string& name, const StoredAs& form, bool is_down, int /*along*/) {
                           is_down ? load_into(layer.down, files, name, form, {}, where)
                                   : load_into(layer.gate_up, files, name, form, {}, where);
                         });
    return layer;
  } else {
    using Reader = detail::ExpertReader<typename GateUp::element_type>;
    const Reader reader(files_of(files), stored, block);
    reader.check_names();
    return Layer(
        GateUp(make_filled(detail::spec_of<GateUp>(mesh, shapes.gate_up), {Reader::fill_gate_up, &reader}, site)),
        Down(make_filled(detail::spec_of<Down>(mesh, shapes.down), {Reader::fill_down, &reader}, site)));
  }
}

/// Adds such a layer's weights to a writer, in the layout that `names` gives, as `T` or their own type.
template <class T = void, detail::ExpertLayer Layer>
  requires(std::is_void_v<T> || Element<T>) && detail::AnyTensor<typename Layer::down_type>
void add_experts(SafetensorsWriter& writer, const Layer& layer, const StoredExperts& names,
                 detail::SourceLocation where = {}) {
  const detail::CallSite site{"add_experts", where};
  const detail::TensorImpl& down = described(array_of(layer.down), site);
  constexpr int dims = Layer::sizes_type::dims;
  detail::Extents sizes = extents_of(down.layout);
  sizes.dims = dims;
  sizes.at[dims - 1] *= detail::max(Layer::pairs_type::block, 1);
  const detail::StoredMatrices stored(names, sizes, down.mesh, site);
  const auto add_part = [&](const std::string& name, const StoredAs& form, bool is_down, int appended_along) {
    if (is_down) return writer.add<T>(name, layer.down, form, where);
    if (appended_along < 0) return writer.add<T>(name, layer.gate_up, form, where);
    writer.append(appended_along, layer.gate_up, form, where);
  };
  for_each_stored_part(stored, Layer::pairs_type::block, add_part);
}

}  // namespace typeshard
