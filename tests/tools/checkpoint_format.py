"""The checkpoint format, from its description in docs/checkpoints.md alone. As a program, writes the fixture."""

import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MASK = 2**64 - 1
MANIFEST = "typeshard-checkpoint.json"
FIXTURE = Path(__file__).parents[1] / "train" / "fixtures" / "version-1"
WORDS = {"I64": "Q", "F32": "I", "BF16": "H"}

Stored = tuple[str, list[int], bytes]


def checksum(elements: Iterable[int]) -> str:
    total = 0
    for index, bits in enumerate(elements):
        z = (bits + (index + 1) * 0x9E3779B97F4A7C15) & MASK
        z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
        z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
        total += z ^ (z >> 31)
    return f"{total & MASK:016x}"


def tensor_checksum(dtype: str, data: bytes) -> str:
    return checksum(word for (word,) in struct.iter_unpack("<" + WORDS[dtype], data))


def compact(value: dict[str, Any]) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def write_file(path: Path, tensors: dict[str, Stored]) -> dict[str, Any]:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    body = b""
    for name in sorted(tensors, key=lambda name: (-struct.calcsize(WORDS[tensors[name][0]]), name)):
        dtype, shape, data = tensors[name]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = compact(entries)
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    path.write_bytes(header + body)
    return {
        "file": path.name,
        "bytes": len(header + body),
        "header_bytes": len(header),
        "header": checksum(header),
        "tensors": {name: tensor_checksum(dtype, data) for name, (dtype, _, data) in tensors.items()},
    }


def floats(shape: list[int], values: list[float]) -> Stored:
    return "F32", shape, struct.pack(f"<{len(values)}f", *values)


def write_fixture() -> None:
    model = {
        "bias": ("BF16", [3], struct.pack("<3H", 0x3F80, 0xC000, 0x3F00)),
        "seen": ("I64", [2], struct.pack("<2q", -5, 2**40)),
        "weight": floats([3, 4], [i / 4 - 1 for i in range(12)]),
    }
    state = {"bias.master": floats([3], [1.001, -2.001, 0.5])}
    for name, shape, count, steps in (("bias", [3], 3, 6), ("weight", [3, 4], 12, 7)):
        state[f"{name}.step"] = ("I64", [], struct.pack("<q", steps))
        state[f"{name}.exp_avg"] = floats(shape, [(i - 4) / 8 for i in range(count)])
        state[f"{name}.exp_avg_sq"] = floats(shape, [(i + 1) / 16 for i in range(count)])

    FIXTURE.mkdir(parents=True, exist_ok=True)
    optimizer = write_file(FIXTURE / "checkpoint-1.optimiser.safetensors", state)
    manifest = {
        "version": 1,
        "generation": 1,
        "progress": {"step": 8, "key": "fedcba9876543210", "counters": {"row": -3}, "notes": {"data": 'café "1"\n'}},
        "model": write_file(FIXTURE / "checkpoint-1.model.safetensors", model),
        "optimiser": {**optimizer, "method": "AdamW", "steps": 7},
    }
    manifest["checksum"] = checksum(compact(manifest))
    (FIXTURE / MANIFEST).write_bytes(
        json.dumps(manifest, sort_keys=True, indent=1, ensure_ascii=False).encode() + b"\n"
    )


if __name__ == "__main__":
    write_fixture()
