"""Finds PyTorch's fastest BLAS here: its own, MKL, runs at under half of OpenBLAS's speed on some AMD processors."""
# mypy: disable-error-code="import-not-found"

from __future__ import annotations

import os
import subprocess
import sys
import timeit
from pathlib import Path


def openblas_core() -> dict[str, str]:
    """OpenBLAS takes some processors with AVX-512 for older ones, and then runs at half its speed."""
    return {"OPENBLAS_CORETYPE": "SkylakeX"} if "avx512vl" in Path("/proc/cpuinfo").read_text().split() else {}


def choices() -> dict[str, dict[str, str]]:
    """The environment that selects each BLAS, by its name."""
    library = Path(sys.prefix) / "lib" / "libopenblas.so.0"
    return {"its own BLAS": {}} | (
        {"OpenBLAS": {"LD_PRELOAD": str(library), **openblas_core()}} if library.exists() else {}
    )


def fastest() -> str:
    def seconds(name: str) -> float:
        return float(subprocess.check_output([sys.executable, "-s", __file__], env=os.environ | choices()[name]))

    return min(choices(), key=seconds)


if __name__ == "__main__":
    import torch

    x, w = torch.randn(1024, 1024), torch.randn(2048, 1024)
    print(min(timeit.repeat(lambda: x @ w.T, number=1, repeat=15)))
