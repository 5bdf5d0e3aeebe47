"""Downloads the benchmark's model, and writes its weights in llama.cpp's format, with no tokenizer."""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def stored_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """The bits of each bf16 tensor."""
    data = np.memmap(folder / "model.safetensors", mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16", name
            begin, end = entry["data_offsets"]
            yield name, data[start + begin : start + end].view(np.uint16).reshape(entry["shape"])


def convert(folder: Path, target: Path, element: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_dim)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in stored_tensors(folder):
        bits = stored
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbours together, where transformers turns i with i + head_dim / 2.
            bits = stored.reshape(-1, 2, head_dim // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        theirs = names.get_name(name, try_suffixes=(".weight",))
        if bits.ndim == 2 and element == "bf16":
            writer.add_tensor(theirs, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            values = (bits.astype(np.uint32) << 16).view(np.float32)
            writer.add_tensor(theirs, values.astype(np.float16) if bits.ndim == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(target)


def prepare(folder: Path) -> None:
    """Leaves Hugging Face's files in `folder`, with f16.gguf and bf16.gguf."""
    if not (folder / "model.safetensors").exists() or not (folder / "config.json").exists():
        snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"], local_dir=folder)
    for element in ("f16", "bf16"):
        if not (folder / f"{element}.gguf").exists():
            convert(folder, folder / f"{element}.gguf", element)


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
