// The Vision Transformer: a convolution makes each patch of an image a token, after one for the class.
#pragma once

#include <string>
#include <vector>

#include "layers.hpp"

namespace encoders {

template <class M>
class Vit {
 public:
  Vit(const M& mesh, const Pretrained& model)
      : mesh_(mesh),
        sizes_(model),
        channels_(model.size("num_channels", 3)),
        image_(size_2d(model.config["image_size"], 224)),
        patch_(size_2d(model.config["patch_size"], 16)),
        patches_(image_.height / patch_.height * (image_.width / patch_.width)),
        projection_{zeros<float, Shard<0>>(mesh, Four{sizes_.hidden, channels_, patch_.height, patch_.width}),
                    zeros<float, Shard<0>>(mesh, Vector{sizes_.hidden})},
        class_token_(zeros<float, Replicate>(mesh, Shape<1, 1, dyn>{sizes_.hidden})),
        places_(zeros<float, Replicate>(mesh, Shape<1, dyn, dyn>{patches_ + 1, sizes_.hidden})),
        norm_(mesh, Vector{sizes_.hidden}, sizes_.eps) {
    model.load_layer("embeddings.patch_embeddings.projection", projection_);
    model.load("embeddings.cls_token", class_token_);
    model.load("embeddings.position_embeddings", places_);
    model.load_layer("layernorm", norm_);
    for (Index i = 0; i < sizes_.layers; ++i) {
      const std::string prefix = "encoder.layer." + std::to_string(i) + '.';
      const auto& block = blocks_.emplace_back(mesh, model, sizes_, prefix, "attention.attention.",
                                               model.config.get("qkv_bias", true), /*causal=*/false);
      model.load_layer(prefix + "layernorm_before", block.attention_norm);
      model.load_layer(prefix + "layernorm_after", block.mlp_norm);
    }
  }

  Hidden<M> operator()(const Inputs& inputs) const {
    inputs.require_only({"pixel_values"});
    const std::vector<Index> given = inputs.files().shape("pixel_values");
    const Index batch = given.empty() ? 1 : given[0];
    const Four shape{batch, channels_, image_.height, image_.width};
    inputs.require_shape("pixel_values", shape);
    const auto pixels = load<float, Replicate>(mesh_, shape, inputs.files(), "pixel_values");

    // Each rank computes some features of every patch.
    const auto features =
        redistribute<tp, Replicate>(conv2d(pixels, projection_.weight, projection_.bias, {.stride = patch_}));
    const auto tokens = transpose<1, 2>(reshape<Replicate>(features, Three{batch, sizes_.hidden, patches_}));
    Hidden<M> x = concat<1>(expand(class_token_, Three{batch, 1, sizes_.hidden}), tokens) + places_;
    const AttentionMask mask(mesh_);
    for (const EncoderBlock<M>& block : blocks_) {
      x += block.attention(block.attention_norm(x), NoRotation{}, mask);
      x += block.mlp(block.mlp_norm(x));
    }
    return norm_(x);
  }

 private:
  using Three = Shape<dyn, dyn, dyn>;
  using Four = Shape<dyn, dyn, dyn, dyn>;

  static Size2d size_2d(const JsonConfig& setting, Index fallback) {
    if (!setting.is_list()) return values::size(setting, fallback);
    std::vector<Index> sides;
    setting.for_each_item([&](const JsonConfig& side) { sides.push_back(values::size(side, 0)); });
    if (sides.size() != 2) setting.refuse("expected one number, or a height and a width");
    return {sides[0], sides[1]};
  }

  M mesh_;
  EncoderSettings sizes_;
  Index channels_;
  Size2d image_, patch_;
  Index patches_;
  struct {
    Tensor<float, Four, M, Shard<0>> weight;
    Tensor<float, Vector, M, Shard<0>> bias;
  } projection_;
  Tensor<float, Shape<1, 1, dyn>, M, Replicate> class_token_;
  Tensor<float, Shape<1, dyn, dyn>, M, Replicate> places_;
  Norm<M> norm_;
  std::vector<EncoderBlock<M>> blocks_;
};

}  // namespace encoders
