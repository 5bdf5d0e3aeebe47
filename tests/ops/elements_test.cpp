// Tests what differs between element types: each one's kernels, rounding, wrapping and casts.
#include <limits>

#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::integers;
using ref::sample;
using ref::scalar;

template <class From, class To, class Kind = P>
constexpr bool casts = allowed<op::cast<To>, Vector<R, Kind, From>>;

static_assert(casts<bf16, float> && casts<f16, double> && casts<float, double> && !casts<std::int32_t, Index>);
static_assert(!casts<float, bf16> && !casts<bf16, f16> && !casts<double, float> && !casts<float, Index>);
static_assert(!casts<Index, double> && !casts<std::int32_t, float> && !casts<std::int32_t, std::uint64_t>);
static_assert(!casts<std::uint32_t, std::uint64_t> && !casts<float, double, Partial<Max>>);
static_assert(casts<float, float, Partial<Max>> && casts<double, bf16, S0>);
static_assert(!allowed<op::mean<>, Vector<R, R, Index>> && !allowed<op::softmax<0>, Vector<R, R, Index>>);

// Small whole numbers, whose sums and products every type holds exactly.
template <class T>
void check_common_kernels(Plane mesh) {
  Expect expect(mesh);
  const Index low = std::is_unsigned_v<T> ? 0 : -3;
  const Dense a = integers({5, 37}, 1, low, 4);
  const Dense b = integers({37}, 2, 1, 4);
  const auto x = place<Matrix<S0, S1, T>>(mesh, a);
  const auto y = place<Vector<R, R, T>>(mesh, b);
  expect.exactly(typed<Matrix<S0, S1, T>>(x * y), a * b);
  expect.exactly(where(x < y, x, y), where(a < b, a, b));
  expect.exactly(where(x < y, x, 3), where(a < b, a, scalar(3)));
  expect.exactly(typed<Vector<S0, P, T>>(sum<1>(x)), sum(a, 1));
  expect.exactly(top_k<1>(x, 3).values, top_values(a, 1, 3), {mesh.size(tp{}) > 1, any_bytes});
}

TEST_CASE("every element type has its kernels") {
  on_planes(check_common_kernels<double>);
  on_planes(check_common_kernels<bf16>);
  on_planes(check_common_kernels<f16>);
  on_planes(check_common_kernels<std::int32_t>);
  on_planes(check_common_kernels<std::uint64_t>);
}

TEST_CASE("16-bit values are summed in fp32 and rounded once") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    Expect expect(mesh);
    // A running bf16 sum of ones stops at 256, and an f16 one of these overflows.
    expect.exactly(sum(place<Vector<R, S0, bf16>>(mesh, integers({32768}, 0, 1, 2))), scalar(32768));
    expect.exactly(sum<0>(place<Matrix<R, R, bf16>>(mesh, integers({1024, 3}, 0, 1, 2))), integers({3}, 0, 1024, 1025));
    expect.exactly(mean(place<Vector<R, S0, f16>>(mesh, integers({100}, 0, 60000, 60001))), scalar(60000));
    // The scalar is not rounded to bf16 first, which would give 3 * 1.
    expect.exactly(place<Scalar<R, R, bf16>>(mesh, scalar(3)) * 1.0035, scalar(3.015625));
  });
}

TEST_CASE("integers wrap, divide towards zero, and keep all 64 bits") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    constexpr Index top = std::numeric_limits<Index>::max();
    const auto x = tabulate<S0, S0>(mesh, Shape<3>{}, [](Index i) { return top - i; });
    CHECK((to_vector(x * 2) == Sizes{-2, -4, -6}));
    CHECK((to_vector((top - 1) < x) == std::vector<std::int32_t>{1, 0, 0}));
    CHECK((to_vector((-x - 1) / -1) == Sizes{-top - 1, top, top - 1}));
    CHECK((to_vector(min(x)) == Sizes{top - 2}));
    CHECK((to_vector(argmax<0>(-x)) == Sizes{2}));
    // Two spellings of one 64-bit type mix.
    CHECK((to_vector(cast<long long>(x) - x) == std::vector<long long>{0, 0, 0}));

    expect = Expect(mesh);
    const Dense a = integers({5, 7}, 1, -20, 20);
    const Dense b = integers({7}, 2, -6, 0);
    const auto n = place<Matrix<S0, S1, std::int32_t>>(mesh, a);
    expect.exactly(n / place<Vector<R, R, std::int32_t>>(mesh, b), truncate(a / b));
    expect.exactly(relu(n), relu(a));
    expect.exactly(max<0>(place<Matrix<S0, S0, std::int32_t>>(mesh, a - scalar(30))), max(a, 0) - scalar(30));

    const auto u = place<Vector<S0, S0, std::uint32_t>>(mesh, {{3}, {1, 4e9, 7}});
    expect.exactly(relu(u), {{3}, {1, 4e9, 7}});
    expect.exactly(u < 8, {{3}, {1, 0, 1}});
    expect.exactly(min(u), scalar(1));
    expect.refusal([&] { return u < -1; }, {"does not fit", "element uint32, given -1"});
    expect.refusal([&] { n* top; }, {"does not fit", "element int32"});
  });
}

TEST_CASE("dividing an integer by zero is an error") {
  on_planes([](Plane mesh) {
    const auto x = place<Vector<R, R, Index>>(mesh, {{3}, {4, 0, 2}});
    Expect(mesh).refusal([&] { to_vector(x / x); }, {"divided by zero", "in divide"});
  });
}

TEST_CASE("casts round to even, saturate into integers and wrap between them") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    constexpr double inf = ref::infinity;
    constexpr double nan = ref::not_a_number;
    const Dense a{{7}, {257, 259, -2.75, 65520, -0x1p40, inf, nan}};
    const auto x = place<Vector<S0, S0>>(mesh, a);
    expect.exactly(typed<Vector<S0, S0, bf16>>(cast<bf16>(x)), {{7}, {256, 260, -2.75, 65536, -0x1p40, inf, nan}});
    expect.exactly(cast<f16>(x), {{7}, {257, 259, -2.75, inf, -inf, inf, nan}});
    expect.exactly(cast<double>(x), a);
    expect.exactly(cast<std::int32_t>(x), {{7}, {257, 259, -2, 65520, -0x1p31, 0x1p31 - 1, 0}});
    expect.exactly(cast<std::uint32_t>(x), {{7}, {257, 259, 0, 65520, 0, 0x1p32 - 1, 0}});
    // Rounding through float would land on the tie, and then on 256.
    expect.exactly(cast<bf16>(place<Scalar<R, R, double>>(mesh, scalar(257 + 0x1p-30))), scalar(258));
    const auto wide = place<Vector<S0, S0, Index>>(mesh, {{2}, {0x1p32 + 5, -1}});
    expect.exactly(cast<std::uint32_t>(wide), {{2}, {5, 0x1p32 - 1}});
    expect.exactly(cast<double>(wide), {{2}, {0x1p32 + 5, -1}});

    const Dense b = sample({5}, 1);
    expect.exactly(typed<Vector<P, P>>(cast<float>(place<Vector<P, P, bf16>>(mesh, b))), b);
  });
}

}  // namespace
