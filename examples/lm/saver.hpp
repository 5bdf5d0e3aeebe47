// Saves a fine-tuning run: the model in Hugging Face format, and the checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <typeshard/checkpoint.hpp>
#include <utility>
#include <vector>

#include "job.hpp"

namespace lm {

// The `transfer` of `Model::stored` for saving. Layers that are fused into one stored tensor arrive consecutively.
struct Writer {
  // If null, the writer only collects the names.
  typeshard::SafetensorsWriter* file = nullptr;
  // The safetensors type of each name.
  std::map<std::string, std::string> dtypes{};
  std::vector<std::string> names{};

  void operator()(const std::string& name, const auto& x, const Form& form) {
    if (file == nullptr) return names.push_back(name);
    if (form.within.first > 0) return file->append(form.within.dimension, x, form.stored_as);
    const std::string& dtype = dtypes.at(name);
    if (dtype == "BF16") return file->add<typeshard::bf16>(name, x, form.stored_as);
    if (dtype == "F16") return file->add<typeshard::f16>(name, x, form.stored_as);
    if (dtype == "F64") return file->add<double>(name, x, form.stored_as);
    file->add<float>(name, x, form.stored_as);
  }
};

/// Every member is collective.
template <class M>
class Saver {
 public:
  /// Passes each tensor that this rank has a piece of to the writer.
  using Store = std::function<void(Writer&, const Names&)>;

  Saver(const M& mesh, const Group& ranks, FinetuneJob& job, Store store)
      : mesh_(mesh), ranks_(ranks), job_(job), store_(std::move(store)), untrained_(mesh) {
    Writer source;
    Writer output;
    store_(source, job.weights.names);
    store_(output, Names(job.settings));
    std::string own;
    for (std::size_t i = 0; i < source.names.size(); ++i) {
      dtypes_[output.names[i]] = job.model_export.dtype(job.weights.files.element(source.names[i]));
      own.append(source.names[i]).append("\n");
    }
    // Each pipeline stage knows only its own names.
    std::set<std::string> trained;
    for (const std::string& list : ranks.all_gather(own).distinct) {
      std::istringstream lines(list);
      for (std::string name; std::getline(lines, name);) trained.insert(name);
    }
    for (const auto& [name, stored_name] : untrained_tensors(job.weights, job.settings, trained)) {
      untrained_.copy(name, job.weights.files, stored_name);
    }
    folder_ = ranks.broadcast(ranks.rank == 0 && job.output ? job.output->path().string() : "");
  }

  /// Empty if the job has none yet.
  const std::filesystem::path& folder() const { return folder_; }

  /// Saves only the model, into a folder whose checkpoint has just been loaded.
  void export_model() const {
    stage();
    on_rank_0([&] { job_.output->publish(); });
  }

  void save(const typeshard::Parameters& parameters, typeshard::Optimizer& optimizer,
            const typeshard::TrainingProgress& progress) {
    if (folder_.empty()) {
      if (ranks_.rank == 0) job_.output.emplace(make_unused_output(), OutputFolder::Existing::refuse);
      folder_ = ranks_.broadcast(ranks_.rank == 0 ? job_.output->path().string() : "");
    }
    stage();
    on_rank_0([&] { job_.output->prepare_checkpoint(); });
    typeshard::Checkpoint(mesh_, checkpoint_in(folder_)).save(parameters, optimizer, progress);
    on_rank_0([&] { job_.output->publish(); });
  }

 private:
  void on_rank_0(const std::function<void()>& work) const {
    if (ranks_.rank == 0) work();
    ranks_.barrier();
  }

  void stage() const {
    on_rank_0([&] { job_.output->stage(job_.model_export); });
    typeshard::SafetensorsWriter file = untrained_;
    Writer writer{&file, dtypes_};
    store_(writer, Names(job_.settings));
    file.write(staged_weights(folder_));
  }

  M mesh_;
  const Group& ranks_;
  FinetuneJob& job_;
  Store store_;
  // Keeps the source's files open, since a save into the folder of --model replaces them.
  typeshard::SafetensorsWriter untrained_;
  std::map<std::string, std::string> dtypes_;
  std::filesystem::path folder_;
};

}  // namespace lm
