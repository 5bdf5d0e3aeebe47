// One rank's piece of a quantised tensor.
//
// Its array has the layout and the extents of the values that it stands for, so that every rule applies to it, but no
// elements: its storage is `Access::packed`, and owns the Piece. A Piece does not change once an array has it.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "typeshard/quant/formats.hpp"
#include "typeshard/quant/panels.hpp"
#include "typeshard/runtime/data.hpp"
#include "typeshard/runtime/slicing.hpp"

namespace typeshard::detail::quant {

// The element type that the layout names. It mixes with all those that quantised weights multiply.
inline constexpr DType decoded_type = DType::bf16;
inline constexpr Index max_row_length = Index{1} << 22;

// Consecutive rows, or consecutive columns, of a piece.
struct Run {
  Index global, local, count;
};

// Of a box, where dimensions [begin, end) count as one.
TYPESHARD_COLD inline std::vector<Run> runs_along(const Layout& layout, const Box& box, int begin, int end) {
  const auto part = [&](const Box& of) {
    Box result{end - begin, product(of.extent, begin, end)};
    std::copy(of.offset + begin, of.offset + end, result.offset);
    std::copy(of.extent + begin, of.extent + end, result.extent);
    return result;
  };
  std::vector<Run> runs;
  for_each_run(copy_between(part(whole_box(layout)), part(box)), 0, part(box).count,
               [&](Index global, Index local, Index count) { runs.push_back({global, local, count}); });
  return runs;
}

// The parts of `runs` that lie in `range`.
TYPESHARD_COLD inline std::vector<Run> within(const std::vector<Run>& runs, Range range) {
  std::vector<Run> parts;
  for (const Run& run : runs) {
    const Index first = max(run.global, range.offset), end = min(run.global + run.count, range.offset + range.extent);
    if (first < end) parts.push_back({first, run.local + first - run.global, end - first});
  }
  return parts;
}

// What a rank holds, with the tensor as a matrix whose rows run through its last `inputs` dimensions.
struct Coverage {
  TYPESHARD_COLD Coverage(const Layout& layout, const Coordinate& at, int inputs) : box(box_of(layout, at)) {
    if (product(layout.extent, layout.dims - inputs, layout.dims) > max_row_length)
      fail({"a row of a quantised tensor has at most ", max_row_length, " values"});
    rows = runs_along(layout, box, 0, layout.dims - inputs);
    for (const Run& run : runs_along(layout, box, layout.dims - inputs, layout.dims)) {
      for (Index k = run.global, end = k + run.count, next = 0; k < end; k = next) {
        next = min(k / group_values * group_values + group_values, end);
        groups.push_back(k / group_values);
        columns.push_back({static_cast<std::int32_t>(run.local + k - run.global),
                           static_cast<std::int16_t>(k % group_values),
                           static_cast<std::int16_t>(k % group_values + next - k)});
      }
    }
  }

  Box box;
  std::vector<Run> rows;
  // Their numbers in a whole row, ascending. One that holds parts of two runs is there twice.
  std::vector<Index> groups;
  std::vector<GroupColumns> columns;
};

// `layout`, with the axes that split its rows splitting their number instead, if a dimension counts them.
constexpr Layout with_whole_rows(const Layout& layout, int inputs) {
  const int outputs = layout.dims - inputs;
  const Mask axes = axes_splitting(layout, dim_range(outputs, layout.dims));
  Layout result = replicated_on(layout, axes);
  for (int a = 0; outputs > 0 && a < layout.axes; ++a) {
    if (has(axes, a)) split_innermost(result, a, outputs - 1);
  }
  return result;
}

// Consecutive rows of the whole tensor that have one format, such as the gate's in an MLP. Every rank knows them all.
struct Section {
  Range global;
  const Format* format;
  // The rank's part of them, which may be none.
  Range local{};
  Ref<Storage> memory{};
  Panels panels{};
};

// Rows that no section has decode to zeros.
struct Piece final : PackedPiece, Coverage {
  // In reproducible mode no rank holds a part of a row, whatever the placements, so that each sum has one order.
  TYPESHARD_COLD Piece(const DeviceMesh& mesh, const Layout& layout, int row_dims)
      : Piece(mesh.rank().reproducible() != nullptr ? with_whole_rows(layout, row_dims) : layout, mesh, row_dims) {}
  // With just this layout.
  TYPESHARD_COLD Piece(const Layout& layout, const DeviceMesh& mesh, int row_dims)
      : Coverage(layout, mesh.coordinate(), row_dims), held(layout), inputs(row_dims) {}

  // An empty one, which is held in its own layout if this one must be.
  TYPESHARD_COLD Ref<Piece> like(const DeviceMesh& mesh, const Layout& layout, int row_dims) const {
    Ref<Piece> piece(keeps_layout ? new Piece(layout, mesh, row_dims) : new Piece(mesh, layout, row_dims));
    piece->keeps_layout = keeps_layout;
    return piece;
  }

  // In move.hpp.
  Array sliced(const TensorImpl& x, const Layout& to, const CallSite& site) const override;

  // Calls visit(section, row in it, row in `wanted`, count) for the piece's rows in `wanted`, with a null section for
  // those that are zeros.
  template <class Visit>
  void for_each_section(Range wanted, const Visit& visit) const {
    const Index end = wanted.offset + wanted.extent;
    auto next = std::ranges::partition_point(
        sections, [&](const Section& s) { return s.local.offset + s.local.extent <= wanted.offset; });
    for (Index row = wanted.offset, stop = 0; row < end; row = stop) {
      const bool is_held = next != sections.end() && next->local.offset <= row;
      stop = next == sections.end() ? end : min(end, next->local.offset + (is_held ? next->local.extent : 0));
      if (stop > row)
        visit(is_held ? &*next : nullptr, is_held ? row - next->local.offset : 0, row - wanted.offset, stop - row);
      if (is_held) ++next;
    }
  }

  Index bytes() const {
    Index total = 0;
    for (const Section& section : sections) total += section.memory ? section.memory->block.bytes : 0;
    return total;
  }

  Layout held;
  // Even in reproducible mode, as an Mxfp8Tensor's does.
  bool keeps_layout = false;
  int inputs;
  Index height = product(box.extent, 0, box.dims - inputs);
  Index width = product(box.extent, box.dims - inputs, box.dims);
  // In the order of their rows.
  std::vector<Section> sections;
  // Of the whole tensor, which no section has.
  Index missing_rows = 0;
};

inline const Piece& piece_of(const TensorImpl& x) { return static_cast<const Piece&>(*x.storage->external_owner); }

TYPESHARD_COLD inline Ref<Storage> storage_of(Rank& rank, Ref<Piece> piece, const CallSite& site) {
  piece->missing_rows = product(piece->held.extent, 0, piece->held.dims - piece->inputs);
  for (const Section& section : piece->sections) piece->missing_rows -= section.global.extent;
  Ref<Storage> storage = make_storage(rank, 0, site);
  storage->access = Access::packed;
  storage->external_owner = Ref<Erased>(piece.release());
  return storage;
}

TYPESHARD_COLD inline Array array_with(Ref<Storage> storage, const DeviceMesh& mesh, const Layout& layout) {
  Box box = own_box(mesh, layout);
  box.count = 0;
  return new_array(mesh, layout, box, std::move(storage), nullptr);
}

// A row has at least the last `inputs` dimensions.
TYPESHARD_COLD inline Array zeros(const TensorSpec& spec, int inputs, const CallSite& site) {
  OpScope scope = scope_of(spec, site);
  const Layout layout = as_type(checked_layout(spec, site), decoded_type);
  Ref<Piece> piece(new Piece(spec.mesh, layout, static_cast<int>(min(inputs, layout.dims))));
  return created(scope, array_with(storage_of(spec.mesh.rank(), std::move(piece), site), spec.mesh, layout), site);
}

// A section's memory as the host sees it, a Group at a time. On a GPU that is a copy.
class HostSection {
 public:
  // For reading.
  TYPESHARD_COLD HostSection(Rank& rank, const Section& section) : queue_(rank.queue()), section_(section) {
    if (stage() && !copy_.empty()) queue_.download(section.memory->block.data, copy_.data(), std::ssize(copy_));
  }

  // For writing a new one, which `finish` then returns.
  TYPESHARD_COLD HostSection(Rank& rank, const Piece& piece, Range rows, const Format& format, const CallSite& site)
      : queue_(rank.queue()), section_{rows, &format} {
    for (const Run& run : within(piece.rows, {0, rows.offset})) section_.local.offset += run.count;
    for (const Run& run : within(piece.rows, rows)) section_.local.extent += run.count;
    const Encoding& e = format.encoding;
    const Index block = format.block_values / group_values;
    std::vector<GroupPlace> places;
    std::int32_t bytes = 0, shared = 0;
    for (std::size_t g = 0; g < piece.groups.size(); ++g) {
      if (g == 0 || piece.groups[g] / block != piece.groups[g - 1] / block) {
        shared = std::exchange(bytes, bytes + e.shared().bytes() * int{panel_rows});
      }
      places.push_back({piece.columns[g], bytes, shared});
      bytes += (4 * e.bits + e.own().bytes()) * int{panel_rows};
    }
    section_.panels = {e, std::ssize(places), bytes, nullptr, nullptr};
    const Index size = ceil_div(section_.local.extent, panel_rows) * bytes;
    if (size == 0) return;
    section_.memory = make_storage(rank, size + std::ssize(places) * Index{sizeof(GroupPlace)}, site);
    section_.panels.data = section_.memory->block.data;
    section_.panels.places = reinterpret_cast<const GroupPlace*>(section_.panels.data + size);
    queue_.label(section_.panels.data, Holding::parameters);
    if (!stage()) return;
    std::memset(host_.data + size - bytes, 0, to_size(bytes));
    std::memcpy(host_.data + size, places.data(), places.size() * sizeof(GroupPlace));
  }

  // False in a dry run, and where the rank has no part of the section.
  bool has_data() const { return host_.data != nullptr; }

  // `row` counts the piece's rows, and g its groups.
  void set(Index row, Index g, const Group& group) const {
    for_each_field(row, g, group,
                   [](std::byte* in_panel, const void* field, auto size) { std::memcpy(in_panel, field, size); });
  }
  void get(Index row, Index g, Group& group) const {
    for_each_field(row, g, group,
                   [](std::byte* in_panel, void* field, auto size) { std::memcpy(field, in_panel, size); });
  }

  // For comparing replicas.
  Digest digest() const { return has_data() ? hash_bytes(host_.data, section_.memory->block.bytes) : 0; }

  TYPESHARD_COLD Section finish() const {
    if (!copy_.empty()) queue_.upload(dense_copy(std::ssize(copy_)), 1, copy_.data(), section_.panels.data);
    return section_;
  }

 private:
  bool stage() {
    if (!section_.memory || !queue_.holds_data()) return false;
    host_ = section_.panels;
    if (queue_.is_host()) return true;
    copy_.resize(to_size(section_.memory->block.bytes));
    host_.places = reinterpret_cast<const GroupPlace*>(copy_.data() +
                                                       (reinterpret_cast<const std::byte*>(host_.places) - host_.data));
    host_.data = copy_.data();
    return true;
  }

  template <class G, class Visit>
  void for_each_field(Index row, Index g, G& group, const Visit& visit) const {
    const Encoding& e = host_.encoding;
    std::byte* panel = host_.panel_of(row - section_.local.offset);
    const Index lane = (row - section_.local.offset) % panel_rows;
    const auto each = [&](std::byte* first, auto* fields, Fields kind) {
      for (Index i = 0; i < kind.count; ++i) {
        std::byte* at = first + (i * panel_rows + lane) * kind.width;
        auto* field = fields + i * kind.width / Index{sizeof *fields};
        // Sizes that the compiler knows.
        if (kind.width == 1) visit(at, field, std::integral_constant<std::size_t, 1>{});
        if (kind.width == 2) visit(at, field, std::integral_constant<std::size_t, 2>{});
        if (kind.width == 4) visit(at, field, std::integral_constant<std::size_t, 4>{});
      }
    };
    each(panel + host_.places[g].words, +group.words, {e.bits, 4});
    each(panel + host_.places[g].words + e.bits * word_stride, +group.own, e.own());
    each(panel + host_.places[g].shared, +group.shared, e.shared());
  }

  Queue& queue_;
  Section section_;
  Panels host_{};
  std::vector<std::byte> copy_;
};

}  // namespace typeshard::detail::quant
