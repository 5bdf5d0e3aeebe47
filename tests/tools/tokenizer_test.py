"""Compares our tokenizer with the tokenizers package: two published ones, and a tiny one under each pipeline."""

import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import tiny_tokenizers
from huggingface_hub import hf_hub_download

PRETRAINED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
ROOT = Path(__file__).resolve().parents[2]


def short_texts(draw, count):
    """Random mixtures of pieces of the hard texts."""
    whole = "".join(tiny_tokenizers.TEXTS) + "<|endoftext|><|im_start|>"
    starts = ([draw.randrange(len(whole)) for _ in range(draw.randrange(12))] for _ in range(count))
    return tiny_tokenizers.TEXTS + ["".join(whole[at : at + draw.randrange(14)] for at in row) for row in starts]


def character_texts(draw):
    """Characters of every kind and age, among neighbours of other kinds. Ideographs and syllables are sampled."""
    dense = [*range(0x3400), *range(0xA000, 0xAC00), *range(0xF900, 0x12000), *range(0x1D000, 0x1FC00)]
    sparse = [*range(0x3400, 0xD800, 23), *range(0x12000, 0x1D000, 23), *range(0x20000, 0x323B0, 97)]
    # Which of the very newest characters the package knows depends on its build.
    known = [c for c in map(chr, dense + sparse) if unicodedata.category(c) != "Cn" or ord(c) >= 0x1F300]
    pieces = [c + draw.choice(("", " ", "a", "1", "!", "'s", "\n", "\u0301", "\u0323")) for c in known]
    return ["".join(pieces[at : at + 16]) for at in range(0, len(pieces), 16)]


def long_texts(draw):
    """This project's prose and code, and words on which a quadratic algorithm would not finish."""
    files = [ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("include/typeshard/sharding/*.hpp"))]
    runs = ["a" * 100_000, " " * 100_000 + "x", "".join(draw.choices("acgt", k=100_000)), "\u5f20\u91cf" * 20_000]
    return [file.read_text(encoding="utf-8") for file in files] + runs


def compare(program, name, document, texts):
    tokenizer = tiny_tokenizers.load(document)
    with tempfile.TemporaryDirectory() as folder:
        tiny_tokenizers.write_json(Path(folder) / "tokenizer.json", document)
        request = b"".join(b"%d\n%s" % (len(text.encode()), text.encode()) for text in texts)
        result = subprocess.run([program, folder], input=request, capture_output=True, timeout=120, check=False)
    lines = result.stdout.splitlines()
    if result.returncode != 0 or len(lines) != len(texts):
        print(f"{name}: FAILED with status {result.returncode}: {result.stderr.decode(errors='replace')}")
        return "failed"
    expected = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    wrong = [text for text, line, ids in zip(texts, lines, expected) if list(map(int, line.split())) != ids]
    verdict = f"FAILED on {len(wrong)}, such as {min(wrong, key=len)[:200]!a}" if wrong else "the same"
    print(f"{name}: {sum(map(len, expected))} ids of {len(texts)} texts: {verdict}", flush=True)
    return "failed" if wrong else "passed"


def main():
    program = Path(sys.argv[1]).resolve()
    draw = random.Random(0)
    short = short_texts(draw, 500)
    varied = short + character_texts(draw)
    tally = Counter()
    tiny = json.loads((ROOT / "tests/models/fixtures/tokenizers/tokenizer.json").read_text(encoding="utf-8"))
    for name, patch in tiny_tokenizers.pipelines().items():
        texts = varied if name in tiny_tokenizers.families() or name.startswith("NF") else short
        tally[compare(program, f"tiny, {name}", tiny_tokenizers.patched(tiny, patch), texts)] += 1
    for name in PRETRAINED:
        try:
            document = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_text(encoding="utf-8"))
        except Exception as error:
            print(f"{name}: skipped, as it could not be downloaded: {error}")
            tally["skipped"] += 1
        else:
            tally[compare(program, name, document, varied + long_texts(draw))] += 1
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
