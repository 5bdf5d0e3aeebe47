"""Checks generate on GGUF files, FP8 folders and --quantize, against the same weights in plain folders.

usage: gguf_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import math
import random
import re
import struct
import sys
from pathlib import Path

from programs_test import (
    CODES,
    FINETUNE,
    FIXTURES,
    GENERATE,
    batches_of,
    changed,
    check,
    commas,
    gap,
    read_tensors,
    reference,
    refused,
    run,
    run_checks,
    write_tensors,
)

sys.path.append(str(Path(__file__).resolve().parents[1] / "fuzz"))
from seeds import gguf_value

CODES["F8_E4M3"] = "B"
GGML_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 8, "Q2_K": 10, "BF16": 30}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "rope.freq_base": "rope_theta",
}
SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
PROMPT = commas(7 * i % 37 for i in range(11))


def write_gguf(file, keys, tensors):
    """A key or a tensor that is None is left out. A tensor's values may be bytes."""
    keys, tensors = ({name: item for name, item in given.items() if item is not None} for given in (keys, tensors))
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), b""
    header += b"".join(gguf_value(key)[4:] + gguf_value(value) for key, value in keys.items())
    for name, (kind, shape, values) in tensors.items():
        header += gguf_value(name)[4:]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], GGML_TYPES[kind], len(data))
        data += values if isinstance(values, bytes) else struct.pack(f"<{len(values)}{CODES[kind]}", *values)
        data += bytes(-len(data) % 32)
    Path(file).write_bytes(header + bytes(-len(header) % 32) + data)
    return file


def llama3_divisors(rope, head_dim):
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    for pair in range(head_dim // 2):
        turns = rope["original_max_position_embeddings"] / (2 * math.pi * rope["rope_theta"] ** (2 * pair / head_dim))
        kept = min(max((turns - low) / (high - low), 0), 1)
        yield 1 / (kept + (1 - kept) / rope["factor"])


def converted(folder):
    """The keys and tensors that llama.cpp's converter gives a folder, without the tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("rope_parameters") or config["rope_scaling"] | {"rope_type": config["rope_scaling"]["type"]}
    family, head_dim = (
        config["model_type"],
        config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]),
    )
    keys = {"general.architecture": family, "tokenizer.ggml.eos_token_id": config["eos_token_id"]}
    if family == "qwen2":
        ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        keys["tokenizer.ggml.eot_token_id"] = ends[1]
    keys |= {f"{family}.{key}": config.get(name) for key, name in SIZES.items()}
    if config["rope_type"] in ("linear", "yarn"):
        keys |= {f"{family}.rope.scaling.{key}": config.get(name) for key, name in SCALING.items()}
    tensors = {}
    if config["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = ("F32", [head_dim // 2], list(llama3_divisors(config, head_dim)))
    for file in sorted(folder.glob("model*.safetensors")):
        for name, (kind, shape, values) in read_tensors(file).items():
            own, length = name, len(values) // shape[0]
            for old, new in NAMES.items():
                own = own.replace(old, new)
            rows = range(shape[0])
            if family == "llama" and re.search(r"attn_[qk]\.", own):
                rows = [r - r % head_dim + r % head_dim // 2 + r % 2 * head_dim // 2 for r in rows]
            tensors[own] = (kind, shape, [value for r in rows for value in values[r * length : (r + 1) * length]])
    return keys, tensors


def logits_of(model, *arguments, prompt=PROMPT):
    file = Path("logits.safetensors")
    file.unlink(missing_ok=True)
    result = run(GENERATE, "--model", model, "--token-ids", prompt, "--logits", file, "--max-tokens", 24, *arguments)
    return (read_tensors(file)["logits"][2] if file.exists() else []), result


def check_logits(expected, tolerance, model, *arguments, prompt=PROMPT):
    found, result = logits_of(model, *arguments, prompt=prompt)
    error = gap(found, expected) / max(map(abs, expected))
    check(f"logits of {model} with {arguments}, off by {error}", error <= tolerance, result)
    return result


def check_models():
    def compare(model, file, ranks):
        prompt = commas(reference(model, "prompt"))
        result = check_logits(reference(model, "logits"), 1e-4, file, "--ranks", ranks, prompt=prompt)
        check(f"tokens of {file} on {ranks}", result.stdout == commas(reference(model, "tokens")) + "\n", result)

    for model in ("llama-bf16", "llama-f32-v4", "qwen2-f16", "qwen3-bf16"):
        keys, tensors = converted(FIXTURES / model)
        for ranks in range(1, 6):
            compare(model, write_gguf(f"{model}.gguf", keys, tensors), ranks)
    for part in range(3):
        split = {"split.no": part, "split.count": 3, "split.tensors.count": len(tensors)}
        own = dict(list(tensors.items())[part::3])
        write_gguf(f"split-0000{part + 1}-of-00003.gguf", (keys if part == 0 else {}) | split, own)
    compare(model, "split-00002-of-00003.gguf", 3)
    Path("split-00003-of-00003.gguf").unlink()
    refused("00003-of-00003.gguf: is missing", GENERATE, "--model", "split-00001-of-00003.gguf", "--token-ids", 1)


def vocabulary_of(model, pre):
    given = json.loads((FIXTURES / model / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(given["vocab"], key=given["vocab"].get)
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": [3] + [1] * (len(tokens) - 1)}
    keys |= {"merges": [" ".join(merge) for merge in given["merges"]], "bos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def check_text():
    for model, pre in (("llama-bf16", "llama-bpe"), ("qwen2-f16", "qwen2")):
        keys, tensors = converted(FIXTURES / model)
        file = write_gguf("text.gguf", keys | vocabulary_of(model, pre), tensors)
        arguments = ["--prompt", "The ranks DON'T wait,<|end|> cafe\u0301 12345\n\n", "--max-tokens", 9]
        found, expected = (run(GENERATE, "--model", given, *arguments) for given in (file, FIXTURES / model))
        counts = [re.findall(r"prompt: \d+", result.stderr) for result in (found, expected)]
        check(f"text of {model}", found.stdout == expected.stdout != "" and counts[0] == counts[1], found)

    sampling = {"general.sampling.temp": 3.0, "general.sampling.top_k": 5, "general.sampling.penalty_repeat": 2.0}
    own = run(GENERATE, "--model", write_gguf("own.gguf", keys | sampling, tensors), "--token-ids", 1, "--do-sample")
    flags = ["--temperature", 3, "--top-k", 5, "--repetition-penalty", 2]
    given = run(GENERATE, "--model", file, "--token-ids", 1, *flags)
    check("the file's sampling settings", own.stdout == given.stdout != "", own)
    first = int(given.stdout.split(",")[0])
    named = {"tokenizer.ggml.tokens": ["a"] * first + ["<|im_end|>"]}
    result = run(GENERATE, "--model", write_gguf("end.gguf", keys | named, tensors), "--token-ids", 1, *flags)
    check("an end token that is known by its text", result.stdout == f"{first}\n", result)


def check_refusals():
    keys, tensors = converted(FIXTURES / "llama-f32-v4")
    keys |= vocabulary_of("llama-bf16", "smollm") | {"general.sampling.penalty_repeat": 1.5}

    def changed_file(new_keys, new_tensors):
        return ["--model", write_gguf("a.gguf", keys | new_keys, tensors | new_tensors)]

    for key, value in {
        "general.architecture": "gemma3",
        "general.type": "adapter",
        "general.sampling.min_p": 0.1,
        "general.sampling.sequence": "top_p;top_k",
        "general.sampling.penalty_last_n": 64,
        "llama.expert_count": 8,
        "llama.pooling_type": 1,
        "llama.block_count": 5000,
        "llama.embedding_length": None,
        "llama.feed_forward_length": [5, 5],
        "llama.final_logit_softcapping": 30.0,
        "llama.attention.causal": False,
        "llama.attention.sliding_window": 16,
        "llama.attention.head_count_kv": 2,
        "llama.attention.value_length": 4,
        "llama.rope.dimension_count": 4,
        "llama.rope.freq_base": math.nan,
        "llama.rope.scaling.type": "longrope",
        "tokenizer.ggml.merges": ["no such"],
        "tokenizer.ggml.token_type": [1],
    }.items():
        refused(f"a.gguf: key '{key}'", GENERATE, *changed_file({key: value}, {}), "--prompt", "a", "--do-sample")
    for key, value in (("model", "llama"), ("model", None), ("pre", "unheard-of")):
        refused("--token-ids", GENERATE, *changed_file({f"tokenizer.ggml.{key}": value}, {}), "--prompt", "a")
    for name, tensor in {
        "blk.1.attn_k.bias": None,
        "blk.1.ffn_up.weight": tensors["blk.1.ffn_down.weight"],
        "blk.2.attn_norm.weight": tensors["output_norm.weight"],
        "rope_freqs.weight": ("F32", [3], [1, 0, 1]),
    }.items():
        refused(f"a.gguf: tensor '{name}'", GENERATE, *changed_file({}, {name: tensor}), "--token-ids", 1)

    kind, shape, values = tensors["output_norm.weight"]
    damaged = changed_file({}, {"output_norm.weight": (kind, shape, [math.nan] * len(values))})
    refused("logits are NaN", GENERATE, *damaged, "--token-ids", 1, "--ranks", 2)

    model = changed_file({}, {})
    for flag, value in (("--quantize", "q8_0"), ("--dtype", "float32"), ("--logits", "a.gguf")):
        refused(flag, GENERATE, *model, "--token-ids", 1, flag, value)
    refused("is a GGUF file", FINETUNE, *model, "--text", "story.txt")
    refused("does not exist", GENERATE, "--model", "absent.gguf", "--token-ids", 1)
    Path("a.gguf").write_bytes(Path("a.gguf").read_bytes()[:-40])
    refused("is truncated", GENERATE, *model, "--token-ids", 1)


def wide_llama(draw):
    """A folder of one layer whose matrices have whole blocks of 32, and more than one tile of 128."""
    hidden, ffn = 160, 256
    sizes = {"hidden_size": hidden, "intermediate_size": ffn, "num_attention_heads": 5, "num_key_value_heads": 1}
    folder = changed("llama-f32-v4", **sizes, num_hidden_layers=1, attention_bias=False, mlp_bias=False)
    rows = {"self_attn.q": hidden, "self_attn.k": 32, "self_attn.v": 32, "self_attn.o": hidden}
    shapes = {f"{name}_proj": [count, hidden] for name, count in (rows | {"mlp.gate": ffn, "mlp.up": ffn}).items()}
    shapes |= {"mlp.down_proj": [hidden, ffn], "input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": [61, hidden], "lm_head": [61, hidden], "model.norm": [hidden]}
    values = {name: draw(math.prod(shape)) if len(shape) == 2 else [1] * hidden for name, shape in shapes.items()}
    write_tensors(folder / "model.safetensors", {f"{n}.weight": ("F32", s, values[n]) for n, s in shapes.items()})
    return folder


def check_blocks(kind, least, most):
    """Each block holds its least code, so quantising it loses nothing. Only the activations are rounded."""
    scale = 2.0 ** -(3 + most.bit_length())

    def draw(count):
        codes = random.choices(range(least + 1, most + 1), k=count)
        return [scale * (code if i % 32 != i // 32 % 32 else least) for i, code in enumerate(codes)]

    def block(values):
        codes = [round(value / scale) for value in values]
        if kind == "Q8_0":
            return struct.pack("<e32b", scale, *codes)
        return struct.pack("<e16B", scale, *(codes[i] + 8 + 16 * (codes[i + 16] + 8) for i in range(16)))

    folder = wide_llama(draw)
    keys, tensors = converted(folder)
    for name, (_, shape, values) in tensors.items():
        if len(shape) == 2:
            tensors[name] = (kind, shape, b"".join(block(values[i : i + 32]) for i in range(0, len(values), 32)))
    file = write_gguf(f"{kind}.gguf", keys, tensors)
    expected, _ = logits_of(folder)
    for ranks in (1, 3, 5):
        for model in ([file], [folder, "--quantize", kind.lower()]):
            result = check_logits(expected, 0.03, *model, "--ranks", ranks)
            check(f"the size of {model}", f"weights {Path(file).stat().st_size / 1e6:.1f} MB" in result.stderr, result)
    refused("--dtype", GENERATE, "--model", folder, "--token-ids", 1, "--quantize", kind.lower(), "--dtype", "float16")
    other = {"blk.0.ffn_down.weight": ("Q2_K", [160, 256], bytes(160 * 84))}
    for cause in ("Q2_K", "blk.0.ffn_down.weight"):
        refused(cause, GENERATE, "--model", write_gguf("other.gguf", keys, tensors | other), "--token-ids", 1)


def check_fp8_folder(folder, *layouts):
    """Replaces a folder's projections with random E4M3 codes: first decoded, and then with their scales."""
    sizes = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
    e4m3 = dict(enumerate(sizes)) | {128 + code: -size for code, size in enumerate(sizes)}
    plain = read_tensors(folder / "model.safetensors")
    stored = dict(plain)
    for name, (_, shape, _) in plain.items():
        if "_proj" in name and len(shape) == 2:
            tiles, length = [-(-extent // 128) for extent in shape], shape[1]
            codes = random.choices(list(e4m3), k=math.prod(shape))
            scales = [random.randint(4, 12) / 8192 for _ in range(math.prod(tiles))]
            values = [e4m3[c] * scales[i // length // 128 * tiles[1] + i % length // 128] for i, c in enumerate(codes)]
            plain[name] = ("F32", shape, values)
            stored |= {name: ("F8_E4M3", shape, codes), f"{name}_scale_inv": ("F32", tiles, scales)}
    write_tensors(folder / "model.safetensors", plain)
    expected, _ = logits_of(folder)
    write_tensors(folder / "model.safetensors", stored)
    config = json.loads((folder / "config.json").read_text())

    def with_config(**settings):
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]} | settings
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
        return folder

    for layout in layouts:
        check_logits(expected, 1e-4, with_config(), "--ranks", *layout)
    return with_config


def check_fp8():
    folder = wide_llama(lambda count: [random.gauss(0, 0.1) for _ in range(count)])
    with_config = check_fp8_folder(folder, [1], [2], [3])
    for key, value in (("quant_method", "gptq"), ("weight_block_size", [1, 32]), ("activation_scheme", "static")):
        refused(key, GENERATE, "--model", with_config(**{key: value}), "--token-ids", 1)
    refused("--quantize", GENERATE, "--model", with_config(), "--token-ids", 1, "--quantize", "q4_0")
    refused("quantization_config", FINETUNE, "--model", folder, "--batches", batches_of("llama-f32-v4"))


def check_deepseek():
    check_fp8_folder(changed("deepseek_v3-f32-v4"), [1], [4, "--ep", 2], [3, "--reproducible"])
    # Rows of whole blocks. Every token takes every expert, so that rounding cannot change its choice.
    folder = changed("deepseek_v3-bf16", hidden_size=64, moe_intermediate_size=32, num_experts_per_tok=12, topk_group=3)
    tensors = {}
    for name, (_, shape, _) in read_tensors(folder / "model.safetensors").items():
        wide = [{22: 64, 9: 32}.get(extent, extent) for extent in shape]
        tensors[name] = ("F32", wide, [random.gauss(len(wide) == 1, 0.1) for _ in range(math.prod(wide))])
    write_tensors(folder / "model.safetensors", tensors)
    expected, _ = logits_of(folder)
    result = check_logits(expected, 0.05, folder, "--quantize", "q8_0", "--ranks", 4, "--ep", 2)
    check("the matrices that are not quantised", "matrices keep their type" in result.stderr, result)
    one, six = (
        logits_of(folder, "--quantize", "q4_0", "--reproducible", "--ranks", *r)[0] for r in ([1], [6, "--ep", 2])
    )
    check("the same bits from quantised experts on any ranks", one == six != [])


def check_on_gpus():
    random.seed(1)
    check_blocks("Q8_0", -127, 127)
    check_blocks("Q4_0", -8, 7)


def check_on_cpu():
    check_models()
    check_text()
    check_refusals()
    check_on_gpus()
    check_fp8()
    check_deepseek()
    # No row of this model is whole blocks, so its fused and transposed matrices keep their type.
    prompt = commas(reference("gpt2-f32", "prompt"))
    arguments = [FIXTURES / "gpt2-f32", "--quantize", "q4_0", "--ranks", 2]
    check_logits(reference("gpt2-f32", "logits"), 1e-4, *arguments, prompt=prompt)


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
