"""Times SmolLM2-135M in typeshard and in llama.cpp, in turn, on a prompt and in decoding, and checks their logits."""

from __future__ import annotations

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

PROMPT = 512
STEPS = 48
# Each is a prompt's length. The steps that follow it are timed apart.
SHORT, LONG = 16, PROMPT
# Relative to the largest logit. llama.cpp rounds its activations and its KV cache to 16 bits.
TOLERANCE = 0.05


class Side:
    """A program that holds the model, and times what it is asked to; see generate/turns.hpp."""

    def __init__(self, stack: ExitStack, name: str, program: Path, model: Path, *options: str, **settings: str) -> None:
        self.name = name
        self.file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "logits"
        command = [str(program), str(model), str(self.file), *options]
        self.process = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | settings
            )
        )
        self.rates: dict[str, list[float]] = defaultdict(list)

    def ask(self, prompt: int, steps: int) -> tuple[float, float]:
        assert self.process.stdin and self.process.stdout
        # The threads of the side before spin for a while after their work.
        time.sleep(0.03)
        print(prompt, steps, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().split()
        if len(answer) != 2:
            sys.exit(f"{self.name} has stopped")
        return float(answer[0]), float(answer[1])

    def logits(self, prompt: int, steps: int) -> list[float]:
        self.ask(prompt, steps)
        return list(array("f", self.file.read_bytes()))

    def measure(self) -> None:
        reading, decoding = self.ask(LONG, STEPS // 2)
        self.rates["prompt"].append(PROMPT / reading)
        self.rates["late"].append(STEPS // 2 / decoding)
        self.rates["decoding"].append(STEPS / self.ask(SHORT, STEPS)[1])

    def rate(self, work: str) -> float:
        return statistics.median(self.rates[work])


def check_logits(sides: list[Side]) -> None:
    """After a prompt and a few steps, so that both kinds of kernel count. This also warms each side up."""
    expected = sides[0].logits(LONG, 2)
    largest = max(map(abs, expected))
    for side in sides[1:]:
        gaps = [abs(a - b) / largest for a, b in zip(side.logits(LONG, 2), expected)]
        print(f"{side.name}: logits within {max(gaps):.1e} of those of {sides[0].name}", file=sys.stderr)
        if len(gaps) != len(expected) or not all(gap <= TOLERANCE for gap in gaps):
            sys.exit(f"the logits of {side.name} differ from those of {sides[0].name}")


def peer_features(peer: Path) -> str:
    """Refuses a build that leaves out instructions which this processor has."""
    report = subprocess.run([peer], capture_output=True, text=True, check=True).stdout
    used = [entry.split()[-3] for entry in report.split("|") if entry.strip().endswith("= 1")]
    flags = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
    wanted = {"fma": "FMA", "avx2": "AVX2", "avx512f": "AVX512", "avx512_bf16": "AVX512_BF16", "asimd": "NEON"}
    present = [name for flag, name in wanted.items() if flag in flags]
    if missing := [name for name in present if name not in used]:
        sys.exit(f"llama.cpp was built without {', '.join(missing)}")
    return ", ".join(present)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ours", "peer", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("version", help="of llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    features = peer_features(given.peer)

    with ExitStack() as stack:
        ranks = Side(stack, "two ranks", given.ours, given.model, "2", "1", "default")
        threads = Side(stack, "one rank of two threads", given.ours, given.model, "1", "2", "default")
        rounded = Side(stack, "two ranks, --bf16-products", given.ours, given.model, "2", "1", "bf16_products")
        # Huge pages for the peer too, and a core for each of its threads.
        tuning = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "OMP_PROC_BIND": "true", "OMP_PLACES": "cores"}
        peers = [
            Side(stack, f"{element}{label}", given.peer, given.model / f"{element}.gguf", flash, **tuning)
            for element in ("f16", "bf16")
            for flash, label in (("0", ""), ("1", ", flash attention"))
        ]
        sides = [ranks, threads, rounded, *peers]
        check_logits(sides)
        limits = []
        for done in range(given.rounds):
            print(f"round {done + 1} of {given.rounds}", file=sys.stderr)
            seconds, size = ranks.ask(0, 0)
            limits.append(1 / seconds)
            for side in sides:
                side.measure()
    for side in sides:
        print(side.name + ":", ", ".join(f"{work} {side.rate(work):.1f}" for work in side.rates), file=sys.stderr)

    def row(case: str, ours: float, rival: str, theirs: float, target: str) -> None:
        print(f"| {case} | {ours:.1f} | {rival} | {theirs:.1f} | {ours / theirs:.2f} | {target} |")

    def against_peers(case: str, side: Side, work: str, target: str = "") -> None:
        best = max(peers, key=lambda peer: peer.rate(work))
        row(case, side.rate(work), f"llama.cpp, {best.name}", best.rate(work), target)

    limit = statistics.median(limits)
    print(f"llama.cpp from llama-cpp-python {given.version}, built natively ({features}).\n")
    print("| Case | typeshard, tokens/s | Against | Its tokens/s | Ratio | Target |\n|---|--:|---|--:|--:|--:|")
    against_peers("decoding", ranks, "decoding", "1.05")
    row("decoding, share of the memory limit", ranks.rate("decoding"), f"{size * limit / 1e9:.1f} GB/s", limit, "0.90")
    against_peers(f"decoding after {LONG} tokens", ranks, "late")
    against_peers("decoding, one rank of two threads", threads, "decoding")
    against_peers(f"{PROMPT}-token prompt", ranks, "prompt", "1.3")
    against_peers(f"{PROMPT}-token prompt, `--bf16-products`", rounded, "prompt", "1.3")
    against_peers(f"{PROMPT}-token prompt, one rank of two threads", threads, "prompt")


if __name__ == "__main__":
    main()
