// The contents of a drawing, independent of whether it is rendered as text or as SVG.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "typeshard/core/index.hpp"

namespace typeshard::detail::draw {

struct Cell {
  enum class Kind : std::uint8_t { held, terms, kept, omitted };

  Kind kind = Kind::omitted;
  std::string text = "...";
  // The first few ranks of the cell, which choose its colours.
  std::vector<Index> ranks{};
};

struct Heading {
  std::string text;
  // Proportional to the row's or column's share of the tensor; 0 for the smallest size that fits the text.
  double weight = 0;
};

// A row may have fewer cells than there are columns.
struct Table {
  std::vector<std::string> title;
  std::vector<Heading> rows{};
  std::vector<Heading> columns{};
  std::vector<std::vector<Cell>> cells{};
  std::string note{};
  // If false, the table goes beside the previous one where there is room.
  bool starts_line = false;
};

struct Picture {
  std::vector<Table> tables;
  std::vector<std::string> legend;

  void explain(const std::string& sentence) {
    if (std::ranges::find(legend, sentence) == legend.end()) legend.push_back(sentence);
  }
};

}  // namespace typeshard::detail::draw
