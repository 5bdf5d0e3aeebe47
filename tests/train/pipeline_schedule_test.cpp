// Schedules are complete, keep the promised bubble and activations, and are refused if they would deadlock.
#include "typeshard/train/pipeline/schedule.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <string>
#include <vector>

namespace {

using namespace typeshard;
using Lists = std::vector<std::vector<PipelineAction>>;

PipelinePass f(Index stage, Index micro_batch = 0) { return PipelinePass{stage, micro_batch}; }
PipelinePass b(Index stage, Index micro_batch = 0) { return PipelinePass{stage, micro_batch, true}; }
PipelinePass w(Index stage, Index micro_batch = 0) { return PipelinePass{stage, micro_batch, true, true}; }
PipelineAction run(PipelinePass pass) { return PipelineAction{pass}; }
PipelineAction send(PipelinePass pass) { return PipelineAction{{}, pass}; }
PipelineAction receive(PipelinePass pass) { return PipelineAction{{}, {}, pass}; }

struct Costs {
  double forward;
  double backward;
  double exchange = 0;
  double weights = 1;

  double operator()(const PipelineAction& action) const {
    if (!action.run) return exchange;
    if (action.run.is_weight_gradient) return weights;
    return action.run.is_backward ? backward : forward;
  }
};

void expect_refusal(const PipelineSize& size, const Lists& lists, const char* words) {
  CHECK_THROWS_WITH_AS(PipelineSchedule(size, lists), doctest::Contains(words), Error);
}

TEST_CASE("a schedule prints each rank's passes and exchanges") {
  CHECK(to_string(PipelineSchedule::one_f_one_b({2, 1, 3})) ==
        "rank 0: F0.0 (>F0.0) F0.1 (>F0.1 <B1.0) B0.0 F0.2 (>F0.2 <B1.1) B0.1 (<B1.2) B0.2\n"
        "rank 1: (<F0.0) F1.0 B1.0 (>B1.0 <F0.1) F1.1 B1.1 (>B1.1 <F0.2) F1.2 B1.2 (>B1.2)\n");
  CHECK(to_string(PipelineSchedule::forward_only({1, 2, 2})) == "rank 0: F0.0 F1.0 F0.1 F1.1\n");
}

TEST_CASE("1F1B has the least bubble for any counts, though every exchange blocks") {
  for (Index ranks = 1; ranks <= 5; ++ranks) {
    for (Index laps = 1; laps <= 4; ++laps) {
      for (Index batches = 1; batches <= 11; ++batches) {
        CAPTURE(ranks);
        CAPTURE(laps);
        CAPTURE(batches);
        // Too few micro-batches cannot fill the ranks: the last one passes through every stage after the first.
        const auto passes = double(std::max(laps * batches + ranks - 1, laps * ranks + batches - 1));
        const auto schedule = PipelineSchedule::one_f_one_b({ranks, laps, batches});
        for (const Costs costs : {Costs{1, 2}, Costs{5, 3}}) {
          CHECK(schedule.estimate(costs).time == passes * (costs.forward + costs.backward));
        }
        CHECK(PipelineSchedule::forward_only({ranks, laps, batches}).estimate(Costs{1, 9}).time == passes);
        for (Index rank = 0; rank < ranks; ++rank) {
          if (laps == 1) CHECK(schedule.max_in_flight(rank) == std::min(batches, ranks - rank));
          const Index group = batches % ranks == 0 ? ranks : 2 * ranks - 1;
          CHECK(schedule.max_in_flight(rank) <= (laps - 1) * group + 2 * (ranks - 1 - rank) + 1);
        }
      }
    }
  }
  CHECK(PipelineSchedule::one_f_one_b({4, 2, 8}).estimate(Costs{1, 2}).bubble == doctest::Approx(3.0 / 19));
  CHECK(PipelineSchedule::one_f_one_b({3, 1, 1}).estimate(Costs{1, 2, 10}).time == 3 * 3 + 4 * 10);
}

TEST_CASE("the zero-bubble schedule idles for F + B - W where 1F1B does for F + B + W, and keeps no more in flight") {
  for (Index ranks = 1; ranks <= 6; ++ranks) {
    for (Index laps = 1; laps <= 3; ++laps) {
      for (Index batches = 1; batches <= 13; ++batches) {
        CAPTURE(ranks);
        CAPTURE(laps);
        CAPTURE(batches);
        const auto schedule = PipelineSchedule::zero_bubble({ranks, laps, batches});
        const auto plain = PipelineSchedule::one_f_one_b({ranks, laps, batches});
        for (const Costs costs : {Costs{1, 1, 0, 1}, Costs{4, 5, 0, 3}}) {
          const double time = schedule.estimate(costs).time;
          CHECK(time <= plain.estimate(Costs{costs.forward, costs.backward + costs.weights}).time);
          const double work = double(laps * batches) * (costs.forward + costs.backward + costs.weights);
          if (batches >= (laps == 1 ? ranks : 2 * ranks))
            CHECK(time == work + double(ranks - 1) * (costs.forward + costs.backward - costs.weights));
        }
        for (Index rank = 0; rank < ranks; ++rank) CHECK(schedule.max_in_flight(rank) <= plain.max_in_flight(0));
      }
    }
  }
}

TEST_CASE("exchanges are put into a schedule of passes") {
  const PipelineSchedule all_forward_first({2, 1, 2}, {{run(f(0, 0)), run(f(0, 1)), run(b(0, 1)), run(b(0, 0))},
                                                       {run(f(1, 0)), run(f(1, 1)), run(b(1, 1)), run(b(1, 0))}});
  CHECK(to_string(all_forward_first) ==
        "rank 0: F0.0 (>F0.0) F0.1 (>F0.1) (<B1.1) B0.1 (<B1.0) B0.0\n"
        "rank 1: (<F0.0) F1.0 (<F0.1) F1.1 B1.1 (>B1.1) B1.0 (>B1.0)\n");

  for (const Index ranks : {2, 3, 4}) {
    const auto interleaved = PipelineSchedule::one_f_one_b({ranks, 3, 7});
    Lists lists(static_cast<std::size_t>(ranks));
    for (Index rank = 0; rank < ranks; ++rank) {
      for (const PipelineAction& action : interleaved.actions(rank)) {
        if (action.run) lists[static_cast<std::size_t>(rank)].push_back(action);
      }
    }
    const PipelineSchedule completed(interleaved.size(), lists);
    CHECK(completed.actions(0).size() > lists[0].size());
    CHECK(completed.estimate(Costs{1, 1}).time == interleaved.estimate(Costs{1, 1}).time);
  }
}

TEST_CASE("a schedule that would deadlock says who waits for whom") {
  // With buffered sends this would be 1F1B.
  expect_refusal({2, 1, 2},
                 {{run(f(0, 0)), send(f(0, 0)), run(f(0, 1)), send(f(0, 1)), receive(b(1, 0)), run(b(0, 0)),
                   receive(b(1, 1)), run(b(0, 1))},
                  {receive(f(0, 0)), run(f(1, 0)), run(b(1, 0)), send(b(1, 0)), receive(f(0, 1)), run(f(1, 1)),
                   run(b(1, 1)), send(b(1, 1))}},
                 "would deadlock\n  rank 0 waits at (>F0.1) for rank 1\n  rank 1 waits at (>B1.0) for rank 0");
  expect_refusal({2, 1, 2},
                 {{run(f(0, 0)), run(b(0, 0)), run(f(0, 1)), run(b(0, 1))},
                  {run(f(1, 0)), run(f(1, 1)), run(b(1, 0)), run(b(1, 1))}},
                 "rank 0 waits at B0.0 for rank 1\n  rank 1 waits at F1.1 for rank 0");
  expect_refusal({2, 1, 1}, {{run(f(0))}, {receive(f(0)), run(f(1))}}, "rank 1 waits at (<F0.0) for rank 0");
}

TEST_CASE("a malformed schedule is refused by its first wrong action") {
  expect_refusal({2, 1, 1}, {{run(f(0))}}, "one list of actions for each of its 2 ranks");
  expect_refusal({1, 1, 2}, {{run(f(0)), run(b(0)), run(f(0, 1))}}, "leaves out B0.1");
  expect_refusal({1, 1, 1}, {{run(f(0)), run(f(0))}}, "F0.0 on rank 0 repeats");
  expect_refusal({1, 1, 1}, {{run(b(0)), run(f(0))}}, "before its forward pass");
  expect_refusal({1, 1, 1}, {{run(f(0)), run(w(0)), run(b(0))}}, "W0.0 on rank 0 comes before its backward pass");
  expect_refusal({1, 1, 2}, {{run(f(0)), run(b(0)), run(w(0)), run(f(0, 1)), run(b(0, 1))}}, "leaves out W0.1");
  expect_refusal({1, 1, 1}, {{run({0, 0, false, true})}}, "without is_backward");
  expect_refusal({1, 2, 1}, {{run(f(1)), run(f(0))}}, "before its input");
  expect_refusal({1, 1, 1}, {{run(f(0, 1))}}, "does not exist");
  expect_refusal({1, 1, 1}, {{run(f(-2))}}, "does not exist");
  expect_refusal({1, 1, 1}, {{PipelineAction{}}}, "either a pass or an exchange");
  expect_refusal({2, 1, 1}, {{run(f(1))}, {run(f(0))}}, "another rank's stage");
  expect_refusal({2, 1, 1}, {{send(f(0)), run(f(0))}, {}}, "has not computed yet");
  expect_refusal({2, 1, 1}, {{run(f(0)), send(f(0))}, {run(f(1)), receive(f(0))}}, "before its input");
  expect_refusal({1, 1, 1}, {{run(f(0)), send(f(0))}}, "no other rank needs");
  expect_refusal({3, 1, 1}, {{receive(f(1))}, {}, {}}, "not for it");
  expect_refusal({3, 1, 2}, {{}, {receive(f(0)), run(f(1)), {{}, f(1), f(0, 1)}}, {}}, "two peers");
  expect_refusal({2, 1, 0}, {}, "micro_batches must be 1 or more, but is 0");
  expect_refusal({4, Index{1} << 62, 4}, {}, "is at most");
  CHECK_THROWS_WITH_AS(PipelineSchedule::one_f_one_b({}).estimate(Costs{-1, 1}), doctest::Contains("cost of F0.0"),
                       Error);
}

}  // namespace
