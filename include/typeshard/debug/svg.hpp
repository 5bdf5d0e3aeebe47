// Renders a Picture as SVG, with a colour for each rank and a background of its own, so that it is legible on any page.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "typeshard/core/error.hpp"
#include "typeshard/core/text.hpp"
#include "typeshard/debug/picture.hpp"

namespace typeshard::detail::draw {

// Lengths are whole pixels, so that no locale can put a decimal comma in them.
class Svg {
 public:
  static std::string of(const Picture& picture) {
    Svg svg;
    for (const Table& table : picture.tables) svg.add(table);
    svg.add_legend(picture.legend);
    const Index width = svg.right_ + border;
    const Index height = svg.bottom_ + border;
    return join({R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", width, R"(" height=")", height,
                 R"(" viewBox="0 0 )", width, " ", height, R"(" font-size="12" fill="#1f2328" font-family=")", fonts,
                 "\">\n<style>", dark_style, "</style>\n",
                 R"(<rect class="page" width="100%" height="100%" rx="6" fill="#f6f8fa"/>)", "\n", svg.body_,
                 "</svg>\n"});
  }

 private:
  static constexpr Index border = 12;
  static constexpr Index between = 20;
  static constexpr Index line = 16;
  static constexpr Index padding = 6;
  // The offset between the stacked rectangles of a cell that several ranks hold.
  static constexpr Index stack_offset = 4;
  static constexpr Index least_width = 64;
  static constexpr Index usual_height = 104;
  static constexpr Index page_width = 900;
  static constexpr const char* fonts = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace";
  static constexpr const char* dark_style =
      "@media (prefers-color-scheme: dark) { .page { fill: #161b22 } .label { fill: #e6edf3 } }";

  // In pixels. UTF-8 characters of three bytes or more count as two columns.
  static Index width_of(const std::string& text) {
    Index columns = 0;
    for (const char c : replace_unprintable(text)) {
      const auto byte = static_cast<unsigned char>(c);
      columns += byte >= 0xe0 ? 2 : byte >> 6 == 2 ? 0 : 1;
    }
    return ceil_div(columns * 73, 10);
  }

  static Index depth_of(const Cell& cell) { return stack_offset * max(static_cast<Index>(cell.ranks.size()) - 1, 0); }

  // Grows `sizes` towards their headings' proportions, until they add up to at least `total`.
  static void scale(std::vector<Index>& sizes, const std::vector<Heading>& headings, Index total) {
    double sum = 0;
    double heaviest = 0;
    for (const Heading& heading : headings) {
      sum += heading.weight;
      heaviest = std::max(heaviest, heading.weight);
    }
    if (sum == 0) return;
    const auto widest = static_cast<double>(*std::max_element(sizes.begin(), sizes.end()));
    const double unit = std::max(static_cast<double>(total) / sum, widest / heaviest);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      sizes[i] = max(sizes[i], static_cast<Index>(headings[i].weight * unit + 0.25));
    }
  }

  void write(Index x, Index baseline, const char* attributes, const std::string& text) {
    if (text.empty()) return;
    append(body_, {"<text x=\"", x, "\" y=\"", baseline, "\" ", attributes, ">"});
    for (const char c : replace_unprintable(text)) {
      body_ += c == '<' ? "&lt;" : c == '>' ? "&gt;" : c == '&' ? "&amp;" : std::string(1, c);
    }
    body_ += "</text>\n";
  }

  void add(const Cell& cell, Index x, Index y, Index width, Index height) {
    constexpr const char* colours[] = {"#9ecbff", "#ffc58a", "#a5e0a0", "#dcb8f5", "#f7e588", "#8fe0dc",
                                       "#ffb3c1", "#c9cfa0", "#c2c6ff", "#e3c3a8", "#cfeeff"};
    const Index depth = depth_of(cell);
    const bool is_filled = cell.kind == Cell::Kind::held || cell.kind == Cell::Kind::terms;
    for (auto layer = static_cast<Index>(cell.ranks.size()) - 1; layer >= 0; --layer) {
      append(body_,
             {"<rect x=\"", x + layer * stack_offset, "\" y=\"", y + depth - layer * stack_offset, "\" width=\"",
              width - depth, "\" height=\"", height - depth, "\" fill=\"",
              is_filled ? colours[to_size(cell.ranks[to_size(layer)]) % std::size(colours)] : "none",
              R"(" stroke="#6e7781")", cell.kind == Cell::Kind::terms ? R"( stroke-dasharray="4 2")" : "", "/>\n"});
    }
    write(x + (width - depth) / 2, y + (height + depth) / 2 + 4,
          is_filled ? R"(text-anchor="middle")" : R"(class="label" text-anchor="middle")", cell.text);
  }

  void add(const Table& table) {
    Index margin = 0;
    for (const Heading& row : table.rows) margin = max(margin, row.text.empty() ? 0 : width_of(row.text) + padding);
    std::vector<Index> widths;
    widths.reserve(table.columns.size());
    for (const Heading& column : table.columns) widths.push_back(width_of(column.text) + padding);
    std::vector<Index> heights(table.rows.size(), line + 2);
    for (std::size_t r = 0; r < heights.size(); ++r) {
      for (std::size_t c = 0; c < table.cells[r].size(); ++c) {
        const Cell& cell = table.cells[r][c];
        widths[c] = max(widths[c], width_of(cell.text) + 2 * padding + depth_of(cell));
        heights[r] = max(heights[r], line + 2 + depth_of(cell));
      }
    }
    const bool has_headings = !table.columns.empty() && !table.columns[0].text.empty();
    scale(widths, table.columns, least_width);
    scale(heights, table.rows, usual_height - (has_headings ? line : 0));

    Index width = margin;
    for (const Index column : widths) width += column;
    for (const std::string& text : table.title) width = max(width, width_of(text));
    width = max(width, width_of(table.note));
    if (left_ > border && (table.starts_line || left_ + width > page_width)) {
      left_ = border;
      top_ = bottom_ + border;
    }

    Index y = top_;
    for (const std::string& text : table.title) {
      write(left_, y + 11, y == top_ ? R"(class="label" font-weight="bold")" : R"(class="label")", text);
      y += line;
    }
    y += padding + (has_headings ? line : 0);
    for (std::size_t r = 0; r < heights.size(); y += heights[r++]) {
      Index x = left_ + margin;
      write(x - padding, y + heights[r] / 2 + 4, R"(class="label" text-anchor="end")", table.rows[r].text);
      for (std::size_t c = 0; c < table.cells[r].size(); x += widths[c++]) {
        if (r == 0) write(x + widths[c] / 2, y - 5, R"(class="label" text-anchor="middle")", table.columns[c].text);
        add(table.cells[r][c], x, y, widths[c], heights[r]);
      }
    }
    if (!table.note.empty()) write(left_, (y += line), R"(class="label")", table.note);
    right_ = max(right_, left_ + width);
    bottom_ = max(bottom_, y);
    left_ += width + between;
  }

  void add_legend(const std::vector<std::string>& sentences) {
    Index x = border;
    bottom_ += line + padding;
    for (const std::string& sentence : sentences) {
      if (x > border && x + width_of(sentence) > right_) {
        x = border;
        bottom_ += line;
      }
      write(x, bottom_, R"(class="label")", sentence);
      right_ = max(right_, x + width_of(sentence));
      x += width_of(sentence + ' ');
    }
  }

  std::string body_;
  // The position of the next table.
  Index left_ = border;
  Index top_ = border;
  // The bounds of everything drawn so far.
  Index right_ = border;
  Index bottom_ = 0;
};

}  // namespace typeshard::detail::draw
