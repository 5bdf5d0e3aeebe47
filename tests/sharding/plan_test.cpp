// Plans as constants, for run-time sizes and as text.
#include <doctest/doctest.h>

#include <sstream>

#include "support/ranks.hpp"

namespace {

using namespace typeshard;

struct dp : Axis<"dp", 4> {};
struct tp : Axis<"tp", 4> {};
using Grid = Mesh<Cpu, dp, tp>;

template <class... P>
using Matrix = Tensor<float, Shape<64, 32>, Grid, P...>;
constexpr Index bytes = Index{64} * 32 * 4;

template <class From, class To>
constexpr bool is(Collective first, Collective second = Collective::none) {
  return plan<From, To>.collective(0) == first && plan<From, To>.collective(1) == second;
}

using R = Replicate;
using P = Partial<>;
static_assert(is<Matrix<R, R>, Matrix<Shard<0>, Shard<1>>>(Collective::none));
static_assert(is<Matrix<R, Shard<0>>, Matrix<P, P>>(Collective::none));
static_assert(is<Matrix<Shard<0>, Shard<0>>, Matrix<Shard<0>, R>>(Collective::all_gather));
static_assert(is<Matrix<Shard<0>, Shard<1>>, Matrix<R, R>>(Collective::all_gather));
static_assert(is<Matrix<Shard<0, 1>, Shard<0>>, Matrix<R, Shard<0>>>(Collective::all_gather));
static_assert(is<Matrix<R, Shard<0>>, Matrix<R, Shard<1>>>(Collective::all_to_all));
static_assert(is<Matrix<Shard<0>, Shard<0>>, Matrix<Shard<1>, Shard<1>>>(Collective::all_to_all));
static_assert(is<Matrix<Shard<0>, Shard<1>>, Matrix<Shard<1>, Shard<0>>>(Collective::exchange));
static_assert(is<Matrix<P, P>, Matrix<R, R>>(Collective::all_reduce));
static_assert(is<Matrix<Shard<0>, P>, Matrix<Shard<0>, Shard<1>>>(Collective::reduce_scatter));
static_assert(is<Matrix<Shard<0>, P>, Matrix<R, R>>(Collective::reduce_scatter, Collective::all_gather));

static_assert(plan<Matrix<R, Shard<0>>, Matrix<Shard<0>, Shard<0>>>.bytes_received(0) == 0);
static_assert(plan<Matrix<R, Shard<0>>, Matrix<Shard<0>, Shard<0>>>.max_bytes_received() == bytes / 16);
static_assert(plan<Matrix<P, R>, Matrix<R, Shard<0>>>.bytes_received(5) == bytes * 3 / 8);
static_assert(plan<Matrix<R, Shard<0>>, Matrix<R, R>>.max_peak_bytes() == bytes / 4 + bytes);
static_assert(plan<Matrix<R, Shard<0>>, Matrix<R, Shard<0>>>.peak_bytes(0) == bytes / 4);
static_assert(plan<const Matrix<R, P>&, Matrix<R, R>>.collectives() == 1);

// A budget can be asserted for a large mesh within compilers' default limits.
using Cluster = Mesh<Cpu, Axis<"dp", 128>, Axis<"tp", 8>>;
using Weight = Tensor<bf16, Shape<28672, 8192>, Cluster, Shard<0, 1>, Shard<0>>;
static_assert(plan<Weight, Tensor<bf16, Shape<28672, 8192>, Cluster, R, Shard<0>>>.max_bytes_received() ==
              Index{3584 - 28} * 8192 * 2);

}  // namespace

TEST_CASE("a plan prints its collectives, their axes and their cost") {
  std::ostringstream text;
  text << plan<Matrix<Shard<0>, P>, Matrix<R, R>>;
  CHECK(
      text.str() ==
      "float[64, 32] (dp: Shard<0>, tp: Partial<Sum>) -> (dp: Replicate, tp: Replicate): reduce_scatter over tp, then "
      "all_gather over dp x tp; a rank receives at most 9216 bytes and holds at most 10752");
  CHECK(support::mentions(to_string(plan<Matrix<R, R>, Matrix<R, Shard<0>>>), "no communication"));
}

TEST_CASE("a plan for run-time sizes states the bytes and the memory that the redistribution then takes") {
  launch<support::Plane>({2, 3}, [](const support::Plane& mesh) {
    const Shape<dyn, 5> shape{7};
    const auto x = zeros<double, Shard<0>, P>(mesh, shape);
    using To = Tensor<double, Shape<dyn, 5>, support::Plane, Shard<1>, R>;
    const Plan planned = plan<decltype(x), To>(mesh, shape);
    const To y = redistribute<Shard<1>, R>(x);
    CHECK(planned.collectives() == mesh.traffic().collectives);
    CHECK(planned.bytes_received(mesh.rank()) == mesh.traffic().bytes_received);
    CHECK(planned.peak_bytes(mesh.rank()) == mesh.memory().peak_bytes);
    CHECK(support::mentions(support::error_of([&] { planned.bytes_received(6); }), "rank 6 of a mesh of 6"));
    CHECK(support::mentions(support::error_of([&] { plan<decltype(x), To>(mesh, Shape<7, 4>{}); }),
                            "extent 4, other extent 5"));
  });
}
