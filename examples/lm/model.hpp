// A whole model of any family: an embedding, blocks and a head, each of which can also be built and called alone.
#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>
#include <vector>

#include "deepseek.hpp"
#include "gpt2.hpp"
#include "llama.hpp"
#include "weights.hpp"

namespace lm {

// The parts of a model that a rank holds.
struct LocalParts {
  bool input = true;
  bool output = true;
  // Empty if the rank holds all layers.
  std::vector<bool> layers{};
};

template <class Parts>
struct Model {
  Settings settings;
  std::optional<typename Parts::Embed> embed;
  std::vector<std::optional<typename Parts::Block>> blocks;
  std::optional<typename Parts::Head> head;

  // The weights are zeros until `load`, so this needs only config.json. `on_part` is called on each part as soon as it
  // is built, so that FSDP can shard it before the next one is allocated.
  TYPESHARD_COLD Model(const auto& mesh, const Settings& model, const LocalParts& held, auto&& on_part)
      : settings(model), blocks(static_cast<std::size_t>(model.layers)) {
    if (held.input) on_part(embed.emplace(mesh, model));
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      if (held.layers.empty() || held.layers[i]) on_part(blocks[i].emplace(mesh, model, static_cast<Index>(i)));
    }
    if (held.output) on_part(head.emplace(mesh, model, shares_table() ? &embed->tokens : nullptr));
  }

  Model(const auto& mesh, const Settings& model) : Model(mesh, model, {}, [](const auto& /*part*/) {}) {}

  // If false, a tied head is on another rank than the embedding, and has a copy of the table under the same names.
  bool shares_table() const { return settings.tied && embed.has_value(); }

  void parameters(auto& list) const {
    list.add("embed", embed);
    list.add("blocks", blocks);
    if (head && settings.tied) list.add("embed.tokens.weight", head->scores.weight);
    list.add("head", head);
  }

  void load(const Weights& weights, const Progress& progress = {}) const {
    Reader reader(weights, progress);
    load(reader, weights.names);
  }

  void load(Reader& reader, const Names& names) const {
    stored(reader, names);
    for (Index layer = 0; const auto& block : blocks) {
      if (block) reader.require_all_read(layer);
      ++layer;
    }
  }

  // Calls `transfer(name, tensor, form)` for every tensor of a checkpoint that this rank has a piece of.
  TYPESHARD_COLD void stored(auto& transfer, const Names& names) const {
    File outer(transfer, names, names.body, !shares_table());
    if (embed) embed->stored(outer);
    for (Index layer = 0; const auto& block : blocks) {
      File file(transfer, names, names.layer(layer++));
      if (block) block->stored(file);
    }
    if (head) head->stored(outer);
  }
};

// Passes a family's class template as a type.
template <template <class, class, class, class> class Parts>
struct FamilyOf {
  template <class T, class A, class M, class N>
  using parts = Parts<T, A, M, N>;
};

// Calls `body(FamilyOf<...>{})`.
void visit_family(Family family, auto&& body) {
  switch (family) {
    case Family::gpt2:
      return body(FamilyOf<Gpt2>{});
    case Family::llama:
    case Family::qwen2:
    case Family::qwen3:
      return body(FamilyOf<Llama>{});
    case Family::deepseek_v3:
      return body(FamilyOf<DeepSeek>{});
  }
}

// Calls `body(std::type_identity<Parts>{})` with the family's parts for weights T and activations A on mesh M.
template <class T, class A, class M>
void with_family(Family family, auto&& body) {
  visit_family(family,
               [&]<class F>(F /*family*/) { body(std::type_identity<typename F::template parts<T, A, M, T>>{}); });
}

}  // namespace lm
