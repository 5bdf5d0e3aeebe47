"""Measures how the time and the memory of examples/finetune.cpp grow with its work, and over a long run."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from random_llama import Job, Training, start_finetune
from sides import print_table, say

# The heads split evenly, so that FLOPs measure the busier rank's work, and the layers have nearly all of it.
USUAL = Job(layers=2, hidden=512, heads=8, kv_heads=2, vocabulary=512)
LARGER = {
    "sequences": replace(USUAL, rows=10 * USUAL.rows),
    "tokens in a sequence": replace(USUAL, tokens=10 * USUAL.tokens),
    "layers": replace(USUAL, layers=10 * USUAL.layers),
    "FFN size and vocabulary": replace(USUAL, ffn=10 * USUAL.ffn, vocabulary=10 * USUAL.vocabulary),
}
TINY = Job(layers=2, hidden=32, ffn=64, heads=2, kv_heads=2, vocabulary=128, rows=2, tokens=8)


@contextmanager
def training(program: str, job: Job, steps: int, flags: str) -> Iterator[Training]:
    """Has taken its first step, which also loads the model."""
    with tempfile.TemporaryDirectory() as folder:
        job.write(Path(folder), steps + 2)
        with closing(start_finetune(f"finetune {flags}", program, Path(folder), flags)) as side:
            side.step()
            yield side


def growth_rows(program: str, name: str, job: Job, rounds: int) -> list[list[str]]:
    say(f"scaling: ten times the {name}")
    with training(program, USUAL, 3 * rounds, "--tp 2") as small, training(program, job, rounds, "--tp 2") as large:
        turns = [([small.step()[0] for _ in range(3)][1:], large.step()[0]) for _ in range(rounds)]
        seconds = statistics.median(s for turn in turns for s in turn[0]), statistics.median(turn[1] for turn in turns)
        mib = small.peak_mib(), large.peak_mib()
    work = job.flops() / USUAL.flops()
    # Attention's work grows with the square of the tokens, but its memory may not.
    measures = (("seconds", seconds, work, 3), ("peak MiB", mib, min(work, 10), 0))
    return [
        [f"{name}: {unit}", f"{a:.{digits}f}", f"{b:.{digits}f}", f"{limit:.2f}", f"{limit * a / b:.2f}", "1"]
        for unit, (a, b), limit, digits in measures
    ]


def long_run_row(program: str, flags: str) -> list[str]:
    say(f"scaling: 10,000 steps with {flags}")
    peaks = []
    # The spare steps keep it alive while it is measured.
    with training(program, TINY, 20_000, flags) as side:
        side.resume()
        for step in range(2, 10_001):
            side.answer()
            if step in (1000, 10_000):
                peaks.append(side.peak_mib())
    early, late = peaks
    return [
        f"steps, from 1,000, with `{flags}`: peak MiB",
        f"{early:.2f}",
        f"{late:.2f}",
        "1.00",
        f"{early / late:.2f}",
        "1",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="examples/finetune.cpp, built")
    parser.add_argument("--rounds", type=int, default=4, help="default: 4")
    arguments = parser.parse_args()
    rows = [row for name, job in LARGER.items() for row in growth_rows(arguments.program, name, job, arguments.rounds)]
    rows += [long_run_row(arguments.program, flags) for flags in ("--tp 2", "--dp 2 --fsdp")]
    title = "No peer: each row compares typeshard with itself, at ten times the size."
    print_table(title, ["Usual", "Ten times", "Growth allowed"], rows)


if __name__ == "__main__":
    main()
