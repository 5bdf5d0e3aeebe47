"""Compares the sharded_mlp example with transformers, on two pretrained models and on tiny ones of odd sizes."""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-4
RANKS = (1, 2, 3, 4)
PRETRAINED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCABULARY = {"vocab_size": 11, "bos_token_id": 0, "eos_token_id": 1}


def tiny_gpt2(**changes):
    return transformers.GPT2Config(n_embd=21, n_head=3, n_layer=2, n_positions=8, **VOCABULARY, **changes)


def tiny_llama(**changes):
    sizes = {"hidden_size": 21, "num_attention_heads": 3, "head_dim": 4, "num_hidden_layers": 2}
    return transformers.LlamaConfig(**sizes, **VOCABULARY, **changes)


def tiny_models():
    """Name, model and stored type. A model with a head prefixes its tensors' names; an inner size of 5 leaves the
    fourth rank empty; the large epsilons expose a program that ignores them."""
    return [
        ("gpt2-f32", transformers.GPT2Model(tiny_gpt2()), torch.float32),
        ("gpt2-f16", transformers.GPT2LMHeadModel(tiny_gpt2(n_inner=37, layer_norm_epsilon=0.1)), torch.float16),
        ("gpt2-bf16", transformers.GPT2LMHeadModel(tiny_gpt2(n_inner=5, activation_function="gelu")), torch.bfloat16),
        ("llama-f32-bias", transformers.LlamaModel(tiny_llama(intermediate_size=37, mlp_bias=True)), torch.float32),
        ("llama-f16", transformers.LlamaForCausalLM(tiny_llama(intermediate_size=5, rms_norm_eps=0.1)), torch.float16),
        ("llama-bf16-index", transformers.LlamaForCausalLM(tiny_llama(intermediate_size=53)), torch.bfloat16),
    ]


def save_tiny(model, dtype, folder):
    # The usual initialisation has zero biases, unit norms and tiny weights, under which most mistakes would not show.
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    as_set = folder.name.endswith("index")
    model.to(dtype).save_pretrained(folder, max_shard_size="4KB" if as_set else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == as_set


def mlp_blocks(folder):
    """The hidden size, and each layer's second norm and MLP in fp32."""
    model = transformers.AutoModel.from_pretrained(folder).float().eval()
    if model.config.model_type == "gpt2":
        return model.config.hidden_size, [(layer.ln_2, layer.mlp) for layer in model.h]
    return model.config.hidden_size, [(layer.post_attention_layernorm, layer.mlp) for layer in model.layers]


def compare(command, output, expected):
    """Whether the command writes the expected result, and what was measured."""
    output.unlink(missing_ok=True)
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        if result.returncode != 0:
            return False, f"status {result.returncode}: {result.stderr.strip()}"
        y = load_file(output)["y"]
    except Exception as error:
        return False, repr(error)
    if y.shape != expected.shape or y.dtype != expected.dtype:
        return False, f"y is {y.dtype} {list(y.shape)}"
    error = ((y - expected).abs().max() / expected.abs().max()).item()
    return error <= TOLERANCE, f"{error:.1e}"


def check_model(program, name, folder, scratch, tally):
    hidden, blocks = mlp_blocks(folder)
    source, output = scratch / "input.safetensors", scratch / "output.safetensors"
    # One token is fewer than there are ranks; 3 and 37 reach the kernels for few and for many rows.
    for layer, tokens in ((0, 37), (len(blocks) // 2, 1), (len(blocks) - 1, 3)):
        x = torch.randn(tokens, hidden, generator=torch.Generator().manual_seed(tokens))
        save_file({"x": x}, source)
        norm, mlp = blocks[layer]
        expected = x + mlp(norm(x))
        arguments = ["--model", folder, "--layer", str(layer), "--input", source, "--output", output]
        results = [compare([program, "--ranks", str(ranks), *arguments], output, expected) for ranks in RANKS]
        tally.update("passed" if good else "failed" for good, _ in results)
        errors = ", ".join(text if good else f"FAILED ({text})" for good, text in results)
        print(f"{name}, layer {layer}, {tokens} tokens: error on 1 to 4 ranks {errors}", flush=True)


def main():
    program = Path(sys.argv[1]).resolve()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tally = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for name, model, dtype in tiny_models():
            save_tiny(model, dtype, scratch / name)
            check_model(program, f"tiny {name}", scratch / name, scratch, tally)
        for name in PRETRAINED:
            try:
                folder = Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
                (folder / "model.safetensors").stat()
            except Exception as error:
                print(f"{name}: skipped, as it could not be downloaded: {error}")
                tally["skipped"] += 3 * len(RANKS)
            else:
                check_model(program, name, folder, scratch, tally)
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
