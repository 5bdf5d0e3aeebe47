// T5: an encoder, and a decoder that also attends to its output. Positions are a learnt bias on the scores.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "layers.hpp"

namespace encoders {

template <class M>
class T5Stack {
 public:
  T5Stack(const M& mesh, const Pretrained& model, bool is_decoder)
      : is_decoder_(is_decoder),
        buckets_(values::size(model.config["relative_attention_num_buckets"], 32, 4)),
        max_distance_(values::size(model.config["relative_attention_max_distance"], 128, buckets_ / 2 + 1)) {
    const std::string stack = is_decoder ? "decoder." : "encoder.";
    const Index hidden = model.size("d_model", 512), heads = model.size("num_heads", 8), ffn = model.size("d_ff", 2048);
    const auto norm = [&](const std::string& name) {
      RmsNorm<float, dyn, M> layer(mesh, Vector{hidden}, values::positive(model.config["layer_norm_epsilon"], 1e-6));
      model.load_layer(name, layer);
      return layer;
    };
    const auto attention = [&](const std::string& name, bool causal) {
      Attention<M> layer(mesh, {.hidden = hidden,
                                .heads = heads,
                                .head_dim = model.size("d_kv", 64),
                                .scores = {.scale = 1, .causal = causal}});
      model.load_layer(name + ".q", layer.query);
      model.load_layer(name + ".k", layer.key);
      model.load_layer(name + ".v", layer.value);
      model.load_layer(name + ".o", layer.output);
      return layer;
    };
    const auto mlp = [&](const std::string& name) {
      const JsonConfig setting = model.config["feed_forward_proj"];
      const auto kind = setting.as<std::string>("relu");
      const bool is_gated = kind.starts_with("gated-");
      const std::string function = kind == "gated-gelu" ? "gelu_new" : kind.substr(is_gated ? 6 : 0);
      const JsonConfig stated = model.config["dense_act_fn"];
      Mlp<M> layer(mesh, hidden, ffn, WithBias::no,
                   activation_named(stated.as(function), values::either(stated, setting)));
      if (is_gated) layer.gated = {mesh, Matrix{ffn, hidden}, WithBias::no};
      model.load_layer(name + (is_gated ? ".wi_0" : ".wi"), layer.up);
      model.load_layer(name + ".wi_1", layer.gated);
      model.load_layer(name + ".wo", layer.down);
      return layer;
    };

    const Index layers = model.size("num_layers", 6);
    for (Index i = 0; i < (is_decoder ? model.size("num_decoder_layers", layers) : layers); ++i) {
      const std::string at = stack + "block." + std::to_string(i) + ".layer.", last = at + (is_decoder ? "2" : "1");
      blocks_.push_back({norm(at + "0.layer_norm"), norm(last + ".layer_norm"),
                         attention(at + "0.SelfAttention", is_decoder), mlp(last + ".DenseReluDense")});
      if (!is_decoder) continue;
      blocks_.back().cross_norm = norm(at + "1.layer_norm");
      blocks_.back().cross = attention(at + "1.EncDecAttention", false);
    }
    norm_ = norm(stack + "final_layer_norm");
    table_ = zeros<float, On<kv_axis, Shard<1>>>(blocks_[0].attention.view(), Shape<dyn, dyn, 1>{buckets_, heads});
    model.load(stack + "block.0.layer.0.SelfAttention.relative_attention_bias.weight", table_);
  }

  // Only a decoder reads `memory`.
  Hidden<M> operator()(Hidden<M> x, const AttentionMask& mask, const Hidden<M>& memory = {},
                       const AttentionMask& memory_mask = {}) const {
    const Index tokens = x.shape().to_array()[1];
    const auto buckets = tabulate<Replicate, Replicate>(
        table_.mesh(), Matrix{tokens, tokens}, [this](Index query, Index key) { return bucket_of(key - query); });
    // [queries, heads, 1, keys], of which a rank has its own heads. All the layers and sequences share it.
    const auto biased = mask.with_bias(permute<0, 2, 3, 1>(embedding(table_, buckets)));
    for (const Block& block : blocks_) {
      x += block.attention(block.attention_norm(x), NoRotation{}, biased);
      if (block.cross) x += block.cross->cross_attention(block.cross_norm(x), memory, memory_mask);
      x += block.mlp(block.mlp_norm(x));
    }
    return norm_(x);
  }

 private:
  struct Block {
    RmsNorm<float, dyn, M> attention_norm, mlp_norm;
    Attention<M> attention;
    Mlp<M> mlp;
    RmsNorm<float, dyn, M> cross_norm{};
    std::optional<Attention<M>> cross{};
  };

  // Short distances have a bucket each, and longer ones share them on a logarithmic scale. An encoder keeps half of
  // the buckets for later keys. The arithmetic is fp32, as in transformers, since some distances lie on a boundary.
  Index bucket_of(Index offset) const {
    const Index count = is_decoder_ ? buckets_ : buckets_ / 2, exact = count / 2;
    const Index first = !is_decoder_ && offset > 0 ? count : 0, distance = std::abs(offset);
    if (distance < exact) return first + distance;
    const auto range = static_cast<float>(std::log(double(max_distance_) / double(exact)));
    return first +
           std::min(exact + Index(std::log(float(distance) / float(exact)) / range * float(count - exact)), count - 1);
  }

  bool is_decoder_;
  Index buckets_, max_distance_;
  std::vector<Block> blocks_;
  RmsNorm<float, dyn, M> norm_;
  TensorOn<float, Shape<dyn, dyn, 1>, typename Attention<M>::view_type, On<kv_axis, Shard<1>>> table_;
};

template <class M>
class T5 {
 public:
  T5(const M& mesh, const Pretrained& model)
      : mesh_(mesh),
        vocabulary_(model.size("vocab_size", 32128)),
        words_(mesh, Matrix{vocabulary_, model.size("d_model", 512)}),
        encoder_(mesh, model, false),
        decoder_(mesh, model, true) {
    model.load_layer(model.files.contains("shared.weight") ? "shared" : "encoder.embed_tokens", words_);
  }

  Hidden<M> operator()(const Inputs& inputs) const {
    inputs.require_only({"input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"});
    const Matrix source = inputs.shape_of_ids("input_ids");
    const Matrix target{source.to_array()[0], inputs.shape_of_ids("decoder_input_ids").to_array()[1]};
    const AttentionMask mask = inputs.mask(mesh_, "attention_mask", source);
    const Hidden<M> memory = encoder_(words_(inputs.ids(mesh_, "input_ids", source, vocabulary_)), mask);
    return decoder_(words_(inputs.ids(mesh_, "decoder_input_ids", target, vocabulary_)),
                    inputs.mask(mesh_, "decoder_attention_mask", target), memory, mask);
  }

 private:
  M mesh_;
  Index vocabulary_;
  VocabParallelEmbedding<float, dyn, dyn, M, tp> words_;
  T5Stack<M> encoder_, decoder_;
};

}  // namespace encoders
