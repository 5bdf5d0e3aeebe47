"""Times `linear` and its backward products on one core, in turn with OpenBLAS, oneDNN and PyTorch."""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from typing import Any

import torch
from sides import Side, print_table, say
from torch_blas import openblas_core

IN_FEATURES, OUT_FEATURES = 1024, 4096
PRODUCTS = {"y": "forward", "dx": "input's gradient", "dw": "weight's gradient"}
PEERS = ("OpenBLAS", "oneDNN", "PyTorch")


def scattered(rows: int, columns: int) -> Any:
    i, j = torch.arange(rows)[:, None], torch.arange(columns)
    return ((i * 7919 + j * 104729 + i * j) % 2003 - 1001).float() / 1001


class TorchSide:
    """One product, into a result that is already allocated."""

    def __init__(self, product: str, rows: int) -> None:
        self.x, self.w = scattered(rows, IN_FEATURES), scattered(OUT_FEATURES, IN_FEATURES)
        dy = scattered(rows, OUT_FEATURES)
        self.operands = {"y": (self.x, self.w.T), "dx": (dy, self.w), "dw": (dy.T, self.x)}[product]
        self.result = torch.mm(*self.operands)
        self.is_backward = product != "y"

    def call(self) -> float:
        if self.is_backward:
            torch.nn.functional.linear(self.x, self.w)
        start = time.perf_counter()
        torch.mm(*self.operands, out=self.result)
        return time.perf_counter() - start

    def turn(self, calls: int) -> float:
        for _ in range(calls if calls > 1 else 0):
            self.call()
        return statistics.median(self.call() for _ in range(calls))


def measure(program: Side, product: str, rows: int, rounds: int) -> dict[str, float]:
    """Each side's median milliseconds. Of a library's several routines, the fastest counts."""
    peer = TorchSide(product, rows)
    # The last-level cache takes several passes to settle on a side's weight, so short calls get long turns,
    # and as many calls before them that are not timed.
    calls = max(1, min(15, 240 // rows))
    turns = []
    for _ in range(rounds):
        program.tell(product, rows, calls)
        words = program.answer().split()
        ours = torch.tensor([float(word) for word in words[:4]])
        if not torch.allclose(ours, peer.result[-1, -4:], atol=1e-2):
            sys.exit("PyTorch's result differs from ours")
        names = [*words[4::2], "PyTorch"]
        turns.append([*map(float, words[5::2]), peer.turn(calls)])
    medians = [1e3 * statistics.median(samples) for samples in zip(*turns, strict=True)]
    return {name: min(ms for other, ms in zip(names, medians, strict=True) if other == name) for name in names}


def table_rows(product: str, rows: int, ms: dict[str, float]) -> list[list[str]]:
    def row(case: str, ours: float, name: str, theirs: float, target: str) -> list[str]:
        title = f"{PRODUCTS[product]}, {rows} row{'s' * (rows > 1)}{case}"
        return [title, f"{ours:.3g}", name, f"{theirs:.3g}", f"{theirs / ours:.2f}", target]

    best = min(PEERS, key=lambda name: ms[name])
    result = [row("", ms["typeshard"], best, ms[best], "1.5" if 2 <= rows <= 8 else "0.97")]
    if rows == 2 and product == "y":
        result.append(row(", against the cache", ms["typeshard"], "reading the weight", ms["read"], ""))
    if rows == 1024:
        result.append(row(", against the peak", ms["typeshard"], "FMAs alone", ms["peak"], "0.88"))
        if "bf16" in ms:
            result.append(row(", bf16 weight", ms["bf16"], "FMAs alone", ms["peak"], "0.88"))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/linear.cpp, built")
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 256, 1024], help="default: 1 to 1024"
    )
    parser.add_argument("--products", nargs="+", choices=PRODUCTS, default=list(PRODUCTS), help="default: all")
    parser.add_argument("--rounds", type=int, default=15, help="default: 15")
    arguments = parser.parse_args()
    if min(*arguments.rows, arguments.rounds) < 1 or max(arguments.rows) > 65536:
        parser.error("rows must be from 1 to 65536, and rounds at least 1")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    program = Side("typeshard", [arguments.program], environment=openblas_core())
    try:
        versions = f"{program.answer()}; PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()})."
        table = []
        for product in arguments.products:
            for rows in arguments.rows:
                say(f"{PRODUCTS[product]}, {rows} rows")
                table += table_rows(product, rows, measure(program, product, rows, arguments.rounds))
    finally:
        program.close()
    print_table(f"With {versions}", ["typeshard, ms", "Best peer", "Its ms"], table)


if __name__ == "__main__":
    main()
