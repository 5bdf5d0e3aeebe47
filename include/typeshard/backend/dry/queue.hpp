// The device that holds no data: its stated speeds, and its queue, which only counts memory, work and time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "typeshard/backend/dry/memory_tracker.hpp"
#include "typeshard/core/device.hpp"
#include "typeshard/core/error.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/index.hpp"
#include "typeshard/core/kernel.hpp"

namespace typeshard {

/// What one rank gets of a connection, in each direction.
struct NetworkLink {
  double bytes_per_second = 0;
  /// Seconds for one message.
  double latency = 0;
};

/// The defaults are round figures for 16-bit training on hosts of eight H100s, each with a 400 Gb/s port.
struct Hardware {
  /// Whether ranks are GPUs or CPU cores, whose kernels need different workspace. CPU cores overlap only transfers
  /// between hosts.
  bool is_gpu = true;
  /// What one rank sustains in a large matrix product of the model's element type.
  double flops_per_second = 600e12;
  double memory_bytes_per_second = 2.5e12;
  /// Seconds that every kernel takes besides its work.
  double kernel_latency = 2e-6;
  /// Ranks fill the hosts in order.
  Index ranks_per_host = 8;
  NetworkLink within_host{350e9, 5e-6};
  NetworkLink between_hosts{45e9, 15e-6};
};

namespace detail {

TYPESHARD_COLD inline void require_valid(const Hardware& hardware, const CallSite& site) {
  const auto require = [&](const char* name, double value, bool may_be_zero) {
    if (__builtin_isfinite(value) && (value > 0 || (may_be_zero && value == 0))) return;
    fail(site, {"Hardware::", name, " must be finite and ", may_be_zero ? "not negative" : "positive"});
  };
  require("flops_per_second", hardware.flops_per_second, false);
  require("memory_bytes_per_second", hardware.memory_bytes_per_second, false);
  require("kernel_latency", hardware.kernel_latency, true);
  require("ranks_per_host", static_cast<double>(hardware.ranks_per_host), false);
  require("within_host.bytes_per_second", hardware.within_host.bytes_per_second, false);
  require("within_host.latency", hardware.within_host.latency, true);
  require("between_hosts.bytes_per_second", hardware.between_hosts.bytes_per_second, false);
  require("between_hosts.latency", hardware.between_hosts.latency, true);
}

}  // namespace detail
/// The device of dry runs. Its tensors have shapes and placements but no elements: whatever is read back is 0.
struct Dry {
  static constexpr const char* device_name = "dry";
};

namespace detail {

template <>
inline constexpr bool holds_data<Dry> = false;

namespace dry {

class DryQueue final : public Queue {
 public:
  explicit DryQueue(const Hardware& hardware) : hardware_(hardware) {}

  void* allocate(std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    return memory_.allocate(static_cast<Index>(bytes));
  }

  void deallocate(void* data, std::size_t /*bytes*/) noexcept override {
    const std::lock_guard lock(mutex_);
    memory_.deallocate(data);
  }

  void label(const void* data, Holding kind) override {
    const std::lock_guard lock(mutex_);
    memory_.label(data, kind);
  }

  void begin_pass() override {
    const std::lock_guard lock(mutex_);
    memory_.take_recent_peak();
    pass_start_ = now_;
    pass_bytes_ = memory_.in_use();
    pass_activations_ = memory_.activations();
  }

  void end_pass(Index stage, Index micro_batch, bool is_backward, bool is_weight_gradient) override {
    const std::lock_guard lock(mutex_);
    passes_.push_back({stage, micro_batch, is_backward, now_ - pass_start_, memory_.take_recent_peak() - pass_bytes_,
                       memory_.activations() - pass_activations_, is_weight_gradient});
  }

  bool is_host() const override { return false; }
  bool holds_data() const override { return false; }

  void copy(const Copy& copy, Index size, const std::byte* /*from*/, std::byte* /*to*/) override {
    stream(copy.size(), 2 * size);
  }

  void upload(const Copy& copy, Index size, const std::byte* /*host*/, std::byte* /*to*/) override {
    // It may be a new mask, where an old one lay.
    mask_counts_.clear();
    stream(copy.size(), 2 * size);
  }

  void download(const std::byte* /*from*/, std::byte* host, Index bytes) override {
    if (bytes > 0) std::memset(host, 0, to_size(bytes));
    stream(bytes, 2);
  }

  void fill(std::byte* /*to*/, Index count, Index size, std::uint64_t /*pattern*/) override { stream(count, size); }

  // A kernel that reads and writes `bytes_each` for each of `count` items, and is bound by that.
  void stream(Index count, Index bytes_each) {
    if (count > 0) compute(0, static_cast<double>(count) * static_cast<double>(bytes_each));
  }

  // A kernel that is bound by its arithmetic or by its memory traffic, whichever takes longer.
  void compute(double flops, double bytes) {
    const double seconds = hardware_.kernel_latency +
                           std::max(flops / hardware_.flops_per_second, bytes / hardware_.memory_bytes_per_second);
    flops_ += flops;
    compute_seconds_ += seconds;
    now_ += seconds;
  }

  // For the length of one kernel.
  void use_workspace(Index bytes) {
    const std::lock_guard lock(mutex_);
    memory_.use_workspace(bytes);
  }

  // When the work given so far ends.
  double now() const { return now_; }
  void wait_until(double time) { now_ = std::max(now_, time); }

  const Hardware& hardware() const { return hardware_; }
  // How many query-key pairs each of attention's masks leaves, until the next upload.
  std::map<Digest, double>& mask_counts() { return mask_counts_; }

  void restart() {
    const std::lock_guard lock(mutex_);
    memory_.restart();
    flops_ = compute_seconds_ = 0;
    start_ = now_;
    passes_.clear();
  }

  // Without the traffic.
  DryReport report() {
    const std::lock_guard lock(mutex_);
    return DryReport{memory_.peak(), flops_, {}, now_ - start_, compute_seconds_, passes_};
  }

 private:
  Hardware hardware_;
  // The last handle to a tensor may die on any thread.
  std::mutex mutex_;
  MemoryTracker memory_;
  std::map<Digest, double> mask_counts_;
  double flops_ = 0;
  double compute_seconds_ = 0;
  double start_ = 0;
  double now_ = 0;
  std::vector<PassCost> passes_;
  double pass_start_ = 0;
  Index pass_bytes_ = 0;
  Index pass_activations_ = 0;
};

inline DryQueue& queue_of(Queue& queue) { return static_cast<DryQueue&>(queue); }

// A kernel that, for each of `count` items, touches one element of every buffer that is not null.
template <class... T>
void pass(Queue& queue, Index count, const T*... buffers) {
  queue_of(queue).stream(count, ((buffers != nullptr ? Index{sizeof(T)} : 0) + ...));
}

}  // namespace dry

template <>
struct Backend<Dry> {
  template <Element T, Reduction Op>
  static constexpr Combine combine = nullptr;
};

}  // namespace detail
}  // namespace typeshard
