"""Runs generate and finetune on the tiny DeepSeek-V3 checkpoints, on 1 to 6 ranks and each EP size that divides them.

usage: experts_test.py GENERATE FINETUNE [--device cuda]
"""

import sys
from pathlib import Path

from programs_test import (
    FINETUNE,
    FIXTURES,
    GENERATE,
    MPIRUN,
    batches_of,
    changed,
    check,
    check_generation,
    check_output,
    check_training,
    gap,
    losses_in,
    read_tensors,
    reference,
    refused,
    run_checks,
    tally,
    training,
)

GROUPED, PLAIN = MODELS = ("deepseek_v3-bf16", "deepseek_v3-f32-v4")
LAYOUTS = ("--dp 1", "--dp 2", "--tp 3", "--dp 2 --tp 2 --fsdp", "--dp 5 --fsdp --recompute", "--dp 3 --tp 2")
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def check_sizes(model, all_ranks, on_mpi=False):
    for ranks in all_ranks:
        for ep in (size for size in range(1, ranks + 1) if ranks % size == 0):
            check_generation(model, ranks, "--ep", ep, on_mpi=on_mpi)
            check_training(model, f"{LAYOUTS[ranks - 1]} --ep {ep}", processes=ranks if on_mpi else 0)


def trained(name, flags):
    """The losses, and a selection bias afterwards."""
    result = training(GROUPED, *flags.split(), "--output", name)
    return losses_in(result.stdout), read_tensors(Path(name) / "model.safetensors")[BIAS][2]


def check_balancing():
    stored = read_tensors(FIXTURES / GROUPED / "model.safetensors")[BIAS][2]
    plain = reference(GROUPED, "losses")
    check("the selection bias, left alone", trained("plain", "--dp 2 --ep 2")[1] == stored)
    split = "--dp 2 --tp 2 --ep 4 --fsdp --recompute"
    for name, flag, moves_bias in (("loss", "--balance-loss 0.5", False), ("rate", "--bias-rate 0.02", True)):
        (losses, bias), (split_losses, split_bias) = trained(name, flag), trained(f"{name}-split", f"{flag} {split}")
        check(f"{flag} takes effect", gap(losses[:1], plain[:1]) <= 1e-3 < gap(losses, plain) < 1)
        check(f"{flag} and the bias", (bias != stored) == moves_bias and bias == split_bias)
        check(f"{flag} on another mesh", gap(losses, split_losses) <= 1e-3)
    rows = read_tensors(FIXTURES / GROUPED / "reference.safetensors")["input_ids"][1][1]
    full, padded = (training(GROUPED, "--balance-loss", 0.5, "--micro-batches", parts) for parts in (rows, 3 * rows))
    expected = losses_in(full.stdout)
    check("a balancing loss with empty micro-batches", expected and gap(losses_in(padded.stdout), expected) <= 1e-5)


def check_resumed_balancing():
    """The balancing loss is that of each micro-batch, so their number is one of the run's settings."""
    flags = ["--bf16", "--balance-loss", 0.5, "--bias-rate", 0.02, "--micro-batches", 2]
    straight = training(GROUPED, *flags, "--output", "straight")
    training(GROUPED, *flags, "--steps", 2, "--output", "halted")
    resumed = training(GROUPED, "--resume", "halted", "--output", "halted")
    expected = losses_in(straight.stdout)[2:]
    check("the settings of a resumed run", expected and losses_in(resumed.stdout) == expected, resumed)
    files = [Path(name, "model.safetensors").read_bytes() for name in ("straight", "halted")]
    check("the model of a resumed run", files[0] == files[1])


def check_refusals():
    deepseek, llama = (["--model", FIXTURES / model] for model in (GROUPED, "llama-bf16"))
    batches = ["--batches", batches_of(GROUPED)]
    refused("does not divide the 4 ranks", GENERATE, *deepseek, "--token-ids", 1, "--ranks", 4, "--ep", 3)
    refused("does not divide the 2 ranks", FINETUNE, *deepseek, *batches, "--dp", 2, "--ep", 4)
    refused("has none", GENERATE, *llama, "--token-ids", 1, "--ranks", 2, "--ep", 2)
    refused("--balance-loss is for", FINETUNE, *llama, *batches, "--balance-loss", 0.1)
    for setting, value in (("n_routed_experts", 9), ("moe_intermediate_size", 2**20), ("kv_lora_rank", 12)):
        refused(setting, GENERATE, "--model", changed(GROUPED, **{setting: value}), "--token-ids", 1)


def check_on_cpu():
    for model in MODELS:
        check_sizes(model, range(1, 7))
        for ep, shares in ((1, "2,1"), (3, "0,1,3"), (2, "1,2,0,4")):
            check_generation(model, shares.count(",") + 1, "--ep", ep, "--shares", shares)
        check_output(model)
    # In bf16 a close choice of experts can go the other way, and the runs then drift apart: transformers' own
    # bf16 run of this model ends 0.32 from its fp32 one.
    check_training(GROUPED, "--dp 2 --tp 2 --ep 2 --fsdp --bf16", tolerance=0.3)
    check_balancing()
    check_resumed_balancing()
    check_refusals()
    if MPIRUN:
        check_sizes(GROUPED, range(1, 7), on_mpi=True)
    else:
        print("skipped: the experts under mpirun, which is not installed")
        tally["skipped"] += 1


def check_on_gpus():
    check_sizes(PLAIN, range(1, 7))
    check_generation(GROUPED, 4, "--ep", 2)
    check_training(GROUPED, "--dp 2 --tp 2 --ep 4")


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
