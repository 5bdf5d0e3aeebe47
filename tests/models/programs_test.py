"""Runs generate and finetune on the tiny checkpoints, and compares them with what transformers computed.

usage: programs_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import math
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
from mpirun import ENVIRONMENT, MPIRUN

GENERATE, FINETUNE = (str(Path(program).resolve()) for program in sys.argv[1:3])
DEVICE = sys.argv[3:]
FIXTURES = Path(__file__).resolve().parent / "fixtures"
MODELS = ("gpt2-f32", "gpt2-f16-v4", "llama-bf16", "llama-f32-v4", "qwen2-f16", "qwen3-bf16")
CODES = {"F32": "f", "F64": "d", "F16": "e", "BF16": "H", "I64": "q", "BOOL": "?"}
tally = Counter()


def read_tensors(file):
    """Each tensor's type, shape and values; those of BF16 as bits."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        layout = f"<{math.prod(entry['shape'])}{CODES[entry['dtype']]}"
        values = struct.unpack_from(layout, data, start + entry["data_offsets"][0])
        tensors[name] = (entry["dtype"], entry["shape"], list(values))
    return tensors


def write_tensors(file, tensors):
    header, data = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(packed)]}
        data += packed
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return file


def reference(model, name):
    return read_tensors(FIXTURES / model / "reference.safetensors")[name][2]


def commas(ids):
    return ",".join(map(str, ids))


def command(program, *arguments, processes=0):
    launcher = [MPIRUN, "-n", str(processes)] if processes else []
    return [*launcher, program, *(a if isinstance(a, bytes) else str(a) for a in arguments), *DEVICE]


def run(program, *arguments, processes=0):
    options = {"env": ENVIRONMENT, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 200}
    words = command(program, *arguments, processes=processes)
    return subprocess.run(words, **options, encoding="utf-8", errors="replace", check=False)


def check(label, passed, result=None):
    tally["passed" if passed else "failed"] += 1
    if not passed:
        print(
            f"FAILED {label}"
            + (f", with status {result.returncode}:\n{result.stdout}{result.stderr}" if result else "")
        )


def gap(found, expected):
    if len(found) != len(expected) or not all(map(math.isfinite, found)):
        return math.inf
    return max(abs(a - b) for a, b in zip(found, expected, strict=True))


def continuation(model, *arguments, folder=None, processes=0):
    prompt = commas(reference(model, "prompt"))
    given = ["--model", folder or FIXTURES / model, "--token-ids", prompt, "--max-tokens", 24, *arguments]
    # precision_test.py has a GPU's 16-bit results.
    return run(GENERATE, *given, *(["--dtype", "float32"] if DEVICE else []), processes=processes)


def check_generation(model, ranks, *flags, on_mpi=False):
    file = Path("logits.safetensors")
    file.unlink(missing_ok=True)
    result = continuation(model, "--logits", file, "--ranks", ranks, *flags, processes=ranks if on_mpi else 0)
    label = f"{model} on {ranks} {'processes' if on_mpi else 'threads'} {flags or ''}"
    check(f"tokens of {label}", result.stdout == commas(reference(model, "tokens")) + "\n", result)
    kind, shape, expected = read_tensors(FIXTURES / model / "reference.safetensors")["logits"]
    found = read_tensors(file)["logits"] if file.exists() else ("", [], [])
    check(
        f"logits of {label}", found[:2] == (kind, shape) and gap(found[2], expected) <= 1e-4 * max(map(abs, expected))
    )
    # Two for each layer, one for the embedding and one for the choice.
    config = json.loads((FIXTURES / model / "config.json").read_text())
    collectives = 2 * config.get("n_layer", config.get("num_hidden_layers")) + 2 if ranks > 1 else 0
    check(f"collectives of {label}", f" {collectives} collectives a step" in result.stderr, result)


def losses_in(output):
    """Nothing unless every line has the stated form, and the steps count up."""
    lines = [re.fullmatch(r"step (\d+) loss (\d+\.\d{6})", line) for line in output.splitlines()]
    if not all(lines) or any(int(line[1]) != int(lines[0][1]) + i for i, line in enumerate(lines)):
        return []
    return [float(line[2]) for line in lines]


def batches_of(model):
    """A file for --batches, which takes none of the reference's other tensors."""
    file = Path(f"{model}.batches")
    if not file.exists():
        write_tensors(file, {"input_ids": read_tensors(FIXTURES / model / "reference.safetensors")["input_ids"]})
    return file


def training(model, *arguments, folder=None, processes=0):
    data = ["--batches", batches_of(model)]
    rate = [] if "--resume" in arguments else ["--lr", reference(model, "learning_rate")[0]]
    return run(FINETUNE, "--model", folder or FIXTURES / model, *data, *rate, *arguments, processes=processes)


def check_training(model, layout, processes=0, tolerance=1e-3):
    result = training(model, *layout.split(), processes=processes)
    close = gap(losses_in(result.stdout), reference(model, "losses")) <= tolerance
    check(f"losses of {model} with {layout}", close and result.stdout.startswith("step 1 "), result)


def check_output(model):
    """The next loss shows whether every tensor was written where it belongs."""
    expected = reference(model, "losses")
    training(model, "--dp", 2, "--tp", 2, "--fsdp", "--steps", 3, "--output", model)
    resumed = training(model, "--tp", 3, "--resume", model)
    check(f"{model} resumed on another mesh", gap(losses_in(resumed.stdout), expected[3:]) <= 1e-3, resumed)
    kind, (_, *shape), ids = read_tensors(FIXTURES / model / "reference.safetensors")["input_ids"]
    fourth = ids[3 * math.prod(shape) : 4 * math.prod(shape)]
    batch = write_tensors(Path("fourth.safetensors"), {"input_ids": (kind, [1, *shape], fourth)})
    loaded = run(FINETUNE, "--model", model, "--batches", batch)
    check(f"the output of {model} as a model", gap(losses_in(loaded.stdout), expected[3:4]) <= 1e-3, loaded)


def check_text():
    for model in ("gpt2-f32", "llama-bf16", "qwen2-f16"):
        texts = json.loads((FIXTURES / model / "reference.json").read_text(encoding="utf-8"))
        words = command(
            GENERATE, "--model", FIXTURES / model, "--prompt", texts["prompt"], "--max-tokens", 24, "--ranks", 2
        )
        printed = subprocess.run(words, capture_output=True, timeout=200, check=False).stdout
        check(f"the text of {model}", printed == (texts["continuation"] + "\n").encode())
    given = ["--model", FIXTURES / "llama-bf16", "--text", "story.txt", "--batch", 3, "--sequence", 20, "--steps", 8]
    given += ["--lr", 1e-3]
    alone, split = (losses_in(run(FINETUNE, *given, *layout).stdout) for layout in ([], ["--dp", 2, "--tp", 2]))
    check("learning a text", len(alone) == 8 and alone[-1] < alone[0] - 1 and gap(split, alone) <= 1e-3)


def check_sampling():
    model = "llama-bf16"
    greedy = commas(reference(model, "tokens")) + "\n"
    for options in ("--temperature 1.5", "--top-k 7", "--top-p 0.9", "--repetition-penalty 3"):
        alone, split = (continuation(model, *options.split(), "--seed", 5, "--ranks", ranks) for ranks in (1, 4))
        check(f"{options} on 1 and 4 ranks", alone.returncode == 0 and greedy != alone.stdout == split.stdout, split)
    seeds = [continuation(model, "--top-k", 7, "--seed", seed).stdout for seed in (1, 2)]
    check("seeds", seeds[0] != seeds[1])


def check_shares():
    for model, shares in zip(MODELS, ("2,1", "0,1", "1,0,3", "1,2,2,7", "0,0,1", "1,1,5,1,1,1"), strict=True):
        check_generation(model, shares.count(",") + 1, "--shares", shares)
    options = ("--top-p", 0.9, "--seed", 5)
    alone, split = (continuation("llama-bf16", *options, *more) for more in ((), ("--shares", "0,1,4")))
    implies_ranks = "0 collectives" in alone.stderr and " 0 collectives" not in split.stderr
    check("sampling with --shares alone", implies_ranks and alone.stdout == split.stdout, split)


def changed(model, **settings):
    folder = Path(tempfile.mkdtemp(dir=".")) / model
    shutil.copytree(FIXTURES / model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def check_long_prompt():
    """A prompt that is read in parts goes on as if its end had been decoded. RoPE stretches the 160 to 400."""
    folder = changed("llama-f32-v4", max_position_embeddings=160, eos_token_id=None)
    prompt = [(7 * i * i + i) % 61 for i in range(100)]
    decoded = run(GENERATE, "--model", folder, "--token-ids", commas(prompt), "--max-tokens", 999)
    tokens = [int(token) for token in re.findall(r"\d+", decoded.stdout)]
    check("stopping at the context's end", len(tokens) == 301 and "context" in decoded.stderr, decoded)
    for extra in (["--ranks", 4], ["--ranks", 2, "--threads", 3, "--logits", "long.safetensors"]):
        read = run(
            GENERATE, "--model", folder, "--token-ids", commas(prompt + tokens[:190]), "--max-tokens", 20, *extra
        )
        check(f"a long prompt with {extra}", read.stdout == commas(tokens[190:210]) + "\n", read)


def check_stored_forms():
    model = "llama-f32-v4"
    tensors = read_tensors(FIXTURES / model / "model.safetensors")
    tied = changed(model, tie_word_embeddings=True)
    table = tensors.pop("model.embed_tokens.weight")
    del tensors["lm_head.weight"]
    outputs = set()
    for names in (["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]):
        write_tensors(tied / "model.safetensors", tensors | {f"{name}.weight": table for name in names})
        outputs.add(continuation(model, folder=tied).stdout)
    check("a tied table under either name or both", len(outputs) == 1 and outputs != {""})


def refused(cause, program, *arguments):
    result = run(program, *arguments)
    check(
        f"the refusal that names '{cause}'",
        result.returncode > 0 and cause in result.stderr and not result.stdout,
        result,
    )


def check_refusals():
    gpt2 = ["--model", FIXTURES / "gpt2-f32"]
    for cause, *arguments in (
        ("too long", "--token-ids", commas([1] * 68)),
        ("293, at index 1 of the prompt, is out of range", "--token-ids", "1,293"),
        ("-1, at index 0", "--token-ids=-1"),
        ("'x' is not a token id", "--token-ids", "1,x"),
        ("'' is not a token id", "--token-ids", ""),
        ("is not a token id", "--token-ids", 2**63),
        ("token id 300, at index 1", "--token-ids", " 1 , 0300\n"),
        ("empty", "--prompt", ""),
        ("UTF-8", "--prompt", b"caf\xe9"),
        ("--prompt", "--max-tokens", 1),
        ("Exactly 1 option", "--prompt", "a", "--token-ids", 1),
        ("--rank", "--token-ids", 1, "--rank", 2),
        ("--ranks", "--token-ids", 1, "--ranks"),
        ("--ranks", "--token-ids", 1, "--ranks", 1, "--ranks=2"),
        ("--ranks: Value 2x", "--token-ids", 1, "--ranks", "2x"),
        ("given 2 for 3 ranks", "--token-ids", 1, "--ranks", 3, "--shares", "2,1"),
        ("--shares are all 0", "--token-ids", 1, "--shares", "0,0"),
        ("--seed", "--token-ids", 1, "--seed", "x"),
        ("top_p", "--token-ids", 1, "--top-p", "nan"),
        ("--device", "--token-ids", 1, "--device", "tpu"),
        ("nowhere", "--token-ids", 1, "--logits", "nowhere/logits", "--ranks", 3),
    ):
        refused(cause, GENERATE, *gpt2, *arguments)
    helped = run(GENERATE, "--help")
    check("generate --help", helped.returncode == 0 and "--token-ids" in helped.stdout, helped)
    refused("hf download nobody/nothing", GENERATE, "--model", "nobody/nothing", "--token-ids", 1)
    for model, setting, value, cause in (
        ("gpt2-f32", "n_layer", 1, "n_layer"),
        ("gpt2-f32", "n_positions", 2**31, "n_positions"),
        ("gpt2-f32", "tie_word_embeddings", False, "tie_word_embeddings"),
        ("llama-bf16", "num_hidden_layers", 6, "num_hidden_layers"),
        ("llama-bf16", "vocab_size", 2**31, "vocab_size"),
        ("llama-bf16", "num_key_value_heads", 9, "num_key_value_heads"),
        ("llama-bf16", "intermediate_size", 44, "intermediate_size"),
        ("llama-bf16", "attention_bias", True, "q_proj.bias"),
        ("llama-f32-v4", "mlp_bias", False, "down_proj.bias"),
        ("qwen3-bf16", "hidden_act", "relu", "hidden_act"),
    ):
        refused(cause, GENERATE, "--model", changed(model, **{setting: value}), "--token-ids", 1, "--ranks", 2)

    Path("blank").write_bytes(b"")
    Path("latin").write_bytes(b"caf\xe9 au lait")
    for cause, *arguments in (
        ("empty", "--text", "blank"),
        ("empty", "--batches", "blank"),
        ("UTF-8", "--text", "latin"),
        ("too long", "--text", "story.txt", "--sequence", 68),
        ("only 6 steps", "--batches", batches_of("gpt2-f32"), "--steps", 7),
        ("cannot be written", "--text", "story.txt", "--output", "blank/model"),
        ("checkpoint", "--text", "story.txt", "--resume", "."),
    ):
        refused(cause, FINETUNE, *gpt2, *arguments)
    for cause, shape, ids in (
        ("of step 2", [2, 1, 2], [1, 2, 3, 293]),
        ("too long", [1, 1, 68], [1] * 68),
        ("dimensions", [2], [1, 2]),
    ):
        refused(cause, FINETUNE, *gpt2, "--batches", write_tensors(Path("bad"), {"input_ids": ("I64", shape, ids)}))
    own = changed("gpt2-f32")
    refused("would be lost", FINETUNE, "--model", own, "--text", "story.txt", "--output", own)


def check_interruption(processes):
    """mpirun ends its job on SIGINT, and passes SIGUSR1 on."""
    given = ["--model", FIXTURES / "gpt2-f32", "--text", "story.txt", "--dp", 2, "--fsdp"]
    shape = ["--batch", 3, "--sequence", 9, "--lr", 1e-4]
    words = command(FINETUNE, *given, *shape, "--steps", 10**9, processes=processes)
    with subprocess.Popen(
        words, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGUSR1 if processes else signal.SIGINT)
        try:
            rest, notes = process.communicate(timeout=100)
        finally:
            process.terminate()
    before = losses_in((first + rest).decode())
    saved = re.search(rf"saved step {len(before)} in (\S+);", notes.decode())
    resumed = run(FINETUNE, *given, "--resume", saved[1] if saved else "nowhere", "--steps", len(before) + 2)
    straight = losses_in(run(FINETUNE, *given, *shape, "--steps", len(before) + 2).stdout)
    same = len(straight) > 2 and gap(before + losses_in(resumed.stdout), straight) <= (1e-3 if processes else 0)
    check(f"stopping and resuming with {processes} processes", process.returncode == 0 and same, resumed)


def check_on_cpu():
    for model in MODELS:
        for ranks in (1, 2, 3, 4, 5, 6):
            check_generation(model, ranks)
        for layout in (
            "--dp 1",
            "--tp 3",
            "--dp 2 --tp 2 --fsdp",
            "--dp 6 --fsdp",
            "--dp 3 --tp 2",
            "--tp 6 --fsdp --recompute",
        ):
            check_training(model, layout)
        check_training(model, "--dp 2 --tp 2 --fsdp --bf16", tolerance=0.1)
        check_output(model)
    for each in (check_text, check_sampling, check_shares, check_long_prompt, check_stored_forms, check_refusals):
        each()
    check_interruption(0)
    if not MPIRUN:
        print("skipped: the runs under mpirun, which is not installed")
        tally["skipped"] += 1
        return
    for model, processes in (("gpt2-f32", 2), ("llama-bf16", 4), ("qwen2-f16", 4), ("qwen3-bf16", 3)):
        check_generation(model, processes, on_mpi=True)
        check_training(model, "--tp 2 --fsdp", processes=4)
    check_generation("llama-bf16", 2, "--shares", "1,2", on_mpi=True)
    check_interruption(2)


def check_on_gpus():
    """Few runs, as the doubles are slow."""
    for model, ranks in zip(MODELS, (2, 1, 4, 3, 4, 2), strict=True):
        check_generation(model, ranks)
        check_training(model, "--dp 2 --tp 2 --fsdp")
    check_training("llama-bf16", "--tp 2 --bf16", tolerance=0.1)
    check_output("gpt2-f32")
    drawn = [continuation("qwen3-bf16", "--top-p", 0.9, "--ranks", ranks) for ranks in (1, 3)]
    check("sampling on 1 and 3 ranks", drawn[0].returncode == 0 and drawn[0].stdout == drawn[1].stdout, drawn[1])


def run_checks(on_cpu, on_gpus):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("story.txt").write_text("The ranks don't wait, and the ranks don't hang.\n" * 9)
        (on_gpus if DEVICE else on_cpu)()
        os.chdir(FIXTURES)
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_on_gpus))
