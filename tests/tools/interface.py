#!/usr/bin/env python3
"""Checks that the docs have every public name, and that the headers include each other in one direction only."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from declarations import Declaration, read_header

ROOT = Path(__file__).resolve().parents[2]
# The standard headers that are slow to compile, or whose `launch` and `slice` would be ambiguous with ours.
AVOIDED = {
    "execution",
    "filesystem",
    "format",
    "fstream",
    "iostream",
    "random",
    "ranges",
    "regex",
    "future",
    "valarray",
}
SELF_CONTAINED = [
    "typeshard",
    "sharding",
    "train",
    "transformer",
    "experts",
    "pipeline",
    "dry_run",
    "mxfp8_experts",
    "reproducible",
]

Headers = dict[str, str]


def public_names(headers: Headers) -> dict[str, str]:
    """Each name outside `detail`, and each public member, with the header that declares it."""
    declared = [(header, found) for header, text in headers.items() for found in read_header(text)]
    hidden: dict[str, list[Declaration]] = {}
    for _, found in declared:
        if "detail" in found.scope:
            hidden.setdefault(found.name, []).append(found)

    def members_of(owner: Declaration, seen: frozenset[str]) -> Iterator[str]:
        for member in owner.members:
            yield member.name
            yield from (f"{member.name}::{inner.name}" for inner in member.members)
        for name in set(owner.bases) - seen:
            for base in hidden.get(name, []):
                yield from members_of(base, seen | {name})

    names = {}
    for header, found in declared:
        name = "::".join([*found.scope, found.name]).removeprefix("typeshard::")
        if "detail" not in found.scope:
            names[name] = header
        # Users only name the library's operations, in `allowed`; docs/architecture.md describes their members.
        if "op" in found.scope:
            continue
        # A class in `detail` that users meet, as a base or a result, has `///` comments on its members.
        if "detail" not in found.scope or any(member.has_comment for member in found.members):
            names |= {f"{name}::{member}": header for member in members_of(found, frozenset())}
    return names


def undocumented(headers: Headers, pages: list[str]) -> list[str]:
    code = [span for page in pages for span in re.findall(r"```[\s\S]*?```|`[^`]+`", page)]
    words = set(re.findall(r"\w+", " ".join(code)))
    names = public_names(headers)
    return [
        f"{header}: {name} is public, but in no page of docs/; describe it, or hide it"
        for name, header in names.items()
        # The reference says once that a member's type is its name plus `_type`.
        if name.split("::")[-1] not in words and not (name.endswith("_type") and name.removesuffix("_type") in names)
    ]


def includes(text: str) -> Iterator[tuple[str, bool]]:
    """Each included header, and whether that is under a condition."""
    depth = 0
    for directive, header in re.findall(r'^ *# *(if|endif|include)\w* *(?:["<]([^">]+))?', text, re.MULTILINE):
        depth += {"if": 1, "endif": -1}.get(directive, 0)
        if directive == "include":
            yield header, depth > 0


def against_the_order(headers: Headers, architecture: str) -> list[str]:
    """A header may include those of its own row of the table, and of the rows above."""
    cells = re.findall(r"^\| (`[\w/]+/`[^|]*)\|", architecture, re.MULTILINE)
    rows = {folder: row for row, cell in enumerate(cells) for folder in re.findall(r"`([\w/]+)/`", cell)}
    # The headers at the top come last, but for the version's, which includes nothing.
    rows["."] = len(cells)
    folders = {header: Path(header).parent.relative_to("typeshard").as_posix() for header in headers}

    def row_of(header: str) -> int:
        # A tuned GPU kernel lies beside its operation, and is built on the CUDA back end.
        return max(rows[folders[header]], rows["backend/cuda"] if header.endswith(".cuh") else 0)

    found = [f"{folder}/ is not in docs/architecture.md" for folder in sorted({*folders.values()} - {*rows})]
    return found or [
        f"{header} includes {other}, whose folder comes after its own in docs/architecture.md"
        for header, text in headers.items()
        for other, _ in includes(text)
        if other in headers and other != "typeshard/version.hpp" and row_of(other) > row_of(header)
    ]


def beyond_the_standard(headers: Headers, roots: list[str]) -> list[str]:
    """A header of the system or the compiler is fine under a condition, since the code must then do without it."""
    found, reached = [], [*roots]
    for header in reached:
        for other, is_conditional in includes(headers[header]):
            is_standard = re.fullmatch(r"[a-z_]+", other) and other not in AVOIDED
            if is_conditional or is_standard or other in reached:
                continue
            if other in headers:
                reached.append(other)
            else:
                found.append(f"{header} must need only the standard library's lighter headers, but includes <{other}>")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="print the public names instead")
    arguments = parser.parse_args()
    include, docs = ROOT / "include", ROOT / "docs"
    paths = sorted([*include.rglob("*.hpp"), *include.rglob("*.cuh")])
    headers = {path.relative_to(include).as_posix(): path.read_text("utf-8") for path in paths}
    if arguments.list:
        print(*(f"{header} {name}" for name, header in public_names(headers).items()), sep="\n")
        return 0
    # These two describe the inside, or quote it.
    pages = [path.read_text("utf-8") for path in docs.glob("*.md") if path.stem not in ("architecture", "errors")]
    results = [
        undocumented(headers, pages),
        against_the_order(headers, (docs / "architecture.md").read_text("utf-8")),
        beyond_the_standard(headers, [f"typeshard/{name}.hpp" for name in SELF_CONTAINED]),
    ]
    for problems in results:
        for problem in problems:
            print("FAILED", problem)
    failed = sum(map(bool, results))
    print(f"{len(results) - failed} passed, {failed} failed, 0 skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
