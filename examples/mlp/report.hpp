// Prints a sharded computation's layouts, traffic and time; every rank takes part, and rank 0 prints.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <iomanip>
#include <iostream>
#include <string>
#include <typeshard/typeshard.hpp>
#include <vector>

namespace mlp {

using namespace typeshard;

struct tp : Axis<"tp"> {};

// A mesh of the same type that has only this rank, on which the same code runs unsharded.
template <class M>
M alone(const M& mesh) {
  struct others : Axis<"others"> {};
  return submesh<tp>(refactor<others, tp>(mesh, {mesh.size(), 1}));
}

template <class M>
class Report {
 public:
  Report(const M& mesh, const std::string& title) : mesh_(mesh) {
    if (mesh.rank() == 0) std::cout << title << ", on " << mesh.size() << (mesh.size() == 1 ? " rank\n" : " ranks\n");
  }

  // One line for a tensor: its global shape and placement, and the first few ranks' local shapes.
  template <class X>
  void stage(const std::string& name, const X& x) const {
    const std::vector<Index> pieces = local_shapes(x);
    if (mesh_.rank() != 0) return;
    std::cout << "  " << std::left << std::setw(20) << name << std::setw(40) << to_string(layout_of(x)) << " local";
    constexpr auto dims = static_cast<std::size_t>(X::shape_type::dims);
    for (std::size_t i = 0; i < pieces.size() && i < 4 * dims; ++i) {
      std::cout << (i % dims == 0 ? " [" : ", ") << pieces[i] << (i % dims == dims - 1 ? "]" : "");
    }
    std::cout << (pieces.size() > 4 * dims ? " ...\n" : "\n");
  }

  // Prints the redistribution from x's placements to y's.
  template <class X, class Y>
  void plan(const X& x, const Y& /*y*/) const {
    if (mesh_.rank() == 0) std::cout << "    " << typeshard::plan<X, Y>(mesh_, x.shape()) << '\n';
  }

  template <class Forward>
  void cost(const Forward& forward) const {
    constexpr int passes = 5;
    const Traffic before = mesh_.traffic();
    std::vector<double> milliseconds(passes);
    for (double& sample : milliseconds) {
      const auto start = std::chrono::steady_clock::now();
      to_vector(sum(to_local(forward())));  // Reading a value waits for a device.
      sample = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    }
    std::sort(milliseconds.begin(), milliseconds.end());
    if (mesh_.rank() != 0) return;
    const Traffic after = mesh_.traffic();
    std::cout << "  one pass: " << (after.collectives - before.collectives) / passes << " collectives, "
              << (after.bytes_received - before.bytes_received) / passes << " bytes received by rank 0, "
              << std::setprecision(3) << milliseconds[passes / 2] << " ms (the median of " << passes << ")\n";
  }

  // `unsharded(mesh)` computes the same tensor on any mesh.
  template <class Y, class Unsharded>
  void compare(const Y& y, const Unsharded& unsharded) const {
    const std::vector<float> values = to_vector(y);
    if (mesh_.rank() != 0) return;
    const std::vector<float> expected = to_vector(unsharded(alone(mesh_)));
    float difference = 0;
    float largest = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float gap = std::abs(values[i] - expected[i]);
      difference = gap > difference || std::isnan(gap) ? gap : difference;
      largest = std::max(largest, std::abs(expected[i]));
    }
    std::cout << "  largest difference from an unsharded run: " << std::setprecision(2) << difference
              << ", where the largest value is " << std::setprecision(3) << largest << "\n\n";
  }

 private:
  template <class X>
  std::vector<Index> local_shapes(const X& x) const {
    constexpr int dims = X::shape_type::dims;
    const auto own = x.local().shape().to_array();
    return to_vector(
        from_local<Shard<0>>(mesh_, Shape<dyn, dims>{mesh_.size()}, View{own.data(), LocalShape<1, dims>{}}));
  }

  M mesh_;
};

}  // namespace mlp
