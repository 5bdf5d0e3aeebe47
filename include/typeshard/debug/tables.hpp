// Builds the tables of a Picture: which rank holds which piece, and what each rank receives in a redistribution.
#pragma once

#include <concepts>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/debug/picture.hpp"
#include "typeshard/layout/describe.hpp"
#include "typeshard/sharding/redistribution.hpp"

namespace typeshard::detail::draw {

inline constexpr Index most_ranks = 65536;
inline constexpr Index most_rows = 32;
inline constexpr Index most_columns = 16;
inline constexpr Index most_colours = 3;
inline constexpr Index omitted = -1;

// The indices to show out of `count`: all of them, or else the first few, `omitted` and the last.
inline std::vector<Index> selection(Index count, Index most) {
  std::vector<Index> chosen;
  chosen.reserve(to_size(most));
  for (Index i = 0; i < (count <= most ? count : most - 2); ++i) chosen.push_back(i);
  if (count <= most) return chosen;
  chosen.push_back(omitted);
  chosen.push_back(count - 1);
  return chosen;
}

template <std::invocable<Index> Item>
std::string list(Index count, Index most, const char* gap, Item item) {
  std::string out;
  for (const Index i : selection(count, most)) append(out, {i != 0 ? gap : "", i == omitted ? "..." : item(i)});
  return out;
}

inline Index rank_at(const Layout& layout, const Coordinate& at) { return index_in_group(layout, ~Mask{0}, at); }

// `0 + 1 + 2`: the ranks whose terms are reduced along `axes`.
inline std::string terms_of(const Layout& layout, Mask axes, const Coordinate& at) {
  const Reduction reduction = reduction_of(layout);
  const Index count = group_size(layout, axes);
  std::string ranks = list(count, 4, reduction == Reduction::sum ? " + " : ", ",
                           [&](Index i) { return std::to_string(rank_at(layout, group_member(layout, axes, at, i))); });
  if (reduction == Reduction::sum || count == 1) return ranks;
  return join({reduction == Reduction::max ? "max(" : "min(", ranks, ")"});
}

inline std::vector<Index> first_members(const Layout& layout, Mask axes, const Coordinate& at) {
  std::vector<Index> ranks;
  ranks.reserve(to_size(most_colours));
  for (Index i = 0; i < min(group_size(layout, axes), most_colours); ++i) {
    ranks.push_back(rank_at(layout, group_member(layout, axes, at, i)));
  }
  return ranks;
}

inline Cell holders(const Layout& layout, const Coordinate& at) {
  const Mask copies = axes_of(layout, Placement::Kind::replicate);
  const Mask terms = partial_axes(layout);
  const bool has_terms = group_size(layout, terms) > 1;
  const std::string text = list(group_size(layout, copies), has_terms ? 4 : 8, ", ",
                                [&](Index i) { return terms_of(layout, terms, group_member(layout, copies, at, i)); });
  return {has_terms ? Cell::Kind::terms : Cell::Kind::held, text,
          first_members(layout, has_terms ? terms : copies, at)};
}

// A row or column of a table: a slice along some dimensions, and its holders' coordinates on the axes that split those.
struct Band {
  Box box;
  Coordinate at;
};

// The non-empty slices along `dims`, in the tensor's order.
inline std::vector<Band> bands_of(const Layout& layout, Mask dims) {
  std::vector<Band> bands(1, Band{whole_box(layout), {}});
  for (int d = 0; d < layout.dims; ++d) {
    const Chain chain = has(dims, d) ? chain_of(layout, d) : Chain{};
    for (int link = 0; link < chain.length; ++link) {
      const int axis = chain.axis[link];
      for (const Band& whole : std::exchange(bands, {})) {
        for (Band band = whole; band.at.at[axis] < layout.size[axis]; ++band.at.at[axis]) {
          const Range part = piece_along(layout, axis, {whole.box.offset[d], whole.box.extent[d]}, band.at.at[axis]);
          band.box.offset[d] = part.offset;
          band.box.extent[d] = part.extent;
          band.box.count = whole.box.count / whole.box.extent[d] * part.extent;
          if (part.extent > 0) bands.push_back(band);
        }
      }
    }
  }
  return bands;
}

// The dimension shown as columns: the last split one, unless that is the first of several dimensions.
inline Mask dims_across(const Layout& layout) {
  for (int d = layout.dims - 1; d > 0; --d) {
    if (group_size(layout, axes_splitting(layout, bit(d))) > 1) return bit(d);
  }
  return layout.dims == 1 ? bit(0) : 0;
}

inline Heading heading_of(const std::vector<Band>& bands, Index i, const Layout& layout) {
  if (i == omitted) return {"..."};
  const Box& box = bands[to_size(i)].box;
  return {bands.size() > 1 ? describe_box(box, layout) : "", static_cast<double>(box.count)};
}

inline std::string empty_pieces(const Layout& layout) {
  std::vector<Index> ranks;
  for (Index rank = 0; rank < group_size(layout, ~Mask{0}); ++rank) {
    if (box_of(layout, coordinate_of(layout.size, layout.axes, rank)).count == 0) ranks.push_back(rank);
  }
  const auto count = static_cast<Index>(ranks.size());
  if (count == 0) return "";
  return join({"empty on ",
               count > 8   ? join({count, " ranks: "})
               : count > 1 ? "ranks "
                           : "rank ",
               list(count, 8, ", ", [&](Index i) { return std::to_string(ranks[to_size(i)]); })});
}

inline void require_drawable(const Layout& layout, const AxisNames& names, const CallSite& site) {
  if (layout.axes == 0) fail(site, {"a LocalTensor lies on no mesh, so it has no layout to draw; print it instead"});
  if (!is_static(layout)) {
    fail(site, {"a drawing needs every size, and ", describe(layout, names), " on the mesh ",
                describe_sizes(layout, names), " lacks some; use layout_of<X>(sizes, shape), or draw a tensor"});
  }
  if (const Index ranks = group_size(layout, ~Mask{0}); ranks > most_ranks) {
    fail(site, {"a drawing has at most ", most_ranks, " ranks, and the mesh has ", ranks});
  }
}

inline void add_layout(Picture& picture, const std::string& name, const Layout& layout, const AxisNames& names) {
  Table& table = picture.tables.emplace_back();
  table.title.push_back(
      join({name, name.empty() ? "" : ": ", name_of(layout.dtype), describe_extents(layout.extent, layout.dims)}));
  table.title.push_back(describe_placements(layout, names));
  picture.explain(join({"Numbers are ranks of the mesh ", describe_sizes(layout, names), "."}));
  table.note = empty_pieces(layout);
  if (whole_box(layout).count == 0) return;
  if (group_size(layout, axes_of(layout, Placement::Kind::replicate)) > 1)
    picture.explain("Ranks in a list hold copies.");
  if (group_size(layout, partial_axes(layout)) > 1) {
    picture.explain(reduction_of(layout) == Reduction::sum ? "Ranks in a sum hold its terms."
                                                           : "Ranks in a max or min hold its terms.");
  }

  const std::vector<Band> rows = bands_of(layout, ~dims_across(layout));
  const std::vector<Band> columns = bands_of(layout, dims_across(layout));
  const std::vector<Index> across = selection(static_cast<Index>(columns.size()), most_columns);
  for (const Index c : across) table.columns.push_back(heading_of(columns, c, layout));
  for (const Index r : selection(static_cast<Index>(rows.size()), most_rows)) {
    table.rows.push_back(heading_of(rows, r, layout));
    std::vector<Cell>& cells = table.cells.emplace_back(across.size());
    for (std::size_t c = 0; c < across.size() && r != omitted; ++c) {
      if (across[c] == omitted) continue;
      Coordinate at = rows[to_size(r)].at;
      for (int a = 0; a < layout.axes; ++a) at.at[a] += columns[to_size(across[c])].at.at[a];
      cells[c] = holders(layout, at);
    }
  }
}

// One cell for each part of the piece that the rank at `at` has after `step`, naming the part's source.
inline std::vector<Cell> sources(const Step& step, const Coordinate& at) {
  const Layout& from = step.from;
  const Box needed = needed_box(step, at);
  std::vector<Cell> cells;
  if (needed.count > 0 && reduces(step.kind)) {
    cells.push_back({Cell::Kind::terms, join({describe_box(needed, from), " from ", terms_of(from, step.axes, at)}),
                     first_members(from, step.axes, at)});
  }
  if (needed.count == 0 || reduces(step.kind)) return cells;
  std::vector<Coordinate> senders;
  for (Index i = 0; i < group_size(from, step.axes); ++i) {
    const Coordinate member = group_member(from, step.axes, at, i);
    if (intersect(needed, box_of(from, member)).count > 0) senders.push_back(member);
  }
  for (const Index i : selection(static_cast<Index>(senders.size()), most_columns / 2)) {
    Cell& cell = cells.emplace_back();
    if (i == omitted) continue;
    const Index sender = rank_at(from, senders[to_size(i)]);
    const std::string part = describe_box(intersect(needed, box_of(from, senders[to_size(i)])), from);
    const bool is_own = sender == rank_at(from, at);
    cell.kind = is_own ? Cell::Kind::kept : Cell::Kind::held;
    cell.text = is_own ? part + " stays" : join({part, " from ", sender});
    cell.ranks.push_back(sender);
  }
  return cells;
}

inline void add_step(Picture& picture, const Step& step, const AxisNames& names, bool is_first) {
  Table& table = picture.tables.emplace_back();
  table.starts_line = true;
  table.title.push_back(join({is_first ? "" : "then ", name_of(step.kind), " over ", describe_axes(step.axes, names)}));
  for (const Index rank : selection(group_size(step.from, ~Mask{0}), most_rows)) {
    if (rank == omitted) {
      table.rows.push_back({"..."});
      table.cells.emplace_back(1);
    } else {
      const Coordinate at = coordinate_of(step.from.size, step.from.axes, rank);
      const Index bytes = elements_received(step, at) * size_of(step.from.dtype);
      table.rows.push_back({join({"rank ", rank, " receives ", bytes, " bytes"})});
      table.cells.push_back(sources(step, at));
    }
    if (table.columns.size() < table.cells.back().size()) table.columns.resize(table.cells.back().size());
  }
}

inline void add_redistribution(Picture& picture, const std::string& name, const Layout& from, const Layout& to,
                               const AxisNames& names) {
  const std::string prefix = name.empty() ? "" : name + ", ";
  add_layout(picture, prefix + "before", from, names);
  picture.tables.back().starts_line = true;
  add_layout(picture, prefix + "after", to, names);
  const Route route = route_between(from, to);
  int steps = 0;
  for (; steps < route.count && route.step[steps].kind != Collective::none; ++steps) {
    add_step(picture, route.step[steps], names, steps == 0);
  }
  if (steps > 0) return;
  Table& table = picture.tables.emplace_back();
  table.starts_line = true;
  table.title.emplace_back("no communication");
}

}  // namespace typeshard::detail::draw
