#!/usr/bin/env python3
"""Times the compiler on a small sharded program, on the same with 60 further shapes, and on a std::regex program."""

from __future__ import annotations

import argparse
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"
FURTHER_SHAPES = 60

REGEX = """\
#include <regex>
int main(int, char** argv) {
  return std::regex_match(argv[0], std::regex("a+b*")); }
"""

PROGRAM = """\
#include <typeshard/typeshard.hpp>
using namespace typeshard;

struct dp : Axis<"dp", 2> {};
struct tp : Axis<"tp", 3> {};
using Grid = Mesh<Cpu, dp, tp>;

template <Index In, Index Hidden, Index Out>
void network(Grid mesh) {
  auto ramp = [](Index i, Index j) { return float(i - j); };
  auto x = tabulate<Shard<0>, Shard<0>>(mesh, Shape<dyn, In>{7}, ramp);
  auto w1 = tabulate<Replicate, Shard<0>>(mesh, Shape<Hidden, In>{}, ramp);
  auto w2 = tabulate<Replicate, Shard<1>>(mesh, Shape<Out, Hidden>{}, ramp);
  auto y = linear(relu(linear(redistribute<tp, Replicate>(x), w1)), w2);
  static_assert(std::same_as<decltype(y), Tensor<float, Shape<dyn, Out>, Grid, Shard<0>, Partial<>>>);
  std::vector<float> whole = to_vector(y);
}

int main() {
  launch<Grid>([](Grid mesh) {
    network<8, 10, 3>(mesh);
%s  });
}
"""


def program(further: int) -> str:
    """The network, and then again at `further` other hidden sizes, each of which brings three new shapes."""
    return PROGRAM % "".join(f"    network<8, {100 + i}, 3>(mesh);\n" for i in range(further))


def seconds_to_compile(compiler: list[str], source: Path) -> float:
    command = [*compiler, "-std=c++20", "-O2", f"-I{INCLUDE}", "-c", str(source), "-o", os.devnull]
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often each program is compiled")
    rounds = parser.parse_args().rounds
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as folder:
        sources = [Path(folder) / f"{name}.cpp" for name in ("regex", "one", "many")]
        for source, text in zip(sources, (REGEX, program(0), program(FURTHER_SHAPES)), strict=True):
            source.write_text(text, encoding="utf-8")
        samples = [[seconds_to_compile(compiler, source) for source in sources] for _ in range(rounds)]
    regex, one, many = (statistics.median(column) for column in zip(*samples, strict=True))

    version = subprocess.run([*compiler, "--version"], check=True, capture_output=True, text=True).stdout
    print(f"Build time at -O2, with {version.splitlines()[0]}; medians of {rounds}.\n")
    print("| Program | Seconds | Share of std::regex |\n|---|--:|--:|")
    for name, seconds in (
        ("three lines of std::regex", regex),
        ("the sharded network", one),
        (f"what it adds at {FURTHER_SHAPES} further shapes", many - one),
    ):
        print(f"| {name} | {seconds:.2f} | {seconds / regex:.2f} |")


if __name__ == "__main__":
    main()
