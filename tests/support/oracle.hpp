// Where elements lie, worked out from lists of indices. It shares no code, and no method, with the planner.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

namespace oracle {

using Number = std::int64_t;
using Numbers = std::vector<Number>;

// One axis's placement: 'R', 'S' with a dimension and a depth, or a pending '+', '>' (max) or '<' (min).
struct Spot {
  char kind = 'R';
  int dim = 0;
  int depth = 0;

  bool is_partial() const { return kind != 'R' && kind != 'S'; }
};

using Spots = std::vector<Spot>;

inline std::string name(const Spots& spots) {
  std::string text;
  for (const Spot& spot : spots) {
    text += spot.kind;
    text += spot.kind == 'S' ? std::to_string(spot.dim) + "." + std::to_string(spot.depth) + " " : " ";
  }
  return text;
}

inline Numbers coordinates(const Numbers& mesh, Number rank) {
  Numbers at(mesh.size());
  for (std::size_t axis = mesh.size(); axis-- > 0; rank /= mesh[axis]) at[axis] = rank % mesh[axis];
  return at;
}

// Deals out a list as torch.chunk does: equal runs, as short as will use it up, until none is left.
inline Numbers chunk(const Numbers& list, Number parts, Number part) {
  Number run = 0;
  while (run * parts < static_cast<Number>(list.size())) ++run;
  Numbers kept;
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (static_cast<Number>(i) / run == part) kept.push_back(list[i]);
  }
  return kept;
}

// How an axis cuts: by torch.chunk ('c'), in balanced blocks of values[0] ('b'), or by the shares in `values` ('s').
struct Rule {
  char kind = 'c';
  Numbers values{};
};

using Rules = std::vector<Rule>;

inline Numbers deal(const Numbers& list, Number parts, Number part, const Rule& rule) {
  if (rule.kind == 'c') return chunk(list, parts, part);
  const auto count = static_cast<Number>(list.size());
  Numbers owners;
  if (rule.kind == 'b') {
    // Blocks are dealt like cards, and then put in order. Only the very last can be short.
    for (Number block = 0; block * rule.values[0] < count; ++block) owners.push_back(block % parts);
    std::sort(owners.begin(), owners.end());
  }
  const Number all = std::accumulate(rule.values.begin(), rule.values.end(), Number{0});
  Numbers kept;
  for (Number i = 0; i < count; ++i) {
    Number owner = rule.kind == 'b' ? owners[static_cast<std::size_t>(i / rule.values[0])] : 0;
    // An element goes to the first rank whose shares, with all before them, reach its far end.
    for (Number reach = rule.values[0]; rule.kind == 's' && reach * count < (i + 1) * all;)
      reach += rule.values[static_cast<std::size_t>(++owner)];
    if (owner == part) kept.push_back(list[static_cast<std::size_t>(i)]);
  }
  return kept;
}

// The rule that a text such as "Shares{5, 0, 2}" spells.
inline Rule rule_named(const std::string& text) {
  Rule rule{text.empty() ? 'c' : (text[0] == 'S' ? 's' : 'b')};
  if (text.starts_with("Balanced")) return {'b', {1}};
  for (std::size_t at = text.find('{'); at != std::string::npos; at = text.find(',', at + 1))
    rule.values.push_back(std::stoll(text.substr(at + 1)));
  return rule;
}

// The row-major positions, in ascending order, of the elements that a rank holds.
inline Numbers held(const Numbers& shape, const Numbers& mesh, const Spots& spots, Number rank,
                    const Rules& rules = {}) {
  const Numbers at = coordinates(mesh, rank);
  Numbers positions{0};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    Numbers indices(static_cast<std::size_t>(shape[dim]));
    std::iota(indices.begin(), indices.end(), 0);
    for (int depth = 0; depth < 5; ++depth) {
      for (std::size_t axis = 0; axis < mesh.size(); ++axis) {
        const Spot& spot = spots[axis];
        if (spot.kind == 'S' && spot.dim == static_cast<int>(dim) && spot.depth == depth)
          indices = deal(indices, mesh[axis], at[axis], axis < rules.size() ? rules[axis] : Rule{});
      }
    }
    Numbers longer;
    for (const Number position : positions) {
      for (const Number index : indices) longer.push_back(position * shape[dim] + index);
    }
    positions = longer;
  }
  return positions;
}

// How many of `needed` are not among `have`.
inline Number missing(const Numbers& needed, const Numbers& have) {
  return std::count_if(needed.begin(), needed.end(),
                       [&](Number position) { return !std::binary_search(have.begin(), have.end(), position); });
}

// Every layout once: each axis replicated, pending as `partial` if that is not 0, or anywhere in any dimension's
// order of splits.
inline std::vector<Spots> all_layouts(int dims, int axes, char partial = 0) {
  std::vector<Spots> layouts{{}};
  for (int axis = 0; axis < axes; ++axis) {
    std::vector<Spots> longer;
    for (const Spots& spots : layouts) {
      const auto add = [&](Spot last) {
        longer.push_back(spots);
        for (Spot& spot : longer.back())
          spot.depth += last.kind == 'S' && spot.kind == 'S' && spot.dim == last.dim && spot.depth >= last.depth;
        longer.back().push_back(last);
      };
      add({'R'});
      if (partial != 0) add({partial});
      for (int dim = 0; dim < dims; ++dim) {
        const auto splits = std::count_if(spots.begin(), spots.end(),
                                          [&](const Spot& spot) { return spot.kind == 'S' && spot.dim == dim; });
        for (int depth = 0; depth <= splits; ++depth) add({'S', dim, depth});
      }
    }
    layouts = longer;
  }
  return layouts;
}

}  // namespace oracle
