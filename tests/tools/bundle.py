#!/usr/bin/env python3
"""Joins test files, or programs that are only to be checked, into a few sources, which compile shared code once."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path

INCLUDE = re.compile(r'#\s*include\s*(?:"(?P<quoted>[^"]+)"|<[^>]+>)')
CONDITION = re.compile(r"#\s*(if|ifdef|ifndef|elif|else|endif)\b")


def quoted(path: Path) -> str:
    return json.dumps(str(path.resolve()), ensure_ascii=False)


def split(path: Path) -> tuple[list[str], list[str]]:
    """A file's includes, under their conditions; and the rest, with every line where it was."""
    head: list[str] = []
    body: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        include = INCLUDE.match(line)
        if include and include["quoted"] and (path.parent / include["quoted"]).is_file():
            head.append(f"#include {quoted(path.parent / include['quoted'])}")
        elif include or CONDITION.match(line):
            head.append(line)
        body.append("" if include else line)
    return head, body


def bundle(paths: list[Path]) -> str:
    """Each file gets a namespace. One whose name starts with host_ is left out of builds for CUDA."""
    heads = ["// NOLINTBEGIN(readability-duplicate-include, readability-redundant-preprocessor)"]
    bodies = ["// NOLINTEND(readability-duplicate-include, readability-redundant-preprocessor)"]
    for path in paths:
        head, body = split(path)
        name = re.sub(r"\W", "_", f"{path.parent.name}_{path.stem}")
        body = [
            f"namespace {name} {{  // NOLINT(modernize-concat-nested-namespaces)",
            f"#line 1 {quoted(path)}",
            *body,
            "}",
        ]
        for lines, part in ((heads, head), (bodies, body)):
            lines += ["#ifndef TYPESHARD_TEST_CUDA", *part, "#endif"] if path.name.startswith("host_") else part
    return "\n".join([*heads, *bodies, ""])


def deal(paths: list[Path], parts: int) -> list[list[Path]]:
    """Runs of about equal length, which keeps a folder's files together."""
    total = sum(path.stat().st_size for path in paths)
    dealt: list[list[Path]] = [[] for _ in range(parts)]
    before = 0
    for path in paths:
        dealt[before * parts // total].append(path)
        before += path.stat().st_size
    return dealt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", nargs="+", type=Path, required=True)
    arguments = parser.parse_args()
    for output, paths in zip(arguments.output, deal(arguments.files, len(arguments.output)), strict=True):
        text = bundle(paths)
        # An unchanged source is not compiled again.
        if not output.is_file() or output.read_text(encoding="utf-8") != text:
            output.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
