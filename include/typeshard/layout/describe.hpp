// Formats layouts as text, for error messages and printing.
#pragma once

#include <string>

#include "typeshard/core/error.hpp"
#include "typeshard/layout/box.hpp"
#include "typeshard/layout/layout.hpp"

namespace typeshard::detail {

struct AxisNames {
  const char* at[max_axes] = {};
};

TYPESHARD_COLD inline std::string describe_extents(const Index* extents, int dims) {
  std::string out = join({"["});
  for (int d = 0; d < dims; ++d) append(out, {d > 0 ? ", " : "", extents[d] == dyn ? Word("dyn") : Word(extents[d])});
  append(out, {"]"});
  return out;
}

TYPESHARD_COLD inline std::string describe_placement(Index code) {
  const Placement p = decode_placement(code);
  if (p.is_shard()) return p.order == 0 ? join({"Shard<", p.dim, ">"}) : join({"Shard<", p.dim, ", ", p.order, ">"});
  constexpr const char* partials[] = {"Partial<Sum>", "Partial<Max>", "Partial<Min>"};
  return join({p.is_partial() ? partials[static_cast<int>(p.reduction)] : "Replicate"});
}

inline void append_split(std::string& out, const Layout& layout, int axis) {
  if (const SplitRule* split = split_of(layout, axis)) append(out, {" by ", split->text});
}

// (dp: Shard<0>, tp: Replicate)
TYPESHARD_COLD inline std::string describe_placements(const Layout& layout, const AxisNames& names) {
  std::string out = join({"("});
  for (int a = 0; a < layout.axes; ++a) {
    append(out, {a > 0 ? ", " : "", names.at[a], ": ", describe_placement(encode_placement(layout, a))});
    if (layout.placement[a].is_shard()) append_split(out, layout, a);
  }
  append(out, {")"});
  return out;
}

// float[7, 8] (dp: Shard<0>, tp: Replicate)
TYPESHARD_COLD inline std::string describe(const Layout& layout, const AxisNames& names) {
  std::string out = join({name_of(layout.dtype), describe_extents(layout.extent, layout.dims)});
  if (layout.axes > 0) append(out, {" ", describe_placements(layout, names)});
  return out;
}

// (dp: 2, tp: 3 by Shares{2, 1, 1})
TYPESHARD_COLD inline std::string describe_sizes(const Layout& layout, const AxisNames& names) {
  std::string out = join({"("});
  for (int a = 0; a < layout.axes; ++a) {
    append(out, {a > 0 ? ", " : "", names.at[a], ": ", layout.size[a] == dyn ? Word("dyn") : Word(layout.size[a])});
    append_split(out, layout, a);
  }
  append(out, {")"});
  return out;
}

// [3:6, :]
TYPESHARD_COLD inline std::string describe_box(const Box& box, const Layout& whole) {
  std::string out = join({"["});
  for (int d = 0; d < box.dims; ++d) {
    const bool is_all = box.extent[d] == whole.extent[d];
    append(out, {d > 0 ? ", " : "", is_all ? ":" : join({box.offset[d], ":", box.offset[d] + box.extent[d]})});
  }
  append(out, {"]"});
  return out;
}

// dp x tp
TYPESHARD_COLD inline std::string describe_axes(Mask axes, const AxisNames& names) {
  std::string out;
  for (int a = 0; a < max_axes; ++a) {
    if (has(axes, a)) append(out, {out.empty() ? "" : " x ", names.at[a]});
  }
  return out;
}

}  // namespace typeshard::detail
