// How tests get their ranks. A test that goes through this header, and whose ranks share no memory, runs unchanged
// on every transport and device.
#pragma once

#include <doctest/doctest.h>

#include <string>
#include <utility>
#include <vector>

#include "typeshard/sharding.hpp"

#ifdef TYPESHARD_TEST_CUDA
#include "typeshard/cuda.hpp"
#endif

namespace support {

#ifdef TYPESHARD_TEST_CUDA
using Device = typeshard::Cuda;
#else
using Device = typeshard::Cpu;
#endif

struct dp : typeshard::Axis<"dp"> {};
struct tp : typeshard::Axis<"tp"> {};
struct cp : typeshard::Axis<"cp"> {};

using Line = typeshard::Mesh<Device, tp>;
using Plane = typeshard::Mesh<Device, dp, tp>;
using Cube = typeshard::Mesh<Device, dp, cp, tp>;

using Sizes = std::vector<typeshard::Index>;

// Set by a test program whose ranks are processes, so that its tests need not be compiled again.
inline void (*run_on_processes)(const typeshard::detail::Grid& grid, typeshard::detail::Body body) = nullptr;

// Runs `body(mesh)` on every rank of a mesh of these sizes. Under mpirun a process may be left out of the mesh, and a
// mesh of more ranks than processes is skipped, so every check belongs inside `body`.
template <class M, class F>
void on_mesh(const Sizes& sizes, F&& body) {
  namespace detail = typeshard::detail;
  if (run_on_processes == nullptr) return typeshard::launch<M>(sizes, std::forward<F>(body));
  auto* pointer = &body;
  run_on_processes(
      detail::Sizes(sizes).applied_to(detail::MeshTraits<M>::grid, -1, {"on_mesh", detail::SourceLocation{}}),
      detail::body_of<M>(pointer));
}

// This rank's piece, or term, in host memory.
template <class X>
auto piece(const X& x) {
  return to_vector(to_local(x));
}

// The message of the Error that `action` throws, or a text that says that it threw none.
template <class F>
std::string error_of(F&& action) {
  try {
    action();
  } catch (const typeshard::Error& error) {
    return error.what();
  }
  return "(no error)";
}

inline bool mentions(const std::string& text, const std::string& part) { return text.find(part) != std::string::npos; }

}  // namespace support
