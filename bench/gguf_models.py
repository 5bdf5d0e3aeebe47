"""Makes the models of generate.py and accuracy.py as GGUF files with no tokenizer, and has llama.cpp quantise them."""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from generate_sides import MODELS, RECIPES
from huggingface_hub import snapshot_download
from random_llama import Job
from sides import say

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Tensors = Iterable[tuple[str, Any]]


def write(target: Path, shape: Job, tensors: Iterable[tuple[str, Any, Any]]) -> None:
    """Each tensor has its GGUF name, its data, and a type unless that is the data's own."""
    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    # SmolLM2's.
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(100000)
    writer.add_rope_dimension_count(shape.hidden // shape.heads)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(target)


def write_16_bit(target: Path, shape: Job, tensors: Tensors, element: str) -> None:
    """The matrices become `element`, which is f16 or bf16. The tensors are named as in transformers."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    half = shape.hidden // shape.heads // 2

    def converted(name: str, values: Any) -> tuple[str, Any, Any]:
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbours together, where transformers turns i with i + head_dim / 2.
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        theirs = names.get_name(name, try_suffixes=(".weight",))
        if values.ndim == 2 and element == "bf16":
            return theirs, (values.view(np.uint32) >> 16).astype(np.uint16), gguf.GGMLQuantizationType.BF16
        return theirs, values.astype(np.float16) if values.ndim == 2 else values, None

    write(target, shape, (converted(name, values) for name, values in tensors))


def stored_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each bf16 tensor, in fp32."""
    data = np.memmap(folder / "model.safetensors", mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16", name
            begin, end = entry["data_offsets"]
            bits = data[start + begin : start + end].view(np.uint16).reshape(entry["shape"])
            yield name, (bits.astype(np.uint32) << 16).view(np.float32)


def random_tensors(shape: Job) -> Iterator[tuple[str, Any]]:
    generator = np.random.default_rng(0)
    stock = 0.02 * generator.standard_normal(1 << 22, np.float32)
    for name, extents in shape.shapes().items():
        if len(extents) == 1:
            yield name, np.ones(extents, np.float32)
        else:
            # Each row is a random stretch of the stock, which is far quicker than drawing every value.
            stretches = np.lib.stride_tricks.sliding_window_view(stock, extents[1])
            yield name, stretches[generator.integers(len(stretches), size=extents[0])]


def quantize(peer: Path, source: Path, target: Path, recipe: str, overrides: Iterable[tuple[str, str]] = ()) -> None:
    """An override is a pattern of tensors' names, and their type."""
    unfinished = target.with_suffix(".part")
    command = [peer, "quantize", source, unfinished, gguf.LlamaFileType[f"MOSTLY_{recipe}"].value]
    for pattern, kind in overrides:
        command += [pattern, gguf.GGMLQuantizationType[kind].value]
    subprocess.run([str(word) for word in command], check=True)
    unfinished.rename(target)


def prepare(peer: Path, folder: Path, kind: str) -> Path:
    """Makes KIND.gguf in a folder that is named after one of MODELS, unless it is there."""
    target, shape = folder / f"{kind}.gguf", MODELS[folder.name]
    is_real = folder.name == "smollm2"
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    if is_real and not all((folder / name).exists() for name in files):
        snapshot_download(SMOLLM2, allow_patterns=files, local_dir=folder)
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        say(f"making {target}")
        if kind in RECIPES:
            quantize(peer, prepare(peer, folder, "bf16"), target, kind)
        else:
            write_16_bit(target, shape, stored_tensors(folder) if is_real else random_tensors(shape), kind)
    return target


def main() -> None:
    peer, cache = map(Path, sys.argv[1:])
    for kind in ("f16", "bf16"):
        prepare(peer, cache / "smollm2", kind)
    for model in MODELS:
        for recipe in RECIPES:
            prepare(peer, cache / model, recipe)


if __name__ == "__main__":
    main()
