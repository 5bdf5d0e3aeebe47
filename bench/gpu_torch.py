"""PyTorch's sides of gpu.py: fused projections and AdamW, the fastest SDPA back end, and CUDA graphs."""

from __future__ import annotations

import gc
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from random_llama import Job
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, embedding, linear, rms_norm, scaled_dot_product_attention, silu

BF16 = torch.bfloat16


def has_gpu() -> bool:
    return bool(torch.cuda.is_available())


DEVICE = "cuda" if has_gpu() else "cpu"


def seconds_of(work: Callable[[], object], calls: int) -> float:
    """Of one call of several that are queued back to back, after one that is not timed."""
    wait = torch.get_device_module(DEVICE).synchronize
    work()
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def graphed(work: Callable[[], None]) -> Callable[[], None]:
    if DEVICE == "cpu":
        return work
    # Whatever is compiled or allocated at first use must be so before the capture, and on the capture's stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := capture_stream()):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    replay: Callable[[], None] = graph.replay
    return replay


@cache
def capture_stream() -> Any:
    return torch.cuda.Stream()


def attend(backend: Any, q: Any, k: Any, v: Any) -> Any:
    """All are [batch, tokens, heads, head_dim]. A single query is the last token, and sees every key."""
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*heads_first, is_causal=q.size(1) > 1, enable_gqa=True).transpose(1, 2)


def attention_work(backend: Any, sizes: Sequence[int], with_backward: bool) -> Callable[[], object]:
    batch, tokens, kv_heads, group, head_dim = sizes
    q, k, v, dy = (
        torch.randn(batch, tokens, heads, head_dim, device=DEVICE, dtype=BF16, requires_grad=with_backward)
        for heads in (kv_heads * group, kv_heads, kv_heads, kv_heads * group)
    )
    if with_backward:
        return lambda: torch.autograd.grad(attend(backend, q, k, v), (q, k, v), dy)
    return lambda: attend(backend, q, k, v)


def fastest_backend(sizes: Sequence[int], with_backward: bool) -> Any:
    times = {}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        # A back end that cannot take these operands warns, and then throws.
        with warnings.catch_warnings(), suppress(RuntimeError):
            warnings.simplefilter("ignore")
            times[backend] = seconds_of(attention_work(backend, sizes, with_backward), 3)
    return min(times, key=times.__getitem__, default=SDPBackend.MATH)


def normed(x: Any, scale: Any) -> Any:
    return rms_norm(x, x.shape[-1:], scale.to(BF16), 1e-5)


def swiglu_block(x: Any, scale: Any, gate_up: Any, down: Any) -> Any:
    gate, up = linear(normed(x, scale), gate_up.to(BF16)).chunk(2, dim=-1)
    return x + linear(silu(gate) * up, down.to(BF16))


def before_attention(x: Any, scale: Any, qkv: Any, cos: Any, sin: Any) -> tuple[Any, Any, Any]:
    head_dim = cos.size(-1)
    projected = linear(normed(x, scale), qkv.to(BF16)).unflatten(-1, (-1, head_dim))
    heads = x.size(-1) // head_dim
    kv_heads = (projected.size(2) - heads) // 2
    turning, v = projected.split([heads + kv_heads, kv_heads], dim=2)
    low, high = turning.chunk(2, dim=-1)
    q, k = (turning * cos + torch.cat([-high, low], dim=-1) * sin).split([heads, kv_heads], dim=2)
    return q, k, v


def after_attention(x: Any, attended: Any, out: Any, scale: Any, gate_up: Any, down: Any) -> Any:
    return swiglu_block(x + linear(attended.flatten(2), out.to(BF16)), scale, gate_up, down)


def logits_of(x: Any, scale: Any, table: Any) -> Any:
    return linear(normed(x, scale), table.to(BF16))


def loss_of(x: Any, scale: Any, table: Any, targets: Any) -> Any:
    return cross_entropy(logits_of(x, scale, table).float().flatten(0, 1), targets.flatten())


class Llama:
    """Only the stretches between attention calls are compiled, and all layers share them."""

    def __init__(self, peer: Peer, job: Job, folder: Path, dtype: Any, positions: int) -> None:
        stored = load_file(folder / "model.safetensors", device=DEVICE)

        def fused(prefix: str, names: str) -> Any:
            return torch.cat([stored[f"model.{prefix}{name}.weight"] for name in names.split()]).to(dtype)

        parts = (
            "input_layernorm",
            "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "self_attn.o_proj",
            "post_attention_layernorm",
            "mlp.gate_proj mlp.up_proj",
            "mlp.down_proj",
        )
        self.layers = [[fused(f"layers.{i}.", names) for names in parts] for i in range(job.layers)]
        self.table, self.scale = fused("", "embed_tokens"), fused("", "norm")
        self.before, self.after = peer.compiled(before_attention), peer.compiled(after_attention)
        head_dim = job.hidden // job.heads
        self.heads = (job.kv_heads, job.heads // job.kv_heads, head_dim)
        angles = torch.outer(torch.arange(positions), 1e4 ** (-torch.arange(0, head_dim, 2) / head_dim)).repeat(1, 2)
        self.cos, self.sin = (x[:, None].to(DEVICE, BF16) for x in (angles.cos(), angles.sin()))

    def hidden(self, ids: Any, backend: Any, start: int = 0, cache: Any = None) -> Any:
        end = start + ids.size(1)
        x = embedding(ids, self.table).to(BF16)
        for i, (scale, qkv, *rest) in enumerate(self.layers):
            q, k, v = self.before(x, scale, qkv, self.cos[start:end], self.sin[start:end])
            if cache is not None:
                cache[i, 0, :, start:end], cache[i, 1, :, start:end] = k, v
                k, v = cache[i, :, :, :end]
            x = self.after(x, attend(backend, q, k, v), *rest)
        return x


class Decoder:
    """Greedy, with a graph for each position. As in generate, each token comes to the host."""

    def __init__(self, model: Llama, prompt: Sequence[int], steps: int) -> None:
        self.model, self.length = model, len(prompt)
        kv_heads, _, head_dim = model.heads
        self.ids = torch.tensor([[*prompt, *[0] * (steps + 1)]], device=DEVICE)
        shape = (len(model.layers), 2, 1, self.length + steps, kv_heads, head_dim)
        self.cache = torch.zeros(shape, device=DEVICE, dtype=BF16)
        self.backend = fastest_backend((1, self.length, *model.heads), with_backward=False)
        self.passes = [graphed(partial(self.extend, 0, self.length, self.backend))]
        # cuDNN would build a plan for each length of the cache.
        single = SDPBackend.MATH if self.backend == SDPBackend.MATH else SDPBackend.FLASH_ATTENTION
        self.passes += [graphed(partial(self.extend, at, at + 1, single)) for at in range(self.length, shape[3])]

    def extend(self, start: int, end: int, backend: Any) -> None:
        x = self.model.hidden(self.ids[:, start:end], backend, start, self.cache)
        self.ids[:, end] = logits_of(x[:, -1], self.model.scale, self.model.table).argmax(-1)

    def turn(self) -> list[float]:
        """The seconds of the prompt, and of a token."""
        times = [time.perf_counter()]
        for position, run in enumerate(self.passes, self.length):
            run()
            self.ids[0, position].item()
            times.append(time.perf_counter())
        return [times[1] - times[0], (times[-1] - times[1]) / (len(self.passes) - 1)]

    def error_of(self, file: Path) -> float:
        """The relative error of these logits of the prompt's first tokens."""
        found = load_file(file, device=DEVICE)["logits"].float()
        x = self.model.hidden(self.ids[:, : self.length], self.backend)[0, : len(found)]
        expected = logits_of(x, self.model.scale, self.model.table).float()
        return float((found - expected).norm() / expected.norm())


class Peer:
    def __init__(self, is_compiled: bool) -> None:
        self.is_compiled = is_compiled
        manner = ("compiled" if is_compiled else "eager") + ("" if has_gpu() else ", on the CPU")
        self.name = f"PyTorch {torch.__version__.partition('+')[0]}, {manner}"

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False) if self.is_compiled else function

    def trainer(self, job: Job, folder: Path, learning_rate: float) -> Callable[[], float]:
        """Takes a step as finetune does, and gives its loss."""
        model = Llama(self, job, folder, torch.float32, job.tokens)
        weights = [
            x.requires_grad_() for x in (model.table, model.scale, *(x for layer in model.layers for x in layer))
        ]
        optimizer = torch.optim.AdamW(weights, lr=learning_rate, fused=True)
        batches = iter(load_file(folder / "batches", device=DEVICE)["input_ids"])
        backend = fastest_backend((job.rows, job.tokens, *model.heads), with_backward=True)
        head = self.compiled(loss_of)

        def step() -> float:
            ids = next(batches)
            loss = head(model.hidden(ids[:, :-1], backend), model.scale, model.table, ids[:, 1:])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            return float(loss.detach())

        return step

    def decoder(self, job: Job, folder: Path, prompt: Sequence[int], steps: int) -> Decoder:
        return Decoder(Llama(self, job, folder, BF16, len(prompt) + steps), prompt, steps)

    def block(self, name: str, sizes: Sequence[int], calls: int) -> Callable[[], list[float]]:
        """As gpu_blocks.hpp has them."""
        if name == "swiglu":
            tokens, hidden, ffn = sizes
            shapes = ((tokens, hidden), (hidden,), (2 * ffn, hidden), (hidden, ffn))
            operands = [torch.randn(shape, device=DEVICE, dtype=BF16) * 0.02 for shape in shapes]
            work: Callable[[], object] = partial(self.compiled(swiglu_block), *operands)
        else:
            with_backward = name == "attention_backward"
            work = attention_work(fastest_backend(sizes, with_backward), sizes, with_backward)
        return lambda: [seconds_of(work, calls)]

    @staticmethod
    def release() -> None:
        """Leaves the card's memory to the next case."""
        gc.collect()
        torch.cuda.empty_cache()
