// Prints layouts and tensors, on one rank alone.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <sstream>
#include <string>

#include "support/ranks.hpp"
#include "typeshard/mxfp8.hpp"

namespace {

using namespace typeshard;
using support::error_of;
using support::Line;
using support::mentions;
using support::Plane;

template <class X>
std::string printed(const X& x) {
  std::ostringstream out;
  out << x;
  CHECK(out.str() == to_string(x));
  return out.str();
}

}  // namespace

TEST_CASE("a tensor prints as a piece, a term or the whole, with no communication") {
  const auto body = [](const Plane& mesh) {
    const auto x =
        tabulate<Shard<0>, Shard<1>>(mesh, Shape<dyn, dyn>{3, 2}, [](Index i, Index j) { return 9 * i - j; });
    const auto whole = redistribute<Replicate, Replicate>(x);
    const auto terms = redistribute<Shard<0>, Partial<>>(x);
    const auto scalar = zeros<float, Partial<Max>, Partial<Max>>(mesh, Shape<>{});
    const Index collectives = mesh.traffic().collectives;
    if (mesh.rank() == 1) {
      CHECK(printed(x) == "int64[3, 2] (dp: Shard<0>, tp: Shard<1>), rank 1's piece [0:2, 1:2]:\n[[-1],\n [ 8]]");
      CHECK(printed(whole) ==
            "int64[3, 2] (dp: Replicate, tp: Replicate), the whole:\n[[ 0, -1],\n [ 9,  8],\n [18, 17]]");
      CHECK(printed(to_local(x)) == "int64[2, 1], local to rank 1:\n[[-1],\n [ 8]]");
    } else if (mesh.rank() == 2) {
      CHECK(printed(x) == "int64[3, 2] (dp: Shard<0>, tp: Shard<1>), rank 2's piece is empty");
    } else if (mesh.rank() == 4) {
      CHECK(printed(terms).ends_with("Partial<Sum>), rank 4's term, one of 3, of piece [2:3, :]:\n[[ 0, 17]]"));
      CHECK(printed(scalar).ends_with(", rank 4's term, one of 6, of the whole:\n0"));
    }
    CHECK(mesh.traffic().collectives == collectives);
  };
  launch<Plane>({2, 3}, body, {.timeout = 60, .check = true});
}

TEST_CASE("every element type prints, and a large piece loses its middle") {
  launch<Line>({1}, [](const Line& mesh) {
    const auto values = [&]<class T>(T first, T second) {
      const T both[] = {first, second};
      const std::string text = printed(distribute<Replicate>(mesh, View{both, Shape<2>{}}));
      return text.substr(text.find('\n') + 1);
    };
    CHECK(values(1.5e-7F, -std::numeric_limits<float>::infinity()) == "[1.5e-07, -inf]");
    CHECK(values(1e300, 0.25) == "[1e+300, 0.25]");
    CHECK(values(bf16(1000.0F), bf16(-0.5F)) == "[1000, -0.5]");
    CHECK(values(f16(0.125F), f16(3.0F)) == "[0.125, 3]");
    CHECK(values(std::int32_t{INT32_MIN}, std::int32_t{1}) == "[-2147483648, 1]");
    CHECK(values(std::uint32_t{UINT32_MAX}, std::uint32_t{1}) == "[4294967295, 1]");
    CHECK(values(std::uint64_t{UINT64_MAX}, std::uint64_t{1}) == "[18446744073709551615, 1]");

    const auto ramp = [&](Index rows, Index columns) {
      return printed(tabulate<Shard<0>>(mesh, Shape<dyn, dyn>{rows, columns}, [](Index i, Index j) { return i + j; }));
    };
    CHECK(!mentions(ramp(16, 16), "..."));
    CHECK(ramp(1, 17).ends_with("\n[[ 0,  1,  2, ..., 14, 15, 16]]"));
    CHECK(ramp(900, 1).ends_with("\n[[  0],\n [  1],\n [  2],\n ...,\n [897],\n [898],\n [899]]"));
    CHECK(ramp(0, 3).ends_with("the whole"));
    const std::string deep = printed(zeros<float, Replicate>(mesh, Shape<5, 5, 5, 5, 5, 5>{}));
    CHECK(std::count(deep.begin(), deep.end(), '0') == 64);

    const auto blocks = quantize(zeros<float, Shard<0>>(mesh, Shape<2, 1, 32>{}));
    CHECK(printed(blocks) == "mxfp8[2, 1, 32] (tp: Shard<0>), the whole");
  });
}

TEST_CASE("a layout comes from a tensor or from its type") {
  using X = Tensor<bf16, Shape<dyn, 8>, Plane, Shard<0, 1>, Shard<0>>;
  CHECK(printed(layout_of<const X&>()) == "bf16[dyn, 8] (dp: Shard<0, 1>, tp: Shard<0>)");
  CHECK(printed(layout_of<X>({2, 3}, Shape<7, 8>{})) == "bf16[7, 8] (dp: Shard<0, 1>, tp: Shard<0>)");
  CHECK(mentions(error_of([] { layout_of<X>({2, 3}, Shape<7, 9>{}); }), "in layout_of"));
  CHECK(mentions(error_of([] { layout_of<X>({2}, Shape<7, 8>{}); }), "in layout_of"));
  CHECK(mentions(error_of([] { layout_of(X()); }), "an empty tensor handle"));
}
