"""Reads the files in tests/errors, each of which holds one mistake, its expected message and its correction."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests" / "errors"
PREFIX = "typeshard: "


class CaseError(Exception):
    """A case that is not in the expected form."""


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    in_mistake: bool
    in_twin: bool


@dataclass(frozen=True)
class Case:
    path: Path
    title: str
    explanation: list[str]
    message: str
    shows: list[str]
    code: list[Line]

    @property
    def mistake_lines(self) -> set[int]:
        return {line.number for line in self.code if not line.in_twin}

    @property
    def includes(self) -> list[str]:
        return [line.text for line in self.code if line.in_twin and line.text.startswith("#include")]


def split_branches(lines: list[str], first_number: int) -> list[Line]:
    """Marks each line with the builds that see it, and drops the directives that choose between those."""
    code = []
    branches: list[str] = []
    for number, text in enumerate(lines, first_number):
        words = text.split()
        directive = words[0] if words else ""
        if words[:2] == ["#ifdef", "MISTAKE"]:
            branches.append("mistake")
        elif directive == "#else" and branches[-1:] == ["mistake"]:
            branches[-1] = "twin"
        elif directive == "#endif" and branches[-1:] in (["mistake"], ["twin"]):
            branches.pop()
        else:
            if directive.startswith("#if"):
                branches.append("other")
            elif directive == "#endif":
                del branches[-1:]
            code.append(Line(number, text, in_mistake="twin" not in branches, in_twin="mistake" not in branches))
    return code


def read_case(path: Path) -> Case:
    lines = path.read_text(encoding="utf-8").splitlines()
    length = next((i for i, line in enumerate(lines) if not line.startswith("//")), len(lines))
    comments = [line[2:].strip() for line in lines[:length]]

    def tagged(tag: str) -> list[str]:
        return [comment[len(tag) :].strip() for comment in comments if comment.startswith(tag)]

    prose = [comment for comment in comments if not comment.startswith(("error:", "shows:"))]
    messages = tagged("error:")
    if not prose or prose[0] != comments[0]:
        raise CaseError("the first line must be a comment with the title")
    if len(messages) != 1 or not messages[0].startswith(PREFIX):
        raise CaseError(f"expected one line `// error: {PREFIX}<start of the message>`")
    case = Case(path, prose[0], prose[1:], messages[0], tagged("shows:"), split_branches(lines[length:], length + 1))
    if not case.mistake_lines:
        raise CaseError("expected code under `#ifdef MISTAKE`")
    return case


def all_case_paths() -> list[Path]:
    return sorted(CASES.glob("*.cpp"))
