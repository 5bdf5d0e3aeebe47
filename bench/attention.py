"""Times masked attention in turn with PyTorch's, and MiniLM in turn with PyTorch and ONNX Runtime, on two threads."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
import torch_blas
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import save_file
from sides import Side, print_table, say

SECONDS_PER_TURN = 0.1


def lengths(count: int, least: int, most: int) -> Any:
    """Short ones are the more common, as in text."""
    return (least * (most / least) ** torch.rand(count)).long()


def attention_cases() -> dict[str, dict[str, Any]]:
    def case(batch: int, tokens: int, causal: bool, window: int = -1, **lists: Any) -> dict[str, Any]:
        tensors = {name: torch.randn(batch, tokens, 8, 64) for name in "qkv"}
        return {**tensors, "causal_and_window": torch.tensor([causal, window]), **lists}

    positions = torch.cat([torch.arange(length) for length in lengths(64, 32, 1024)])[None, :4096]
    return {
        "16 sequences of 32 to 512 tokens, padded": case(16, 512, False, lengths=lengths(16, 32, 512)),
        "documents of 32 to 1024 tokens, packed into 4096": case(1, 4096, True, position_ids=positions),
        "4096 tokens, with a window of 512": case(1, 4096, True, 511),
    }


def milliseconds(sides: list[Side], kind: str, case: dict[str, Any], rounds: int) -> list[float]:
    def seconds(side: Side, calls: int) -> float:
        # The threads of the side before may spin for a while.
        time.sleep(0.05)
        side.tell(calls)
        return float(side.answer())

    with tempfile.TemporaryDirectory() as folder:
        save_file(case, Path(folder) / "case")
        for side in sides:
            side.tell(kind, Path(folder) / "case")
        results = [float(side.answer()) for side in sides]
    if max(results) > min(results) * (1 + 1e-4):
        sys.exit(f"the sides' results differ: {results}")
    calls = [1 + int(SECONDS_PER_TURN / seconds(side, 1)) for side in sides]
    turns = [[seconds(side, count) for side, count in zip(sides, calls)] for _ in range(rounds)]
    for side in sides:
        side.tell(0)
    return [1e3 * statistics.median(samples) for samples in zip(*turns)]


def row(name: str, sides: list[Side], times: list[float], target: str) -> list[str]:
    ours, *theirs = times
    whole, pieces = (min(t for side, t in zip(sides[1:], theirs) if side.name == way) for way in ("whole", "pieces"))
    return [name, f"{ours:.1f}", f"{whole:.1f}", f"{pieces:.1f}", f"{min(theirs) / ours:.2f}", target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/attention.cpp, built")
    parser.add_argument("onnx", help="a folder in which pip has installed onnxruntime for python3")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    folder = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["config.json", "model.safetensors"]
    )
    graph = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    script = Path(__file__).with_name("attention_sides.py")
    sides, runtimes = [Side("typeshard", [arguments.program, folder], threads=2)], []
    for way in ("whole", "pieces"):
        for settings in torch_blas.choices().values():
            sides.append(Side(way, [sys.executable, "-s", script, way, folder], 1, 2, settings))
        runtimes.append(Side(way, ["python3", script, way, graph], 1, 2, {"PYTHONPATH": arguments.onnx}))
    rows = []
    with ExitStack() as stack:
        for side in sides + runtimes:
            stack.enter_context(closing(side))
        for name, case in attention_cases().items():
            say(f"attention: {name}")
            for kind, passes in (("forward", "forward"), ("backward", "forward and backward")):
                rows.append(row(f"{name}, {passes}", sides, milliseconds(sides, kind, case, arguments.rounds), "2"))
        sizes = lengths(32, 6, 128)
        case = {"lengths": sizes, "ids": torch.randint(1000, 30000, (int(sizes.sum()),))}
        times = milliseconds(sides + runtimes, "sentences", case, arguments.rounds)
        rows.append(row("MiniLM on 32 sentences of 6 to 128 tokens", sides + runtimes, times, "1.5"))
    runtime = next(Path(arguments.onnx).glob("onnxruntime-*.dist-info")).stem.split("-")[1]
    title = (
        f"Peers: PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()}), and ONNX Runtime {runtime}."
    )
    print_table(title, ["typeshard, ms", "Peer in one call, ms", "Peer in pieces, ms"], rows)


if __name__ == "__main__":
    main()
