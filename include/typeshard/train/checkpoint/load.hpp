// Loads a checkpoint in two passes: all the checks, and only then the writes.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "typeshard/train/checkpoint/file.hpp"
#include "typeshard/train/optim/optimizer.hpp"

namespace typeshard::detail {

// Suffixes of a parameter's name in the optimizer's file. The moments' names are suffixes too.
inline constexpr const char* steps_suffix = ".step";
inline constexpr const char* master_suffix = ".master";
// Replaces ".step" for a frozen parameter that has no state. Its value is 0.
inline constexpr const char* frozen_suffix = ".frozen";

// Allocates a replicated int64 scalar.
inline Array allocate_count(const DeviceMesh& mesh, const CallSite& site) {
  return allocate(mesh, with_shape(mesh.grid().layout, DType::i64, {}), site);
}

// For each of the optimizer's parameters, its index in the model's list.
TYPESHARD_COLD inline std::vector<std::size_t> indices_in(const Parameters& model, const OptimizerState& optimizer) {
  std::map<const TensorImpl*, std::size_t> by_handle;
  for (const Listed& listed : entries_of(model)) by_handle.emplace(listed.handle().get(), by_handle.size());
  std::vector<std::size_t> indices;
  for (const Trained& parameter : optimizer.parameters) {
    const auto found = by_handle.find(parameter.listed.handle().get());
    if (found == by_handle.end()) fail({"the optimizer trains '", parameter.listed.name, "', which the model lacks"});
    indices.push_back(found->second);
  }
  return indices;
}

// Collective.
TYPESHARD_COLD inline Manifest read_manifest(const DeviceMesh& mesh, const std::filesystem::path& folder,
                                             const CallSite& site) {
  Manifest manifest;
  together(mesh, site, [&] {
    if (!holds_checkpoint(folder)) throw_file_error(folder.string(), "holds no checkpoint");
    const std::filesystem::path path = folder / manifest_name;
    if (!is_present(path)) throw_file_error(path.string(), "is missing from the checkpoint");
    manifest = ManifestReader(path).read();
  });
  if (all_gather_strings(mesh, manifest_text(manifest), site).distinct.size() > 1) {
    throw_file_error(folder.string(), "holds different checkpoints for different ranks, or is being saved into");
  }
  return manifest;
}

// All public member functions are collective.
class CheckpointLoader {
 public:
  TYPESHARD_COLD CheckpointLoader(const DeviceMesh& mesh, const std::filesystem::path& folder, bool with_optimizer,
                                  const CallSite& site)
      : mesh_(mesh), site_(site), folder_(folder), manifest_(read_manifest(mesh, folder, site)) {
    together(mesh, site, [&] {
      model_.emplace((folder / data_file_name(manifest_.generation, model_role)).string(), manifest_.model);
      if (!with_optimizer || manifest_.method.empty()) return;
      optimizer_.emplace((folder / data_file_name(manifest_.generation, optimizer_role)).string(), manifest_.optimizer);
    });
  }

  TrainingProgress verify() const {
    model_->verify(mesh_, site_);
    if (optimizer_) optimizer_->verify(mesh_, site_);
    return manifest_.progress;
  }

  TYPESHARD_COLD TrainingProgress into(const Parameters& model, Optimizer* optimizer) {
    std::optional<OptimizerState> state;
    together(mesh_, site_, [&] {
      if (optimizer != nullptr) require_method(state.emplace(state_of(*optimizer, site_)).method);
      // plan_state relies on the model's reads coming first, in the model's order.
      for (const Listed& listed : entries_of(model)) plan(*model_, name_in(*model_, listed, ""), listed.value());
      if (state) plan_state(*state, indices_in(model, *state));
    });
    model_->require_all_in(ShardIndex(mesh_, shards_[&*model_], site_), nullptr);
    if (optimizer_) optimizer_->require_all_in(ShardIndex(mesh_, shards_[&*optimizer_], site_), master_suffix);
    verify();
    together(mesh_, site_, [&] {
      for (const Read& read : reads_) prepare_write(*read.array, site_);
    });

    together(mesh_, site_, [&] {
      try {
        for (const Read& read : reads_) read.file->read(*read.tensor, *read.array);
      } catch (const Error& error) {
        throw Error(join({error.what(), "; it had passed its checks, so the model is now partly overwritten"}));
      }
    });
    // All ranks have verified the same file, so each tensor's earlier lineage is dropped.
    for (const Read& read : reads_) {
      OpScope(mesh_.rank(), site_, mix_text(0, read.tensor->name.c_str())).finish(*read.array);
      note_written(*read.array);
    }
    for (std::size_t i = 0; i < counts_.size(); ++i) {
      mesh_.rank().queue().download(counts_[i]->data, reinterpret_cast<std::byte*>(&state->states[i].steps), 8);
    }
    for (ParameterState* unused : stateless_) *unused = {unused->group};
    if (state) state->steps = manifest_.optimizer_steps;
    return manifest_.progress;
  }

 private:
  struct Read {
    const CheckpointFile* file;
    const StoredTensor* tensor;
    Array array;
  };

  void require_method(const char* method) const {
    if (manifest_.method == method) return;
    const std::string found = manifest_.method.empty() ? "no optimizer" : printable(manifest_.method);
    throw_file_error(folder_.string(), join({"holds the state of ", found, ", not of ", method,
                                             "; load the model alone to start with a new optimizer"}));
  }

  // A tied weight was saved under whichever of its names came first.
  static std::string name_in(const CheckpointFile& file, const Listed& listed, const std::string& suffix) {
    for (const std::string& alias : listed.aliases) {
      if (!file.contains(listed.name + suffix) && file.contains(alias + suffix)) return alias + suffix;
    }
    return listed.name + suffix;
  }

  void plan(const CheckpointFile& file, const std::string& name, const Array& x) {
    reads_.push_back({&file, &file.source_for(name, usable(x, site_)), x});
    shards_[&file].push_back({name, x.get(), x->layout.dtype, extents_of(x->layout)});
  }

  // Master weights, and weights that were saved in another dtype, load from the saved master if there is one.
  void plan_state(const OptimizerState& optimizer, const std::vector<std::size_t>& indices) {
    const CheckpointFile& file = *optimizer_;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const Listed& listed = optimizer.parameters[i].listed;
      ParameterState& state = optimizer.states[i];
      const std::string frozen = name_in(file, listed, frozen_suffix);
      const bool was_frozen = file.contains(frozen);
      plan(file, was_frozen ? frozen : name_in(file, listed, steps_suffix),
           counts_.emplace_back(allocate_count(listed.value()->mesh, site_)));
      if (was_frozen) {
        stateless_.push_back(&state);
        continue;
      }
      // A parameter that is frozen in this run keeps its saved state, for when it is trained again.
      make_state_of(optimizer.owner, i, site_);
      for (int k = 0; k < 2; ++k) {
        if (state.moments[k])
          plan(file, name_in(file, listed, join({".", optimizer.moment_names[k]})), state.moments[k]);
      }
      const Read weight = reads_[indices[i]];
      const std::string master = name_in(file, listed, master_suffix);
      Read precise = weight;
      if (file.contains(master)) precise = {&file, &file.source_for(master, *weight.array), weight.array};
      if (CheckpointFile::dtype_of_stored(*weight.tensor) != weight.array->layout.dtype) reads_[indices[i]] = precise;
      if (state.master) reads_.push_back({precise.file, precise.tensor, state.master});
    }
  }

  const DeviceMesh& mesh_;
  CallSite site_;
  std::filesystem::path folder_;
  Manifest manifest_;
  std::optional<CheckpointFile> model_;
  std::optional<CheckpointFile> optimizer_;
  std::vector<Read> reads_;
  // The tensors that this rank loads from each file.
  std::map<const CheckpointFile*, std::vector<ShardEntry>> shards_;
  // Each parameter's step count.
  std::vector<Array> counts_;
  // The states to reset, because their parameters were saved without state.
  std::vector<ParameterState*> stateless_;
};

}  // namespace typeshard::detail
