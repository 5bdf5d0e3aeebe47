"""Times a tensor- and sequence-parallel SwiGLU block, forward and backward, in turn with DTensor's on gloo."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch_blas
from sides import Side, print_table, say

# By tokens, hidden and FFN size.
TARGETS = {(2, 1024, 4096): "2.5", (64, 256, 1024): "5", (1024, 1024, 4096): "1.08"}
SECONDS_PER_TURN = 0.05


def require_agreement(side: Side, got: list[float], expected: list[float]) -> None:
    for i, name in enumerate(("output", "input's gradient", "first weight's gradient", "second weight's gradient")):
        if not all(abs(got[k] - expected[k]) <= 1e-4 * expected[2 * i] for k in (2 * i, 2 * i + 1)):
            sys.exit(f"{side.name}: the {name} differs from DTensor's: {got} against {expected}")


def seconds_per_call(side: Side, calls: int) -> float:
    # The threads of the side before may spin for a while.
    time.sleep(0.01)
    side.tell(calls)
    return float(side.answer())


def milliseconds(sides: list[Side], sizes: tuple[int, ...], rounds: int) -> list[float]:
    """The first side's results are taken to be right."""
    for side in sides:
        side.tell(*sizes)
    results = [[float(word) for word in side.answer().split()] for side in sides]
    for side, result in zip(sides, results):
        require_agreement(side, result, results[0])
    calls = [1 + int(SECONDS_PER_TURN / seconds_per_call(side, 1)) for side in sides]
    turns = [[seconds_per_call(side, count) for side, count in zip(sides, calls)] for _ in range(rounds)]
    for side in sides:
        side.tell(0)
    return [1e3 * statistics.median(samples) for samples in zip(*turns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/swiglu.cpp, built")
    parser.add_argument("--rounds", type=int, default=11, help="default: 11")
    parser.add_argument("--tokens", type=int, nargs="+", choices=[sizes[0] for sizes in TARGETS], help="default: all")
    arguments = parser.parse_args()
    script = [sys.executable, "-s", Path(__file__).with_name("torch_sides.py"), "swiglu"]
    peers = [Side(f"DTensor with {name}", script, 2, 1, settings) for name, settings in torch_blas.choices().items()]
    sides = [*peers, Side("two ranks", [arguments.program, 2]), Side("two threads", [arguments.program, 1], threads=2)]
    rows, thread_rows = [], []
    with ExitStack() as stack:
        for side in sides:
            stack.enter_context(closing(side))
        versions, *_ = (side.answer() for side in peers)
        for sizes, target in TARGETS.items():
            if arguments.tokens and sizes[0] not in arguments.tokens:
                continue
            case = " \N{MULTIPLICATION SIGN} ".join(map(str, sizes))
            say(f"swiglu: {case}")
            *theirs, ranks, threads = milliseconds(sides, sizes, arguments.rounds)
            peer, rival = min(zip(theirs, (side.name for side in peers)))
            rows.append([f"{case}, against {rival}", f"{ranks:.2f}", f"{peer:.2f}", f"{peer / ranks:.2f}", target])
            name = f"{case}, one rank of two threads against two ranks"
            thread_rows.append([name, f"{threads:.2f}", f"{ranks:.2f}", f"{ranks / threads:.2f}", "0.91"])
    print_table(f"Peer: {versions}, on gloo.", ["typeshard, ms", "Other side, ms"], rows + thread_rows)


if __name__ == "__main__":
    main()
