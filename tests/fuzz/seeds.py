"""Writes small valid inputs for each fuzz target, and a dictionary of the words that the parsers know."""

from __future__ import annotations

import json
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/models/fixtures"


def compact(document: object) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def safetensors() -> Iterator[bytes]:
    for dtype, size in (("F32", 4), ("BF16", 2), ("F16", 2), ("F64", 8), ("I64", 8), ("U8", 1), ("F8_E4M3", 1)):
        shapes = {"a": ([2, 3], 0, 6), "b": ([], 6, 7), "c": ([0, 5], 7, 7)}
        entries = {
            n: {"dtype": dtype, "shape": s, "data_offsets": [a * size, b * size]} for n, (s, a, b) in shapes.items()
        }
        header = compact({"__metadata__": {"format": "pt"}, **entries})
        yield header + b"\0" + bytes(7 * size)
        yield struct.pack("<Q", len(header)) + header + bytes(7 * size)


def tokenizer() -> Iterator[bytes]:
    fixture = json.loads((FIXTURES / "tokenizers/cases.json").read_bytes())
    tokens = ["a", "b", "t", "e", "?", "\u0120", "\u00c3", "\u00a9", "\u00ed", "\u00f0", "ab", "aa", "\u0120ab"]
    model = {"vocab": {t: i for i, t in enumerate(tokens)}, "merges": [["a", "b"], "a a", ["\u0120", "ab"]]}
    base = {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}, "decoder": {"type": "ByteLevel"}}
    for index, case in enumerate(fixture["cases"]):
        patch = case["patch"]
        document = {**base, **patch, "model": {**patch.get("model", {}), **model}}
        yield compact(document) + b"\0aaa ab" + fixture["texts"][index % len(fixture["texts"])].encode()


def settings() -> Iterator[bytes]:
    for config in sorted(FIXTURES.glob("*/config.json")):
        files = [file for file in (config, config.with_name("generation_config.json")) if file.exists()]
        yield b"\0".join(compact(json.loads(file.read_bytes())) for file in files)


def gguf_value(value: object) -> bytes:
    """Its type, and then itself."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return struct.pack("<I4sQ", 9, items[0], len(items)) + b"".join(item[4:] for item in items)
    if isinstance(value, str):
        return struct.pack("<IQ", 8, len(value.encode())) + value.encode()
    if isinstance(value, bool):
        return struct.pack("<I?", 7, value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<Ii", 5, value)


def gguf_file(keys: dict[str, object], tensors: dict[str, tuple[int, list[int]]]) -> bytes:
    """Each tensor has a ggml type and extents, and at most 32 bytes."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(gguf_value(key)[4:] + gguf_value(value) for key, value in keys.items())
    for index, (name, (kind, extents)) in enumerate(tensors.items()):
        header += gguf_value(name)[4:] + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, 32 * index)
    return header + bytes(-len(header) % 32) + b"?" * 32 * len(tensors)


def gguf() -> Iterator[bytes]:
    yield gguf_file({"general.alignment": 32}, {"a": (2, [32, 1]), "b": (0, []), "c": (12, [256, 0])})
    yield gguf_file({"split.no": 0, "split.count": 2, "split.tensors.count": 1}, {"a": (1, [2])})
    words = {"tokens": ["a", "b", "ab", "<s>"], "token_type": [1, 1, 1, 3], "merges": ["a b"], "bos_token_id": 3}
    for pre in ("default", "llama-bpe", "qwen2"):
        given = {"model": "gpt2", "pre": pre, "add_eos_token": False, **words}
        yield gguf_file({f"tokenizer.ggml.{key}": value for key, value in given.items()}, {})
    sizes = {"block_count": 1, "embedding_length": 2, "feed_forward_length": 2, "context_length": 8}
    attention = {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 0.01}
    rope = {"rope.freq_base": 100.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}
    keys: dict[str, object] = {f"llama.{key}": value for key, value in {**sizes, **attention, **rope}.items()}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": [2, 3], "rope_freqs": [1], **{f"blk.0.{name}": [2, 2] for name in matrices}}
    shapes |= {name: [2] for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    keys |= {"general.architecture": "llama", "general.sampling.top_k": 5}
    yield gguf_file(keys, {f"{name}.weight": (0, shape) for name, shape in shapes.items()})


def main() -> None:
    folder = Path(sys.argv[1])
    for target in (safetensors, tokenizer, settings, gguf):
        (folder / target.__name__).mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(target()):
            (folder / target.__name__ / f"seed-{index}").write_bytes(seed)
    sources = [*ROOT.glob("examples/text/*"), ROOT / "examples/lm/settings.cpp", *ROOT.glob("include/typeshard/io/*")]
    names = {name for file in sources for name in re.findall(r'"(\w{2,})"', file.read_text(encoding="utf-8"))}
    words = ["null", "true", "false", "NaN", "-Infinity", "1e308", "9223372036854775807", "4294967296", "[]", "{}"]
    words += [spelling for name in sorted(names) for spelling in (name, f'"{name}":1,')]
    (folder / "dictionary").write_text("".join(json.dumps(word) + "\n" for word in words))


if __name__ == "__main__":
    main()
