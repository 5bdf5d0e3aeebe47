// Every rank's local shape and offset are those that PyTorch's DTensor gives it.
#include <doctest/doctest.h>

#include <sstream>
#include <string>
#include <vector>

#include "dtensor_pieces.hpp"
#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using namespace support;

// A line of the table, as dtensor_pieces.py describes it.
struct Row {
  explicit Row(const char* line) {
    std::istringstream fields(line);
    for (Sizes* numbers : {&sizes, &shape}) {
      for (std::string word; fields >> word && word != "|";) numbers->push_back(std::stoll(word));
    }
    std::getline(fields >> std::ws, placements, '|');
    for (std::string piece; std::getline(fields, piece, ',');) pieces.push_back(piece);
  }

  detail::Layout layout() const {
    detail::Layout result;
    for (const Index extent : shape) result.extent[result.dims++] = extent;
    std::istringstream names(placements);
    for (std::string name; names >> name; ++result.axes) {
      result.size[result.axes] = sizes[detail::to_size(result.axes)];
      if (name[0] == 'S') result.placement[result.axes] = detail::shard(name[1] - '0', name[2] - '0');
      if (name[0] == 'P') result.placement[result.axes] = detail::partial(detail::Reduction::sum);
    }
    renumber(result);
    return result;
  }

  Sizes sizes;
  Sizes shape;
  std::string placements;
  std::vector<std::string> pieces;
};

std::string range(Index start, Index length) { return " " + std::to_string(start) + "+" + std::to_string(length); }

TEST_CASE("pieces are DTensor's in every layout of the table") {
  CHECK(std::size(dtensor_pieces) > 300);
  for (const char* line : dtensor_pieces) {
    const Row row(line);
    const detail::Layout layout = row.layout();
    std::vector<std::string> pieces;
    for (Index rank = 0; rank < group_size(layout, ~detail::Mask{0}); ++rank) {
      const detail::Box box = box_of(layout, detail::coordinate_of(layout.size, layout.axes, rank));
      std::string& piece = pieces.emplace_back();
      for (int d = 0; d < box.dims; ++d) piece += range(box.offset[d], box.extent[d]);
    }
    CHECK_MESSAGE(pieces == row.pieces, std::string(line));
  }
}

template <class... P>
void check_tensors(const std::string& placements) {
  int found = 0;
  for (const char* line : dtensor_pieces) {
    const Row row(line);
    if (row.placements != placements) continue;
    ++found;
    launch<Plane>(row.sizes, [&](const Plane& mesh) {
      const Tensor<float, Shape<dyn, dyn>, Plane, P...> x =
          zeros<float, P...>(mesh, Shape<dyn, dyn>{row.shape[0], row.shape[1]});
      const auto [rows, columns] = x.local().shape().to_array();
      CHECK(range(x.template offset<0>(), rows) + range(x.template offset<1>(), columns) ==
            row.pieces[detail::to_size(mesh.rank())]);
    });
  }
  CHECK(found > 0);
}

TEST_CASE("tensors report DTensor's offsets and local shapes") {
  check_tensors<Shard<1>, Shard<0>>("S10 S00 ");
  check_tensors<Shard<0>, Shard<0>>("S00 S00 ");
  check_tensors<Shard<0, 1>, Shard<0>>("S01 S00 ");
}

}  // namespace
