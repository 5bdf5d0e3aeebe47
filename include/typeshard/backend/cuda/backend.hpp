// What the GPU supplies for moving tensors, and for sharing them with another library.
#pragma once

#include "typeshard/backend/cuda/options.hpp"
#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail {
namespace gpu {

// Orders a rank's stream with another library's when the two start and stop sharing memory, as in DLPack.
// At construction the consumer's stream waits for the producer's. At destruction the producer's waits for the
// consumer's, since the producer may then reuse the memory. The host waits for neither stream.
class StreamSync final : public Erased {
 public:
  static int device(Rank& rank) { return device_of(rank.queue()).device(); }

  // `rank` outlives this. cudaStreamPerThread would be another stream on the destroying thread, but all per-thread
  // streams synchronise with the legacy stream, so that is used instead.
  StreamSync(Rank& rank, void* stream, bool is_export)
      : queue_(device_of(rank.queue())),
        other_(stream == nullptr || stream == cudaStreamPerThread ? cudaStreamLegacy
                                                                  : static_cast<cudaStream_t>(stream)),
        is_export_(is_export) {
    queue_.fail_if_capturing("share memory with another library");
    if (is_export) queue_.compare_collectives();
    const DeviceGuard guard(queue_.device());
    event_ = make_event();
    record(event_.get(), is_export ? queue_.stream() : other_);
    stream_wait_event(is_export ? other_ : queue_.stream(), event_.get());
  }

  ~StreamSync() override {
    const DeviceGuard guard(queue_.device());
    queue_.with_stream([this](cudaStream_t own) {
      if (own == nullptr && !is_export_) return;
      if (cudaEventRecord(event_.get(), is_export_ ? other_ : own) != cudaSuccess) return;
      if (own != nullptr) {
        cudaStreamWaitEvent(is_export_ ? own : other_, event_.get(), 0);
      } else {
        poll_until([this](double /*waited*/) { return cudaEventQuery(event_.get()) != cudaErrorNotReady; });
      }
    });
  }

 private:
  // Events and the default stream are those of the thread's current device.
  class DeviceGuard {
   public:
    explicit DeviceGuard(int device) {
      if (cudaGetDevice(&before_) != cudaSuccess || before_ == device) before_ = -1;
      cudaSetDevice(device);
    }
    DeviceGuard(const DeviceGuard&) = delete;
    DeviceGuard& operator=(const DeviceGuard&) = delete;
    ~DeviceGuard() {
      if (before_ >= 0) cudaSetDevice(before_);
    }

   private:
    int before_ = -1;
  };

  DeviceQueue& queue_;
  cudaStream_t other_;
  bool is_export_;
  OwnedEvent event_;
};

}  // namespace gpu

template <>
struct Backend<Cuda> {
  using Loan = gpu::StreamSync;

  // Like NCCL, our transport goes by the type and the reduction that a transfer names.
  template <Element T, Reduction Op>
  static constexpr Combine combine = nullptr;
};

}  // namespace typeshard::detail
