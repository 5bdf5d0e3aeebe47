// Who adds 16-bit terms, in what precision, and what a dry run expects that to cost.
#include <algorithm>
#include <cmath>

#include "cuda/pretend.hpp"
#include "typeshard/dry_run.hpp"

namespace {

using namespace typeshard;
using namespace support;

// Each rank has one row of x, which becomes its term. `sum` would finish a 16-bit sum itself.
template <class... P>
auto rows_as_terms(const auto& x, const auto& shape) {
  return from_local<P...>(x.mesh(), shape, sum<0>(to_local(x)));
}

TEST_CASE("16-bit sums are rounded once unless NCCL's rounding is asked for, and a maximum keeps NaN") {
  const Machine machine(3);
  for (const bool rounds : {false, true}) {
    const CudaOptions settings{.nccl_rounding = rounds};
    const auto body = [&](Line mesh) {
      for (const Index count : {1, 6, 7}) {
        const auto total = to_vector(terms(mesh, count, bf16(mesh.rank() == 1 ? 256 : 1)));
        CHECK(static_cast<float>(total.back()) == (rounds ? 256 : 258));
      }
      CHECK(std::isnan(to_vector(terms<Max>(mesh, 3, mesh.rank() == 1 ? std::nanf("") : 1))[0]));
    };
    launch<Line>({3}, body, {.cuda = &settings});
  }
}

TEST_CASE("NCCL sums 16-bit terms as floats, in pieces of any size, and they are rounded once") {
  const Machine machine(3);
  const auto on_three = [](auto body) { return [=] { launch<Line>({3}, body); }; };
  const auto check_sums = [](const auto& x) {
    const auto piece = to_cpu(x);
    CHECK(std::all_of(piece.local().data(), piece.local().data() + piece.local().size(),
                      [](bf16 value) { return static_cast<float>(value) == 258; }));
  };
  const auto ones = [](Line mesh, Index count) { return terms(mesh, count, bf16(mesh.rank() == 1 ? 256 : 1)); };
  expect_calls({{"ncclAllReduce", 3}, {"ncclReduceScatter", 6}, {"ncclAlltoAll", 0}, {"ncclSend", 0}},
               on_three([&](Line mesh) {
                 check_sums(redistribute<R>(ones(mesh, 7)));
                 check_sums(redistribute<S0>(ones(mesh, 6)));
                 check_sums(redistribute<S0>(ones(mesh, 7)));
               }));
  // A large all-reduce gathers its sums in 16 bits.
  expect_calls(
      {{"ncclAllReduce", 0}, {"ncclReduceScatter", 3}, {"ncclAllGather", 3}}, on_three([&](Line mesh) {
        const auto x = tabulate<S0>(mesh, Sides{3, 3 << 17}, [](Index i, Index j) { return bf16(i + j % 61); });
        const std::vector<bf16> sums = to_vector(redistribute<R>(rows_as_terms<Partial<>>(x, Shape<dyn>{3 << 17})));
        Index wrong = 0;
        for (Index j = 0; j < 3 << 17; ++j) wrong += sums[detail::to_size(j)] != bf16(3 + j % 61 * 3) ? 1 : 0;
        CHECK(wrong == 0);
      }));
}

TEST_CASE("columns of any width are widened, for more members than one launch takes") {
  const Machine machine(9);
  expect_calls({{"ncclReduceScatter", 9 * 3}}, [] {
    launch<Line>({9}, [](Line mesh) {
      for (const Index columns : {9, 15, 99}) {
        const auto x = tabulate<S0>(mesh, Shape<9, 2, dyn>{columns},
                                    [&](Index rank, Index i, Index j) { return f16(rank == 4 ? i * columns + j : 1); });
        const auto partial = rows_as_terms<Partial<>>(x, Shape<2, dyn>{columns});
        CHECK(to_vector(cast<float>(redistribute<S1>(partial))) == counted(2 * columns, 8));
      }
    });
  });
}

TEST_CASE("sums that another group repeats are added in rank order, so that replicas get the same bits") {
  const Machine machine(4);
  expect_calls({{"ncclAllReduce", 0}, {"ncclReduceScatter", 0}}, [] {
    launch<Plane>({2, 2}, [](Plane mesh) {
      const auto x = counting<S0, R>(mesh, 2, 4);
      redistribute<R, R>(rows_as_terms<Partial<>, R>(cast<bf16>(x), Shape<dyn>{4}));
      redistribute<R, R>(sum<0>(x));
    });
  });
}

TEST_CASE("a dry run gives 16-bit terms the time of floats on the links") {
  const auto seconds = []<class T>(T /*type*/) {
    const auto scatter = [](auto mesh) {
      redistribute<S0>(rows_as_terms<Partial<>>(zeros<T, S0>(mesh, Sides{4, 1 << 20}), Shape<dyn>{1 << 20}));
    };
    return dry_run<Mesh<Dry, tp>>({4}, 0, scatter, Hardware{.memory_bytes_per_second = 1e30}).over("tp").seconds;
  };
  CHECK(seconds(bf16()) == doctest::Approx(seconds(0.0F)).scale(0));
}

}  // namespace
