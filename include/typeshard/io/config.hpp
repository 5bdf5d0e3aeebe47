// The settings that come with a model's weights.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "typeshard/io/json.hpp"

namespace typeshard {

/// A JSON object such as `config.json`. `T` is `bool`, `Index`, `double` or `std::string`; a value of another kind is
/// an error that names the file and the key.
class Config {
 public:
  explicit Config(std::filesystem::path path) : path_(std::move(path)), json_(detail::read_json(path_)) {}

  template <class T>
  T get(const std::string& key) const {
    return detail::json_field<T>(json_, key, path_);
  }

  /// With `fallback` for a key that is absent or null.
  template <class T>
  T get(const std::string& key, T fallback) const {
    return detail::json_field<T>(json_, key, path_, std::move(fallback));
  }

 private:
  std::filesystem::path path_;
  detail::Json json_;
};

}  // namespace typeshard
