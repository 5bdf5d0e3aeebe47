// Reads and writes a checkpoint's manifest: the JSON file that names its safetensors files and holds their checksums.
#pragma once

#include <charconv>
#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "typeshard/core/random.hpp"
#include "typeshard/io/checksum.hpp"
#include "typeshard/io/json.hpp"

namespace typeshard {

/// How far a training run has got. Every rank passes the same value.
struct TrainingProgress {
  Index step = 0;
  Key key{0};
  /// The program's own values, such as its position in the data. Text is UTF-8.
  std::map<std::string, Index> counters{};
  std::map<std::string, std::string> notes{};

  friend bool operator==(const TrainingProgress&, const TrainingProgress&) = default;
};

namespace detail {

inline constexpr Index checkpoint_version = 1;
inline constexpr const char* manifest_name = "typeshard-checkpoint.json";
inline constexpr Index max_generation = Index{1} << 52;
inline constexpr std::size_t max_progress_bytes = std::size_t{1} << 20U;

// Each role is part of a data file's name, and a key of the manifest.
inline constexpr const char* model_role = "model";
inline constexpr const char* optimizer_role = "optimiser";

inline std::string data_file_name(Index generation, const char* role) {
  return join({"checkpoint-", generation, ".", role, ".safetensors"});
}

struct FileRecord {
  Index bytes = 0;
  Index header_bytes = 0;
  Checksum header = 0;
  std::map<std::string, Checksum> tensors{};
};

struct Manifest {
  // Counts the saves into a folder, so that a new save never overwrites a file of the previous one.
  Index generation = 0;
  TrainingProgress progress{};
  FileRecord model{};
  // Empty if no optimizer was saved.
  std::string method{};
  Index optimizer_steps = 0;
  FileRecord optimizer{};
};

// The manifest's "progress" object. Throws if it is too large or not UTF-8.
TYPESHARD_COLD inline Json progress_json(const TrainingProgress& progress) {
  Json json = {{"step", progress.step},
               {"key", hexadecimal(progress.key.seed())},
               {"counters", progress.counters},
               {"notes", progress.notes}};
  try {
    const std::size_t bytes = json.dump().size();
    if (bytes <= max_progress_bytes) return json;
    fail({"a TrainingProgress may take ", Index{max_progress_bytes}, " bytes, but this one takes ",
          static_cast<Index>(bytes)});
  } catch (const Json::type_error&) {
    fail({"the names and notes of a TrainingProgress must be UTF-8 text"});
  }
}

TYPESHARD_COLD inline std::string manifest_text(const Manifest& manifest) {
  const auto record = [&](const FileRecord& file, const char* role) {
    Json json = {{"file", data_file_name(manifest.generation, role)},
                 {"bytes", file.bytes},
                 {"header_bytes", file.header_bytes},
                 {"header", hexadecimal(file.header)}};
    Json& tensors = json["tensors"] = Json::object();
    for (const auto& [name, sum] : file.tensors) tensors[name] = hexadecimal(sum);
    return json;
  };
  Json json = {{"version", checkpoint_version}, {"generation", manifest.generation}};
  json["progress"] = progress_json(manifest.progress);
  json[model_role] = record(manifest.model, model_role);
  if (!manifest.method.empty()) {
    Json& optimizer = json[optimizer_role] = record(manifest.optimizer, optimizer_role);
    optimizer["method"] = manifest.method;
    optimizer["steps"] = manifest.optimizer_steps;
  }
  // The checksum covers the compact dump and not the file's bytes, so that an editor or Git may change the line ends.
  json["checksum"] = hexadecimal(checksum_of(json.dump()));
  return json.dump(1) + '\n';
}

class ManifestReader {
 public:
  TYPESHARD_COLD explicit ManifestReader(std::filesystem::path path) : path_(std::move(path)), json_(read_json(path_)) {
    const Checksum stated = bits(json_, "checksum");
    json_.erase("checksum");
    if (checksum_of(json_.dump()) != stated)
      throw_file_error(path_.string(), "is damaged: its checksum does not match");
  }

  void require_known_version() const {
    const Index version = number(json_, "version");
    if (version <= checkpoint_version) return;
    throw_file_error(path_.string(), join({"has format version ", version, ", but this release knows only up to ",
                                           checkpoint_version}));
  }

  TYPESHARD_COLD Manifest read() const {
    require_known_version();
    const Json& progress = object(json_, "progress");
    Manifest manifest{number(json_, "generation"), {number(progress, "step"), Key{bits(progress, "key")}}};
    if (manifest.generation < 1 || manifest.generation >= max_generation) refuse("generation", "a count of saves");
    for (const auto& named : members(progress, "counters")) {
      manifest.progress.counters[named.first] = number(progress["counters"], named.first);
    }
    for (const auto& named : members(progress, "notes")) {
      manifest.progress.notes[named.first] = json_field<std::string>(progress["notes"], named.first, path_);
    }
    manifest.model = record(object(json_, model_role));
    if (!json_.contains(optimizer_role)) return manifest;
    const Json& optimizer = object(json_, optimizer_role);
    manifest.method = json_field<std::string>(optimizer, "method", path_);
    manifest.optimizer_steps = number(optimizer, "steps");
    manifest.optimizer = record(optimizer);
    return manifest;
  }

 private:
  [[noreturn]] void refuse(const std::string& key, const char* expected) const {
    throw_file_error(path_.string(), join({"is damaged: expected ", expected, " for ", in_quotes(key)}));
  }

  Index number(const Json& parent, const std::string& key) const { return json_field<Index>(parent, key, path_); }

  const Json& object(const Json& parent, const char* key) const {
    if (!parent.contains(key) || !parent[key].is_object()) refuse(key, "an object");
    return parent[key];
  }

  const Json::object_t& members(const Json& parent, const char* key) const {
    return object(parent, key).get_ref<const Json::object_t&>();
  }

  std::uint64_t bits(const Json& parent, const std::string& key) const {
    const auto text = json_field<std::string>(parent, key, path_);
    std::uint64_t value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value, 16);
    if (hexadecimal(value) != text) refuse(key, "16 hexadecimal digits");
    return value;
  }

  FileRecord record(const Json& json) const {
    FileRecord file{number(json, "bytes"), number(json, "header_bytes"), bits(json, "header")};
    if (file.header_bytes < 0 || file.header_bytes > min(file.bytes, max_json_bytes + 8)) {
      refuse("header_bytes", "the size of a header");
    }
    for (const auto& named : members(json, "tensors")) file.tensors[named.first] = bits(json["tensors"], named.first);
    return file;
  }

  std::filesystem::path path_;
  Json json_;
};

}  // namespace detail
}  // namespace typeshard
