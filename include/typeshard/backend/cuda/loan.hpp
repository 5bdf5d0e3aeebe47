// Orders a rank's stream with another library's, at the start and the end of the time for which they share memory.
#pragma once

#include "typeshard/backend/cuda/queue.hpp"
#include "typeshard/runtime/rank.hpp"

namespace typeshard::detail::gpu {

// The borrower's stream follows the owner's when the loan starts, and the owner's follows the borrower's when it ends,
// since the owner may then reuse the memory. The host waits for neither stream.
class Loan final : public Erased {
 public:
  static int device(Rank& rank) { return device_of(rank.queue()).device(); }

  // `rank` outlives the loan. A per-thread stream is another one on the thread that ends the loan, but all of them are
  // in order with the legacy stream.
  Loan(Rank& rank, void* stream, bool is_ours)
      : queue_(device_of(rank.queue())),
        other_(stream == nullptr || stream == cudaStreamPerThread ? cudaStreamLegacy
                                                                  : static_cast<cudaStream_t>(stream)),
        is_ours_(is_ours) {
    queue_.refuse_if_recording("share memory with another library");
    if (is_ours) queue_.compare_collectives();
    const Selected selected(queue_.device());
    event_ = make_event();
    record(event_.get(), is_ours ? queue_.stream() : other_);
    follow(is_ours ? other_ : queue_.stream(), event_.get());
  }

  ~Loan() override {
    const Selected selected(queue_.device());
    queue_.with_stream([this](cudaStream_t own) {
      if (own == nullptr && !is_ours_) return;
      if (cudaEventRecord(event_.get(), is_ours_ ? other_ : own) != cudaSuccess) return;
      if (own != nullptr) {
        cudaStreamWaitEvent(is_ours_ ? own : other_, event_.get(), 0);
      } else {
        poll_until([this](double /*waited*/) { return cudaEventQuery(event_.get()) != cudaErrorNotReady; });
      }
    });
  }

 private:
  // Events and the default stream are those of the thread's current device.
  class Selected {
   public:
    explicit Selected(int device) {
      if (cudaGetDevice(&before_) != cudaSuccess || before_ == device) before_ = -1;
      cudaSetDevice(device);
    }
    Selected(const Selected&) = delete;
    Selected& operator=(const Selected&) = delete;
    ~Selected() {
      if (before_ >= 0) cudaSetDevice(before_);
    }

   private:
    int before_ = -1;
  };

  DeviceQueue& queue_;
  cudaStream_t other_;
  bool is_ours_;
  OwnedEvent event_;
};

}  // namespace typeshard::detail::gpu
