#!/usr/bin/env python3
"""Checks that each mistake in tests/errors gives its one short error, and that its corrected twin compiles."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diagnostics
from error_cases import CASES, ROOT, Case, CaseError, all_case_paths, read_case

WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"]
PRELUDE = '#include "prelude.hpp"'
# A precompiled header can add or drop a few "included from" lines, so output this near the limit is made again.
# The margin is doubled where another header would have come first.
PRECOMPILED_MARGIN = 3


class Compiler:
    def __init__(self, command: str) -> None:
        self.command = shlex.split(command)
        version = self.run("--version").stdout
        self.family = "nvcc" if "nvcc" in version else "clang" if "clang" in version else "gcc"
        self.command += ["-std=c++20", f"-I{ROOT / 'include'}", "-isystem", str(ROOT / ".deps" / "include")]
        if self.family == "nvcc":
            self.syntax_only = ["-x", "cu", "-c", "-fdevice-syntax-only", "-Xcompiler=-fsyntax-only", "-o", os.devnull]
            self.warnings = ["-Werror=all-warnings", "-Xcompiler=" + ",".join(WARNINGS)]
        else:
            self.command += shlex.split(os.environ.get("CPPFLAGS", ""))
            self.syntax_only = ["-fsyntax-only"]
            self.warnings = [*WARNINGS, "-Wpedantic"]

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.command, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
            check=False,
        )

    def precompile(self, prelude: Path, scratch: Path) -> list[str]:
        """The flags that load the precompiled prelude, or none if there is no such thing."""
        if self.family == "nvcc":
            return []
        header = scratch / "precompiled.hpp"
        header.write_text(f'#include "{prelude}"\n', encoding="utf-8")
        extra = ["-fpch-instantiate-templates"] if self.family == "clang" else []
        # Both compilers look for this suffix beside a header named by -include.
        result = self.run("-DMISTAKE", *extra, "-x", "c++-header", header, "-o", f"{header}.gch")
        return ["-include", str(header)] if result.returncode == 0 else []


def check_mistake(compiler: Compiler, case: Case, precompiled: list[str]) -> list[str]:
    def attempt(*flags: str) -> tuple[list[str], str]:
        result = compiler.run(*compiler.syntax_only, "-DMISTAKE", *flags, case.path)
        found = diagnostics.problems(case, result.stdout) if result.returncode else ["the mistake compiles"]
        return found, result.stdout

    if precompiled and PRELUDE in case.includes:
        margin = PRECOMPILED_MARGIN * (1 if case.includes[0] == PRELUDE else 2)
        found, output = attempt(*precompiled)
        if not found and len(output.splitlines()) <= diagnostics.MAX_LINES - margin:
            return []
    found, output = attempt()
    return [*found, output] if found else []


def check_twin(compiler: Compiler, source: Path, *flags: str) -> list[str]:
    result = compiler.run(*compiler.syntax_only, *compiler.warnings, *flags, source)
    return ["the corrected twin does not compile cleanly", result.stdout] if result.returncode else []


def all_twins(cases: list[Case]) -> str:
    """One translation unit with each twin in a namespace of its own, and their headers outside those."""
    lines = list(dict.fromkeys(include for case in cases for include in case.includes))
    for number, case in enumerate(cases):
        lines += [f"namespace twin_{number} {{", f'#include "{case.path}"  // NOLINT(bugprone-suspicious-include)', "}"]
    return "\n".join(lines) + "\n"


def check_cases(compiler: Compiler, cases: list[Case], jobs: int) -> dict[Path, list[str]]:
    """The problems of each case."""
    if not cases:
        return {}
    folder = cases[0].path.parent
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as pool:
        batch = Path(scratch) / "twins.cpp"
        batch.write_text(all_twins(cases), encoding="utf-8")
        batch_problems = pool.submit(check_twin, compiler, batch, f"-I{folder}")
        worthwhile = len(cases) > 3 and all(case.path.parent == folder for case in cases)
        precompiled = compiler.precompile(folder / "prelude.hpp", Path(scratch)) if worthwhile else []
        found = list(pool.map(lambda case: check_mistake(compiler, case, precompiled), cases))
        if batch_problems.result():
            # Only compiling the twins one by one tells which of them broke the batch.
            for problems, more in zip(found, pool.map(lambda case: check_twin(compiler, case.path), cases)):
                problems += more
    return {case.path: problems for case, problems in zip(cases, found)}


def case_path(name: str) -> Path:
    for path in (Path(name), CASES / name, CASES / f"{name}.cpp"):
        if path.is_file():
            return path.resolve()
    raise argparse.ArgumentTypeError(f"{name} is neither a file nor a case in {CASES}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=case_path, help="files or names of cases (default: all)")
    parser.add_argument("--compiler", default=os.environ.get("CXX") or "c++", help="default: $CXX or c++")
    parser.add_argument("--jobs", type=int, default=os.environ.get("TYPESHARD_JOBS", os.cpu_count() or 1))
    parser.add_argument("--print-twins", action="store_true", help="print all twins as one source file, for linters")
    arguments = parser.parse_args()

    cases = []
    results: dict[Path, list[str]] = {}
    for path in arguments.cases or all_case_paths():
        try:
            cases.append(read_case(path))
        except CaseError as error:
            results[path] = [str(error)]
    if arguments.print_twins:
        print(all_twins(cases), end="")
        return 0
    if not arguments.compiler.strip() or not shutil.which(shlex.split(arguments.compiler)[0]):
        parser.error(f"the compiler '{arguments.compiler}' is not on PATH")

    results.update(check_cases(Compiler(arguments.compiler), cases, max(arguments.jobs, 1)))
    failures = {path: found for path, found in results.items() if found}
    for path, found in failures.items():
        print(f"FAILED {os.path.relpath(path)} with {arguments.compiler}", *found, sep="\n")
    print(f"{len(results) - len(failures)} passed, {len(failures)} failed, 0 skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
