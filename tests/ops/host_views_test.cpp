// Views, and memory that a user can write at any time, do not silently change a result.
#include <algorithm>
#include <array>
#include <chrono>
#include <thread>
#include <vector>

#include "support/expect.hpp"
#include "typeshard/transformer.hpp"

namespace {

using namespace typeshard;
using namespace support;

const Shape<dyn> four{4};
const LocalShape<dyn> all_four{4};

template <class Tp>
Vector<R, Tp> counting(const Plane& mesh) {
  return tabulate<R, Tp>(mesh, four, [](Index i) { return float(i + 1); });
}

// On two ranks along tp.
template <class F>
void fails_in(const char* operation, F body) {
  on_mesh<Plane>({1, 2}, [&](const Plane& mesh) {
    const std::string error = error_of([&] { body(mesh); });
    CHECK_MESSAGE(mentions(error, std::string("first differed in ") + operation + " at " + __FILE__), error);
  });
}

TEST_CASE("a view keeps its memory when the tensor goes") {
  on_mesh<Plane>({1, 1}, [](const Plane& mesh) {
    auto x = counting<R>(mesh);
    const auto of_temporary = (x + x).local();
    const View<const float, LocalShape<dyn>> of_replaced = x.local();
    x = x * 100;
    const auto later = x * 7 + x;
    CHECK(std::vector(of_temporary.begin(), of_temporary.end()) == std::vector<float>{2, 4, 6, 8});
    CHECK(of_replaced[3] == 4);
  });
}

TEST_CASE("a view sees a write in place, and throws if the write moved its tensor") {
  on_mesh<Plane>({1, 1}, [](const Plane& mesh) {
    const auto x = counting<R>(mesh);
    const auto view = x.local();
    redistribute_into(x, x * 2);
    CHECK(view[0] == 2);
    const auto shares_memory = detach(x);
    redistribute_into(x, x * 2);
    CHECK(mentions(error_of([&] { static_cast<void>(view[0]); }), "a view is stale"));
    CHECK((x.local()[0] == 4 && shares_memory.local()[0] == 2));
  });
}

TEST_CASE("a tensor that borrows a view lives and goes stale as the view does") {
  on_mesh<Plane>({1, 1}, [](const Plane& mesh) {
    const auto x = counting<R>(mesh);
    const auto of_temporary = borrow<R, R>(mesh, four, (x + x).local());
    const auto of_x = borrow<R, R>(mesh, four, x.local());
    redistribute_into(x, x * 3);
    CHECK(to_vector(of_x + of_temporary) == std::vector<float>{5, 10, 15, 20});
    const auto shares_memory = detach(x);
    redistribute_into(x, x * 2);
    CHECK(mentions(error_of([&] { static_cast<void>(x + of_x); }), "that this tensor borrows is stale"));
    CHECK(mentions(error_of([&] { to_vector(of_x); }), "that this tensor borrows is stale"));
  });
}

TEST_CASE("backward uses the values that the forward pass read from borrowed or exposed memory") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    std::array<float, 4> buffer{1, 2, 3, 4};
    const auto w = counting<R>(mesh).requires_grad();
    const auto exposed = counting<R>(mesh);
    const auto view = exposed.mutable_local();
    const auto loss = sum(w * borrow<R, R>(mesh, four, View{buffer.data(), all_four})) + sum(w * exposed * 10);
    buffer.fill(9);
    std::ranges::fill(view, 9.0F);
    backward(loss);
    CHECK(to_vector(w.grad()) == std::vector<float>{11, 22, 33, 44});
  });
}

TEST_CASE("a started transfer sends what borrowed memory held when it started") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    std::array<float, 2> piece{1, 2};
    const auto x = borrow<R, S0>(mesh, four, View{piece.data(), LocalShape<dyn>{2}});
    // The transfer cannot go on before rank 0 has written.
    if (mesh.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    auto pending = start_redistribute<R, R>(x);
    piece.fill(9);
    CHECK(to_vector(pending.wait()) == std::vector<float>{1, 2, 1, 2});
  });
}

TEST_CASE("replicas that are written through a pointer are compared whenever they are used") {
  fails_in("mutable_local()", [](const Plane& mesh) {
    const auto w = counting<R>(mesh);
    if (mesh.rank() == 0) w.mutable_local()[1] = 7;
    to_vector(w * counting<S0>(mesh));
  });
  fails_in("borrow", [](const Plane& mesh) {
    std::array<float, 4> buffer{};
    const auto w = borrow<R, R>(mesh, four, View{buffer.data(), all_four});
    CHECK(to_vector(w + counting<S0>(mesh))[3] == 4);
    buffer[0] = float(mesh.rank());
    to_vector(w + counting<S0>(mesh));
  });
}

TEST_CASE("a rank may write its own piece, expose a replica without changing it, or be trusted") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto x = counting<S0>(mesh);
    if (mesh.coordinate(tp{}) == 0) x.mutable_local()[0] = 5;
    const auto w = counting<R>(mesh);
    if (mesh.rank() == 3) w.mutable_local();
    redistribute_into(w, w * 2);
    CHECK(to_vector(redistribute<S0, S0>(x * w)) == std::vector<float>{10, 8, 18, 32});

    std::array<float, 4> unread{float(mesh.rank())};
    const auto trusted = borrow<R, R>(mesh, four, View{unread.data(), all_four}).run_check(false);
    CHECK(to_vector(trusted + x)[3] == 4);
  });
}

TEST_CASE("terms that are taken out of a Partial sum must go on linearly") {
  fails_in("to_local", [](const Plane& mesh) {
    const auto w = counting<S0>(mesh).requires_grad();
    const auto term = to_local(sum(w));
    backward(from_local<R, P>(mesh, Shape<>{}, term * term));
    to_vector(w.grad());
  });
}

TEST_CASE("copies that join into one mesh must hold the same tensor") {
  on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
    const auto joined = [&](Index first) {
      return redistribute<R, S0>(tabulate<S0>(submesh<tp>(mesh), four, [&](Index i) { return first + i; }), mesh);
    };
    CHECK(to_vector(redistribute<S0, S0>(joined(1)))[3] == 4);
    CHECK(mentions(error_of([&] { to_vector(redistribute<S0, S0>(joined(mesh.coordinate(dp{})))); }), "disagree"));
  });
}

TEST_CASE("recomputation notices other arguments of any operation, and other data") {
  on_mesh<Plane>({1, 2}, [](const Plane& mesh) {
    using X = Vector<R, S0>;
    const X x = counting<S0>(mesh).requires_grad();
    float changing = 0.5;
    std::array<float, 2> buffer{};
    const auto borrowed = borrow<R, S0>(mesh, four, View{buffer.data(), LocalShape<dyn>{2}});
    const auto attend = [&](const X& in) {
      const auto k = reshape<R, S0>(in, Shape<dyn, dyn, dyn, dyn>{2, 2, 1, 1});
      return attention(unsqueeze<3>(k), k, k, {.scale = changing});
    };
    const auto made = [&](const X& in) { return in * tabulate<R, S0>(mesh, four, [&](Index) { return changing; }); };
    const Scalar<R, P> losses[] = {
        sum(recompute(attend, x)),
        sum(recompute(made, x)),
        sum(recompute([&](const X& in) { return in * full<float, R, S0>(mesh, four, changing); }, x)),
        sum(recompute([&](const X& in) { return in * borrowed; }, x)),
    };
    const auto unchanged = sum(recompute(attend, x) * 1) + sum(recompute(made, x));
    backward(unchanged);
    changing = buffer[1] = 3;
    for (const auto& loss : losses) {
      x.zero_grad();
      CHECK(mentions(error_of([&] { backward(loss); }), "did something else the second time"));
    }
  });
}

}  // namespace
