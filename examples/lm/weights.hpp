// A model's weight files, and the names that a Hugging Face checkpoint gives to its tensors.
#pragma once

#include <concepts>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <typeshard/quant/quant_type.hpp>
#include <typeshard/safetensors.hpp>
#include <vector>

#include "settings.hpp"

namespace typeshard {
struct Quantized;
}  // namespace typeshard

namespace lm {

enum class Stored { f32, bf16, f16, quantized };

template <class T>
inline constexpr Stored stored_as =
    std::same_as<T, typeshard::bf16> ? Stored::bf16 : (std::same_as<T, typeshard::f16> ? Stored::f16 : Stored::f32);
template <>
inline constexpr Stored stored_as<typeshard::Quantized> = Stored::quantized;

/// For each part of a model, the narrowest dtype that holds its weights exactly. Norms and routers are left out: they
/// are small, checkpoints often keep them in fp32 among 16-bit weights, and a decoder always holds them in fp32. Every
/// part of a quantised model is `quantized`, which holds plain matrices too.
struct PartTypes {
  Stored embedding = Stored::f32;
  std::vector<Stored> layers;
  Stored head = Stored::f32;
};

/// The prefixes of a model's tensor names.
struct Names {
  /// The names that transformers writes for a model with a head.
  explicit Names(const Settings& model);

  std::string layer(Index number) const;

  std::string body;
  std::string layers;
  /// Full names, which are equal if the two are tied.
  std::string embedding;
  std::string head;
};

/// A model's weight files. Opening them throws if they contradict the config, before any weight is allocated. Ranks may
/// share one object.
struct Weights {
  /// `path` is a folder or a GGUF file, whose tensors are presented under a folder's names.
  Weights(const std::filesystem::path& path, const Settings& model);

  /// Sets every part's dtype, regardless of the files'.
  void convert_to(Stored type);
  /// Has the matrices quantised as they are loaded. `type` is q8_0 or q4_0.
  void quantize_to(typeshard::QuantType type);

  typeshard::TensorFile files;
  Names names;
  PartTypes types;
  std::optional<typeshard::QuantType> quantize;
  /// How many matrices that leaves as they are.
  Index unquantized = 0;
  /// The type of all the parts, or f32 if they differ.
  Stored stored = Stored::f32;
  /// The size of the weights in a decoder's memory.
  Index bytes = 0;
  /// The tensors of heads for other tasks, such as a value head, on which the logits do not depend.
  std::vector<std::string> other_heads;
};

/// Whether the files hold a head as well as an embedding, and the two differ. If they are equal, both are read in full.
bool has_own_head(const typeshard::TensorFile& files, const Settings& model);

/// How a linear layer's weight [out..., in...] and bias [out...] become a matrix and a vector.
struct LinearForm {
  /// If not -1, selects this index of the first dimension.
  Index index = -1;
  /// The matrix is [in, out].
  bool transposed = false;
  /// If not -1, the tensors have a leading expert dimension, of which this index is selected. Not with `transposed`.
  Index expert = -1;
};

/// A layer's position among those that are fused into one stored tensor.
struct FusedPart {
  Index number = 0;
  Index of = 1;
};

struct Form {
  typeshard::StoredAs stored_as{};
  typeshard::StoredWithin within{};
};

/// A tensor's name and form in a checkpoint. It is a plain value, so that a model's list of them is cheap to compile.
struct Entry {
  std::string_view name;
  std::string_view suffix{};
  /// How many of a linear layer's dimensions are outputs; a bias has no others. 0 for a tensor that is stored as it is.
  int outputs = 0;
  LinearForm linear{};
  FusedPart share{};

  std::string full_name(std::string_view prefix) const;
  Form form(std::span<const Index> shape) const;
};

/// The argument of a part's `stored` member. It calls `transfer(name, tensor, form)` for each tensor that has a value.
template <class Transfer>
class File {
 public:
  /// `prefix` is `names.body` or a `names.layer(n)`. `with_head` is false if the head shares the embedding's tensor,
  /// which is transferred only once.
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

/// A progress callback, which may be empty.
using Progress = std::function<void(Index done, Index total)>;

/// The `transfer` of `Model::stored` for loading. A rank reads only its own pieces.
class Reader {
 public:
  explicit Reader(const Weights& weights, Progress progress = {});
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader();

  template <class X>
  void operator()(const std::string& name, const X& x, const Form& form) {
    if constexpr (!requires { typename X::element_type; }) {
      if (weights_.quantize) {
        quantize_into(x, *weights_.quantize, weights_.files, name, form.stored_as, form.within);
        return note(name);
      }
    }
    load_into(x, weights_.files, name, form.stored_as, form.within);
    note(name);
  }

  /// Throws if a stored tensor of this layer has not been read, since leaving it out would change the result.
  void require_all_read(Index layer) const;

 private:
  void note(const std::string& name);

  const Weights& weights_;
  Progress progress_;
  Index tensors_;
  std::set<std::string> read_;
};

}  // namespace lm
