"""Shows that the compile-error harness accepts a good case and rejects each kind of bad one, on a real compiler."""

import sys
import tempfile
from pathlib import Path

from compile_errors import Compiler, check_cases
from error_cases import read_case
from errors_page import entry, string_literals

PRELUDE = """\
#pragma once
namespace typeshard::detail {
template <long N> struct size {};
template <class Size, bool Ok> void check() { static_assert(Ok, "typeshard: the size isn't \\"even\\"; " "add one"); }
template <long N> void even() { check<size<N>, N % 2 == 0>(); }
template <long N> void unbranded() { static_assert(N == 0, "see typeshard: the size isn't"); }
}
using namespace typeshard::detail;
"""


def case(mistake="even<3>();", twin="even<4>();", error="the size isn't", shows="size<3>", after=""):
    return (
        f'// An odd size\n// Sizes are even.\n// error: typeshard: {error}\n// shows: {shows}\n#include "prelude.hpp"\n'
        f"\nvoid example() {{\n#ifdef MISTAKE\n  {mistake}\n#else\n  {twin}\n#endif\n  {after}\n}}\n"
    )


# Each case, and the start of the problem that it must raise.
CASES = {
    "good": (case(), None),
    "good_spaced": (case(error='the size isn\'t "even"; add', shows="detail::size< 3L >"), None),
    "compiles": (case(mistake="even<2>();"), "the mistake compiles"),
    "two_errors": (case(mistake="even<3>(); even<5>();"), "expected exactly one error"),
    "other_message": (case(error="the size is odd"), "the error does not start"),
    "late_prefix": (case(mistake="unbranded<3>();"), "the error does not start"),
    "other_fact": (case(mistake="even<31>();", shows="size<3"), "the output does not show"),
    "other_line": (case(mistake="#define N 3", twin="#define N 4", after="even<N>();"), "no line of the MISTAKE"),
    "long_output": (case(mistake="#warning noise\n" * 30 + "even<3>();"), "the output has"),
    "broken_twin": (case(twin="even<5>();"), "the corrected twin"),
    "warning_twin": (case(twin="int unused = 0;"), "the corrected twin"),
}


def main():
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "prelude.hpp").write_text(PRELUDE)
        for name, (text, _) in CASES.items():
            (folder / f"{name}.cpp").write_text(text)
        cases = [read_case(folder / f"{name}.cpp") for name in CASES]
        for path, found in check_cases(Compiler(sys.argv[1]), cases, jobs=2).items():
            expected = CASES[path.stem][1]
            if not (any(problem.startswith(expected) for problem in found) if expected else not found):
                print(f"FAILED {path.stem}: expected {expected}, but got:", *found, sep="\n")
                failed += 1
        page = entry(cases[0], string_literals(folder))
        for part in ('typeshard: the size isn\'t "even"; add one\n', "even<3>();  // error", "```cpp\neven<4>();\n"):
            if part not in page:
                print(f"FAILED the page lacks {part!r}:\n{page}")
                failed += 1
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
