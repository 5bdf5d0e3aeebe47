// Checks a GGUF file's tensors against its settings, and gives them the names that transformers does.
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gguf.hpp"
#include "typeshard/io/gguf.hpp"
#include "weights.hpp"

namespace lm {
namespace {

struct RenamedTensors : typeshard::TensorFile {
  RenamedTensors(const std::filesystem::path& path, typeshard::detail::StoredTensors tensors)
      : TensorFile(std::make_shared<typeshard::detail::TensorFiles>(path.string(), std::move(tensors))) {}
};

}  // namespace

typeshard::TensorFile open_gguf_weights(const std::filesystem::path& path, const Settings& model) {
  const typeshard::Gguf file(path);
  const Names names(model);
  typeshard::detail::StoredTensors renamed;
  std::set<std::string> used{"rope_freqs.weight"};
  const auto take = [&](const std::string& own, const std::string& name, const std::vector<Index>& shape) {
    const typeshard::detail::StoredTensor& tensor = files_of(file).entry(own);
    if (tensor.shape != shape) throw_shape_error(tensor, shape);
    renamed.emplace(name, tensor);
    used.insert(own);
  };

  take("token_embd.weight", names.embedding, {model.vocabulary, model.hidden});
  take("output_norm.weight", names.body + "norm.weight", {model.hidden});
  if (!model.tied) take("output.weight", names.head, {model.vocabulary, model.hidden});
  for (Index layer = 0; layer < model.layers; ++layer) {
    const std::string block = "blk." + std::to_string(layer) + ".";
    const auto weights = [&](const char* own, const char* name, const std::vector<Index>& shape, bool has_bias) {
      take(block + own + ".weight", names.layer(layer) + name + ".weight", shape);
      if (has_bias) take(block + own + ".bias", names.layer(layer) + name + ".bias", {shape[0]});
    };
    weights("attn_norm", "input_layernorm", {model.hidden}, false);
    weights("attn_q", "self_attn.q_proj", {model.heads * model.head_dim, model.hidden}, model.qkv_bias);
    weights("attn_k", "self_attn.k_proj", {model.kv_heads * model.head_dim, model.hidden}, model.qkv_bias);
    weights("attn_v", "self_attn.v_proj", {model.kv_heads * model.head_dim, model.hidden}, model.qkv_bias);
    weights("attn_output", "self_attn.o_proj", {model.hidden, model.heads * model.head_dim}, model.output_bias);
    if (model.head_norms) {
      weights("attn_q_norm", "self_attn.q_norm", {model.head_dim}, false);
      weights("attn_k_norm", "self_attn.k_norm", {model.head_dim}, false);
    }
    weights("ffn_norm", "post_attention_layernorm", {model.hidden}, false);
    weights("ffn_gate", "mlp.gate_proj", {model.ffn, model.hidden}, model.mlp_bias);
    weights("ffn_up", "mlp.up_proj", {model.ffn, model.hidden}, model.mlp_bias);
    weights("ffn_down", "mlp.down_proj", {model.hidden, model.ffn}, model.mlp_bias);
  }

  for (const std::string& name : file.names()) {
    if (used.contains(name)) continue;
    typeshard::detail::throw_tensor_error(files_of(file).entry(name).file, name,
                                          "is no part of the model that the metadata describes");
  }
  return RenamedTensors(path, std::move(renamed));
}

}  // namespace lm
