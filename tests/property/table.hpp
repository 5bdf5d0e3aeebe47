// Reads the table of docs/placement-rules.md, and applies its rules with no help from the library's.
#pragma once

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/pieces.hpp"
#include "support/ranks.hpp"

namespace property {

using namespace support;
using reference::length_of;
using Texts = std::vector<std::string>;

// Tests run from the repository's root, or from a build folder inside it.
inline std::string read_page() {
  std::string path = "docs/placement-rules.md";
  for (int up = 0; up < 6; ++up, path.insert(0, "../")) {
    std::string page;
    if (std::ifstream file(path); std::getline(file, page, '\0')) return page;
  }
  throw std::runtime_error("docs/placement-rules.md is not in this folder or above it");
}

inline Texts cut(const std::string& text, char separator) {
  Texts parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else if (c != ' ' || !parts.back().empty()) {
      parts.back() += c;
    }
  }
  for (std::string& part : parts) part.erase(part.find_last_not_of(' ') + 1);
  return parts;
}

inline bool names(const std::string& text, const std::string& name) { return mentions(text, "`" + name + "`"); }

// The letter that stands for the table's `32`.
inline constexpr char block = '#';

// Of a letter that is a number, or else -1.
inline Index fixed_extent(char letter) { return letter == '2' ? 2 : (letter == block ? 32 : -1); }

struct Row {
  Texts operands;
  // One string of letters for each operand, and then the result's.
  Texts letters;
  std::string elements, if_split, partial;

  bool is_integer(std::size_t k) const { return mentions(elements, "`" + operands[k] + "` integer"); }

  // Of an operand whose element type does not depend on the others'.
  std::optional<DType> own_type(std::size_t k) const {
    if (mentions(elements, "`" + operands[k] + "` `float`")) return DType::f32;
    if (mentions(elements, "`" + operands[k] + "` `Index`")) return DType::i64;
    return is_integer(k) ? std::optional(DType::i32) : std::nullopt;
  }

  std::string fate_of(char letter) const {
    for (const std::string& clause : cut(if_split, ';')) {
      if (names(cut(clause, ':')[0], letter == block ? "32" : std::string{letter})) return cut(clause, ':').at(1);
    }
    return "";
  }
};

// By each name in a row's first cell, with the words that follow it.
using Table = std::map<std::string, Row>;

inline Table parse_table(const std::string& page) {
  Table table;
  for (const std::string& line : cut(page, '\n')) {
    const Texts cells = cut(line, '|');
    if (cells.size() != 7 || !mentions(cells[2], "->")) continue;
    Row row{{}, {}, cells[3], cells[4], cells[5]};
    for (const std::string& term : cut(cut(cells[2], '`').at(1), ']')) {
      if (term.empty()) continue;
      Texts parts = cut(term, '[');
      if (parts[0] != "->") row.operands.push_back(cut(parts[0], ',').back());
      if (const std::size_t at = parts.at(1).find("32"); at != std::string::npos) parts[1].replace(at, 2, 1, block);
      std::erase(parts[1], ' ');
      row.letters.push_back(parts[1]);
    }
    const Texts spans = cut(cells[1], '`');
    for (std::size_t i = 1; i + 1 < spans.size(); i += 2) {
      table[spans[i] + (spans[i + 1].size() > 1 ? " " + spans[i + 1] : "")] = row;
    }
  }
  return table;
}

// One dimension: its letter, and its place among those that the letter stands for, counted from the last.
using Label = std::pair<char, Index>;
using Labels = std::vector<Label>;

struct Operand {
  Layout layout;
  Labels labels;
  // The dimensions that its type would make a static 1.
  unsigned units = 0;
  // Empty for the result of the step before.
  Dense whole;
};

inline Indices chain_along(const Layout& layout, Index dim) {
  Indices chain;
  for (int order = 0; order < layout.axes; ++order) {
    for (int a = 0; a < layout.axes; ++a) {
      if (layout.placement[a] == typeshard::detail::shard(int(dim), order)) chain.push_back(a);
    }
  }
  return chain;
}

struct Prediction {
  // Whether one device could compute it.
  bool is_defined = true;
  bool is_legal = true;
  bool may_communicate = false;
  Layout layout;
};

class Oracle {
 public:
  Oracle(const Row& row, const std::vector<Operand>& operands) : row_(row), operands_(operands) {
    for (std::size_t k = 0; k < operands.size(); ++k) meet(k);
  }

  // `extents` has those of the labels that no operand has.
  Prediction predict(const Labels& result, DType dtype, std::map<Label, Index> extents) {
    Layout& layout = answer_.layout;
    layout = with_shape(with_placements(operands_[0].layout, {}), dtype, {int(result.size())});
    for (const auto& [label, extent] : extents_) extents[label] = extent;
    for (int d = 0; d < layout.dims; ++d) layout.extent[d] = extents.emplace(item(result, d), 1).first->second;
    for (const auto& [label, chain] : chains_) {
      if (chain.empty() || row_.fate_of(label.first) == "dispatched") continue;
      split(label, chain, std::find(result.begin(), result.end(), label) - result.begin());
    }
    for (const auto& [label, chain] : chains_) {
      if (!chain.empty() && row_.fate_of(label.first) == "dispatched") dispatch(chain);
    }
    for (std::size_t k = 0; k < operands_.size(); ++k) admit_partial(k);
    demand(answer_.is_defined);
    return answer_;
  }

 private:
  void demand(bool holds) { answer_.is_legal = answer_.is_legal && holds; }

  void meet(std::size_t k) {
    const auto& [layout, labels, units, whole] = operands_[k];
    bool fits = layout.dtype == operands_[row_.is_integer(0) ? 1 : 0].layout.dtype;
    if (row_.elements.starts_with("floating")) fits = fits && is_floating(layout.dtype);
    if (mentions(row_.elements, "not `double`")) fits = fits && layout.dtype != DType::f64;
    if (const std::optional<DType> own = row_.own_type(k)) fits = layout.dtype == *own;
    if (row_.is_integer(k)) fits = !is_floating(layout.dtype);
    for (int d = 0; d < layout.dims; ++d) {
      const Label label = item(labels, d);
      Indices chain = chain_along(layout, d);
      if (label.first == '*' && (units >> d) % 2 == 1 && chain.empty()) continue;
      const Index fixed = fixed_extent(label.first);
      fits = fits && extents_.emplace(label, fixed < 0 ? layout.extent[d] : fixed).first->second == layout.extent[d];
      Indices& longest = chains_[label];
      if (chain.size() > longest.size()) std::swap(chain, longest);
      demand(std::equal(chain.begin(), chain.end(), longest.begin()));
    }
    answer_.is_defined = answer_.is_defined && fits;
  }

  static bool is_kind(const std::string& text, Reduction kind) {
    return mentions(text, kind == Reduction::sum ? "Sum" : (kind == Reduction::max ? "Max" : "Min"));
  }

  void split(Label label, const Indices& chain, Index dim) {
    const std::string fate = row_.fate_of(label.first);
    const bool is_kept = dim < answer_.layout.dims;
    if (fate.empty() && !is_kept) throw std::runtime_error("the table omits the fate of a dimension that is dropped");
    demand(fate != "refused");
    for (Index order = 0; order < length_of(chain); ++order) {
      const Index axis = item(chain, order);
      demand(!splits_[axis]);
      splits_[axis] = true;
      if (fate == "exchanged" && answer_.layout.size[axis] > 1) answer_.may_communicate = true;
      if (is_kept) answer_.layout.placement[axis] = typeshard::detail::shard(int(dim), int(order));
      for (const Reduction kind : {Reduction::sum, Reduction::max, Reduction::min}) {
        if (is_kind(fate, kind)) answer_.layout.placement[axis] = typeshard::detail::partial(kind);
      }
    }
  }

  // Once the tokens' splits are known.
  void dispatch(const Indices& chain) {
    for (const Index axis : chain) {
      if (!splits_[axis]) {
        answer_.layout.placement[axis] = typeshard::detail::partial(Reduction::sum);
      } else if (answer_.layout.size[axis] > 1) {
        answer_.may_communicate = true;
      }
    }
  }

  void admit_partial(std::size_t k) {
    const Layout& layout = operands_[k].layout;
    Layout& result = answer_.layout;
    if (partial_axes(layout) == 0) return;
    const Texts clauses = cut(row_.partial, ';');
    const bool follows = clauses.size() > 1 && clauses[1] == "`" + row_.operands[k] + "` where the product is";
    demand(follows || names(clauses[0], row_.operands[k]));
    demand(clauses[0].starts_with("any kind") || is_kind(clauses[0], reduction_of(layout)));
    demand(partial_axes(result) == 0 || reduction_of(result) == reduction_of(layout));
    if (mentions(clauses[0], " or ") && !follows) demand(++partial_operands_ == 1);
    if (mentions(clauses[0], "in floating point")) demand(is_floating(layout.dtype));
    if (mentions(clauses[0], "if it widens")) demand(layout.dtype == DType::f32 && result.dtype == DType::f64);
    for (int a = 0; a < layout.axes; ++a) {
      if (!layout.placement[a].is_partial()) continue;
      demand(follows ? result.placement[a].is_partial() : !splits_[a]);
      result.placement[a] = layout.placement[a];
    }
  }

  const Row& row_;
  const std::vector<Operand>& operands_;
  std::map<Label, Index> extents_;
  std::map<Label, Indices> chains_;
  bool splits_[typeshard::detail::max_axes] = {};
  int partial_operands_ = 0;
  Prediction answer_;
};

inline bool may_reshape(const Layout& from, const Layout& to) {
  for (int a = 0; a < from.axes; ++a) {
    const Placement& p = from.placement[a];
    if (p.is_shard() ? !to.placement[a].is_shard() : to.placement[a] != p) return false;
  }
  for (Index rank = 0; rank < ranks_of(from); ++rank) {
    if (positions_on(from, rank).values != positions_on(to, rank).values) return false;
  }
  return true;
}

}  // namespace property
