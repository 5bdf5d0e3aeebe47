"""Reads the manual's Markdown pages: their code blocks, their headings and their links."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

# C++ has one label, so that no block escapes the compiler under another, or under none.
LANGUAGES = ("cpp", "diff", "text", "sh", "python", "cmake", "meson", "ini", "json")

FENCE = re.compile(r" *(```+|~~~+)(.*)")
HEADING = re.compile(r"#+ +(.*)")
LINK = re.compile(r'\]\(([^)\s]+)[^)]*\)|\b(?:src|href)="([^"]+)"')


@dataclass
class Block:
    language: str
    line: int  # of its first line of code
    section: int
    lines: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return textwrap.dedent("\n".join(self.lines)) + "\n"


@dataclass
class Page:
    path: Path
    blocks: list[Block] = field(default_factory=list)
    anchors: set[str] = field(default_factory=set)
    links: list[tuple[int, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def at(self, line: int, message: str) -> str:
        return f"{self.path}:{line}: {message}"

    def output_of(self, block: Block) -> Block | None:
        """The text that follows a block, before the next heading or the next C++."""
        for later in self.blocks[self.blocks.index(block) + 1 :]:
            if later.section != block.section or later.language in ("cpp", "diff"):
                break
            if later.language == "text":
                return later
        return None


def anchor(heading: str, taken: set[str]) -> str:
    """As GitHub makes it, with a number for each repeat."""
    words = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
    first = name = re.sub(r"[^\w\- ]", "", words.strip().lower()).replace(" ", "-")
    repeats = 0
    while name in taken:
        repeats += 1
        name = f"{first}-{repeats}"
    return name


def read_page(path: Path) -> Page:
    page = Page(path)
    opened = ""
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if opened and line.strip() == opened:
            opened = ""
        elif opened:
            page.blocks[-1].lines.append(line)
        elif fence := FENCE.fullmatch(line):
            opened = fence[1]
            page.blocks.append(Block(fence[2].strip(), number + 1, len(page.anchors)))
            if page.blocks[-1].language not in LANGUAGES:
                page.problems.append(page.at(number, f"label this block as one of: {', '.join(LANGUAGES)}"))
        else:
            if heading := HEADING.fullmatch(line):
                page.anchors.add(anchor(heading[1], page.anchors))
            page.links += [(number, plain or html) for plain, html in LINK.findall(re.sub(r"`[^`]*`", "", line))]
    if opened:
        page.problems.append(page.at(page.blocks[-1].line - 1, "this block is never closed"))
    return page


def broken_links(page: Page) -> list[str]:
    """Links to other sites are not followed."""
    found = []
    for line, link in page.links:
        if re.match(r"\w+:", link):
            continue
        name, _, wanted = unquote(link).partition("#")
        target = page.path.parent / name if name else page.path
        if not target.exists():
            found.append(page.at(line, f"there is no file {name}"))
        elif wanted and target.suffix == ".md" and wanted not in read_page(target).anchors:
            found.append(page.at(line, f"{target.name} has no heading #{wanted}"))
    return found
