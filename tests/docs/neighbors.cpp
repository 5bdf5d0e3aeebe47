// What surrounds the fragments of docs/neighbors.md, for tests/tools/docs.py.
#include <typeshard/sharding.hpp>
#include <vector>

struct tp : Axis<"tp"> {};
using Line = Mesh<Cpu, tp>;

void in_place(const Line& mesh) {
  // snippet: const auto [rows, columns]
}

void transposed(const Line& mesh) {
  // snippet: // Rows of a matrix
}

void from_one_rank(const Line& mesh) {
  // snippet: std::vector<float> request
}
