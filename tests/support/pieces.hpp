// Lays a reference tensor out on a mesh, by a splitting rule that shares no code with the library's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

#include "support/reference.hpp"
#include "support/splits.hpp"
#include "typeshard/sharding.hpp"

namespace support {

using reference::Dense;
using reference::Indices;
using reference::item;
using reference::Values;
using typeshard::Index;
using typeshard::detail::DType;
using typeshard::detail::Layout;
using typeshard::detail::Placement;
using typeshard::detail::Reduction;

inline Indices shape_of(const Layout& layout) { return {layout.extent, layout.extent + layout.dims}; }

inline Index ranks_of(const Layout& layout) { return reference::count_of({layout.size, layout.size + layout.axes}); }

inline Index coordinate_on(const Layout& layout, Index rank, int axis) {
  for (int a = layout.axes - 1; a > axis; --a) rank /= layout.size[a];
  return rank % layout.size[axis];
}

// Numbers a rank among those that differ from it only on the axes of one kind.
inline Index number_among(const Layout& layout, Index rank, Placement::Kind kind) {
  Index number = 0;
  for (int a = 0; a < layout.axes; ++a) {
    if (layout.placement[a].kind == kind) number = number * layout.size[a] + coordinate_on(layout, rank, a);
  }
  return number;
}

// The row-major positions, in the whole tensor, of the elements of a rank's piece.
inline Dense positions_on(const Layout& layout, Index rank) {
  Indices first(shape_of(layout).size());
  Indices extents = shape_of(layout);
  const oracle::Rules rules = rules_of(layout);
  for (int order = 0; order < layout.axes; ++order) {
    for (int a = 0; a < layout.axes; ++a) {
      const Placement& p = layout.placement[a];
      if (!p.is_shard() || p.order != order) continue;
      oracle::Numbers indices(std::size_t(item(extents, p.dim)));
      std::iota(indices.begin(), indices.end(), item(first, p.dim));
      indices = oracle::deal(indices, layout.size[a], coordinate_on(layout, rank, a), item(rules, a));
      item(first, p.dim) = indices.empty() ? 0 : indices[0];
      item(extents, p.dim) = std::ssize(indices);
    }
  }
  return reference::generate(extents, [&](const Indices& index) {
    Index position = 0;
    for (int d = 0; d < layout.dims; ++d) position = position * layout.extent[d] + item(first, d) + item(index, d);
    return double(position);
  });
}

// A rank's piece of `whole`, or its term. Terms have mixed signs and are not proportional to each other.
inline Dense piece_on(const Layout& layout, Index rank, const Dense& whole) {
  const Index own = number_among(layout, rank, Placement::Kind::partial);
  const Index terms = number_among(layout, ranks_of(layout) - 1, Placement::Kind::partial) + 1;
  const Reduction reduction = reduction_of(layout);
  Dense piece = positions_on(layout, rank);
  for (double& value : piece.values) {
    const auto position = static_cast<Index>(value);
    const Index decisive = reference::scrambled(-1, position, terms);
    const auto noise = [=](Index term) { return double(reference::scrambled(term, position, 7) - 3); };
    value = whole[position];
    if (reduction != Reduction::sum) {
      value += own == decisive ? 0 : (reduction == Reduction::max ? -1 : 1) * (noise(own) + 4);
    } else if (own != decisive) {
      value = noise(own);
    } else {
      for (Index term = 0; term < terms; ++term) value -= term == own ? 0 : noise(term);
    }
  }
  return piece;
}

// Calls visit(T{}) with the type that `type` stands for.
template <class Visit>
void with_element(DType type, Visit visit) {
  if (type == DType::f32) visit(float{});
  if (type == DType::f64) visit(double{});
  if (type == DType::bf16) visit(typeshard::bf16{});
  if (type == DType::f16) visit(typeshard::f16{});
  if (type == DType::i32) visit(std::int32_t{});
  if (type == DType::i64) visit(std::int64_t{});
  if (type == DType::u32) visit(std::uint32_t{});
  if (type == DType::u64) visit(std::uint64_t{});
  if (type == DType::i8) visit(std::int8_t{});
  if (type == DType::i16) visit(std::int16_t{});
}

inline Values decoded(DType type, const void* data, std::size_t count) {
  Values values(count);
  for (std::size_t i = 0; i < count; ++i) {
    with_element(type, [&]<class T>(T element) {
      std::memcpy(static_cast<void*>(&element), static_cast<const char*>(data) + i * sizeof(T), sizeof(T));
      values[i] = static_cast<double>(element);
    });
  }
  return values;
}

inline typeshard::detail::Extents extents_of(const Indices& shape) {
  typeshard::detail::Extents extents;
  for (const Index extent : shape) extents.at[extents.dims++] = extent;
  return extents;
}

// Negative values wrap into unsigned types, as the terms of a difference do.
inline typeshard::detail::Array array_from(const typeshard::detail::DeviceMesh& mesh, const Layout& layout,
                                           const Dense& whole) {
  const Dense piece = piece_on(layout, mesh.index(), whole);
  std::vector<std::uint64_t> memory(piece.values.size());
  auto* next = reinterpret_cast<char*>(memory.data());
  for (const double value : piece.values) {
    with_element(layout.dtype, [&]<class T>(T element) {
      element = std::is_unsigned_v<T> ? static_cast<T>(static_cast<Index>(value)) : static_cast<T>(value);
      std::memcpy(next, &element, sizeof(T));
      next += sizeof(T);
    });
  }
  return make_from_piece({mesh, layout.dtype, extents_of(whole.shape), pack_placements(layout)},
                         typeshard::detail::Foreign{memory.data(), extents_of(piece.shape), true},
                         {"a test", typeshard::detail::SourceLocation{}});
}

// `whole` as a tensor of type X, whatever its placements.
template <class X>
X place(const typeshard::detail::MeshHandle& mesh, const Dense& whole) {
  namespace detail = typeshard::detail;
  const Layout& declared = detail::Traits<X>::declared;
  const detail::CallSite site{"a test", detail::SourceLocation{}};
  const detail::DeviceMesh& ranks = declared.axes > 0 ? device_mesh_of(mesh) : detail::alone_in(mesh, site);
  const Layout layout = with_shape(ranks.grid().layout, declared.dtype, extents_of(whole.shape));
  return X(converted(array_from(ranks, with_placements(layout, pack_placements(declared)), whole),
                     detail::declared_extents<typename X::shape_type>, site));
}

}  // namespace support
