"""Times generation and fine-tuning by default and in reproducible mode, in turn, on a Llama of SmolLM2-135M's shape."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from generate_sides import PROMPT, SHORT, Turn, check_logits, rates, start_ours
from random_llama import Job, start_finetune
from sides import print_table, say

WORK = {
    f"{PROMPT}-token prompt": Turn(prompt=PROMPT),
    "decoding": Turn(kept=SHORT, steps=48),
    f"decoding after {PROMPT} tokens": Turn(kept=PROMPT, steps=24),
}
LAYOUTS = ("--tp 2", "--dp 2", "--dp 2 --fsdp --micro-batches 2", "--cp 2", "--pp 2 --micro-batches 4", "--tp 2 --bf16")


def row(case: str, default: float, reproducible: float, most_cost: float) -> list[str]:
    return [case, f"{default:.1f}", f"{reproducible:.1f}", f"{reproducible / default:.2f}", f"{1 / most_cost:.2f}"]


def generation_rows(program: Path, folder: Path, rounds: int) -> list[list[str]]:
    rows = []
    for name, ranks, threads in (("two ranks", 2, 1), ("one rank of two threads", 1, 2)):
        say(f"reproducible: generating on {name}")
        with ExitStack() as stack:
            modes = ("default", "reproducible")
            sides = [start_ours(stack, mode, program, folder, ranks, threads, mode) for mode in modes]
            for case, turn in WORK.items():
                default, reproducible = rates(sides, [turn], rounds)
                check_logits(sides)
                rows.append(row(f"{case}, {name}", default, reproducible, 1.1))
    return rows


def training_row(program: str, folder: Path, tokens: int, layout: str, rounds: int) -> list[str]:
    say(f"reproducible: finetune {layout}")
    with ExitStack() as stack:
        sides = []
        for flags in (layout, f"{layout} --reproducible"):
            sides.append(stack.enter_context(closing(start_finetune(flags, program, folder, flags))))
            # The first two steps also load the model, and fill the memory pool.
            sides[-1].step()
            sides[-1].step()
        turns = [[side.step()[0] for side in sides] for _ in range(rounds)]
    default, reproducible = (tokens / statistics.median(seconds) for seconds in zip(*turns))
    return row(f"training step, `{layout}`", default, reproducible, 1.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generate", type=Path, help="bench/generate.cpp, built")
    parser.add_argument("finetune", help="examples/finetune.cpp, built")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--layout", action="append", help="finetune's flags, in place of the usual ones")
    given = parser.parse_args()
    job = Job()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job.write(folder, given.rounds + 4, "BF16")
        rows = generation_rows(given.generate, folder, 3 * given.rounds)
        for layout in given.layout or LAYOUTS:
            rows.append(training_row(given.finetune, folder, job.rows * job.tokens, layout, given.rounds))
    print_table("No peer: the mode against the default, in tokens a second.", ["Default", "Reproducible"], rows)


if __name__ == "__main__":
    main()
