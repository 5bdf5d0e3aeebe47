// Saves and restores a training run, on any mesh.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "typeshard/train/checkpoint/load.hpp"

namespace typeshard {
namespace detail {

// Per-parameter counts go through the same writer as everything else.
TYPESHARD_COLD inline std::vector<Outgoing> tensors_of(const OptimizerState& optimizer, const CallSite& site) {
  std::vector<Outgoing> tensors;
  for (std::size_t i = 0; i < optimizer.parameters.size(); ++i) {
    const Listed& listed = optimizer.parameters[i].listed;
    const ParameterState& state = optimizer.states[i];
    const Array steps = allocate_count(listed.value()->mesh, site);
    steps->rank().queue().fill(steps->data, 1, sizeof state.steps, static_cast<std::uint64_t>(state.steps));
    tensors.emplace_back(listed.name + (listed.is_frozen() && state.is_empty() ? frozen_ending : steps_ending), steps);
    if (state.master) tensors.emplace_back(listed.name + master_ending, state.master);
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
  std::vector<Outgoing> weights;
  std::vector<Outgoing> states;
  together(mesh, site, [&] {
    progress_text = progress_json(progress).dump();
    for (const Listed& listed : entries_of(model)) {
      usable(listed.value(), site);
      weights.emplace_back(listed.name, listed.value());
    }
    if (optimizer == nullptr) return;
    const OptimizerState state = state_of(*optimizer, site);
    places_in(model, state);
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
  // Before the others hear of the outcome, so that they find the folder as it will stay.
  const auto on_first = [&](const auto& work) {
    together(mesh, site, [&] {
      try {
        if (mesh.index() == 0) work();
      } catch (...) {
        transaction.reset();
        throw;
      }
    });
  };
  on_first([&] {
    transaction.emplace(folder).begin();
    manifest.generation = transaction->generation();
    model_file.create({path_of(model_role), O_CREAT | O_EXCL});
    if (optimizer != nullptr) optimizer_file.create({path_of(optimizer_role), O_CREAT | O_EXCL});
  });
  manifest.generation = std::stoll(text_of_first(mesh, std::to_string(manifest.generation), site));

  const auto write = [&](const ShardedFile& file, const char* role) {
    return FileRecord{file.bytes(), std::ssize(file.header()), checksum_of(file.header()),
                      file.write(path_of(role), path_of(role))};
  };
  manifest.model = write(model_file, model_role);
  if (optimizer != nullptr) manifest.optimizer = write(optimizer_file, optimizer_role);
  on_first([&] {
    transaction->commit(manifest);
    transaction.reset();
  });
}

}  // namespace detail

/// The checkpoint in a folder that all ranks of a mesh can see. The tensors may lie on any views of the mesh; copies of
/// a view that list the same name hold replicas. Every member is collective over the mesh, gathers no tensor, and
/// throws on all ranks if it fails on one.
class Checkpoint {
 public:
  /// Touches nothing yet.
  template <detail::AnyMesh M>
  Checkpoint(const M& mesh, std::filesystem::path folder) : mesh_(mesh), folder_(std::move(folder)) {}

  /// Whether a save has ever finished there. A damaged checkpoint exists, and `load` says what is wrong with it.
  bool exists(detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::exists", where};
    const detail::DeviceMesh& mesh = enter(site);
    bool found = false;
    together(mesh, site, [&] { found = mesh.index() == 0 && detail::holds_checkpoint(folder_); });
    return !text_of_first(mesh, found ? "found" : "", site).empty();
  }

  /// Makes the folder if need be, and replaces its checkpoint in one step; other files in it stay. Tensors that are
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

  /// Overwrites the model's tensors and the optimizer's state, but not its options, once every name, shape and checksum
  /// has been found right. Floating types convert.
  TrainingProgress load(const Parameters& model, Optimizer& optimizer, detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::load", where};
    const detail::Traced traced = detail::operation_span(site);
    return detail::CheckpointLoad(enter(site), folder_, true, site).into(model, &optimizer);
  }

  /// The model alone; the optimizer's file is not opened.
  TrainingProgress load(const Parameters& model, detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::load", where};
    const detail::Traced traced = detail::operation_span(site);
    return detail::CheckpointLoad(enter(site), folder_, false, site).into(model, nullptr);
  }

  /// Checks every byte of every file, and loads nothing.
  TrainingProgress verify(detail::SourceLocation where = {}) const {
    const detail::CallSite site{"Checkpoint::verify", where};
    return detail::CheckpointLoad(enter(site), folder_, true, site).verify();
  }

  /// The safetensors file of the model's tensors, from which `load<T, P...>` can take single ones.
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
