"""Compares the train_mlp example with PyTorch, and opens its checkpoints with safetensors.

usage: train_test.py PROGRAM [--record]; with --record, PyTorch's losses are written down for the default tests.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from checkpoint_format import MANIFEST, checksum, compact, tensor_checksum
from safetensors.torch import load_file
from torch.nn import functional

STEPS, TOKENS, HIDDEN, CLASSES = 50, 45, 22, 10
TOLERANCE = 1e-4
MESHES = ((1, 1), (2, 1), (1, 3), (2, 2))
RECORD = Path(__file__).parents[1] / "train" / "fixtures" / "pytorch_losses.inc"


def batch(step):
    values = []
    for position in range(step * TOKENS * HIDDEN, (step + 1) * TOKENS * HIDDEN):
        z = 1 + position
        for _ in range(3):
            z = (z ^ (z >> 29)) * 0x9E3779B97F4A7C15 % 2**64
        values.append((z >> 48) / 16384 - 2)
    x = torch.tensor(values).reshape(TOKENS, HIDDEN)
    return x, x[:, :CLASSES].argmax(dim=1)


def train_in_pytorch(weights):
    """The losses, and the optimizer's state by the names of a checkpoint."""

    def layer(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    optimizer = torch.optim.AdamW([w.requires_grad_() for w in weights.values()], lr=3e-3)
    losses = []
    for step in range(1, STEPS + 1):
        x, labels = batch(step)
        for block in ("blocks.0", "blocks.1"):
            normed = functional.rms_norm(x, [HIDDEN], weights[f"{block}.norm"], 1e-5)
            x = x + layer(f"{block}.mlp.down", functional.gelu(layer(f"{block}.mlp.up", normed)))
        loss = functional.cross_entropy(layer("head", x), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {f"{name}.{kind}": x for name, w in weights.items() for kind, x in optimizer.state[w].items()}


def losses_of(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=300, check=False)
    if result.returncode != 0:
        print(result.stderr)
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", result.stdout, re.MULTILINE)]


def gap(found, expected):
    return max(abs(a - b) for a, b in zip(found, expected, strict=True)) if len(found) == len(expected) else 1e9


def open_checkpoint(folder):
    """The manifest, the weights and the optimizer's state, after checking them as the docs describe."""
    manifest = json.loads((folder / MANIFEST).read_text())
    assert manifest.pop("checksum") == checksum(compact(manifest))
    files = [load_file(folder / manifest[role]["file"]) for role in ("model", "optimiser")]
    for role, tensors in zip(("model", "optimiser"), files, strict=True):
        sums = {
            name: tensor_checksum("F32" if x.is_floating_point() else "I64", x.numpy().tobytes())
            for name, x in tensors.items()
        }
        assert sums == manifest[role]["tensors"]
    return manifest, *({name: x.clone() for name, x in tensors.items()} for tensors in files)


def tensor_gap(found, expected):
    if found.keys() != expected.keys() or any(found[name].shape != x.shape for name, x in expected.items()):
        return 1e9
    return max((found[name] - x).abs().max().item() for name, x in expected.items())


def interrupted_run(program, folder, stop):
    """The last step that was printed, the one that was saved, and whether a second job was refused meanwhile."""
    command = [program, "--dp", "2", "--steps", "1000000", "--checkpoint", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        first = run.stdout.readline()
        second = subprocess.run([program, "--checkpoint", folder], capture_output=True, text=True, check=False)
        run.send_signal(stop)
        lines = [first, *run.stdout]
    return len(lines), open_checkpoint(folder)[0]["progress"]["step"], "in use by another job" in second.stderr


def comparisons(program, scratch):
    """Each one's name, difference and limit. The difference is None if it could not run."""
    losses_of(program, "--steps", 0, "--checkpoint", scratch / "start")
    weights = open_checkpoint(scratch / "start")[1]
    expected, state = train_in_pytorch(weights)
    if "--record" in sys.argv:
        lines = [f"// PyTorch {torch.__version__.split('+')[0]}, by tests/tools/train_test.py --record"]
        RECORD.write_text("\n".join(lines + [f"{loss:.7f}," for loss in expected]) + "\n")
    recorded = [float(line.rstrip(",")) for line in RECORD.read_text().splitlines()[1:]]
    yield "the recorded losses", gap(recorded, expected), TOLERANCE / 10

    mpirun = shutil.which(os.environ.get("MPIRUN", "mpirun"))
    for dp, tp in MESHES:
        for fsdp in ([], ["--fsdp"]):
            name, command = " ".join([f"{dp} x {tp}", *fsdp]), [program, "--dp", dp, "--tp", tp, *fsdp]
            yield f"{name} on threads", gap(losses_of(*command), expected), TOLERANCE
            on_mpi = gap(losses_of(mpirun, "-n", dp * tp, *command), expected) if mpirun else None
            yield f"{name} on MPI", on_mpi, TOLERANCE

    saving = [program, "--checkpoint", scratch / "moved"]
    launcher = [mpirun, "-n", 4] if mpirun else []
    losses = losses_of(*launcher, *saving, "--dp", 2, "--tp", 2, "--fsdp", "--steps", 20)
    yield "resumed on another mesh", gap(losses + losses_of(*saving, "--tp", 3), expected), TOLERANCE
    _, saved_weights, saved_state = open_checkpoint(scratch / "moved")
    yield "the saved weights", tensor_gap(saved_weights, weights), TOLERANCE
    yield "the saved state", tensor_gap(saved_state, state), TOLERANCE / 100

    for stop in (signal.SIGINT, signal.SIGHUP):
        printed, saved, was_refused = interrupted_run(program, scratch / stop.name, stop)
        yield f"{stop.name} saves the last step", abs(printed - saved), 0
    yield "a second job in the folder is refused", 0 if was_refused else 1, 0


def main():
    torch.set_num_threads(1)
    tally = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name, difference, limit in comparisons(sys.argv[1], Path(scratch)):
            outcome = "skipped" if difference is None else "passed" if difference <= limit else "failed"
            print(f"{name}: {outcome}" + ("" if difference is None else f", off by {difference:.1e}"))
            tally[outcome] += 1
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
