// How a kernel reports a bad value, which the host throws at its next wait.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "typeshard/backend/cuda/api.hpp"
#include "typeshard/core/hash.hpp"
#include "typeshard/core/kernel.hpp"

namespace typeshard::detail::gpu {

// The first bad value that a rank's kernels have met since the host last waited.
struct Fault {
  // Counts the queue's asserts from 1.
  unsigned number;
  Index value;
};

// A DeviceAssert, as a kernel holds it.
struct ArmedAssert {
  Fault* fault;
  unsigned number;
  Index limit;

  __device__ void raise(Index value) const {
    if (atomicCAS(&fault->number, 0U, number) == 0) fault->value = value;
  }
};

class DeviceAsserts {
 public:
  bool empty() const { return asserts_.empty(); }

  // Asserts are kept for good, since a graph may raise one at any time; a repeated call adds none.
  unsigned number_of(const DeviceAssert& check) {
    Digest key = mix_index(mix_index(0, check.limit), check.site.where.line);
    key = mix(key, reinterpret_cast<std::uintptr_t>(check.report));
    key = mix(key, reinterpret_cast<std::uintptr_t>(check.site.where.file));
    key = mix(key, reinterpret_cast<std::uintptr_t>(check.site.operation));
    unsigned& number = numbers_[key];
    if (number == 0) {
      asserts_.push_back(check);
      number = static_cast<unsigned>(asserts_.size());
    }
    return number;
  }

  void raise(const Fault& fault) const { asserts_[fault.number - 1].raise(fault.value); }

 private:
  std::vector<DeviceAssert> asserts_;
  std::map<Digest, unsigned> numbers_;
};

}  // namespace typeshard::detail::gpu
