"""Prints dtensor_pieces.hpp: the piece that PyTorch's DTensor gives to each rank, in a few hundred layouts.

A line is `axis sizes | shape | placements | pieces`. A placement is R, P, or S followed by the dimension and the depth.
Each rank's piece, in row-major order of the ranks, is a `start+length` for each dimension.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.distributed.tensor import Partial, Replicate, Shard, _utils, placement_types  # type: ignore[import-not-found, unused-ignore]

Sizes = tuple[int, ...]
Names = tuple[str, ...]
EXTENTS = (0, 1, 2, 3, 5, 6, 7, 9, 10, 12, 13, 17, 24, 31, 36)


def plain(name: str) -> Any:
    return Replicate() if name == "R" else Partial() if name == "P" else Shard(int(name[1]))


def strided(sizes: Sizes, names: Names, axis: int) -> Any:
    """How FSDP over tensor parallelism spells an axis that splits after some that follow it in the mesh."""
    own = names[axis]
    outer = [sizes[a] for a in range(axis + 1, len(names)) if names[a][:2] == own[:2] and names[a] < own]
    return placement_types._StridedShard(int(own[1]), split_factor=math.prod(outer)) if outer else plain(own)


def reported(shape: Sizes, axes: list[tuple[Any, int, int]]) -> str:
    """DTensor's account of a piece, checked against what it cuts. An axis is a placement, a size and a coordinate."""
    placements, sizes, coordinate = zip(*axes)
    lengths, starts = _utils._compute_local_shape_and_global_offset(shape, sizes, coordinate, placements)
    whole = piece = torch.arange(math.prod(shape)).reshape(shape)
    for placement, size, index in axes:
        if hasattr(placement, "dim"):
            piece = placement._split_tensor(piece, size, with_padding=False)[0][index]
    assert torch.equal(piece, whole[tuple(slice(start, start + length) for start, length in zip(starts, lengths))])
    return " ".join(f"{start}+{length}" for start, length in zip(starts, lengths))


def piece_of(sizes: Sizes, shape: Sizes, names: Names, coordinate: Sizes) -> str:
    """DTensor splits in mesh order, so it gets the axes in order of depth. Of even pieces, strides say the same."""
    axes = range(len(sizes))
    piece = reported(shape, [(plain(names[a]), sizes[a], coordinate[a]) for a in sorted(axes, key=lambda a: names[a])])
    if all(n % math.prod(sizes[a] for a in axes if names[a][:2] == f"S{d}") == 0 for d, n in enumerate(shape)):
        assert piece == reported(shape, [(strided(sizes, names, a), sizes[a], coordinate[a]) for a in axes])
    return piece


def layouts() -> Iterator[tuple[Sizes, Sizes, Names]]:
    generator = random.Random(1)

    def drawn(names: Names, dims: int) -> tuple[Sizes, Sizes, Names]:
        choices = (1, 2, 2, 3, 4, 5) if len(names) < 3 else (1, 2, 2, 3)
        return tuple(generator.choices(choices, k=len(names))), tuple(generator.choices(EXTENTS, k=dims)), names

    for size, extent in itertools.product((1, 2, 3, 4, 8), EXTENTS):
        yield (size,), (extent,), ("S00",)
    for names in [*itertools.product(("R", "P", "S00", "S10"), repeat=2), ("S01", "S00"), ("S11", "S10")]:
        for _ in range(30 if names[0][:2] == names[1][:2] and names[0][0] == "S" else 4):
            yield drawn(names, 2)
    for axes, count in ((3, 150), (4, 20), (5, 5)):
        for _ in range(count):
            dims = generator.randint(1, 3)
            kinds = ["R", "P", *(f"S{dim}{depth}" for dim in range(dims) for depth in (0, 0, 1, 2))]
            yield drawn(tuple(generator.choices(kinds, k=axes)), dims)


def main() -> None:
    print(f"// Written by dtensor_pieces.py, with PyTorch {torch.__version__}.")
    print("#pragma once\n\n// clang-format off\ninline constexpr const char* dtensor_pieces[] = {")
    for sizes, shape, names in dict.fromkeys(layouts()):
        pieces = [piece_of(sizes, shape, names, at) for at in itertools.product(*map(range, sizes))]
        fields = (" ".join(map(str, field)) for field in (sizes, shape, names))
        print(f'"{" | ".join(fields)} | {", ".join(pieces)}",')
    print("};\n// clang-format on")


if __name__ == "__main__":
    main()
