"""Rewrites tests/models/fixtures: tiny random checkpoints, and what transformers computes with them.

Beside each checkpoint, reference.safetensors holds:
  prompt [tokens], logits [tokens, vocabulary]   the fp32 logits of a prompt
  tokens [at most 24]                            its greedy continuation, up to and including an end token
  input_ids [steps, batch, sequence]             batches for fine-tuning
  learning_rate [1], losses [steps]              AdamW with PyTorch's defaults, clipping at 1.0, no dropout
A checkpoint with a tokenizer also has reference.json, with the prompt and the continuation as text.
"""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiny_tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).resolve().parents[1] / "models" / "fixtures"
PROMPT = "The ranks don't wait, caf\u00e9 22"
NEW_TOKENS = 24
LEARNING_RATE = 3e-3
TOKENIZER_SIZE = 290


@dataclass
class Recipe:
    name: str
    family: str
    dtype: str
    settings: dict[str, Any]
    tokenizer: str = ""
    several_files: bool = False
    old_spelling: bool = False
    stops_early: bool = False


def sizes(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 96,
    }


def rope(kind: str, theta: float, **options: Any) -> dict[str, Any]:
    """A small theta and original length make the scaling show within a few dozen positions."""
    if kind in ("llama3", "yarn"):
        options["original_max_position_embeddings"] = 24
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **options}}


def recipes() -> list[Recipe]:
    gpt2 = {"n_embd": 21, "n_head": 3, "n_layer": 2, "n_positions": 67, "vocab_size": 293}
    options = {"n_embd": 25, "n_head": 5, "n_layer": 3, "n_positions": 50, "vocab_size": 53, "n_inner": 37}
    scaling = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.05}
    llama = sizes(27, 43, 5, 9, 3, 293) | {"head_dim": 8, "tie_word_embeddings": True}
    llama |= rope("llama3", 50.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=3.0)
    biased = sizes(18, 5, 2, 3, 3, 61) | rope("linear", 300.0, factor=2.5)
    biased |= {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.05, "pad_token_id": 3}
    qwen2 = sizes(36, 29, 2, 6, 2, 299) | rope("default", 1000.0)
    qwen3 = sizes(23, 31, 3, 5, 1, 47) | {"head_dim": 10, "rms_norm_eps": 0.01}
    qwen3 |= rope("yarn", 40.0, factor=4.0, beta_fast=3.0, beta_slow=0.5, truncate=False)
    latent = {"kv_lora_rank": 11, "qk_nope_head_dim": 5, "qk_rope_head_dim": 8, "v_head_dim": 7}
    deepseek = sizes(22, 31, 5, 3, 3, 59) | latent | {"q_lora_rank": 13, "first_k_dense_replace": 1}
    deepseek |= {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    deepseek |= {"moe_intermediate_size": 9, "rms_norm_eps": 0.01}
    deepseek |= rope("yarn", 40.0, factor=4.0, beta_fast=2.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=0.7)
    plain = sizes(19, 13, 2, 5, 5, 41) | latent | {"q_lora_rank": None, "first_k_dense_replace": 0}
    plain |= {"n_routed_experts": 7, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "n_shared_experts": 2}
    plain |= {"moe_intermediate_size": 5, "norm_topk_prob": False, "routed_scaling_factor": 1.5}
    plain |= {"rope_interleave": False, "attention_bias": True} | rope("default", 100.0)
    return [
        Recipe("gpt2-f32", "gpt2", "float32", gpt2, tokenizer="gpt2"),
        Recipe(
            "gpt2-f16-v4", "gpt2", "float16", {**options, **scaling, "activation_function": "gelu"}, old_spelling=True
        ),
        Recipe("llama-bf16", "llama", "bfloat16", llama, tokenizer="llama3", several_files=True),
        Recipe("llama-f32-v4", "llama", "float32", biased, old_spelling=True),
        Recipe("qwen2-f16", "qwen2", "float16", qwen2, tokenizer="qwen2", stops_early=True),
        Recipe("qwen3-bf16", "qwen3", "bfloat16", qwen3),
        Recipe("deepseek_v3-bf16", "deepseek_v3", "bfloat16", deepseek),
        Recipe("deepseek_v3-f32-v4", "deepseek_v3", "float32", plain, old_spelling=True),
    ]


def randomize(model: Any) -> None:
    """The usual initialisation has zero biases, unit norms and tiny weights, under which mistakes would not show."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
        elif any(table in name for table in ("wte", "wpe", "embed_tokens", "lm_head")):
            tensor.normal_(0.0, 0.4)
        else:
            inputs = tensor.shape[0 if model.config.model_type == "gpt2" else -1]
            tensor.normal_(0.0, 1.2 / inputs**0.5)


def respell(folder: Path) -> None:
    """As transformers 4 wrote models. The published GPT-2 also has no prefix to its names, and stores its masks."""
    config = json.loads((folder / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    config["transformers_version"] = "4.44.0"
    if parameters := config.pop("rope_parameters", None):
        config["rope_theta"] = parameters.pop("rope_theta")
        kind = parameters.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else {"type": kind, **parameters}
        config.pop("head_dim", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    (folder / "generation_config.json").unlink()
    if config["model_type"] == "gpt2":
        file = folder / "model.safetensors"
        tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}
        for layer in range(config["n_layer"]):
            mask = torch.ones(1, 1, config["n_positions"], config["n_positions"], dtype=torch.float16)
            tensors[f"h.{layer}.attn.bias"] = mask.tril()
        save_file(tensors, file, metadata={"format": "pt"})


def write_checkpoint(recipe: Recipe, folder: Path) -> None:
    settings = json.loads(json.dumps(recipe.settings))
    config = transformers.AutoConfig.for_model(recipe.family, bos_token_id=0, eos_token_id=0, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(getattr(torch, recipe.dtype))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = buffer.float()
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size="50KB" if recipe.several_files else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == recipe.several_files
    if recipe.old_spelling:
        respell(folder)


def load_model(folder: Path, dtype: Any) -> Any:
    """In evaluation mode, which has no dropout."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **eager).eval()


def fine_tune(model: Any, batches: Any, learning_rate: float) -> Any:
    """The loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    losses = []
    with torch.enable_grad():
        for batch in batches:
            logits = model(batch).logits[:, :-1]
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float32)


def write_reference(recipe: Recipe, folder: Path) -> bool:
    """False if rounding could decide a result, or if the continuation is too dull to show a mistake."""
    model = load_model(folder, torch.float32)
    vocabulary = model.config.vocab_size
    prompt = torch.randint(4, vocabulary, (19,))
    if recipe.tokenizer:
        trained = tiny_tokenizers.train(TOKENIZER_SIZE, within_words=True)
        document = tiny_tokenizers.patched(trained, tiny_tokenizers.families()[recipe.tokenizer])
        tiny_tokenizers.write_json(folder / "tokenizer.json", document)
        tokenizer = tiny_tokenizers.load(document)
        prompt = torch.tensor(tokenizer.encode(PROMPT).ids)

    mask = torch.ones_like(prompt)[None]
    whole = model.generate(prompt[None], attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
    tokens = whole[len(prompt) :]
    logits = model(whole[None, :-1]).logits[0]
    best = logits[len(prompt) - 1 :].topk(2).values
    if len(tokens) < NEW_TOKENS or len(tokens.unique()) < 10 or (best[:, 0] - best[:, 1]).min() < 0.01:
        return False
    if recipe.stops_early:
        last = next(at for at in range(8, NEW_TOKENS) if tokens[at] not in tokens[:at])
        tokens = tokens[: last + 1]
        model.generation_config.eos_token_id = [0, int(tokens[-1])]
        model.generation_config.save_pretrained(folder)

    # The steps share most of their tokens, so that each loss depends on the updates before it.
    shape = (6, 5, 13)
    fresh = torch.rand(shape) < 0.2
    batches = torch.where(fresh, torch.randint(vocabulary, shape), torch.randint(vocabulary, shape[1:]))
    batches[:, 0, 2] = 3
    losses = fine_tune(model, batches, LEARNING_RATE)
    if (losses - fine_tune(load_model(folder, torch.float64), batches, LEARNING_RATE)).abs().max() > 2e-5:
        return False

    results = {"prompt": prompt, "logits": logits[: len(prompt)], "tokens": tokens, "input_ids": batches}
    results |= {"learning_rate": torch.tensor([LEARNING_RATE], dtype=torch.float64), "losses": losses}
    save_file({name: tensor.clone() for name, tensor in results.items()}, folder / "reference.safetensors")
    if recipe.tokenizer:
        continuation = tokenizer.decode(tokens[: -1 if recipe.stops_early else None].tolist())
        tiny_tokenizers.write_json(folder / "reference.json", {"prompt": PROMPT, "continuation": continuation})
    print(f"{recipe.name}: {len(tokens)} tokens, loss {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    return True


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    tiny_tokenizers.write_cases(FIXTURES / "tokenizers")
    tiny_tokenizers.write_folder_cases(FIXTURES / "tokenizers")
    for recipe in recipes():
        for seed in range(200):
            torch.manual_seed(seed)
            write_checkpoint(recipe, FIXTURES / recipe.name)
            if write_reference(recipe, FIXTURES / recipe.name):
                break
        else:
            raise SystemExit(f"no seed gives a usable {recipe.name}")


if __name__ == "__main__":
    main()
