// Locks an output folder, and replaces its model and its checkpoint as one transaction.
#include "output.hpp"

#include <algorithm>
#include <cerrno>
#include <exception>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "typeshard/train/checkpoint/folder.hpp"

namespace lm {
namespace {

namespace fs = std::filesystem;
using typeshard::Error;
using typeshard::detail::is_present;

constexpr const char* staging_name = ".finetune-saving";
// Two marker files in the staging folder. The first is written once the staged model is complete, and holds the
// checkpoint's manifest from before the save. The second means that another model's files are still to be removed.
constexpr const char* old_manifest_name = ".old-manifest";
constexpr const char* overwrite_mark_name = ".overwrite";

void replace_file(const fs::path& path, const std::string& bytes) {
  typeshard::detail::ReplacementFile file(path.string());
  typeshard::detail::OutputFile(file.temporary_path(), 0, path.string()).write(0, bytes.data(), std::ssize(bytes));
  file.commit();
}

std::vector<std::string> names_in_folder(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

// The text of the checkpoint's manifest; empty if there is none.
std::string manifest_in(const fs::path& output) {
  const fs::path file = checkpoint_in(output) / typeshard::detail::manifest_name;
  return fs::is_regular_file(file) ? read_whole_file(file) : "";
}

// Whether the file is weights in any of transformers' formats, an adapter, a config or a companion file.
bool is_model_file(const std::string& name) {
  const auto is_weights = [&](const std::string& stem, const std::string& ending) {
    return name == stem + ending || name == stem + ending + ".index.json" ||
           (name.starts_with(stem + "-0") && name.ends_with(ending));
  };
  return is_weights("model", ".safetensors") || is_weights("pytorch_model", ".bin") ||
         is_weights("adapter_model", ".safetensors") || is_weights("adapter_model", ".bin") || name == "config.json" ||
         name == "adapter_config.json" || std::ranges::count(companion_files, name) > 0;
}

// `.typeshard-PID-N`, which killed saves of the first release have left in output folders.
bool is_old_temporary(std::string_view name) {
  constexpr std::string_view start = ".typeshard-";
  return name.starts_with(start) && name.size() < start.size() + 16 &&
         name.find_first_not_of("0123456789-", start.size()) == std::string_view::npos;
}

std::string shown(const fs::path& folder) { return "typeshard: the output folder '" + folder.string() + "' "; }

bool is_real_folder(const fs::path& path) { return fs::is_directory(fs::symlink_status(path)); }

}  // namespace

fs::path staged_weights(const fs::path& output) { return output / staging_name / "model.safetensors"; }

fs::path find_checkpoint(const fs::path& folder) {
  std::error_code ignored;
  return fs::is_directory(checkpoint_in(folder), ignored) ? checkpoint_in(folder) : folder;
}

bool is_resumed_in_place(const fs::path& output, const fs::path& resume) {
  std::error_code ignored;
  if (find_checkpoint(resume) != resume) return fs::equivalent(output, resume, ignored);
  return fs::equivalent(checkpoint_in(output), resume, ignored) && fs::equivalent(output, resume / "..", ignored);
}

bool holds_files_of(const fs::path& output, const fs::path& model) {
  std::error_code ignored;
  return fs::equivalent(output, model, ignored) || std::ranges::any_of(names_in_folder(model), [&](const auto& name) {
           return is_model_file(name) &&
                  fs::equivalent(output, fs::canonical(model / name, ignored).parent_path(), ignored);
         });
}

fs::path make_unused_output() {
  for (int n = 1;; ++n) {
    fs::path name = n == 1 ? "finetuned" : "finetuned-" + std::to_string(n);
    if (::mkdir(name.c_str(), 0777) == 0) return name;
    if (errno != EEXIST) typeshard::detail::throw_errno(name.string(), "cannot be made");
  }
}

OutputFolder::OutputFolder(fs::path folder, Existing existing)
    : folder_(std::move(folder)), overwrites_(existing == Existing::overwrite) {
  create_and_lock();
  recover();

  const fs::path checkpoint = checkpoint_in(folder_);
  const bool has_checkpoint = typeshard::detail::holds_checkpoint(checkpoint);
  std::string found;
  for (const std::string& name : names_in_folder(folder_)) {
    if (is_model_file(name) && is_real_folder(folder_ / name)) {
      typeshard::detail::throw_file_error((folder_ / name).string(), "is a folder, so no model can be saved beside it");
    }
    if (is_model_file(name) || (name == "checkpoint" && (has_checkpoint || !is_real_folder(checkpoint)))) {
      found.append(found.empty() ? "" : ", ").append(name);
    }
  }
  if (found.empty() || existing != Existing::refuse) return;
  throw Error(shown(folder_) + "already holds " + typeshard::detail::printable(found) + "; " +
              (has_checkpoint ? "give it as --resume to go on with that run, " : "") +
              "name another --output, or add --overwrite to replace them");
}

OutputFolder::~OutputFolder() {
  try {
    recover();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next job tries again
  }
  lock_.unlock();
  // rmdir removes the folder only if it is still empty.
  if (is_new_) ::rmdir(folder_.c_str());
}

void OutputFolder::create_and_lock() {
  std::error_code problem;
  is_new_ = fs::create_directories(folder_, problem);
  if (!problem && ::access(folder_.c_str(), R_OK | W_OK | X_OK) != 0) problem.assign(errno, std::generic_category());
  if (problem) throw Error(shown(folder_) + "cannot be written: " + problem.message());
  if (const std::string lock = (folder_ / ".finetune.lock").string(); !lock_.try_lock(lock, lock)) {
    throw Error(shown(folder_) + "is in use by another job, which holds " + lock +
                "; wait for it, or give another --output");
  }
}

void OutputFolder::recover() {
  const fs::path staging = folder_ / staging_name;
  if (is_real_folder(staging) && fs::exists(staging / old_manifest_name) &&
      read_whole_file(staging / old_manifest_name) != manifest_in(folder_)) {
    publish();
  }
  fs::remove_all(staging);
  for (const std::string& name : names_in_folder(folder_)) {
    if (is_old_temporary(name)) fs::remove(folder_ / name);
  }
  const fs::path checkpoint = checkpoint_in(folder_);
  if (is_real_folder(checkpoint)) {
    // Opening a transaction deletes the files that the journal lists and the manifest does not.
    const typeshard::detail::FolderTransaction cleanup(checkpoint);
  }
}

void OutputFolder::stage(const ModelExport& model) {
  // The folder may have been moved or removed since it was locked.
  if (!is_present(folder_)) {
    lock_.unlock();
    create_and_lock();
  }
  const fs::path staging = folder_ / staging_name;
  fs::create_directory(staging);
  // Existing files are kept, since the user may have edited them after an earlier save of this run.
  const auto is_kept = [&](const std::string& name) { return !overwrites_ && fs::is_regular_file(folder_ / name); };
  replace_file(staging / "config.json", model.config(is_kept("config.json") ? folder_ / "config.json" : ""));
  for (const auto& [name, bytes] : model.companions()) {
    if (!is_kept(name)) replace_file(staging / name, bytes);
  }
  if (overwrites_) replace_file(staging / overwrite_mark_name, "");
}

void OutputFolder::prepare_checkpoint() const {
  if (!is_real_folder(checkpoint_in(folder_))) fs::remove(checkpoint_in(folder_));
  replace_file(folder_ / staging_name / old_manifest_name, manifest_in(folder_));
}

void OutputFolder::publish() {
  const fs::path staging = folder_ / staging_name;
  if (fs::exists(staging / overwrite_mark_name)) {
    for (const std::string& name : names_in_folder(folder_)) {
      if (is_model_file(name) && !is_present(staging / name)) fs::remove(folder_ / name);
    }
    fs::remove(staging / overwrite_mark_name);
  }
  for (const std::string& name : names_in_folder(staging)) {
    if (is_model_file(name)) fs::rename(staging / name, folder_ / name);
  }
  // The renames must reach the disk before the staging folder is deleted. Some file systems cannot fsync a directory.
  typeshard::detail::FileDescriptor folder;
  if (folder.open(folder_.string(), O_RDONLY | O_DIRECTORY)) ::fsync(folder.number());
  fs::remove_all(staging);
  overwrites_ = false;
}

}  // namespace lm
