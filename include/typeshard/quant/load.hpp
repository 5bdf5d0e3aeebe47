// Loads quantised weights from GGUF and safetensors files. A rank reads only the blocks of which it has a part.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "typeshard/io/load_into.hpp"
#include "typeshard/quant/tensor.hpp"

namespace typeshard {
namespace detail::quant {

// A stored tensor as a matrix [outputs, inputs], which it may be the transpose of.
class StoredMatrix {
 public:
  TYPESHARD_COLD StoredMatrix(const TensorFiles& files, const std::string& name, bool is_transposed,
                              const Format* rounded)
      : files_(files), name_(name), is_transposed_(is_transposed) {
    const std::string_view type = stored_.dtype.name;
    const bool is_plain = type == "F16" || type == "BF16" || type == "F32";
    if (rounded != nullptr && !is_plain) refuse("cannot be quantised, since it is not stored as F16, BF16 or F32");
    if (type == "F8_E4M3") find_scales();
    for (const Format* known : formats) {
      if (type == known->name) format = known;
    }
    if (format == nullptr) {
      refuse(join({"is stored as ", std::string(type), ", which is not supported; expected ",
                   names_of_formats([](const Format& known) { return known.read != nullptr; }),
                   ", or in safetensors F8_E4M3 with its scales"}));
    }
    if (is_transposed && !is_plain) refuse("has its blocks along its last dimension, so it cannot be transposed");
    // As llama.cpp does, rows that are not whole blocks keep their type.
    if (rounded != nullptr && (length % group_values == 0 || !rounded->encoding.is_integer())) format = rounded;
    reads_floats_ = is_plain && (is_transposed || length % group_values != 0 || type != format->name);
  }

  // Calls visit(row, g, group) for each.
  template <class Visit>
  void read(Range rows, Range groups, const Visit& visit) {
    Group group{};
    const auto each = [&](const auto& fill) {
      for (Index row = 0; row < rows.extent; ++row) {
        for (Index g = 0; g < groups.extent; ++g) {
          fill(row, g);
          visit(rows.offset + row, groups.offset + g, group);
        }
      }
    };
    const Range columns{groups.offset * group_values,
                        min(groups.extent * group_values, length - groups.offset * group_values)};
    const auto count = [&](Index g) { return min(group_values, columns.extent - g * group_values); };
    const Index per_block = format->block_values / group_values, first = groups.offset / per_block;
    const Index blocks = ceil_div(groups.offset + groups.extent, per_block) - first;
    if (reads_floats_) {
      floats_.resize(to_size(rows.extent * columns.extent));
      files_.read(name_, is_transposed_ ? runs(columns, rows, height) : runs(rows, columns, length), floats_.data());
      each([&](Index row, Index g) {
        float values[group_values] = {};
        for (Index i = 0, k = g * group_values; i < count(g); ++i, ++k)
          values[i] = floats_[to_size(is_transposed_ ? k * rows.extent + row : row * columns.extent + k)];
        format->quantize(values, group);
      });
    } else if (scales_ == nullptr) {
      const Index size = format->block_bytes;
      read_bytes(stored_, rows, {first * size, blocks * size}, length / format->block_values * size, bytes_);
      each([&](Index row, Index g) {
        const Index at = groups.offset + g;
        format->read(&bytes_[to_size((row * blocks + at / per_block - first) * size)], static_cast<int>(at % per_block),
                     group);
      });
    } else {
      read_bytes(stored_, rows, columns, length, bytes_);
      const Index top = tile_row(rows.offset);
      const Range tiles{top, tile_row(rows.offset + rows.extent - 1) + 1 - top};
      floats_.resize(to_size(tiles.extent * blocks));
      if (format == &mxfp8) read_bytes(*scales_, rows, groups, scales_->shape.back(), exponents_);
      if (format != &mxfp8)
        files_.read(scale_name_, runs(tiles, {first, blocks}, scales_->shape.back()), floats_.data());
      each([&](Index row, Index g) {
        group = {};
        std::memcpy(group.words, &bytes_[to_size(row * columns.extent + g * group_values)], to_size(count(g)));
        if (format == &mxfp8) group.own[0] = exponents_[to_size(row * groups.extent + g)];
        if (format == &mxfp8) return;
        const Index tile = (tile_row(rows.offset + row) - top) * blocks + (groups.offset + g) / per_block - first;
        std::memcpy(group.shared, &floats_[to_size(tile)], sizeof(float));
      });
    }
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw_tensor_error(stored_.file, stored_.name, problem);
  }
  const StoredTensor& stored() const { return stored_; }

 private:
  // Of a dense matrix whose rows lie `stride` apart.
  static StoredRuns runs(Range rows, Range columns, Index stride) {
    Copy copy = strided_rows(rows.extent, columns.extent, stride, columns.extent);
    copy.offset[0] = rows.offset * stride + columns.offset;
    return runs_of(copy);
  }

  void read_bytes(const StoredTensor& tensor, Range rows, Range bytes, Index stride,
                  std::vector<std::uint8_t>& out) const {
    out.resize(to_size(rows.extent * bytes.extent));
    files_.read_bytes(tensor, runs(rows, bytes, stride), out.data());
  }

  // Each of a stack of matrices starts a row of tiles.
  Index tile_row(Index row) const {
    if (format == &mxfp8) return row;
    const Index rows = stored_.shape[stored_.shape.size() - 2];
    return row / rows * ceil_div(rows, format->block_values) + row % rows / format->block_values;
  }

  TYPESHARD_COLD void find_scales() {
    const bool is_tiled = files_.contains(name_ + "_scale_inv") || !files_.contains(name_ + "_scale");
    scale_name_ = name_ + (is_tiled ? "_scale_inv" : "_scale");
    scales_ = &files_.entry(scale_name_);
    format = is_tiled ? &fp8_block : &mxfp8;
    std::vector<Index> shape = stored_.shape;
    if (shape.size() < (is_tiled ? 2U : 1U)) refuse("is no matrix");
    for (auto extent = shape.end() - (is_tiled ? 2 : 1); extent != shape.end(); ++extent)
      *extent = ceil_div(*extent, format->block_values);
    if (scales_->shape != shape) throw_shape_error(*scales_, shape);
    if (is_tiled) return files_.read(scale_name_, runs({}, {}, 0), floats_.data());
    if (scales_->dtype.name == "F8_E8M0" || scales_->dtype.name == "U8") return;
    throw_tensor_error(scales_->file, scale_name_,
                       "is stored as " + std::string(scales_->dtype.name) + "; expected F8_E8M0 or U8");
  }

  const TensorFiles& files_;
  const std::string& name_;
  const StoredTensor& stored_ = files_.entry(name_);
  bool is_transposed_;
  bool reads_floats_ = false;
  std::string scale_name_;
  const StoredTensor* scales_ = nullptr;
  std::vector<float> floats_;
  std::vector<std::uint8_t> bytes_, exponents_;

 public:
  const Format* format = nullptr;
  Index length = stored_.shape.empty() ? 1 : (is_transposed_ ? stored_.shape.front() : stored_.shape.back());
  Index height = checked_element_count(stored_.shape).value_or(0) / max(length, 1);
};

// How many of x's last dimensions make a stored row. Throws unless the stored shape fits.
TYPESHARD_COLD inline int checked_inputs(const TensorImpl& weight, const Box& window, const StoredAs& form,
                                         const StoredWithin& within, const StoredMatrix& matrix) {
  std::vector<Index> shape = form.shape;
  if (shape.empty()) shape.assign(window.extent, window.extent + window.dims);
  const bool is_transposed = dimension_at(form, 0) != 0;
  if (within.length != dyn) {
    if (shape.size() != 2 || within.dimension != (is_transposed ? 1 : 0) || within.first < 0 ||
        shape[to_size(within.dimension)] > within.length - within.first) {
      matrix.refuse(join({"has no room for ", list_text(shape), " from index ", within.first, " of ", within.length,
                          " in dimension ", within.dimension, ", which must be a matrix's outputs"}));
    }
    shape[to_size(within.dimension)] = within.length;
  }
  const bool may_merge = form.shape.empty() && within.length == dyn;
  if (may_merge ? !splits_stored_shape(shape, matrix.stored().shape) : shape != matrix.stored().shape)
    throw_shape_error(matrix.stored(), shape);
  const Layout& x = weight.layout;
  int inputs = piece_of(weight).inputs;
  if (product(x.extent, x.dims - inputs, x.dims) != matrix.length) inputs = 1;
  while (inputs < x.dims && product(x.extent, x.dims - inputs, x.dims) != matrix.length) ++inputs;
  if (is_transposed) inputs = x.dims - dimension_at(form, 0);
  bool fits = x.dims > 0 && product(x.extent, x.dims - inputs, x.dims) == matrix.length;
  for (int d = 0; d < x.dims; ++d) fits = fits && dimension_at(form, d) == (d + dimension_at(form, 0)) % x.dims;
  for (const StoredAs::Part& part : form.parts) fits = fits && part.dimension < x.dims - inputs;
  if (!fits)
    matrix.refuse("cannot be loaded so: a quantised weight takes whole rows, as they are stored or transposed");
  return inputs;
}

TYPESHARD_COLD inline void load_rows(TensorImpl& x, const TensorFiles& files, const std::string& name,
                                     const StoredAs& form, const StoredWithin& within_stored,
                                     std::optional<QuantType> type, const CallSite& site) {
  const Box window = stored_window(x, form, join({"typeshard: ", in_quotes(name), " cannot be loaded: "}), site);
  StoredMatrix matrix(files, name, dimension_at(form, 0) != 0, type ? &format_to_quantize(*type, site) : nullptr);
  const int inputs = checked_inputs(x, window, form, within_stored, matrix);
  Box part = window;
  for (int d = 0; d < part.dims; ++d) {
    part.offset[dimension_at(form, d)] = window.offset[d];
    part.extent[dimension_at(form, d)] = window.extent[d];
  }
  Ref<Piece> piece = piece_of(x).like(x.mesh, x.layout, inputs);
  if (window.count < whole_box(x.layout).count) piece->sections = piece_of(x).sections;
  if (!piece->sections.empty() && piece_of(x).inputs != inputs)
    matrix.refuse("has rows of another length than the weight's other parts");
  const Index first_row = within_stored.length != dyn ? within_stored.first : 0;
  Digest digest = 0;
  for (const Run& rows : runs_along(x.layout, part, 0, x.layout.dims - inputs)) {
    const HostSection section(x.rank(), *piece, {rows.global, rows.count}, *matrix.format, site);
    for (const Run& own : section.has_data() ? within(piece->rows, {rows.global, rows.count}) : std::vector<Run>()) {
      const Index stored_row = first_row + rows.local + own.global - rows.global;
      for (std::size_t begin = 0, end = 0; begin < piece->groups.size(); begin = end) {
        do ++end;
        while (end < piece->groups.size() && piece->groups[end] == piece->groups[end - 1] + 1);
        const Range groups{piece->groups[begin], static_cast<Index>(end - begin)};
        const Index step = ceil_div(1024, groups.extent) * panel_rows;
        for (Index done = 0; done < own.count; done += step) {
          matrix.read({stored_row + done, min(step, own.count - done)}, groups,
                      [&](Index row, Index g, const Group& group) {
                        section.set(own.local + row - stored_row, static_cast<Index>(begin) + g - groups.offset, group);
                      });
        }
      }
    }
    if (has_replicas(piece->held)) digest = mix(digest, section.digest());
    std::erase_if(piece->sections, [&](const Section& old) {
      const Index end = old.global.offset + old.global.extent;
      if (end <= rows.global || old.global.offset >= rows.global + rows.count) return false;
      if (old.global.offset >= rows.global && end <= rows.global + rows.count) return true;
      matrix.refuse(
          "would replace only some of the rows that one call loaded or quantised; load all of those, or start from a "
          "new layer");
    });
    const auto after =
        std::ranges::partition_point(piece->sections, [&](const Section& s) { return s.global.offset < rows.global; });
    piece->sections.insert(after, section.finish());
  }
  OpScope scope(x.rank(), site);
  if (window.count < whole_box(x.layout).count) scope.add_operand(x);
  scope.add_argument(mix_text(mix_text(mix_index(0, first_row), name.c_str()), matrix.format->name));
  if (scope.wants_data(piece->held)) scope.add_data({&x.mesh, replica_axes(piece->held)}, digest, site);
  // As any write does, this tells the tape that a saved weight has changed.
  prepare_write(x, site);
  x.storage = storage_of(x.rank(), std::move(piece), site);
  scope.finish(x);
}

}  // namespace detail::quant

/// As for a `Tensor`, in the format in which `name` is stored. Each rank reads only the blocks of which it has a part,
/// and every rank makes the call. `form` selects whole rows, and those of each call may have another format.
template <detail::AnyQuantized Q>
void load_into(const Q& q, const TensorFile& files, const std::string& name, const StoredAs& form = {},
               const StoredWithin& within = {}, detail::SourceLocation where = {}) {
  const detail::CallSite site{"load_into", where};
  detail::quant::load_rows(described(array_of(q), site), files_of(files), name, form, within, {}, site);
}

/// The same for an F16, BF16 or F32 tensor, which is quantised as it is read, to the same values on any mesh. One whose
/// rows 32 does not divide keeps its type.
template <detail::AnyQuantized Q>
void quantize_into(const Q& q, QuantType type, const TensorFile& files, const std::string& name,
                   const StoredAs& form = {}, const StoredWithin& within = {}, detail::SourceLocation where = {}) {
  const detail::CallSite site{"quantize_into", where};
  detail::quant::load_rows(described(array_of(q), site), files_of(files), name, form, within, type, site);
}

/// As `load`, but gives a `QuantizedTensor` in the format in which `name` is stored. No communication.
template <class... P, detail::AnyMesh M, detail::AnyShape S>
auto load_quantized(const M& mesh, const S& shape, const TensorFile& files, const std::string& name,
                    detail::SourceLocation where = {}) {
  using Inferred = detail::Infer<op::load<bf16, P...>, M, S>;
  using Result = typename detail::BuildPacked<M, Inferred>::type;
  if constexpr (Inferred::ok) {
    const detail::CallSite site{"load_quantized", where};
    detail::Array x = detail::quant::zeros(
        {device_mesh_of(mesh), detail::quant::decoded_type, extents_of(shape), detail::packed<Inferred>}, 1, site);
    detail::quant::load_rows(*x, files_of(files), name, {}, {}, {}, site);
    return Result(std::move(x));
  } else {
    detail::Reason<Inferred>::raise();
    return Result();
  }
}

}  // namespace typeshard
