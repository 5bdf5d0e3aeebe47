// Launching threads as ranks, and every way in which they can fail each other without hanging.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "support/ranks.hpp"
#include "typeshard/typeshard.hpp"

namespace {

using namespace typeshard;
using support::dp;
using support::error_of;
using support::mentions;
using support::tp;
using Line = Mesh<Cpu, tp>;
using Plane = Mesh<Cpu, dp, tp>;

template <class T = float>
auto terms(const Line& mesh, Index length) {
  return zeros<T, Partial<>>(mesh, Shape<dyn>{length});
}

// The Error that each rank gets, by rank.
template <class M = Line, class F>
std::vector<std::string> errors_of(const support::Sizes& sizes, F body, const LaunchOptions& options = {}) {
  std::vector<std::string> errors(8);
  launch<M>(
      sizes, [&](const M& mesh) { errors[static_cast<std::size_t>(mesh.rank())] = error_of([&] { body(mesh); }); },
      options);
  return errors;
}

std::string line(int number) { return "threads_test.cpp:" + std::to_string(number) + ":"; }

}  // namespace

TEST_CASE("ranks are numbered row-major, and each runs once") {
  std::atomic<int> seen{0};
  launch<Plane>({2, 3}, [&](Plane mesh) {
    CHECK(mesh.rank() == mesh.coordinate(dp{}) * 3 + mesh.coordinate(tp{}));
    CHECK(mesh.size(dp{}) * mesh.size(tp{}) == mesh.size());
    seen += 1 << mesh.rank();
  });
  CHECK(seen == 63);
}

TEST_CASE("a mesh of the wrong size is refused before any rank starts") {
  using Fixed = Mesh<Cpu, Axis<"fixed", 2>, tp>;
  const auto never = [](const auto&) { FAIL_CHECK("a rank ran"); };
  CHECK(mentions(error_of([&] { launch<Fixed>({3}, never); }), "given 1, expected 2"));
  CHECK(mentions(error_of([&] { launch<Fixed>({3, 2}, never); }), "axis fixed, given 3, expected 2"));
  CHECK(mentions(error_of([&] { launch<Fixed>({2, 0}, never); }), "axis tp, given 0"));
  CHECK(mentions(error_of([&] { launch<Fixed>({2, -1}, never); }), "axis tp, given -1"));
  CHECK(mentions(error_of([&] { launch<Plane>({Index{1} << 40, Index{1} << 40}, never); }), "at most 2^20"));
  CHECK(mentions(error_of([&] { launch<Line>({5000}, never); }), "at most 4096 threads"));
  CHECK(mentions(error_of([&] { launch<Line>({2}, never, {.timeout = -1}); }), "positive number of seconds"));
}

TEST_CASE("32 ranks make progress through many collectives on overlapping groups") {
  launch<Plane>({4, 8}, [](const Plane& mesh) {
    const auto x = tabulate<Shard<0>, Shard<1>>(mesh, Shape<6, 9>{}, [](Index i, Index j) { return i * 9 + j; });
    auto y = x;
    for (int round = 0; round < 20; ++round) {
      const auto whole = redistribute<dp, Replicate>(redistribute<tp, Replicate>(y));
      y = redistribute<Shard<0>, Shard<1>>(redistribute<Replicate, Partial<>>(whole));
    }
    CHECK(support::piece(y) == support::piece(x));
  });
}

TEST_CASE("results too large for the cache arrive whole, from uneven pieces at odd addresses") {
  launch<Line>({3}, [](const Line& mesh) {
    const auto position = [](Index i, Index j) { return i * 1301 + j; };
    const Shape<1619, 1301> shape;
    const auto whole = redistribute<Replicate>(tabulate<Shard<1>>(mesh, shape, position));
    const auto expected = tabulate<Replicate>(mesh, shape, position);
    CHECK(std::equal(whole.local().begin(), whole.local().end(), expected.local().begin()));
  });
}

TEST_CASE("collectives give the same on several threads in a rank") {
  const auto body = [](const Line& mesh) {
    const auto position = [](Index i, Index j) { return i * 1301 + j; };
    const auto same = [](const auto& a, const auto& b) {
      return std::equal(a.local().begin(), a.local().end(), b.local().begin(), b.local().end());
    };
    // The larger has halves that are too large for the cache.
    for (const Index rows : {203, 3233}) {
      const Shape<dyn, 1301> shape{rows};
      const auto columns = tabulate<Shard<1>>(mesh, shape, position);
      const auto whole = tabulate<Replicate>(mesh, shape, position);
      const auto pending = redistribute<Partial<>>(columns);
      CHECK(same(redistribute<Replicate>(columns), whole));
      CHECK(same(redistribute<Shard<1>>(redistribute<Shard<0>>(columns)), columns));
      CHECK(same(redistribute<Replicate>(pending), whole));
      CHECK(same(redistribute<Shard<1>>(pending), columns));
    }
  };
  for (const Index ranks : {2, 3}) launch<Line>({ranks}, body, {.threads = 3});
}

TEST_CASE("a source may be written or freed as soon as its collective returns, however late the peers read it") {
  launch<Plane>({2, 3}, [](const Plane& mesh) {
    using Whole = Tensor<Index, Shape<600>, Plane, Replicate, Replicate>;
    int wrong = 0;
    const auto expect = [&](const Whole& y, Index value) {
      wrong += static_cast<int>(600 - std::count(y.local().begin(), y.local().end(), value));
    };
    for (Index round = 0; round < 120; ++round) {
      const auto filled = [&](Index value) { return [=](Index) { return value; }; };
      auto across = tabulate<Replicate, Shard<0>>(mesh, Shape<600>{}, filled(round));
      auto down = tabulate<Shard<0>, Replicate>(mesh, Shape<600>{}, filled(-round));
      // One group twice, and then another.
      expect(redistribute<tp, Replicate>(across), round);
      expect(redistribute<tp, Replicate>(across), round);
      if (round % 4 == 0) across.mutable_local()[0] = 1000;
      expect(redistribute<dp, Replicate>(down), -round);
      across.mutable_local()[1] = 1000;
      if (round % 4 == 1) down.mutable_local()[0] = 1000;
      if (round % 4 == 2) expect(start_redistribute<dp, Replicate>(down).wait(), -round);
      down = {};
      tabulate<Shard<0>, Replicate>(mesh, Shape<600>{}, filled(1000));
    }
    CHECK(wrong == 0);
    CHECK(mesh.memory().bytes_in_use == 0);
  });
}

TEST_CASE("384 bf16 terms are summed in fp32 and rounded once") {
  launch<Line>({384}, [](const Line& mesh) {
    const bf16 one(1);
    // Summed in bf16, the total would stop at 256.
    CHECK(float{to_vector(from_local<Partial<>>(mesh, Shape<>{}, View{&one, LocalShape<>{}}))[0]} == 384);
  });
}

TEST_CASE("a rank that throws releases the others, and launch rethrows its exception, whatever the type") {
  struct Custom {
    int code;
  };
  for (const int thrower : {0, 2}) {
    std::atomic<int> released{0};
    int caught = -1;
    try {
      launch<Line>({3}, [&](const Line& mesh) {
        to_vector(terms(mesh, 1000));
        if (mesh.rank() == thrower) throw Custom{thrower};  // NOLINT(misc-throw-by-value-catch-by-reference)
        try {
          auto pending = start_redistribute<Replicate>(terms(mesh, 1000));
          if (mesh.rank() == 1) pending.wait();
          to_vector(terms(mesh, 1000));
        } catch (const Error& error) {
          released += mentions(error.what(), "rank " + std::to_string(thrower) + " failed");
          throw;
        }
      });
    } catch (const Custom& custom) {
      caught = custom.code;
    }
    CHECK(caught == thrower);
    CHECK(released == 2);
  }
}

TEST_CASE("a failure in another group frees no buffer that a rank is still reading") {
  for (int round = 0; round < 30; ++round) {
    const auto body = [round](const Plane& mesh) {
      const auto x = zeros<float, Partial<>>(submesh<tp>(mesh), Shape<30000>{});
      for (int step = 0; mesh.rank() != 0 || step < round; ++step) redistribute<Replicate>(x);
      throw std::domain_error("first");
    };
    CHECK_THROWS_AS(launch<Plane>({2, 3}, body), std::domain_error);
  }
}

TEST_CASE("ranks that disagree on a collective all learn what each called, and where") {
  const int first_line = __LINE__ + 2;
  const auto errors = errors_of({3}, [](const Line& mesh) {
    if (mesh.rank() != 1) redistribute<Replicate>(terms(mesh, 8));
    if (mesh.rank() == 1) redistribute<Replicate>(terms(mesh, 4));
  });
  for (std::size_t rank = 0; rank < 3; ++rank) {
    CHECK(mentions(errors[rank], "ranks disagree on a collective"));
    CHECK(mentions(errors[rank], "rank 0, rank 2 called redistribute at "));
    CHECK(mentions(errors[rank],
                   line(first_line) + " all_reduce over tp of float[8] (tp: Partial<Sum>) to (tp: Replicate)"));
    CHECK(mentions(errors[rank], line(first_line + 1) + " all_reduce over tp of float[4]"));
  }
}

TEST_CASE("a disagreement on the kind, the element type, the layout or the operation is caught") {
  const auto disagree = [](auto zero, auto one, const char* shown) {
    const auto errors = errors_of({2}, [&](const Line& mesh) { mesh.rank() == 0 ? zero(mesh) : one(mesh); });
    CHECK(mentions(errors[0], shown));
    CHECK(errors[0] == errors[1]);
  };
  const auto all_reduce = [](const Line& mesh) { redistribute<Replicate>(terms(mesh, 8)); };
  disagree(all_reduce, [](const Line& mesh) { redistribute<Shard<0>>(terms(mesh, 8)); }, "reduce_scatter");
  disagree(all_reduce, [](const Line& mesh) { to_vector(terms<std::int32_t>(mesh, 8)); }, "int32[8]");
  disagree(
      all_reduce, [](const Line& mesh) { to_vector(zeros<float, Partial<Max>>(mesh, Shape<8>{})); }, "Partial<Max>");
  disagree([](const Line& mesh) { to_vector(zeros<float, Shard<0>>(mesh, Shape<4, 4>{})); },
           [](const Line& mesh) { to_vector(zeros<float, Shard<1>>(mesh, Shape<4, 4>{})); }, "Shard<1>");
  disagree([](const Line& mesh) { softmax<0>(zeros<float, Shard<0>>(mesh, Shape<4>{})); },
           [](const Line& mesh) { softmax<0>(zeros<float, Shard<0>>(mesh, Shape<6>{})); }, "called softmax");
}

TEST_CASE("a rank that skips a call and returns is named, with no timeout to wait for") {
  const auto errors = errors_of({3}, [](const Line& mesh) {
    if (mesh.rank() != 1) to_vector(terms(mesh, 8));
  });
  CHECK(mentions(errors[0], "rank 1 returned without making the call"));
  CHECK(mentions(errors[2], "called to_vector"));
}

TEST_CASE("ranks that wait for each other in different groups are found out, with no timeout to wait for") {
  const auto errors = errors_of<Plane>({2, 2}, [](const Plane& mesh) {
    const auto x = zeros<float, Shard<0>, Shard<1>>(mesh, Shape<4, 4>{});
    if (mesh.coordinate(dp{}) == mesh.coordinate(tp{})) redistribute<dp, Replicate>(x);
    redistribute<tp, Replicate>(x);
  });
  for (std::size_t rank = 0; rank < 4; ++rank) {
    CHECK(mentions(errors[rank], "all_gather over dp"));
    CHECK(mentions(errors[rank], "all_gather over tp"));
  }
}

TEST_CASE("a rank that does not arrive in time is named") {
  std::atomic<bool> gave_up{false};
  const auto errors = errors_of({2},
                                [&](const Line& mesh) {
                                  while (mesh.rank() == 1 && !gave_up)
                                    std::this_thread::sleep_for(std::chrono::milliseconds(1));
                                  const std::string message = error_of([&] { to_vector(terms(mesh, 8)); });
                                  gave_up = true;
                                  throw Error(message);
                                },
                                {.timeout = 0.05});
  CHECK(mentions(errors[0], "timed out"));
  CHECK(mentions(errors[0], "rank 1 has not arrived"));
  CHECK(errors[1] == errors[0]);
}

TEST_CASE("a rank that returns counts once, so the launch goes on watching the others") {
  detail::ThreadWorld world(2, 60, false);
  // As in a launch: by its transport, and when its thread ends.
  world.mark_returned(0);
  world.mark_returned(0);
  std::atomic<bool> is_watching{true};
  std::thread watcher([&] {
    world.report_if_stuck();
    is_watching = false;
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  CHECK(is_watching.load());
  world.mark_returned(1);
  watcher.join();
}

TEST_CASE("checking mode finds scalars, keys, sizes and replicated data that differ between ranks") {
  const auto found = [](auto body, const char* what) {
    CHECK(errors_of({2}, body, {.check = false})[0] == "(no error)");
    const auto errors = errors_of({2}, body, {.check = true});
    CHECK(mentions(errors[0], what));
    CHECK(mentions(errors[0], "differs on rank 1"));
    CHECK(mentions(errors[1], "threads_test.cpp:"));
  };
  const auto ones = [](const Line& mesh) { return tabulate<Replicate>(mesh, Shape<4>{}, [](Index) { return 1.0F; }); };
  found([&](const Line& mesh) { return ones(mesh) * mesh.rank(); }, "scalars, keys or sizes");
  found([](const Line& mesh) { normal<float, Shard<0>>(mesh, Shape<4>{}, Key{mesh.rank()}); },
        "scalars, keys or sizes");
  found([](const Line& mesh) { terms(mesh, 4 + mesh.rank()); }, "their sizes");
  found([](const Line& mesh) { tabulate<Replicate>(mesh, Shape<4>{}, [&](Index) { return mesh.rank(); }); },
        "replicated data");
  found(
      [&](const Line& mesh) {
        const auto x = ones(mesh);
        x.mutable_local()[3] = static_cast<float>(mesh.rank());
        relu(x);
      },
      "replicated data");
}

TEST_CASE("checking mode passes a right program, and does not count as its traffic") {
  launch<Plane>({2, 3},
                [](const Plane& mesh) {
                  const auto x = tabulate<Replicate, Shard<0>>(mesh, Shape<5>{},
                                                               [](Index i) { return static_cast<float>(i - 2); });
                  CHECK(to_vector(relu(x) * 2) == std::vector<float>{0, 0, 0, 2, 4});
                  CHECK(mesh.traffic().collectives == 1);
                },
                {.check = true});
}
