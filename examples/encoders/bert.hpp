// BERT: learnt positions and token types, and a norm after each residual sum.
#pragma once

#include <string>
#include <vector>

#include "layers.hpp"

namespace encoders {

template <class M>
class Bert {
 public:
  Bert(const M& mesh, const Pretrained& model)
      : mesh_(mesh),
        sizes_(model),
        words_(mesh, Matrix{model.size("vocab_size", 30522), sizes_.hidden}),
        places_(mesh, Matrix{model.size("max_position_embeddings", 512), sizes_.hidden}),
        types_(mesh, Matrix{model.size("type_vocab_size", 2), sizes_.hidden}),
        norm_(mesh, Vector{sizes_.hidden}, sizes_.eps) {
    const JsonConfig positions = model.config["position_embedding_type"];
    if (positions.as<std::string>("absolute") != "absolute") positions.refuse("expected absolute");
    model.load_layer("embeddings.word_embeddings", words_);
    model.load_layer("embeddings.position_embeddings", places_);
    model.load_layer("embeddings.token_type_embeddings", types_);
    model.load_layer("embeddings.LayerNorm", norm_);
    for (Index i = 0; i < sizes_.layers; ++i) {
      const std::string prefix = "encoder.layer." + std::to_string(i) + '.';
      const auto& block = blocks_.emplace_back(mesh, model, sizes_, prefix, "attention.self.", /*qkv_bias=*/true,
                                               /*causal=*/model.config.get("is_decoder", false));
      model.load_layer(prefix + "attention.output.LayerNorm", block.attention_norm);
      model.load_layer(prefix + "output.LayerNorm", block.mlp_norm);
    }
  }

  // The mask may hide padding, or keep packed sentences apart.
  Hidden<M> operator()(const Ids<M>& ids, const Ids<M>& positions, const Ids<M>& types,
                       const AttentionMask& mask) const {
    // Each lookup is Partial, so one all-reduce serves all three.
    Hidden<M> x = norm_(redistribute<tp, Replicate>(words_(ids) + types_(types) + places_(positions)));
    for (const EncoderBlock<M>& block : blocks_) {
      x = block.attention_norm(x + block.attention(x, NoRotation{}, mask));
      x = block.mlp_norm(x + block.mlp(x));
    }
    return x;
  }

  Hidden<M> operator()(const Inputs& inputs) const {
    inputs.require_only({"input_ids", "attention_mask", "token_type_ids", "position_ids"});
    const Matrix shape = inputs.shape_of_ids("input_ids");
    const Index tokens = shape.to_array()[1], context = rows_of(places_);
    if (tokens > context && !inputs.has("position_ids")) {
      inputs.refuse("input_ids", "has sequences of " + std::to_string(tokens) +
                                     " tokens, and the model's context holds " + std::to_string(context));
    }
    const Ids<M> positions = inputs.has("position_ids") ? inputs.ids(mesh_, "position_ids", shape, context)
                                                        : expand(arange<Index, Replicate>(mesh_, tokens), shape);
    const Ids<M> types = inputs.has("token_type_ids") ? inputs.ids(mesh_, "token_type_ids", shape, rows_of(types_))
                                                      : zeros<Index, Replicate>(mesh_, shape);
    return (*this)(inputs.ids(mesh_, "input_ids", shape, rows_of(words_)), positions, types,
                   inputs.mask(mesh_, "attention_mask", shape));
  }

 private:
  using Table = lm::Table<float, M>;

  static Index rows_of(const Table& table) { return table.weight.shape().to_array()[0]; }

  M mesh_;
  EncoderSettings sizes_;
  Table words_, places_, types_;
  Norm<M> norm_;
  std::vector<EncoderBlock<M>> blocks_;
};

}  // namespace encoders
