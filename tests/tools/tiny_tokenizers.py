"""Trains tiny tokenizers, and lists the pipelines and texts on which ours is compared with the tokenizers package."""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

Json = dict[str, Any]

TEXTS = [
    "",
    " ",
    "The ranks don't wait; they're sure it's done, and I'LL say WE'VE 'd 'Tis it'\u017f.",
    "  two  spaces,\ttabs \t\n\n and\r\nline ends \n\n\n   indented\n  ",
    "template <class T>\nauto f(T&& x) { return x->y[0] += .5e-3 * __z__; }  // a-b--c---d\n",
    "1 22 333 4444 55555 3.14159 1,000,000 x86_64 \u0663\u0664\u0665\u0666 \u00bd\u00b2 \u2163 \uff11\uff12",
    "\U0001f600\U0001f44d\U0001f3fd \U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1ef\U0001f1f5 \u2764\ufe0f!",
    "分片的张量。これはテンソルです、ABC한국어 \u1112\u1161\u11ab \uac00\u11a7 \U00020000",
    "caf\u00e9 cafe\u0301 a\u0307\u0323 \u0301x \u212b \ufb01 \u0958 \u0915\u093f\u0924\u093e\u092c \u0e19\u0e49\u0e33",
    "a\u00a0b \u2003c\u3000\u3000d\u0085e \u180e\u180e f\u200bg\u2028 \ufeffh\x00\x04\x1c\x1f \x7f",
    "new: \U0001fa77! !\U0001fae9 a\U00031350b \U0002ebf0\u4e00 1\U0001e4f0 a\u1df6\u0323 a\u0301\u1ac0 \u32ff",
    "<|end|>a<|end|> <|end|><|end|>x <|en <|end|>more",
    "a <left>  b  <right>  <left>c word words sword _word word. \u00e9word <cafe\u0301> <caf\u00e9> tensor",
]

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def split(pattern: str, behavior: str = "Isolated", invert: bool = False, kind: str = "Regex") -> Json:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def byte_level(regex: bool = False, prefix: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def cut(*steps: Json, regex: bool = False, prefix: bool = False) -> Json:
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, byte_level(regex, prefix)]}}


def added(content: str, *flags: str) -> Json:
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": 0, "content": content, **{name: name in flags for name in names}}


def template(before: list[int], after: list[int]) -> Json:
    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [{"SpecialToken": {"id": "before", "type_id": 0}}, text, {"SpecialToken": {"id": "after", "type_id": 0}}]
    tokens = {n: {"id": n, "ids": ids, "tokens": [n] * len(ids)} for n, ids in (("before", before), ("after", after))}
    steps = [byte_level(), {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}]
    return {"post_processor": {"type": "Sequence", "processors": steps}}


def families() -> dict[str, Json]:
    """Each family's pipeline, as a JSON merge patch."""
    return {
        "gpt2": {"pre_tokenizer": byte_level(regex=True), "post_processor": byte_level()},
        "smollm2": cut({"type": "Digits", "individual_digits": True}, regex=True),
        "llama3": {**cut(split(LLAMA3)), **template([0], []), "model": {"ignore_merges": True}},
        "qwen2": {**cut(split(LLAMA3.replace("{1,3}", ""))), "normalizer": {"type": "NFC"}},
        "deepseek_v3": {**cut(*map(split, DEEPSEEK)), "normalizer": {"type": "Sequence", "normalizers": []}},
    }


def pipelines() -> dict[str, Json]:
    """The families, and each option that they leave out."""
    patches = families()
    for behavior in ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"):
        patches[behavior] = cut(split(r"[\s-]|x*", behavior))
        patches[f"{behavior}, inverted"] = cut(split(r"[\s-]", behavior, invert=True))
    for form in ("NFD", "NFKC", "NFKD"):
        patches[form] = {"normalizer": {"type": form}}
    patches["NFKD, then NFC"] = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKD"}, {"type": "NFC"}]}}
    patches["a literal"] = cut(split(".", kind="String"), split(") {", kind="String"))
    patches["anchors and escapes"] = cut(split(r"^.|.$|\u00e9\v?|\d\d|(?<=a)[^\S\n]"))
    patches["runs of digits"] = cut({"type": "Digits", "individual_digits": False}, regex=True, prefix=True)
    patches["a closing token"] = template([0, 5], [7])
    tokens = [added("<|end|>", "special"), added("<|end|>more", "special"), added("<|e", "normalized")]
    tokens += [added("<left>", "lstrip"), added("<right>", "rstrip"), added("word", "single_word", "normalized")]
    tokens += [added("<cafe\u0301>", "normalized"), added("a-b"), added("y")]
    patches["added tokens"] = {"added_tokens": tokens, "normalizer": {"type": "NFC"}, **cut(regex=True, prefix=True)}
    return patches


def patched(document: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(document) if isinstance(document, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = patched(result.get(key), value)
    return result


def load(document: Json) -> Any:
    return Tokenizer.from_str(json.dumps(document))


def train(size: int, within_words: bool) -> Json:
    """Merges that cross words make a wrong cut show in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=within_words)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<|end|>"]}
    trainer = trainers.BpeTrainer(vocab_size=size, max_token_length=6, show_progress=False, **options)
    tokenizer.train_from_iterator(TEXTS, trainer)
    document: Json = json.loads(tokenizer.to_str())
    return document


def write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def write_cases(folder: Path) -> None:
    """Writes tokenizer.json, and cases.json with the ids of each text under each patch to it."""
    base = train(640, within_words=False)
    # No merge makes this token, so only ignore_merges finds it.
    base["model"]["vocab"]["\u0120tensor"] = len(base["model"]["vocab"])
    patches = pipelines()
    patches["merges as strings"] = {"model": {"merges": [" ".join(pair) for pair in base["model"]["merges"]]}}
    lacking = {"vocab": dict.fromkeys(("T", "h")), "merges": []}
    patches["missing bytes"] = {"model": lacking}
    patches["an unknown token"] = {"model": {**lacking, "unk_token": "?"}}
    patches["fused unknown tokens"] = {"model": {**lacking, "unk_token": "?", "fuse_unk": True}}
    cases = []
    for name, patch in patches.items():
        tokenizer = load(patched(base, patch))
        cases.append({"name": name, "patch": patch, "ids": [tokenizer.encode(text).ids for text in TEXTS]})
    draw = random.Random(0)
    noise = [[draw.randrange(1, 660) for _ in range(draw.randrange(40))] for _ in range(60)]
    decoded = [{"ids": ids, "text": load(base).decode(ids)} for ids in noise]
    folder.mkdir(parents=True)
    write_json(folder / "tokenizer.json", base)
    write_json(folder / "cases.json", {"texts": TEXTS, "cases": cases, "decoded": decoded})


def folders() -> dict[str, Json]:
    """The files of each folder. Its tokenizer.json is a patch to GPT-2's pipeline."""

    def config(name: str = "PreTrainedTokenizerFast", /, **settings: Any) -> Json:
        return {"tokenizer_config.json": {"tokenizer_class": name, **settings}}

    def token(content: str, *flags: str) -> Json:
        return {key: value for key, value in added(content, *flags).items() if key != "id"}

    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_to_multiple_of": 8, "pad_id": 0, "pad_type_id": 0}
    left_over = {"truncation": truncation, "padding": {**padding, "pad_token": "<pad>"}}
    decoder = {"1000": token("<b>", "rstrip"), "641": token("<a>", "special"), "0": token("<|end|>", "lstrip")}
    roles = {"pad_token": "<pad>", "eos_token": "<a>", "bos_token": {"__type": "AddedToken", **token("<b>", "lstrip")}}
    listed = {"additional_special_tokens": ["<c>", "word"]}
    legacy = {"special_tokens_map.json": {"eos_token": token("<pad>", "rstrip"), **listed}}
    legacy_ids = {"added_tokens.json": {"<a>": 642, "<b>": 641}}
    qwen2 = {"config.json": {"model_type": "qwen2"}, "tokenizer.json": families()["qwen2"]}
    return {
        "left-over truncation and padding": {"tokenizer.json": left_over, **config()},
        "added_tokens_decoder": config(added_tokens_decoder=decoder),
        "special tokens that tokenizer.json lacks": config(**roles, **listed, image_token="<d>"),
        "extra_special_tokens as a list": config(extra_special_tokens=["<d>", "<a>"], **listed),
        "extra_special_tokens by name": config(extra_special_tokens={"tool_token": "<c>"}, eos_token="<d>"),
        "the older files": {**config(eos_token="<d>"), **legacy, **legacy_ids},
        "the older files under added_tokens_decoder": {**config(added_tokens_decoder={}), **legacy, **legacy_ids},
        "split_special_tokens": {**config(split_special_tokens=True, eos_token="<a>"), **legacy_ids},
        "GPT-2's class": config("GPT2Tokenizer", add_prefix_space=True),
        "GPT-2's class by model_type": {"config.json": {"model_type": "gpt2"}, "tokenizer_config.json": {}},
        "Qwen2's class": {**qwen2, **config("Qwen2Tokenizer", add_prefix_space=True, unk_token=None, eos_token="<a>")},
        "add_prefix_space in another class": config(add_prefix_space=True),
        "add_bos_token": config(add_bos_token=True, add_eos_token=True, bos_token="<|end|>", eos_token="<|end|>"),
    }


def write_folder_cases(folder: Path) -> None:
    """Writes folders.json, with the ids that AutoTokenizer gives in each of those folders."""
    base = patched(json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")), families()["gpt2"])
    text = "words <|end|> a <a> b <b> c<c><d> <pad> sword<|endoftext|>"
    cases = []
    for name, given in folders().items():
        files = {"config.json": {"model_type": "llama"}, "tokenizer.json": {}, **given}
        files["tokenizer.json"] = patched(families()["gpt2"], files["tokenizer.json"])
        with tempfile.TemporaryDirectory() as scratch:
            for file, content in files.items():
                write_json(Path(scratch, file), patched(base, content) if file == "tokenizer.json" else content)
            cases.append({"name": name, "files": files, "ids": AutoTokenizer.from_pretrained(scratch)(text).input_ids})
    write_json(folder / "folders.json", {"text": text, "cases": cases})
