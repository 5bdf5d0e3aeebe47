// Collectives among hundreds of threads give the right values, in memory that grows only with the data and the ranks.
#include <algorithm>
#include <atomic>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/runtime/ragged.hpp"
#include "typeshard/runtime/send_recv.hpp"
#include "typeshard/typeshard.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace {

using namespace typeshard;
using support::dp;
using support::tp;
using Line = Mesh<Cpu, tp>;

const detail::CallSite here{"a test", detail::SourceLocation{}};

Index position(Index i, Index j) { return i * 1000 + j; }

template <class X>
bool is_same(const X& a, const X& b) {
  return std::equal(a.local().begin(), a.local().end(), b.local().begin(), b.local().end());
}

// Every kind of redistribution, of a matrix so small that most pieces are empty. Returns how many were wrong.
int redistribute_all_ways(const Line& mesh, Index rows) {
  const Shape<dyn, dyn> shape{rows, 7};
  const auto by_rows = tabulate<Shard<0>>(mesh, shape, position);
  const auto by_columns = tabulate<Shard<1>>(mesh, shape, position);
  const auto whole = tabulate<Replicate>(mesh, shape, position);
  const auto terms = redistribute<Partial<>>(by_rows);
  const auto plane = refactor<dp, tp>(mesh, {mesh.size() / 2, 2});
  const bool are_right[] = {
      is_same(redistribute<Shard<1>>(by_rows), by_columns), is_same(redistribute<Replicate>(by_rows), whole),
      is_same(redistribute<Shard<0>>(terms), by_rows), is_same(start_redistribute<Replicate>(terms).wait(), whole),
      is_same(redistribute<Shard<0>, Shard<1>>(by_rows, plane), tabulate<Shard<0>, Shard<1>>(plane, shape, position))};
  return static_cast<int>(std::count(std::begin(are_right), std::end(are_right), false));
}

TEST_CASE("a large group's members are computed, and every kind of collective gives the same as in a small one") {
  std::atomic<int> wrong{0};
  launch<Line>({132}, [&](const Line& mesh) {
    const detail::DeviceMesh& line = device_mesh_of(mesh);
    const Index self = mesh.rank();
    wrong += redistribute_all_ways(mesh, 200);

    // Two hops round a ring, whose last pieces are empty.
    const auto x = tabulate<Shard<0>>(mesh, Shape<dyn, dyn>{201, 7}, position);
    const detail::Ring ring(line, 1);
    const detail::Array piece = ring.shift(ring.shift(array_of(x), 0, 0, here).wait(), 1, 0, here).wait();
    for (Index i = 0; i < piece->box.count; ++i) {
      wrong += piece->as<Index>()[i] == position((self + 130) % 132 * 2 + i / 7, i % 7) ? 0 : 1;
    }

    // Each rank sends one row to every even one.
    detail::RaggedRoutes routes(line, 1);
    for (Index m = 0; m < 132; ++m) routes.lanes.push_back({1 - m % 2, 1 - self % 2, self / 2, 0, 1, 0});
    const auto rows = tabulate<Shard<0>>(mesh, Shape<dyn, dyn>{132 * 66, 1}, position);
    const detail::Array got = exchange_rows(routes, detail::RaggedRoutes::Way::out, array_of(to_local(rows)), here);
    wrong += got->box.count == (self % 2 == 0 ? 132 : 0) ? 0 : 1;
    for (Index m = 0; m < got->box.count; ++m) wrong += got->as<Index>()[m] == position(m * 66 + self / 2, 0) ? 0 : 1;
  });
  CHECK(wrong == 0);
}

#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 33)
Index heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<Index>(heap.uordblks + heap.hblkhd);
}

// A sanitizer's allocator is not the C library's.
bool is_heap_counted() {
  const Index before = heap_bytes();
  void* volatile block = malloc(1 << 20);
  const bool has_grown = heap_bytes() > before;
  free(block);
  return has_grown;
}

TEST_CASE("what a rank keeps for its collectives does not grow with the number of ranks" *
          doctest::skip(!is_heap_counted())) {
  const auto bytes_per_rank = [](Index ranks) {
    const Index before = heap_bytes();
    Index during = 0;
    launch<Line>({ranks}, [&](const Line& mesh) {
      redistribute_all_ways(mesh, 5);
      const auto barrier = [&] { redistribute<Replicate>(zeros<Index, Partial<>>(mesh, Shape<dyn, dyn>{5, 7})); };
      barrier();
      if (mesh.rank() == 0) during = heap_bytes();
      barrier();
    });
    return (during - before) / ranks;
  };
  const Index few = bytes_per_rank(130);
  // One int for each peer would add 1 KB; one Member, 100 KB for each kind of collective.
  CHECK(bytes_per_rank(390) < few + 2048);
}
#endif

}  // namespace
