// What a drawing shows, before it is text or SVG.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "typeshard/core/index.hpp"
#include "typeshard/core/text.hpp"

namespace typeshard::detail::draw {

struct Cell {
  enum class Kind : std::uint8_t { held, terms, kept, omitted };

  Kind kind = Kind::omitted;
  std::string text = "...";
  // The first few that it stands for, which give it its colours.
  std::vector<Index> ranks{};
};

struct Heading {
  std::string text;
  // In proportion to its share of the tensor; 0 for the least room that will do.
  double weight = 0;
};

// A row may have fewer cells than there are columns.
struct Table {
  std::vector<std::string> title;
  std::vector<Heading> rows{};
  std::vector<Heading> columns{};
  std::vector<std::vector<Cell>> cells{};
  std::string note{};
  // Otherwise it goes beside the one before, where there is room for that.
  bool starts_line = false;
};

struct Picture {
  std::vector<Table> tables;
  std::vector<std::string> legend;

  void explain(const std::string& sentence) {
    for (const std::string& known : legend) {
      if (known == sentence) return;
    }
    legend.push_back(sentence);
  }
};

// Users' names may hold anything. What is no printable character becomes a question mark.
inline std::string printable(const std::string& text) {
  std::string out;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t length = to_size(printable_length(text.c_str() + at));
    out += length > 0 ? text.substr(at, length) : "?";
    at += length > 0 ? length : 1;
  }
  return out;
}

}  // namespace typeshard::detail::draw
