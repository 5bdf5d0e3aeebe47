// A step's work as CUDA graphs, with whatever the host must do between them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "typeshard/core/hash.hpp"
#include "typeshard/cuda/api.hpp"

namespace typeshard::detail::gpu {

// There is one graph, unless ranks exchange by copies: a capture cannot wait for an event of another rank's capture.
class Recording {
 public:
  explicit Recording(cudaStream_t stream) : stream_(stream) {}

  // The relaxed mode lets the step grow its pools, and leaves other ranks' threads alone.
  void begin() {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "starting to capture a graph");
    is_open_ = true;
  }

  void end() {
    cudaGraph_t captured = nullptr;
    is_open_ = false;
    check(cudaStreamEndCapture(stream_, &captured), "capturing a graph");
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, captured, 0), "instantiating a graph");
    parts_.push_back({Executable(executable), {}});
  }

  // Leaves the stream usable after the step has thrown.
  void discard() noexcept {
    cudaGraph_t captured = nullptr;
    if (!std::exchange(is_open_, false)) return;
    if (cudaStreamEndCapture(stream_, &captured) == cudaSuccess) cudaGraphDestroy(captured);
    cudaGetLastError();
  }

  // Nothing can be replayed afterwards.
  void release() noexcept {
    discard();
    for (Part& part : parts_) part.graph.reset();
  }

  // Every replay calls `action` at this point of the step.
  void interrupt(std::function<void()> action) {
    end();
    parts_.back().then = std::move(action);
    begin();
  }

  // Every replay starts by calling `meet` with a digest of all the collectives that the step has in this group.
  void note_collective(Digest group, Digest signature, std::function<void(Digest)> meet) {
    const auto [entry, is_new] = groups_.try_emplace(group, meetings_.size());
    if (is_new) meetings_.push_back({mix_text(0, "replay"), std::move(meet)});
    meetings_[entry->second].signature = mix(meetings_[entry->second].signature, signature);
  }

  // `meets_again` is the carrier's.
  void replay(bool meets_again) const {
    for (const Meeting& meeting : meetings_) meeting.meet(meeting.signature);
    for (const Part& part : parts_) {
      check(cudaGraphLaunch(part.graph.get(), stream_), "launching a graph");
      if (part.then) part.then();
    }
    if (!meets_again) return;
    for (const Meeting& meeting : meetings_) meeting.meet(meeting.signature);
  }

 private:
  using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  struct Part {
    Executable graph;
    std::function<void()> then;
  };

  struct Meeting {
    Digest signature;
    std::function<void(Digest)> meet;
  };

  cudaStream_t stream_;
  bool is_open_ = false;
  std::vector<Part> parts_;
  std::vector<Meeting> meetings_;
  std::map<Digest, std::size_t> groups_;
};

// Those of one rank. NCCL can neither end nor abort a communicator while a graph that uses it exists: it waits.
class Recordings {
 public:
  std::shared_ptr<Recording> add(cudaStream_t stream) {
    std::erase_if(all_, [](const std::weak_ptr<Recording>& entry) { return entry.expired(); });
    auto recording = std::make_shared<Recording>(stream);
    all_.push_back(recording);
    return recording;
  }

  void release() noexcept {
    for (const std::weak_ptr<Recording>& entry : all_) {
      if (const std::shared_ptr<Recording> recording = entry.lock()) recording->release();
    }
  }

 private:
  std::vector<std::weak_ptr<Recording>> all_;
};

}  // namespace typeshard::detail::gpu
