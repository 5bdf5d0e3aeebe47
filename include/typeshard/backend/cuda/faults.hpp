// How a kernel reports a bad value, which the host throws at its next wait.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/kernel_arguments.hpp"

namespace typeshard::detail::gpu {

// The first bad value that a rank's kernels have met since the host last waited.
struct Fault {
  // Counts the queue's guards from 1.
  unsigned guard;
  Index value;
};

// A Guard, as a kernel holds it.
struct Alarm {
  Fault* fault;
  unsigned guard;
  Index limit;

  __device__ void raise(Index value) const {
    if (atomicCAS(&fault->guard, 0U, guard) == 0) fault->value = value;
  }
};

class Guards {
 public:
  bool empty() const { return guards_.empty(); }

  // Guards are kept for good, since a graph may raise one at any time; a repeated call adds none.
  unsigned number_of(const Guard& guard) {
    Digest key = mix_index(mix_index(0, guard.limit), guard.site.where.line);
    key = mix(key, reinterpret_cast<std::uintptr_t>(guard.raise));
    key = mix(key, reinterpret_cast<std::uintptr_t>(guard.site.where.file));
    key = mix(key, reinterpret_cast<std::uintptr_t>(guard.site.operation));
    unsigned& number = numbers_[key];
    if (number == 0) {
      guards_.push_back(guard);
      number = static_cast<unsigned>(guards_.size());
    }
    return number;
  }

  void raise(const Fault& fault) const {
    const Guard& guard = guards_[fault.guard - 1];
    guard.raise(guard, fault.value);
  }

 private:
  std::vector<Guard> guards_;
  std::map<Digest, unsigned> numbers_;
};

}  // namespace typeshard::detail::gpu
