// A Hugging Face checkpoint's files, and the names that they give to a model's tensors.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <typeshard/safetensors.hpp>

#include "settings.hpp"

namespace lm {

enum class Stored { f32, bf16, f16 };

/// What the names of a model's tensors start with.
struct Names {
  /// As transformers writes a model that has a head.
  explicit Names(const Settings& model);

  std::string layer(Index number) const;

  std::string body;
  std::string layers;
  /// In full. The two are the same if they are tied.
  std::string embedding;
  std::string head;
};

/// Opening them refuses a config that they contradict, before any memory is set aside for it. Ranks may share one.
struct Weights {
  Weights(const std::filesystem::path& folder, const Settings& model);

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
  /// If not -1, one more dimension comes before all those, and only this index of it is meant. Not with `transposed`.
  Index expert = -1;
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

/// Where a checkpoint has one tensor. It is a plain value, so that a model's list of them compiles to next to nothing.
struct Entry {
  std::string_view name;
  std::string_view suffix{};
  /// How many of a linear layer's dimensions are outputs; a bias has no others. 0 for a tensor that is stored as it is.
  int outputs = 0;
  LinearForm linear{};
  Share share{};

  std::string full_name(std::string_view prefix) const;
  Form form(std::span<const Index> shape) const;
};

/// What a part's `stored` member talks to. It calls `transfer(name, tensor, form)` for each tensor that has a value.
template <class Transfer>
class File {
 public:
  /// `prefix` is `names.body` or a `names.layer(n)`. Without `with_head`, the head is the embedding, already dealt
  /// with.
  File(Transfer& transfer, const Names& names, std::string prefix, bool with_head = true)
      : transfer_(transfer), names_(names), prefix_(std::move(prefix)), with_head_(with_head) {}

  void tensor(std::string_view name, const auto& x) { pass(prefix_, {name}, x); }
  void entry(const Entry& where, const auto& x) { pass(prefix_, where, x); }

  /// A bias's type tells how many of the dimensions are outputs.
  template <class Bias>
  void linear(std::string_view name, const auto& weight, const Bias& bias, const LinearForm& form = {}) {
    entry({name, ".weight", Bias::shape_type::dims, form}, weight);
    entry({name, ".bias", Bias::shape_type::dims, form}, bias);
  }

  /// Linear layers of one size that are stored as one, with their outputs side by side.
  template <class... Layers>
  void fused(std::string_view name, const LinearForm& form, const Layers&... layers) {
    constexpr Index count = sizeof...(Layers);
    Index share = 0;
    (entry({name, ".weight", decltype(Layers::bias)::shape_type::dims, form, {share++, count}}, layers.weight), ...);
    share = 0;
    (entry({name, ".bias", decltype(Layers::bias)::shape_type::dims, form, {share++, count}}, layers.bias), ...);
  }

  void embedding(const auto& table) { pass("", {names_.embedding}, table); }

  void head(const auto& table) {
    if (with_head_) pass("", {names_.head}, table);
  }

 private:
  template <class X>
  TYPESHARD_COLD void pass(std::string_view prefix, const Entry& where, const X& x) {
    if (x.has_value()) transfer_(where.full_name(prefix), x, where.form(x.shape().to_array()));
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
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  void operator()(const std::string& name, const auto& x, const Form& form) {
    load_into(x, weights_.files, name, form.stored_as, form.within);
    note(name);
  }

  /// Refuses a tensor of this layer that has not been read, since leaving it out would change the result.
  void require_all_read(Index layer) const;

 private:
  void note(const std::string& name);

  const Weights& weights_;
  Progress progress_;
  Index tensors_;
  std::set<std::string> read_;
};

}  // namespace lm
