#!/usr/bin/env python3
"""Checks the manual: its links lead somewhere, its C++ compiles, and its programs print what it shows.

Each cpp block is one of these:
  a header    starts with `// NAME.hpp`. A later program of the page includes it.
  a program   has `int main(`, and may start with `// NAME.cpp`. A page's programs are built and run in order, in one
              folder. The text block that follows one is its output, in which `...` stands for anything. With mpi.hpp
              it runs under the page's `mpirun -n N`; with cuda.hpp it is only compiled.
  a fragment  goes where tests/docs/PAGE.cpp says `// snippet: ITS FIRST WORDS`, and is compiled there. Another such
              comment may name a later line, to put the rest of the block elsewhere.
  an excerpt  is, apart from spacing, part of a source in examples/, tests/ or bench/.

A diff block is a mistake in the files before it. It must give one error, and the text block that follows is part of
what g++ then prints.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from diagnostics import ERROR_LINE
from docs_pages import Block, Page, broken_links, read_page
from mpirun import ENVIRONMENT

ROOT = Path(__file__).resolve().parents[2]
# Made from the sources in tests/errors, which compile_errors.py compiles; errors_page.py --check holds it to them.
GENERATED = Path("docs/errors.md")
FLAGS = ["-std=c++20", "-pthread", "-Iinclude", "-isystem", str(ROOT / ".deps/include")]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
DOUBLES = ["-isystem", str(ROOT / "tests/cuda/doubles/include")]
FILE_NAME = re.compile(r"// (\w+\.[ch]pp)\b")
MARKER = re.compile(r"\s*// snippet: (.*)")


class CheckError(Exception):
    """What is wrong with one block, or with one page's links."""


def run(command: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    # In the C locale, g++ quotes with plain apostrophes.
    environment = {**ENVIRONMENT, "LC_ALL": "C"}
    try:
        return subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, errors="replace", timeout=900, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CheckError(str(error)) from error


def must_run(command: list[str], folder: Path) -> str:
    done = run(command, folder)
    if done.returncode:
        raise CheckError(f"{command[0]} ended with status {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def compile_command(source: str) -> list[str]:
    command = [*shlex.split(os.environ.get("CXX", "g++")), *FLAGS, *DOUBLES]
    if "<typeshard/mpi.hpp>" in source:
        for folder in must_run(["mpicxx", "--showme:incdirs"], ROOT).split():
            command += ["-isystem", folder]
    return command


def shows(shown: str, actual: str) -> bool:
    """Whether the two are the same words, given that `...` stands for anything."""
    first, *others = (" ".join(part.split()) for part in shown.split("..."))
    rest = " ".join(actual.split())
    if not others or not rest.startswith(first):
        return rest == first
    rest = rest[len(first) :]
    for part in others[:-1]:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return rest.endswith(others[-1])


class Workshop:
    """The folder in which a reader of one page would keep its files."""

    def __init__(self, page: Page, folder: Path) -> None:
        self.page = page
        self.folder = folder
        self.files: dict[str, str] = {}
        folder.mkdir()
        (folder / "include").symlink_to(ROOT / "include")

    def save(self, block: Block) -> str:
        named = FILE_NAME.match(block.text)
        name = named[1] if named else "program.cpp"
        self.files.pop(name, None)
        self.files[name] = block.text
        (self.folder / name).write_text(block.text, encoding="utf-8")
        return name

    def header(self, block: Block) -> None:
        name = self.save(block)
        if not any(f'#include "{name}"' in later.text for later in self.page.blocks if later.line > block.line):
            raise CheckError(f"no later program includes {name}")

    def program(self, block: Block) -> None:
        build = [*compile_command(block.text), *WARNINGS, self.save(block)]
        shown = self.page.output_of(block)
        if "<typeshard/cuda.hpp>" in block.text:
            must_run([*build, "-fsyntax-only"], self.folder)
            if shown:
                raise CheckError("this program is not run, so its output cannot be shown")
            return
        start = ["./program"]
        if "<typeshard/mpi.hpp>" in block.text:
            build += must_run(["mpicxx", "--showme:link"], ROOT).split()
            ranks = re.search(r"mpirun -n \d+", self.page.path.read_text(encoding="utf-8"))
            start = [*(ranks[0].split() if ranks else []), *start]
        must_run([*build, "-o", "program"], self.folder)
        printed = must_run(start, self.folder)
        if shown and not shows(shown.text, printed):
            raise CheckError(f"the page shows\n{shown.text}but the program prints\n{printed}")

    def mistake(self, block: Block) -> None:
        before, after = ("".join(f"{x[1:]}\n" for x in block.lines if x[:1] != other) for other in "+-")
        changed = [name for name, text in self.files.items() if text.count(before) == 1]
        programs = [name for name in self.files if name.endswith(".cpp")]
        shown = self.page.output_of(block)
        if not changed or not programs or not shown:
            raise CheckError("a diff changes whole lines of an earlier program or header, and its error follows it")
        path, right = self.folder / changed[-1], self.files[changed[-1]]
        program = changed[-1] if changed[-1] in programs else programs[-1]
        path.write_text(right.replace(before, after), encoding="utf-8")
        printed = run([*compile_command(self.files[program]), "-fsyntax-only", program], self.folder).stderr
        path.write_text(right, encoding="utf-8")
        if len(ERROR_LINE.findall(printed)) != 1 or not shows(f"...{shown.text}...", printed):
            raise CheckError(f"the page shows one error,\n{shown.text}but the compiler prints\n{printed}")


@functools.cache
def compiled_sources() -> list[str]:
    paths = [path for folder in ("examples", "tests", "bench") for path in Path(folder).rglob("*")]
    sources = [path for path in paths if path.suffix in (".cpp", ".hpp", ".cu")]
    return ["".join(path.read_text(encoding="utf-8").split()) for path in sources]


def numbered(path: Path, first: int, lines: list[str]) -> list[str]:
    """With these, the compiler names the line of the page."""
    return [f"#line {first} {json.dumps(str(path))}", *lines]


def with_surroundings(page: Page, blocks: list[Block]) -> list[str]:
    """The page's file in tests/docs, with each fragment in its place."""
    path = Path("tests/docs") / f"{page.path.stem}.cpp"
    frame = path.read_text(encoding="utf-8").splitlines() if path.is_file() else []
    code = {block.line + i: line for block in blocks for i, line in enumerate(block.lines)}
    starts = {}
    for number, line in enumerate(frame, 1):
        if marker := MARKER.match(line):
            found = [at for at, text in code.items() if text.lstrip().startswith(marker[1].rstrip())]
            if len(found) != 1:
                raise CheckError(f"{path}:{number}: {len(found)} lines of C++ in {page.path} start with these words")
            starts[number] = found[0]
    for block in blocks:
        if block.line in starts.values():
            continue
        if not any("".join(block.text.split()) in source for source in compiled_sources()):
            raise CheckError(
                page.at(block.line, f"nothing compiles this; write `// snippet: {code[block.line]}` in {path}")
            )

    lines = numbered(path, 1, [])
    for number, line in enumerate(frame, 1):
        if number not in starts:
            lines.append(line)
            continue
        end = starts[number] + 1
        while end in code and end not in starts.values():
            end += 1
        lines += numbered(page.path, starts[number], [code[at] for at in range(starts[number], end)])
        lines += numbered(path, number + 1, [])
    return lines if frame else []


def compile_fragments(framed: list[list[str]], folder: Path) -> None:
    """As one source, with a namespace for each page, so that the library is read once."""
    heads = ["#include <typeshard/typeshard.hpp>"]
    bodies = []
    for number, lines in enumerate(framed):
        heads += [line for line in lines if line.startswith("#include")]
        body = ["" if line.startswith("#include") else line for line in lines]
        bodies += [f"namespace page_{number} {{", "using namespace typeshard;", *body, "}"]
    source = "\n".join([*heads, *bodies, ""])
    (folder / "fragments.cpp").write_text(source, encoding="utf-8")
    # A fragment makes values only to show them.
    warnings = [*WARNINGS, "-Wno-unused", "-Wno-unused-parameter"]
    must_run([*compile_command(source), *warnings, "-fsyntax-only", str(folder / "fragments.cpp")], ROOT)


def check(paths: list[Path], scratch: Path) -> list[str]:
    """One entry for each check: what went wrong, or nothing."""
    results = []
    framed = []
    for number, page in enumerate(map(read_page, paths)):
        results.append("\n".join(page.problems + broken_links(page)))
        if page.path == GENERATED:
            continue
        workshop = Workshop(page, scratch / str(number))
        fragments = []
        for block in page.blocks:
            if block.language == "diff":
                step = workshop.mistake
            elif block.language != "cpp":
                continue
            elif "int main(" in block.text:
                step = workshop.program
            elif FILE_NAME.match(block.text):
                step = workshop.header
            else:
                fragments.append(block)
                continue
            try:
                step(block)
                results.append("")
            except CheckError as error:
                results.append(page.at(block.line, str(error)))
        try:
            framed.append(with_surroundings(page, fragments))
        except CheckError as error:
            results.append(str(error))
    if any(framed):
        try:
            compile_fragments(framed, scratch)
            results.append("")
        except CheckError as error:
            results.append(f"the fragments: {error}")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, help="README.md and all of docs/ by default")
    pages = [path.resolve() for path in parser.parse_args().pages]
    for path in pages:
        if not path.is_file():
            parser.error(f"there is no page {path}")
    os.chdir(ROOT)
    pages = [Path(os.path.relpath(path)) for path in pages] or [Path("README.md"), *sorted(Path("docs").glob("*.md"))]
    with tempfile.TemporaryDirectory() as scratch:
        results = check(pages, Path(scratch))
    failures = [result for result in results if result]
    for failure in failures:
        print(f"FAILED {failure}")
    print(f"{len(results) - len(failures)} passed, {len(failures)} failed, 0 skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
