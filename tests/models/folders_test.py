"""Checks that what a model's folder holds is honoured, or refused by name.

usage: folders_test.py GENERATE FINETUNE [--device cuda]
"""

import json
import sys

from programs_test import (
    GENERATE,
    changed,
    check,
    commas,
    continuation,
    gap,
    losses_in,
    read_tensors,
    reference,
    refused,
    run,
    run_checks,
    training,
    write_tensors,
)

LLAMA = "llama-f32-v4"
ROW = ("F32", [1, 18], [0.5] * 18)


def has_tokens(model, result):
    return result.stdout == commas(reference(model, "tokens")) + "\n"


def with_tensors(model, tensors, **settings):
    folder = changed(model, **settings)
    write_tensors(folder / "model.safetensors", read_tensors(folder / "model.safetensors") | tensors)
    return folder


def with_file(model, name, content):
    folder = changed(model)
    (folder / name).write_text(json.dumps(content))
    return folder


def check_untied_head():
    folder = changed(LLAMA, tie_word_embeddings=True)
    result = continuation(LLAMA, "--ranks", 2, folder=folder)
    check("a stored head under a config that says tied", has_tokens(LLAMA, result), result)
    result = training(LLAMA, "--pp", 2, folder=folder)
    check("training that head", gap(losses_in(result.stdout), reference(LLAMA, "losses")) <= 1e-3, result)

    # Only three rows of 293 differ, so that one of them wins.
    model = "gpt2-f32"
    kind, (rows, length), table = read_tensors(changed(model) / "model.safetensors")["transformer.wte.weight"]
    best = reference(model, "tokens")[0]
    for row, factor in ((1, 2), (2, 3), (3, 1.5)):
        table[row * length : (row + 1) * length] = [factor * value for value in table[best * length :][:length]]
    result = continuation(model, folder=with_tensors(model, {"lm_head.weight": (kind, [rows, length], table)}))
    check("a head that differs in three rows", best > 3 and result.stdout.startswith("2,"), result)


def check_other_tensors():
    for name in ("lm_head.bias", "score.weight", "model.norm.bias", "model.layers.7.mlp.up_proj.weight", "extra"):
        refused(name, GENERATE, "--model", with_tensors(LLAMA, {name: ROW}), "--token-ids", 1)
    integers = with_tensors(LLAMA, {"model.norm.weight": ("I64", [18], [1] * 18)})
    refused("model.norm.weight", GENERATE, "--model", integers, "--token-ids", 1)
    result = continuation(LLAMA, folder=with_tensors(LLAMA, {"v_head.weight": ROW, "model.rotary_emb.inv_freq": ROW}))
    check("a value head is named", has_tokens(LLAMA, result) and "'v_head.weight' is not" in result.stderr, result)

    model = "deepseek_v3-f32-v4"
    result = continuation(model, folder=with_tensors(model, {"model.layers.2.eh_proj.weight": ROW}))
    check("the module that predicts a second token", has_tokens(model, result), result)
    refused("they have 2 layers", GENERATE, "--model", changed(model, num_hidden_layers=1), "--token-ids", 1)


def check_files():
    folder = changed(LLAMA, transformers_weights="tuned.safetensors")
    refused("has no tuned.safetensors", GENERATE, "--model", folder, "--token-ids", 1)
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    write_tensors(folder / "model.safetensors", {"stale": ROW})
    result = continuation(LLAMA, folder=folder)
    check("transformers_weights", has_tokens(LLAMA, result), result)
    for name in ("../model.safetensors", "adapter_model.bin"):
        refused(
            "transformers_weights", GENERATE, "--model", changed(LLAMA, transformers_weights=name), "--token-ids", 1
        )
    refused("adapter_config.json", GENERATE, "--model", with_file(LLAMA, "adapter_config.json", {}), "--token-ids", 1)

    model, norm = "llama-bf16", "model.norm.weight"
    folder = changed(model)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    last = folder / index["weight_map"].pop(norm)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    result = continuation(model, folder=folder)
    check("a tensor that the index leaves out", has_tokens(model, result), result)
    write_tensors(last, read_tensors(last) | {"model.embed_tokens.weight": ROW})
    refused("is in both", GENERATE, "--model", folder, "--token-ids", 1)


def check_decoding():
    own = {"do_sample": True, "temperature": 1.7, "top_k": 9, "top_p": 0.9}
    folder = with_file(LLAMA, "generation_config.json", own)
    greedy = continuation(LLAMA, folder=folder)
    check("do_sample is named", has_tokens(LLAMA, greedy) and "--do-sample" in greedy.stderr, greedy)
    for flags, temperature in ((["--do-sample"], 1.7), (["--temperature", 3], 3)):
        drawn = continuation(LLAMA, *flags, folder=folder)
        spelled = continuation(LLAMA, "--temperature", temperature, "--top-k", 9, "--top-p", 0.9)
        check(f"the model's own sampling with {flags}", greedy.stdout != drawn.stdout == spelled.stdout != "", drawn)

    given = ["--model", with_file(LLAMA, "generation_config.json", {"min_p": 0.1}), "--token-ids", 1]
    check("min_p does not concern greedy decoding", run(GENERATE, *given, "--max-tokens", 1).returncode == 0)
    refused("min_p", GENERATE, *given, "--do-sample")

    prompt, tokens = reference(LLAMA, "prompt"), reference(LLAMA, "tokens")
    for limit in ({"max_new_tokens": 3}, {"max_length": len(prompt) + 3}):
        folder = with_file(LLAMA, "generation_config.json", limit)
        result = run(GENERATE, "--model", folder, "--token-ids", commas(prompt))
        check(f"{limit}", result.stdout == commas(tokens[:3]) + "\n", result)


def check_text():
    model = "gpt2-f32"
    tokens = reference(model, "tokens")
    prompt = json.loads((changed(model) / "reference.json").read_text(encoding="utf-8"))["prompt"]
    for end, is_at_once in ((tokens[0], True), (next(token for token in tokens if token != tokens[0]), False)):
        folder = with_file(model, "generation_config.json", {"eos_token_id": end})
        result = run(GENERATE, "--model", folder, "--prompt", prompt, "--ranks", 2)
        said = result.returncode == 0 and result.stderr.count("expects its chat format") == is_at_once
        check(f"a model that ends {'at once' if is_at_once else 'later'}", said, result)

    folder = with_file(model, "tokenizer_config.json", {"add_bos_token": True})
    result = run(GENERATE, "--model", folder, "--prompt", prompt, "--max-tokens", 1)
    check("add_bos_token is named", result.returncode == 0 and "add_bos_token" in result.stderr, result)


def check_on_cpu():
    for each in (check_untied_head, check_other_tensors, check_files, check_decoding, check_text):
        each()


if __name__ == "__main__":
    sys.exit(run_checks(check_on_cpu, check_untied_head))
