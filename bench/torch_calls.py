"""PyTorch's sides of overhead.py and redistribute.py.

Prints its version. Then, for each line that names a case, checks the result and says so; and for each number that
follows, prints the seconds that one of so many calls takes. A 0 ends the case.
"""

from __future__ import annotations

import sys
import timeit
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch_sides import RANK, RANKS, join_mesh, vector_instructions

COLLECTIVES = {
    "all-gather": (Shard(0), Replicate()),
    "all-to-all": (Shard(0), Shard(1)),
    "all-reduce": (Partial(), Replicate()),
    "reduce-scatter": (Partial(), Shard(0)),
}


def piece(whole: Any, placement: Any) -> Any:
    if placement.is_partial():
        return whole * (3, -2)[RANK]
    return whole.chunk(RANKS, placement.dim)[RANK].contiguous() if placement.is_shard() else whole


def addition(mesh: Any) -> tuple[timeit.Timer, bool]:
    """As in overhead.cpp."""
    a = torch.arange(64.0).view(8, 8)
    b, expected = a * 2, a * 3
    if mesh is not None:
        a, b = (DTensor.from_local(x, mesh, [Replicate()]) for x in (a, b))
    total = a + b if mesh is None else (a + b).to_local()
    return timeit.Timer("a + b", globals={"a": a, "b": b}), torch.equal(total, expected)


def collective(mesh: Any, name: str, size: int) -> tuple[timeit.Timer, bool]:
    """As in redistribute.cpp."""
    source, target = COLLECTIVES[name]
    whole = ((torch.tensor([[[0], [3]], [[5], [8]]]) + torch.arange(size // 16)) % 509 - 254).float()
    x = DTensor.from_local(piece(whole, source), mesh, [source])
    timer = timeit.Timer("x.redistribute(mesh, to)", globals={"x": x, "mesh": mesh, "to": [target]})
    return timer, torch.equal(x.redistribute(mesh, [target]).to_local(), piece(whole, target))


def main() -> None:
    print(f"PyTorch {torch.__version__} ({vector_instructions()})", flush=True)
    mesh = join_mesh() if RANKS > 1 else None
    for line in sys.stdin:
        name, *size = line.split()
        timer, is_right = addition(mesh) if name == "add" else collective(mesh, name, int(size[0]))
        if not is_right:
            sys.exit(f"PyTorch gave a wrong result for {line}")
        print("right", flush=True)
        while calls := int(sys.stdin.readline()):
            timer.timeit(calls // 2 + 1)
            print(timer.timeit(calls) / calls, flush=True)


if __name__ == "__main__":
    main()
