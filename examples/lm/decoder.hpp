// Runs a model over one sequence as it grows, with a KV cache.
#pragma once

#include <algorithm>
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

  // Starts a new sequence.
  virtual void restart() = 0;
};

template <class Parts, class M>
class DecoderOf final : public Decoder<M> {
 public:
  using typename Decoder<M>::Logits;
  using typename Decoder<M>::Wanted;

  TYPESHARD_COLD DecoderOf(const M& mesh, const Settings& settings, const Weights& weights, Index capacity,
                           const Progress& progress)
      : mesh_(mesh), model_(mesh, settings) {
    model_.load(weights, progress);
    for (const auto& block : model_.blocks) caches_.push_back(block->make_cache(1, capacity));
  }

  Logits extend(std::span<const Index> tokens, Wanted wanted) override {
    const Index count = std::ssize(tokens);
    const auto ids = distribute<On<tp, Replicate>>(mesh_, View{tokens.data(), Matrix{1, count}});
    const auto positions = tabulate<On<tp, Replicate>>(mesh_, Vector{count}, [&](Index i) { return length_ + i; });
    const auto rotation = Parts::rotation(model_.settings, positions);
    auto x = redistribute<tp, Replicate>((*model_.embed)(ids, positions));
    length_ += count;
    for (std::size_t i = 0; i < caches_.size(); ++i) {
      x = model_.blocks[i]->attend(x, rotation, caches_[i]);
      // Later tokens need nothing that follows the last block's attention.
      if (i + 1 == caches_.size() && wanted == Wanted::none) return {};
      if (i + 1 == caches_.size() && wanted == Wanted::last && count > 1) x = slice<1>(x, count - 1, 1);
      x = model_.blocks[i]->feed_forward(x);
    }
    return (*model_.head)(x);
  }

  void restart() override {
    for (auto& cache : caches_) cache.truncate(0);
    length_ = 0;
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
                                         Index capacity, const Progress& progress = {}) {
  std::unique_ptr<Decoder<M>> decoder;
  const auto load = [&]<class Parts>(std::type_identity<Parts> /*parts*/) {
    decoder = std::make_unique<DecoderOf<Parts, M>>(mesh, settings, weights, capacity, progress);
  };
  if (weights.stored == Stored::f32) with_family<float, float, M>(settings.family, load);
  if (weights.stored == Stored::bf16) with_family<bf16, float, M>(settings.family, load);
  if (weights.stored == Stored::f16) with_family<f16, float, M>(settings.family, load);
  return decoder;
}

// A long prompt goes through in parts, so that the activations of all ranks stay small beside the weights. Each part
// reads every weight, so they are not made smaller than they need be.
//
// Returns the logits of the last part. `on_part(end, logits)` sees each part's, which `each` must then ask for.
template <class M>
auto read_prompt(const M& mesh, Decoder<M>& decoder, std::span<const Index> prompt, bool each, auto&& on_part) {
  using Wanted = typename Decoder<M>::Wanted;
  const Index length = std::ssize(prompt);
  const Index part = std::max<Index>(128, 512 / mesh.size());
  typename Decoder<M>::Logits logits;
  for (Index begin = 0; begin < length; begin += part) {
    const Index end = std::min(begin + part, length);
    const Wanted wanted = end == length ? Wanted::last : Wanted::none;
    logits = decoder.extend({prompt.data() + begin, prompt.data() + end}, each ? Wanted::all : wanted);
    on_part(end, logits);
  }
  return logits;
}

}  // namespace lm
