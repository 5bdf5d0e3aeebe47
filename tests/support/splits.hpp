// Gives tests mesh views with splitting rules at run time, so that no test is compiled again for them.
#pragma once

#include <cstddef>

#include "support/oracle.hpp"
#include "support/ranks.hpp"

namespace support {

// Only the spelling is taken from the library.
inline oracle::Rules rules_of(const typeshard::detail::Layout& layout) {
  oracle::Rules rules;
  for (int a = 0; a < layout.axes; ++a)
    rules.push_back(oracle::rule_named(split_of(layout, a) != nullptr ? split_of(layout, a)->text : ""));
  return rules;
}

// A rule for an axis of so many ranks, one of several. Most leave the first rank, or one in the middle, with least.
inline oracle::Rule some_rule(typeshard::Index ranks, typeshard::Index choice) {
  const oracle::Numbers patterns[] = {{0, 3, 1}, {1, 0, 0, 4}, {1, 2, 5}};
  if (choice % 5 >= 3) return {'b', {choice % 5 == 3 ? 1 : 2}};
  const oracle::Numbers& pattern = patterns[choice % 5];
  oracle::Rule rule{'s'};
  for (std::size_t i = 0; i < std::size_t(ranks); ++i) rule.values.push_back(pattern[i % pattern.size()]);
  if (ranks == 1) rule.values[0] = 1;
  return rule;
}

template <class D, class... Axes>
typeshard::Mesh<D, Axes...> with_rules(typeshard::Mesh<D, Axes...> mesh, const oracle::Rules& rules) {
  std::size_t axis = 0;
  const auto apply = [&]<class A>(A /*axis*/, const oracle::Rule& rule) {
    if constexpr (A::size == typeshard::dyn) {
      if (rule.kind == 's') mesh = with_split<A>(mesh, typeshard::Shares(rule.values));
      if (rule.kind == 'b') mesh = with_split<A>(mesh, typeshard::MultipleOf{rule.values[0]});
    }
  };
  (apply(Axes{}, rules.at(axis++)), ...);
  return mesh;
}

// The mesh with one of some_rule's rules on every axis.
template <class M>
M split_view(const M& mesh, typeshard::Index choice) {
  const typeshard::detail::Layout& grid = device_mesh_of(mesh).grid().layout;
  oracle::Rules rules;
  for (int a = 0; a < grid.axes; ++a)
    rules.push_back(some_rule(grid.size[a], choice + typeshard::Index{2} * (grid.axes - 1 - a)));
  return with_rules(mesh, rules);
}

// From here on, this rank's products overlap their collectives, however small they are.
inline void use_chunks(const typeshard::detail::MeshHandle& mesh) {
  device_mesh_of(mesh).rank().force_chunk_size({1, 1});
}

// As on_mesh, and then again on such a view, with products in chunks.
template <class M, class F>
void on_mesh_and_view(const Sizes& sizes, F&& body) {
  on_mesh<M>(sizes, [&](const M& mesh) {
    body(mesh);
    use_chunks(mesh);
    if (mesh.size() > 1) body(split_view(mesh, mesh.size() + sizes[0] + 2));
  });
}

}  // namespace support
