// Switches the trace on, and reads it back as a viewer would.
#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

namespace traces {

struct Slice {
  int process = 0;
  // The name of its track.
  std::string track;
  std::string category;
  std::string name;
  // Of the slice around it.
  std::string parent;
  nlohmann::json arguments;
  double begin = 0;
  // Negative if it never ended.
  double end = -1;

  bool is_on(int rank) const { return (track + ",").starts_with("rank " + std::to_string(rank) + ","); }
  bool is_at(int line) const { return arguments.value("source", "").ends_with(".cpp:" + std::to_string(line)); }
};

inline std::vector<Slice> read(const std::filesystem::path& file) {
  struct Track {
    std::string name;
    std::vector<std::size_t> open;
    double time = 0;
  };
  std::map<std::pair<int, int>, Track> tracks;
  std::vector<Slice> slices;
  bool is_in_order = true;
  for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(file))) {
    const int process = event.at("pid");
    Track& track = tracks[{process, event.value("tid", 0)}];
    const std::string phase = event.at("ph");
    if (event.value("name", "") == "thread_name") track.name = event.at("args").at("name");
    if (phase == "M") continue;
    const double time = event.at("ts");
    is_in_order = is_in_order && time >= std::exchange(track.time, time);
    if (phase == "E") {
      Slice& slice = slices.at(track.open.at(track.open.size() - 1));
      slice.end = time;
      if (event.contains("args")) slice.arguments.update(event.at("args"));
      track.open.pop_back();
      continue;
    }
    const std::string parent = track.open.empty() ? "" : slices[track.open.back()].name;
    if (phase == "B") track.open.push_back(slices.size());
    slices.push_back({process, track.name, event.at("cat"), event.at("name"), parent,
                      event.value("args", nlohmann::json::object()), time, phase == "B" ? -1 : time});
  }
  CHECK(is_in_order);
  return slices;
}

// Launches in its scope are traced.
class Tracing {
 public:
  explicit Tracing(const std::string& name)
      : file_(std::filesystem::temp_directory_path() / ("typeshard-" + std::to_string(getpid()) + "-" + name)) {
    setenv("TYPESHARD_TRACE", file_.c_str(), 1);
  }
  Tracing(const Tracing&) = delete;
  Tracing& operator=(const Tracing&) = delete;
  ~Tracing() {
    unsetenv("TYPESHARD_TRACE");
    std::error_code ignored;
    std::filesystem::remove(file_, ignored);
  }

  const std::filesystem::path& file() const { return file_; }

  // Those of this name, or of this category.
  std::vector<Slice> slices(const std::string& name) const {
    std::vector<Slice> found = read(file_);
    std::erase_if(found, [&](const Slice& slice) { return slice.name != name && slice.category != name; });
    return found;
  }

 private:
  std::filesystem::path file_;
};

}  // namespace traces
