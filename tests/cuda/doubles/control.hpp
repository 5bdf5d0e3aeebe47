// How tests set up the pretend machine and look into it. Any misuse of a vendor's interface aborts with a message.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <string>

namespace doubles {

// Each makes the doubles act as if the library had that mistake.
enum class Fault : std::uint8_t { none, no_event_waits, no_barriers, no_transpose, no_reduction_mask, short_receives };

// Changed only while no launch is running.
struct Settings {
  // Starts as TYPESHARD_PRETEND_GPUS, or 64.
  int gpus = 0;
  cudaError_t driver_status = cudaSuccess;
  int driver_version = CUDART_VERSION;
  bool has_bias_epilogue = true;
  Fault fault = Fault::none;
};

Settings& settings();

// From now on, no collective of this GPU ends; if `is_reported`, its communicators have an error. -1 mends it.
void break_nccl(int gpu, bool is_reported);

// How often the process has called this function of a vendor; "kernel" and "a pageable copy" count those.
int calls(const std::string& function);

// Allocations, streams, events, graphs, descriptors and communicators that have not been released.
int live_objects();

}  // namespace doubles
