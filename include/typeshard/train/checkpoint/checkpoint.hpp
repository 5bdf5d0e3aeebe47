// Checkpoint: saves a training run, and restores it on any mesh.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/train/checkpoint/load.hpp"

namespace typeshard {
namespace detail {

// The optimizer's state as named tensors. Each parameter's step count becomes a scalar tensor.
TYPESHARD_COLD inline std::vector<ShardToWrite> tensors_of(const OptimizerState& optimizer, const CallSite& site) {
  std::vector<ShardToWrite> tensors;
  for (std::size_t i = 0; i < optimizer.parameters.size(); ++i) {
    const Listed& listed = optimizer.parameters[i].listed;
    const ParameterState& state = optimizer.states[i];
    const Array steps = allocate_count(listed.value()->mesh, site);
    steps->rank().queue().fill(steps->data, 1, sizeof state.steps, static_cast<std::uint64_t>(state.steps));
    tensors.emplace_back(listed.name + (listed.is_frozen() && state.is_empty() ? frozen_suffix : steps_suffix), steps);
    if (state.master) tensors.emplace_back(listed.name + master_suffix, state.master);
    for (int k = 0; k < 2; ++k) {
      if (state.moments[k]) tensors.emplace_back(listed.name + '.' + optimizer.moment_names[k], state.moments[k]);
    }
  }
  return tensors;
}

TYPESHARD_COLD inline void save_checkpoint(const DeviceMesh& mesh, const std::filesystem::path& folder,
                                           const Parameters& model, Optimizer* optimizer,
                                           const TrainingProgress& progress, const CallSite& site) {
  Manifest manifest{0, progress};
  std::string progress_text;
  std::vector<ShardToWrite> weights;
  std::vector<ShardToWrite> states;
  together(mesh, site, [&] {
    progress_text = progress_json(progress).dump();
    for (const Listed& listed : entries_of(model)) {
      usable(listed.value(), site);
      weights.emplace_back(listed.name, listed.value());
    }
    if (optimizer == nullptr) return;
    const OptimizerState state = state_of(*optimizer, site);
    indices_in(model, state);
    manifest.method = state.method;
    manifest.optimizer_steps = state.steps;
    states = tensors_of(state, site);
  });
  require_same(mesh, progress_text, "progress", site);
  require_same(mesh, manifest.method, "kind of optimizer", site);
  const ShardedFile model_file(mesh, std::move(weights), folder.string(), site);
  const ShardedFile optimizer_file(mesh, std::move(states), folder.string(), site);
  const auto path_of = [&](const char* role) { return (folder / data_file_name(manifest.generation, role)).string(); };

  std::optional<FolderTransaction> transaction;
  // On failure, rolls back before the other ranks learn of it, so that they see the folder in its final state.
  const auto on_rank_0 = [&](const auto& work) {
    together(mesh, site, [&] {
      try {
        if (mesh.index() == 0) work();
      } catch (...) {
        transaction.reset();
        throw;
      }
    });
  };
  on_rank_0([&] {
    transaction.emplace(folder).begin();
    manifest.generation = transaction->generation();
    model_file.layout().create({path_of(model_role), O_CREAT | O_EXCL});
    if (optimizer != nullptr) optimizer_file.layout().create({path_of(optimizer_role), O_CREAT | O_EXCL});
  });
  manifest.generation = std::stoll(broadcast_string(mesh, std::to_string(manifest.generation), site));

  const auto write = [&](const ShardedFile& file, const char* role) {
    const FileLayout& layout = file.layout();
    return FileRecord{layout.bytes, std::ssize(layout.header), checksum_of(layout.header),
                      file.write(path_of(role), path_of(role))};
  };
  manifest.model = write(model_file, model_role);
  if (optimizer != nullptr) manifest.optimizer = write(optimizer_file, optimizer_role);
  on_rank_0([&] {
    transaction->commit(manifest);
    transaction.reset();
  });
}

}  // namespace detail

/// The checkpoint in a folder that all ranks of a mesh can see. The tensors may be on any views of the mesh; submeshes
/// that list the same name hold replicas. Every member function is collective over the mesh, gathers no tensor, and
/// throws on all ranks if it fails on one.
class Checkpoint {
 public:
  /// Does no I/O.
  template <detail::AnyMesh M>
  Checkpoint(const M& mesh, std::filesystem::path folder) : mesh_(mesh), folder_(std::move(folder)) {}

  /// Whether a save has ever finished in the folder. True for a damaged checkpoint, whose fault `load` reports.
  bool exists(detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::exists", where};
    const detail::DeviceMesh& mesh = enter(site);
    bool found = false;
    together(mesh, site, [&] { found = mesh.index() == 0 && detail::holds_checkpoint(folder_); });
    return !broadcast_string(mesh, found ? "found" : "", site).empty();
  }

  /// Creates the folder if needed, and replaces its checkpoint atomically; other files in it stay. Tensors that are
  /// split into short rows take an all-to-all for each 2 MiB.
  void save(const Parameters& model, Optimizer& optimizer, const TrainingProgress& progress = {},
            detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::save", where};
    const detail::Traced traced = detail::operation_span(site);
    save_checkpoint(enter(site), folder_, model, &optimizer, progress, site);
  }

  void save(const Parameters& model, const TrainingProgress& progress = {}, detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::save", where};
    const detail::Traced traced = detail::operation_span(site);
    save_checkpoint(enter(site), folder_, model, nullptr, progress, site);
  }

  /// Checks every name, shape and checksum, and then overwrites the model's tensors and the optimizer's state, but not
  /// its options. Floating types convert.
  TrainingProgress load(const Parameters& model, Optimizer& optimizer, detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::load", where};
    const detail::Traced traced = detail::operation_span(site);
    return detail::CheckpointLoader(enter(site), folder_, true, site).into(model, &optimizer);
  }

  /// Loads only the model; the optimizer's file is not opened.
  TrainingProgress load(const Parameters& model, detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::load", where};
    const detail::Traced traced = detail::operation_span(site);
    return detail::CheckpointLoader(enter(site), folder_, false, site).into(model, nullptr);
  }

  /// Checks every byte of every file, and loads nothing.
  TrainingProgress verify(detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::verify", where};
    return detail::CheckpointLoader(enter(site), folder_, true, site).verify();
  }

  /// The safetensors file of the model's tensors, from which `load<T, P...>` can read single tensors.
  std::filesystem::path model_file(detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::model_file", where};
    return folder_ / detail::data_file_name(read_manifest(enter(site), folder_, site).generation, detail::model_role);
  }

 private:
  const detail::DeviceMesh& enter(const detail::CallSite& site) const {
    const detail::DeviceMesh& mesh = device_mesh_of(mesh_);
    mesh.rank().require_current(site);
    require_same(mesh, folder_.string(), "folder", site);
    if (folder_.empty()) detail::fail(site, {"the path of a checkpoint's folder is empty"});
    return mesh;
  }

  detail::MeshHandle mesh_;
  std::filesystem::path folder_;
};

}  // namespace typeshard
