// What the tests of checkpoints share: a folder that all ranks see, and a run whose every bit can be compared.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/fixtures.hpp"
#include "train/stock.hpp"
#include "typeshard/checkpoint.hpp"
#include "typeshard/safetensors.hpp"

namespace stock {

namespace fs = std::filesystem;

inline std::string bytes_in(const fs::path& file) {
  const detail::InputFile input(file.string());
  return input.read_text(0, input.size());
}

inline void overwrite(const fs::path& file, const std::string& bytes) {
  fs::remove(file);
  std::ofstream(file, std::ios::binary) << bytes;
}

inline std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename().string());
  return names;
}

// All ranks wait for the first to do something.
inline void on_first(const Plane& mesh, const std::function<void()>& action) {
  detail::together(device_mesh_of(mesh), here, [] {});
  detail::together(device_mesh_of(mesh), here, [&] {
    if (mesh.rank() == 0) action();
  });
}

inline void in_folder(const Sizes& sizes, const std::function<void(const Plane&, const fs::path&)>& body) {
  on_mesh<Plane>(sizes, [&](const Plane& mesh) {
    std::optional<io_fixtures::ScratchFolder> folder;
    if (mesh.rank() == 0) folder.emplace();
    body(mesh, detail::broadcast_string(device_mesh_of(mesh), folder ? folder->path() : "", here));
    on_first(mesh, [] {});
  });
}

struct Run {
  Model model;
  AdamW optimizer;

  Run(const Plane& mesh, Model tensors, Index steps)
      : model(std::move(tensors)), optimizer(mesh, model, {.learning_rate = 0.01}) {
    while (optimizer.steps() < steps) step();
  }

  void step() {
    model.set_gradients(optimizer.steps());
    optimizer.step();
  }

  std::vector<Values> state() {
    std::vector<Values> all = model.pieces();
    all.push_back({double(optimizer.steps())});
    for (const detail::ParameterState& kept : state_of(optimizer, here).states) {
      all.push_back({double(kept.steps)});
      for (const Array& x : {kept.master, kept.moments[0], kept.moments[1]}) all.push_back(x ? piece_of(x) : Values{});
    }
    return all;
  }
};

inline void expect_error(const std::function<void()>& action, std::initializer_list<std::string_view> parts) {
  io_fixtures::check_error(action, parts);
}

}  // namespace stock
