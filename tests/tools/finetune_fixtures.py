"""Rewrites tests/models/finetune, the fixtures of finetune's own tests.

usage: finetune_fixtures.py RELEASED, which is examples/finetune.cpp as commit 39ad251 builds it

  labels.safetensors       batches for gpt2-f32 whose prompts and padding have labels of -100
  release/model, text.txt  a tiny GPT-2, which takes the tokenizer of gpt2-f32, and a text
  release/output           what RELEASED saves after two steps on them, without the tokenizer
  losses.json              transformers' losses on those batches, and RELEASED's when it is not stopped
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import FIXTURES, LEARNING_RATE, load_model, randomize

TARGET = FIXTURES.parent / "finetune"
TEXT = "Seven ranks met at noon; 42 quit, and a zebra wove by. Why? Nobody knew, or so the old clerk had it.\n"


def write_labels() -> list[float]:
    """The rows have from none to all of their targets, and some labels differ from their ids."""
    ids = load_file(FIXTURES / "gpt2-f32" / "reference.safetensors")["input_ids"][:4].clone()
    labels = ids.clone()
    for step in range(len(ids)):
        for row, (prompt, end) in enumerate([(11, 13), (13, 13), (0, 13), (2, 5), (6, 12)]):
            labels[step, (row + step) % 5, :prompt] = -100
            labels[step, (row + step) % 5, end:] = -100
    labels[:, :, 4] = torch.where(labels[:, :, 4] < 0, -100, 7)
    save_file({"input_ids": ids, "labels": labels}, TARGET / "labels.safetensors")

    model = load_model(FIXTURES / "gpt2-f32", torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    losses = []
    for batch, targets in zip(ids, labels):
        loss = model(batch, labels=targets).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(round(loss.item(), 6))
    return losses


def write_release(program: str, folder: Path) -> list[float]:
    sizes = {"n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 9, "vocab_size": 293}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    with torch.no_grad():
        randomize(model)
    model.save_pretrained(folder / "model")
    (folder / "model" / "generation_config.json").unlink()
    shutil.copy(FIXTURES / "gpt2-f32" / "tokenizer.json", folder / "model")
    (folder / "text.txt").write_text(TEXT)
    flags = ["--model", "model", "--text", "text.txt", "--batch", "2", "--sequence", "9", "--lr", "0.05", "--bf16"]
    subprocess.run([program, *flags, "--steps", "2", "--output", "output"], cwd=folder, check=True)
    printed = subprocess.check_output([program, *flags], cwd=folder, text=True)
    for tokenizer in folder.glob("*/tokenizer.json"):
        tokenizer.unlink()
    return [float(line.split()[3]) for line in printed.splitlines()]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    shutil.rmtree(TARGET, ignore_errors=True)
    TARGET.mkdir()
    losses = {"labels": write_labels(), "release": write_release(str(Path(sys.argv[1]).resolve()), TARGET / "release")}
    (TARGET / "losses.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    main()
