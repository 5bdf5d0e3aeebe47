// Runs a model over one sequence as it grows, with a KV cache.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model.hpp"

namespace lm {

// Hides the family and the weights' type, so that the rest of a program is compiled once.
template <class M>
class Decoder {
 public:
  using Logits = TensorOn<float, Shape<dyn, dyn, dyn>, M, On<tp, Shard<2>>>;
  enum class Wanted { none, last, all };

  virtual ~Decoder() = default;

  // Appends tokens, and gives the logits [1, tokens or 1, vocabulary] after them, or an empty handle. It takes one
  // all-reduce for the embedding, and two for each block.
  virtual Logits extend(std::span<const Index> tokens, Wanted wanted) = 0;
};

template <class Parts, class M>
class DecoderOf final : public Decoder<M> {
 public:
  using typename Decoder<M>::Logits;
  using typename Decoder<M>::Wanted;

  DecoderOf(const M& mesh, const Settings& settings, const Weights& weights, Index capacity)
      : mesh_(mesh), model_(mesh, settings) {
    model_.load(weights);
    for (const auto& block : model_.blocks) caches_.push_back(block->make_cache(1, capacity));
  }

  Logits extend(std::span<const Index> tokens, Wanted wanted) override {
    const Index count = std::ssize(tokens);
    const auto ids = distribute<On<tp, Replicate>>(mesh_, View{tokens.data(), Matrix{1, count}});
    const auto positions = tabulate<On<tp, Replicate>>(mesh_, Vector{count}, [&](Index i) { return length_ + i; });
    const auto rotation = Parts::rotation(model_.settings, positions);
    auto x = redistribute<tp, Replicate>((*model_.embed)(ids, positions));
    for (auto cache = caches_.begin(); const auto& block : model_.blocks) x = (*block)(x, rotation, *cache++);
    length_ += count;
    if (wanted == Wanted::none) return {};
    return (*model_.head)(wanted == Wanted::last && count > 1 ? slice<1>(x, count - 1, 1) : x);
  }

 private:
  M mesh_;
  Model<Parts> model_;
  std::vector<decltype(model_.blocks[0]->make_cache(1, 1))> caches_;
  Index length_ = 0;
};

// For up to `capacity` tokens. The weights keep their stored type, and the arithmetic is fp32.
template <class M>
std::unique_ptr<Decoder<M>> load_decoder(const M& mesh, const Settings& settings, const Weights& weights,
                                         Index capacity) {
  std::unique_ptr<Decoder<M>> decoder;
  const auto load = [&]<class Parts>(std::type_identity<Parts> /*parts*/) {
    decoder = std::make_unique<DecoderOf<Parts, M>>(mesh, settings, weights, capacity);
  };
  if (weights.stored == Stored::f32) with_family<float, float, M>(settings.family, load);
  if (weights.stored == Stored::bf16) with_family<bf16, float, M>(settings.family, load);
  if (weights.stored == Stored::f16) with_family<f16, float, M>(settings.family, load);
  return decoder;
}

}  // namespace lm
