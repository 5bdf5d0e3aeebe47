// Tests users' own operations, whose kernels here read host memory.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;
using ref::scalar;

struct Project {
  static constexpr Signature signature{"...k,nk->...n", Linearity::each, Dropped::summed};

  void kernel(auto y, auto x, auto w) const {
    const auto outputs = Index(w.template extent<0>());
    const auto inputs = Index(w.template extent<1>());
    for (Index i = 0; i < y.size(); ++i) {
      for (Index k = 0; k < inputs; ++k) y[i] += x[i / outputs * inputs + k] * w(i % outputs, k);
    }
  }
};

struct RunningSum {
  static constexpr Signature signature{"rT -> rT", Linearity::first};

  void kernel(auto y, auto x) const {
    for (Index i = 0; i < y.size(); ++i) y[i] = x[i] + (i % x.template extent<1>() > 0 ? y[i - 1] : 0);
  }
};

struct Blend {
  static constexpr Signature signature{"rc,c,r,->rc", Linearity::additive};
  float share;

  void kernel(auto y, auto x, auto row, auto column, auto shift) const {
    for (Index r = 0; r < y.template extent<0>(); ++r) {
      for (Index c = 0; c < y.template extent<1>(); ++c) y(r, c) = share * x(r, c) + row(c) + column(r) + shift();
    }
  }
};

struct Positions {
  static constexpr Signature signature{"rc->cr"};
  static constexpr bool run_check = false;
  using result_type = Index;
  int* calls;

  void kernel(auto y, auto x) const {
    ++*calls;
    for (Index r = 0; r < x.template extent<0>(); ++r) {
      for (Index c = 0; c < x.template extent<1>(); ++c) {
        y(c, r) = (x.template offset<0>() + r) * x.template global_extent<-1>() + y.template offset<-2>() + c;
      }
    }
  }
};

template <detail::AxisName Text, Linearity Kind = Linearity::none>
struct Declared {
  static constexpr Signature signature{Text.text, Kind, Dropped::summed};
};
template <class Op, class... X>
constexpr bool takes = allowed<op::custom<Op>, X...>;

using Whole = Matrix<R, R>;
using Pending = Matrix<R, P>;

static_assert(takes<Project, Pending, Whole> && takes<Project, Whole, Pending> && !takes<Project, Pending, Pending>);
static_assert(!takes<Project, Matrix<R, S0>, Matrix<R, S0>> && !takes<Project, Whole, Vector<R, R>>);
static_assert(!takes<Project, Whole> && !takes<RunningSum, Whole, Whole> &&
              !takes<Project, Whole, LocalOf<float, 2, 2>>);
static_assert(!takes<RunningSum, Matrix<R, S1>> && !takes<RunningSum, Matrix<R, Partial<Max>>>);
static_assert(!takes<Positions, Pending> && !takes<Declared<"ab,ab->ab", Linearity::first>, Whole, Pending>);
static_assert(takes<Declared<"ab->">, Whole> && !takes<Declared<"ab->c">, Whole> && !takes<Declared<"aa->a">, Whole>);
static_assert(!takes<Declared<"ab">, Whole> && !takes<Declared<"ab->...">, Whole> && !takes<Declared<"ab->aa">, Whole>);
static_assert(!takes<Declared<"ab->a,c">, Whole> && !takes<Declared<"...abc->a">, Whole> &&
              !takes<Declared<"">, Whole>);
static_assert(!takes<Declared<"abc,def,g->abcdefg">, Batch<R, R>, Batch<R, R>, Vector<R, R>>);

// A kernel could add the second operand to the sum, or to each term.
static_assert(takes<Declared<"rk,r->r", Linearity::additive>, Matrix<R, S0>, Vector<R, R>>);
static_assert(!takes<Declared<"rk,r->r", Linearity::additive>, Matrix<R, S1>, Vector<R, R>>);
static_assert(takes<Declared<"rk,k->r", Linearity::additive>, Matrix<R, S1>, Vector<R, R>>);

// A row maximum has this signature too, so a dropped dimension is summed only if the operation says so.
struct RowPeak {
  static constexpr Signature signature{"rk->r"};
};
static_assert(allowed<op::custom<RowPeak>, Matrix<S0, R>> && !allowed<op::custom<RowPeak>, Matrix<R, S1>>);

TEST_CASE("a signature places a user's operation as ours are placed") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({2, 5, 3}, 1);
    const Dense w = sample({7, 3}, 2);
    const auto x = place<Batch<S1, R>>(mesh, a);
    expect.exactly(typed<Batch<S1, S2>>(apply_op(Project{}, x, place<Matrix<R, S0>>(mesh, w))), linear(a, w));
    expect.exactly(typed<Batch<S1, P>>(apply_op(Project{}, x, place<Matrix<R, S1>>(mesh, w))), linear(a, w));
    expect.exactly(typed<Batch<S1, P>>(apply_op(Project{}, x, place<Pending>(mesh, w))), linear(a, w));
    const auto local = place<LocalOf<float, dyn, 3>>(mesh, w);
    expect.exactly(typed<LocalOf<float, dyn, dyn>>(apply_op(Project{}, local, local)), linear(w, w));

    const auto sums = apply_op(RunningSum{}, place<Matrix<S0, P>>(mesh, {{2, 3}, {1, 2, 3, 4, -5, 6}}));
    expect.exactly(typed<Matrix<S0, P>>(sums), {{2, 3}, {1, 3, 6, 4, -1, 5}});

    const auto wider = place<Whole>(mesh, sample({7, 4}, 2));
    expect.refusal([&] { apply_op(Project{}, x, wider); }, {"in apply_op: dimension 1, extent 4, other extent 3"});
  });
}

TEST_CASE("an additive operation counts its replicated operands once") {
  on_planes([](Plane mesh) {
    const Dense a = sample({5, 3}, 1);
    const Dense row = sample({3}, 2);
    const Dense column = sample({5}, 3);
    const auto y = apply_op(Blend{0.5}, place<Matrix<S0, P>>(mesh, a), place<Vector<R, R>>(mesh, row),
                            place<Vector<R, P>>(mesh, column), place<Scalar<R, R>>(mesh, scalar(100)));
    Expect(mesh).exactly(typed<Matrix<S0, P>>(y), a * scalar(0.5) + row + reshape(column, {5, 1}) + scalar(100));
  });
}

TEST_CASE("without run_check a kernel runs once on every rank, and knows where its pieces lie") {
  on_planes([](Plane mesh) {
    int calls = 0;
    const auto y = apply_op(Positions{&calls}, place<Matrix<S0, S1>>(mesh, sample({2, 5}, 1)));
    Expect(mesh).exactly(typed<Matrix<S1, S0, Index>>(y), {{5, 2}, {0, 5, 1, 6, 2, 7, 3, 8, 4, 9}});
    CHECK(calls == 1);
  });
}

}  // namespace
