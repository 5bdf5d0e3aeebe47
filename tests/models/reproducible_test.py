"""Runs generate and finetune with --reproducible on many layouts, and compares their files byte for byte.

usage: reproducible_test.py GENERATE FINETUNE [--device cuda]
"""

import itertools
import subprocess
import sys
from pathlib import Path

from programs_test import (
    ENVIRONMENT,
    FINETUNE,
    FIXTURES,
    GENERATE,
    MODELS,
    MPIRUN,
    check,
    commas,
    gap,
    losses_in,
    read_tensors,
    reference,
    refused,
    run_checks,
    tally,
    write_tensors,
)

TWO_HOSTS = str(Path(__file__).resolve().parents[1] / "mpi/two_hosts.sh")
LLAMA, DEEPSEEK = "llama-bf16", "deepseek_v3-bf16"
LAYOUTS = (
    "--dp 2 --threads 2",
    "--dp 3 --fsdp",
    "--tp 2 --recompute",
    "--tp 5",
    "--cp 3",
    "--micro-batches 7",
    "--pp 2 --micro-batches 3 --zero-bubble",
    "--virtual-stages 2 --micro-batches 2",
    "--pp 3 --dp 2 --fsdp --recompute",
    "--dp 2 --cp 2 --tp 3 --micro-batches 2",
    "--pp 2 --dp 2 --cp 2 --tp 2 --virtual-stages 2 --micro-batches 3 --fsdp",
)
# Where there is no such instruction set, this changes nothing.
AVX2 = ("env", "TYPESHARD_ISA=avx2")
names = (f"output{i}" for i in itertools.count())


def run(launcher, *words):
    options = {"env": ENVIRONMENT, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 200}
    return subprocess.run([*launcher, *map(str, words)], **options, text=True, check=False)


def launchers():
    """Each starts four processes."""
    if MPIRUN:
        yield (MPIRUN, "-n", "4")
    if MPIRUN and "Open MPI" in run((MPIRUN,), "--version").stdout and run((TWO_HOSTS,), "true").returncode == 0:
        yield (TWO_HOSTS, TWO_HOSTS, "--mpirun", "2")
        return
    print("skipped: two hosts, which need Open MPI and network namespaces")
    tally["skipped"] += 1


def generated(model, ids, *flags, launcher=()):
    """The tokens, and the bytes of the prompt's logits."""
    file = Path(next(names))
    given = ["--model", FIXTURES / model, "--token-ids", commas(ids), "--max-tokens", 24, "--logits", file]
    result = run(launcher, GENERATE, *given, "--reproducible", *flags)
    return result, (result.stdout, file.read_bytes() if result.returncode == 0 else None), file


def check_logits(model, others):
    prompt = reference(model, "prompt")
    result, alone, file = generated(model, prompt)
    expected = reference(model, "logits")
    is_close = alone[1] and gap(read_tensors(file)["logits"][2], expected) <= 1e-4 * max(map(abs, expected))
    check(f"{model} as in transformers", is_close and alone[0] == commas(reference(model, "tokens")) + "\n", result)
    # These few rows take the kernels of decoding.
    result, _, short = generated(model, prompt[:2])
    start = read_tensors(short)["logits"][2] if result.returncode == 0 else []
    check(f"a shorter prompt of {model}", start and start == read_tensors(file)["logits"][2][: len(start)], result)
    layouts = [((), f"--ranks {ranks}") for ranks in range(2, 9)] + [(AVX2, "--shares 3,0,1 --threads 2"), *others]
    for launcher, flags in layouts + ([((), "--ranks 6 --ep 3")] if model.startswith("deepseek") else []):
        result, found, _ = generated(model, prompt, *flags.split(), launcher=launcher)
        check(f"logits of {model} with {flags} {launcher}", alone[1] and found == alone, result)


def write_batches(model, has_masks):
    """Ten steps of seven rows, which add up to more than one run of a weight's gradient."""
    steps, rows, length = 10, 7, 48
    known = reference(model, "input_ids")
    ids = [known[i * i % 1009 % len(known)] for i in range(steps * rows * length)]
    lists = {"input_ids": ids}
    if has_masks:
        places = [divmod(i % (rows * length), length) for i in range(len(ids))]
        lists["position_ids"] = [i % (11 + 5 * row) for row, i in places]
        lists["attention_mask"] = [int(i >= 3 * row) for row, i in places]
        # The third row has no target.
        lists["labels"] = [n if row != 2 and i > 3 * row else -100 for n, (row, i) in zip(ids, places, strict=True)]
    return write_tensors(Path(next(names)), {key: ("I64", [steps, rows, length], v) for key, v in lists.items()})


def trained(given, layout, launcher=(), folder=None):
    """The losses, and the bytes of the model."""
    folder = folder or next(names)
    result = run(launcher, FINETUNE, *given, *layout.split(), "--output", folder)
    return result, (result.stdout, Path(folder, "model.safetensors").read_bytes() if result.returncode == 0 else None)


def check_weights(model, flags, layouts, has_masks=False):
    data = ["--model", FIXTURES / model, "--batches", write_batches(model, has_masks)]
    settings = ["--lr", 1e-3, *flags.split()]
    result, alone = trained([*data, *settings, "--reproducible"], "")
    default = losses_in(trained([*data, *settings], "")[1][0])
    is_close = len(default) == 10 and gap(losses_in(alone[0]), default) <= (0.1 if "--bf16" in flags else 1e-3)
    check(f"losses of {model} {flags} as by default", is_close, result)
    for launcher, layout in layouts:
        result, found = trained([*data, *settings, "--reproducible"], layout, launcher)
        check(f"weights of {model} {flags} with {layout} {launcher}", alone[1] and found == alone, result)
    # A resumed run keeps the mode.
    folder = next(names)
    trained([*data, *settings, "--reproducible"], "--dp 2 --fsdp --steps 4", folder=folder)
    result, found = trained([*data, "--resume", folder], "--pp 2 --tp 2 --steps 10", folder=folder)
    check(f"weights of {model} {flags} after resuming", alone[1] and found[1] == alone[1], result)


def check_refusals():
    prompt = ["--model", FIXTURES / LLAMA, "--token-ids", 1, "--reproducible"]
    refused("reproducible mode refuses bf16_products", GENERATE, *prompt, "--bf16-products")
    given = ["--model", FIXTURES / DEEPSEEK, "--batches", write_batches(DEEPSEEK, False), "--reproducible"]
    refused("--reproducible refuses --balance-loss", FINETUNE, *given, "--balance-loss", 0.1, "--pp", 2)
    if MPIRUN:
        result = run((MPIRUN,), "-n", 1, GENERATE, *prompt, ":", "-n", 1, GENERATE, *prompt[:-1])
        check("the mode on one process of two", "only some of the processes" in result.stderr, result)


def check_on_cpu():
    processes = list(launchers())
    for model in (*MODELS, DEEPSEEK, "deepseek_v3-f32-v4"):
        check_logits(model, [(launcher, "") for launcher in processes if model in (LLAMA, DEEPSEEK)])
    threads = [((), layout) for layout in LAYOUTS]
    others = [(AVX2, "--tp 2"), *((launcher, "--dp 2 --tp 2 --fsdp") for launcher in processes)]
    check_weights(LLAMA, "", threads + others)
    check_weights(LLAMA, "--bf16", threads[1::2], has_masks=True)
    experts = [((), "--dp 3 --ep 3 --micro-batches 7"), ((), LAYOUTS[-1] + " --ep 4")]
    check_weights(DEEPSEEK, "--bias-rate 0.01", threads[::3] + experts + others, has_masks=True)
    check_weights(DEEPSEEK, "--bf16 --balance-loss 0.1 --micro-batches 1", [((), "--dp 2 --cp 2 --tp 2 --ep 2")])
    for model in ("gpt2-f32", "qwen2-f16", "qwen3-bf16"):
        check_weights(model, "", threads[-2:])
    check_refusals()


def check_on_gpus():
    refused("on a Cpu mesh only", GENERATE, "--model", FIXTURES / LLAMA, "--token-ids", 1, "--reproducible")


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
