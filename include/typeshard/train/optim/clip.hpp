// The global norm of a model's gradients, and clipping by that norm.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/tensor/mesh.hpp"
#include "typeshard/train/optim/shared_names.hpp"

namespace typeshard {
namespace detail {

// What each rank contributes to the all-gather in `global_norm`.
struct NormMessage {
  // Sums of squares: of the pieces that count towards the norm, and of the replicas that do not.
  double counted, others;
  // See `presence` in global_norm. The low bits are the flags below, which any rank may set.
  std::uint32_t presence;
  // This rank's term of `LineageSum::by_line`.
  std::uint32_t lineage;

  static constexpr std::uint32_t any_gradient = 1;
  static constexpr std::uint32_t any_problem = 2;
  static constexpr std::uint32_t any_uncompared = 4;
  static constexpr std::uint32_t flags = any_gradient | any_problem | any_uncompared;
};

struct GlobalNorm {
  double value;
  bool has_gradient;
};

// The combined lineage of the parameters, their gradients and the call's options. The caller must have an OpScope open.
inline Lineage lineage_of(const DeviceMesh& mesh, const std::vector<Trained>& parameters, const CallSite& site) {
  Rank& rank = mesh.rank();
  if (mesh.size() == 1 || !rank.queue().holds_data()) return {};
  OpScope& all = *rank.op_scope();
  for (const Trained& parameter : parameters) {
    TensorImpl& value = *parameter.listed.value();
    OpScope one(rank, site, mix_text(0, parameter.listed.name.c_str()));
    one.add_operand(value);
    // On a GPU, replicas are not hashed at each use. They are hashed here, where the host synchronises anyway.
    if (std::exchange(value.is_newly_exposed, false) && value.runs_check && !rank.queue().is_host() &&
        has_replicas(value.layout)) {
      one.add_data({&value.mesh, replica_axes(value.layout)}, digest_of(value), value.exposed_by);
    }
    if (const Array gradient = parameter.gradient(site)) {
      label_gradient(*parameter.leaf());
      one.add_operand(*gradient);
    }
    all.add_lineage(within_copies(one.lineage(), value.mesh), MergeOrder::any);
  }
  return all.lineage_on(mesh);
}

// A tied parameter counts towards the norm only on its first stage, even if other stages list it under other names.
inline bool counts_elsewhere(const DeviceMesh& mesh, const autograd::GradNode& leaf) {
  const int self = mesh.rank().index();
  return leaf.tie != 0 && leaf.first_tied_rank != self &&
         mesh.copy_of_rank(leaf.first_tied_rank) == mesh.copy_of_rank(self);
}

// One all-gather of 24 bytes a rank, and one device synchronisation. Replicas that do not count are read too, so that
// an infinity or NaN is found on any rank. If any rank passes a `problem`, every rank throws it.
inline GlobalNorm global_norm(const DeviceMesh& mesh, std::vector<Trained>& parameters, AddSquares add,
                              const CallSite& site, const std::string& problem = {}) {
  ByType<Elements> counted;
  ByType<Elements> others;
  Reproducible* mode = mesh.rank().reproducible();
  std::vector<Array> exact;
  // Sums to 0 over the mesh if each parameter has a gradient on all the ranks that hold it, or on none.
  std::uint32_t presence = 0;
  std::uint32_t flags = problem.empty() ? 0 : NormMessage::any_problem;
  for (const Trained& parameter : parameters) {
    const Array gradient = parameter.gradient(site);
    if (!gradient) continue;
    const auto weight = static_cast<std::uint32_t>(gradient->mesh.index() == 0 ? 1 - gradient->mesh.size() : 1);
    presence += weight * (static_cast<std::uint32_t>(mix_text(1, parameter.listed.name.c_str())) & ~NormMessage::flags);
    flags |= NormMessage::any_gradient;
    if (parameter.has_copies && parameter.compared != parameter.source()) flags |= NormMessage::any_uncompared;
    const bool counts =
        parameter.is_owned && replica_of(*gradient).offset == 0 && !counts_elsewhere(mesh, *parameter.leaf());
    if (counts && mode != nullptr) {
      exact.push_back(gradient);
    } else {
      (counts ? counted : others).add(gradient->layout.dtype, {gradient->data, gradient->box.count});
    }
  }
  Queue& queue = mesh.rank().queue();
  const Array own = allocate_bytes(mesh, sizeof(NormMessage), site);
  queue.fill(own->data, 2, sizeof(double), 0);
  // The lineage goes in the payload instead of the collective's own check, so that the clearer errors below come first.
  const Lineage lineage = lineage_of(mesh, parameters, site);
  const OpScope unchecked(mesh.rank(), Lineage{});
  const Digest term = lineage.term_among(mesh.rank().index(), {mesh.index(), mesh.size()}, nullptr).by_line;
  queue.fill(own->data + offsetof(NormMessage, presence), 1, 8, term << 32U | presence | flags);
  add(queue, counted, own->as<double>());
  add(queue, others, own->as<double>() + 1);

  const Array all = gather_bytes(*own, ~Mask{0}, mix_text(0, site.operation), site);
  std::vector<NormMessage> messages(to_size(mesh.size()));
  queue.download(all->data, reinterpret_cast<std::byte*>(messages.data()), all->bytes());
  double total = 0;
  presence = 0;
  std::uint32_t lineage_sum = 0;
  for (const NormMessage& message : messages) {
    total += message.counted + (__builtin_isfinite(message.others) ? 0 : message.others);
    presence += message.presence & ~NormMessage::flags;
    lineage_sum += message.lineage;
    // A dry run receives no data from the other ranks.
    flags |= queue.holds_data() ? message.presence & NormMessage::flags : NormMessage::any_gradient;
  }
  if ((flags & NormMessage::any_problem) != 0) {
    together(mesh, site, [&] {
      if (!problem.empty()) fail({problem});
    });
  }
  if (presence != 0 && queue.holds_data()) {
    fail_on(mesh.rank().index(), site,
            "typeshard: a parameter has a gradient on only some of the ranks that hold it; every rank must use it, "
            "even on no rows");
  }
  if (lineage_sum != 0) verify_lineage(mesh, lineage, site);
  if (mode != nullptr) total += mode->sum_of_squares(mesh, exact.data(), std::ssize(exact), site);
  if ((flags & NormMessage::any_uncompared) != 0 && queue.holds_data() && __builtin_isfinite(total)) {
    compare_shared_names(mesh, parameters, add, site);
  }
  return {__builtin_sqrt(total), (flags & NormMessage::any_gradient) != 0};
}

// As in PyTorch's clip_grad_norm_.
inline double clipping_scale(double norm, double max_norm) {
  const double scale = max_norm / (norm + 1e-6);
  return scale < 1 ? scale : 1;
}

template <Device D>
double clip(const DeviceMesh& mesh, const Parameters& list, double max_norm, const CallSite& site) {
  const Traced traced = operation_span(site);
  require_option(max_norm > 0, "max_norm", max_norm, "positive", site);
  std::vector<Trained> parameters = trained_in(mesh, list, site);
  const OpScope scope(mesh.rank(), site);
  check_arguments(mesh, {argument_bits(max_norm)}, site);
  const double norm = global_norm(mesh, parameters, add_squares<D>, site).value;
  const ScaleRule rule{clipping_scale(norm, max_norm)};
  if (!__builtin_isfinite(norm) || rule.scale == 1) return norm;
  ByType<Update<ScaleRule>> pieces;
  for (const Trained& parameter : parameters) {
    if (!parameter.gradient(site)) continue;
    Array& gradient = parameter.listed.gradient(site);
    // Two parameters may share one gradient array.
    if (gradient->is_shared()) gradient = make_clone(gradient, site);
    prepare_write(*gradient, site);
    pieces.add(gradient->layout.dtype,
               {gradient->box.count, gradient->data, gradient->data, nullptr, nullptr, nullptr, rule});
  }
  run_updates<D>(mesh.rank().queue(), pieces);
  for (const Trained& parameter : parameters) {
    if (const Array gradient = parameter.gradient(site)) note_written(*gradient);
  }
  return norm;
}

}  // namespace detail

/// The 2-norm of all the gradients as one vector, with the same bits on every rank. Each element counts once, whatever
/// its placements and whichever view of `mesh` it is on. Collective over `mesh`: three small all-gathers, and more if
/// stages list different names, or share one. An optimizer's `step` takes only one.
template <detail::AnyMesh M>
double grad_norm(const M& mesh, const Parameters& parameters, detail::SourceLocation where = {}) {
  const detail::CallSite site{"grad_norm", where};
  const detail::Traced traced = detail::operation_span(site);
  std::vector<detail::Trained> trained = detail::trained_in(device_mesh_of(mesh), parameters, site);
  const detail::OpScope scope(device_mesh_of(mesh).rank(), site);
  return detail::global_norm(device_mesh_of(mesh), trained, detail::add_squares<typename M::device_type>, site).value;
}

/// Scales the gradients so that their norm is at most `max_norm`, and returns the norm that they had. If that is not
/// finite, they stay as they are. Communicates like `grad_norm`.
template <detail::AnyMesh M>
double clip_grad_norm(const M& mesh, const Parameters& parameters, double max_norm, detail::SourceLocation where = {}) {
  return detail::clip<typename M::device_type>(device_mesh_of(mesh), parameters, max_norm, {"clip_grad_norm", where});
}

}  // namespace typeshard
