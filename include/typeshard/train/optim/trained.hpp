// What clipping and the optimizers both need: the parameters that are trained, and the kernels for their types.
#pragma once

#include <cstddef>
#include <vector>

#include "typeshard/io/shard_index.hpp"
#include "typeshard/train/optim/cpu.hpp"
#include "typeshard/train/parameters.hpp"

namespace typeshard::detail {

// The floating types come first in DType.
inline constexpr std::size_t floating_types = 4;

// Pieces of any floating types, on their way to one kernel for each type.
template <class Piece>
struct ByType {
  void add(DType type, const Piece& piece) { of[static_cast<std::size_t>(type)].push_back(piece); }

  std::vector<Piece> of[floating_types];
};

using AddSquares = void (*)(Queue& queue, const ByType<Elements>& pieces, double* total);

template <Device D>
void add_squares(Queue& queue, const ByType<Elements>& pieces, double* total) {
  using K = OptimizerKernels<D>;
  constexpr decltype(&K::template add_squares<float>) kernels[] = {
      K::template add_squares<float>, K::template add_squares<double>, K::template add_squares<bf16>,
      K::template add_squares<f16>};
  for (std::size_t t = 0; t < floating_types; ++t) {
    kernels[t](queue, pieces.of[t].data(), static_cast<Index>(pieces.of[t].size()), total);
  }
}

template <Device D, class Rule>
void run_updates(Queue& queue, const ByType<Update<Rule>>& pieces) {
  using K = OptimizerKernels<D>;
  constexpr decltype(&K::template update<float, Rule>) kernels[] = {
      K::template update<float, Rule>, K::template update<double, Rule>, K::template update<bf16, Rule>,
      K::template update<f16, Rule>};
  for (std::size_t t = 0; t < floating_types; ++t) {
    kernels[t](queue, pieces.of[t].data(), static_cast<Index>(pieces.of[t].size()));
  }
}

// A parameter that is not a buffer. It may be frozen.
struct Trained {
  Listed listed;
  // Whether this rank is in the copy of its mesh that answers for it, and whether other copies list its name.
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
  std::vector<ShardEntry> claims;
  for (const Trained& parameter : parameters) {
    const TensorImpl& value = usable(parameter.listed.value(), site);
    claims.push_back({parameter.listed.name, &value, value.layout.dtype, extents_of(value.layout)});
  }
  const ShardIndex roster(mesh, claims, site);
  for (std::size_t i = 0; i < claims.size(); ++i) {
    parameters[i].is_owned = roster.owns(claims[i]);
    parameters[i].has_copies = roster.has_copies(claims[i]);
  }
  return roster.entries().size();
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
