// A model's folder, and a file of its inputs.
#pragma once

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <typeshard/safetensors.hpp>
#include <vector>

#include "../lm/attention_mask.hpp"
#include "../lm/config_values.hpp"
#include "../lm/folder.hpp"
#include "../lm/layout.hpp"

namespace encoders {

using namespace typeshard;
using lm::Matrix, lm::tp, lm::Vector;
namespace values = lm::config_values;

// Ranks may share one.
struct Pretrained {
  explicit Pretrained(const std::filesystem::path& folder)
      : config(folder / "config.json"), files(lm::weights_file(folder)), family(config.get<std::string>("model_type")) {
    for (const char* key : {"auto_map", "quantization_config", "pruned_heads"}) {
      if (!config[key].is_empty()) config[key].refuse("that is not supported");
    }
  }

  Index size(const char* key, Index fallback) const { return values::size(config[key], fallback); }

  // A model with a head has its family's name before the others, and older norms have a gamma and a beta.
  std::string stored_name(const std::string& name) const {
    const std::string stem = name.substr(0, name.rfind('.') + 1);
    for (const std::string& spelling : {name, stem + (name.ends_with(".bias") ? "beta" : "gamma")}) {
      if (files.contains(spelling)) return spelling;
      if (files.contains(family + '.' + spelling)) return family + '.' + spelling;
    }
    return name;
  }

  // Each rank reads its own piece. Heads are dimensions of x, and merged in the file.
  void load(const std::string& name, const auto& x) const {
    if (!x.has_value()) return;
    const std::string stored = stored_name(name);
    load_into(x, files, stored, {.shape = files.shape(stored)});
  }

  // A linear layer or a norm.
  void load_layer(const std::string& name, const auto& layer) const {
    load(name + ".weight", layer.weight);
    if constexpr (requires { layer.bias; }) load(name + ".bias", layer.bias);
  }

  JsonConfig config;
  Safetensors files;
  std::string family;
};

// Tensors under the names of transformers' arguments. Ranks may share one.
class Inputs {
 public:
  explicit Inputs(const std::filesystem::path& file) : path_(file.string()), files_(file) {}

  void require_only(std::initializer_list<const char*> taken) const {
    std::string list;
    for (const char* name : taken) list += (list.empty() ? "" : ", ") + std::string(name);
    for (const std::string& name : files_.names()) {
      if (std::find(taken.begin(), taken.end(), name) == taken.end())
        refuse(name, "is not one of this model's: " + list);
    }
  }

  bool has(const std::string& name) const { return files_.contains(name); }
  const Safetensors& files() const { return files_; }

  Matrix shape_of_ids(const std::string& name) const {
    const std::vector<Index> shape = files_.shape(name);
    if (shape.size() != 2) refuse(name, "has shape " + detail::list_text(shape) + "; expected [batch, tokens]");
    return Matrix{shape[0], shape[1]};
  }

  void require_shape(const std::string& name, const auto& shape) const {
    const auto expected = shape.to_array();
    if (std::ranges::equal(files_.shape(name), expected)) return;
    refuse(name, "has shape " + detail::list_text(files_.shape(name)) + "; expected " + detail::list_text(expected));
  }

  // Each is under `limit`.
  template <class M>
  auto ids(const M& mesh, const std::string& name, const Matrix& shape, Index limit) const {
    require_shape(name, shape);
    const std::vector<Index> list = files_.rows<Index>(name, 0, shape.to_array()[0]);
    for (const Index value : list) {
      if (value >= 0 && value < limit) continue;
      refuse(name, "holds " + std::to_string(value) + "; expected 0 to " + std::to_string(limit - 1));
    }
    return distribute<Replicate>(mesh, shape, list);
  }

  template <class M>
  AttentionMask mask(const M& mesh, const std::string& name, const Matrix& shape) const {
    if (!has(name)) return AttentionMask(mesh);
    require_shape(name, shape);
    return {mesh, shape, {.attention_mask = lm::read_attention_mask(files_, name, 0, shape.to_array()[0], path_)}};
  }

  [[noreturn]] void refuse(const std::string& name, const std::string& problem) const {
    throw Error("typeshard: " + path_ + ": " + detail::in_quotes(name) + ' ' + problem);
  }

 private:
  std::string path_;
  Safetensors files_;
};

}  // namespace encoders
