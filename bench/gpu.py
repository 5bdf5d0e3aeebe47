"""Times a training step, a prompt, a decoded token and attention on one GPU, in turn with PyTorch, and then kernels.

The model is a Llama of random bf16 weights, of TinyLlama-1.1B's shape with tied embeddings.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from random_llama import Job, start_finetune
from sides import Side, say

if TYPE_CHECKING:
    from gpu_torch import Peer

LEARNING_RATE = 1e-5
# The first makes the optimizer's state, and the second is the first to find its memory cached.
WARM_STEPS = 2


@dataclass(frozen=True)
class Sizes:
    job: Job
    # Batch, tokens, KV heads, group and head size.
    attention: Sequence[tuple[int, ...]]
    # Tokens, hidden size and FFN size.
    swiglu: tuple[int, ...]
    decoded: int
    rounds: int
    # Of a training step, and of a block, in one turn.
    steps: int
    calls: int


FULL = Sizes(
    Job(layers=22, hidden=2048, ffn=5632, heads=32, kv_heads=4, vocabulary=32000, rows=2, tokens=2048),
    attention=[(2, 2048, 4, 8, 64), (1, 8192, 8, 4, 128)],
    swiglu=(4096, 4096, 14336),
    decoded=64,
    rounds=3,
    steps=5,
    calls=20,
)
TINY = Sizes(
    Job(layers=1, hidden=32, ffn=48, heads=4, kv_heads=2, vocabulary=64, rows=1, tokens=9),
    attention=[(1, 8, 1, 2, 8)],
    swiglu=(4, 8, 16),
    decoded=2,
    rounds=1,
    steps=1,
    calls=1,
)


class Contest:
    def __init__(self, arguments: argparse.Namespace, sizes: Sizes, peer: Peer | None, folder: Path) -> None:
        self.arguments, self.sizes, self.peer, self.folder = arguments, sizes, peer, folder

    def rows(
        self, cases: Sequence[str], ours: Callable[[], list[float]], theirs: Callable[[], list[float]] | None
    ) -> None:
        """Each side's turn gives the seconds of each case."""
        sides = [ours, theirs] if theirs else [ours]
        turns = [[side() for side in sides] for _ in range(self.sizes.rounds)]
        for i, case in enumerate(cases):
            own, *other = (1e3 * statistics.median(turn[side][i] for turn in turns) for side in range(len(sides)))
            against = "PyTorch: not measured | | |"
            if self.peer:
                against = f"{self.peer.name} | {other[0]:.4g} | {other[0] / own:.2f} | 1.00"
            print(f"| {case} | {own:.4g} | {against} |", flush=True)

    def training(self) -> None:
        job, steps = self.sizes.job, self.sizes.steps
        losses: dict[str, list[float]] = {}

        def turn(name: str, step: Callable[[], float]) -> list[float]:
            found = [step() for _ in range(WARM_STEPS)]
            start = time.perf_counter()
            found += [step() for _ in range(steps)]
            losses.setdefault(name, found)
            return [(time.perf_counter() - start) / steps]

        def our_turn() -> list[float]:
            # A process for each turn: one that was only paused would leave work queued on the GPU.
            flags = f"--device cuda --bf16 --lr {LEARNING_RATE}"
            with closing(start_finetune("finetune", self.arguments.finetune, self.folder, flags)) as side:
                return turn("ours", lambda: float(side.answer().split()[-1]))

        theirs = partial(turn, "theirs", self.peer.trainer(job, self.folder, LEARNING_RATE)) if self.peer else None
        self.rows([f"a training step of {job.rows} by {job.tokens} tokens, in bf16 with fp32 AdamW"], our_turn, theirs)
        for number, (loss, expected) in enumerate(zip(losses["ours"], losses.get("theirs", [])), 1):
            if not math.isclose(loss, expected, rel_tol=0.005):
                sys.exit(f"the loss of step {number} is {loss}, where PyTorch's is {expected}")

    def generate(self, prompt: Sequence[int], *flags: object) -> str:
        words = ["--model", self.folder, "--device", "cuda", "--token-ids", ",".join(map(str, prompt)), *flags]
        result = subprocess.run(
            [self.arguments.generate, *map(str, words)], capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            sys.exit(f"{result.stderr}generate ended with status {result.returncode}")
        return result.stderr

    def decoding(self) -> None:
        job, steps = self.sizes.job, self.sizes.decoded
        prompt = [(7919 * i + 5) % job.vocabulary for i in range(job.tokens)]

        def our_turn() -> list[float]:
            printed = self.generate(prompt, "--max-tokens", steps + 1, "--warmup")
            rates = re.search(rf"prompt: .*?([\d.]+) tokens/s.*decoding: {steps} steps, ([\d.]+) ", printed, re.DOTALL)
            if not rates:
                sys.exit(f"{printed}generate did not report a prompt and {steps} steps")
            # One decimal is printed, so the slowest rates read as 0.
            return [count / max(float(rate), 0.05) for count, rate in zip((len(prompt), 1), rates.groups())]

        theirs = None
        if self.peer:
            logits = self.folder / "logits"
            self.generate(prompt[:32], "--max-tokens", 1, "--logits", logits)
            decoder = self.peer.decoder(job, self.folder, prompt, steps)
            # Random weights leave the likeliest tokens too close for the sides to choose the same ones.
            if not (error := decoder.error_of(logits)) < 0.1:
                sys.exit(f"generate's logits differ from PyTorch's by {error:.0%}")
            theirs = decoder.turn
        self.rows([f"a prompt of {len(prompt)} tokens", "a decoded token after it"], our_turn, theirs)

    def blocks(self) -> None:
        cases = []
        for sizes in self.sizes.attention:
            batch, tokens, kv_heads, group, head_dim = sizes
            shape = f"{batch} by {tokens} tokens, {kv_heads * group} heads of {head_dim}"
            cases.append(("attention", sizes, f"causal attention: {shape}"))
            cases.append(("attention_backward", sizes, f"causal attention and its gradient: {shape}"))
        cases.append(("swiglu", self.sizes.swiglu, f"a SwiGLU block: {self.sizes.swiglu[0]} tokens"))

        def our_turn(side: Side, block: str, sizes: Sequence[int]) -> list[float]:
            side.tell(block, self.sizes.calls, *sizes)
            return [float(side.answer())]

        with closing(Side("bench/gpu.cpp", [self.arguments.bench, "blocks"])) as side:
            for block, sizes, case in cases:
                theirs = self.peer.block(block, sizes, self.sizes.calls) if self.peer else None
                self.rows([case], partial(our_turn, side, block, sizes), theirs)

    def kernels(self) -> None:
        mode = "tiny" if self.arguments.tiny else "kernels"
        if status := subprocess.run([self.arguments.bench, mode], check=False).returncode:
            sys.exit(f"bench/gpu.cpp ended with status {status}")


def find_peer(arguments: argparse.Namespace) -> Peer | None:
    try:
        from gpu_torch import Peer, has_gpu
    except ModuleNotFoundError as error:
        say(f"there is no peer, as {sys.executable} lacks {error.name}")
        return None
    if not has_gpu() and not arguments.tiny:
        say(f"there is no peer, as the PyTorch of {sys.executable} finds no GPU")
        return None
    return Peer(is_compiled=not arguments.eager)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, source in (("bench", "bench/gpu"), ("generate", "examples/generate"), ("finetune", "examples/finetune")):
        parser.add_argument(name, help=f"{source}.cpp, built for Cuda")
    parser.add_argument("--tiny", action="store_true", help="sizes that show only that it works")
    parser.add_argument("--eager", action="store_true", help="without torch.compile")
    parser.add_argument("--layers", type=int, help=f"default: {FULL.job.layers}; fewer fit a smaller card")
    arguments = parser.parse_args()
    sizes = TINY if arguments.tiny else FULL
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        sizes = replace(sizes, job=replace(sizes.job, layers=arguments.layers))
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        sizes.job.write(Path(folder), sizes.rounds * (WARM_STEPS + sizes.steps), "BF16")
        contest = Contest(arguments, sizes, find_peer(arguments), Path(folder))
        print("| Case | typeshard, ms | Peer | Its ms | Ratio | Target |")
        print("| --- | --: | --- | --: | --: | --: |", flush=True)
        for measure in (contest.training, contest.decoding, contest.blocks, contest.kernels):
            # Time on a GPU is scarce, so one failure does not cost the other figures.
            try:
                measure()
            except (SystemExit, Exception) as error:
                say(f"FAILED {measure.__name__}: {error}")
                has_failed = True
            if contest.peer:
                contest.peer.release()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
