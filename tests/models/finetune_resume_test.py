"""Checks that --resume continues the same run or refuses, and that a run that diverges keeps its last good save.

usage: finetune_resume_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import math
import shutil
import signal
import sys
from pathlib import Path

from finetune_output_test import JOB, contents, names, saved_step, started
from programs_test import (
    FINETUNE,
    FIXTURES,
    batches_of,
    changed,
    check,
    gap,
    losses_in,
    read_tensors,
    refused,
    run,
    run_checks,
    training,
    write_tensors,
)

OWN = FIXTURES.parent / "finetune"
GPT2 = ["--model", FIXTURES / "gpt2-f32"]


def check_position():
    """At a rate of 0, a step's loss is the mean of its windows' own."""
    text = [*GPT2, "--text", OWN / "release/text.txt", "--lr", 0]
    windows = losses_in(run(FINETUNE, *text, "--batch", 1, "--sequence", 9).stdout)
    run(FINETUNE, *text, "--batch", 2, "--sequence", 9, "--steps", 2, "--output", "windows")
    resumed = [*text, "--resume", "windows"]
    result = run(FINETUNE, *resumed, "--batch", 1)
    check("a smaller batch goes on at window 4", len(windows) > 7 and losses_in(result.stdout) == windows[4:], result)
    check("a changed setting is reported", "--batch changes from 2 to 1" in result.stderr, result)
    result = run(FINETUNE, *resumed, "--batch", 4)
    twice = windows * 2
    expected = [sum(twice[first : first + 4]) / 4 for first in range(4, len(windows), 4)]
    check("a larger batch goes on at window 4", gap(losses_in(result.stdout), expected) <= 1e-5, result)
    longer = losses_in(run(FINETUNE, *text, "--batch", 1, "--sequence", 17).stdout)
    result = run(FINETUNE, *resumed, "--batch", 1, "--sequence", 17)
    check("a longer sequence goes on at token 32", longer and losses_in(result.stdout) == longer[2:], result)
    result = run(FINETUNE, *resumed, "--batch", 1, "--steps", len(windows))
    check("the text starts again", losses_in(result.stdout) == twice[4 : len(windows) + 2], result)


def check_other_inputs():
    run(FINETUNE, *JOB, "--steps", 2, "--output", "run")
    before = contents("run")
    Path("other.txt").write_text(Path("story.txt").read_text().replace("hang", "gang"))
    other = changed("gpt2-f32")
    tensors = read_tensors(other / "model.safetensors")
    tensors["transformer.h.1.mlp.c_fc.weight"][2][777] += 1
    write_tensors(other / "model.safetensors", tensors)
    story = ["--text", "story.txt"]
    for cause, *flags in (
        ("other data", *GPT2, "--text", "other.txt"),
        ("other data", *GPT2, "--batches", batches_of("gpt2-f32")),
        ("another --model", "--model", other, *story),
        ("'layer_norm_epsilon' in config.json", "--model", changed("gpt2-f32", layer_norm_epsilon=0.1), *story),
        ("leave out --resume and give --model run ", "--model", other, *story),
    ):
        refused(cause, FINETUNE, *flags, "--resume", "run", "--output", "run")
    check("a refused resume changes nothing", contents("run") == before)

    shutil.copy("story.txt", "moved.txt")
    Path("run/generation_config.json").write_text('{"top_k": 3}')
    moved = ["--model", changed("gpt2-f32", transformers_version="9"), "--text", "moved.txt"]
    result = run(FINETUNE, *moved, "--resume", "run/checkpoint", "--output", "run", "--steps", 3)
    check("inputs that have only moved", saved_step("run") == 3, result)
    check("the user's edits stay", contents("run")["generation_config.json"] == b'{"top_k": 3}')


def check_schedule():
    """The run's --steps is far beyond the end of the text."""
    with started("--output", "long", "--save-every", 50) as job:
        job.send_signal(signal.SIGINT)
        job.communicate(timeout=100)
    stopped = saved_step("long")
    target = (stopped // 50 + 1) * 50
    with started("--output", "long", "--resume", "long", given=JOB) as job:
        next((line for line in job.stdout if line.startswith(b"step %d " % (target + 1))), None)
    check("--steps and --save-every are restored", saved_step("long") >= target)


def check_release():
    """Its model is older than its checkpoint, beside what a killed save left."""
    shutil.copytree(OWN / "release", "release")
    model, output = Path("release/model"), Path("release/output")
    shutil.copy(FIXTURES / "gpt2-f32/tokenizer.json", model)
    saved = (output / "model.safetensors").read_bytes()
    shutil.copy(model / "model.safetensors", output)
    (output / ".typeshard-4321-0").write_bytes(saved)
    given = ["--model", model, "--text", "release/text.txt", "--resume", output]
    result = run(FINETUNE, *given)
    expected = json.loads((OWN / "losses.json").read_text())["release"][2:]
    check("a folder of the first release resumes", gap(losses_in(result.stdout), expected) <= 0.02, result)
    check("without --output its model stays", (output / "model.safetensors").read_bytes() != saved)
    check("what was left over goes", not any(name.startswith(".") for name in names(output)))
    windows = [losses_in(run(FINETUNE, *given, "--batch", rows, "--lr", 0).stdout) for rows in (1, 2)]
    check("its place in the text", gap([sum(windows[0][:2]) / 2], windows[1][:1]) <= 0.01)
    result = run(FINETUNE, *given, "--output", output, "--lr", 1e6)
    check("its model is made to agree, in its precision", (output / "model.safetensors").read_bytes() == saved, result)


def check_forgetting():
    """The loss stays finite, and under 1.5 ln(vocabulary), but what was learnt is gone."""
    run(FINETUNE, *JOB, "--steps", 200, "--lr", 1e-2, "--output", "learnt")
    good = contents("learnt")
    result = run(FINETUNE, *JOB, "--resume", "learnt", "--output", "learnt", "--lr", 0.2, "--steps", 210)
    check("a run that forgets", "diverged" in result.stderr and contents("learnt") == good, result)


def check_divergence(model, layout, cases):
    folder = f"{model}-good"
    training(model, *layout, "--steps", 2, "--output", folder)
    good = contents(folder)
    for flags in cases:
        result = training(model, *layout, "--resume", folder, "--output", folder, *flags.split())
        is_stopped = result.returncode == 1 and "diverged" in result.stderr
        check(f"{model} diverges with {flags}", is_stopped and contents(folder) == good, result)


def check_bad_batches():
    """Token 9 has an embedding of NaN, which the other batches never meet. Nor does one hard batch stop a run."""
    folder = changed("llama-f32-v4")
    tensors = read_tensors(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][2][9 * 18] = math.nan
    write_tensors(folder / "model.safetensors", tensors)
    for name, ids, is_saved in (("once", [1, 2, 9, 2, 1, 2], True), ("always", [9, 2] * 3, False)):
        file = write_tensors(Path("ids"), {"input_ids": ("I64", [3, 1, 2], ids)})
        result = run(FINETUNE, "--model", folder, "--batches", file, "--output", name)
        is_right = (result.returncode == 0) == Path(name).exists() == is_saved
        check(f"gradients that are not finite {name}", is_right and "not finite" in result.stderr, result)

    tensors["model.embed_tokens.weight"][2][9 * 18] = 0
    tensors["lm_head.weight"][2][:] = [20 * value for value in tensors["lm_head.weight"][2]]
    write_tensors(folder / "model.safetensors", tensors)
    every = write_tensors(Path("ids"), {"input_ids": ("I64", [61, 1, 2], [t for i in range(61) for t in (1, i)])})
    losses = losses_in(run(FINETUNE, "--model", folder, "--batches", every, "--lr", 0).stdout)
    easy, hard = losses.index(min(losses)), losses.index(max(losses))
    file = write_tensors(Path("ids"), {"input_ids": ("I64", [2, 1, 2], [1, easy, 1, hard])})
    result = run(FINETUNE, "--model", folder, "--batches", file, "--output", "hard")
    check("a hard batch", max(losses) > 10 * math.log(61) and saved_step("hard") == 2, result)


def check_on_cpu():
    for each in (
        check_position,
        check_other_inputs,
        check_schedule,
        check_release,
        check_bad_batches,
        check_forgetting,
    ):
        each()
    # With one step, or a save after each, no step's loss has seen the weights that would be saved.
    cases = ("--lr 1e6", "--lr 1e6 --steps 3", "--lr 100 --save-every 1", "--lr 5")
    check_divergence("gpt2-f32", [], cases)
    check_divergence("qwen3-bf16", ["--pp", 2, "--dp", 2, "--fsdp"], cases)


def check_on_gpus():
    check_divergence("gpt2-f32", ["--dp", 2], ["--lr 1e6 --steps 3"])


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
