// The order of a pipeline's passes and exchanges: 1F1B, interleaved 1F1B, zero-bubble, or the user's own.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <iosfwd>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/train/pipeline/simulator.hpp"
#include "typeshard/train/pipeline/zero_bubble.hpp"

namespace typeshard {
namespace detail::pipeline {

// The tick in which each pass runs, by `pass_index`, for the kinds of pass that the schedule has. In one tick a rank
// runs at most one forward and then one backward pass, whose results are available in the next tick.
using Ticks = std::vector<Index>;

// Builds the actions. Each result is sent at the end of its tick, in one exchange with any result that comes the other
// way. All ranks serve their links in the same order, so no exchange waits for a later one.
TYPESHARD_COLD inline Actions with_exchanges(const PipelineSize& size, const Ticks& ticks) {
  constexpr Index slots = 5;
  // Each rank's actions, by time.
  std::vector<std::map<Index, PipelineAction>> timelines(to_size(size.ranks));
  for (std::size_t n = 0; n < ticks.size(); ++n) {
    const PipelinePass pass = pass_at(size, n);
    const PipelinePass consumer = consumer_of(size, pass);
    std::map<Index, PipelineAction>& own = timelines[to_size(rank_of(size, pass))];
    own[ticks[n] * slots + (pass.is_backward ? 1 : 0)].run = pass;
    if (!consumer || size.ranks == 1) continue;
    // Even links, then odd ones, then the one that closes a ring of odd length.
    const Index link = min(pass.stage, consumer.stage) % size.ranks;
    const Index time = ticks[n] * slots + (link % 2 == 0 && link + 1 == size.ranks ? 4 : 2 + link % 2);
    own[time].sent = pass;
    timelines[to_size(rank_of(size, consumer))][time].received = pass;
  }
  Actions actions(timelines.size());
  for (std::size_t rank = 0; rank < timelines.size(); ++rank) {
    for (const auto& timed : timelines[rank]) actions[rank].push_back(timed.second);
  }
  return actions;
}

// The start of part `index`, when `total` is divided into parts whose sizes differ by at most one, larger ones first.
inline Index start_of_part(Index total, Index parts, Index index) {
  return total / parts * index + min(index, total % parts);
}

// 1F1B. Neighbouring ranks are offset by one pass, so that an activation and a gradient share each exchange.
TYPESHARD_COLD inline Ticks one_f_one_b_ticks(const PipelineSize& size) {
  Ticks ticks(pass_count(size, Passes::backward));
  for (std::size_t n = 0; n < ticks.size(); ++n) {
    const PipelinePass pass = pass_at(size, n);
    ticks[n] = 2 * pass.micro_batch + (pass.is_backward ? 2 * size.ranks - 1 - pass.stage : pass.stage);
  }
  return ticks;
}

// Interleaved 1F1B. Micro-batches go through the stages in groups large enough to keep every rank busy. The ranks run
// in lockstep, so that the link from the last rank to the first delays nobody, whatever a pass costs.
TYPESHARD_COLD inline Ticks interleaved_ticks(const PipelineSize& size, bool has_backward) {
  const auto [ranks, chunks, micro_batches] = size;
  const Index groups = max(micro_batches / ranks, 1);
  const Index delay = (chunks - 1) * max(ceil_div(micro_batches, groups), ranks) + 2 * (ranks - 1);
  Ticks ticks(pass_count(size, has_backward ? Passes::backward : Passes::forward));
  for (Index group = 0; group < groups; ++group) {
    const Index first = start_of_part(micro_batches, groups, group);
    const Index count = start_of_part(micro_batches, groups, group + 1) - first;
    const Index chunk_time = max(count, ranks);
    for (Index stage = 0; stage < size.stages(); ++stage) {
      const Index rank = stage % ranks;
      const Index chunk = stage / ranks;
      for (Index i = 0; i < count; ++i) {
        const Index start = first * chunks + i;
        ticks[pass_index(size, {stage, first + i})] = start + chunk * chunk_time + rank;
        if (!has_backward) continue;
        ticks[pass_index(size, {stage, first + i, true})] = start + (chunks - 1 - chunk) * chunk_time + delay - rank;
      }
    }
  }
  return ticks;
}

}  // namespace detail::pipeline

/// The estimated cost of a schedule, from the costs of its actions.
struct PipelineEstimate {
  /// The time at which the last rank finishes.
  double time = 0;
  /// The share of the ranks' time that is not spent in passes.
  double bubble = 0;
};

/// What each rank of a pipeline does in one step. Every schedule that exists is complete, and free of deadlock.
class PipelineSchedule {
 public:
  /// Takes one list of actions for each rank. If the lists hold only passes, the exchanges are inserted. Throws if an
  /// action is missing, repeated or out of order, or if the ranks would deadlock.
  PipelineSchedule(const PipelineSize& size, std::vector<std::vector<PipelineAction>> actions,
                   detail::SourceLocation where = {})
      : size_(size), actions_(std::move(actions)) {
    complete({"PipelineSchedule", where});
  }

  /// 1F1B, in which rank r holds at most `ranks - r` micro-batches; with virtual stages, interleaved 1F1B.
  static PipelineSchedule one_f_one_b(const PipelineSize& size, detail::SourceLocation where = {}) {
    using namespace detail::pipeline;
    check_size(size, {"PipelineSchedule", where});
    const Ticks ticks = size.virtual_stages == 1 ? one_f_one_b_ticks(size) : interleaved_ticks(size, true);
    return PipelineSchedule(size, with_exchanges(size, ticks), where);
  }

  /// The same passes, with the weights' gradients in passes of their own, which fill the gaps.
  static PipelineSchedule zero_bubble(const PipelineSize& size, detail::SourceLocation where = {}) {
    const PipelineSchedule plain = one_f_one_b(size, where);
    return PipelineSchedule(size, detail::pipeline::ZeroBubble(size, plain.actions_, plain.max_in_flight(0)).run(),
                            where);
  }

  /// The schedule that `evaluate` runs.
  static PipelineSchedule forward_only(const PipelineSize& size, detail::SourceLocation where = {}) {
    using namespace detail::pipeline;
    check_size(size, {"PipelineSchedule", where});
    return PipelineSchedule(size, with_exchanges(size, interleaved_ticks(size, false)), where);
  }

  const PipelineSize& size() const { return size_; }
  bool has_backward() const { return kinds_ != detail::pipeline::Passes::forward; }
  bool has_weight_gradient_passes() const { return kinds_ == detail::pipeline::Passes::weight_gradient; }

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
      if (action.run) count += !action.run.is_backward ? 1 : detail::pipeline::kind_of(action.run) == kinds_ ? -1 : 0;
      most = detail::max(most, count);
    }
    return has_backward() ? most : 1;
  }

  /// Simulates the schedule, with `cost(action)` for each pass, and for each exchange as one of its two ranks lists it.
  /// Exchanges are assumed not to overlap passes.
  template <std::invocable<const PipelineAction&> Cost>
  PipelineEstimate estimate(const Cost& cost, detail::SourceLocation where = {}) const {
    const detail::pipeline::ScheduleSimulator simulation(size_, actions_, cost, {"estimate", where});
    const double all = simulation.time() * static_cast<double>(size_.ranks);
    return PipelineEstimate{simulation.time(), all > simulation.work() ? 1 - simulation.work() / all : 0};
  }

 private:
  TYPESHARD_COLD void complete(const detail::CallSite& site) {
    using namespace detail::pipeline;
    check_size(size_, site);
    bool has_exchanges = false;
    for (const std::vector<PipelineAction>& list : actions_) {
      for (const PipelineAction& action : list) {
        has_exchanges = has_exchanges || !action.run;
        if (action.run) kinds_ = std::max(kinds_, kind_of(action.run));
      }
    }
    ScheduleValidator(size_, has_exchanges, site).run(actions_, kinds_);
    const ScheduleSimulator simulation(size_, actions_, [](const PipelineAction&) { return 1.0; }, site);
    if (has_exchanges || size_.ranks == 1) return;
    Ticks ticks(pass_count(size_, kinds_));
    for (std::size_t n = 0; n < ticks.size(); ++n) ticks[n] = static_cast<Index>(simulation.end_of(pass_at(size_, n)));
    actions_ = with_exchanges(size_, ticks);
  }

  PipelineSize size_;
  detail::pipeline::Actions actions_;
  detail::pipeline::Passes kinds_ = detail::pipeline::Passes::forward;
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
