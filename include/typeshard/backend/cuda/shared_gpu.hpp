// The memory pools and graph captures of all the ranks that share one GPU in one process.
#pragma once

#include <algorithm>
#include <concepts>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "typeshard/runtime/pool.hpp"

namespace typeshard::detail::gpu {

class DeviceQueue;

class SharedGpu final : public PoolRegistry {
 public:
  // Never destroyed, since a tensor may be freed during static destruction.
  static SharedGpu& of(int device) {
    static auto* const mutex = new std::mutex;
    static auto* const all = new std::map<int, SharedGpu>;
    const std::lock_guard lock(*mutex);
    return (*all)[device];
  }

  void add(Pool& pool) {
    const std::lock_guard lock(memory_mutex_);
    pools_.push_back(&pool);
    pool.share(*this);
  }

  void remove(Pool& pool) noexcept override {
    const std::lock_guard lock(memory_mutex_);
    std::erase(pools_, &pool);
  }

  void add(DeviceQueue& queue) {
    const std::lock_guard lock(memory_mutex_);
    queues_.push_back(&queue);
  }

  void remove(DeviceQueue& queue) noexcept {
    const std::lock_guard lock(memory_mutex_);
    std::erase(queues_, &queue);
  }

  template <std::invocable<Pool&> Visit>
  void for_each_pool(Visit visit) {
    const std::lock_guard lock(memory_mutex_);
    for (Pool* pool : pools_) visit(*pool);
  }

  template <std::invocable<DeviceQueue&> Visit>
  void for_each_queue(Visit visit) {
    const std::lock_guard lock(memory_mutex_);
    for (DeviceQueue* queue : queues_) visit(*queue);
  }

  void begin_capture() {
    const std::lock_guard lock(capture_mutex_);
    capturing_.push_back(std::this_thread::get_id());
  }

  void end_capture() {
    const std::lock_guard lock(capture_mutex_);
    capturing_.erase(std::ranges::find(capturing_, std::this_thread::get_id()));
    capture_ended_.notify_all();
  }

  // For a call that synchronises the whole device, which invalidates the captures of other threads in every mode.
  template <std::invocable Action>
  void between_captures(Action action) {
    std::unique_lock lock(capture_mutex_);
    const auto is_own = [](std::thread::id id) { return id == std::this_thread::get_id(); };
    capture_ended_.wait(lock, [&] { return std::ranges::all_of(capturing_, is_own); });
    action();
  }

 private:
  std::mutex memory_mutex_;
  std::vector<Pool*> pools_;
  std::vector<DeviceQueue*> queues_;

  std::mutex capture_mutex_;
  std::condition_variable capture_ended_;
  std::vector<std::thread::id> capturing_;
};

}  // namespace typeshard::detail::gpu
