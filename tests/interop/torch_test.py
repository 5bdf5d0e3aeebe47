"""Shares real PyTorch tensors with typeshard through DLPack, both ways.

usage: torch_test.py LIBRARY, which is torch_bridge.cpp built as a shared library.
"""

import ctypes
import gc
import itertools
import subprocess
import sys
from collections import Counter
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_void_p, py_object, pythonapi
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

TYPES = (
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int32,
    torch.int64,
    torch.uint32,
    torch.uint64,
    torch.bool,
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.uint16,
    torch.complex64,
    torch.complex128,
)
# A capsule keeps a pointer to its name.
NAMES = {True: b"dltensor_versioned", False: b"dltensor"}
USED = {True: b"used_dltensor_versioned", False: b"used_dltensor"}
Visit = CFUNCTYPE(None, c_int, c_void_p, c_void_p, c_void_p)

bridge = ctypes.CDLL(sys.argv[1])
bridge.run.argtypes = [c_int, c_bool, c_int64, c_int64, c_int, c_void_p, c_bool, Visit]
bridge.run.restype = c_char_p
bridge.has_versions.restype = c_bool
pythonapi.PyCapsule_GetPointer.argtypes = pythonapi.PyCapsule_SetName.argtypes = [py_object, c_char_p]
pythonapi.PyCapsule_GetPointer.restype = c_void_p
pythonapi.PyCapsule_New.argtypes = [c_void_p, c_char_p, c_void_p]
pythonapi.PyCapsule_New.restype = py_object
tally = Counter()


def record(label, passed):
    tally["passed" if passed else "failed"] += 1
    if not passed:
        print(f"FAILED {label}")


def give_away(tensor, versioned):
    capsule = tensor.__dlpack__(max_version=(1, 0) if versioned else None)
    pointer = pythonapi.PyCapsule_GetPointer(capsule, NAMES[versioned])
    pythonapi.PyCapsule_SetName(capsule, USED[versioned])
    return pointer


def chunks(tensor, ranks, dim):
    size = -(-tensor.shape[dim] // ranks)
    return [tensor[(slice(None),) * dim + (slice(rank * size, (rank + 1) * size),)] for rank in range(ranks)]


def run(pieces, shape, dtype, versioned, replacements=None, is_dense=True):
    """Returns the error, and for each rank its exported tensor, what that first held, and its two addresses."""
    seen = {}

    def visit(rank, exported, rows, columns):
        tensor = torch.from_dlpack(pythonapi.PyCapsule_New(exported, NAMES[versioned], None))
        seen[rank] = (tensor, tensor.clone(), rows, columns)
        if replacements:
            tensor.copy_(replacements[rank])

    pointers = (c_void_p * len(pieces))(*(give_away(piece, versioned) for piece in pieces))
    error = bridge.run(TYPES.index(dtype), versioned, *shape, len(pieces), pointers, is_dense, Visit(visit))
    return error.decode(), seen


def round_trip(dtype, versioned, shape, ranks):
    before = torch.arange(shape[0] * shape[1]).reshape(shape).to(dtype)
    after = (100 - torch.arange(shape[0] * shape[1])).reshape(shape).to(dtype)
    whole = before.clone()
    storage = StorageWeakRef(whole.untyped_storage())
    pieces = chunks(whole, ranks, 0)
    addresses = [piece.data_ptr() if piece.numel() else None for piece in pieces]
    error, seen = run(pieces, shape, dtype, versioned, chunks(after, ranks, 1))
    yield f"it runs: {error}", not error and len(seen) == ranks
    yield "typeshard has PyTorch's addresses", [seen[rank][2] for rank in range(ranks)] == addresses
    yield "PyTorch has typeshard's addresses", all(x.data_ptr() == (at or 0) for x, _, _, at in seen.values())
    yield "PyTorch gets the type", all(x.dtype == dtype for x, *_ in seen.values())
    yield "PyTorch gets the values", all(torch.equal(seen[r][1], x) for r, x in enumerate(chunks(before, ranks, 1)))
    yield "each sees the other's writes", torch.equal(whole, after)
    yield "pieces outlive the launch", all(torch.equal(seen[r][0], x) for r, x in enumerate(chunks(after, ranks, 1)))
    yield "typeshard keeps just those", bridge.blocks_in_use() == sum(x.numel() > 0 for x, *_ in seen.values())
    del whole, pieces
    seen.clear()
    yield "both let go", bridge.blocks_in_use() == 0 and storage.expired()


def strided(versioned):
    before = torch.arange(12.0).reshape(4, 3)
    padded = torch.zeros(2, 6)
    pieces = [torch.zeros(3, 2).t().copy_(before[:2]), padded[:, ::2].copy_(before[2:])]
    error, seen = run(pieces, (4, 3), torch.float32, versioned, chunks(-before, 2, 1), is_dense=False)
    is_read = not error and torch.equal(torch.cat([seen[0][1], seen[1][1]], 1), before)
    is_written = torch.equal(torch.cat(pieces), -before) and not padded[:, 1::2].any()
    seen.clear()
    record(f"transposed and sliced pieces: {error}", is_read and is_written)


def refusals(versioned):
    cases = {
        "strides [0, 1]": lambda: torch.zeros(3).expand(2, 3),
        "given bool8, expected float32": lambda: torch.zeros(2, 3, dtype=torch.bool),
        "given complex64": lambda: torch.zeros(2, 3, dtype=torch.complex64),
        "not the size of this rank's piece": lambda: torch.zeros(4, 3),
        "wrong number of dimensions": lambda: torch.zeros(6),
        "not a multiple of its element's size": lambda: torch.frombuffer(
            bytearray(25), dtype=torch.float32, offset=1
        ).view(2, 3),
    }
    if versioned:
        cases["const memory"] = lambda: torch.utils.dlpack.ReadOnlyTensorWrapper(torch.zeros(2, 3))
    for words, make in cases.items():
        if words == "const memory" and not hasattr(torch.utils.dlpack, "ReadOnlyTensorWrapper"):
            tally["skipped"] += 1
            continue
        pieces = [torch.zeros(2, 3), make()]
        with torch._C.DisableTorchFunctionSubclass():
            storages = [StorageWeakRef(piece.untyped_storage()) for piece in pieces]
        error = run(pieces, (4, 3), torch.float32, versioned)[0]
        del pieces
        gc.collect()
        released = all(storage.expired() for storage in storages) and bridge.blocks_in_use() == 0
        record(f"'{words}', released: {released}, in: {error}", words in error and "on rank 1" in error and released)


def table_is_current():
    script = Path(__file__).with_name("dtensor_pieces.py")
    made = subprocess.run([sys.executable, "-s", script], stdout=subprocess.PIPE, text=True, check=False).stdout
    return made.splitlines()[1:] == script.with_suffix(".hpp").read_text(encoding="utf-8").splitlines()[1:]


def main():
    kinds = (False, True) if bridge.has_versions() else (False,)
    tally["skipped"] += 2 - len(kinds)
    # Even, uneven and empty pieces.
    for case in itertools.product(TYPES, kinds, ((4, 4), (5, 3), (1, 7)), (1, 4)):
        failures = [label for label, passed in round_trip(*case) if not passed]
        record(f"{case}: {failures}", not failures)
    for versioned in kinds:
        strided(versioned)
        refusals(versioned)
    record("this PyTorch's DTensor gives the pieces of dtensor_pieces.hpp", table_is_current())
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
