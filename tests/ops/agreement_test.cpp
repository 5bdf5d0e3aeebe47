// Ranks that stop agreeing get an error that leads to the line, and ranks that may differ get none.
#include <vector>

#include "support/expect.hpp"
#include "typeshard/transformer.hpp"

namespace {

using namespace typeshard;
using namespace support;

const Shape<dyn> four{4};

// Every rank's error says that ranks differed in this operation, within three lines of the caller's.
template <class F>
void differ(const Sizes& sizes, const char* operation, F body, SourceLocation where = {}) {
  on_mesh<Plane>(sizes, [&](const Plane& mesh) {
    const std::string error = error_of([&] {
      body(mesh);
      // Those outside the group that fails hear of it here.
      to_vector(zeros<float, S0, S0>(mesh, Shape<dyn>{8}));
    });
    const std::string words = detail::join({"first differed in ", operation, " at ", where.file, ":"});
    const std::size_t found = error.find(words);
    REQUIRE_MESSAGE(found != std::string::npos, error);
    CHECK_MESSAGE(std::abs(std::stoi(error.substr(found + words.size())) - where.line) <= 3, error);
    CHECK(mentions(error, "ranks disagree on a collective"));
  });
}

template <class Dp, class Tp>
Vector<Dp, Tp> counting(const Plane& mesh, float first = 0) {
  return distribute<Dp, Tp>(mesh, four, std::vector<float>{first, first + 1, first + 2, first + 3});
}

template <class Dp, class Tp>
Vector<Dp, Tp> filled(const Plane& mesh, float value, SourceLocation where = {}) {
  const auto shape = local_shape<Dp, Tp>(mesh, four);
  const std::vector<float> piece(std::size_t(shape.size()), value);
  return from_local<Dp, Tp>(mesh, four, View{piece.data(), shape}, where);
}

float rank_of(const Plane& mesh) { return float(mesh.rank()); }

TEST_CASE("ranks that each distribute their own whole tensor are told so") {
  differ({1, 2}, "distribute", [](const Plane& mesh) {
    to_vector(relu(distribute<R, S0>(mesh, four, std::vector<float>{rank_of(mesh), 1, 2, 3})));
  });
}

TEST_CASE("a scalar, a key or an operation that depends on the rank is found at the next collective") {
  differ({1, 2}, "divide", [](const Plane& mesh) {
    const auto x = distribute<R, S0>(mesh, Shape<dyn>{3}, std::vector<float>{0, 1, 2});
    item(sum(x) / x.local().size());
  });
  differ({1, 3}, "normal",
         [](const Plane& mesh) { to_vector(normal<float, R, S0>(mesh, four, Key{mesh.rank() / 2})); });
  differ({2, 2}, "full", [](const Plane& mesh) { to_vector(full<float, S0, S0>(mesh, four, mesh.rank() == 3)); });
  differ({1, 2}, "dropout",
         [](const Plane& mesh) { to_vector(dropout(counting<R, S0>(mesh), 0.5, Key{mesh.rank()})); });
  differ({1, 2}, "tanh", [](const Plane& mesh) {
    const auto x = counting<R, S0>(mesh);
    to_vector(mesh.rank() == 0 ? tanh(x) : relu(x));
  });
  differ({1, 2}, "subtract", [](const Plane& mesh) {
    const auto x = counting<R, S0>(mesh);
    to_vector(mesh.rank() == 0 ? x - 1 : 1 - x);
  });
}

TEST_CASE("the message tells the odd rank from the others") {
  on_mesh<Plane>({1, 4}, [](const Plane& mesh) {
    const std::string error = error_of([&] { to_vector(counting<R, S0>(mesh) * (mesh.rank() == 2 ? 3 : 2)); });
    CHECK_MESSAGE(mentions(error, "\n  rank 0, rank 1, rank 3 first differed in multiply"), error);
    CHECK_MESSAGE(mentions(error, "\n  rank 2 first differed in multiply"), error);
  });
}

TEST_CASE("ranks that pass different tensors are found, though no data is common to them") {
  differ({1, 2}, "from_local", [](const Plane& mesh) {
    const auto a = filled<R, S0>(mesh, 1);
    const auto b = filled<R, S0>(mesh, 2);
    to_vector(mesh.rank() == 0 ? a : b);
  });
}

TEST_CASE("replicas along one axis are compared in any collective that has two of them") {
  // Only ranks 2 and 3 differ, and the collective spans both axes.
  differ({2, 2}, "from_local", [](const Plane& mesh) {
    to_vector(redistribute<S0, S0>(filled<S0, R>(mesh, float(std::max<Index>(mesh.rank(), 1)))));
  });
  // Each pair has the other's values.
  differ({2, 2}, "from_local", [](const Plane& mesh) {
    to_vector(redistribute<S0, S0>(filled<S0, R>(mesh, float(mesh.rank() == 1 || mesh.rank() == 2))));
  });
  differ({2, 2}, "tabulate", [](const Plane& mesh) {
    const auto x = tabulate<S0, R>(mesh, four, [&](Index) { return rank_of(mesh); });
    to_vector(redistribute<S0>(x, submesh<tp>(mesh)));
  });
}

TEST_CASE("a difference is found in the backward pass, and through a KV cache") {
  differ({2, 1}, "multiply", [](const Plane& mesh) {
    const auto w = counting<R, R>(mesh).requires_grad();
    backward(sum(w * counting<S0, R>(mesh)) * (1 + rank_of(mesh)));
    to_vector(w.grad());
  });
  differ({1, 2}, "normal", [](const Plane& mesh) {
    const Shape<dyn, dyn, dyn, dyn> token{1, 1, 2, 4};
    const auto drawn = [&](Index seed) { return normal<float, R, S2>(mesh, token, Key{seed}); };
    KvCache<float, Plane, R, S2> cache(mesh, Shape<dyn, dyn, dyn, dyn>{1, 4, 2, 4});
    const auto q = unsqueeze<3>(drawn(7));
    attention(q, drawn(mesh.rank()), drawn(7), cache);
    to_vector(attention(q, drawn(7), drawn(7), cache));
  });
}

TEST_CASE("a difference older than the log is still an error, and says how to find its line") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    auto x = zeros<float, R, S0>(mesh, Shape<dyn>{0}) * rank_of(mesh);
    for (int i = 0; i < 9000; ++i) x = reshape<R, S0>(x, x.shape());
    const std::string error = error_of([&] { item(sum(x)); });
    CHECK_MESSAGE(mentions(error, "TYPESHARD_CHECK=1"), error);
  });
}

TEST_CASE("pieces and terms may differ, and be made in different ways") {
  on_planes([](const Plane& mesh) {
    const Index ranks = mesh.size();
    CHECK(to_vector(filled<P, P>(mesh, rank_of(mesh)) * 2) == std::vector<float>(4, float(ranks * (ranks - 1))));
    Vector<P, P> from_first = zeros<float, P, P>(mesh, four);
    from_first = mesh.rank() == 0 ? filled<P, P>(mesh, 5)  //
                                  : zeros<float, P, P>(mesh, four);
    CHECK(to_vector(from_first + 1) == std::vector<float>(4, 6));
    // Equal along tp alone.
    const auto rows = filled<P, R>(mesh, float(mesh.coordinate(dp{})));
    const Index copies = mesh.size(dp{});
    CHECK(to_vector(rows * counting<R, S0>(mesh, 1))[0] == float(copies * (copies - 1)) / 2);
  });
}

TEST_CASE("local tensors and what one rank computes on the side disturb nothing") {
  on_planes([](const Plane& mesh) {
    const auto x = filled<R, S0>(mesh, 3);
    if (mesh.rank() == 0) {
      CHECK(to_vector(relu(counting<R, R>(mesh, 9) * 2))[0] == 18);
      to_local(filled<R, S0>(mesh, 8) * x);
    }
    auto own = to_local(x);
    for (Index i = 0; i < mesh.rank(); ++i) own = own * 1;
    const auto y = from_local<R, S0>(mesh, four, own) + filled<R, S0>(mesh, 1);
    CHECK(to_vector(mesh.rank() == 1 ? clone(y) : y) == std::vector<float>(4, 4));
  });
}

TEST_CASE("copies of a submesh may do different work, forward and backward") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const Index copy = mesh.coordinate(dp{});
    const auto w = counting<R, S0>(mesh).requires_grad();
    const auto doubled = w * 2;
    auto y = redistribute<S0>(doubled, submesh<tp>(mesh));
    for (Index i = 0; i < copy; ++i) y = y * 3 + redistribute<S0>(doubled, submesh<tp>(mesh));
    CHECK(item(sum(y)) == (copy == 0 ? 12 : 48));
    backward(sum(y));
    CHECK(to_vector(w.grad()) == std::vector<float>(4, (2 + 8) / 2.0F));
  });
}

}  // namespace
