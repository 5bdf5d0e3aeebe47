// For tests that set up the pretend machine or look into it, and so do not run on real GPUs.
#pragma once

#include <latch>
#include <map>
#include <string>

#include "cuda/doubles/control.hpp"
#include "cuda/support.hpp"

namespace support {

// A machine with so many GPUs, on which nothing may be left behind.
class Machine {
 public:
  explicit Machine(int gpus) { doubles::settings().gpus = gpus; }
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  ~Machine() {
    doubles::settings() = before_;
    doubles::break_nccl(-1, false);
    if (must_be_clean) CHECK(doubles::live_objects() == objects_);
  }

  bool must_be_clean = true;

 private:
  doubles::Settings before_ = doubles::settings();
  int objects_ = doubles::live_objects();
};

// A program's own allocator, which gives exactly what is asked for.
class StreamAllocator : public typeshard::Allocator {
 public:
  explicit StreamAllocator(cudaStream_t stream) : stream_(stream) {}

  void* allocate(std::size_t bytes) override {
    void* data = nullptr;
    cudaMallocAsync(&data, bytes, stream_);
    return data;
  }
  void deallocate(void* data, std::size_t /*bytes*/) noexcept override { cudaFreeAsync(data, stream_); }

 private:
  cudaStream_t stream_;
};

// Waits, but not for ever. Returns whether it was released.
inline bool is_released(const std::latch& latch) {
  bool is_open = false;
  typeshard::detail::gpu::poll_until([&](double waited) { return (is_open = latch.try_wait()) || waited > 20; });
  return is_open;
}

using Calls = std::map<std::string, int>;

// Checks how often all the ranks together call these functions during `action`.
template <class F>
void expect_calls(const Calls& expected, F&& action) {
  Calls before;
  for (const auto& [name, count] : expected) before[name] = doubles::calls(name);
  action();
  for (const auto& [name, count] : expected) {
    const std::string function = name;
    CAPTURE(function);
    CHECK(doubles::calls(name) - before[name] == count);
  }
}

}  // namespace support
