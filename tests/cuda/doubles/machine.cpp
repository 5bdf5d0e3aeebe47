// The pretend machine's devices and bookkeeping.
#include "machine.hpp"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <unordered_set>

namespace doubles {
namespace {

std::mutex machine_mutex;
std::map<std::string_view, int> call_counts;
std::unordered_set<const void*> live;
thread_local int selected_device = 0;

}  // namespace

Settings& settings() {
  static const char* const gpus = std::getenv("TYPESHARD_PRETEND_GPUS");
  static Settings settings{gpus != nullptr ? std::atoi(gpus) : 64};
  return settings;
}

void violation(const std::string& text) {
  std::fprintf(stderr, "the CUDA doubles refuse: %s\n", text.c_str());
  std::abort();
}

void misaligned(const void* /*address*/) { violation("a misaligned 16-byte access"); }

void count_call(const char* function) { ++call_counts[function]; }

Entry::Entry(const char* function) : lock_(machine_mutex) { count_call(function); }

void Entry::block_until(const std::function<bool()>& is_ready, int most_seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(most_seconds);
  for (int tries = 0; !is_ready(); ++tries) {
    require(std::chrono::steady_clock::now() < deadline, "a blocking call would hang");
    lock_.unlock();
    tries < 1000 ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(100));
    lock_.lock();
  }
}

int calls(const std::string& function) {
  const std::lock_guard lock(machine_mutex);
  const auto found = call_counts.find(function);
  return found != call_counts.end() ? found->second : 0;
}

int live_objects() {
  const std::lock_guard lock(machine_mutex);
  return static_cast<int>(live.size());
}

int current_device() { return selected_device; }
void admit(const void* handle) { live.insert(handle); }
void require_live(const void* handle) { require(live.contains(handle), "a handle that is invalid or was released"); }

void release(const void* handle) {
  require_live(handle);
  live.erase(handle);
}

}  // namespace doubles

using namespace doubles;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "a pretend error"; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "a pretend error"; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings().driver_version;
  return cudaSuccess;
}

// Without a driver, the real one leaves `count` unwritten.
cudaError_t cudaGetDeviceCount(int* count) {
  const Entry entry(__func__);
  if (settings().driver_status != cudaSuccess) return settings().driver_status;
  *count = settings().gpus;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  const Entry entry(__func__);
  *device = selected_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  const Entry entry(__func__);
  require(device >= 0 && device < settings().gpus, "there is no such device");
  selected_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  require(length >= 13, "a bus id needs 13 characters");
  std::snprintf(id, static_cast<std::size_t>(length), "0000:%02x:00.0", static_cast<unsigned>(device));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
