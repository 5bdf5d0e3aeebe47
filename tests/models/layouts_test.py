"""Runs finetune with pipelines and split contexts, alone and with every other axis, and compares the losses.

usage: layouts_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import sys
from pathlib import Path

from programs_test import (
    FINETUNE,
    FIXTURES,
    MPIRUN,
    batches_of,
    changed,
    check,
    check_training,
    gap,
    losses_in,
    read_tensors,
    reference,
    refused,
    run_checks,
    tally,
    training,
    write_tensors,
)

LLAMA = "llama-bf16"
# With the flags that only they take.
MODELS = ((LLAMA, ""), ("deepseek_v3-bf16", "--ep 4"))
EVERY_AXIS = "--pp 2 --dp 2 --cp 2 --tp 2 --virtual-stages 2 --micro-batches 3"
SIXTEEN_STAGES = "--pp 4 --virtual-stages 4 --micro-batches 5 --zero-bubble"


def deepened(model, layers):
    """The model with its last two layers repeated, so that every one of many stages has work."""
    folder = changed(model, num_hidden_layers=layers)
    last = json.loads((FIXTURES / model / "config.json").read_text())["num_hidden_layers"] - 1
    tensors = {}
    for file in folder.glob("model*.safetensors"):
        tensors |= read_tensors(file)
    for file in folder.glob("model*"):
        file.unlink()
    for layer in range(last + 1, layers):
        source = f"model.layers.{last - layer % 2}."
        copied = {name.removeprefix(source): tensor for name, tensor in tensors.items() if name.startswith(source)}
        tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in copied.items()}
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def check_deep(model):
    folder = deepened(model, 18)
    alone, staged = (training(model, *layout.split(), folder=folder) for layout in ("", SIXTEEN_STAGES))
    expected = losses_in(alone.stdout)
    check(f"18 layers of {model} in 16 stages", expected and gap(losses_in(staged.stdout), expected) <= 1e-3, staged)


def check_resuming(model):
    """Each run goes on from the one before, on another number of stages."""
    losses = []
    for steps, layout in ((2, "--pp 2 --dp 2 --fsdp"), (3, "--pp 3 --virtual-stages 2"), (4, ""), (6, "--pp 4 --cp 2")):
        resume = ["--resume", model] if losses else []
        result = training(model, *layout.split(), *resume, "--steps", steps, "--output", model)
        losses += losses_in(result.stdout)
    check(f"{model} resumed on other stages", gap(losses, reference(model, "losses")) <= 1e-3, result)


def check_export(model):
    files = []
    for name, layout in (("whole", ""), ("staged", "--pp 3 --micro-batches 1")):
        result = training(model, *layout.split(), "--steps", 0, "--output", f"{model}-{name}")
        files.append(read_tensors(Path(f"{model}-{name}/model.safetensors")) if result.returncode == 0 else None)
    check(f"the output of {model} from three stages", files[0] and files[0] == files[1], result)


def check_flags():
    given = ["--model", FIXTURES / LLAMA, "--batches", batches_of(LLAMA)]
    for flag in ("--pp", "--cp", "--virtual-stages", "--micro-batches"):
        refused(flag, FINETUNE, *given, flag, 0)
    refused(
        "virtual_stages x micro_batches is at most", FINETUNE, *given, "--virtual-stages", 999, "--micro-batches", 999
    )
    shown = training(LLAMA, "--pp", 2, "--print-schedule", "--steps", 1)
    check("the printed schedule", "rank 0: F0.0 (>F0.0) F0.1 (>F0.1 <B1.0) B0.0 (<B1.1) B0.1\n" in shown.stderr, shown)


def check_on_cpu():
    for model, experts in MODELS:
        for layout in ("--pp 2", "--pp 3 --micro-batches 4", "--micro-batches 2", "--cp 2", "--cp 3", SIXTEEN_STAGES):
            check_training(model, layout)
        check_training(model, f"{EVERY_AXIS} {experts}")
        check_training(model, f"{EVERY_AXIS} {experts} --fsdp --recompute")
        check_deep(model)
        check_resuming(model)
        check_export(model)
    for model in ("gpt2-f32", "llama-f32-v4", "qwen2-f16", "qwen3-bf16"):
        check_training(model, "--pp 3 --cp 2 --tp 2 --fsdp --micro-batches 9")
    check_training(LLAMA, "--pp 2 --cp 2 --bf16", tolerance=0.1)
    check_flags()
    if not MPIRUN:
        print("skipped: the pipelines under mpirun, which is not installed")
        tally["skipped"] += 1
        return
    for model, _ in MODELS:
        check_training(model, SIXTEEN_STAGES, processes=4)
        check_training(model, "--pp 2 --cp 2 --virtual-stages 2 --micro-batches 3", processes=4)


def check_on_gpus():
    for model, _ in MODELS:
        check_training(model, "--pp 2 --cp 2 --virtual-stages 2 --micro-batches 3")


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
