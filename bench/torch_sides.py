"""PyTorch's sides of swiglu.py, overlap.py and finetune.py. Each first prints its versions."""
# mypy: disable-error-code="misc"

from __future__ import annotations

import os
import platform
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.functional import cross_entropy, silu

RANK = int(os.environ["RANK"])
RANKS = int(os.environ["WORLD_SIZE"])


def join_mesh() -> Any:
    torch.distributed.init_process_group("gloo", init_method=os.environ["RENDEZVOUS"], rank=RANK, world_size=RANKS)
    return init_device_mesh("cpu", (RANKS,))


def vector_instructions() -> str:
    name = str(torch.backends.cpu.get_cpu_capability())
    if platform.machine() == "x86_64" and not name.startswith("AVX"):
        sys.exit(f"this PyTorch uses no vector instructions ({name}), so it is no peer")
    return name


def pattern(rows: int, columns: int, seed: int) -> Any:
    """As in swiglu.cpp."""
    at = torch.arange(rows * columns).view(rows, columns) + 7919 * seed
    return (at % 65521 * (at % 8191 + 17) % 2001 - 1000).float() / 1000


class SwiGlu(torch.nn.Module):
    def __init__(self, hidden: int, ffn: int) -> None:
        super().__init__()
        gate, up = (pattern(2 * ffn, hidden, 1) / 16).chunk(2)
        for name, weight in (("gate", gate), ("up", up), ("down", pattern(hidden, ffn, 2) / 16)):
            layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight)
            self.add_module(name, layer)

    def forward(self, x: Any) -> Any:
        # Once for both projections, as the backward pass then scatters once.
        whole = x.redistribute(placements=[Replicate()])
        return self.down(silu(self.gate(whole)) * self.up(whole))


def serve_swiglu() -> None:
    """Speaks as swiglu.cpp and overlap.cpp do."""
    print(f"PyTorch {torch.__version__} ({vector_instructions()})", flush=True)
    mesh = join_mesh()

    def step() -> Any:
        block.zero_grad()
        x.grad = None
        y = block(x)
        y.backward(dy)
        y.to_local().sum()  # Waits for the reduce-scatter.
        x.grad.to_local().sum()
        return y

    def forward() -> None:
        with torch.no_grad():
            block(x).to_local().sum()

    for line in sys.stdin:
        tokens, hidden, ffn = map(int, line.split())
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("gate", "up")}
        plan["down"] = RowwiseParallel(output_layouts=Shard(0), use_local_output=False)
        block = parallelize_module(SwiGlu(hidden, ffn), mesh, plan)
        x, dy = (
            DTensor.from_local(pattern(tokens, hidden, seed).chunk(RANKS)[RANK], mesh, [Shard(0)]) for seed in (3, 4)
        )
        x.requires_grad_()
        results = [step().detach().full_tensor(), x.grad.full_tensor()]
        results += [torch.cat([block.gate.weight.grad.full_tensor(), block.up.weight.grad.full_tensor()])]
        results += [block.down.weight.grad.full_tensor()]
        for result in results:
            print(
                float(result.double().norm()),
                float((result.double() * pattern(result.size(0), result.size(1), 5)).sum()),
                end=" ",
            )
        print(flush=True)
        while calls := int((words := sys.stdin.readline().split())[0]):
            work = forward if "forward" in words else step
            work()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            print((time.perf_counter() - start) / calls, flush=True)


def split_tensors(model: Any, mesh: Any) -> None:
    """DTensor splits attention only into equal numbers of heads, so where there are none it stays whole."""
    columns, rows = ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]
    if model.config.num_key_value_heads % RANKS == 0:
        columns += [f"self_attn.{name}_proj" for name in "qkv"]
        rows += ["self_attn.o_proj"]
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in rows}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(use_local_output=False)
    parallelize_module(model, mesh, plan)
    model.lm_head.weight = model.model.embed_tokens.weight


def finetune(method: str, folder: Path) -> None:
    """Trains and prints as examples/finetune.cpp does."""
    import transformers
    from safetensors.torch import load_file
    from torch.distributed.fsdp import fully_shard

    print(f"PyTorch {torch.__version__} ({vector_instructions()}), transformers {transformers.__version__}", flush=True)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    if method == "tp":
        split_tensors(model, join_mesh())
    if method == "fsdp":
        mesh = join_mesh()
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
    # One call cannot take both plain and distributed tensors.
    kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == is_split] for is_split in (False, True)]
    groups = [group for group in kinds if group]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=5e-5, fused=True)

    def norm_of(group: list[Any]) -> Any:
        norm = torch.nn.utils.get_total_norm([p.grad for p in group], foreach=True)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    for step, batch in enumerate(load_file(folder / "batches")["input_ids"], 1):
        ids = batch.chunk(RANKS)[RANK] if method == "fsdp" else batch
        with loss_parallel() if method == "tp" else nullcontext():
            loss = cross_entropy(model(ids[:, :-1], use_cache=False).logits.flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
        norm = torch.stack([norm_of(group) for group in groups]).norm()
        for group in groups:
            torch.nn.utils.clip_grads_with_norm_(group, 1, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach().full_tensor() if method == "tp" else loss.detach()
        if method == "fsdp":
            torch.distributed.all_reduce(mean.div_(RANKS))
        print(f"step {step} loss {float(mean):.6f}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if sys.argv[1] == "swiglu":
        serve_swiglu()
    else:
        finetune(sys.argv[1], Path(sys.argv[2]))
