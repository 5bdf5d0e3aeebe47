// The folder that `finetune` writes: a model that transformers loads, and inside it the checkpoint to resume from.
#pragma once

#include <filesystem>
#include <string>

#include "export.hpp"
#include "typeshard/io/file.hpp"

namespace lm {

inline std::filesystem::path checkpoint_in(const std::filesystem::path& output) { return output / "checkpoint"; }

/// Where a save puts the weights until its checkpoint is on disk too.
std::filesystem::path staged_weights(const std::filesystem::path& output);

/// The checkpoint of `folder`, which is an output folder or that checkpoint itself.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder);

/// Whether `resume` is the folder `output`, or the checkpoint in it.
bool is_resumed_in_place(const std::filesystem::path& output, const std::filesystem::path& resume);

/// Whether `output` is the folder `model`, or one that its links lead into.
bool holds_files_of(const std::filesystem::path& output, const std::filesystem::path& model);

/// Creates a folder with an unused name in the working directory.
std::filesystem::path make_unused_output();

/// A job's locked output folder. Only rank 0 has one.
///
/// A save writes the model into a hidden folder, then replaces the checkpoint, and then moves the model's files into
/// place. After a kill, the next job completes the save if the checkpoint was replaced, and otherwise undoes it.
class OutputFolder {
 public:
  /// What to do about a model or a checkpoint that is there already.
  enum class Existing { refuse, resume, overwrite };

  /// Makes the folder, locks it, and clears up after a killed save.
  OutputFolder(std::filesystem::path folder, Existing existing);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  const std::filesystem::path& path() const { return folder_; }

  /// Step 1 of a save, before the ranks write `staged_weights`.
  void stage(const ModelExport& model);
  /// Step 2, before the ranks save the checkpoint.
  void prepare_checkpoint() const;
  /// Step 3: moves the model into place. It replaces links, and never writes through one.
  void publish();

 private:
  // Makes the folder, and locks it.
  void create_and_lock();
  void recover();

  std::filesystem::path folder_;
  bool overwrites_;
  bool is_new_ = false;
  typeshard::detail::LockFile lock_;
};

}  // namespace lm
