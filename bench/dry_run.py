"""Holds dry_run's estimate of a step against finetune's measured time, on one core and on two.

usage: dry_run.py RATES DRY_RUN FINETUNE, where RATES is the program built from dry_run.cpp
"""

import itertools
import json
import math
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HIDDEN, FFN, LAYERS, HEADS, KV_HEADS, VOCABULARY = 512, 1408, 4, 8, 4, 4096
STEPS, ROWS, LENGTH = 8, 4, 129
LAYOUTS = (
    "",
    "--recompute",
    "--dp 2",
    "--dp 2 --fsdp",
    "--tp 2",
    "--cp 2",
    "--pp 2 --micro-batches 4",
    "--pp 2 --micro-batches 4 --virtual-stages 2",
)


def write_tensors(file: Path, dtype: str, shapes: dict[str, list[int]], pattern: bytes) -> None:
    """The tensors' bytes repeat `pattern`."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * int(dtype[1:]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + (pattern * (end // len(pattern) + 1))[:end])


def write_model(folder: Path) -> None:
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(config))
    keys = HIDDEN // HEADS * KV_HEADS
    layer = {
        "input_layernorm": [HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [keys, HIDDEN],
        "self_attn.v_proj": [keys, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "mlp.gate_proj": [FFN, HIDDEN],
        "mlp.up_proj": [FFN, HIDDEN],
        "mlp.down_proj": [HIDDEN, FFN],
    }
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {f"{name}.weight": [VOCABULARY, HIDDEN] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm.weight"] = [HIDDEN]
    draw = random.Random(1)
    values = b"".join(struct.pack("<f", draw.gauss(0, 0.05)) for _ in range(100_003))
    write_tensors(folder / "model.safetensors", "F32", shapes, values)
    ids = b"".join(struct.pack("<q", draw.randrange(VOCABULARY)) for _ in range(10_007))
    write_tensors(folder / "batches", "I64", {"input_ids": [STEPS, ROWS, LENGTH]}, ids)


def measured_seconds(words: list[str]) -> float:
    """The median time between the lines that report steps, from the second step on."""
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        times = [time.monotonic() for _ in process.stdout]
    if process.returncode != 0:
        raise SystemExit(f"failed: {' '.join(words)}")
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def estimated_seconds(words: list[str]) -> float:
    found = re.search(r"Estimated step time +([\d.]+) (\w+)", subprocess.check_output(words, text=True))
    assert found is not None
    return float(found[1]) * {"us": 1e-6, "ms": 1e-3, "s": 1}[found[2]]


def main() -> None:
    measure_rates, dry_run, finetune = sys.argv[1:]
    rates = subprocess.check_output([measure_rates], text=True).splitlines()
    print(f"One core: {rates[0]}\nTwo cores: {rates[1]}\n")
    print("| Layout | Estimated ms | Measured ms | Error |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        for layout in LAYOUTS:
            flags = ["--model", folder, "--device", "cpu", *layout.split()]
            stated = rates[1 if "2" in flags else 0].split()
            guess = estimated_seconds([dry_run, *flags, "--batch", str(ROWS), "--sequence", str(LENGTH), *stated])
            real = measured_seconds([finetune, *flags, "--batches", f"{folder}/batches"])
            name = f"`{layout}`" if layout else "one rank"
            print(f"| {name} | {guess * 1e3:.0f} | {real * 1e3:.0f} | {guess / real - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
