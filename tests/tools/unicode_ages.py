"""Rewrites examples/text/unicode_ages.hpp from the tables of the tokenizers package. Run clang-format on the result."""
# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, normalizers, pre_tokenizers

CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Cf"
EVERY_CHARACTER = "".join(map(chr, [*range(0xD800), *range(0xE000, 0xF0000)]))
HEADER = """\
// The characters on which libraries of different ages disagree. tests/tools/unicode_ages.py writes this file.
#pragma once

#include <cstdint>

namespace text::detail {{

struct CodeRange {{
  std::int32_t first;
  std::int32_t last;
  const char* category = "";
}};

// The `tokenizers` package's patterns know these, which an installed PCRE2 may not.
inline constexpr CodeRange after_unicode_14[] = {{{recent}}};

// The `tokenizers` package's normal forms are those of Unicode 9, and leave these alone.
inline constexpr CodeRange after_unicode_9[] = {{{unnormalized}}};

}}  // namespace text::detail
"""


def runs(characters: Iterable[str]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for code in sorted(map(ord, characters)):
        found.append((found.pop()[0] if found and found[-1][1] == code - 1 else code, code))
    return found


def matching(pattern: str, characters: str) -> str:
    split = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    return "".join(run for run, _ in split.pre_tokenize_str(characters))


def is_left_alone(character: str) -> bool:
    """Whether the package fails to decompose it, or to move it among marks of the highest and the lowest class."""
    probe = f"\u0345{character}\u0334"
    return bool(normalizers.NFKD().normalize_str(probe) != unicodedata.normalize("NFKD", probe))


def main() -> None:
    if unicodedata.unidata_version != "14.0.0":
        raise SystemExit("this needs the Unicode 14 tables of Python 3.11")
    new = matching(r"\P{Cn}+", "".join(c for c in EVERY_CHARACTER if unicodedata.category(c) == "Cn"))
    recent = sorted((*run, name) for name in CATEGORIES.split() for run in runs(matching(rf"\p{{{name}}}+", new)))
    alone = [
        c for c in EVERY_CHARACTER if (unicodedata.combining(c) or unicodedata.decomposition(c)) and is_left_alone(c)
    ]
    # Nor does it compose them.
    parts = [part for c in alone for part in unicodedata.normalize("NFD", c)]
    changed = runs({*new, *alone, *parts})
    header = HEADER.format(
        recent=", ".join(f'{{{first:#x}, {last:#x}, "{name}"}}' for first, last, name in recent),
        unnormalized=", ".join(f"{{{first:#x}, {last:#x}}}" for first, last in changed),
    )
    (Path(__file__).resolve().parents[2] / "examples/text/unicode_ages.hpp").write_text(header)


if __name__ == "__main__":
    main()
