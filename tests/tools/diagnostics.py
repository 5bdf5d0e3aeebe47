"""Judges what g++, clang or nvcc printed for one mistake."""

from __future__ import annotations

import re

from error_cases import Case

MAX_LINES = 25

ERROR_LINE = re.compile(r"^\S.*?: (?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)$", re.MULTILINE)
ASSERTION_WORDING = re.compile(
    r"static(?: assertion|_assert) failed(?: due to requirement '.*?'(?=: | \"))?(?:: | with \"| \")"
)


def normalise(text: str) -> str:
    """Removes what compilers spell differently: our namespaces, two types and integer suffixes."""
    text = re.sub(r"\b(?:typeshard|detail)::", "", text)
    text = text.replace("__nv_bool", "bool").replace("<int8_t>", "<signed char>")
    return re.sub(r"\b(\d+)[uUlL]{1,3}\b", r"\1", text)


def shows(fact: str, output: str) -> bool:
    """Whether the fact appears, however spaced, with nothing joined to it: op::gelu is not shown by op::gelu_tanh."""
    wanted = normalise(fact).replace(" ", "")
    pattern = r"[ \t]*".join(map(re.escape, wanted))
    before = r"(?<!\w)" if re.match(r"\w", wanted) else ""
    after = r"(?!\w)" if re.search(r"\w$", wanted) else ""
    return re.search(before + pattern + after, normalise(output)) is not None


def lines_in_trace(case: Case, output: str) -> set[int]:
    name = re.escape(case.path.name)
    places = re.findall(rf"(?:^|[\s/]){name}[:(](\d+)|at line (\d+) of (?:.*/)?{name}", output, re.MULTILINE)
    return {int(after or before) for after, before in places}


def problems(case: Case, output: str) -> list[str]:
    """What is wrong with the output of a compilation that failed."""
    found = []
    errors = ERROR_LINE.findall(output)
    if len(errors) != 1:
        found.append(f"expected exactly one error, but got {len(errors)}")
    if errors:
        wording = ASSERTION_WORDING.match(errors[0])
        text = re.sub(r"\\(.)", r"\1", errors[0][wording.end() if wording else 0 :])
        if not text.startswith(case.message):
            found.append(f"the error does not start with: {case.message}")
    found += [f"the output does not show: {fact}" for fact in case.shows if not shows(fact, output)]
    if not case.mistake_lines & lines_in_trace(case, output):
        found.append("no line of the MISTAKE branch is in the trace")
    if len(output.splitlines()) > MAX_LINES:
        found.append(f"the output has {len(output.splitlines())} lines, but the limit is {MAX_LINES}")
    return found
