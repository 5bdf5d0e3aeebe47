// For tests that set up the pretend machine or look into it, and so do not run on real GPUs.
#pragma once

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
