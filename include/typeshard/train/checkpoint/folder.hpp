// Replaces the checkpoint in a folder atomically, and deletes only files that a save created.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "typeshard/train/checkpoint/manifest.hpp"

namespace typeshard::detail {

// The journal exists during a save, and after a killed one. It lists the data files of the old and the new generation,
// one a line. A listed file that the manifest does not name may be deleted.
inline constexpr const char* journal_name = ".typeshard-saving";
inline constexpr const char* new_manifest_name = ".typeshard-checkpoint.new";

// An error other than "not found" counts as present, so that opening the file reports that error.
inline bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() != std::filesystem::file_type::not_found;
}

inline bool is_data_file_name(const std::string& name) {
  Index generation = 0;
  std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), generation);
  return name == data_file_name(generation, model_role) || name == data_file_name(generation, optimizer_role);
}

TYPESHARD_COLD inline std::vector<std::string> read_journal(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  if (!is_present(folder / journal_name)) return names;
  const InputFile file((folder / journal_name).string());
  const std::string text = file.read_text(0, min(file.size(), 4096));
  for (std::size_t begin = 0, end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1) {
    std::string name = text.substr(begin, end - begin);
    if (is_data_file_name(name)) names.push_back(std::move(name));
  }
  return names;
}

// Data files without a manifest count as a damaged checkpoint, since starting afresh would hide the loss, unless a
// killed save left them.
TYPESHARD_COLD inline bool holds_checkpoint(const std::filesystem::path& folder) {
  if (is_present(folder / manifest_name)) return true;
  const std::vector<std::string> unfinished = read_journal(folder);
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (is_data_file_name(name) && std::ranges::find(unfinished, name) == unfinished.end()) return true;
  }
  return false;
}

// One save, run by the mesh's rank 0. The folder holds the old checkpoint until `commit` renames the new manifest.
class FolderTransaction {
 public:
  TYPESHARD_COLD explicit FolderTransaction(std::filesystem::path folder) : folder_(std::move(folder)) {
    open_folder();
    find_current();
    clean_up();
    generation_ = current_.value_or(0) + 1;
    while (is_present(folder_ / data_file_name(generation_, model_role)) ||
           is_present(folder_ / data_file_name(generation_, optimizer_role))) {
      ++generation_;
    }
  }

  // If the cleanup fails, the next save retries it.
  ~FolderTransaction() {
    try {
      clean_up();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  Index generation() const { return generation_; }

  // Writes the journal. Call it before creating any data file.
  TYPESHARD_COLD void begin() {
    std::string journal;
    for (const char* role : {model_role, optimizer_role}) append(journal, {data_file_name(generation_, role), "\n"});
    for (const std::string& name : kept_) append(journal, {name, "\n"});
    write_whole(journal_name, journal);
    current_ = current_.value_or(0);
  }

  TYPESHARD_COLD void commit(const Manifest& manifest) {
    write_whole(new_manifest_name, manifest_text(manifest));
    const std::string target = (folder_ / manifest_name).string();
    if (std::rename((folder_ / new_manifest_name).c_str(), target.c_str()) != 0)
      throw_errno(target, "cannot be written");
    adopt(manifest);
    sync();
  }

 private:
  void open_folder() {
    std::error_code error;
    const bool is_new = std::filesystem::create_directories(folder_, error);
    if (error) throw_file_error(folder_.string(), "cannot be made a folder: " + error.message());
    if (!descriptor_.open(folder_.string(), O_RDONLY | O_DIRECTORY)) throw_errno(folder_.string(), "cannot be opened");
    if (const std::string lock = (folder_ / ".typeshard-saving.lock").string(); !lock_.try_lock(lock, lock)) {
      throw_file_error(folder_.string(), "another save into this folder is under way, and holds " + lock);
    }
    FileDescriptor parent;
    if (is_new && parent.open((folder_ / "..").string(), O_RDONLY | O_DIRECTORY)) ::fsync(parent.number());
  }

  // A damaged manifest must not stop a run from saving. It is replaced, and the files that it named are left alone.
  void find_current() {
    std::optional<ManifestReader> reader;
    try {
      if (!is_present(folder_ / manifest_name)) {
        current_ = 0;
        return;
      }
      reader.emplace(folder_ / manifest_name);
      adopt(reader->read());
    } catch (const Error&) {
      if (reader) reader->require_known_version();
    }
  }

  void adopt(const Manifest& manifest) {
    current_ = manifest.generation;
    kept_.assign(1, data_file_name(manifest.generation, model_role));
    if (!manifest.method.empty()) kept_.push_back(data_file_name(manifest.generation, optimizer_role));
  }

  void clean_up() const {
    if (!is_present(folder_ / journal_name)) return;
    // The manifest's rename must reach the disk before the old files are deleted.
    sync();
    for (const std::string& name : read_journal(folder_)) {
      if (current_ && std::ranges::find(kept_, name) == kept_.end()) ::unlink((folder_ / name).c_str());
    }
    ::unlink((folder_ / new_manifest_name).c_str());
    ::unlink((folder_ / journal_name).c_str());
  }

  void write_whole(const char* name, const std::string& text) const {
    OutputFile file((folder_ / name).string(), O_CREAT | O_TRUNC);
    file.write(0, text.data(), std::ssize(text));
    file.finish();
    sync();
  }

  // Some file systems cannot fsync a directory, and return EINVAL.
  void sync() const {
    if (::fsync(descriptor_.number()) != 0 && errno != EINVAL) throw_errno(folder_.string(), "cannot be written");
  }

  std::filesystem::path folder_;
  FileDescriptor descriptor_;
  LockFile lock_;
  // The current manifest's generation (0 if there is no manifest, empty if it is damaged), and the files that it names.
  std::optional<Index> current_;
  std::vector<std::string> kept_;
  Index generation_ = 0;
};

}  // namespace typeshard::detail
