// Tests that random numbers are right, the same on any mesh, and the same as in every earlier release.
#include "support/expect.hpp"

namespace {

using namespace typeshard;
using namespace support;
namespace ref = reference;
using ref::sample;
using ref::scalar;

static_assert(!allowed<op::normal<float, R, P>, Plane, Shape<4>> && !allowed<op::normal<Index, R, R>, Plane, Shape<4>>);
static_assert(!allowed<op::normal<float, R, R>, Plane, LocalShape<4>>);
static_assert(!allowed<op::dropout, Vector<R, Partial<Max>>> && !allowed<op::dropout, Vector<R, R, Index>>);
static_assert(Key{Key{7}.fold(1).seed()} == Key{7}.fold(1) && Key{7}.fold(1).fold(2) != Key{7}.fold(2).fold(1));

double average(const Dense& x) {
  double total = 0;
  for (const double value : x.values) total += value;
  return total / double(x.values.size());
}

// The vectors that come with the authors' Random123 library.
TEST_CASE("Philox4x32-10 gives its known answers") {
  struct Answer {
    ref::Words counter;
    std::uint64_t key;
    ref::Words words;
  };
  const Answer answers[] = {
      {{0, 0, 0, 0}, 0, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}},
      {{0xffffffff, 0xffffffff, 0xffffffff, 0xffffffff}, UINT64_MAX, {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}},
      {{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
       0x299f31d0a4093822,
       {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}},
  };
  for (const auto& [counter, key, words] : answers) {
    const auto ours = detail::philox(key, counter[0] | (counter[1] << 32U), counter[2] | (counter[3] << 32U));
    CHECK((ref::Words{ours.word[0], ours.word[1], ours.word[2], ours.word[3]} == words));
    CHECK((ref::philox(counter, key) == words));
  }
}

TEST_CASE("the fixed-point logarithm and cosine are good to 2^-26, up to the ends of their ranges") {
  double worst = 0;
  const auto measure = [&](Index at) {
    const auto word = static_cast<std::uint32_t>(at);
    const double log = -std::log((word + 0.5) / 0x1p32);
    const double cosine = std::cos(2 * std::acos(-1.0) * word / 0x1p32);
    worst = std::max(worst, std::abs(double(detail::negative_log(word)) / 0x1p31 - log));
    worst = std::max(worst, std::abs(double(detail::cosine_of_turn(word)) / 0x1p31 - cosine));
  };
  for (Index word = 0; word < Index{1} << 32; word += 40009) measure(word);
  for (Index step = -2; step <= 2; ++step) {
    for (int power = 0; power <= 32; ++power) measure((Index{1} << power) + step);
    measure((Index{3} << 30) + step);
  }
  CHECK(worst < 0x1p-26);
}

// Saved models and experiments depend on these. If this test fails, the code is wrong, not the numbers.
TEST_CASE("the generator never changes") {
  CHECK(Key{42}.fold(7).seed() == 0xfb065269544d06b6U);
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    expect.exactly(normal<double, S0, S0>(mesh, Shape<6>{}, Key{42}),
                   {{6},
                    {-0x1.f0bcb76472846p-1, 0x1.8d59cf9031dfep-3, -0x1.3c51a41a8e2ddp+0, 0x1.ec8676afb3607p+0,
                     -0x1.2bc0606bb31c2p-4, 0x1.1cf41f73bf125p-3}});
    const auto ones = place<Vector<S0, S0>>(mesh, ref::integers({12}, 0, 1, 2));
    expect.exactly(dropout(ones, 0.5, Key{42}), {{12}, {0, 0, 0, 2, 0, 2, 0, 0, 0, 0, 0, 0}});

    std::uint64_t digest = 0;
    for (const double value : to_vector(normal<double, S0, S1>(mesh, Shape<100, 101>{}, Key{-1}, 0.02))) {
      digest = digest * 1000003 + __builtin_bit_cast(std::uint64_t, value);
    }
    CHECK(digest == 0x907789d36c81a990U);
  });
}

TEST_CASE("normal gives the one-device values on any mesh, rounded once to the element type") {
  on_planes([](Plane mesh) {
    const Key key{0x123456789abcdef};
    const Shape<dyn, dyn, dyn> shape{5, 3, 7};
    const auto whole = normal<double, R, R>(mesh, shape, key, 3);
    const Dense bits{{5, 3, 7}, piece(whole)};
    Expect expect(mesh);
    expect(cast<float>(whole), ref::normal(bits.shape, key.seed()) * scalar(3));
    expect.exactly(typed<Batch<S0, S2, double>>(normal<double, S0, S2>(mesh, shape, key, 3)), bits);
    expect.exactly(normal<double, Shard<2, 1>, S2>(mesh, shape, key, 3), bits);
    expect.exactly(normal<double, S1, R>(mesh, Shape<1, 105>{}, key, 3), reshape(bits, {1, 105}));
    expect.exactly(normal<double, R, R>(mesh, Shape<>{}, key, 3), scalar(bits[0]));
    expect.exactly(normal<double, R, S0>(mesh, Shape<0>{}, key), {{0}, {}});
    expect.exactly(normal<float, On<tp, S1>>(mesh, shape, key, 3),
                   map(bits, [](double v) { return double(float(v)); }));
    expect.exactly(normal<bf16, S1, S0>(mesh, shape, key, 3), map(bits, [](double v) { return double(bf16(v)); }));
    expect.refusal([&] { normal<double, R, R>(mesh, shape, key, -1); }, {"standard deviation", "in normal: given -1"});
  });
}

TEST_CASE("normal has the moments of the normal distribution, and keys are independent") {
  on_mesh<Plane>({1, 1}, [](Plane mesh) {
    constexpr Index count = 40000;
    const auto draw = [&](Key key) {
      return Dense{{count}, to_vector(normal<double, R, S0>(mesh, Shape<count>{}, key))};
    };
    // Four standard errors of a mean of terms with this variance.
    const auto margin = [](double variance) { return 4 * std::sqrt(variance / count); };
    const Dense x = draw(Key{1});
    CHECK(std::abs(average(x)) < margin(1));
    CHECK(std::abs(average(x * x) - 1) < margin(2));
    CHECK(std::abs(average(x * x * x)) < margin(15));
    CHECK(std::abs(average(x * x * x * x) - 3) < margin(96));
    CHECK(std::abs(average(scalar(2) < x) - 0.02275) < margin(0.0222));

    Dense next = x;
    std::rotate(next.values.begin(), next.values.begin() + 1, next.values.end());
    const auto ones = place<Vector<R, R, double>>(mesh, ref::integers({count}, 0, 1, 2));
    const Dense signs{{count}, to_vector(dropout(ones, 0.5, Key{1}) - 1)};
    for (const Dense& other : {next, signs, draw(Key{2}), draw(Key{1}.fold(0)), draw(Key{1}.fold(1))}) {
      CHECK(std::abs(average(x * other)) < margin(1));
      CHECK(std::abs(average((x * x - scalar(1)) * other)) < margin(2));
    }
    const Dense kept{{count}, to_vector(dropout(ones, 0.1, Key{3}))};
    CHECK(std::abs(average(kept) - 1) < margin(1.0 / 9));
  });
}

TEST_CASE("dropout drops the same elements on any mesh, and from every term of a Partial sum") {
  on_planes([](Plane mesh) {
    Expect expect(mesh);
    const Dense a = sample({5, 19}, 1);
    const auto x = place<Matrix<S0, S1>>(mesh, a);
    expect(typed<Matrix<S0, S1>>(dropout(x, 0.3, Key{5})), dropout(a, 0.3, 5));
    expect.exactly(typed<Matrix<S1, P>>(dropout(place<Matrix<S1, P>>(mesh, a), 0.75, Key{6})), dropout(a, 0.75, 6));
    expect.exactly(dropout(place<Matrix<Shard<1, 1>, S1, bf16>>(mesh, a), 0.5, Key{7}), dropout(a, 0.5, 7));
    expect.exactly(dropout(place<LocalOf<float, 5, dyn>>(mesh, a), 0.5, Key{7}), dropout(a, 0.5, 7));
    expect.exactly(dropout(x, 0, Key{5}), a);
    expect.exactly(dropout(x, 1, Key{5}), a * scalar(0));
    for (const double p : {-0.1, 1.1, ref::not_a_number}) {
      expect.refusal([&] { dropout(x, p, Key{5}); }, {"between 0 and 1", "in dropout"});
    }
  });
}

}  // namespace
