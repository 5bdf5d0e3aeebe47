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


def main() -> None:
    folder = Path(sys.argv[1])
    for target in (safetensors, tokenizer, settings):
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
