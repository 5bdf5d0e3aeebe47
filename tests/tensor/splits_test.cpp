// Mesh views with a splitting rule: their pieces, their identity, and what they refuse.
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/draw.hpp"
#include "typeshard/typeshard.hpp"

namespace {

using namespace typeshard;
using support::dp, support::error_of, support::Line, support::mentions, support::on_mesh, support::Plane, support::tp;
using Numbers = std::vector<Index>;
using Row = Tensor<Index, Shape<dyn>, Line, Shard<0>>;

struct outer : Axis<"outer"> {};
struct inner : Axis<"inner"> {};
struct fixed : Axis<"fixed", 4> {};

Row counting(const Line& mesh, Index count) {
  return tabulate<Shard<0>>(mesh, Shape<dyn>{count}, [](Index i) { return i; });
}

}  // namespace

TEST_CASE("each splitting rule cuts as documented, and shares do not overflow") {
  on_mesh<Line>({4}, [](const Line& mesh) {
    const auto has_pieces = [&](const Line& view, Index count, const Numbers& pieces) {
      return local_extent<tp>(view, count) == pieces[std::size_t(mesh.rank())];
    };
    CHECK(has_pieces(with_split<tp>(mesh, Balanced{}), 10, {3, 3, 2, 2}));
    CHECK(has_pieces(with_split<tp>(mesh, Shares{5, 0, 2, 3}), 10, {5, 0, 2, 3}));
    CHECK(has_pieces(with_split<tp>(mesh, Shares(std::vector<int>{5, 0, 2, 3})), 7, {3, 0, 1, 3}));
    CHECK(has_pieces(with_split<tp>(mesh, MultipleOf{32}), 170, {64, 64, 32, 10}));
    CHECK(has_pieces(with_split<tp>(mesh, MultipleOf{INT64_MAX}), 170, {170, 0, 0, 0}));
    constexpr Index big = Index{1} << 55;
    CHECK(has_pieces(with_split<tp>(mesh, Shares{big * 32, 0, big * 64, big * 32}), 4 * big, {big, 0, 2 * big, big}));

    const Row x = counting(with_split<tp>(mesh, Shares{5, 0, 2, 3}), 10);
    CHECK(x.offset<0>() == Numbers{0, 10, 5, 7}[std::size_t(mesh.rank())]);
    CHECK(range_of(array_of(x)->layout, 0, {{1}}).offset == 5);
  });
}

TEST_CASE("views with equal rules are equal, and submesh and refactor pass rules on") {
  on_mesh<Plane>({2, 4}, [](const Plane& mesh) {
    const Shares shares{5, 0, 2, 3};
    const Plane both = with_split<dp>(with_split<tp>(mesh, shares), Balanced{});
    CHECK(both == with_split<tp>(with_split<dp>(with_split<tp>(mesh, MultipleOf{2}), Balanced{}), shares));
    CHECK(both != with_split<tp>(mesh, shares));
    CHECK(to_string(both).starts_with("(dp: 2 by Balanced{}, tp: 4 by Shares{5, 0, 2, 3}) of ranks 0, 1"));
    const Line line = submesh<tp>(both);
    CHECK(line == with_split<tp>(submesh<tp>(mesh), shares));
    CHECK(submesh<dp>(with_split<tp>(mesh, shares)) == submesh<dp>(mesh));
    CHECK(refactor<dp, tp>(both, {2, 4}) == both);
    CHECK(mentions(to_string(refactor<outer, inner>(line, {2, 2})), "2 by Shares{5, 5}, inner: 2 by Shares{7, 3}"));
    CHECK(refactor<outer>(both, {8}) == refactor<outer>(mesh, {8}));
    CHECK(refactor<fixed>(line) == refactor<fixed>(submesh<tp>(mesh)));
  });
}

TEST_CASE("bad rules, and operands on two views, are refused by name") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto refusal = [&](const Shares& shares) { return error_of([&] { with_split<tp>(mesh, shares); }); };
    CHECK(mentions(refusal({1, 2, 3}), "given 3, expected 2"));
    CHECK(mentions(refusal({}), "one share for each"));
    for (const Shares& bad : {Shares{3, -1}, Shares{0, 0}, Shares{INT64_MAX, 1}})
      CHECK(mentions(refusal(bad), "shares are not negative"));
    CHECK(mentions(error_of([&] { with_split<tp>(mesh, MultipleOf{0}); }), "at least 1 element"));
    const Row x = counting(with_split<tp>(mesh, Shares{2, 1}), 6);
    CHECK(mentions(error_of([&] { counting(mesh, 6) + x; }), "other mesh (tp: 2 by Shares{2, 1})"));
  });
}

TEST_CASE("redistribute_into writes a tensor on another view") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const Row expected = counting(mesh, 6);
    const Row target = expected * 0;
    redistribute_into(target, counting(with_split<tp>(mesh, Shares{2, 1}), 6));
    CHECK(support::piece(target) == support::piece(expected));
  });
}

TEST_CASE("reshape compares the real cuts, also where the first rank has nothing") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto error_with = [&](const Shares& shares) {
      const Plane view = with_split<tp>(with_split<dp>(mesh, Shares{0, 1}), shares);
      const auto x = zeros<float, Shard<0>, Shard<1>>(view, Shape<dyn, dyn>{2, 12});
      return error_of([&] { reshape<Shard<0>, Shard<1>>(x, Shape<dyn, dyn, dyn>{2, 3, 4}); });
    };
    CHECK(error_with({2, 1}) == "(no error)");
    CHECK(mentions(error_with({1, 1}), "this reshape would move data"));
  });
}

TEST_CASE("ranks that pass different shares get an error") {
  for (const bool changes_view : {false, true}) {
    const std::string error = error_of([&] {
      launch<Line>({2}, [&](const Line& mesh) {
        // On its own, rank 0 sees nothing to move.
        const Row x = counting(with_split<tp>(mesh, Shares{1 + mesh.rank(), 1}), 6);
        to_vector(changes_view ? redistribute<Shard<0>>(x, mesh) : x);
      });
    });
    CHECK(mentions(error, "ranks disagree"));
    CHECK(mentions(error, "by Shares{2, 1}"));
  }
}

TEST_CASE("a layout and a plan keep their rule after the launch, and are drawn by it") {
  std::optional<TensorLayout> layout;
  std::optional<Plan> gather;
  launch<Line>({3}, [&](const Line& mesh) {
    if (mesh.rank() != 0) return;
    const Line view = with_split<tp>(mesh, Shares{0, 1, 4});
    gather = plan<Row, Tensor<Index, Shape<dyn>, Line, Replicate>>(view, Shape<dyn>{10});
    layout = TensorLayout({source_of(*gather), names_of(*gather)});
  });
  CHECK(gather->bytes_received(2) == 2 * 8);
  CHECK(gather->max_peak_bytes() == 18 * 8);
  CHECK(mentions(draw_text(*gather), "rank 1 receives 64 bytes"));
  gather.reset();
  for (const char* part : {"Shard<0> by Shares{0, 1, 4}", "[0:2]", "[2:10]", "empty on rank 0"})
    CHECK_MESSAGE(mentions(draw_text(*layout), part), part);
}
