// What a device supplies to the layers above it, which never touch its memory themselves.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "typeshard/core/index.hpp"
#include "typeshard/core/loops.hpp"

namespace typeshard {

/// The device of meshes whose ranks are CPU cores, and of views of host memory.
struct Cpu {
  static constexpr const char* device_name = "cpu";
};

/// A source of tensor memory on one rank's device. See `Mesh::set_allocator`.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// At least `bytes` (never 0), aligned for every element type and to 64 bytes; null if there is no room.
  virtual void* allocate(std::size_t bytes) = 0;
  /// Called with the size that was asked for, once no rank reads the memory any more.
  virtual void deallocate(void* data, std::size_t bytes) noexcept = 0;
};

namespace detail {

template <class D>
concept Device = requires {
  { D::device_name } -> std::convertible_to<const char*>;
};

// False for the device of dry runs, whose pointers lead nowhere.
template <Device D>
inline constexpr bool holds_data = true;

// What a dry run counts a block of memory as.
enum class Holding : std::uint8_t { activations, parameters, gathered, gradients, optimizer_state, workspace };

// One rank's queue on its device. Work runs in the order given; only `download` makes the host wait for it.
// As an Allocator it is the system's, with no pooling.
class Queue : public Allocator {
 public:
  virtual bool is_host() const = 0;
  virtual void copy(const Copy& copy, Index size, const std::byte* from, std::byte* to) = 0;
  // Writes `to` densely from its start. The host's memory is free again on return.
  virtual void upload(const Copy& copy, Index size, const std::byte* host, std::byte* to) = 0;
  virtual void download(const std::byte* from, std::byte* host, Index bytes) = 0;
  // Repeats the low `size` bytes of `pattern`: 1, 2, 4 or 8, or any number if it is 0.
  virtual void fill(std::byte* to, Index count, Index size, std::uint64_t pattern) = 0;

  // If not, `download` gives zeros, and the rank has no peers that could answer it.
  virtual bool holds_data() const { return true; }
  // False while work is only recorded, as into a graph.
  virtual bool can_download() const { return holds_data(); }
  // Says what the block around `data` is for, unless that has been said before.
  virtual void label(const void* /*data*/, Holding /*kind*/) {}
  // Enclose the work of one pass of a pipeline.
  virtual void begin_pass() {}
  virtual void end_pass(Index /*stage*/, Index /*micro_batch*/, bool /*is_backward*/, bool /*is_weight_gradient*/) {}

  // Set in reproducible mode: kernels that add up the lanes of a vector then use one width on every processor.
  bool has_fixed_width = false;
};

enum class Reduction : std::uint8_t { sum, max, min };

// Writes `count` elements to `result`: the reduction, in order, of two or more terms from element `first` on.
// Only transports of host memory need one.
using Combine = void (*)(std::byte* result, const std::byte* const* terms, int parts, Index first, Index count);

// Each device specialises these: what moving tensors needs, and what computing on them needs.
template <Device D>
struct Backend;
template <Device D>
struct Kernels;

}  // namespace detail
}  // namespace typeshard
