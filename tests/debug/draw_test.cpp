// Reads drawings back, and holds them to the boxes and bytes of the planner.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/draw.hpp"

namespace {

using namespace typeshard;
using support::error_of;
using support::mentions;
using support::Plane;

template <class... P>
using Matrix = Tensor<float, Shape<dyn, dyn>, Plane, P...>;

constexpr detail::AxisNames abc{{"a", "b", "c"}};

std::vector<std::string> parts_of(const std::string& text, char gap) {
  std::vector<std::string> parts;
  std::istringstream in(text);
  for (std::string part; std::getline(in, part, gap);) parts.push_back(part);
  return parts;
}

std::vector<Index> numbers_in(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return c < '0' || c > '9'; }, ' ');
  std::vector<Index> numbers;
  std::istringstream in(text);
  for (Index number = 0; in >> number;) numbers.push_back(number);
  return numbers;
}

// Narrows `box` to the first subscript in `text`, if it has one.
detail::Box narrowed(detail::Box box, const std::string& text) {
  const std::size_t open = text.find('[');
  if (open == std::string::npos) return box;
  int d = 0;
  for (const std::string& range : parts_of(text.substr(open, text.find(']', open) - open), ',')) {
    if (const std::vector<Index> ends = numbers_in(range); !ends.empty()) {
      box.count = box.count / box.extent[d] * (ends.at(1) - ends[0]);
      box.offset[d] = ends[0];
      box.extent[d] = ends[1] - ends[0];
    }
    ++d;
  }
  return box;
}

detail::Box held_by(const detail::Layout& layout, Index rank) {
  return box_of(layout, detail::coordinate_of(layout.size, layout.axes, rank));
}

// Small enough that nothing is left out of its drawing.
detail::Layout any_tensor(std::mt19937& random) {
  constexpr Index meshes[][3] = {{1, 1, 1}, {2, 2, 1}, {1, 3, 1}, {4, 1, 1}, {2, 1, 2}};
  detail::Layout layout{detail::DType::f32, static_cast<int>(random() % 7), 3};
  std::copy_n(meshes[random() % 5], 3, layout.size);
  for (int d = 0; d < layout.dims; ++d)
    layout.extent[d] = random() % 40 == 0 ? 0 : static_cast<Index>(random() % 7) + 1;
  return layout;
}

detail::Layout placed(detail::Layout layout, std::mt19937& random) {
  const auto reduction = static_cast<detail::Reduction>(random() % 3);
  for (int a = 0; a < layout.axes; ++a) {
    const auto choice = random() % 6;
    if (choice == 0) layout.placement[a] = detail::partial(reduction);
    if (choice < 2 || layout.dims == 0) continue;
    const auto dim = static_cast<int>(random() % detail::to_size(layout.dims));
    layout.placement[a] = detail::shard(dim, static_cast<int>(random() % 2));
  }
  renumber(layout);
  return layout;
}

}  // namespace

TEST_CASE("a grid shows uneven, empty, nested, replicated and Partial pieces") {
  CHECK(draw_text(layout_of<Matrix<Shard<0>, Shard<1>>>({2, 3}, Shape<7, 2>{})) ==
        "float[7, 2] (dp: Shard<0>, tp: Shard<1>)\n"
        "           [:, 0:1]   [:, 1:2]\n"
        "         +----------+----------+\n"
        "[0:4, :] | 0        | 1        |\n"
        "         +----------+----------+\n"
        "[4:7, :] | 3        | 4        |\n"
        "         +----------+----------+\n"
        "empty on ranks 2, 5\n"
        "Numbers are ranks of the mesh (dp: 2, tp: 3).\n");
  CHECK(
      mentions(draw_text(layout_of<Matrix<Replicate, Partial<>>>({2, 3}, Shape<7, 2>{})), "| 0 + 1 + 2, 3 + 4 + 5 |"));
  CHECK(
      mentions(draw_text(layout_of<Matrix<Partial<Max>, Shard<0>>>({2, 3}, Shape<7, 2>{})), "[6:7, :] | max(2, 5) |"));
}

TEST_CASE("every rank appears once in the grid of any layout, at its box") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const detail::Layout layout = placed(any_tensor(random), random);
    const std::string text = draw_text(TensorLayout({layout, abc}));
    CAPTURE(text);
    std::vector<std::string> headings;
    std::map<Index, int> seen;
    const std::vector<std::string> lines = parts_of(text, '\n');
    for (std::size_t l = 1; l + 1 < lines.size(); ++l) {
      const std::vector<std::string> cells = parts_of(lines[l], '|');
      if (l == 1 && !mentions(lines[l], "+-")) headings = parts_of(lines[l], ']');
      for (const Index rank : numbers_in(lines[l].starts_with("empty") ? lines[l] : "")) {
        ++seen[rank];
        CHECK(held_by(layout, rank).count == 0);
      }
      for (std::size_t c = 1; c < cells.size(); ++c) {
        const detail::Box box =
            narrowed(narrowed(whole_box(layout), cells[0]), headings.empty() ? "" : headings.at(c - 1));
        for (const Index rank : numbers_in(cells[c])) {
          ++seen[rank];
          CHECK(coincide(box, held_by(layout, rank)));
        }
      }
    }
    for (Index rank = 0; rank < group_size(layout, ~detail::Mask{0}); ++rank) CHECK(seen[rank] == 1);
  }
}

TEST_CASE("the drawing of any plan has the bytes that each rank receives, from ranks that hold them") {
  std::mt19937 random(2);
  for (int trial = 0; trial < 500; ++trial) {
    const detail::Layout tensor = any_tensor(random);
    const detail::Layout from = placed(tensor, random);
    const Plan moves(from, placed(tensor, random), abc);
    const std::string text = draw_text(moves);
    CAPTURE(text);
    CHECK(mentions(text, "no communication") == (moves.collectives() == 0));
    std::map<Index, Index> received;
    for (const std::string& line : parts_of(text, '\n')) {
      if (!line.starts_with("rank ")) continue;
      const std::vector<std::string> cells = parts_of(line, '|');
      const std::vector<Index> heading = numbers_in(cells[0]);
      received[heading.at(0)] += heading.at(1);
      if (detail::reduces(moves.collective(0))) continue;
      Index bytes = 0;
      for (const std::string& cell : cells) {
        if (!mentions(cell, " from ")) continue;
        const detail::Box part = narrowed(whole_box(from), cell);
        bytes += 4 * part.count;
        CHECK(contains(held_by(from, numbers_in(cell).back()), part));
      }
      CHECK(bytes == heading[1]);
    }
    for (Index rank = 0; rank < group_size(from, ~detail::Mask{0}); ++rank) {
      CHECK(received[rank] == moves.bytes_received(rank));
    }
  }
}

TEST_CASE("a large mesh is drawn with its middle left out, and what cannot be drawn is refused") {
  using Tiles = Matrix<Shard<0>, Shard<1>>;
  const Shape<4096, 4096> shape;
  const TensorLayout tiles = layout_of<Tiles>({256, 256}, shape);
  const std::string text = draw_text(tiles);
  CHECK(parts_of(text, '\n').size() == 3 + 2 * 32 + 1);
  CHECK(mentions(text, "| 65535 "));
  const TensorLayout turned = layout_of<Matrix<Shard<1>, Shard<0>>>({256, 256}, shape);
  CHECK(draw_svg(Plan(value_of(tiles).layout, value_of(turned).layout, abc)).size() < 400'000);
  CHECK(mentions(error_of([&] { draw_text(layout_of<Tiles>({256, 257}, shape)); }), "at most 65536 ranks"));
  CHECK(mentions(error_of([] { draw_svg(layout_of<Tiles>()); }), "a drawing needs every size"));
  CHECK(mentions(error_of([] { draw_svg(layout_of<LocalTensor<float, LocalShape<2>>>()); }), "lies on no mesh"));
}

TEST_CASE("names stay text in a drawing") {
  struct odd : Axis<"</text><script>&\x1b\xc3\xa9\xff", 2> {};
  using Pair = Mesh<Cpu, odd>;
  using Split = Tensor<float, Shape<4>, Pair, Shard<0>>;
  using Whole = Tensor<float, Shape<4>, Pair, Replicate>;
  const std::string svg = draw_svg({{"<b>", layout_of<Split>()}, {"]]>\n", plan<Split, Whole>}});
  CHECK(mentions(svg, ">all_gather over &lt;/text&gt;&lt;script&gt;&amp;?\xc3\xa9?</text>"));
  CHECK(mentions(svg, ">&lt;b&gt;: float[4]<"));
  for (const char* markup : {"<script", "<b>", "]]>", "\x1b", "\xff"}) CHECK(!mentions(svg, markup));
  CHECK(!mentions(draw_text(layout_of<Split>()), "\x1b"));
}
