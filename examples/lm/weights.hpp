// A Hugging Face checkpoint's files, and the names that they give to a model's tensors.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <typeshard/safetensors.hpp>

#include "settings.hpp"

namespace lm {

enum class Stored { f32, bf16, f16 };

/// What the names of a model's tensors start with.
struct Names {
  /// As transformers writes a model that has a head.
  explicit Names(const Settings& model);

  std::string layer(Index number) const { return body + layers + std::to_string(number) + "."; }

  std::string body;
  std::string layers;
  /// In full. The two are the same if they are tied.
  std::string embedding;
  std::string head;
};

/// Opening them refuses a config that they contradict, before any memory is set aside for it. Ranks may share one.
struct Weights {
  Weights(const std::filesystem::path& folder, const Settings& model);

  /// Refuses a tensor of this layer that is not in `read`, since leaving it out would change the result.
  void require_all_read(Index layer, const std::set<std::string>& read) const;

  typeshard::Safetensors files;
  Names names;
  /// The type that holds every weight exactly.
  Stored stored = Stored::f32;
  /// Of the weights, in that type.
  Index bytes = 0;
};

/// How a linear layer's weight [out..., in...] and bias [out...] become a matrix and a vector.
struct LinearForm {
  /// If not -1, only this index of the first dimension is meant.
  Index index = -1;
  /// The matrix is [in, out].
  bool transposed = false;
};

/// Which of the layers that are stored as one.
struct Share {
  Index number = 0;
  Index of = 1;
};

struct Form {
  typeshard::StoredAs stored_as{};
  typeshard::StoredWithin within{};
};

/// `shape` has `outputs` dimensions of outputs; a bias has no others.
Form stored_form(std::span<const Index> shape, int outputs, const LinearForm& form, Share share);

/// What a part's `stored` member talks to. It calls `transfer(name, tensor, form)` for each tensor that has a value.
template <class Transfer>
class File {
 public:
  /// `prefix` is `names.body` or a `names.layer(n)`. Without `with_head`, the head is the embedding, already dealt
  /// with.
  File(Transfer& transfer, const Names& names, std::string prefix, bool with_head = true)
      : transfer_(transfer), names_(names), prefix_(std::move(prefix)), with_head_(with_head) {}

  void tensor(const std::string& name, const auto& x, const Form& form = {}) {
    if (x.has_value()) transfer_(prefix_ + name, x, form);
  }

  template <class Weight, class Bias>
  void linear(const std::string& name, const Weight& weight, const Bias& bias, const LinearForm& form = {}) {
    of_layer<Bias>(name + ".weight", weight, form);
    of_layer<Bias>(name + ".bias", bias, form);
  }

  /// Linear layers of one size that are stored as one, with their outputs side by side.
  template <class... Layers>
  void fused(const std::string& name, const LinearForm& form, const Layers&... layers) {
    Index share = 0;
    (of_layer<decltype(Layers::bias)>(name + ".weight", layers.weight, form, {share++, sizeof...(Layers)}), ...);
    share = 0;
    (of_layer<decltype(Layers::bias)>(name + ".bias", layers.bias, form, {share++, sizeof...(Layers)}), ...);
  }

  void embedding(const auto& table) { transfer_(names_.embedding, table, Form{}); }

  void head(const auto& table) {
    if (with_head_) transfer_(names_.head, table, Form{});
  }

 private:
  // A bias's type tells how many of the dimensions are outputs.
  template <class Bias>
  void of_layer(const std::string& name, const auto& x, const LinearForm& form, Share share = {}) {
    if (x.has_value()) tensor(name, x, stored_form(x.shape().to_array(), Bias::shape_type::dims, form, share));
  }

  Transfer& transfer_;
  const Names& names_;
  std::string prefix_;
  bool with_head_;
};

/// Is told how much of how much is done. May be empty.
using Progress = std::function<void(Index done, Index total)>;

/// The transfer that loads. A rank reads only its own pieces.
class Reader {
 public:
  explicit Reader(const Weights& weights, Progress progress = {});

  void operator()(const std::string& name, const auto& x, const Form& form) {
    load_into(x, weights_.files, name, form.stored_as, form.within);
    note(name);
  }

  const std::set<std::string>& names_read() const { return read_; }

 private:
  void note(const std::string& name);

  const Weights& weights_;
  Progress progress_;
  Index tensors_;
  std::set<std::string> read_;
};

}  // namespace lm
