// Incremental decoding of one sequence, or of several of one length, with a KV cache.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <typeshard/backend/cuda/workspace.hpp>
#include <typeshard/quantized_experts.hpp>
#include <typeshard/quantized_files.hpp>
#include <utility>
#include <vector>

#include "model.hpp"

namespace lm {

// Type-erases the family and the weights' dtype, so that the rest of a program is compiled once.
template <class M>
class Decoder {
 public:
  using Logits = TensorOn<float, Shape<dyn, dyn, dyn>, M, On<tp, Shard<2>>>;
  enum class Wanted { none, last, all };

  virtual ~Decoder() = default;

  // Appends tokens [batch, tokens], and gives the logits [batch, tokens or 1, vocabulary] after them, or an empty
  // handle. It takes one all-reduce for the embedding, and two for each block.
  virtual Logits extend(std::span<const Index> tokens, Wanted wanted) = 0;

  // Keeps only the first `length` tokens of each sequence.
  virtual void restart(Index length) = 0;
  void restart() { restart(0); }

  // The weights, with the dtypes in which the decoder holds them.
  virtual const Weights& weights() const = 0;

  // The size of one cache element, summed over the layers.
  virtual Index cache_bytes() const = 0;
};

// Chunked prefill, which keeps the activations of all ranks small compared with the weights. Each chunk reads every
// weight, so chunks are no smaller than necessary; tensor cores need more rows than a CPU does.
//
// Returns the logits of the last chunk. `on_chunk(end, logits)` is called after each, and gets its logits if `each`.
template <class M>
auto read_prompt(const M& mesh, Decoder<M>& decoder, std::span<const Index> prompt, bool each, auto&& on_chunk) {
  using Wanted = typename Decoder<M>::Wanted;
  const Index length = std::ssize(prompt);
  const Index part = is_on_gpu<M> && !each ? 2048 : std::max<Index>(128, 512 / mesh.size());
  typename Decoder<M>::Logits logits;
  for (Index begin = 0; begin < length; begin += part) {
    const Index end = std::min(begin + part, length);
    const Wanted wanted = end == length ? Wanted::last : Wanted::none;
    logits = decoder.extend({prompt.data() + begin, prompt.data() + end}, each ? Wanted::all : wanted);
    on_chunk(end, logits);
  }
  return logits;
}

// The layers of a model whose weights have the dtype of `Parts`, and their KV caches.
template <class Parts, class M>
struct TypedLayers {
  using A = typename Parts::activation_type;
  // [batch, tokens, hidden]. The residual stream is fp32 whatever the layers' activations are.
  using Hidden = TensorOn<float, Shape<dyn, dyn, dyn>, M>;

  Model<Parts> model;
  std::vector<decltype(model.blocks[0]->make_cache(1, 1))> caches;

  TYPESHARD_COLD TypedLayers(const M& mesh, const Settings& settings, const LocalParts& held)
      : model(mesh, settings, held, [](const auto& /*part*/) {}) {}

  TYPESHARD_COLD void make_caches(Index batch, Index capacity) {
    caches.clear();
    caches.resize(model.blocks.size());
    for (std::size_t i = 0; i < caches.size(); ++i) {
      if (model.blocks[i]) caches[i] = model.blocks[i]->make_cache(batch, capacity);
    }
  }

  // The logits are fp32, since in 16 bits the likeliest tokens often tie. They are computed a few rows at a time,
  // because for more fp32 rows a GPU would convert the 16-bit weight to fp32.
  auto logits(const Hidden& x) const {
    if constexpr (std::same_as<A, float>) {
      return (*model.head)(x);
    } else {
      constexpr Index most = typeshard::detail::gpu::few_rows;
      const Index rows = x.shape().to_array()[1];
      const auto from = [&](Index row) { return (*model.head)(slice<1>(x, row, std::min(most, rows - row))); };
      auto all = from(0);
      for (Index row = most; row < rows; row += most) all = concat<1>(all, from(row));
      return all;
    }
  }
};

// `Parts` and `Others` are one family's layers for different weight dtypes. The embedding, each block and the head take
// the dtype that `Weights` gives them, or that of `Parts` if there are no others.
template <class Parts, class M, class... Others>
class DecoderOf final : public Decoder<M> {
 public:
  using typename Decoder<M>::Logits;
  using typename Decoder<M>::Wanted;

  TYPESHARD_COLD DecoderOf(M mesh, Settings settings, Weights weights, Index capacity, const Progress& progress,
                           Index batch = 1)
      : mesh_(std::move(mesh)), settings_(std::move(settings)), weights_(std::move(weights)) {
    load(progress);
    with_batch(batch, capacity);
  }

  // Starts again, with new caches.
  TYPESHARD_COLD void with_batch(Index batch, Index capacity) {
    batch_ = batch;
    capacity_ = capacity;
    for_each_type([&](auto& layers) { layers.make_caches(batch, capacity); });
    tokens_.clear();
  }

  Logits extend(std::span<const Index> tokens, Wanted wanted) override {
    const Hidden x = run_blocks(tokens, wanted);
    if (wanted == Wanted::none) return {};
    if (has_overflowed(x)) return extend_in_fp32(tokens, wanted);
    Logits logits;
    for_each_type([&](const auto& layers) {
      if (layers.model.head) logits = layers.logits(x);
    });
    return logits;
  }

  using Decoder<M>::restart;
  void restart(Index length) override {
    for_each_type([&](auto& layers) {
      for (std::size_t i = 0; i < layers.caches.size(); ++i) {
        if (layers.model.blocks[i]) layers.caches[i].truncate(length);
      }
    });
    tokens_.resize(static_cast<std::size_t>(length * batch_));
  }

  const Weights& weights() const override { return weights_; }
  Index cache_bytes() const override { return cache_bytes_; }

 private:
  using Hidden = typename TypedLayers<Parts, M>::Hidden;

  template <class P>
  std::optional<TypedLayers<P, M>>& layers_of() {
    return std::get<std::optional<TypedLayers<P, M>>>(layers_);
  }

  void for_each_type(const auto& visit) {
    if (layers_of<Parts>()) visit(*layers_of<Parts>());
    ((layers_of<Others>() ? visit(*layers_of<Others>()) : void()), ...);
  }

  TYPESHARD_COLD void load(const Progress& progress) {
    // Free the old weights first.
    layers_of<Parts>().reset();
    (layers_of<Others>().reset(), ...);
    cache_bytes_ = 0;
    computes_in_f16_ = false;
    Reader reader(weights_, progress);
    load_type<Parts>(reader);
    (load_type<Others>(reader), ...);
  }

  template <class P>
  TYPESHARD_COLD void load_type(Reader& reader) {
    using A = typename P::activation_type;
    const auto fits = [](Stored type) { return sizeof...(Others) == 0 || type == stored_as<typename P::weight_type>; };
    LocalParts held{fits(weights_.types.embedding), fits(weights_.types.head)};
    for (const Stored type : weights_.types.layers) held.layers.push_back(fits(type));
    const Index blocks = std::count(held.layers.begin(), held.layers.end(), true);
    if (blocks == 0 && !held.input && !held.output) return;
    cache_bytes_ += blocks * Index{sizeof(A)};
    computes_in_f16_ = computes_in_f16_ || std::same_as<A, f16>;
    layers_of<P>().emplace(mesh_, settings_, held).model.load(reader, weights_.names);
  }

  Hidden run_blocks(std::span<const Index> tokens, Wanted wanted) {
    const Index count = std::ssize(tokens) / batch_;
    const Index length = std::ssize(tokens_) / batch_;
    const auto ids = distribute<On<tp, Replicate>>(mesh_, View{tokens.data(), Matrix{batch_, count}});
    const auto positions = tabulate<On<tp, Replicate>>(mesh_, Vector{count}, [&](Index i) { return length + i; });
    const auto rotation = Parts::rotation(settings_, positions);
    Hidden x;
    for_each_type([&](const auto& layers) {
      if (layers.model.embed) x = converted<float>(redistribute<tp, Replicate>((*layers.model.embed)(ids, positions)));
    });
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    for (std::size_t i = 0; std::cmp_less(i, settings_.layers); ++i) {
      const bool is_last = std::cmp_equal(i + 1, settings_.layers);
      for_each_type([&](auto& layers) {
        const auto& block = layers.model.blocks[i];
        if (!block) return;
        x = block->attend(x, rotation, layers.caches[i]);
        // Later tokens need nothing that follows the last block's attention.
        if (is_last && wanted == Wanted::none) return;
        if (is_last && wanted == Wanted::last && count > 1) x = slice<1>(x, count - 1, 1);
        x = block->feed_forward(x);
      });
    }
    return x;
  }

  // f16 overflows above 65504. An infinity stays in the residual stream, and reaches later tokens through the cache. x
  // is replicated, so all ranks agree without a collective.
  bool has_overflowed(const Hidden& x) const {
    return computes_in_f16_ && !std::ranges::all_of(to_vector(x), [](float value) { return std::isfinite(value); });
  }

  // Reloads the model in fp32, and replays the sequence. `tokens` are the end of `tokens_`.
  TYPESHARD_COLD Logits extend_in_fp32(std::span<const Index> tokens, Wanted wanted) {
    if (sizeof...(Others) == 0 || batch_ > 1) throw Error("typeshard: the model's activations overflow float16");
    if (mesh_.rank() == 0) {
      std::fputs(
          "note: the activations overflow float16, so the model is loaded again in float32; --dtype bfloat16 "
          "needs half as much memory\n",
          stderr);
    }
    weights_.convert_to(Stored::f32);
    load({});
    std::vector<Index> earlier = std::exchange(tokens_, {});
    earlier.resize(earlier.size() - tokens.size());
    with_batch(1, capacity_);
    read_prompt(mesh_, *this, earlier, false, [](Index /*end*/, const Logits& /*logits*/) {});
    return extend(tokens, wanted);
  }

  M mesh_;
  Settings settings_;
  Weights weights_;
  Index batch_ = 1, capacity_ = 0;
  std::tuple<std::optional<TypedLayers<Parts, M>>, std::optional<TypedLayers<Others, M>>...> layers_;
  Index cache_bytes_ = 0;
  bool computes_in_f16_ = false;
  std::vector<Index> tokens_;
};

// Attention, the MLPs and the cache are fp32 on the CPU. On a GPU they have the weights' type, or bf16 if those are
// quantised.
template <class F, class T, class M>
using DecoderParts =
    typename F::template parts<T, std::conditional_t<is_on_gpu<M>, std::conditional_t<Element<T>, T, bf16>, float>, M,
                               float>;

// `capacity` is the most tokens that the KV cache holds.
template <class M>
std::unique_ptr<Decoder<M>> load_decoder(const M& mesh, const Settings& settings, const Weights& weights,
                                         Index capacity, const Progress& progress = {}) {
  std::unique_ptr<Decoder<M>> decoder;
  visit_family(settings.family, [&]<class F>(F /*family*/) {
    using Any = DecoderOf<DecoderParts<F, float, M>, M, DecoderParts<F, bf16, M>, DecoderParts<F, f16, M>>;
    if (weights.stored != Stored::quantized) {
      decoder = std::make_unique<Any>(mesh, settings, weights, capacity, progress);
    } else {
      decoder =
          std::make_unique<DecoderOf<DecoderParts<F, Quantized, M>, M>>(mesh, settings, weights, capacity, progress);
    }
  });
  return decoder;
}

}  // namespace lm
