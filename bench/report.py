"""Copies benchmarks' tables into docs/performance.md, marks the targets that were missed, and draws the chart."""

from __future__ import annotations

import argparse
import math
import os
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLOCK = re.compile(r"<!-- bench: (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)
# The last two cells of a row that has a target.
TARGETED = re.compile(r"^\| (.*?) \|(.*\|)? (?:\*\*)?([\d.]+)(?:, missed\*\*)? \| ([\d.]+) \|$", re.MULTILINE)
HELD, MISSED, INK = "#2f8f5b", "#d9480f", "#7d8590"


@dataclass(frozen=True)
class Result:
    case: str
    ratio: float
    target: float


def mark_misses(table: str) -> str:
    def mark(row: re.Match[str]) -> str:
        case, middle, ratio, target = row.groups("")
        return f"| {case} |{middle} **{ratio}, missed** | {target} |" if float(ratio) < float(target) else row[0]

    return TARGETED.sub(mark, table) if "| Ratio | Target |" in table else table


def describe_machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.*?)\s*: (.*)$", info, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    flags = fields.get("flags", "").split()
    vectors = next((label for flag, label in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in flags), "no AVX2")
    command = [*os.environ.get("CXX", "c++").split(), "--version"]
    compiler = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    kind = "virtual cores" if "hypervisor" in flags else "cores"
    return f"{len(os.sched_getaffinity(0))} {kind} of an {name} with {vectors}; {compiler}.\n"


def results_by_section(page: str) -> dict[str, list[Result]]:
    sections: dict[str, list[Result]] = {}
    for block in BLOCK.finditer(page):
        if "| Ratio | Target |" in block[2]:
            title = re.findall(r"^#+ (.*)$", page[: block.start()], re.MULTILINE)[-1].replace("`", "")
            for case, _, ratio, target in TARGETED.findall(block[2]):
                sections.setdefault(title, []).append(Result(case, float(ratio), float(target)))
    return sections


def draw(sections: dict[str, list[Result]]) -> str:
    """One line for each section, and on it one dot for each row, at its ratio divided by its target."""
    left, per_doubling, step, low, high = 190, 72, 30, -2, 4
    right, bottom = left + (high - low) * per_doubling, 14 + step * len(sections)

    def x_of(share: float) -> float:
        return left + (min(max(math.log2(max(share, 1e-9)), low), high) - low) * per_doubling

    def text(x: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'

    shapes = []
    for power in range(low, high + 1):
        x, opacity = x_of(2.0**power), 1 if power == 0 else 0.25
        shapes.append(f'<path d="M{x:.0f} 8V{bottom}" stroke="{INK}" opacity="{opacity}"/>')
        shapes.append(text(x, bottom + 16, "middle", f"{2.0**power:g}" + " or more" * (power == high)))
    for line, (title, results) in enumerate(sections.items()):
        y = 26 + step * line
        held = sum(result.ratio >= result.target for result in results)
        shapes += [
            text(left - 14, y + 4, "end", title),
            text(right + 20, y + 4, "start", f"{held} of {len(results)} hold"),
        ]
        for r in results:
            colour = HELD if r.ratio >= r.target else MISSED
            shapes.append(
                f'<circle cx="{x_of(r.ratio / r.target):.1f}" cy="{y}" r="5" fill="{colour}" opacity="0.7">'
                f"<title>{escape(r.case)}: {r.ratio:g}, for a target of {r.target:g}</title></circle>"
            )
    shapes.append(text((left + right) / 2, bottom + 38, "middle", "each row's ratio, divided by its target"))
    size = f'width="{right + 130}" height="{bottom + 48}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="*", help="what `bench/run NAME` printed, as NAME.md")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.md")
    arguments = parser.parse_args()
    page = (arguments.docs / "performance.md").read_text()
    shown = {block[1] for block in BLOCK.finditer(page)}
    fresh = {path.stem: mark_misses(path.read_text().strip() + "\n") for path in arguments.tables if path.stem in shown}
    if empty := [name for name, table in fresh.items() if "|" not in table]:
        sys.exit(f"report: no table from {', '.join(empty)}, so nothing was written")
    if fresh:
        fresh["machine"] = describe_machine()
    page = BLOCK.sub(lambda old: f"<!-- bench: {old[1]} -->\n{fresh.get(old[1], old[2])}<!-- end -->", page)
    (arguments.docs / "performance.md").write_text(page)
    sections = results_by_section(page)
    (arguments.docs / "performance.svg").write_text(draw(sections))
    results = [result for section in sections.values() for result in section]
    print(f"docs/performance.md: {sum(r.ratio >= r.target for r in results)} of {len(results)} targets hold")


if __name__ == "__main__":
    main()
