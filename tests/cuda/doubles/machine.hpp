// The pretend machine behind all the doubles. Work on a stream runs only when something waits for it, and then no
// more of it than must: so a missing event leaves a result unwritten, or a source already overwritten.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "control.hpp"

namespace doubles {

[[noreturn]] void violation(const std::string& text);

inline void require(bool condition, const char* text) {
  if (!condition) violation(text);
}

// Held through every call of a vendor's function, which it also counts.
class Entry {
 public:
  explicit Entry(const char* function);

  // Lets other threads in until `is_ready`, which runs with the lock held.
  void block_until(const std::function<bool()>& is_ready, int most_seconds = 60);

 private:
  std::unique_lock<std::mutex> lock_;
};

void count_call(const char* function);
int current_device();

// Handles are never reused, so that the use of a released one is always seen.
void admit(const void* handle);
void require_live(const void* handle);
void release(const void* handle);

template <class T>
T* create(T object) {
  static auto& objects = *new std::deque<T>;
  T* created = &objects.emplace_back(std::move(object));
  admit(created);
  return created;
}

struct Work {
  // False if it cannot end yet.
  std::function<bool()> run;
  // Names the communicator of a collective.
  std::string clique{};
};

struct Capture;

}  // namespace doubles

struct CUstream_st {
  int device;
  int priority = 0;
  std::deque<doubles::Work> backlog{};
  std::uint64_t issued = 0;
  bool is_running = false;
  // The number of the latest collective of this device that it is ordered after, and who issued its own latest.
  std::uint64_t collectives_seen = 0;
  std::thread::id issuer{};
  std::shared_ptr<doubles::Capture> capture{};
  std::size_t lane = 0;
};

namespace doubles {

using Stream = CUstream_st;

Stream& stream_of(cudaStream_t handle);
void submit(cudaStream_t handle, std::function<void()> work);
// `make` is called for each run, so that a graph's replays do not share state.
void submit_collective(Stream& stream, std::function<Work()> make);
// Runs every stream as far as its first collective of this communicator.
void pull(const std::string& clique);
bool drain(Stream& stream);
// Runs every stream as far as its last collective.
void push_collectives();
// CUDA's launch queue has room for so much; then a launch blocks, however long the work before it takes.
void await_room(Entry& entry, Stream& stream);
// Whether this thread is in cudaStreamQuery, and so means to use the results.
bool is_polling();

// For a call that synchronises the device, and so invalidates any thread's capture on it.
void require_no_capture(const char* call);
// For a call that may wait for the device under a lock that other threads' launches need.
void require_peers_have_launched(const char* call);

// Device memory can be touched only while one of these exists.
class OnDevice {
 public:
  OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();
};

// As the work runs: the bytes must lie in one block of this device, allocated and not yet freed in stream order.
void require_memory(const void* data, std::size_t bytes, int device);

inline bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return first < second + b_bytes && second < first + a_bytes;
}

}  // namespace doubles
