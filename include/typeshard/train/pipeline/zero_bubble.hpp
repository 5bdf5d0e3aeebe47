// Moves the weights' gradients of a schedule into its gaps, after Qi et al., "Zero Bubble Pipeline Parallelism" (2023).
#pragma once

#include <cstddef>
#include <deque>
#include <utility>
#include <vector>

#include "typeshard/train/pipeline/actions.hpp"

namespace typeshard::detail::pipeline {

// Plays the schedule with passes of one tick each. A rank computes its oldest weight gradient whenever it would wait
// for a neighbour, or would otherwise keep more than `most_in_flight` micro-batches.
class ZeroBubble {
 public:
  ZeroBubble(const PipelineSize& size, const Actions& given, Index most_in_flight)
      : size_(size), given_(given), most_in_flight_(most_in_flight), ranks_(given.size()), result_(given.size()) {}

  TYPESHARD_COLD Actions run() {
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) wake(rank);
    while (!awake_.empty()) {
      // NOLINTNEXTLINE(modernize-loop-convert): an exchange wakes more ranks.
      for (std::size_t i = 0; i < awake_.size(); ++i) exchange(awake_[i]);
      for (const std::size_t rank : std::exchange(awake_, {})) {
        if (ranks_[rank].stepped_at != tick_ && step(rank)) wake(rank);
      }
      ++tick_;
    }
    return std::move(result_);
  }

 private:
  struct State {
    std::size_t done = 0;
    Index in_flight = 0;
    Index stepped_at = -1;
    std::deque<PipelinePass> delayed;
  };

  void wake(std::size_t rank) { awake_.push_back(rank); }

  const PipelineAction* next_of(std::size_t rank) const {
    return ranks_[rank].done < given_[rank].size() ? &given_[rank][ranks_[rank].done] : nullptr;
  }

  void take_next(std::size_t rank) { result_[rank].push_back(given_[rank][ranks_[rank].done++]); }

  // Exchanges take no time.
  void exchange(std::size_t rank) {
    for (const PipelineAction* own = next_of(rank); own != nullptr && !own->run; own = next_of(rank)) {
      const std::size_t peer = to_size(peer_in(size_, *own));
      if (next_of(peer) == nullptr || !are_paired(*own, *next_of(peer))) return;
      take_next(rank);
      take_next(peer);
      wake(peer);
    }
  }

  // Returns whether the rank ran a pass.
  bool step(std::size_t rank) {
    State& state = ranks_[rank];
    state.stepped_at = tick_;
    const PipelinePass pass = next_of(rank) != nullptr ? next_of(rank)->run : PipelinePass{};
    if (pass && (pass.is_backward || state.in_flight < most_in_flight_ || state.delayed.empty())) {
      take_next(rank);
      if (pass.is_backward) state.delayed.push_back({pass.stage, pass.micro_batch, true, true});
      state.in_flight += pass.is_backward ? 0 : 1;
      return true;
    }
    if (state.delayed.empty()) return false;
    result_[rank].push_back({state.delayed.front()});
    state.delayed.pop_front();
    --state.in_flight;
    return true;
  }

  PipelineSize size_;
  const Actions& given_;
  Index most_in_flight_;
  std::vector<State> ranks_;
  Actions result_;
  // The ranks that may be able to go on in this tick, some more than once.
  std::vector<std::size_t> awake_;
  Index tick_ = 0;
};

}  // namespace typeshard::detail::pipeline
