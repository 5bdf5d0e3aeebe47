"""Checks how typeshard decodes quantised weights, and measures how far its logits and llama.cpp's are from theirs."""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from generate_sides import MODELS, PROMPT, RECIPES, Side, Turn, Verb, start_ours, start_peer
from gguf_models import prepare, quantize, random_tensors, write, write_16_bit
from random_llama import Job
from sides import print_table, say
from tokenizers import Tokenizer

TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "MXFP4")
# A layer for each type. Three ranks cut its rows within blocks of 256.
SMALL = Job(layers=len(TYPES), hidden=512, ffn=1280, heads=8, kv_heads=2, vocabulary=256)
RANKS = 3
TEXTS = [Path(__file__).resolve().parent.parent / name for name in ("LICENSE", "README.md")]
# The last tokens of each window are read singly, so that both kinds of kernel count.
STEPS = 64


def decoded(tensor: Any) -> Any:
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type)


def check_weights(program: Path, file: Path) -> set[str]:
    """Exits unless every matrix is decoded to the bits that the gguf package gives. Returns their types."""
    matrices = [tensor for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) == 2]
    with tempfile.TemporaryDirectory() as folder:
        listed = [str(word) for tensor in matrices for word in (tensor.name, *reversed(tensor.shape))]
        subprocess.run([str(program), "decode", str(file), folder, str(RANKS), *listed], check=True)
        for tensor in matrices:
            ours, theirs = np.fromfile(Path(folder) / tensor.name, np.uint32), decoded(tensor).view(np.uint32).ravel()
            if not np.array_equal(ours, theirs):
                where = f"{tensor.name} ({tensor.tensor_type.name}) of {file}"
                sys.exit(f"{where} is not decoded as the gguf package decodes it")
    return {tensor.tensor_type.name for tensor in matrices}


def check_every_type(program: Path, peer: Path) -> None:
    def spread(values: Any) -> Any:
        """Gives the rows sizes from zero up, so that some scales are subnormal."""
        return values * np.append(0, np.logspace(-5, 2, len(values) - 1)).astype(np.float32)[:, None]

    tensors = ((name, spread(values) if values.ndim == 2 else values) for name, values in random_tensors(SMALL))
    with tempfile.TemporaryDirectory() as folder:
        source, file = Path(folder) / "bf16.gguf", Path(folder) / "mixed.gguf"
        write_16_bit(source, SMALL, tensors, "bf16")
        quantize(peer, source, file, "Q8_0", [(rf"blk\.{layer}\.", kind) for layer, kind in enumerate(TYPES)])
        if missing := set(TYPES) - check_weights(program, file):
            sys.exit(f"llama.cpp wrote no tensor in {', '.join(sorted(missing))}")


def log_softmax(logits: Any) -> Any:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


@dataclass
class Score:
    """Means over the tokens: of the logits' squared differences, of the KL divergence, and of the loss."""

    square: float = 0
    divergence: float = 0
    loss: float = 0


def scores(sides: Sequence[Side], windows: Sequence[list[int]]) -> list[Score]:
    """The first side is the reference. A window's last token is only predicted."""

    def logits_of(side: Side, window: list[int]) -> Any:
        side.exchange.write_text(" ".join(map(str, window)))
        # The reference needs no steps, and its weights are slow to read.
        steps = 0 if side is sides[0] else STEPS
        side.seconds(Turn(Verb.SCORE, prompt=PROMPT - steps, steps=steps))
        return np.fromfile(side.exchange, np.float32).reshape(PROMPT, -1)

    totals, count = [Score() for _ in sides], PROMPT * len(windows)
    for window in windows:
        for following, *of_sides in zip(window[1:], *(logits_of(side, window) for side in sides)):
            logs = [log_softmax(logits) for logits in of_sides]
            chances = np.exp(logs[0])
            for total, logits, own in zip(totals, of_sides, logs):
                total.square += float(np.square(logits - of_sides[0]).mean()) / count
                total.divergence += (chances * (logs[0] - own)).sum() / count
                total.loss -= own[following] / count
    return totals


def rows_of(program: Path, peer: Path, file: Path, windows: Sequence[list[int]]) -> list[list[str]]:
    with ExitStack() as stack:
        plain = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "f32.gguf"
        write(plain, MODELS["smollm2"], ((t.name, decoded(t), None) for t in gguf.GGUFReader(file).tensors))
        sides = [start_peer(stack, "the reference", peer, plain, "fp32"), start_ours(stack, "typeshard", program, file)]
        sides += [start_peer(stack, "llama.cpp", peer, file, attention) for attention in ("plain", "flash")]
        reference, ours, *peers = scores(sides, windows)
    if not math.isfinite(ours.square):
        sys.exit(f"the logits for {file} are not finite")
    theirs = min(peers, key=lambda score: score.divergence)

    def row(case: str, exact: float, own: float, other: float, digits: int) -> list[str]:
        ratio = abs(other - exact) / abs(own - exact) if own != exact else math.inf
        return [f"{file.stem}, {case}", *(f"{x:.{digits}f}" for x in (exact, own, other)), f"{ratio:.2f}", "1.00"]

    return [
        row("RMS difference of logits", 0, math.sqrt(ours.square), math.sqrt(theirs.square), 4),
        row("mean KL divergence", 0, ours.divergence, theirs.divergence, 6),
        row("perplexity", math.exp(reference.loss), math.exp(ours.loss), math.exp(theirs.loss), 4),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="bench/generate.cpp, built")
    parser.add_argument("peer", type=Path, help="bench/generate/peer.cpp, built")
    parser.add_argument("cache", type=Path, help="the folder of the models")
    parser.add_argument("--types", nargs="+", choices=RECIPES, default=RECIPES, help="default: all")
    parser.add_argument("--windows", type=int, default=8, help=f"of {PROMPT} tokens; 0 checks only the weights")
    given = parser.parse_args()
    files = [prepare(given.peer, given.cache / "smollm2", recipe) for recipe in given.types]

    say("accuracy: decoded weights")
    check_every_type(given.ours, given.peer)
    for file in files:
        check_weights(given.ours, file)
    print(f"On {RANKS} ranks, the decoded weights equal the `gguf` package's, bit for bit, in {', '.join(TYPES)}.\n")

    tokenizer = Tokenizer.from_file(str(files[0].parent / "tokenizer.json"))
    ids = tokenizer.encode("\n".join(text.read_text(encoding="utf-8") for text in TEXTS)).ids
    windows = [ids[start : start + PROMPT + 1] for start in range(0, len(ids) - PROMPT, PROMPT)][: given.windows]
    if windows:
        rows = []
        for file in files:
            say(f"accuracy: logits for {file.stem}")
            rows += rows_of(given.ours, given.peer, file, windows)
        title = f"SmolLM2-135M on {PROMPT * len(windows):,} tokens. The ratio is llama.cpp's distance over ours."
        print_table(title, ["Decoded weights", "typeshard", "llama.cpp"], rows)


if __name__ == "__main__":
    main()
