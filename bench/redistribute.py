"""Times four collectives on two ranks, in turn with Open MPI's and with DTensor's on gloo."""

from __future__ import annotations

import argparse
import statistics
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from sides import Side, print_table, say

COLLECTIVES = ("all-gather", "all-to-all", "all-reduce", "reduce-scatter")
SIZES = {
    "4K": ("4 KiB", 4 << 10),
    "odd": ("100,048 bytes", 100_048),
    "1M": ("1 MiB", 1 << 20),
    "64M": ("64 MiB", 64 << 20),
}
SECONDS_PER_TURN = 0.02


class Microseconds(NamedTuple):
    mpi: float
    processes: float
    threads: float
    dtensor: float


def ask(side: Side, *words: object) -> list[float]:
    side.tell(*words)
    return [float(word) for word in side.answer().split()]


def measure(ours: Side, dtensor: Side, name: str, size: int, rounds: int) -> Microseconds:
    for side in (ours, dtensor):
        side.tell(name, size)
        side.answer()
    calls = 1 + int(SECONDS_PER_TURN / ask(dtensor, 1)[0])
    turns = [ask(ours, 1) + ask(dtensor, calls) for _ in range(rounds)]
    for side in (ours, dtensor):
        side.tell(0)
    return Microseconds(*(1e6 * statistics.median(samples) for samples in zip(*turns)))


def row(case: str, ours: float, peer: float, target: str) -> list[str]:
    times = [f"{time:,.{2 if time < 100 else 0}f}" for time in (ours, peer)]
    return [case, *times, f"{peer / ours:.2f}", target]


def rows_of(results: dict[str, Microseconds]) -> list[list[str]]:
    mean = Microseconds(*map(statistics.geometric_mean, zip(*results.values())))
    return [
        *(row(f"{case}, against Open MPI", t.threads, t.mpi, "1.2") for case, t in results.items()),
        row("geometric mean, against Open MPI", mean.threads, mean.mpi, "3"),
        *(
            row(f"{case}, against DTensor", t.threads, t.dtensor, "500" if case.startswith("4 KiB") else "10")
            for case, t in results.items()
        ),
        *(row(f"{case} on processes, against Open MPI", t.processes, t.mpi, "1.2") for case, t in results.items()),
        row("geometric mean on processes, against Open MPI", mean.processes, mean.mpi, ""),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="default: 11")
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES), help="default: all")
    parser.add_argument("--command", nargs=argparse.REMAINDER, required=True, help="runs redistribute.cpp on 2 ranks")
    arguments = parser.parse_args()
    script = Path(__file__).with_name("torch_calls.py")
    with (
        closing(Side("DTensor", [sys.executable, "-s", script], processes=2)) as dtensor,
        closing(Side("typeshard and Open MPI", arguments.command)) as ours,
    ):
        versions = f"Peers: {ours.answer()}; DTensor of {dtensor.answer()}, on gloo."
        results = {}
        for label, size in (SIZES[chosen] for chosen in arguments.sizes):
            for name in COLLECTIVES:
                say(f"redistribute: {label} {name}")
                results[f"{label} {name}"] = measure(ours, dtensor, name, size, arguments.rounds)
        ours.tell("end")
        ours.processes[0].wait()
    print_table(versions, ["typeshard, \N{MICRO SIGN}s", "Peer, \N{MICRO SIGN}s"], rows_of(results))


if __name__ == "__main__":
    main()
