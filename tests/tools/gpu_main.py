"""Builds the CUDA back end's programs and runs them on a GPU, each as soon as it is built. It needs no network once
--prepare has run. docs/cuda-testing.md says more."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from datetime import date
from pathlib import Path

from gpu_parts import PARTS, ROOT, Machine, in_shell, make_parts, only_building
from gpu_runner import Run
from mpirun import MPIRUN

VARIABLES = """Environment:
  TYPESHARD_JOBS          the number of compilers at once
  TYPESHARD_TEST_TIMEOUT  the seconds that each process may run
  TYPESHARD_NCCL          the folder of another NCCL than the toolkit's, the system's or pip's
  CUDA_VISIBLE_DEVICES    the GPUs to use"""


def parse(words: list[str]) -> argparse.Namespace:
    listed = "\n".join(f"  {name:14}{about}" for name, (_, _, about) in PARTS.items())
    parser = argparse.ArgumentParser(
        "tests/gpu",
        usage="tests/gpu [OPTION...] [PART...] [-- DOCTEST_OPTION...]",
        description=__doc__,
        epilog=f"The parts, in their order:\n{listed}\n\n{VARIABLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="only these")
    parser.add_argument("--prepare", action="store_true", help="only download what the rest needs, into gpu-deps/")
    parser.add_argument("--build-only", action="store_true", help="only compile and link; without a GPU, for sm_90")
    parser.add_argument("--doubles", action="store_true", help="run on the doubles, which need neither GPU nor CUDA")
    parser.add_argument("--werror", action="store_true", help="treat warnings as errors")
    parser.add_argument("--report", type=Path, metavar="FILE", help="default: build/gpu-report.md")
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_intermixed_args(words[:end])
    arguments.doctest_options = words[end + 1 :]
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part named '{unknown[0]}'; the parts are: {' '.join(PARTS)}")
    if "dry_run" in arguments.parts and not arguments.doubles:
        parser.error("the part dry_run needs --doubles")
    if arguments.prepare and len(words) > 1:
        parser.error("--prepare takes nothing else")
    arguments.parts = arguments.parts or [name for name in PARTS if name != "dry_run" or arguments.doubles]
    if arguments.doctest_options and (
        arguments.build_only or set(arguments.parts) - {"suites", "collectives", "all_pairs"}
    ):
        parser.error("doctest's options are for running the parts suites, collectives and all_pairs; name only those")
    if not re.fullmatch(r"\d*", os.environ.get("TYPESHARD_TEST_TIMEOUT", "")):
        parser.error("TYPESHARD_TEST_TIMEOUT must be a whole number of seconds")
    return arguments


def find_gpus() -> tuple[list[str], str]:
    """The GPUs that may be used, as CUDA_VISIBLE_DEVICES names them, and a description."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False) if shutil.which(query[0]) else None
    cards = answer.stdout.splitlines() if answer and answer.returncode == 0 else []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards)))))
    gpus = [gpu for gpu in visible.split(",") if gpu and not gpu.startswith("-")]
    if not cards or not gpus:
        cause = "CUDA_VISIBLE_DEVICES hides every GPU" if cards else "nvidia-smi finds no GPU"
        sys.exit(f"typeshard: {cause}; without one, use --build-only or --doubles")
    names = " or ".join(dict.fromkeys(card.rpartition(", ")[0] for card in cards))
    return gpus, f"On {len(gpus)} of {names}, with driver {cards[0].rpartition(', ')[2]}"


def main() -> int:
    arguments = parse(sys.argv[1:])
    if arguments.prepare:
        return subprocess.run(in_shell("prepare_offline"), check=False).returncode
    kind = "doubles" if arguments.doubles else "nvcc"
    gpus: list[str] = []
    if arguments.build_only:
        where = "Only built, with no GPU used"
    elif arguments.doubles:
        where = "On the doubles, with no GPU used"
    else:
        gpus, where = find_gpus()

    configure = in_shell('configure_gpu "$@"; echo "$build"', kind, str(arguments.werror).lower())
    configured = subprocess.run(configure, stdout=subprocess.PIPE, text=True, check=False)
    if configured.returncode != 0:
        return 1
    build = Path(configured.stdout.splitlines()[-1])
    found = json.loads((build / "tests/cuda/found.json").read_text())
    has_nccl, has_mpi = found["nccl"] or arguments.doubles, found["mpi"] and MPIRUN is not None
    machine = Machine(build, kind, gpus, has_nccl, has_mpi, arguments.doctest_options)
    parts = make_parts(machine, arguments.parts)
    if arguments.build_only:
        parts = only_building(parts)

    jobs = int(os.environ["TYPESHARD_JOBS"])
    libraries = "" if arguments.doubles else f"; CUDA {found['cuda']}, {'with' if has_nccl else 'without'} NCCL"
    title = f"{where}{libraries}; TYPESHARD_JOBS={jobs}; {date.today()}."
    print(title, flush=True)
    report = arguments.report or ROOT / "build/gpu-report.md"
    report.parent.mkdir(parents=True, exist_ok=True)

    # They are links, which Ninja makes again once it has brought their programs up to date.
    links = list(dict.fromkeys(path for part in parts for path in part.programs))
    for link in links:
        link.unlink(missing_ok=True)
    # The compilers yield to the checks, whose ranks wait for each other.
    ninja = in_shell('build=$1; TERM=dumb build_targets -k 0 "${@:2}"', build, *(p.relative_to(build) for p in links))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # A check has about four ranks, each of which keeps a core busy.
    run = Run(title, parts, min(max(jobs // 4, 1), 4), build / "logs", report)
    total = run.run(["nice", "-n", 5, *ninja] if links else ["true"])
    print(f"{total.passed} passed, {total.failed} failed, {total.skipped} skipped")
    return 1 if total.failed else 0


if __name__ == "__main__":
    sys.exit(main())
