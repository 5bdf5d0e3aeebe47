// Users' operations are tested against their signatures, and their members are compared between ranks and runs.
#include <algorithm>
#include <span>
#include <stdexcept>
#include <vector>

#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;

// Its extents make those of even pieces static.
struct pair : Axis<"pair", 2> {};
using Pair = Mesh<Cpu, pair>;

template <class X>
float total_of(const X& x) {
  float total = 0;
  for (const float value : x) total += value;
  return total;
}

struct Centre {
  static constexpr Signature signature{"...->..."};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = x[i] - total_of(x) / float(x.size());
  }
};

struct TrustedCentre : Centre {
  static constexpr bool run_check = false;
};

struct CentreOfTwo {
  static constexpr Signature signature{"i->i"};
  static void kernel(Piece<float, LocalShape<2>, Cpu> y, Piece<const float, LocalShape<2>, Cpu> x) {
    Centre::kernel(y, x);
  }
};

struct DotOfTwo {
  static constexpr Signature signature{"i,i->", Linearity::each, Dropped::summed};
  using Two = Piece<const float, LocalShape<2>, Cpu>;
  static void kernel(auto y, Two a, Two b) { y() = a[0] * b[0] + a[1] * b[1]; }
};

struct LocalPosition {
  static constexpr Signature signature{"i->i"};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = x[i] + float(i);
  }
};

struct LocalMean {
  static constexpr Signature signature{"i->", Linearity::first, Dropped::summed};
  static void kernel(auto y, auto x) { y() = total_of(x) / float(x.size()); }
};

struct NotLinear {
  static constexpr Signature signature{"i->i", Linearity::first};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = std::max(x[i], 0.0F);
  }
};

struct LocalParity {
  static constexpr Signature signature{"i->i"};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = i % 2 == 0 ? x[i] : -x[i];
  }
};

struct LateLocalPosition {
  static constexpr Signature signature{"i->i"};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = i < 30 ? x[i] : 0;
  }
};

struct LocalCumulativeSum {
  static constexpr Signature signature{"i->i"};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = x[i] + (i > 0 ? y[i - 1] : 0);
  }
};

struct CentreOfFours {
  static constexpr Signature signature{"i->i"};
  static void kernel(auto y, auto x) {
    if (x.size() % 4 != 0) throw std::invalid_argument("not a multiple of 4");
    Centre::kernel(y, x);
  }
};

struct LinearNearZero {
  static constexpr Signature signature{"i->i", Linearity::first};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = std::clamp(x[i], -50.0F, 50.0F);
  }
};

template <int Factor>
struct Times {
  static constexpr Signature signature{"i->i"};
  static void kernel(auto y, auto x) {
    for (Index i = 0; i < y.size(); ++i) y[i] = Factor * x[i];
  }
};

struct Scale {
  static constexpr Signature signature{"i->i", Linearity::first};
  // Padding and pointers differ between ranks, and do not count.
  bool is_backward_wrong;
  const void* anywhere;
  struct {
    float factor[2];
  } nested;
  std::span<const float> unlisted{};

  void kernel(auto y, auto x) const {
    for (Index i = 0; i < y.size(); ++i) y[i] = nested.factor[1] * x[i];
  }
  void backward(auto dx, auto dy, auto /*x*/) const {
    for (Index i = 0; i < dx.size(); ++i) dx[i] = nested.factor[1] * dy[is_backward_wrong ? 0 : i];
  }
};

// No member of it can be seen.
class ScaleByPointer {
 public:
  static constexpr Signature signature{"i->i"};
  explicit ScaleByPointer(const float* factor) : factor_(factor) {}
  void kernel(auto y, auto x) const { Scale{false, nullptr, {{0, *factor_}}}.kernel(y, x); }
  void backward(auto dx, auto dy, auto x) const { Scale{false, nullptr, {{0, *factor_}}}.backward(dx, dy, x); }

 private:
  const float* factor_;
};

template <class P, class M, class S>
auto counting(const M& mesh, const S& shape) {
  return tabulate<P>(mesh, shape, [](Index i) { return float(i); });
}

template <class F>
void breaks(const char* words, F call) {
  const std::string error = error_of(call);
  CHECK_MESSAGE(mentions(error, words), error);
  CHECK(mentions(error, "host_signature_test.cpp:"));
}

TEST_CASE("a kernel that needs more than its signature says is refused the first time that it is split") {
  launch<Pair>([](const Pair& mesh) {
    const auto x = counting<S0>(mesh, Shape<4>{});
    breaks("kernel does not keep to its signature \"...->...\"", [&] { apply_op(Centre{}, x); });
    breaks("signature \"i->i\": cut in two", [&] { apply_op(CentreOfTwo{}, x); });
    breaks("cut in two", [&] { apply_op(LocalPosition{}, x); });
    breaks("cut in two", [&] { apply_op(LocalMean{}, x); });
    CHECK(item(apply_op(DotOfTwo{}, x, x)) == 14);
    CHECK(to_vector(apply_op(Centre{}, counting<R>(mesh, Shape<4>{}))) == std::vector<float>{-1.5, -0.5, 0.5, 1.5});
    CHECK(to_vector(apply_op(TrustedCentre{}, x)) == std::vector<float>{-0.5, 0.5, -0.5, 0.5});
  });
}

TEST_CASE("it is refused on pieces of one element or none, and on zeros") {
  on_mesh<Line>({3}, [](const Line& mesh) {
    breaks("cut in two", [&] { apply_op(Centre{}, counting<S0>(mesh, Shape<dyn>{2})); });
    breaks("cut in two", [&] { apply_op(Centre{}, zeros<float, S0>(mesh, Shape<dyn>{20})); });
  });
}

TEST_CASE("a kernel that is not linear is refused the first time that it meets a Partial") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    breaks("it is not linear", [&] { apply_op(NotLinear{}, zeros<float, P>(mesh, Shape<dyn>{1})); });
    CHECK(to_vector(apply_op(NotLinear{}, counting<S0>(mesh, Shape<dyn>{3}))) == std::vector<float>{0, 1, 2});
  });
}

TEST_CASE("a backward kernel is tested too") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = counting<S0>(mesh, Shape<dyn>{4}).requires_grad();
    breaks("backward does not keep", [&] { backward(sum(apply_op(Scale{true, nullptr, {{0, 2}}}, x))); });
  });
}

TEST_CASE("ranks compare the numbers among an operation's members, and its replicated result") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = counting<S0>(mesh, Shape<dyn>{4});
    const auto own = float(mesh.rank());
    CHECK(to_vector(apply_op(Scale{false, &own, {{0, 2}}, {&own, 1}}, x))[3] == 6);
    breaks("first differed in apply_op", [&] { to_vector(apply_op(Scale{false, nullptr, {{0, own}}}, x)); });
  });
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto own = float(mesh.rank());
    const auto y = apply_op(ScaleByPointer(&own), counting<R>(mesh, Shape<dyn>{4}));
    breaks("first differed in apply_op", [&] { to_vector(y + counting<S0>(mesh, Shape<dyn>{4})); });
  });
}

TEST_CASE("mistakes are found that show only at some positions, sizes or calls") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto ones = [&](Index size) { return full<float, S0>(mesh, Shape<dyn>{size}, 1); };
    breaks("cut in two", [&] { apply_op(LocalParity{}, ones(10)); });
    breaks("cut in two", [&] { apply_op(LateLocalPosition{}, ones(100)); });
    breaks("cut in two", [&] { apply_op(CentreOfFours{}, ones(8)); });
    breaks("not linear", [&] { apply_op(LinearNearZero{}, zeros<float, Partial<>>(mesh, Shape<dyn>{3})); });
    apply_op(LocalCumulativeSum{}, zeros<int, S0>(mesh, Shape<dyn>{4}));
    breaks("cut in two", [&] { apply_op(LocalCumulativeSum{}, full<int, S0>(mesh, Shape<dyn>{4}, 1)); });
    const auto x = ones(4);
    breaks("first differed in apply_op",
           [&] { to_vector(mesh.rank() == 0 ? apply_op(Times<2>{}, x) : apply_op(Times<3>{}, x)); });
  });
}

TEST_CASE("recomputation notices a member that has changed") {
  on_mesh<Line>({2}, [](const Line& mesh) {
    const auto x = counting<S0>(mesh, Shape<dyn>{4}).requires_grad();
    float s = 0.5;
    const auto by_value = sum(recompute([&](const auto& in) { return apply_op(Scale{false, &s, {{0, s}}}, in); }, x));
    const auto by_pointer = sum(recompute([&](const auto& in) { return apply_op(ScaleByPointer(&s), in); }, x));
    s = 3;
    breaks("did something else the second time", [&] { backward(by_value); });
    x.zero_grad();
    breaks("did something else the second time", [&] { backward(by_pointer); });
  });
}

}  // namespace
