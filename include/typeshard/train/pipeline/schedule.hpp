// The order of a pipeline's passes and exchanges: 1F1B, interleaved 1F1B, or the user's own.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <iosfwd>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/train/pipeline/simulator.hpp"

namespace typeshard {
namespace detail::pipeline {

// By the number of a pass, or of a forward pass only: when it runs. In one tick a rank runs at most one forward and
// then one backward pass, and their results are there for the next tick.
using Ticks = std::vector<Index>;

// Each result leaves at the end of its tick, together with what comes the other way. All ranks take their links in one
// order, so no exchange waits for a later one.
TYPESHARD_COLD inline Actions with_exchanges(const PipelineSize& size, const Ticks& ticks) {
  constexpr Index slots = 5;
  struct Event {
    Index time;
    PipelineAction action;
  };
  std::vector<std::vector<Event>> events(to_size(size.ranks));
  for (std::size_t n = 0; n < ticks.size(); ++n) {
    const PipelinePass pass = pass_numbered(size, n);
    const PipelinePass consumer = consumer_of(size, pass);
    std::vector<Event>& own = events[to_size(rank_of(size, pass))];
    own.push_back({ticks[n] * slots + (pass.is_backward ? 1 : 0), {pass}});
    if (!consumer || size.ranks == 1) continue;
    // Even links, then odd ones, then the one that closes a ring of odd length.
    const Index link = min(pass.stage, consumer.stage) % size.ranks;
    const Index time = ticks[n] * slots + (link % 2 == 0 && link + 1 == size.ranks ? 4 : 2 + link % 2);
    own.push_back({time, {{}, pass}});
    events[to_size(rank_of(size, consumer))].push_back({time, {{}, {}, pass}});
  }
  Actions actions(events.size());
  for (std::size_t rank = 0; rank < events.size(); ++rank) {
    std::vector<Event> list = std::move(events[rank]);
    std::sort(list.begin(), list.end(), [](const Event& a, const Event& b) { return a.time < b.time; });
    Index time = -1;
    for (const Event& event : list) {
      if (std::exchange(time, event.time) != event.time) actions[rank].emplace_back();
      PipelineAction& action = actions[rank].back();
      if (event.action.run) action.run = event.action.run;
      if (event.action.sent) action.sent = event.action.sent;
      if (event.action.received) action.received = event.action.received;
    }
  }
  return actions;
}

// Parts whose sizes differ by at most one, the larger ones first.
inline Index start_of_part(Index total, Index parts, Index index) {
  return total / parts * index + min(index, total % parts);
}

// Neighbours are out of step by one pass, so a result crosses with the one that comes back.
TYPESHARD_COLD inline Ticks alternating_ticks(const PipelineSize& size) {
  Ticks ticks(count_of(size));
  for (std::size_t n = 0; n < ticks.size(); ++n) {
    const PipelinePass pass = pass_numbered(size, n);
    ticks[n] = 2 * pass.micro_batch + (pass.is_backward ? 2 * size.ranks - 1 - pass.stage : pass.stage);
  }
  return ticks;
}

// Micro-batches go round the ranks in groups that are large enough to keep them all busy. The ranks are in step, so
// that the link from the last to the first holds nobody up, whatever a pass costs.
TYPESHARD_COLD inline Ticks interleaved_ticks(const PipelineSize& size, bool has_backward) {
  const auto [ranks, laps, micro_batches] = size;
  const Index groups = max(micro_batches / ranks, 1);
  const Index delay = (laps - 1) * max(ceil_div(micro_batches, groups), ranks) + 2 * (ranks - 1);
  Ticks ticks(count_of(size) / (has_backward ? 1 : 2));
  for (Index group = 0; group < groups; ++group) {
    const Index first = start_of_part(micro_batches, groups, group);
    const Index count = start_of_part(micro_batches, groups, group + 1) - first;
    const Index lap_time = max(count, ranks);
    for (Index stage = 0; stage < size.stages(); ++stage) {
      const Index rank = stage % ranks;
      const Index lap = stage / ranks;
      for (Index i = 0; i < count; ++i) {
        const Index start = first * laps + i;
        ticks[number_of(size, {stage, first + i})] = start + lap * lap_time + rank;
        if (!has_backward) continue;
        ticks[number_of(size, {stage, first + i, true})] = start + (laps - 1 - lap) * lap_time + delay - rank;
      }
    }
  }
  return ticks;
}

}  // namespace detail::pipeline

/// What a schedule takes, given what its actions take.
struct PipelineEstimate {
  /// Until the last rank is done.
  double time = 0;
  /// The share of the ranks' time that is not spent in passes.
  double bubble = 0;
};

/// What each rank of a pipeline does in one step. Every schedule that exists is complete, and free of deadlock.
class PipelineSchedule {
 public:
  /// From one list for each rank. If the lists hold only passes, the exchanges are put in. Throws if something is
  /// missing, repeated or out of order, or if ranks would wait for each other.
  PipelineSchedule(const PipelineSize& size, std::vector<std::vector<PipelineAction>> actions,
                   detail::SourceLocation where = {})
      : size_(size), actions_(std::move(actions)) {
    complete({"PipelineSchedule", where});
  }

  /// 1F1B, in which rank r holds at most `ranks - r` micro-batches; with virtual stages, interleaved 1F1B.
  static PipelineSchedule one_f_one_b(const PipelineSize& size, detail::SourceLocation where = {}) {
    using namespace detail::pipeline;
    check_size(size, {"PipelineSchedule", where});
    const Ticks ticks = size.virtual_stages == 1 ? alternating_ticks(size) : interleaved_ticks(size, true);
    return PipelineSchedule(size, with_exchanges(size, ticks), where);
  }

  /// For evaluation.
  static PipelineSchedule forward_only(const PipelineSize& size, detail::SourceLocation where = {}) {
    using namespace detail::pipeline;
    check_size(size, {"PipelineSchedule", where});
    return PipelineSchedule(size, with_exchanges(size, interleaved_ticks(size, false)), where);
  }

  const PipelineSize& size() const { return size_; }
  bool has_backward() const { return has_backward_; }

  const std::vector<PipelineAction>& actions(Index rank, detail::SourceLocation where = {}) const {
    if (rank < 0 || rank >= size_.ranks) {
      detail::fail({"PipelineSchedule", where}, {"a schedule of ", size_.ranks, " ranks has no rank ", rank});
    }
    return actions_[detail::to_size(rank)];
  }

  /// The rank at the other end of one of this schedule's exchanges.
  Index peer(const PipelineAction& exchange) const { return detail::pipeline::peer_in(size_, exchange); }

  /// The most forward passes whose activations the rank keeps at one time.
  Index max_in_flight(Index rank, detail::SourceLocation where = {}) const {
    Index most = 0;
    Index count = 0;
    for (const PipelineAction& action : actions(rank, where)) {
      if (action.run) count += action.run.is_backward ? -1 : 1;
      most = detail::max(most, count);
    }
    return has_backward_ ? most : 1;
  }

  /// Plays the schedule with `cost(action)` for each pass, and for each exchange as either of its ranks lists it. No
  /// exchange is taken to overlap a pass.
  template <std::invocable<const PipelineAction&> Cost>
  PipelineEstimate estimate(const Cost& cost, detail::SourceLocation where = {}) const {
    const detail::pipeline::ScheduleSimulator played(size_, actions_, cost, {"estimate", where});
    const double all = played.time() * static_cast<double>(size_.ranks);
    return PipelineEstimate{played.time(), all > played.work() ? 1 - played.work() / all : 0};
  }

 private:
  TYPESHARD_COLD void complete(const detail::CallSite& site) {
    using namespace detail::pipeline;
    check_size(size_, site);
    bool has_exchanges = false;
    for (const std::vector<PipelineAction>& list : actions_) {
      for (const PipelineAction& action : list) {
        has_exchanges = has_exchanges || !action.run;
        has_backward_ = has_backward_ || (action.run && action.run.is_backward);
      }
    }
    Inspection(size_, has_exchanges, site).run(actions_);
    const ScheduleSimulator played(size_, actions_, [](const PipelineAction&) { return 1.0; }, site);
    if (has_exchanges || size_.ranks == 1) return;
    Ticks ticks(count_of(size_) / (has_backward_ ? 1 : 2));
    for (std::size_t n = 0; n < ticks.size(); ++n)
      ticks[n] = static_cast<Index>(played.end_of(pass_numbered(size_, n)));
    actions_ = with_exchanges(size_, ticks);
  }

  PipelineSize size_;
  detail::pipeline::Actions actions_;
  bool has_backward_ = false;
};

/// One line for each rank: `rank 0: F0.0 (>F0.0) F0.1 (>F0.1 <B1.0) B0.0 ...`
inline std::string to_string(const PipelineSchedule& schedule) {
  std::string out;
  for (Index rank = 0; rank < schedule.size().ranks; ++rank) {
    detail::append(out, {"rank ", rank, ":"});
    for (const PipelineAction& action : schedule.actions(rank)) detail::append(out, {" ", to_string(action)});
    out += '\n';
  }
  return out;
}

template <class Chars>
std::basic_ostream<char, Chars>& operator<<(std::basic_ostream<char, Chars>& out, const PipelineSchedule& schedule) {
  return out << to_string(schedule);
}

}  // namespace typeshard
