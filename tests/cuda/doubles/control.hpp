// How tests set up the pretend machine and look into it. Any misuse of a vendor's interface aborts with a message.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime.h>

#include <cstddef>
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
  // What the heuristic answers for a product with a bias.
  cublasStatus_t bias_status = CUBLAS_STATUS_SUCCESS;
  // GPUs have peer access in groups of so many: 0 and 1, 2 and 3, and so on, if it is 2.
  int peer_group = 64;
  int nccl_version = 22809;
  // As with NCCL_COMM_BLOCKING=0.
  bool nccl_never_blocks = false;
  Fault fault = Fault::none;
};

Settings& settings();

// From now on, no collective of this GPU ends; if `is_reported`, its communicators have an error. -1 mends it.
void break_nccl(int gpu, bool is_reported);

// How often the process has called this function of a vendor; "kernel", "a pageable copy" and
// "a thread of NCCL" count those.
int calls(const std::string& function);

// What this process keeps from others on a GPU, which has 2 GiB.
std::size_t reserved_bytes(int gpu);

// Allocations, streams, events, graphs, descriptors and communicators that have not been released.
int live_objects();

}  // namespace doubles
