// Runs one computation in reproducible mode on several meshes, and compares the bits.
#pragma once

#include <vector>

#include "support/pieces.hpp"
#include "support/reproducible.hpp"
#include "support/splits.hpp"

namespace reproduced {

using namespace typeshard;
using namespace support;

using Rectangle = Shape<dyn, dyn>;
using Cuboid = Shape<dyn, dyn, dyn>;
using Results = std::vector<double>;

template <class... X>
Results values(const X&... tensors) {
  Results all;
  const auto append = [&](const auto& whole) { all.insert(all.end(), whole.begin(), whole.end()); };
  (append(to_vector(tensors)), ...);
  return all;
}

// What rank 0 gets from compute(mesh).
template <class Compute>
Results result_on(const Sizes& sizes, const LaunchOptions& options, const Compute& compute) {
  Results first;
  const auto body = [&](const Plane& mesh) {
    Results own = compute(mesh);
    if (mesh.rank() == 0) first = std::move(own);
  };
  launch<Plane>(sizes, body, options);
  return first;
}

// Returns the result on one rank.
template <class Compute>
Results same_on_any_mesh(const Compute& compute) {
  const Results alone = result_on({1, 1}, {.reproducible = true}, compute);
  CHECK(same_bits(result_on({1, 1}, {.threads = 3, .reproducible = true}, compute), alone));
  for (const Sizes& sizes : {Sizes{1, 2}, Sizes{3, 1}, Sizes{2, 3}, Sizes{1, 7}}) {
    CAPTURE(sizes[0]);
    CAPTURE(sizes[1]);
    CHECK(same_bits(result_on(sizes, {.reproducible = true}, compute), alone));
  }
  const auto on_shares = [&](const Plane& mesh) {
    return compute(with_split<tp>(with_split<dp>(mesh, Shares{1, 4}), Shares{5, 0, 2}));
  };
  CHECK(same_bits(result_on({2, 3}, {.reproducible = true}, on_shares), alone));
  return alone;
}

}  // namespace reproduced
