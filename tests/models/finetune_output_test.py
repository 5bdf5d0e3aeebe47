"""Checks that finetune loses nothing: what its output folder held, a run that is stopped, or a tensor of the model.

usage: finetune_output_test.py GENERATE FINETUNE [--device cuda]
"""

import fcntl
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from programs_test import (
    ENVIRONMENT,
    FINETUNE,
    FIXTURES,
    GENERATE,
    MPIRUN,
    changed,
    check,
    command,
    read_tensors,
    refused,
    run,
    run_checks,
    tally,
    training,
    write_tensors,
)

GPT2 = FIXTURES / "gpt2-f32"
DATA = ["--text", "story.txt", "--batch", 2, "--sequence", 9]
JOB = ["--model", GPT2, *DATA]
FILES = {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors", "checkpoint"}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def saved_step(folder):
    manifest = Path(folder, "checkpoint/typeshard-checkpoint.json")
    return json.loads(manifest.read_text())["progress"]["step"] if manifest.exists() else None


def is_whole(folder):
    """Whether it has just its own files, and the model is that of the checkpoint."""
    if names(folder) != FILES or len(names(f"{folder}/checkpoint")) != 3:
        return False
    saved = read_tensors(next(Path(folder).glob("checkpoint/*.model.safetensors")))["embed.tokens.weight"]
    return read_tensors(Path(folder, "model.safetensors"))["transformer.wte.weight"] == saved


@contextmanager
def started(*flags, given=(*JOB, "--steps", 10**9), launcher=(), environment=None):
    """A job without an end, once it has taken a step."""
    words = [*launcher, *command(FINETUNE, *given, *flags)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    with subprocess.Popen(words, env=ENVIRONMENT | (environment or {}), **pipes) as job:
        try:
            next((line for line in job.stdout if line.startswith(b"step ")), None)
            yield job
        finally:
            # mpirun's ranks would outlive a SIGKILL.
            job.send_signal(signal.SIGTERM if MPIRUN in launcher else signal.SIGKILL)


def check_existing():
    run(FINETUNE, *JOB, "--steps", 3, "--output", "run")
    before = contents("run")
    refused("--resume to go on", FINETUNE, *JOB, "--steps", 1, "--output", "run")
    other = changed("llama-bf16")
    for name in ("vocab.json", "adapter_config.json"):
        (other / name).write_text("{}")
    theirs = contents(other)
    refused("--overwrite", FINETUNE, *JOB, "--output", other)
    refused("--overwrite", FINETUNE, *JOB, "--resume", "run", "--output", other)
    run(FINETUNE, *JOB, "--output", other, "--overwrite", "--lr", 1e6, "--steps", 1)
    check(
        "jobs that are refused or that diverge change nothing", contents("run") == before and contents(other) == theirs
    )

    result = run(FINETUNE, *JOB, "--steps", 1, "--output", other, "--overwrite")
    # The fixture's references are not part of a model.
    unrelated = {"reference.json", "reference.safetensors"}
    check("--overwrite replaces all of a model, and nothing else", names(other) == FILES | unrelated, result)
    check("--overwrite replaces the tokenizer", contents(other)["tokenizer.json"] == before["tokenizer.json"])
    Path("logs").mkdir()
    Path("logs/log").write_text("")
    check("other files are no obstacle", run(FINETUNE, *JOB, "--steps", 0, "--output", "logs").returncode == 0)

    for name, linker in (
        ("files", 'cp -rs "$PWD/run" files'),
        ("entries", "mkdir entries; cd entries; ln -s ../run/* ."),
    ):
        subprocess.run(["sh", "-c", linker], check=True)
        refused("--overwrite", FINETUNE, "--model", "run", *DATA, "--output", name)
        refused("the folder of --model", FINETUNE, "--model", name, *DATA, "--output", "run", "--overwrite")
        result = run(FINETUNE, "--model", "run", *DATA, "--steps", 1, "--output", name, "--overwrite")
        check(f"links to {name} are replaced", contents("run") == before and is_whole(name), result)
    refused("--logits would replace", GENERATE, "--model", "run", "--token-ids", 1, "--logits", "run/model.safetensors")


def check_stopping():
    # Under nohup, the jobs would inherit an ignored SIGHUP, and keep it so.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        with started("--dp", 2, "--output", stop.name) as job:
            # Twice, as `timeout` does.
            for _ in range(2):
                job.send_signal(stop)
                time.sleep(0.002)
            printed = job.communicate(timeout=100)[0].decode()
        is_saved = job.returncode == 0 and f"saved step {saved_step(stop.name)} " in printed
        check(f"{stop.name} saves", is_saved and is_whole(stop.name))
    for name, stops in (("head", []), ("tee", [signal.SIGINT])):
        with started("--output", name) as job:
            job.stdout.close()
            for stop in stops:
                job.send_signal(stop)
            check(f"a pipe that {name} closes", job.wait(timeout=100) == 0 and is_whole(name))
    with started("--output", "unread") as job:
        fcntl.fcntl(job.stdout, fcntl.F_SETPIPE_SZ, 4096)
        time.sleep(1)
        job.send_signal(signal.SIGTERM)
        check("a full pipe does not hold up the save", job.wait(timeout=100) == 0 and is_whole("unread"))
    with started("--output", "removed") as job:
        shutil.rmtree("removed")
        job.send_signal(signal.SIGINT)
        job.communicate(timeout=100)
        check("a folder that was removed is made again", job.returncode == 0 and is_whole("removed"))
    with started("--output", "nohup", launcher=["nohup"]) as job:
        job.send_signal(signal.SIGHUP)
        refused("in use by another job", FINETUNE, *JOB, "--output", "nohup", "--overwrite")
        refused("in use by another job", FINETUNE, *JOB, "--output", "nohup/../nohup", "--resume", "run")
        check("nohup's job goes on", job.poll() is None and saved_step("nohup") is None)
    result = run(FINETUNE, *JOB, "--steps", 1, "--output", "nohup")
    check("a killed job leaves no lock", is_whole("nohup"), result)


def check_lost_batches():
    steps = 20_000
    file = write_tensors(Path("endless"), {"input_ids": ("I64", [steps, 1, 2], [1, 2] * steps)})
    with started("--output", "lost", given=["--model", GPT2, "--batches", file]) as job:
        file.unlink()
        printed = job.communicate(timeout=100)[0].decode()
    check("a run whose batches go is saved", job.returncode == 1 and "endless" in printed and is_whole("lost"))


def check_stopping_mpirun():
    """mpirun waits so long before its SIGTERM, and again before its SIGKILL. One second is short on a busy machine."""
    options = {"launcher": [MPIRUN, "-n", "2"], "environment": {"OMPI_MCA_odls_base_sigkill_timeout": "3"}}
    with started("--output", "mpi-int", **options) as stopped, started("--output", "mpi-pipe", **options) as piped:
        stopped.send_signal(signal.SIGINT)
        piped.stdout.close()
        stopped.communicate(timeout=100)
        piped.wait(timeout=100)
    for folder in ("mpi-int", "mpi-pipe"):
        check(f"{folder} saves", saved_step(folder) and names(folder) >= FILES)


def check_kills():
    """Nearly all of these jobs' time goes into saving."""
    flags = ["--output", "killed", "--resume", "killed"]
    run(FINETUNE, *JOB, "--steps", 1, "--output", "killed")
    left_over = 0
    for attempt in range(12):
        with started(*flags, "--save-every", 1):
            deadline = time.monotonic() + 60
            # Each of the save's two hidden files in turn.
            sign = Path("killed", ".finetune-saving" if attempt % 2 else "checkpoint/.typeshard-saving")
            while not sign.exists() and time.monotonic() < deadline:
                pass
            time.sleep(attempt // 2 * 0.002)
        left_over += Path("killed/.finetune-saving").exists()
        # Even a job that is refused clears up.
        result = run(FINETUNE, *JOB, "--output", "killed")
        check(f"the folder after kill {attempt}", is_whole("killed"), result)
    check("some kills came during a save", left_over > 0)

    # As a kill leaves it between the checkpoint and the model, in a job with --overwrite.
    shutil.copytree("run", "between")
    staging = Path("between/.finetune-saving")
    staging.mkdir()
    for name in FILES - {"checkpoint"}:
        Path("between", name).rename(staging / name)
    for name in (".finetune-saving/.old-manifest", ".finetune-saving/.overwrite", "model.safetensors", "vocab.json"):
        Path("between", name).write_text("")
    run(FINETUNE, *JOB, "--output", "between")
    check("a save that has replaced the checkpoint is completed", contents("between") == contents("run"))


def check_carried_tensors():
    model = "deepseek_v3-bf16"
    folder = changed(model, num_nextn_predict_layers=1)
    stored = read_tensors(folder / "model.safetensors")
    router = "model.layers.1.mlp.gate.weight"
    stored[router] = ("F32", stored[router][1], [i % 7 / 8 for i in range(len(stored[router][2]))])
    write_tensors(folder / "model.safetensors", stored)
    training(model, "--steps", 1, "--output", "plain", folder=folder)
    config = json.loads(Path("plain/config.json").read_text())
    check("the config of what was written", (config["num_nextn_predict_layers"], config["dtype"]) == (0, "float32"))

    extra = {"model.layers.5.eh_proj.weight": ("F16", [3], [1, 2, 3]), "model.layers.5.seen": ("BOOL", [1], [True])}
    write_tensors(folder / "model.safetensors", stored | extra)
    for name, flags in (("wide", "--pp 2 --tp 2"), ("narrow", "--bf16 --dp 2 --fsdp"), ("kept", "--keep-dtypes")):
        result = training(model, *flags.split(), "--steps", 2, "--save-every", 1, "--output", name, folder=folder)
        written = read_tensors(Path(name, "model.safetensors")) if result.returncode == 0 else {}
        check(f"untrained tensors with {flags}", {key: written.get(key) for key in extra} == extra, result)
        expected = {key: "F32" if name == "wide" else tensor[0] for key, tensor in stored.items()}
        check(f"types with {flags}", {key: written[key][0] for key in written.keys() - extra.keys()} == expected)
        config = json.loads(Path(name, "config.json").read_text())
        dtype = "float32" if name == "wide" else "bfloat16"
        check(f"the config with {flags}", (config["num_nextn_predict_layers"], config["dtype"]) == (1, dtype))

    folder = changed("gpt2-f32")
    stored = read_tensors(folder / "model.safetensors")
    value_head = {"v_head.weight": ("F16", [1, 21], [0.5] * 21)}
    second_table = {"lm_head.weight": stored["transformer.wte.weight"]}
    write_tensors(folder / "model.safetensors", stored | value_head | second_table)
    run(FINETUNE, "--model", folder, *DATA, "--steps", 1, "--output", "value")
    # Each save replaces the file that the tensor is copied from.
    own = ["--model", "value", "--resume", "value", "--output", "value"]
    result = run(FINETUNE, *own, *DATA, "--steps", 3, "--save-every", 1)
    written = read_tensors(Path("value/model.safetensors"))
    untrained = {name: written[name] for name in written.keys() - stored.keys()}
    check("a value head stays, and a tied table's stale copy goes", untrained == value_head, result)
    check("a run whose output is its --model", saved_step("value") == 3, result)


def check_on_cpu():
    for each in (check_existing, check_stopping, check_lost_batches, check_kills, check_carried_tensors):
        each()
    if MPIRUN:
        check_stopping_mpirun()
    else:
        print("skipped: stopping mpirun, which is not installed")
        tally["skipped"] += 1


def check_on_gpus():
    result = run(FINETUNE, *JOB, "--steps", 2, "--save-every", 1, "--dp", 2, "--output", "run")
    check("a run that saves twice", result.returncode == 0 and is_whole("run"), result)


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
