// What clipping and the optimizers both need: the parameters that are trained, and the kernels for their types.
#pragma once

#include <cstddef>
#include <vector>

#include "typeshard/io/shard_index.hpp"
#include "typeshard/train/optim/cpu.hpp"
#include "typeshard/train/parameters.hpp"

namespace typeshard::detail {

// Pieces of any floating types, on their way to one kernel for each type.
template <class Piece>
struct ByType {
  void add(DType type, const Piece& piece) { of[static_cast<std::size_t>(type)].push_back(piece); }

  // The floating types come first in DType.
  std::vector<Piece> of[4];
};

using AddSquares = void (*)(Queue& queue, const ByType<Elements>& pieces, double* total);

template <Device D>
void add_squares(Queue& queue, const ByType<Elements>& pieces, double* total) {
  OptimizerKernels<D>::template add_squares<float>(queue, pieces.of[0], total);
  OptimizerKernels<D>::template add_squares<double>(queue, pieces.of[1], total);
  OptimizerKernels<D>::template add_squares<bf16>(queue, pieces.of[2], total);
  OptimizerKernels<D>::template add_squares<f16>(queue, pieces.of[3], total);
}

template <Device D, class Rule>
void run_updates(Queue& queue, const ByType<Update<Rule>>& pieces) {
  OptimizerKernels<D>::template update<float, Rule>(queue, pieces.of[0]);
  OptimizerKernels<D>::template update<double, Rule>(queue, pieces.of[1]);
  OptimizerKernels<D>::template update<bf16, Rule>(queue, pieces.of[2]);
  OptimizerKernels<D>::template update<f16, Rule>(queue, pieces.of[3]);
}

// A parameter that is not a buffer. It may be frozen.
struct Trained {
  Listed listed;
  // Whether this rank is in the submesh that owns it, and whether other submeshes list its name.
  bool is_owned = false;
  bool has_copies = false;
  // `source()` as it was when the copies' gradients were last found equal.
  Digest compared = 0;

  // Null while it is frozen.
  const autograd::GradNode* leaf() const { return autograd::origin_of(*listed.value()); }

  // Empty if none has arrived.
  Array gradient(const CallSite& site) const { return leaf() != nullptr ? listed.gradient(site) : Array(); }

  // Changes when its gradient comes from another pipeline stage, or through another `tie`.
  Digest source() const { return mix_index(leaf()->tie, leaf()->pipeline_rank) | 1U; }
};

// Collective. Returns how many parameters the whole mesh has.
TYPESHARD_COLD inline std::size_t find_owners(const DeviceMesh& mesh, std::vector<Trained>& parameters,
                                              const CallSite& site) {
  std::vector<ShardEntry> shards;
  for (const Trained& parameter : parameters) {
    const TensorImpl& value = usable(parameter.listed.value(), site);
    shards.push_back({parameter.listed.name, &value, value.layout.dtype, extents_of(value.layout)});
  }
  const ShardIndex index(mesh, shards, site);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    parameters[i].is_owned = index.owns(shards[i]);
    parameters[i].has_copies = index.has_copies(shards[i]);
  }
  return index.entries().size();
}

TYPESHARD_COLD inline std::vector<Trained> trained_in(const DeviceMesh& mesh, const Parameters& list,
                                                      const CallSite& site) {
  mesh.rank().require_current(site);
  std::vector<Trained> parameters;
  for (const Listed& listed : entries_of(list)) {
    if (listed.is_trained()) parameters.push_back({listed});
  }
  find_owners(mesh, parameters, site);
  return parameters;
}

TYPESHARD_COLD inline void require_option(bool holds, const char* name, double value, const char* expected,
                                          const CallSite& site) {
  if (holds) return;
  char number[32];
  __builtin_snprintf(number, sizeof number, "%g", value);
  fail(site, {name, " must be ", expected, ", but is ", number});
}

inline void require_amount(const char* name, double value, const CallSite& site) {
  require_option(value >= 0 && __builtin_isfinite(value), name, value, "finite and not negative", site);
}

}  // namespace typeshard::detail
