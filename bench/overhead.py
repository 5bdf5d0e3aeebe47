"""Times what a call costs besides its work, in turn with PyTorch, DTensor and a bare handshake."""

from __future__ import annotations

import argparse
import statistics
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from sides import Side, print_table, say

SECONDS_PER_TURN = 0.005


def seconds_per_call(side: Side, calls: int) -> float:
    side.tell(calls)
    return float(side.answer())


def compare(case: str, sides: list[tuple[Side, str]], target: str, rounds: int) -> list[str]:
    """Ours is the first side. Each is told the name of its call."""
    say(f"overhead: {case}")
    for side, name in sides:
        side.tell(name)
        side.answer()
    calls = [100 + int(SECONDS_PER_TURN / seconds_per_call(side, 200)) for side, _ in sides]
    turns = [[seconds_per_call(side, count) for (side, _), count in zip(sides, calls)] for _ in range(rounds)]
    for side, _ in sides:
        side.tell(0)
    ours, peer = (1e9 * statistics.median(samples) for samples in zip(*turns))
    return [case, f"{ours:,.1f}", f"{peer:,.1f}", f"{peer / ours:.2f}", target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/overhead.cpp, built")
    parser.add_argument("--rounds", type=int, default=51, help="default: 51")
    arguments = parser.parse_args()
    script = [sys.executable, "-s", str(Path(__file__).with_name("torch_calls.py"))]
    with ExitStack() as stack:
        plain, dtensor, one, two, bare = (
            stack.enter_context(closing(side))
            for side in (
                Side("PyTorch", script),
                Side("DTensor", script, processes=2),
                Side("one rank", [arguments.program, 1]),
                Side("two ranks", [arguments.program, 2]),
                Side("the bare handshake", [arguments.program, 2]),
            )
        )
        version = plain.answer()
        dtensor.answer()
        add = "`a + b` on 8 \N{MULTIPLICATION SIGN} 8"
        cases = [
            (f"{add} on one rank, against plain PyTorch", [(one, "add"), (plain, "add")], "25"),
            (f"{add} on two ranks, against DTensor", [(two, "add"), (dtensor, "add")], ""),
            (
                "gathering one float by the transport, against a bare handshake",
                [(two, "transport"), (bare, "bare")],
                "",
            ),
            ("the same by `redistribute_into`, against a bare handshake", [(two, "into"), (bare, "bare")], ""),
        ]
        rows = [compare(case, sides, target, arguments.rounds) for case, sides, target in cases]
    print_table(f"Peer: {version}, and its DTensor on gloo.", ["typeshard, ns", "Other side, ns"], rows)


if __name__ == "__main__":
    main()
