"""Times typeshard and llama.cpp in turn, on the same 16-bit and quantised weights, and checks their logits."""

from __future__ import annotations

import argparse
import math
import platform
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from generate_sides import (
    LONG,
    MODELS,
    PROMPT,
    RECIPES,
    SHORT,
    Side,
    Turn,
    Verb,
    check_logits,
    rates,
    start_ours,
    start_peer,
)
from random_llama import Job
from sides import say

TITLES = {"smollm2": "SmolLM2-135M", "llama-1b": "Random 1.2B Llama"}
# Each kind of work, in the order in which one fills the cache for the next, and its target for quantised weights.
WORKS = {
    "decoding": ("decoding", 2.0),
    "prompt": (f"{PROMPT}-token prompt", 3.0),
    "long": (f"{LONG:,}-token prompt", 3.0),
    "late": (f"decoding after {LONG:,} tokens", 2.0),
    "batch": ("16 sequences", 2.0),
}
ATTENTIONS = {"plain": "", "flash": ", flash attention"}
LEAST_RATIO, SHARE_OF_LIMIT = 1.3, 0.9
# Both sides round their activations to 8 bits, each in its own way. This catches wrong logits; accuracy.py measures.
QUANTISED_TOLERANCE = 0.3


@dataclass(frozen=True)
class Result:
    """In tokens a second. `limit` is what memory allows."""

    ours: float
    rival: str
    theirs: float
    limit: float = math.inf

    def row(self, case: str, target: float | None = None) -> list[str]:
        share = f"{self.ours / self.limit:.2f} of {self.limit:.1f}" if math.isfinite(self.limit) else ""
        figures = [f"{self.ours:.1f}", share, self.rival, f"{self.theirs:.1f}", f"{self.ours / self.theirs:.2f}"]
        return [case, *figures, f"{target:.2f}" if target else ""]


def turns_of(work: str, model: str) -> list[Turn]:
    steps = 48 if model == "smollm2" else 12
    return {
        "decoding": [Turn(kept=SHORT, steps=steps)],
        "prompt": [Turn(prompt=PROMPT)],
        "long": [Turn(kept=kept, prompt=PROMPT) for kept in range(0, LONG, PROMPT)],
        "late": [Turn(kept=LONG, steps=steps)],
        "batch": [Turn(sequences=16, kept=SHORT, steps=steps // 2)],
    }[work]


def rounds_of(work: str, model: str, rounds: int) -> int:
    """Fewer of those that take many seconds."""
    return 1 if work == "long" else (rounds + 1) // 2 if work == "prompt" and model != "smollm2" else rounds


def bytes_of_step(file: Path, shape: Job, context: int) -> int:
    """The file holds little but weights, all of which a step reads. The cache counts at 16 bits."""
    return file.stat().st_size + context * shape.layers * 2 * (shape.hidden // shape.heads * shape.kv_heads) * 2


def flops_of_prompt(shape: Job) -> int:
    """Only the last token needs the last MLP and the head."""
    blocks = sum(math.prod(size) for name, size in shape.shapes().items() if ".layers." in name and len(size) == 2)
    last_mlp, attention = 3 * shape.hidden * shape.ffn, shape.layers * shape.hidden * PROMPT
    return 2 * (PROMPT * (blocks - last_mlp + attention) + last_mlp + shape.vocabulary * shape.hidden)


def rates_and_limit(
    ours: Side, sides: Sequence[Side], turn: Turn, probe: Turn, rounds: int
) -> tuple[list[float], float]:
    """Also how often a second `ours` can do `probe`, which is timed between the rounds."""
    limits, measured = [], []
    for _ in range(rounds):
        limits.append(1 / ours.seconds(probe))
        measured.append(rates(sides, [turn], 1))
    return [statistics.median(of_side) for of_side in zip(*measured)], statistics.median(limits)


def against_best(ours: float, peers: Sequence[Side], theirs: Sequence[float], limit: float = math.inf) -> Result:
    say("  " + "; ".join([f"typeshard {ours:.1f}", *(f"{peer.name} {rate:.1f}" for peer, rate in zip(peers, theirs))]))
    best, name = max(zip(theirs, (peer.name for peer in peers)))
    return Result(ours, name, best, limit)


def sixteen_bit_rows(given: argparse.Namespace) -> list[list[str]]:
    folder, shape, rows = given.cache / "smollm2", MODELS["smollm2"], []
    with ExitStack() as stack:
        ranks = start_ours(stack, "two ranks", given.ours, folder)
        threads = start_ours(stack, "one rank of two threads", given.ours, folder, 1, 2)
        rounded = start_ours(stack, "`--bf16-products`", given.ours, folder, mode="bf16_products")
        peers = [
            start_peer(stack, f"llama.cpp, {element}{label}", given.peer, folder / f"{element}.gguf", attention)
            for element in ("f16", "bf16")
            for attention, label in ATTENTIONS.items()
        ]
        rates([ranks, threads, rounded, *peers], [Turn(prompt=SHORT)], 1)

        def measure(case: str, turn: Turn, probe: Turn, targets: dict[Side, float | None]) -> tuple[float, float]:
            """Adds a row for each of our sides in `targets`. Gives the rate of the first, and that of the probe."""
            say(f"bf16, {case}")
            sides = [*targets, *peers]
            measured, limit = rates_and_limit(ranks, sides, turn, probe, given.rounds)
            check_logits(sides)
            for (side, target), rate in zip(targets.items(), measured):
                result = against_best(rate, peers, measured[len(targets) :])
                rows.append(result.row(case if side is ranks else f"{case}, {side.name}", target))
            return measured[0], limit

        read = Turn(Verb.READ, amount=bytes_of_step(folder / "bf16.gguf", shape, 0))
        if "decoding" in given.works:
            rate, limit = measure("decoding", Turn(kept=SHORT, steps=24), read, {ranks: 1.05, threads: None})
            result = Result(rate, f"{read.amount * limit / 1e9:.1f} GB/s", limit)
            rows.append(result.row("decoding, share of the memory limit", SHARE_OF_LIMIT))
        if "prompt" in given.works:
            case, multiply = WORKS["prompt"][0], Turn(Verb.MULTIPLY, amount=flops_of_prompt(shape))
            rate, limit = measure(case, Turn(prompt=PROMPT), multiply, {ranks: 1.3, rounded: 1.3, threads: None})
            result = Result(rate, f"{multiply.amount * limit / 1e9:.0f} GFLOP/s", PROMPT * limit)
            rows.append(result.row(f"{case}, share of the fp32 FMA peak"))
        if "late" in given.works:
            measure(f"decoding after {PROMPT} tokens", Turn(kept=PROMPT, steps=24), read, {ranks: None})
    return rows


def measure_file(given: argparse.Namespace, model: str, recipe: str, chosen: dict[str, str]) -> dict[str, Result]:
    """`chosen` has llama.cpp's faster attention for each kind of work. Where it has none, both are tried."""
    file, results = given.cache / model / f"{recipe}.gguf", {}
    with ExitStack() as stack:
        ours = start_ours(stack, "typeshard", given.ours, file)
        started = {
            attention: start_peer(stack, f"llama.cpp{label}", given.peer, file, attention)
            for attention, label in ATTENTIONS.items()
            if not chosen or attention in chosen.values()
        }
        rates([ours, *started.values()], [Turn(steps=1)], 1)
        for work in given.works:
            say(f"{model}, {recipe}, {WORKS[work][0]}")
            turns, rounds, limit = turns_of(work, model), rounds_of(work, model, given.rounds), math.inf
            peers = [started[chosen[work]]] if work in chosen else list(started.values())
            if work == "long" and len(peers) > 1:
                # Its middle part stands for the whole.
                trial = rates(peers, [Turn(kept=(LONG - PROMPT) // 2, prompt=PROMPT)], 1)
                peers = [peers[trial.index(max(trial))]]
            if work in ("decoding", "late"):
                read = Turn(Verb.READ, amount=bytes_of_step(file, MODELS[model], turns[0].kept))
                measured, limit = rates_and_limit(ours, [ours, *peers], turns[0], read, rounds)
            else:
                measured = rates([ours, *peers], turns, rounds)
            results[work] = against_best(measured[0], peers, measured[1:], limit)
            if work == "long":
                # Checks a step here, since llama.cpp's cache may later be one that another file filled.
                for side in (ours, *peers):
                    side.seconds(Turn(kept=LONG, steps=1))
            if work != "late":
                check_logits([ours, *peers], QUANTISED_TOLERANCE)
            chosen[work] = next(attention for attention, peer in started.items() if peer.name == results[work].rival)
    return results


def quantised_rows(given: argparse.Namespace, model: str, recipes: Sequence[str]) -> list[list[str]]:
    chosen: dict[str, str] = {}
    files, rows = [measure_file(given, model, recipe, chosen) for recipe in recipes], []
    for work in given.works:
        case, target = WORKS[work]
        results = [file[work] for file in files]
        rows += [result.row(f"{case}, {recipe}", LEAST_RATIO) for recipe, result in zip(recipes, results)]
        if len(results) > 1:
            ours, theirs, limit = map(statistics.geometric_mean, zip(*((r.ours, r.theirs, r.limit) for r in results)))
            mean = Result(ours, results[0].rival, theirs, limit)
            rows.append(mean.row(f"{case}, geometric mean", min(target, SHARE_OF_LIMIT * limit / theirs)))
    return rows


def print_rows(title: str, rows: Sequence[Sequence[str]]) -> None:
    """The title heads the first column. The memory limit's is left out if it is empty."""
    head = [title, "typeshard, tokens/s", "Share of the memory limit", "Against", "Its tokens/s", "Ratio", "Target"]
    has_limits = any(row[2] for row in rows)
    if rows:
        print()
        for row in (head, ["---", "--:", "--:", "---", "--:", "--:", "--:"], *rows):
            print(f"| {' | '.join(row if has_limits else [*row[:2], *row[3:]])} |", flush=True)


def peer_features(peer: Path) -> str:
    """Refuses a build that leaves out instructions which this processor has, or the repacking of weights."""
    report = subprocess.run([peer], capture_output=True, text=True, check=True).stdout
    used = [entry.split()[-3] for entry in report.split("|") if entry.strip().endswith("= 1")]
    flags = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
    wanted = {"fma": "FMA", "avx2": "AVX2", "avx_vnni": "AVX_VNNI", "avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI"}
    wanted |= {"avx512_bf16": "AVX512_BF16", "asimd": "NEON", "asimddp": "DOTPROD", "i8mm": "MATMUL_INT8"}
    present = [name for flag, name in wanted.items() if flag in flags] + ["REPACK"]
    if missing := [name for name in present if name not in used]:
        sys.exit(f"llama.cpp was built without {', '.join(missing)}")
    return ", ".join(present)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="bench/generate.cpp, built")
    parser.add_argument("peer", type=Path, help="bench/generate/peer.cpp, built")
    parser.add_argument("cache", type=Path, help="the folder in which gguf_models.py has made the models")
    parser.add_argument("version", nargs="?", default="", help="of llama-cpp-python")
    for name, choices in (("models", [*MODELS]), ("types", ["bf16", *RECIPES]), ("works", [*WORKS])):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    given.works = [work for work in WORKS if work in given.works]
    package = f"llama-cpp-python {given.version}".strip()
    print(f"llama.cpp from {package}, built natively ({peer_features(given.peer)}).")
    if "bf16" in given.types and "smollm2" in given.models:
        print_rows(f"{TITLES['smollm2']}, 16 bits", sixteen_bit_rows(given))
    if recipes := [recipe for recipe in RECIPES if recipe in given.types]:
        for model in given.models:
            print_rows(f"{TITLES[model]}, quantised", quantised_rows(given, model, recipes))


if __name__ == "__main__":
    main()
