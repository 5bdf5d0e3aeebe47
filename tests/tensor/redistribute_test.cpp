// The typed forms of redistribute, on the mistakes that people have really made with them.
#include <cmath>
#include <concepts>
#include <cstdint>
#include <vector>

#include "support/ranks.hpp"

namespace {

using namespace typeshard;
using namespace support;
using Floats = std::vector<float>;

constexpr auto position = [](Index i) { return static_cast<float>(i); };
constexpr auto cell = [](Index i, Index j) { return static_cast<float>(10 * i - j); };

// A vector of which each rank's term is given.
template <class... P, class M, class T>
auto from_terms(const M& mesh, const std::vector<T>& term) {
  const auto length = static_cast<Index>(term.size());
  return from_local<P...>(mesh, Shape<dyn>{length}, View{term.data(), LocalShape<dyn>{length}});
}

template <class M, class F>
Traffic traffic_of(const M& mesh, F&& action) {
  const Traffic before = mesh.traffic();
  action();
  return {mesh.traffic().collectives - before.collectives, mesh.traffic().bytes_received - before.bytes_received};
}

}  // namespace

TEST_CASE("placements are listed by position, by one axis or by name, and results are canonical") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    using S = Shape<5, dyn>;
    const auto x = tabulate<On<tp, Shard<1>>>(mesh, S{3}, cell);
    static_assert(std::same_as<decltype(x), const Tensor<float, S, Plane, Replicate, Shard<1>>>);
    const auto one = redistribute<dp, Shard<0>>(x);
    static_assert(std::same_as<decltype(one), const Tensor<float, S, Plane, Shard<0>, Shard<1>>>);
    const auto named = redistribute<On<tp, Shard<0, 7>>>(one);
    static_assert(std::same_as<decltype(named), const Tensor<float, S, Plane, Shard<0>, Shard<0>>>);
    const auto nested = redistribute<Shard<0, 9>, Shard<0, 4>>(named);
    static_assert(std::same_as<decltype(nested), const Tensor<float, S, Plane, Shard<0, 1>, Shard<0>>>);
    const auto gathered = redistribute<tp, Replicate>(nested);
    static_assert(std::same_as<decltype(gathered), const TensorOn<float, S, Plane, On<dp, Shard<0>>>>);
    const Floats whole{0, -1, -2, 10, 9, 8, 20, 19, 18, 30, 29, 28, 40, 39, 38};
    CHECK(to_vector(named) == whole);
    CHECK(to_vector(nested) == whole);
    CHECK(to_vector(gathered) == whole);
  });
}

TEST_CASE("a sum that is reduced twice is counted once, and the second step moves nothing") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto reduced = redistribute<Replicate>(from_terms<Partial<>>(mesh, Floats{mesh.rank() == 0 ? 3.0F : 8.0F}));
    CHECK(traffic_of(mesh, [&] { CHECK(piece(redistribute<Replicate>(reduced)) == Floats{11}); }).collectives == 0);
  });
  on_mesh<Line>({4}, [](const Line& mesh) {
    const auto reduced = redistribute<Replicate>(from_terms<Partial<>>(mesh, Floats(4, 1)));
    CHECK(traffic_of(mesh, [&] { CHECK(piece(redistribute<Shard<0>>(reduced)) == Floats{4}); }).collectives == 0);
  });
}

TEST_CASE("a reduce-scatter sums and does not average") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto terms = from_terms<Partial<>>(mesh, mesh.rank() == 0 ? Floats{1, 2} : Floats{3, 4});
    CHECK(piece(redistribute<Shard<0>>(terms)) == Floats{mesh.rank() == 0 ? 4.0F : 6.0F});
  });
}

TEST_CASE("a sum runs over its own axis only") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const float term = Floats{1, 2, 10, 20}.at(static_cast<std::size_t>(mesh.rank()));
    CHECK(to_vector(from_local<Shard<0>, Partial<>>(mesh, Shape<2>{}, View{&term, LocalShape<1>{}})) == Floats{3, 30});
  });
}

TEST_CASE("every replica of a sum has the same bits") {
  for (const Sizes& sizes : {Sizes{2, 2}, {1, 3}, {8, 5}}) {
    on_mesh<Plane>(sizes, [](const Plane& mesh) {
      Floats term(101);
      for (std::size_t i = 0; i < term.size(); ++i)
        term[i] = static_cast<float>(std::sin(static_cast<double>(i + 1) * (mesh.rank() + 1.3)) *
                                     std::pow(7, mesh.rank() % 5));
      const Floats own = piece(redistribute<Replicate, Replicate>(from_terms<Partial<>, Partial<>>(mesh, term)));
      CHECK(to_vector(from_terms<Partial<Max>, Partial<Max>>(mesh, own)) == own);
      CHECK(to_vector(from_terms<Partial<Min>, Partial<Min>>(mesh, own)) == own);
    });
  }
}

TEST_CASE_TEMPLATE("16-bit terms are summed in fp32 and rounded once", T, bf16, f16) {
  for (const Sizes& sizes : {Sizes{3, 1}, {2, 2}}) {
    on_mesh<Plane>(sizes, [](const Plane& mesh) {
      // Added to the first term one at a time, each of the others would be rounded away.
      const float large = std::same_as<T, bf16> ? 256 : 2048;
      const auto terms =
          from_terms<Partial<>, Partial<>>(mesh, std::vector<T>(37, T(mesh.rank() == 0 ? large : 0.75F)));
      for (const T value : to_vector(terms)) CHECK(float{value} == large + 2);
      for (const T value : piece(redistribute<Shard<0>, Replicate>(terms))) CHECK(float{value} == large + 2);
    });
  }
}

TEST_CASE_TEMPLATE("every element type is moved and reduced", T, double, std::int64_t, std::uint32_t, f16) {
  for (const Index ranks : {1, 2, 3}) {
    on_mesh<Line>({ranks}, [ranks](const Line& mesh) {
      const auto x = tabulate<Shard<0>>(mesh, Shape<2, 35>{}, [](Index i, Index j) { return T(i * 35 + j + 1); });
      const std::vector<T> moved = to_vector(redistribute<Shard<1>>(x));
      const std::vector<T> padded = to_vector(redistribute<Partial<Min>>(x));
      for (std::size_t i = 0; i < 70; ++i) {
        CHECK(static_cast<double>(moved[i]) == static_cast<double>(i + 1));
        CHECK(static_cast<double>(padded[i]) == static_cast<double>(i + 1));
      }
      const std::vector<T> term{T(mesh.rank() + 1)};
      CHECK(static_cast<double>(to_vector(from_terms<Partial<>>(mesh, term))[0]) ==
            static_cast<double>(ranks * (ranks + 1)) / 2);
    });
  }
}

TEST_CASE("nested pieces are gathered in the order in which they were split") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto rank = static_cast<std::size_t>(mesh.rank());
    const auto five = tabulate<Shard<0, 1>, Shard<0>>(mesh, Shape<5>{}, position);
    CHECK(piece(five) == std::vector<Floats>{{0, 1}, {3}, {2}, {4}}[rank]);
    CHECK(to_vector(five) == Floats{0, 1, 2, 3, 4});
    const auto six = tabulate<Shard<0, 1>, Shard<0>>(mesh, Shape<6>{}, position);
    CHECK(piece(six) == std::vector<Floats>{{0, 1}, {3, 4}, {2}, {5}}[rank]);
    CHECK(to_vector(six) == Floats{0, 1, 2, 3, 4, 5});
    const auto rows = redistribute<Replicate, Replicate>(tabulate<Shard<0>, Shard<0>>(mesh, Shape<5, 3>{}, cell));
    CHECK(piece(rows) == Floats{0, -1, -2, 10, 9, 8, 20, 19, 18, 30, 29, 28, 40, 39, 38});
  });
}

TEST_CASE("a rank with an empty piece takes part like any other") {
  on_mesh<Line>({8}, [](const Line& mesh) {
    Floats whole(20);
    for (std::size_t i = 0; i < whole.size(); ++i) whole[i] = static_cast<float>(i) - 30;
    const auto experts = distribute<Shard<0>>(mesh, View{whole.data(), Shape<20>{}});
    CHECK(experts.local().size() == std::vector<Index>{3, 3, 3, 3, 3, 3, 2, 0}[static_cast<std::size_t>(mesh.rank())]);
    CHECK(to_vector(experts) == whole);
  });
}

TEST_CASE("on 4 x 4, nothing is gathered that is not needed") {
  on_mesh<Plane>({4, 4}, [](const Plane& mesh) {
    constexpr Index bytes = Index{64} * 8 * 4;
    const auto x = tabulate<Replicate, Shard<0>>(mesh, Shape<64, 8>{}, cell);
    CHECK(traffic_of(mesh, [&] { redistribute<Shard<0>, Shard<0>>(x); }).bytes_received <= bytes / 16);
    const auto terms = zeros<float, Partial<>, Replicate>(mesh, Shape<64, 8>{});
    CHECK(traffic_of(mesh, [&] { redistribute<Replicate, Shard<0>>(terms); }).bytes_received == bytes * 3 / 8);
  });
}

TEST_CASE("redistribute_into writes an existing tensor, and only that one") {
  for (const Index ranks : {1, 2, 3}) {
    on_mesh<Line>({ranks}, [](const Line& mesh) {
      const auto out = zeros<float, Shard<1>>(mesh, Shape<2, 2>{});
      const auto handle = out;  // NOLINT(performance-unnecessary-copy-initialization)
      const auto earlier = redistribute<Shard<1>>(out);
      redistribute_into(out, tabulate<Shard<0>>(mesh, Shape<dyn, 2>{2}, cell));
      CHECK(to_vector(handle) == Floats{0, -1, 10, 9});
      CHECK(to_vector(earlier) == Floats(4, 0));
      redistribute_into(out, handle);
      CHECK(to_vector(out) == Floats{0, -1, 10, 9});
      const std::string message =
          error_of([&] { redistribute_into(out, tabulate<Shard<0>>(mesh, Shape<dyn, 2>{3}, cell)); });
      CHECK(mentions(message, "dimension 0, extent 2, other extent 3"));
    });
  }
}

TEST_CASE("started redistributions finish in order, around blocking ones, and may be dropped") {
  for (const Sizes& sizes : {Sizes{1, 1}, {1, 2}, {3, 1}, {2, 2}}) {
    on_mesh<Plane>(sizes, [](const Plane& mesh) {
      const auto x = tabulate<Shard<0>, Shard<1>>(mesh, Shape<5, 7>{}, cell);
      const Floats whole = to_vector(x);
      const auto terms = redistribute<Shard<0>, Partial<>>(x);
      auto gather = start_redistribute<Replicate, Replicate>(x);
      auto reduce = start_redistribute<Shard<1>, Shard<0>>(terms);
      start_redistribute<tp, Replicate>(x);
      // Ranks may wait at different points.
      Tensor<float, Shape<5, 7>, Plane, Replicate, Replicate> gathered;
      if (mesh.rank() % 2 == 0) gathered = gather.wait();
      auto later = start_redistribute<dp, Replicate>(x);
      CHECK(to_vector(x) == whole);
      if (mesh.rank() % 2 == 1) gathered = gather.wait();
      CHECK(piece(gathered) == whole);
      CHECK(to_vector(later.wait()) == whole);
      CHECK(to_vector(reduce.wait()) == whole);
      CHECK(mentions(error_of([&] { reduce.wait(); }), "empty"));
    });
  }
}

TEST_CASE("a tensor that is overwritten while it travels arrives with the value that it had") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = tabulate<Shard<0>>(mesh, Shape<4>{}, position);
    x.mutable_local();
    auto pending = start_redistribute<Replicate>(x);
    redistribute_into(x, zeros<float, Replicate>(mesh, Shape<4>{}));
    CHECK(piece(pending.wait()) == Floats{0, 1, 2, 3});
    CHECK(to_vector(x) == Floats(4, 0));
  });
}

TEST_CASE("views drop, reorder and re-factor axes, and tensors move to them for free where pieces coincide") {
  struct kv : Axis<"kv", 2> {};
  struct group : Axis<"group"> {};
  on_mesh<Line>({4}, [](const Line& mesh) {
    const auto heads = refactor<kv, group>(mesh, {2, 2});
    CHECK(heads.coordinate(kv{}) == mesh.rank() / 2);
    CHECK(heads.coordinate(group{}) == mesh.rank() % 2);
    CHECK(submesh<group, kv>(heads).rank() == mesh.rank() % 2 * 2 + mesh.rank() / 2);
    CHECK(submesh<kv>(heads).size() == 2);
    CHECK(submesh<kv>(heads) == submesh<kv>(submesh<group, kv>(heads)));
    CHECK(refactor<tp>(heads, {4}) == mesh);

    const auto x = tabulate<Shard<0>>(mesh, Shape<8>{}, position);
    const auto terms = from_terms<Partial<>, Partial<>>(heads, Floats{static_cast<float>(mesh.rank())});
    Tensor<float, Shape<dyn>, Line, Partial<>> back;
    const Traffic traffic = traffic_of(mesh, [&] {
      CHECK(piece(redistribute<Shard<0>, Shard<0>>(x, heads)) == piece(x));
      back = redistribute<Partial<>>(terms, mesh);
    });
    CHECK(traffic.collectives == 0);
    CHECK(to_vector(back) == Floats{6});

    // Each group of the view is a mesh of its own, with its own collectives.
    const auto own = from_terms<Partial<>>(submesh<group>(heads), Floats{static_cast<float>(mesh.rank())});
    CHECK(to_vector(own) == Floats{mesh.rank() < 2 ? 1.0F : 5.0F});
  });
}
