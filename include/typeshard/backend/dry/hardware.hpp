// The stated speeds of the machines that a dry run stands for.
#pragma once

#include "typeshard/core/error.hpp"
#include "typeshard/core/index.hpp"

namespace typeshard {

/// What one rank gets of a connection, in each direction.
struct NetworkLink {
  double bytes_per_second = 0;
  /// Seconds for one message.
  double latency = 0;
};

/// The defaults are round figures for 16-bit training on hosts of eight H100s, each with a 400 Gb/s port.
struct Hardware {
  /// Whether ranks are GPUs or CPU cores, whose kernels need different workspace. Only GPUs overlap transfers.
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

namespace detail::dry {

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

}  // namespace detail::dry
}  // namespace typeshard
