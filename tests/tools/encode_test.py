"""Compares the encode example with transformers, on tiny random models and on three pretrained ones.

usage: encode_test.py PROGRAM
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

PROGRAM = sys.argv[1]
COUNTS = Counter()


def report(name, problem):
    COUNTS["failed" if problem else "passed"] += 1
    if problem:
        print(f"FAILED {name}: {problem}")


def encode(folder, inputs, work, ranks=2, output="out.safetensors"):
    save_file({name: x.contiguous().clone() for name, x in inputs.items()}, work / "in.safetensors")
    files = ["--input", work / "in.safetensors", "--output", work / output]
    command = [PROGRAM, "--model", folder, "--ranks", str(ranks), *files]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def compare(name, folder, inputs, work, all_ranks):
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)(**inputs).last_hidden_state
    for ranks in all_ranks:
        run = encode(folder, inputs, work, ranks)
        problem = run.stderr or "it crashed"
        if run.returncode == 0:
            got = load_file(work / "out.safetensors")["last_hidden_state"]
            error = float((got - expected).abs().max()) if got.shape == expected.shape else float("inf")
            problem = "" if error <= 1e-4 else f"it differs by {error}"
            print(f"encode: {name} on {ranks} ranks is within {error:.1e}")
        report(f"{name} on {ranks} ranks", problem)


def text(vocabulary, tokens, lengths):
    mask = torch.arange(tokens) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1, vocabulary, mask.shape) * mask, "attention_mask": mask.long()}


def tiny(model, folder):
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return folder


def tiny_models(work):
    sizes = {"hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 7, "num_hidden_layers": 2}
    inputs = text(11, 9, [9, 2, 5])
    left = {name: x.flip(1) for name, x in inputs.items()}
    left.update(token_type_ids=torch.randint(2, (3, 9)), attention_mask=left["attention_mask"].bool())
    bert = tiny(
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=11, hidden_act="relu", **sizes)), work / "bert"
    )
    compare("BERT with a head, padded on the left", bert, left, work, (1, 2, 5))
    compare(
        "BERT with a mask of floats", bert, {**inputs, "attention_mask": inputs["attention_mask"].float()}, work, (3,)
    )

    config = transformers.ViTConfig(image_size=(9, 6), patch_size=(4, 2), num_channels=2, qkv_bias=False, **sizes)
    vit = tiny(transformers.ViTModel(config), work / "vit")
    compare("an oblong ViT", vit, {"pixel_values": torch.randn(2, 2, 9, 6)}, work, (1, 2, 5))

    sizes = {
        "vocab_size": 11,
        "d_model": 10,
        "d_kv": 4,
        "num_heads": 3,
        "d_ff": 7,
        "num_layers": 1,
        "num_decoder_layers": 2,
    }
    t5 = tiny(
        transformers.T5Model(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)).bfloat16(), work / "t5"
    )
    target = {f"decoder_{name}": x for name, x in text(11, 140, [140, 3]).items()}
    compare("a gated T5 in bf16", t5, {**text(11, 150, [70, 150]), **target}, work, (1, 2, 5))

    def refused(words, *arguments, **options):
        run = encode(*arguments, work, **options)
        report(
            f"refusing with {words!r}", "" if run.returncode == 1 and words in run.stderr else f"it said {run.stderr!r}"
        )

    refused("'labels' is not one of", bert, {**inputs, "labels": inputs["input_ids"]})
    refused("holds 11; expected 0 to 10", bert, {"input_ids": torch.tensor([[1, 11]])})
    refused("expected [batch, tokens]", bert, {"input_ids": torch.tensor([1])})
    refused("expected [3, 9]", bert, {**inputs, "attention_mask": torch.ones(3, 8).long()})
    refused("context holds 512", bert, {"input_ids": torch.ones(1, 513).long()})
    refused("expected [1, 2, 9, 6]", vit, {"pixel_values": torch.ones(1, 2, 6, 9)})
    refused("decoder_input_ids", t5, inputs)
    refused("another --output", bert, inputs, output="in.safetensors")
    settings = json.loads((bert / "config.json").read_text())
    for key, value in (("model_type", "roberta"), ("hidden_act", "mish"), ("position_embedding_type", "relative_key")):
        (bert / "config.json").write_text(json.dumps({**settings, key: value}))
        refused(key, bert, inputs)


def main():
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pretrained = {
        "sentence-transformers/all-MiniLM-L6-v2": text(30522, 130, [130, 7, 40]),
        "google/vit-base-patch16-224": {"pixel_values": torch.rand(1, 3, 224, 224) * 2 - 1},
        "google-t5/t5-small": {**text(32000, 40, [40, 9]), "decoder_input_ids": torch.randint(32000, (2, 21))},
    }
    with tempfile.TemporaryDirectory() as work:
        tiny_models(Path(work))
        for name, inputs in pretrained.items():
            try:
                folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
            except OSError as error:
                print(f"skipped {name}: {error}")
                COUNTS["skipped"] += 1
                continue
            compare(name, folder, inputs, Path(work), (1, 5))
    print(f"{COUNTS['passed']} passed, {COUNTS['failed']} failed, {COUNTS['skipped']} skipped")
    sys.exit(COUNTS["failed"] > 0)


if __name__ == "__main__":
    main()
