#!/usr/bin/env python3
"""Times the compiler on a small sharded program and on `generate`, against a program that uses std::regex."""

from __future__ import annotations

import argparse
import json
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[1] / "include"
FURTHER_SHAPES = 60
GENERATE_ALLOWANCE = 10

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


def processor_seconds(command: list[str], folder: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=folder, env={**os.environ, "CCACHE_DISABLE": "1"}, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def generate_commands(build: Path, scratch: Path) -> list[list[str]]:
    """What Meson runs to compile every object of `generate`, with its outputs sent to `scratch`."""
    listed = ["ninja", "-C", str(build), "-t", "commands", "examples/generate"]
    needed = subprocess.run(listed, check=True, capture_output=True, text=True).stdout.splitlines()
    entries = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    commands = [shlex.split(entry["command"]) for entry in entries if entry["command"] in needed]
    if not commands or any("-O2" not in command for command in commands):
        sys.exit(f"{build} does not build examples/generate at -O2")
    for command in commands:
        for option in {"-o", "-MF"} & set(command):
            command[command.index(option) + 1] = str(scratch / option[1:])
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often the small programs are compiled")
    parser.add_argument("--build", type=Path, help="a Meson folder with the examples; without it, no `generate`")
    arguments = parser.parse_args()
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def seconds(label: str, text: str) -> float:
            print(f"compiling {label}", file=sys.stderr)
            (folder / "program.cpp").write_text(text, encoding="utf-8")
            return processor_seconds([*compiler, "-std=c++20", "-O2", f"-I{INCLUDE}", "-c", "program.cpp"], folder)

        peer, small = [], []
        for _ in range(arguments.rounds):
            peer.append(seconds("std::regex", REGEX))
            small.append(seconds("the network", program(0)))
        many = seconds("the further shapes", program(FURTHER_SHAPES))
        generate = 0.0
        for command in generate_commands(arguments.build, folder) if arguments.build else []:
            print(f"compiling {command[-1]}", file=sys.stderr)
            generate += processor_seconds(command, arguments.build)
        peer.append(seconds("std::regex", REGEX))

    regex, one = statistics.median(peer), statistics.median(small)
    rows = [
        ("the sharded network", one, regex, "0.80"),
        (f"what {FURTHER_SHAPES} further shapes add", many - one, regex, ""),
    ]
    if arguments.build:
        case = f"`generate`, against {GENERATE_ALLOWANCE} such programs"
        rows.append((case, generate, GENERATE_ALLOWANCE * regex, "1.00"))
    version = subprocess.run([*compiler, "--version"], check=True, capture_output=True, text=True).stdout
    print(f"{version.splitlines()[0]}\n")
    print("| Case | typeshard, s | `std::regex`, s | Ratio | Target |\n|---|--:|--:|--:|--:|")
    for case, ours, theirs, target in rows:
        print(f"| {case} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} | {target} |")


if __name__ == "__main__":
    main()
