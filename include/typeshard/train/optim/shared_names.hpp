// Checks that submeshes which list the same parameter name, and so hold replicas, have the same gradient.
#pragma once

#include <cstddef>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "typeshard/train/optim/trained.hpp"

namespace typeshard::detail {

// One parameter's gradient on a rank, or on a whole submesh. The struct has no padding, since its bytes are sent.
struct GradientSummary {
  double squares = 0;
  // These two are copied from the parameter's leaf GradNode.
  Digest tie = 0;
  Index pipeline_rank = -1;
  // The global rank of the submesh's first rank.
  Index copy = 0;
  Index has_gradient = 0;
  Index is_16_bit = 0;
};

// By name, and then by submesh.
using GradientSummaries = std::map<std::string, std::map<Index, GradientSummary>>;

// Serialises each shared parameter as its name, a NUL and its GradientSummary.
TYPESHARD_COLD inline std::string summarize_shared(const DeviceMesh& mesh, const std::vector<Trained>& parameters,
                                                   AddSquares add, const CallSite& site) {
  Queue& queue = mesh.rank().queue();
  const Array total = allocate_bytes(mesh, sizeof(double), site);
  std::string text;
  for (const Trained& parameter : parameters) {
    if (!parameter.has_copies) continue;
    const TensorImpl& value = *parameter.listed.value();
    GradientSummary own{.copy = global_rank(value.mesh, 0), .is_16_bit = value.element_size() == 2 ? 1 : 0};
    if (const Array gradient = parameter.gradient(site)) {
      own.has_gradient = 1;
      own.tie = parameter.leaf()->tie;
      own.pipeline_rank = parameter.leaf()->pipeline_rank;
      ByType<Elements> piece;
      if (replica_of(*gradient).offset == 0) piece.add(gradient->layout.dtype, {gradient->data, gradient->box.count});
      queue.fill(total->data, 1, sizeof(double), 0);
      add(queue, piece, total->as<double>());
      queue.download(total->data, reinterpret_cast<std::byte*>(&own.squares), sizeof(double));
    }
    text.append(parameter.listed.name).append(1, '\0').append(reinterpret_cast<const char*>(&own), sizeof own);
  }
  return text;
}

TYPESHARD_COLD inline GradientSummaries merge_summaries(const GatheredStrings& texts) {
  GradientSummaries all;
  for (const std::size_t kind : texts.of_member) {
    const std::string& text = texts.distinct[kind];
    for (std::size_t at = 0; at < text.size(); at += sizeof(GradientSummary)) {
      const std::string name(&text[at]);
      at += name.size() + 1;
      GradientSummary piece;
      std::memcpy(&piece, &text[at], sizeof piece);
      const auto [whole, is_first] = all[name].emplace(piece.copy, piece);
      if (!is_first) whole->second.squares += piece.squares;
    }
  }
  return all;
}

inline bool are_replicas(const GradientSummary& a, const GradientSummary& b) {
  // Untied gradients on two stages are each only a part of the sum, so they are wrong even if they are equal.
  if (a.pipeline_rank != b.pipeline_rank && (a.tie == 0 || a.tie != b.tie)) return false;
  // Replicas with different placements round differently.
  const double tolerance = a.is_16_bit != 0 ? 0x1p-6 : 0x1p-14;
  return a.has_gradient == b.has_gradient &&
         __builtin_fabs(a.squares - b.squares) <= tolerance * (a.squares + b.squares);
}

// Collective, and not counted as traffic. The gradients must be finite.
TYPESHARD_COLD inline void compare_shared_names(const DeviceMesh& mesh, std::vector<Trained>& parameters,
                                                AddSquares add, const CallSite& site) {
  const Traffic traffic = mesh.rank().traffic();
  const GradientSummaries all =
      merge_summaries(all_gather_strings(mesh, summarize_shared(mesh, parameters, add, site), site));
  mesh.rank().traffic() = traffic;
  for (const auto& [name, copies] : all) {
    const GradientSummary& first = copies.begin()->second;
    for (const auto& [rank, other] : copies) {
      if (are_replicas(first, other)) continue;
      fail_on(mesh.rank().index(), site,
              "typeshard: two stages list a parameter under one name, but each has a gradient of its own; if it is one "
              "parameter, call the pipeline's tie on both; if not, list each layer under its name in the whole model, "
              "not numbered from 0 in each stage",
              join({"'", name, "' on ranks ", first.copy, " and ", rank}));
    }
  }
  for (Trained& parameter : parameters) {
    if (!parameter.has_copies || !parameter.gradient(site)) continue;
    // All-zero gradients, as behind a zero-initialised layer, prove nothing, so they are compared again next step.
    const GradientSummary& first = all.at(parameter.listed.name).begin()->second;
    if (first.squares > 0 || first.tie != 0) parameter.compared = parameter.source();
  }
}

}  // namespace typeshard::detail
