"""The peers of attention.py, which answer as attention.cpp does.

usage: attention_sides.py whole|pieces MODEL, where MODEL is a folder for PyTorch, or a file for ONNX Runtime

`whole` is one call with a mask. `pieces` makes a call for each sequence, document or block of the window, or for each
few sentences of about one length, so that little of its work is masked.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy
from safetensors.numpy import load_file

SENTENCES_A_PIECE = 8
WINDOW_BLOCK = 128


def attention(case: dict[str, Any], in_pieces: bool, has_backward: bool) -> Callable[[], list[Any]]:
    import torch

    attend = torch.nn.functional.scaled_dot_product_attention
    q, k, v = (torch.tensor(case[name]).transpose(1, 2).contiguous().requires_grad_(has_backward) for name in "qkv")
    causal, window = case["causal_and_window"].tolist()
    tokens = q.shape[2]
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    seen = (distance >= 0) & (distance <= (window if window >= 0 else tokens))
    if "lengths" in case:
        seen = (torch.arange(tokens) < torch.tensor(case["lengths"])[:, None])[:, None, None]
    if "position_ids" in case:
        seen &= distance <= torch.tensor(case["position_ids"][0])[:, None]
    mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)

    def forward() -> Any:
        if not in_pieces:
            return attend(q, k, v, mask)
        if "lengths" in case:
            rows = zip(q.split(1), k.split(1), v.split(1), case["lengths"].tolist())
            return torch.cat([attend(a, b[:, :, :n], c[:, :, :n]) for a, b, c, n in rows])
        if "position_ids" in case:
            starts = numpy.flatnonzero(case["position_ids"][0] == 0).tolist()
            sizes = [end - start for start, end in itertools.pairwise([*starts, tokens])]
            documents = zip(*(x.split(sizes, 2) for x in (q, k, v)))
            return torch.cat([attend(*document, is_causal=bool(causal)) for document in documents], 2)
        queries, keys, values = (x.split(WINDOW_BLOCK, 2) for x in (q, k, v))
        parts = []
        for i, block in enumerate(queries):
            first = max(i - -(-window // WINDOW_BLOCK), 0)
            band = mask[i * WINDOW_BLOCK : (i + 1) * WINDOW_BLOCK, first * WINDOW_BLOCK : (i + 1) * WINDOW_BLOCK]
            parts.append(attend(block, torch.cat(keys[first : i + 1], 2), torch.cat(values[first : i + 1], 2), band))
        return torch.cat(parts, 2)

    return lambda: [(torch.autograd.grad(forward(), (q, k, v), q.detach())[1] if has_backward else forward()).numpy()]


def encoder(model: str) -> Callable[[dict[str, Any]], Any]:
    if model.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        session = onnxruntime.InferenceSession(model, options)
        return lambda batch: session.run(None, batch)[0]
    import torch
    import transformers

    loaded = transformers.AutoModel.from_pretrained(model, add_pooling_layer=False)

    def encode(batch: dict[str, Any]) -> Any:
        with torch.inference_mode():
            return loaded(**{name: torch.tensor(x) for name, x in batch.items()})[0].numpy()

    return encode


def sentences(case: dict[str, Any], in_pieces: bool, model: str) -> Callable[[], list[Any]]:
    encode = encoder(model)
    texts = sorted(numpy.split(case["ids"], case["lengths"].cumsum()[:-1]), key=len)
    size = SENTENCES_A_PIECE if in_pieces else len(texts)
    batches = []
    for first in range(0, len(texts), size):
        part = texts[first : first + size]
        ids = numpy.stack([numpy.pad(text, (0, len(part[-1]) - len(text))) for text in part])
        batches.append({"input_ids": ids, "attention_mask": (ids != 0).astype("int64"), "token_type_ids": ids * 0})
    return lambda: [encode(batch)[batch["input_ids"] != 0] for batch in batches]


def main() -> None:
    in_pieces, model = sys.argv[1] == "pieces", sys.argv[2]
    while line := sys.stdin.readline():
        kind, path = line.strip().split(" ", 1)
        case = load_file(path)
        work = (
            sentences(case, in_pieces, model) if kind == "sentences" else attention(case, in_pieces, kind == "backward")
        )
        print(numpy.abs(numpy.concatenate(work())).mean(dtype="float64"), flush=True)
        while calls := int(sys.stdin.readline()):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            print((time.perf_counter() - start) / calls, flush=True)


if __name__ == "__main__":
    main()
