"""Times DeepSeek-V3's mixture-of-experts layer in transformers on two threads, and ours on two ranks, in turn.

Both get the same fp32 weights and inputs. Single tokens differ from call to call, so their experts come from memory.
"""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from sides import print_table
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

BATCH = 512
OUR_SIDES = ("EP 2", "TP 2", "routing and dispatch")
# Calls in one turn, by tokens.
CALLS = {1: 16, BATCH: 2}
# batched_mm copies a weight for each choice, which a batch has no memory for.
IMPLEMENTATIONS = {1: ("eager", "grouped_mm", "batched_mm"), BATCH: ("eager", "grouped_mm")}


def random_layer(arguments: argparse.Namespace) -> Any:
    config = transformers.DeepseekV3Config(
        hidden_size=arguments.hidden, moe_intermediate_size=arguments.ffn, n_routed_experts=arguments.experts
    )
    layer = DeepseekV3MoE(config).eval()
    for weight in layer.parameters():
        weight.normal_(std=0.02)
    return layer


def time_peer(layer: Any, implementation: str, x: Any, tokens: int, firsts: itertools.count[int]) -> float:
    layer.config._experts_implementation = implementation

    def call() -> None:
        first = next(firsts) * tokens % BATCH
        layer(x[None, first : first + tokens])

    call()
    start = time.perf_counter()
    for _ in range(CALLS[tokens]):
        call()
    return (time.perf_counter() - start) / CALLS[tokens]


def time_ours(program: subprocess.Popen[str], side: int, tokens: int) -> float:
    assert program.stdin and program.stdout
    # OpenMP's threads spin for a while after their work.
    time.sleep(0.03)
    print(side, tokens, CALLS[tokens], file=program.stdin, flush=True)
    return float(program.stdout.readline())


def measure(tokens: int, sides: dict[str, Callable[[], float]], rounds: int) -> list[list[str]]:
    samples = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    ms = {name: 1e3 * statistics.median(turn[name] for turn in samples) for name in sides}
    peer = min(IMPLEMENTATIONS[tokens], key=lambda name: ms[name])
    case = f"{tokens} token{'s' * (tokens > 1)}"
    rows = [
        [f"{case}, {name}", f"{ms[name]:.3g}", f"{ms[peer]:.3g} (`{peer}`)", f"{ms[peer] / ms[name]:.2f}", ""]
        for name in OUR_SIDES[:2]
    ]
    return [*rows, [f"{case}, {OUR_SIDES[2]} alone", f"{ms[OUR_SIDES[2]]:.3g}", "", "", ""]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/moe.cpp, built")
    for name, default in (("hidden", 1024), ("ffn", 512), ("experts", 64), ("rounds", 11)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--tokens", type=int, nargs="+", choices=CALLS, default=CALLS, help="default: both")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    table = []
    with torch.inference_mode(), tempfile.TemporaryDirectory() as folder:
        layer = random_layer(arguments)
        x = torch.randn(BATCH, arguments.hidden)
        layer.config._experts_implementation = "eager"
        file = Path(folder) / "layer.safetensors"
        save_file({**layer.state_dict(), "x": x, "y": layer(x[None])[0]}, file)
        pipe = subprocess.PIPE
        with subprocess.Popen([arguments.program, file], stdin=pipe, stdout=pipe, text=True) as program:
            firsts = itertools.count()
            for tokens in arguments.tokens:
                sides: dict[str, Callable[[], float]] = {}
                sides |= {name: partial(time_ours, program, side, tokens) for side, name in enumerate(OUR_SIDES)}
                sides |= {name: partial(time_peer, layer, name, x, tokens, firsts) for name in IMPLEMENTATIONS[tokens]}
                table += measure(tokens, sides, arguments.rounds)
    versions = f"With transformers {transformers.__version__} and PyTorch {torch.__version__}."
    print_table(versions, ["typeshard, ms", "transformers, ms"], table)


if __name__ == "__main__":
    main()
