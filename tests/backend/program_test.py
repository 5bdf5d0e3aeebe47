"""Holds the dry_run example against real runs of finetune, and its search against trying every layout.

usage: program_test.py DRY_RUN FINETUNE [--device cuda]
"""

import itertools
import json
import math
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

DRY_RUN, FINETUNE = (Path(program).resolve() for program in sys.argv[1:3])
DEVICE = sys.argv[3:] or ["--device", "cpu"]
ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/models/fixtures"
SHAPES = ROOT / "examples/dry_run"
BATCH = ["--batch", "7", "--sequence", "22"]
DENSE = (
    ("llama-bf16", "--pp 2 --dp 2 --cp 2 --tp 2 --virtual-stages 2 --micro-batches 3 --fsdp --bf16"),
    ("qwen3-bf16", "--dp 3 --fsdp --recompute"),
    ("llama-bf16", "--tp 4"),
    ("llama-bf16", "--pp 4 --micro-batches 5 --bf16"),
    ("gpt2-f32", "--dp 2 --tp 3 --micro-batches 2"),
    ("gpt2-f32", "--pp 2 --dp 2 --fsdp --zero-bubble"),
    ("qwen2-f16", "--cp 3 --bf16"),
    ("llama-f32-v4", ""),
)
UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1}
tally = Counter()


def run(program, *arguments):
    words = [str(word) for word in (program, *arguments)]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=280, check=False)


def check(label, passed, *results):
    tally["passed" if passed else "failed"] += 1
    if not passed:
        print(f"FAILED {label}", *(result.stdout + result.stderr for result in results), sep="\n")


def costs_in(result):
    """Collectives, bytes and peak memory."""
    peak = re.search(r"total +\S+ \w*B +(\d+)\n", result.stdout)
    traffic = re.search(r"total +(\d+) +\S+ \w*B +(\d+) ", result.stdout)
    return (int(traffic[1]), int(traffic[2]), int(peak[1])) if peak and traffic else None


def seconds_in(result, before):
    found = re.search(before + r" +([\d.]+) (us|ms|s) ", result.stdout)
    return float(found[1]) * UNITS[found[2]] if found else None


def only_config(model):
    folder = Path(tempfile.mkdtemp(dir="."))
    shutil.copy(FIXTURES / model / "config.json", folder)
    return folder


def real_costs(model, flags):
    steps = [2, *map(int, BATCH[1::2])]
    size = 8 * math.prod(steps)
    header = json.dumps({"input_ids": {"dtype": "I64", "shape": steps, "data_offsets": [0, size]}}).encode()
    ids = b"".join((i * i % 37).to_bytes(8, "little") for i in range(math.prod(steps)))
    Path("ids").write_bytes(len(header).to_bytes(8, "little") + header + ids)
    real = run(FINETUNE, "--model", FIXTURES / model, "--batches", "ids", "--costs", *flags)
    lines = re.findall(
        r"rank (\d+): the last step took (\d+) collectives and (\d+) bytes; peak memory (\d+)", real.stderr
    )
    check(f"{model} ran with {flags}", real.returncode == 0 and lines, real)
    return {int(rank): tuple(map(int, costs)) for rank, *costs in lines}


def check_dense(model, layout):
    flags = [*layout.split(), *DEVICE]
    folder = only_config(model)
    real = real_costs(model, flags)
    for rank, (collectives, received, peak) in real.items():
        dry = run(DRY_RUN, "--model", folder, "--rank", rank, *BATCH, *flags)
        found = costs_in(dry)
        is_equal = found and found[:2] == (collectives, received) and abs(found[2] - peak) <= 0.05 * peak
        check(f"rank {rank} of {model} with {layout} costs {real[rank]}", is_equal, dry)
    dry = run(DRY_RUN, "--model", folder, *BATCH, *flags)
    highest = max((costs[2] for costs in real.values()), default=0)
    check(f"the fullest rank with {layout}", costs_in(dry) and abs(costs_in(dry)[2] - highest) <= 0.05 * highest, dry)


def check_experts():
    """Bytes depend on the routing, but the collectives do not."""
    flags = ["--dp", 2, "--tp", 2, "--ep", 4, *DEVICE]
    real = real_costs("deepseek_v3-bf16", flags)
    dry = run(DRY_RUN, "--model", only_config("deepseek_v3-bf16"), "--rank", 0, *BATCH, *flags)
    check("the collectives of experts", costs_in(dry) and 0 in real and costs_in(dry)[0] == real[0][0], dry)
    check("even routing is stated", "Routing is assumed even" in dry.stdout, dry)


def check_bubble():
    """With free links and even stages, 1F1B idles for (pp - 1) of (m + pp - 1) turns. Zero-bubble idles a third."""
    free = [f"--{name}-speed=1e9" for name in ("network", "host", "memory")] + ["--network-latency=0"]
    for flags, expected in (
        ("--micro-batches 4", 3 / 7),
        ("--micro-batches 8 --virtual-stages 4", 3 / 35),
        ("--micro-batches 8 --zero-bubble", 3 / 27),
    ):
        dry = run(DRY_RUN, "--pp", 4, *flags.split(), *free)
        found = re.search(r"Estimated pipeline bubble +([\d.]+)%", dry.stdout)
        # The last stage also has the head, which the others wait for.
        check(f"the bubble with {flags}", found and 0 <= float(found[1]) / 100 - expected < 0.06, dry)


def check_large():
    for model, layout in (
        ("llama-3-70b", "--ranks 1024 --pp 4 --tp 8 --cp 2 --micro-batches 16 --sequence 8192"),
        ("deepseek-v3", "--ranks 2048 --pp 16 --ep 64 --micro-batches 32"),
    ):
        dry = run(DRY_RUN, "--model", SHAPES / model, *layout.split(), "--fsdp", "--bf16")
        check(f"{model} at full size", costs_in(dry), dry)
    check("in under 500 MB", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < 500e3)


def check_search():
    job = ["--model", only_config("llama-bf16"), "--batch", 8, "--sequence", 64, "--tflops", 1e-3, "--gpus-per-host", 2]
    tried = []
    for pp, cp, tp, micro_batches, fsdp, recompute, schedule in itertools.product(
        *[(1, 2, 4)] * 3, (1, 2, 4, 8), ([], ["--fsdp"]), ([], ["--recompute"]), ([], ["--zero-bubble"])
    ):
        if pp * cp * tp <= 4 and (pp > 1 or not schedule):
            flags = ["--ranks", 4, "--pp", pp, "--cp", cp, "--tp", tp, "--micro-batches", micro_batches]
            dry = run(DRY_RUN, *job, *flags, *fsdp, *recompute, *schedule)
            tried.append((costs_in(dry)[2], seconds_in(dry, "Estimated step time")))
    peaks = sorted(peak for peak, _ in tried)
    search = [*job, "--search", "--ranks", 4, "--virtual-stages", 1, "--memory"]
    for limit in (peaks[0], peaks[len(peaks) // 8], peaks[len(peaks) // 2], peaks[-1]):
        found = run(DRY_RUN, *search, limit)
        best = min(seconds for peak, seconds in tried if peak <= limit)
        check(f"the fastest in {limit} bytes takes {best}", seconds_in(found, "layout\n") == best, found)
    found = run(DRY_RUN, *search, peaks[0] - 100)
    check("the size of a miss", "No layout fits" in found.stdout and "by 100 B" in found.stdout, found)


def check_refusals():
    for cause, flags in (
        ("--memory", "--search --ranks 8"),
        ("not '80 furlongs'", ["--memory", "80 furlongs"]),
        ("multiply to 9", "--ranks 10 --tp 3"),
        ("more than 65536", "--dp 65536 --pp 65536 --tp 65536 --cp 65536"),
        ("there is no rank 4", "--tp 4 --rank 4"),
        ("no layout of 8 ranks", "--search --ranks 8 --memory 1GB --tp 3"),
        ("at most 1000000 passes", "--micro-batches 500000"),
        ("--ep", "--dp 2 --ep 2"),
        ("--tflops", "--tflops 0"),
        ("config.json", "--model ."),
    ):
        result = run(DRY_RUN, *(flags.split() if isinstance(flags, str) else flags))
        check(f"the refusal that names {cause}", result.returncode > 0 and cause in result.stderr, result)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if "cuda" in DEVICE:
            check_dense("llama-bf16", "--pp 2 --dp 2 --tp 2 --fsdp --bf16")
        else:
            # First, since it reads the memory of all the programs run so far.
            check_large()
            for model, layout in DENSE:
                check_dense(model, layout)
            for each in (check_experts, check_bubble, check_search, check_refusals):
                each()
        os.chdir(ROOT)
    print(f"{tally['passed']} passed, {tally['failed']} failed, 0 skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
