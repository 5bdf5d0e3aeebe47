// Renders a Picture as plain text, for a terminal.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "typeshard/core/text.hpp"
#include "typeshard/debug/picture.hpp"

namespace typeshard::detail::draw {

inline std::string padded(const std::string& text, std::size_t width) {
  return text + std::string(width - text.size(), ' ');
}

inline void add_line(std::string& out, const std::string& line) {
  out += replace_unprintable(line.substr(0, line.find_last_not_of(' ') + 1)) + '\n';
}

inline void add_grid(std::string& out, const Table& table) {
  std::size_t margin = 0;
  for (const Heading& row : table.rows) margin = std::max(margin, row.text.empty() ? 0 : row.text.size() + 1);
  std::vector<std::size_t> widths;
  widths.reserve(table.columns.size());
  for (const Heading& column : table.columns) widths.push_back(column.text.size());
  for (const std::vector<Cell>& row : table.cells) {
    for (std::size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].text.size());
  }

  std::string headings = padded("", margin);
  std::string rule = headings + '+';
  for (std::size_t c = 0; c < widths.size(); ++c) {
    headings += "  " + padded(table.columns[c].text, widths[c] + 1);
    rule += std::string(widths[c] + 2, '-') + '+';
  }
  if (!table.columns[0].text.empty()) add_line(out, headings);
  add_line(out, rule);
  for (std::size_t r = 0; r < table.rows.size(); ++r) {
    std::string line = padded(table.rows[r].text, margin) + '|';
    for (std::size_t c = 0; c < widths.size(); ++c) {
      line += ' ' + padded(c < table.cells[r].size() ? table.cells[r][c].text : "", widths[c]) + " |";
    }
    add_line(out, line);
    add_line(out, rule);
  }
}

inline std::string spaced(const std::vector<std::string>& parts) {
  std::string line;
  for (const std::string& part : parts) line.append(line.empty() ? "" : " ").append(part);
  return line;
}

inline std::string as_text(const Picture& picture) {
  std::string out;
  for (const Table& table : picture.tables) {
    if (!out.empty()) out += '\n';
    add_line(out, spaced(table.title));
    if (!table.columns.empty()) add_grid(out, table);
    if (!table.note.empty()) add_line(out, table.note);
  }
  if (!picture.legend.empty()) add_line(out, spaced(picture.legend));
  return out;
}

}  // namespace typeshard::detail::draw
