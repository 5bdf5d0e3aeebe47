"""Starts the programs that hold a language model, ours and llama.cpp's, and has them take turns."""

from __future__ import annotations

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from random_llama import Job
from sides import say

# By their folders' names. The second has Llama 3.2 1B's sizes. Both heads are tied.
MODELS = {"smollm2": Job(), "llama-1b": Job(layers=16, hidden=2048, ffn=8192, heads=32, kv_heads=8, vocabulary=128256)}
RECIPES = ("Q8_0", "Q4_0", "Q4_K_M")
# Lengths in tokens.
SHORT, PROMPT, LONG = 16, 512, 4096


class Verb(IntEnum):
    TIME = 1
    SCORE = 2
    READ = 3
    MULTIPLY = 4


class Turn(NamedTuple):
    """See generate/turns.hpp."""

    verb: Verb = Verb.TIME
    sequences: int = 1
    kept: int = 0
    prompt: int = 0
    steps: int = 0
    amount: int = 0


class Side:
    def __init__(self, stack: ExitStack, name: str, program: Path, model: Path, *options: object, **env: str) -> None:
        self.name = name
        self.exchange = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "exchange"
        command = [str(word) for word in (program, "serve", model, self.exchange, *options)]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env)
        )

    def seconds(self, turn: Turn) -> float:
        assert self.process.stdin and self.process.stdout
        # The threads of the side before spin for a while after their work.
        time.sleep(0.03)
        if self.process.poll() is None:
            print(*map(int, turn), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.name} has stopped")
        return float(answer)

    def logits(self) -> Sequence[float]:
        """Of the last turn, less their mean, which no probability depends on."""
        values = array("f", self.exchange.read_bytes())
        mean = sum(values) / len(values)
        return array("f", (value - mean for value in values))


def start_ours(
    stack: ExitStack, name: str, program: Path, model: Path, ranks: int = 2, threads: int = 1, mode: str = "default"
) -> Side:
    return Side(stack, name, program, model, ranks, threads, mode)


def start_peer(stack: ExitStack, name: str, program: Path, file: Path, attention: str) -> Side:
    """`attention` is plain, flash, or fp32 for plain attention with an fp32 cache."""
    # A step takes as long whichever of a model's files filled the cache.
    state = program.parent / f"{file.parent.name}-{attention}.state"
    # Huge pages, as we have, and a core for each of its threads.
    tuning = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "OMP_PROC_BIND": "true", "OMP_PLACES": "cores"}
    return Side(stack, name, program, file, attention, state, **tuning)


def rates(sides: Sequence[Side], turns: Sequence[Turn], rounds: int) -> list[float]:
    """Each side's median tokens a second over all the turns. The sides alternate after every turn."""
    for side in sides:
        # Waits until it has loaded the model and filled its cache.
        side.seconds(turns[0]._replace(prompt=0, steps=2))
    seconds = [[[side.seconds(turn) for side in sides] for turn in turns] for _ in range(rounds)]
    tokens = sum(turn.sequences * (turn.prompt + turn.steps) for turn in turns)
    totals = [[sum(of_side) for of_side in zip(*of_round)] for of_round in seconds]
    return [tokens / statistics.median(of_side) for of_side in zip(*totals)]


def check_logits(sides: Sequence[Side], tolerance: float = 0.05) -> None:
    """Compares those of the sides' last turns. `tolerance` is for the RMS difference, over the logits' deviation."""
    expected = sides[0].logits()
    deviation = math.hypot(*expected)
    for side in sides[1:]:
        logits = side.logits()
        gap = math.dist(logits, expected) / deviation if len(logits) == len(expected) else math.inf
        say(f"  {side.name}: logits within {gap:.1e} of those of {sides[0].name}")
        if not gap <= tolerance:
            sys.exit(f"the logits of {side.name} differ from those of {sides[0].name}")
