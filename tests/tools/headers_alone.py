#!/usr/bin/env python3
"""Checks that each header compiles alone, twice over, which also checks its guard.

Most of that time would go on the same few includes. So a header that includes one of those anyway gets it precompiled.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
# The largest first.
COMMON = [
    "typeshard/io/json.hpp",
    "typeshard/autograd/engine.hpp",
    "typeshard/ops/perform.hpp",
    "typeshard/compute/operands.hpp",
    "typeshard/runtime/array.hpp",
    "typeshard/cuda/queue.hpp",
    "typeshard/transport/transport.hpp",
    "typeshard/core/error.hpp",
]


@functools.cache
def included_by(header: str) -> frozenset[str]:
    direct = re.findall(r'^#include "(typeshard/[^"]+)"', (INCLUDE / header).read_text(encoding="utf-8"), re.MULTILINE)
    return frozenset(direct).union(*map(included_by, direct))


def compile_text(command: list[str], text: str) -> str:
    """What went wrong, if anything."""
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False)
    return (done.stderr or "failed without a message") if done.returncode else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="g++ and its flags")
    command: list[str] = parser.parse_args().command
    headers = sorted(path.relative_to(INCLUDE).as_posix() for path in INCLUDE.rglob("*.hpp"))
    jobs = int(os.environ.get("TYPESHARD_JOBS", os.cpu_count() or 1))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as pool:

        def stand_in(header: str) -> Path:
            return Path(scratch) / header.replace("/", "_")

        # If this fails, the compiler reads the stand-in itself, and the header's own check says why.
        def precompile(header: str) -> None:
            stand_in(header).write_text(f'#include "{header}"\n', encoding="utf-8")
            compile_text([*command, "-x", "c++-header", str(stand_in(header)), "-o", f"{stand_in(header)}.gch"], "")

        def check(header: str) -> str:
            first = [f"-include{stand_in(common)}" for common in COMMON if common in included_by(header)][:1]
            return compile_text([*command, *first, "-x", "c++", "-fsyntax-only", "-"], f'#include "{header}"\n' * 2)

        list(pool.map(precompile, COMMON))
        failures = {header: text for header, text in zip(headers, pool.map(check, headers), strict=True) if text}
    for header, text in failures.items():
        print(f"FAILED {header}\n{text}")
    print(f"{len(headers) - len(failures)} passed, {len(failures)} failed, 0 skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
