#!/usr/bin/env python3
"""Measures what the trace costs when it is off and when it is on, against headers whose hooks are compiled out."""

from __future__ import annotations

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH = Path(__file__).resolve().parent
INCLUDE = BENCH.parent / "include"
HEADER = Path("typeshard/core/trace_file.hpp")
FLAG = "has_traced.load(std::memory_order_relaxed)"
CASES = ("`a + b` on 8 × 8", "an all-gather of 8 × 8")  # noqa: RUF001


def build(compiler: list[str], folder: Path) -> tuple[Path, Path]:
    """The program as it is, and with the flag that every hook reads replaced by a constant."""
    text = (INCLUDE / HEADER).read_text(encoding="utf-8")
    if text.count(FLAG) != 1:
        sys.exit(f"{HEADER} no longer reads {FLAG} in one place")
    (folder / HEADER).parent.mkdir(parents=True)
    (folder / HEADER).write_text(text.replace(FLAG, "false"), encoding="utf-8")
    programs = folder / "hooked", folder / "bare"
    for program, first in zip(programs, (INCLUDE, folder), strict=True):
        print(f"building {program.name}", file=sys.stderr)
        options = ["-std=c++20", "-O2", "-pthread", f"-I{first}", f"-I{INCLUDE}"]
        subprocess.run([*compiler, *options, str(BENCH / "trace.cpp"), "-o", str(program)], check=True)
    return programs


def nanoseconds(program: Path, trace: Path, is_written: bool) -> list[float]:
    trace.unlink(missing_ok=True)
    environment = {**os.environ, "TYPESHARD_TRACE": str(trace) if is_written else ""}
    output = subprocess.run([program], env=environment, check=True, capture_output=True, text=True).stdout
    if trace.exists() != is_written:
        sys.exit(f"{program.name} {'wrote no' if is_written else 'wrote a'} trace")
    return [float(word) for word in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=61, help="how often each side runs")
    rounds = parser.parse_args().rounds
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as folder:
        hooked, bare = build(compiler, Path(folder))
        trace = Path(folder) / "trace.json"
        sides = ((hooked, True), (bare, False), (hooked, False))
        samples = [[nanoseconds(program, trace, is_on) for program, is_on in sides] for _ in range(rounds)]

    version = subprocess.run([*compiler, "--version"], check=True, capture_output=True, text=True).stdout
    print(f"{version.splitlines()[0]}\n")
    print("| Case | On, ns | Compiled out, ns | Off, ns | Ratio | Target |\n|---|--:|--:|--:|--:|--:|")
    for case, name in enumerate(CASES):
        on, without, off = (statistics.median(sample[side][case] for sample in samples) for side in range(3))
        print(f"| {name} | {on:.0f} | {without:.1f} | {off:.1f} | {without / off:.2f} | |")


if __name__ == "__main__":
    main()
