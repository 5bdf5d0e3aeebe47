#!/usr/bin/env python3
"""Checks that each header compiles alone, that two sources with them all link, and that no macro leaks.

Most of the time would go on the same few includes, so it is saved in two ways that hide no missing include. A header
that includes a common one anyway gets it precompiled. And one source checks a whole chain of headers, in which each
includes the one before it anyway.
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
HEADERS = sorted(path.relative_to(INCLUDE).as_posix() for path in INCLUDE.rglob("*") if path.suffix in (".hpp", ".cuh"))
# The largest first.
COMMON = [
    "typeshard/io/json.hpp",
    "typeshard/ops/op.hpp",
    "typeshard/autograd/engine.hpp",
    "typeshard/runtime/context.hpp",
    "typeshard/runtime/array.hpp",
    "typeshard/backend/cuda/queue.hpp",
    "typeshard/comm/transport.hpp",
    "typeshard/core/error.hpp",
]


def text_of(header: str) -> str:
    return (INCLUDE / header).read_text(encoding="utf-8")


@functools.cache
def included_by(header: str) -> frozenset[str]:
    direct = re.findall(r'^#include "(typeshard/[^"]+)"', text_of(header), re.MULTILINE)
    return frozenset(direct).union(*map(included_by, direct))


def common_part(header: str) -> str | None:
    return next((common for common in COMMON if common in included_by(header)), None)


def chains() -> list[list[str]]:
    found: list[list[str]] = []
    for header in sorted(HEADERS, key=lambda header: len(included_by(header))):
        fitting = [c for c in found if c[-1] in included_by(header) and common_part(c[0]) == common_part(header)]
        if fitting:
            max(fitting, key=lambda chain: len(included_by(chain[-1]))).append(header)
        else:
            found.append([header])
    return found


def leaks(header: str) -> str:
    """The macros without our prefix that it leaves defined, or removes without having defined them, on any platform."""
    changed: set[str] = set()
    for directive, name in re.findall(r"^\s*#\s*(define|undef)\s+(?!TYPESHARD_)(\w+)", text_of(header), re.MULTILINE):
        if directive == "undef" and name in changed:
            changed.remove(name)
        else:
            changed.add(name)
    return "".join(f"{header} leaks the macro {name}\n" for name in sorted(changed))


def run(command: list[str], text: str = "") -> str:
    """What went wrong, if anything."""
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", check=False)
    return (done.stderr or "failed without a message") if done.returncode else ""


def including(headers: list[str]) -> str:
    """Twice over, which checks the guards."""
    return "".join(f'#include "{header}"\n' * 2 for header in headers)


def link_twice(command: list[str], scratch: Path) -> str:
    """A definition that is not inline would be there twice. What the headers call need not be there at all."""
    everything = str(scratch / "everything.o")
    problem = run([*command, "-x", "c++", "-c", "-", "-o", everything], including(HEADERS))
    return problem or run([command[0], "-r", everything, everything, "-o", str(scratch / "twice.o")])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="g++ and its flags")
    command: list[str] = parser.parse_args().command
    jobs = int(os.environ.get("TYPESHARD_JOBS", os.cpu_count() or 1))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as pool:

        def stand_in(header: str) -> Path:
            return Path(scratch) / header.replace("/", "_")

        # If this fails, the compiler reads the stand-in itself, and the header's own check says why.
        def precompile(header: str) -> None:
            stand_in(header).write_text(f'#include "{header}"\n', encoding="utf-8")
            run([*command, "-x", "c++-header", str(stand_in(header)), "-o", f"{stand_in(header)}.gch"])

        def check(chain: list[str]) -> str:
            common = common_part(chain[0])
            # A precompiled header loses the pragma with which simd.hpp turns that warning off.
            first = [f"-include{stand_in(common)}", "-Wno-psabi"] if common else []
            return run([*command, *first, "-x", "c++", "-fsyntax-only", "-"], including(chain))

        linked = pool.submit(link_twice, command, Path(scratch))
        list(pool.map(precompile, {common for common in map(common_part, HEADERS) if common}))
        results = {", ".join(chain): pool.submit(check, chain) for chain in chains()}
        problems = {name: result.result() for name, result in {**results, "linking": linked}.items()}
    problems["macros"] = "".join(map(leaks, HEADERS))
    failures = {name: text for name, text in problems.items() if text}
    for name, text in failures.items():
        print(f"FAILED {name}\n{text}")
    print(f"{len(problems) - len(failures)} passed, {len(failures)} failed, 0 skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
