// scatter, gather and broadcast, from and to every rank.
#include <doctest/doctest.h>

#include <cstddef>
#include <string>
#include <vector>

#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using support::error_of;
using support::Line;
using support::mentions;
using support::on_mesh;
using support::piece;
using support::Plane;
using R = Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;
using Floats = std::vector<float>;

template <class... P>
void check_round_trip(const Plane& mesh, Index rows, Index columns, Index root) {
  const Shape<dyn, dyn> shape{rows, columns};
  Floats whole(static_cast<std::size_t>(mesh.rank() == root ? rows * columns : 0));
  for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = static_cast<float>(i);
  const Index before = mesh.traffic().bytes_received;
  const auto x = scatter<P...>(mesh, shape, whole, root);
  const Floats own = piece(tabulate<P...>(mesh, shape, [=](Index i, Index j) { return float(i * columns + j); }));
  const auto bytes = static_cast<Index>(4 * own.size());
  CHECK(piece(x) == own);
  CHECK(mesh.traffic().bytes_received - before == (mesh.rank() == root ? 0 : bytes));
  CHECK(gather(x, root) == whole);
  CHECK(mesh.traffic().bytes_received - before == (mesh.rank() == root ? 4 * rows * columns - bytes : bytes));
  CHECK(gather(redistribute<Partial<>, S1>(x), root) == whole);
}

TEST_CASE("one rank scatters a tensor and gathers it, and each element travels once") {
  for (const support::Sizes& sizes : {support::Sizes{1, 1}, {2, 2}, {1, 3}, {2, 4}}) {
    on_mesh<Plane>(sizes, [](const Plane& mesh) {
      for (Index root = 0; root < mesh.size(); ++root) {
        for (const Index rows : {0, 1, 5, 150}) {
          check_round_trip<S0, S1>(mesh, rows, 2 * rows + 3, root);
          check_round_trip<R, S0>(mesh, rows, 3, root);
        }
      }
    });
  }
}

TEST_CASE("one rank broadcasts a value, a string or a vector") {
  struct Request {
    Index id;
    char tag;
  };
  on_mesh<Line>({4}, [](const Line& mesh) {
    const int rank = mesh.rank();
    CHECK(broadcast(mesh, rank) == 0);
    const Request request = broadcast(mesh, Request{Index{rank} * 11, static_cast<char>('a' + rank)}, 3);
    CHECK(request.id == 33);
    CHECK(request.tag == 'd');
    CHECK(broadcast(mesh, std::string(static_cast<std::size_t>(rank), 'x'), 1) == "x");
    CHECK(broadcast(mesh, std::string(static_cast<std::size_t>(rank), 'x')).empty());
    CHECK(broadcast(mesh, Floats(rank == 2 ? 20001 : 1, float(rank)), 2) == Floats(20001, 2));
    const std::vector<bool> mask{true, false, false, true, true};
    const std::vector<bool> own = rank == 1 ? mask : std::vector<bool>();
    CHECK(broadcast(mesh, own, 1) == mask);
    CHECK(gather(scatter<S0>(mesh, Shape<5>{}, own, 1), 1) == own);
    CHECK(mentions(error_of([&] { (void)broadcast(mesh, 1, 4); }), "given 4, ranks 4"));
    CHECK(mentions(error_of([&] { gather(zeros<float, S0>(mesh, Shape<3>{}), -1); }), "no such rank"));
  });
  on_mesh<Line>({1}, [](const Line& mesh) {
    CHECK(mentions(error_of([&] { scatter<S0>(mesh, Shape<3>{}, Floats(2)); }), "given 2, expected 3"));
  });
}

}  // namespace
