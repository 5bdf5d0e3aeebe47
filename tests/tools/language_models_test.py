"""Compares generate and finetune with transformers on two pretrained models, and loads what finetune writes.

usage: language_models_test.py GENERATE FINETUNE
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tiny_models import FIXTURES, fine_tune, load_model

GENERATE, FINETUNE = sys.argv[1:3]
PRETRAINED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "Once upon a time, in 1742, three friends set out to build a bridge over the river. Each of them"
NEW_TOKENS = 64
LEARNING_RATE = 5e-5
tally = Counter()


def run(*command):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=1800, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} ended with status {result.returncode}: {result.stderr}")
    return result


def check(passed, measured):
    tally["passed" if passed else "failed"] += 1
    print(measured if passed else f"FAILED {measured}", flush=True)


def memory_ratio(notes):
    """The resident peak without the cache, over the weights."""
    weights, cache, resident = (
        float(re.search(rf"{kind} (\S+) MB", notes)[1]) for kind in ("weights", "cache", "resident")
    )
    return (resident - cache) / weights


def check_generation(name, model, tokenizer, scratch):
    prompt = tokenizer(PROMPT, return_tensors="pt")
    expected = model(**prompt).logits[0]
    tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(expected) :].tolist()
    check(len(tokens) == NEW_TOKENS, f"{name}: transformers gives {len(tokens)} tokens")
    given = [GENERATE, "--model", name, "--max-tokens", NEW_TOKENS]
    ids = ",".join(map(str, prompt["input_ids"][0].tolist()))
    for ranks in (1, 2, 3, 4):
        result = run(*given, "--ranks", ranks, "--token-ids", ids, "--logits", scratch / "logits.safetensors")
        error = (load_file(scratch / "logits.safetensors")["logits"] - expected).abs().max() / expected.abs().max()
        check(error <= 1e-4, f"{name} on {ranks} ranks: logits within {error:.1e}")
        check(result.stdout == ",".join(map(str, tokens)) + "\n", f"{name} on {ranks} ranks: the same tokens")
    stored = []
    for ranks in range(1, 9):
        once = ["--model", name, "--max-tokens", 1, "--token-ids", ids, "--logits", scratch / "logits.safetensors"]
        run(GENERATE, *once, "--ranks", ranks, "--reproducible")
        stored.append(load_file(scratch / "logits.safetensors")["logits"].clone())
    error = (stored[0] - expected).abs().max() / expected.abs().max()
    is_same = all(torch.equal(logits, stored[0]) for logits in stored)
    check(is_same and error <= 1e-4, f"{name} with --reproducible: the same logits on 1 to 8 ranks, within {error:.1e}")
    text = run(*given, "--ranks", 2, "--prompt", PROMPT).stdout
    check(text == tokenizer.decode(tokens, clean_up_tokenization_spaces=False) + "\n", f"{name}: the same text")
    for ranks in (1, 4):
        ratio = memory_ratio(
            run(GENERATE, "--model", name, "--ranks", ranks, "--prompt", PROMPT * 14, "--max-tokens", 4).stderr
        )
        check(ratio <= 1.15, f"{name} on {ranks} ranks: memory is {ratio:.3f} times the weights, plus the cache")


def check_training(name, model, tokenizer, scratch):
    """Three rows do not divide by dp, nor 23 inputs by tp."""
    ids = tokenizer((Path(__file__).parents[2] / "LICENSE").read_text().replace("  ", "")[:4000])["input_ids"]
    batches = torch.tensor(ids[: 10 * 3 * 24]).reshape(10, 3, 24)
    save_file({"input_ids": batches}, scratch / "batches.safetensors")
    given = ["--model", name, "--batches", scratch / "batches.safetensors", "--lr", LEARNING_RATE]
    printed = run(FINETUNE, *given, "--dp", 2, "--tp", 2, "--fsdp").stdout
    losses = torch.tensor([float(line.split()[3]) for line in printed.splitlines()])
    error = (losses - fine_tune(model, batches, LEARNING_RATE)).abs().max()
    check(error <= 1e-3, f"{name} on dp 2 x tp 2 with FSDP: 10 losses within {error:.1e}")


def check_output(folder, scratch):
    reference = load_file(folder / "reference.safetensors")
    save_file({"input_ids": reference["input_ids"]}, scratch / "batches.safetensors")
    given = ["--model", folder, "--batches", scratch / "batches.safetensors", "--lr", reference["learning_rate"].item()]
    run(FINETUNE, *given, "--dp", 2, "--tp", 2, "--fsdp", "--steps", 5, "--output", scratch / folder.name)
    # The default implementation of experts refuses rows that are not a multiple of 16 bytes.
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        scratch / folder.name, dtype="auto", output_loading_info=True, experts_implementation="eager"
    )
    batch = reference["input_ids"][5]
    error = (model.eval()(batch, labels=batch).loss - reference["losses"][5]).abs()
    is_whole = model.dtype == torch.float32 and not any(loading.values())
    check(is_whole and error <= 1e-3, f"{folder.name}: transformers loads the output, whose loss is within {error:.1e}")


def check_masks(folder, scratch):
    """Padded and packed rows, against transformers on each document alone."""
    # Each row's padding on the left, and its documents' first positions and lengths.
    rows = [(0, [(0, 14)]), (5, [(3, 9)]), (0, [(0, 6), (0, 1), (0, 4)]), (2, [(4, 5), (0, 7)]), (0, [(0, 3)])]
    ids = load_file(folder / "reference.safetensors")["input_ids"].flatten()[: 2 * len(rows) * 14].reshape(2, -1, 14)
    mask, positions, documents = torch.zeros_like(ids).bool(), torch.ones_like(ids), []
    for row, (at, sizes) in enumerate(rows):
        for first, length in sizes:
            mask[:, row, at : at + length] = True
            positions[:, row, at : at + length] = torch.arange(first, first + length)
            documents += [(slice(row, row + 1), slice(at, at + length))] * (length > 1)
            at += length
    save_file({"input_ids": ids, "attention_mask": mask, "position_ids": positions}, scratch / "batches.safetensors")

    model, expected = load_model(folder, torch.float32), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for batch in ids:
        with torch.enable_grad():
            logits = [model(batch[at], position_ids=positions[0][at]).logits[0, :-1] for at in documents]
            loss = torch.nn.functional.cross_entropy(
                torch.cat(logits), torch.cat([batch[at][0, 1:] for at in documents])
            )
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
    for layout in (
        "--dp 1 --tp 1",
        "--dp 2 --cp 2 --tp 2 --fsdp --recompute",
        "--pp 2 --cp 3 --micro-batches 3 --zero-bubble",
    ):
        printed = run(
            FINETUNE, "--model", folder, "--batches", scratch / "batches.safetensors", "--lr", 2e-3, *layout.split()
        )
        losses = torch.tensor([float(line.split()[3]) for line in printed.stdout.splitlines()])
        error = (losses - torch.tensor(expected)).abs().max()
        check(error <= 1e-3, f"{folder.name} with masks and {layout}: losses within {error:.1e}")


def check_large_text(scratch):
    """The unoptimised programs of the other suites would take minutes."""
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    (scratch / "large.txt").write_text(text * (100_000_000 // len(text)))
    limited = ["sh", "-c", 'ulimit -v 500000 && exec "$@"', "sh", FINETUNE, "--model", FIXTURES / "gpt2-f32"]
    printed = run(*limited, "--text", scratch / "large.txt", "--steps", 1).stdout
    check(printed.startswith("step 1 "), "a text of 100 MB trains in 500 MB of address space")


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for reference in sorted(FIXTURES.glob("*/reference.safetensors")):
            check_output(reference.parent, scratch)
            check_masks(reference.parent, scratch)
        check_large_text(scratch)
        for name in PRETRAINED:
            try:
                folder = Path(
                    snapshot_download(
                        name,
                        allow_patterns=["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"],
                    )
                )
                (folder / "model.safetensors").stat()
            except Exception as error:
                print(f"{name}: skipped, as it could not be downloaded: {error}")
                tally["skipped"] += 1
                continue
            model = load_model(folder, torch.float32)
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_file=str(folder / "tokenizer.json"), model_input_names=["input_ids", "attention_mask"]
            )
            check_generation(name, model, tokenizer, scratch)
            check_training(name, model, tokenizer, scratch)
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
