"""Checks what finetune makes of its data: labels, tensors that it cannot honour, large texts, and ranks that differ.

usage: finetune_data_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from programs_test import (
    ENVIRONMENT,
    FINETUNE,
    FIXTURES,
    MPIRUN,
    batches_of,
    changed,
    check,
    command,
    gap,
    losses_in,
    read_tensors,
    refused,
    run,
    run_checks,
    tally,
    write_tensors,
)

OWN = FIXTURES.parent / "finetune"
GPT2 = ["--model", FIXTURES / "gpt2-f32"]
LABELS = read_tensors(OWN / "labels.safetensors")
STORY = [*GPT2, "--text", "story.txt", "--sequence", 9, "--steps", 2]


def run_words(*words, **environment):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 200}
    return subprocess.run([str(word) for word in words], env=ENVIRONMENT | environment, **options, check=False)


def check_labels(layout):
    result = run(FINETUNE, *GPT2, "--batches", OWN / "labels.safetensors", "--lr", 3e-3, *layout.split())
    expected = json.loads((OWN / "losses.json").read_text())["labels"]
    check(f"labels with '{layout}'", gap(losses_in(result.stdout), expected) <= 1e-4, result)


def check_step_without_labels():
    """The step after it has the loss that it would have had as the second."""
    (kind, (_, rows, length), ids), labels = LABELS["input_ids"], LABELS["labels"][2]
    size = rows * length
    padded = {"input_ids": ids[:size] + ids[: 2 * size], "labels": labels[:size] + [-100] * size + labels[size:][:size]}
    file = write_tensors(Path("gap"), {name: (kind, [3, rows, length], values) for name, values in padded.items()})
    result = run(FINETUNE, *GPT2, "--batches", file, "--lr", 3e-3, "--pp", 2, "--output", "gap-run")
    losses = [float(line.split()[3]) for line in result.stdout.splitlines()]
    expected = json.loads((OWN / "losses.json").read_text())["labels"]
    is_skipped = "all labels are -100" in result.stderr and gap(losses[::2], expected[:2]) <= 1e-4
    check("a step without labels", result.returncode == 0 and is_skipped, result)


def check_tensors():
    kind, shape, ids = LABELS["input_ids"]
    for cause, name, tensor in (
        ("'attention_mask' of step 1 holds 2", "attention_mask", (kind, shape, [2] * len(ids))),
        ("'attention_mask' has shape [4, 65]", "attention_mask", (kind, [4, 65], [1] * len(ids))),
        ("context has positions 0 to", "position_ids", (kind, shape, [-1] * len(ids))),
        ("nothing to learn", "position_ids", (kind, shape, [0] * len(ids))),
        ("'label' is not supported", "label", LABELS["labels"]),
        ("'labels' has shape [4, 65]", "labels", (kind, [4, 65], ids)),
        ("-1, at index 64 of the 'labels' of step 4", "labels", (kind, shape, [*ids[:-1], -1])),
        ("'labels' is stored as F32", "labels", ("F32", shape, ids)),
        ("nothing to learn", "labels", (kind, shape, [-100] * len(ids))),
    ):
        file = write_tensors(Path("bad"), {"input_ids": LABELS["input_ids"], name: tensor})
        refused(cause, FINETUNE, *GPT2, "--batches", file)


def check_default_rate():
    default, given = (run(FINETUNE, *STORY, *flags) for flags in ([], ["--lr", 5e-5]))
    check("the default rate", losses_in(default.stdout) and default.stdout == given.stdout, default)


def fingerprint(model, text, name):
    Path("parts.txt").write_text(text)
    run(FINETUNE, "--model", model, "--text", "parts.txt", "--steps", 0, "--output", name)
    return json.loads(Path(name, "checkpoint/typeshard-checkpoint.json").read_text())["progress"]["notes"]["data"]


def check_text_in_parts():
    """A text is tokenized 256 KiB at a time. Here the first space after that lies inside an added token."""
    model = changed("llama-bf16")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["added_tokens"][-1]["content"] = phrase = "<" + "long " * 20 + ">"
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    one, many = (int(fingerprint(model, phrase * n, f"parts-{n}").split()[3]) for n in (1, 6000))
    check("no token is cut, and the template comes once", one > 1 and many == one + 5999)


def check_memory():
    """language_models_test.py has the optimised program read 100 MB within 500 MB."""

    def limited(megabytes, text):
        words = command(FINETUNE, *GPT2, "--text", text, "--sequence", 9, "--steps", 1)
        return run_words("sh", "-c", f'ulimit -d {megabytes * 1024} && exec "$@"', "sh", *words)

    if limited(48, "story.txt").returncode != 0:
        print("skipped: the limits on memory, under which this build cannot run at all")
        tally["skipped"] += 1
        return
    Path("long.txt").write_text("a b " * 500_000)
    result = limited(48, "long.txt")
    check("a text of 2 MB within 48 MB", result.returncode == 0, result)
    Path("long.txt").write_text("a b " * 25_000_000)
    result = limited(48, "long.txt")
    check("what ran out", result.returncode == 1 and "long.txt: ran out of host memory" in result.stderr, result)


def two_processes(first, second):
    both = [command(FINETUNE, *flags, "--tp", 2) for flags in (first, second)]
    return run_words(MPIRUN, "-n", 1, *both[0], ":", "-n", 1, *both[1])


def check_ranks():
    Path("other.txt").write_text(Path("story.txt").read_text() + "The end.")
    text = STORY[2:]
    altered, copied = changed("gpt2-f32"), changed("gpt2-f32")
    tensors = read_tensors(altered / "model.safetensors")
    tensors["transformer.wte.weight"][2][1234] += 1
    write_tensors(altered / "model.safetensors", tensors)
    batches = [[*GPT2, "--batches", file] for file in (batches_of("gpt2-f32"), OWN / "labels.safetensors")]
    for cause, first, second in (
        ("their data", STORY, [*GPT2, "--text", "other.txt", *text[2:]]),
        ("their data", *batches),
        ("the weights of --model", STORY, ["--model", altered, *text]),
        ("the config.json of --model", STORY, ["--model", changed("gpt2-f32", layer_norm_epsilon=0.1), *text]),
        ("--lr", STORY, [*STORY, "--lr", 0.1]),
    ):
        result = two_processes(first, second)
        is_named = f"the ranks differ in {cause}" in result.stderr and "rank 1 has" in result.stderr
        check(f"ranks that differ in {cause}", result.returncode > 0 and is_named and not result.stdout, result)
    shutil.copy("story.txt", "copy.txt")
    result = two_processes(STORY, ["--model", copied, "--text", "copy.txt", *text[2:]])
    check("ranks that have copies of one model and text", len(losses_in(result.stdout)) == 2, result)

    os.mkfifo("pipe")
    result = run(FINETUNE, *GPT2, "--text", "pipe", "--tp", 2, processes=2)
    check("a shared pipe", result.returncode > 0 and "several ranks would share" in result.stderr, result)
    piped = command(FINETUNE, *GPT2, "--text", "/dev/stdin", *text[2:], "--tp", 2)
    result = run_words(MPIRUN, "-n", 2, "sh", "-c", 'cat story.txt | "$@"', "sh", *piped)
    check("a pipe for each rank", len(losses_in(result.stdout)) == 2, result)


def check_launchers():
    """Open MPI speaks PMIx to its ranks, so without its own variables they are started as `srun --mpi=pmix` would."""
    expected = losses_in(run(FINETUNE, *STORY).stdout)
    if "Open MPI" in run_words(MPIRUN, "--version").stdout:
        hidden = [MPIRUN, "-n", 2, "env", "-u", "OMPI_COMM_WORLD_SIZE", "-u", "OMPI_COMM_WORLD_RANK"]
        for name, variables in (("PMIx", []), ("srun", ["SLURM_STEP_NUM_TASKS=2"])):
            result = run_words(*hidden, *variables, *command(FINETUNE, *STORY, "--output", name))
            check(
                f"one job under {name}",
                result.returncode == 0 and gap(losses_in(result.stdout), expected) <= 1e-3,
                result,
            )
    else:
        print("skipped: other launchers, for which Open MPI stands in")
        tally["skipped"] += 1
    for place, variables in (("script", {"SLURM_NTASKS": "4"}), ("step of one task", {"SLURM_STEP_NUM_TASKS": "1"})):
        result = run_words(*command(FINETUNE, *STORY, "--dp", 2), SLURM_PROCID="0", **variables)
        check(f"threads in a Slurm {place}", gap(losses_in(result.stdout), expected) <= 1e-3, result)


def check_on_cpu():
    for layout in (
        "",
        "--dp 5 --fsdp",
        "--micro-batches 5",
        "--dp 2 --tp 3 --micro-batches 2 --recompute",
        "--pp 2 --dp 2 --cp 3 --micro-batches 3",
    ):
        check_labels(layout)
    for each in (check_step_without_labels, check_tensors, check_default_rate, check_text_in_parts, check_memory):
        each()
    if not MPIRUN:
        print("skipped: ranks that differ, and launchers, as mpirun is not installed")
        tally["skipped"] += 1
        return
    check_ranks()
    check_launchers()


def check_on_gpus():
    check_labels("--pp 2 --dp 2 --micro-batches 3")


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
