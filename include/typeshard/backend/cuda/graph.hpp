// Captures a step's work on the device once, to be replayed without the cost of launching its parts.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <utility>

#include "typeshard/comm/nccl/transport.hpp"
#include "typeshard/core/scope_exit.hpp"
#include "typeshard/tensor/mesh.hpp"

namespace typeshard {
namespace detail::gpu {

// A graph's private memory pool. A graph replays fixed addresses, so its blocks serve nobody else while it exists.
class GraphMemory final : public Allocator {
 public:
  explicit GraphMemory(Queue& queue) : pool_(queue) { pool_.pin(true); }

  // Called when the graph is destroyed: from now on, free blocks go back to the system.
  void unpin() {
    is_unpinned_ = true;
    pool_.pin(false);
    pool_.trim();
  }

  void* allocate(std::size_t bytes) override {
    void* data = pool_.allocate(bytes);
    if (data != nullptr) bytes_in_use_ += static_cast<Index>(bytes);
    return data;
  }

  // The step's results may outlive the graph, so the last deallocation destroys the pool.
  void deallocate(void* data, std::size_t bytes) noexcept override {
    pool_.deallocate(data, bytes);
    if (is_unpinned_) pool_.trim();
    bytes_in_use_ -= static_cast<Index>(bytes);
    if (bytes_in_use_ == 0) delete this;
  }

  Index bytes_in_use() const { return bytes_in_use_; }

 private:
  Pool pool_;
  Index bytes_in_use_ = 0;
  bool is_unpinned_ = false;
};

class CapturedStep {
 public:
  TYPESHARD_COLD CapturedStep(Rank& rank, std::function<void()> step, const CallSite& site)
      : rank_(Ref<Rank>::share(rank)), step_(std::move(step)) {
    rank.require_current(site);
    DeviceQueue& queue = device_of(rank.queue());
    queue.fail_if_capturing("capture another");
    if (queue.stream() == cudaStreamLegacy) fail(site, {"CUDA cannot capture the legacy stream; adopt another"});
    transport_of(rank).join();
    queue.wait();

    capture_ = queue.graphs().add(queue.stream());
    auto unanchored = std::make_unique<GraphMemory>(queue);
    queue.set_capture(capture_.get());
    Allocator* usual = rank.exchange_allocator(unanchored.get());
    const ScopeExit end_capture([&] {
      capture_->discard();
      transport_of(rank).forget_pending();
      rank.exchange_allocator(usual);
      queue.set_capture(nullptr);
    });
    anchor_ = std::make_unique<Workspace>(rank, 1, site);
    memory_.reset(unanchored.release());
    const Index others_before = rank.memory().bytes_in_use - memory_->bytes_in_use();
    const Traffic before = rank.traffic();
    capture_->begin();
    step_();
    transport_of(rank).join();
    capture_->end();
    // The capture has moved no data, so its traffic is counted at each replay instead.
    traffic_ = {rank.traffic().collectives - before.collectives, rank.traffic().bytes_received - before.bytes_received};
    rank.traffic() = before;
    if (rank.memory().bytes_in_use - memory_->bytes_in_use() < others_before) {
      fail_on(rank.index(), site,
              "typeshard: the step let go of a tensor that was made before it, which a replay would still read; "
              "update it with redistribute_into instead of assigning to it");
    }
  }

  void replay(const CallSite& site) const {
    rank_->require_current(site);
    device_of(rank_->queue()).fail_if_capturing("replay another");
    transport_of(*rank_).replay(*capture_);
    rank_->traffic().collectives += traffic_.collectives;
    rank_->traffic().bytes_received += traffic_.bytes_received;
  }

 private:
  struct Unpin {
    void operator()(GraphMemory* memory) const { memory->unpin(); }
  };

  Ref<Rank> rank_;
  // Keeps the tensors that the step has captured alive.
  std::function<void()> step_;
  // A one-byte allocation that keeps `memory_` alive as long as the graph.
  std::unique_ptr<Workspace> anchor_;
  std::unique_ptr<GraphMemory, Unpin> memory_;
  std::shared_ptr<CapturedGraph> capture_;
  Traffic traffic_;
};

}  // namespace detail::gpu

/// One rank's part of a step, as a CUDA graph. Copies share it.
class CudaGraph {
 public:
  /// Calls `step()` once and records its work instead of running it. The step must not copy from or to the host.
  /// Tensors that it makes and keeps are rewritten by every replay. Those that it reads must stay alive and in place:
  /// call `mutable_local()` before the capture on any that will be written between replays. Every rank of the step's
  /// collectives must capture and replay alike.
  template <detail::AnyAxis... Axes, std::invocable Step>
  CudaGraph(const Mesh<Cuda, Axes...>& mesh, Step step, detail::SourceLocation where = {})
      : step_(std::make_shared<detail::gpu::CapturedStep>(device_mesh_of(mesh).rank(), std::move(step),
                                                          detail::CallSite{"CudaGraph", where})) {}
  CudaGraph(const CudaGraph&) = default;
  CudaGraph& operator=(const CudaGraph&) = default;

  /// Queues the step's work, with the scalars and keys that it had when it was captured.
  void replay(detail::SourceLocation where = {}) const { step_->replay({"replay()", where}); }

 private:
  std::shared_ptr<const detail::gpu::CapturedStep> step_;
};

}  // namespace typeshard
