// A captured step: CUDA graphs, with whatever the host must do between them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/comm/nccl/channel.hpp"

namespace typeshard::detail::gpu {

// There is one graph, unless ranks exchange by copies: a capture cannot wait for an event of another rank's capture.
class CapturedGraph {
 public:
  explicit CapturedGraph(cudaStream_t stream) : stream_(stream) {}

  // The relaxed mode lets the step grow its pools, and other threads allocate. It does not let them synchronise the
  // device: see SharedGpu::between_captures.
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
    // Without the flag, overlapped collectives would lose the priority of their stream.
    check(cudaGraphInstantiate(&executable, captured, cudaGraphInstantiateFlagUseNodePriority),
          "instantiating a graph");
    parts_.push_back({Executable(executable), {}});
  }

  // Leaves the stream usable after the step has thrown.
  void discard() noexcept {
    cudaGraph_t captured = nullptr;
    if (!std::exchange(is_open_, false)) return;
    if (cudaStreamEndCapture(stream_, &captured) == cudaSuccess) cudaGraphDestroy(captured);
    cudaGetLastError();
  }

  // Destroys the graphs, so nothing can be replayed afterwards.
  void release() noexcept {
    discard();
    for (Part& part : parts_) part.graph.reset();
  }

  // Every replay calls `action` at this point of the step.
  void add_host_step(std::function<void()> action) {
    end();
    parts_.back().host_step = std::move(action);
    begin();
  }

  void note_collective(const Comparison& collective) {
    const auto [entry, is_new] = groups_.try_emplace(collective.group->digest, comparisons_.size());
    if (is_new) comparisons_.push_back({collective.group, collective.call, mix_text(0, "replay")});
    Comparison& all = comparisons_[entry->second];
    all.signature = mix(all.signature, collective.signature);
    if (!is_new) all.call.lineage += collective.call.lineage;
  }

  // One for each process group, covering all the step's collectives in that group.
  const std::vector<Comparison>& comparisons() const { return comparisons_; }

  void launch() const {
    for (const Part& part : parts_) {
      check(cudaGraphLaunch(part.graph.get(), stream_), "launching a graph");
      if (part.host_step) part.host_step();
    }
  }

 private:
  using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  struct Part {
    Executable graph;
    std::function<void()> host_step;
  };

  cudaStream_t stream_;
  bool is_open_ = false;
  std::vector<Part> parts_;
  std::vector<Comparison> comparisons_;
  std::map<Digest, std::size_t> groups_;
};

// A rank's captured graphs. NCCL blocks in destroying or aborting a communicator while a graph that uses it exists.
class GraphRegistry {
 public:
  std::shared_ptr<CapturedGraph> add(cudaStream_t stream) {
    std::erase_if(all_, [](const std::weak_ptr<CapturedGraph>& entry) { return entry.expired(); });
    auto capture = std::make_shared<CapturedGraph>(stream);
    all_.push_back(capture);
    return capture;
  }

  void release() noexcept {
    for (const std::weak_ptr<CapturedGraph>& entry : all_) {
      if (const std::shared_ptr<CapturedGraph> capture = entry.lock()) capture->release();
    }
  }

 private:
  std::vector<std::weak_ptr<CapturedGraph>> all_;
};

}  // namespace typeshard::detail::gpu
