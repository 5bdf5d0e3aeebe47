// The settings that come with a model's weights.
#pragma once

#include <concepts>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "typeshard/io/json.hpp"

namespace typeshard {

/// A JSON file such as `config.json`, or one value in it, which may be absent. `T` is `bool`, `Index`, `double` or
/// `std::string`; a value of another kind is an error that names the file and the key. Copies share the file.
class JsonConfig {
 public:
  explicit JsonConfig(const std::filesystem::path& path)
      : file_(new File{path.string(), detail::read_json(path)}), value_(&file_->json) {}

  /// The value under `key`. It is absent if this object is absent or null.
  JsonConfig operator[](const std::string& key) const {
    if (!is_set()) return {*this, key};
    if (!is_object()) expected("an object");
    const auto found = value_->find(key);
    return found == value_->end() ? JsonConfig(*this, key) : JsonConfig(file_, *found);
  }

  bool is_absent() const { return value_ == nullptr; }
  /// Neither absent nor null.
  bool is_set() const { return value_ != nullptr && !value_->is_null(); }
  bool is_string() const { return value_ != nullptr && value_->is_string(); }
  bool is_list() const { return value_ != nullptr && value_->is_array(); }
  bool is_object() const { return value_ != nullptr && value_->is_object(); }
  /// Absent, null, or a list or an object with nothing in it.
  bool is_empty() const { return value_ == nullptr || value_->empty(); }

  template <detail::JsonScalar T>
  T as() const {
    if (const char* kind = detail::expected_instead<T>(value_)) expected(kind);
    return value_->template get<T>();
  }

  /// With `fallback` for a value that is absent or null.
  template <detail::JsonScalar T>
  T as(T fallback) const {
    return is_set() ? as<T>() : fallback;
  }

  template <detail::JsonScalar T>
  T get(const std::string& key) const {
    return (*this)[key].as<T>();
  }

  template <detail::JsonScalar T>
  T get(const std::string& key, T fallback) const {
    return (*this)[key].as<T>(std::move(fallback));
  }

  /// Calls `visit(item)` for each item of this list, in order.
  template <std::invocable<JsonConfig> F>
  void for_each_item(F&& visit) const {
    if (!is_list()) expected("a list");
    for (const detail::Json& item : *value_) visit(JsonConfig(file_, item));
  }

  /// Calls `visit(key, value)` for each key of this object, in alphabetical order.
  template <std::invocable<const std::string&, JsonConfig> F>
  void for_each_key(F&& visit) const {
    if (!is_object()) expected("an object");
    for (auto at = value_->begin(); at != value_->end(); ++at) visit(at.key(), JsonConfig(file_, *at));
  }

  /// Throws an `Error` that names the file, the key and the value, and ends with `reason`.
  [[noreturn]] void refuse(const std::string& reason) const {
    const std::string found = value_ == nullptr ? "missing" : detail::describe_json(*value_);
    detail::throw_file_error(file_->path, detail::in_quotes(name()) + " is " + found + "; " + reason);
  }

 private:
  struct File {
    std::string path;
    detail::Json json;
  };

  JsonConfig(std::shared_ptr<const File> file, const detail::Json& value) : file_(std::move(file)), value_(&value) {}
  JsonConfig(const JsonConfig& parent, const std::string& key) : file_(parent.file_), holder_(parent.nearest()) {
    absent_keys_.append(parent.absent_keys_).append(".").append(key);
  }

  const detail::Json* nearest() const { return value_ != nullptr ? value_ : holder_; }

  // Only errors need a value's name, so it is searched for, not carried along.
  bool find_name(const detail::Json& from, std::string& path) const {
    if (&from == nearest()) return true;
    if (!from.is_structured()) return false;
    Index position = 0;
    for (auto at = from.begin(); at != from.end(); ++at, ++position) {
      if (!find_name(*at, path)) continue;
      path = from.is_array() ? detail::join({"[", position, "]", path}) : detail::join({".", at.key(), path});
      return true;
    }
    return false;
  }

  std::string name() const {
    std::string path = absent_keys_;
    find_name(file_->json, path);
    return path.substr(path.starts_with('.') ? 1 : 0);
  }

  [[noreturn]] void expected(const char* kind) const { detail::throw_unexpected(file_->path, name(), kind, value_); }

  std::shared_ptr<const File> file_;
  const detail::Json* value_ = nullptr;
  // An absent value would be at `absent_keys_` under `holder_`.
  const detail::Json* holder_ = nullptr;
  std::string absent_keys_;
};

}  // namespace typeshard
