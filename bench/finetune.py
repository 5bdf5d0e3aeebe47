"""Times a step of examples/finetune.cpp on a model of SmolLM2-135M's shape, in turn with PyTorch's.

Every layout of each side first runs two steps alone. The fastest of each then take turns.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch_blas
from random_llama import Job, Training, start_finetune
from sides import print_table, say

# The method, and the processes.
PEERS = {"PyTorch on two threads": ("plain", 1), "FSDP2": ("fsdp", 2), "DTensor TP": ("tp", 2)}
LAYOUTS = {"TP 2": "--tp 2", "FSDP 2": "--dp 2 --fsdp"}


class Trial(NamedTuple):
    seconds: float
    mib: float
    side: Training


class Contest:
    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.losses: dict[int, float] = {}

    def step(self, side: Training, number: int) -> float:
        seconds, loss = side.step()
        expected = self.losses.setdefault(number, loss)
        if not abs(loss - expected) <= 1e-4 * expected:
            sys.exit(f"{side.name}: the loss of step {number} is {loss}, where PyTorch's is {expected}")
        say(f"finetune: {side.name}, step {number}: {seconds:.2f} s, {side.peak_mib():.0f} MiB, loss {loss}")
        return seconds

    def enter(self, side: Training, trials: list[Trial]) -> None:
        """Only the fastest of `trials` stays in memory."""
        self.stack.enter_context(closing(side))
        self.step(side, 1)
        trials.append(Trial(self.step(side, 2), side.peak_mib(), side))
        trials.sort(key=lambda trial: trial.seconds)
        for trial in trials[1:]:
            trial.side.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="examples/finetune.cpp, built")
    parser.add_argument("--layers", type=int, default=Job.layers, help=f"default: {Job.layers}")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    arguments = parser.parse_args()
    peers: list[Trial] = []
    ranks: list[Trial] = []
    threads: list[Trial] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        Job(layers=arguments.layers).write(folder, arguments.rounds + 3)
        contest = Contest(stack)
        script = [sys.executable, "-s", Path(__file__).with_name("torch_sides.py")]
        blas = torch_blas.fastest()
        for name, (method, processes) in PEERS.items():
            side = Training(name, [*script, method, folder], processes, 2 // processes, torch_blas.choices()[blas])
            stack.enter_context(closing(side))
            versions = side.answer()
            contest.enter(side, peers)
        for name, flags in LAYOUTS.items():
            contest.enter(start_finetune(name, arguments.program, folder, flags), ranks)
        contest.enter(start_finetune("one rank of two threads", arguments.program, folder, "", threads=2), threads)

        finalists = [trials[0].side for trials in (peers, ranks, threads)]
        turns = [[contest.step(side, 3 + i) for side in finalists] for i in range(arguments.rounds)]
        peer, ours, threaded = (statistics.median(samples) for samples in zip(*turns))
        mib = finalists[1].peak_mib()
    leanest = min(peers, key=lambda trial: trial.mib)
    name = ranks[0].side.name

    def row(case: str, own: float, other: float, target: str, digits: int = 2) -> list[str]:
        return [case, f"{own:.{digits}f}", f"{other:.{digits}f}", f"{other / own:.2f}", target]

    rows = [
        row(f"seconds: {name} against {peers[0].side.name}, the fastest peer", ours, peer, "1.3"),
        row(f"peak MiB: {name} against {leanest.side.name}, the smallest peer", mib, leanest.mib, "1.25", 0),
        row(f"seconds: one rank of two threads against {name}", threaded, ours, "0.91"),
    ]
    for trial in (*peers[1:], *ranks[1:]):
        rows.append(
            row(f"seconds of a single step: {name} against {trial.side.name}", ranks[0].seconds, trial.seconds, "")
        )
    print_table(f"Peers: {versions}, with {blas}.", ["typeshard", "Other side"], rows)


if __name__ == "__main__":
    main()
