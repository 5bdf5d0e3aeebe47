// Validates a pipeline schedule, and simulates it to find deadlocks and its running time.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <string>
#include <vector>

#include "typeshard/train/pipeline/actions.hpp"

namespace typeshard::detail::pipeline {

// The checks that need no simulation: each pass runs exactly once, on its own rank, after its input.
class ScheduleValidator {
 public:
  // Without `has_exchanges`, results are assumed to reach other ranks implicitly.
  ScheduleValidator(const PipelineSize& size, bool has_exchanges, const CallSite& site)
      : size_(size), has_exchanges_(has_exchanges), site_(site), marks_(pass_count(size)) {}

  TYPESHARD_COLD void run(const Actions& actions, Passes kinds) {
    if (actions.size() != to_size(size_.ranks)) {
      fail(site_, {"a schedule has one list of actions for each of its ", size_.ranks, " ranks; given ",
                   static_cast<Index>(actions.size())});
    }
    for (rank_ = 0; rank_ < size_.ranks; ++rank_) {
      for (const PipelineAction& action : actions[to_size(rank_)]) {
        action_ = action;
        validate();
      }
    }
    for (std::size_t n = 0; n < pass_count(size_, kinds); ++n) {
      if ((marks_[n] & was_run) == 0) fail(site_, {"the schedule leaves out ", to_string(pass_at(size_, n))});
    }
  }

 private:
  static constexpr unsigned was_run = 1;
  static constexpr unsigned was_sent = 2;
  static constexpr unsigned was_received = 4;

  void require(bool holds, const char* problem) const {
    if (!holds) fail(site_, {"the schedule's action ", to_string(action_), " on rank ", rank_, " ", problem});
  }

  bool is_ours(const PipelinePass& pass) const { return pass && rank_of(size_, pass) == rank_; }
  bool is_marked(const PipelinePass& pass, unsigned mark) const {
    return (marks_[pass_index(size_, pass)] & mark) != 0;
  }

  void mark_once(const PipelinePass& pass, unsigned mark) {
    require(!is_marked(pass, mark), "repeats an earlier one");
    marks_[pass_index(size_, pass)] |= mark;
  }

  void validate() {
    const auto& [pass, sent, received] = action_;
    require(static_cast<bool>(pass) != (sent || received), "must be either a pass or an exchange");
    for (const PipelinePass& named : {pass, sent, received}) {
      require(!named || (named.stage >= 0 && named.stage < size_.stages() && named.micro_batch >= 0 &&
                         named.micro_batch < size_.micro_batches),
              "names a stage or a micro-batch that does not exist");
      require(named.is_backward || !named.is_weight_gradient, "has is_weight_gradient without is_backward");
    }
    if (pass) validate_pass(pass);
    if (sent) {
      const PipelinePass consumer = consumer_of(size_, sent);
      require(is_ours(sent) && is_marked(sent, was_run), "sends a result that this rank has not computed yet");
      require(consumer && !is_ours(consumer), "sends a result that no other rank needs");
      mark_once(sent, was_sent);
    }
    if (received) {
      require(!is_ours(received) && is_ours(consumer_of(size_, received)), "receives a result that is not for it");
      require(rank_of(size_, received) == peer_in(size_, action_), "has two peers; an exchange has one");
      mark_once(received, was_received);
    }
  }

  void validate_pass(const PipelinePass& pass) {
    require(is_ours(pass), "is of another rank's stage; stage k lies on rank k % ranks");
    require(!pass.is_backward || is_marked({pass.stage, pass.micro_batch}, was_run), "comes before its forward pass");
    require(!pass.is_weight_gradient || is_marked({pass.stage, pass.micro_batch, true}, was_run),
            "comes before its backward pass");
    if (const PipelinePass input = producer_for(size_, pass); input && (has_exchanges_ || is_ours(input))) {
      require(is_marked(input, is_ours(input) ? was_run : was_received), "comes before its input has arrived");
    }
    mark_once(pass, was_run);
  }

  PipelineSize size_;
  bool has_exchanges_;
  CallSite site_;
  std::vector<unsigned> marks_;
  Index rank_ = 0;
  PipelineAction action_;
};

// A rank's collectives run in the order started, and a transport may block in any of them. So the simulation blocks a
// rank in each exchange until its peer reaches the same one; a real run may wait less, but never more.
class ScheduleSimulator {
 public:
  // The actions must have passed ScheduleValidator. Runs in time linear in their number.
  template <std::invocable<const PipelineAction&> Cost>
  ScheduleSimulator(const PipelineSize& size, const Actions& actions, const Cost& cost, const CallSite& site)
      : size_(size), actions_(actions), ends_(pass_count(size), not_yet), ranks_(actions.size()) {
    for (Index rank = 0; rank < size.ranks; ++rank) ready_.push_back(rank);
    while (!ready_.empty()) {
      const Index rank = ready_.back();
      ready_.pop_back();
      for (const PipelineAction* action = next_of(rank); action != nullptr && can_do(*action); action = next_of(rank)) {
        const double seconds = cost(*action);
        if (!(seconds >= 0)) fail(site, {"the cost of ", to_string(*action), " must be 0 or more"});
        perform(rank, *action, seconds);
      }
    }
    require_finished(site);
  }

  double end_of(const PipelinePass& pass) const { return ends_[pass_index(size_, pass)]; }
  double time() const { return time_; }
  // The time spent in passes, summed over all ranks.
  double work() const { return work_; }

 private:
  static constexpr double not_yet = -1;

  struct Progress {
    std::size_t done = 0;
    double clock = 0;
  };

  const PipelineAction* next_of(Index rank) const {
    const std::vector<PipelineAction>& list = actions_[to_size(rank)];
    const std::size_t done = ranks_[to_size(rank)].done;
    return done < list.size() ? &list[done] : nullptr;
  }

  double arrival_for(const PipelinePass& pass) const {
    const PipelinePass input = producer_for(size_, pass);
    return input ? end_of(input) : 0;
  }

  bool can_do(const PipelineAction& action) const {
    if (action.run) return arrival_for(action.run) >= 0;
    const PipelineAction* other = next_of(peer_in(size_, action));
    return other != nullptr && are_paired(action, *other);
  }

  void advance(Index rank, double end) {
    ranks_[to_size(rank)] = {ranks_[to_size(rank)].done + 1, end};
    time_ = std::max(time_, end);
  }

  void perform(Index rank, const PipelineAction& action, double seconds) {
    if (action.run) {
      const double end = std::max(ranks_[to_size(rank)].clock, arrival_for(action.run)) + seconds;
      ends_[pass_index(size_, action.run)] = end;
      work_ += seconds;
      advance(rank, end);
      if (const PipelinePass next = consumer_of(size_, action.run)) ready_.push_back(rank_of(size_, next));
    } else {
      const Index peer = peer_in(size_, action);
      const double end = std::max(ranks_[to_size(rank)].clock, ranks_[to_size(peer)].clock) + seconds;
      advance(rank, end);
      advance(peer, end);
      ready_.push_back(peer);
    }
  }

  TYPESHARD_COLD void require_finished(const CallSite& site) const {
    constexpr Index shown = 16;
    std::string waits;
    Index stuck = 0;
    for (Index rank = 0; rank < size_.ranks; ++rank) {
      const PipelineAction* action = next_of(rank);
      if (action == nullptr || ++stuck > shown) continue;
      const Index other = action->run ? rank_of(size_, producer_for(size_, action->run)) : peer_in(size_, *action);
      append(waits, {"\n  rank ", rank, " waits at ", to_string(*action), " for rank ", other});
    }
    if (stuck > shown) append(waits, {"\n  and ", stuck - shown, " more"});
    if (stuck > 0) fail(site, {"the schedule would deadlock", waits});
  }

  PipelineSize size_;
  const Actions& actions_;
  std::vector<double> ends_;
  std::vector<Progress> ranks_;
  // Ranks that may be unblocked.
  std::vector<Index> ready_;
  double time_ = 0;
  double work_ = 0;
};

}  // namespace typeshard::detail::pipeline
