"""Checks the types in which generate holds weights, activations and its cache, on the CPU and on GPUs.

usage: precision_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import re
import statistics
import struct
import subprocess
import sys
from pathlib import Path

from programs_test import (
    DEVICE,
    ENVIRONMENT,
    FIXTURES,
    GENERATE,
    changed,
    check,
    command,
    commas,
    gap,
    read_tensors,
    reference,
    run,
    run_checks,
    write_tensors,
)

DEEPSEEK = "deepseek_v3-bf16"
NARROW = ("gpt2-f16-v4", "llama-bf16", "qwen2-f16", "qwen3-bf16", DEEPSEEK)
# Of the largest logit. transformers' own bf16 logits of these models are up to 0.024 from its fp32 ones.
TOLERANCE = {"f16": 4e-3, "bf16": 3e-2}
PRODUCT = re.compile(
    r"\[cublasLtMatmul\].*?Adesc=\[type=R_(\w+) rows=(\d+) cols=(\d+).*?Bdesc=\[type=R_(\w+) rows=(\d+) cols=(\d+)"
    r".*?computeType=COMPUTE_(\w+)"
)


def logits_of(folder, prompt, *flags):
    """The result, and each token's logits."""
    file = Path("logits.safetensors")
    file.unlink(missing_ok=True)
    result = run(GENERATE, "--model", folder, "--token-ids", commas(prompt), "--logits", file, *flags)
    _, (rows, length), values = read_tensors(file)["logits"] if file.exists() else ("", (0, 0), [])
    return result, [values[row * length : (row + 1) * length] for row in range(rows)]


def errors(model, rows):
    """Each token's distance from the reference, as a share of the largest logit."""
    expected = reference(model, "logits")
    if sum(map(len, rows)) != len(expected):
        return [1]
    return [gap(row, expected[i * len(row) :][: len(row)]) / max(map(abs, expected)) for i, row in enumerate(rows)]


def widened(tensor):
    kind, shape, values = tensor
    if kind == "BF16":
        values = [struct.unpack("<f", struct.pack("<I", bits << 16))[0] for bits in values]
    return "F32", shape, values


def edited(model, edit, **settings):
    """A copy of the model in one file, with `edit(name, tensor)` in place of each tensor."""
    folder = changed(model, **settings)
    tensors = {}
    for file in list(folder.glob("model*")):
        tensors |= read_tensors(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    write_tensors(folder / "model.safetensors", {name: edit(name, tensor) for name, tensor in tensors.items()})
    return folder


def layers_of(model):
    config = json.loads((FIXTURES / model / "config.json").read_text())
    return config.get("n_layer", config.get("num_hidden_layers"))


def megabytes(kind, result):
    found = re.search(rf"{kind} (\S+) MB", result.stderr)
    return float(found[1]) if found else -1


def check_mixed_types():
    """Each of these holds the fixture's values, so its results are the fixture's."""
    for model, pattern in (
        (DEEPSEEK, r"gate\.weight|norm"),
        ("qwen3-bf16", r"layers\.1\.mlp\.up|lm_head"),
        ("gpt2-f16-v4", r"ln_|wpe|h\.0\.attn\.c_proj\.bias"),
    ):
        folder = edited(model, lambda name, tensor, p=pattern: widened(tensor) if re.search(p, name) else tensor)
        result, rows = logits_of(folder, reference(model, "prompt"), "--ranks", 2, "--max-tokens", 1)
        limit = TOLERANCE["bf16" if "bf16" in model else "f16"] if DEVICE else 1e-4
        check(f"{model} with {pattern} in fp32", statistics.median(errors(model, rows)) <= limit, result)

    # A router that bf16 cannot hold is not rounded: the logits are those of the model in fp32.
    def finer(name, tensor):
        if not name.endswith("gate.weight"):
            return tensor
        kind, shape, values = widened(tensor)
        return kind, shape, [value * 1.003 for value in values]

    folder = edited(DEEPSEEK, finer)
    if not DEVICE:
        kept, wide = (logits_of(folder, [1, 2, 3], "--dtype", dtype)[1] for dtype in ("auto", "float32"))
        check("an fp32 router keeps its values", len(kept) == 3 and gap(kept[-1], wide[-1]) <= 1e-4)


def check_memory_of_mixed_types():
    """The two tables are 2.2 MB each in bf16, and all else is 0.1 MB."""
    rows = 50_000
    for wide, expected in (("nothing", 4.5), ("gate.weight", 4.5), ("1.self_attn.o_proj", 4.5), ("lm_head", 6.7)):

        def edit(name, tensor, wide=wide):
            if name in ("lm_head.weight", "model.embed_tokens.weight"):
                return "F32" if wide in name else "BF16", [rows, 22], [0] * (rows * 22)
            return widened(tensor) if wide in name else tensor

        folder = edited(DEEPSEEK, edit, vocab_size=rows)
        result = run(GENERATE, "--model", folder, "--token-ids", 1, "--max-tokens", 0)
        held = abs(megabytes("weights", result) - expected) < 0.15 and megabytes("tensors", result) < expected + 1
        check(f"the memory with {wide} in fp32", held, result)


def check_dtype():
    model = "llama-f32-v4"
    for dtype, least, most in (("float32", 0, 1e-4), ("float16", 1e-4, 4e-3), ("bfloat16", 1e-3, 3e-2)):
        result, rows = logits_of(FIXTURES / model, reference(model, "prompt"), "--dtype", dtype, "--max-tokens", 1)
        check(f"--dtype {dtype}", least <= max(errors(model, rows)) <= most, result)


def check_narrow_results(model, ranks):
    prompt = reference(model, "prompt")
    limit = TOLERANCE["bf16" if "bf16" in model else "f16"]
    result, rows = logits_of(FIXTURES / model, prompt, "--ranks", ranks, "--max-tokens", 8)
    # In bf16 a close choice of experts can go the other way: it does for 6 of these 19 tokens in transformers.
    outliers = 4 if model == DEEPSEEK else 0
    check(f"16-bit logits of {model}", sum(error > limit for error in errors(model, rows)) <= outliers, result)
    steps = run(GENERATE, "--model", FIXTURES / model, "--token-ids", commas(prompt), "--ranks", 2, "--max-tokens", 2)
    check(f"collectives of {model}", f" {2 * layers_of(model) + 2} collectives a step" in steps.stderr, steps)
    values = [value for row in rows for value in row]
    is_narrow = [struct.unpack("<I", struct.pack("<f", value))[0] % 2**13 == 0 for value in values]
    check(f"the logits of {model} are not rounded to 16 bits", sum(is_narrow) < len(values) / 10)

    # Each decoded token is the likeliest in fp32, or within the tolerance of that.
    tokens = [int(token) for token in re.findall(r"\d+", result.stdout)]
    exact = logits_of(FIXTURES / model, prompt + tokens[:-1], "--dtype", "float32", "--max-tokens", 0)[1]
    misses = [max(row) - row[token] > 2 * limit * max(row) for row, token in zip(exact[len(prompt) - 1 :], tokens)]
    check(f"16-bit tokens of {model}", len(misses) == 8 and sum(misses) <= outliers / 4, result)


def products_of(model, new_tokens):
    """From cuBLASLt's own log. The prompt has too many tokens for the kernel that reads 16-bit weights as they are."""
    given = ["--token-ids", commas(reference(model, "prompt")), "--max-tokens", new_tokens, "--logits", "logits"]
    words = command(GENERATE, "--model", FIXTURES / model, *given)
    environment = ENVIRONMENT | {"CUBLASLT_LOG_LEVEL": "2"}
    log = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=200, check=False).stdout
    return [(a, b, sums, {(int(m), int(n)), (int(k), int(j))}) for a, m, n, b, k, j, sums in PRODUCT.findall(log)]


def check_products(model):
    config = json.loads((FIXTURES / model / "config.json").read_text())
    layers = layers_of(model)
    # A widened weight would reach cuBLASLt in fp32. Only routers are held so.
    router = (config.get("hidden_size"), config.get("n_routed_experts"))
    products = [product for product in products_of(model, 2) if router not in product[3]]
    narrow = "16BF" if "bf16" in model else "16F"
    check(f"the products of {model}", {product[:3] for product in products} == {(narrow, narrow, "32F")})
    check(f"the products of {model} reach cuBLASLt", len(products) >= 2 * 4 * layers)
    if model == DEEPSEEK:
        # Two for each layer and pass, and not for each head too.
        by_head = (config["kv_lora_rank"], config["qk_nope_head_dim"] + config["v_head_dim"])
        check("DeepSeek's heads in one call", sum(by_head in product[3] for product in products) == 2 * 2 * layers)


def check_cache(model):
    """Every token ends the text, so there is no step. The cache is then nearly all of the measured peak."""
    vocabulary = json.loads((FIXTURES / model / "config.json").read_text())["vocab_size"]
    folder = changed(model, max_position_embeddings=10**5)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(vocabulary))}))
    given = ["--model", folder, "--token-ids", 1, "--max-tokens", 30_000, "--dtype"]
    narrow, wide = (run(GENERATE, *given, dtype) for dtype in ("auto", "float32"))
    for kind in ("cache", "tensors"):
        check(f"half the {kind} in {model}", 0.45 < megabytes(kind, narrow) / megabytes(kind, wide) < 0.55, narrow)


def check_overflow():
    """The first token that the model makes, and no other, has an embedding that overflows f16 in the first MLP."""
    model = "qwen2-f16"
    prompt = reference(model, "prompt")
    hidden = 36

    def with_outlier(token):
        def edit(name, tensor):
            kind, shape, values = tensor
            if name == "model.embed_tokens.weight":
                values = [0 if i % hidden == 0 else value for i, value in enumerate(values)]
                values[token * hidden] = 50
            if name == "model.layers.0.self_attn.o_proj.weight":
                values = [0] * hidden + values[hidden:]
            if name == "model.layers.0.post_attention_layernorm.weight":
                values = [2000, *values[1:]]
            return kind, shape, values

        return edited(model, edit)

    unused = next(token for token in range(1, 99) if token not in prompt)
    first = int(logits_of(with_outlier(unused), prompt, "--max-tokens", 1)[0].stdout or 0)
    folder = with_outlier(first)
    for label, ids, extra in (("a step", prompt, 4), ("the prompt", [*prompt, first, 5], 2)):
        (narrow, rows), (wide, exact) = (
            logits_of(folder, ids, "--ranks", 2, "--max-tokens", extra, "--dtype", d) for d in ("auto", "float32")
        )
        same = narrow.stdout == wide.stdout != "" and gap(rows[-1], exact[-1]) <= 0.05
        check(f"an overflow in {label}", same and "overflow float16" in narrow.stderr, narrow)

    def huge(name, tensor):
        kind, shape, values = widened(tensor)
        return kind, shape, [300 * value if "0.mlp" in name else value for value in values]

    # Here the NaN goes through routers first.
    given = ["--model", edited(DEEPSEEK, huge), "--token-ids", "1,2,3", "--ranks", 2, "--ep", 2, "--max-tokens", 3]
    narrow, wide = (run(GENERATE, *given, "--dtype", dtype) for dtype in ("float16", "float32"))
    check("an overflow before experts", narrow.stdout == wide.stdout != "" and "overflow" in narrow.stderr, narrow)


def check_on_cpu():
    for each in (check_mixed_types, check_memory_of_mixed_types, check_dtype):
        each()


def check_on_gpus():
    for model, ranks in zip(NARROW, (1, 4, 3, 2, 2), strict=True):
        check_narrow_results(model, ranks)
        check_products(model)
    for model in ("qwen2-f16", DEEPSEEK):
        check_cache(model)
    for each in (check_mixed_types, check_dtype, check_overflow):
        each()


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
