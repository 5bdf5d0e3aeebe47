// Workspace folders, hand-made safetensors bytes and checks of error messages, for the tests of files.
#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "typeshard/core/error.hpp"

namespace io_fixtures {

class ScratchFolder {
 public:
  ScratchFolder() : path_((std::filesystem::temp_directory_path() / "typeshard-XXXXXX").string()) {
    REQUIRE(::mkdtemp(path_.data()) != nullptr);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + '/' + name; }

  std::string write(const std::string& name, const std::string& bytes) const {
    std::string file = *this / name;
    std::filesystem::create_directories(std::filesystem::path(file).parent_path());
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

  std::string read(const std::string& name) const {
    std::string bytes(std::filesystem::file_size(*this / name), '\0');
    std::ifstream(*this / name, std::ios::binary).read(bytes.data(), std::ssize(bytes));
    return bytes;
  }

 private:
  std::string path_;
};

template <class T>
  requires std::is_trivially_copyable_v<T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string safetensors_bytes(const std::string& header, const std::string& data = "") {
  return bytes_of<std::uint64_t>({header.size()}) + header + data;
}

inline std::string one_tensor_file(const std::string& name, const std::string& dtype, const std::string& shape,
                                   const std::string& data) {
  return safetensors_bytes(R"({")" + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape +
                               R"(,"data_offsets":[0,)" + std::to_string(data.size()) + "]}}",
                           data);
}

inline void check_error(const std::function<void()>& action, std::initializer_list<std::string_view> parts) {
  std::string message = "(nothing was thrown)";
  try {
    action();
  } catch (const typeshard::Error& error) {
    message = error.what();
  }
  CHECK(message.size() < 1000);
  for (const std::string_view part : parts) {
    if (message.find(part) == std::string::npos) FAIL_CHECK("no \"" << std::string(part) << "\" in: " << message);
  }
}

}  // namespace io_fixtures
