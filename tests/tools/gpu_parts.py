"""What tests/gpu runs, most valuable first."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from gpu_runner import Check, Part, Tally
from mpirun import ENVIRONMENT, MPIRUN

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/models/fixtures"
PYTHON = (sys.executable, "-B")
ALL_PAIRS = "tensor/redistribute_all_pairs_test.cpp"
# Whether ranks share a GPU changes only how data travels, so only these files are run both ways.
MOVING_DATA = ("tensor/*", "cuda/*", "quant/tensor*", "train/pipeline*", "train/fsdp*", "moe/*")


def in_shell(script: str, *arguments: object) -> list[str]:
    """A command that has the functions of .setup/gpu.sh."""
    return ["bash", "-euo", "pipefail", "-c", f'source "$0"; {script}', f"{ROOT}/.setup/gpu.sh", *map(str, arguments)]


@dataclass(frozen=True)
class Machine:
    build: Path
    # "nvcc" or "doubles".
    kind: str
    # As CUDA_VISIBLE_DEVICES names them. The doubles have as many as a test asks for.
    gpus: Sequence[str]
    has_nccl: bool
    has_mpi: bool
    doctest_options: Sequence[str] = ()

    @property
    def is_real(self) -> bool:
        return self.kind == "nvcc"

    def program(self, name: str) -> Path:
        return self.build / f"tests/cuda/{name}.{self.kind}"

    def with_gpus(self, count: int) -> dict[str, str]:
        if self.is_real:
            return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[:count])}
        return {"TYPESHARD_PRETEND_GPUS": str(count)}

    def placement(self, is_usual: bool = True) -> dict[str, str]:
        """Ranks usually share one real GPU, since NCCL takes seconds to connect, and have a pretend GPU each."""
        return self.with_gpus(1 if is_usual == self.is_real else 64)

    def limit(self, seconds: int) -> int:
        """The doubles are slow, and more so on a busy machine."""
        return int(os.environ.get("TYPESHARD_TEST_TIMEOUT") or (seconds if self.is_real else 900))


def count_of_script(output: str) -> Tally:
    totals = re.findall(r"^(\d+) passed, (\d+) failed, (\d+) skipped$", output, re.MULTILINE)
    return Tally(*map(int, totals[-1])) if totals else Tally()


def count_of_doctest(skipped: int, output: str) -> Tally:
    """doctest's own count of skips includes the cases of all other files."""
    summary = re.search(r"test cases: +\d+ \| +(\d+) passed \| +(\d+) failed", output)
    return Tally(int(summary[1]), int(summary[2]), skipped) if summary else Tally()


def example(m: Machine, program: str, name: str, ranks: int, *arguments: object) -> Check:
    command = [*PYTHON, ROOT / "tests/tools/gpu_example_test.py", m.program(program), "--ranks", ranks, *arguments]
    label = f"{name} on {ranks} rank{'s' * (ranks > 1)}"
    return Check(label, command, m.placement() if program == "custom_op" else m.with_gpus(1), m.limit(120))


def sharded_mlp(m: Machine) -> list[Check]:
    checks = [
        example(m, "sharded_mlp", "a layer of GPT-2", 1, "--model", FIXTURES / "gpt2-f32"),
        example(m, "sharded_mlp", "a layer of Llama", 3, "--model", FIXTURES / "llama-bf16"),
    ]
    # These would take the doubles minutes.
    return checks + [example(m, "sharded_mlp", "the generated networks", ranks) for ranks in (1, 4) if m.is_real]


def custom_op(m: Machine) -> list[Check]:
    return [example(m, "custom_op", "a kernel of the program's own", 2)]


def script(m: Machine, path: Path, programs: Sequence[str], environment: Mapping[str, str]) -> Check:
    command = [*PYTHON, path, *map(m.program, programs), "--device", "cuda"]
    return Check(f"{path.parent.name}/{path.name}", command, environment, m.limit(240), count_of_script)


def programs(m: Machine) -> list[Check]:
    paths = sorted((ROOT / "tests/models").glob("*_test.py"), key=lambda path: (path.stem != "programs_test", path))
    return [script(m, path, ["generate", "finetune"], m.placement()) for path in paths]


def dry_run(m: Machine) -> list[Check]:
    return [script(m, ROOT / "tests/backend/program_test.py", ["dry_run", "finetune"], m.placement())]


def test_files(m: Machine, is_wanted: Callable[[str], bool], is_usual: bool = True) -> list[Check]:
    """A process for each file, since an illegal access spoils a process's CUDA context for good."""
    program = [str(m.program("suites")), *m.doctest_options]
    query = [*program, "--list-test-cases", "--no-skip", "--reporters=xml"]
    listing = subprocess.run(query, capture_output=True, timeout=60, check=True).stdout
    skips: Counter[str] = Counter()
    for case in ElementTree.fromstring(listing).iter("TestCase"):
        skips["/".join(Path(case.attrib["filename"]).parts[-2:])] += case.attrib["skipped"] == "true"
    # The tests of the kernels first: their faults explain those of the others.
    names = sorted(filter(is_wanted, skips), key=lambda name: (not name.startswith("cuda/"), name))
    if not names and not m.doctest_options:
        raise OSError(f"{program[0]} holds none of this part's tests")
    return [
        Check(
            name if is_usual else f"{name} {'through NCCL' if m.is_real else 'on one shared GPU'}",
            [*program, "--no-colors", "--no-intro", f"--source-file=*/{name}"],
            m.placement(is_usual),
            m.limit(120 if is_usual else 600),
            partial(count_of_doctest, skips[name]),
        )
        for name in names
    ]


def suites(m: Machine) -> list[Check]:
    return test_files(m, lambda name: name != ALL_PAIRS)


def lack_of_gpus(m: Machine) -> str:
    if not m.is_real:
        return ""
    return "NCCL was not found" if not m.has_nccl else "there is only one GPU" if len(m.gpus) < 2 else ""


def collectives(m: Machine) -> list[Check]:
    if reason := lack_of_gpus(m):
        return [Check("a GPU for each rank", skip_reason=reason)]
    return test_files(m, lambda name: name != ALL_PAIRS and any(fnmatch(name, p) for p in MOVING_DATA), is_usual=False)


def all_pairs(m: Machine) -> list[Check]:
    placements = [True] if lack_of_gpus(m) else [True, False]
    return [check for is_usual in placements for check in test_files(m, lambda name: name == ALL_PAIRS, is_usual)]


def mpi(m: Machine) -> list[Check]:
    if not m.has_mpi:
        return [Check("four processes", skip_reason="MPI was not found")]
    command: list[object] = [MPIRUN, "-n", 4, m.program("mpi")]
    shared = Check("processes that share a GPU", command, ENVIRONMENT | m.with_gpus(1), m.limit(120))
    if not m.has_nccl:
        return [shared, Check("processes through NCCL", skip_reason="NCCL was not found")]
    environment = ENVIRONMENT | m.with_gpus(4)
    if not m.is_real:
        network = m.build / "network"
        shutil.rmtree(network, ignore_errors=True)
        network.mkdir()
        environment["TYPESHARD_PRETEND_NETWORK"] = str(network)
        shared.environment = ENVIRONMENT | m.with_gpus(2)
    if len(m.gpus) < 4:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. So one card can test it.
        environment["NCCL_SOCKET_IFNAME"] = "lo"
        hosts = [[":", "-n", 1, "env", f"NCCL_HOSTID=host{rank}", m.program("mpi")] for rank in range(4)]
        command = [MPIRUN, *[word for host in hosts for word in host][1:]]
    return [shared, Check("processes through NCCL", command, environment, m.limit(120))]


def sanitizer(m: Machine) -> list[Check]:
    tool = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not m.is_real or not tool:
        return [Check("compute-sanitizer", skip_reason="it was not found" if m.is_real else "it needs a real GPU")]
    llama, deepseek = FIXTURES / "llama-bf16", FIXTURES / "deepseek_v3-bf16"
    decoding = [m.program("generate"), "--device", "cuda", "--token-ids", "1,2,3,4,5,6,7,8,9", "--max-tokens", 3]
    batches = FIXTURES.parent / "finetune" / "labels.safetensors"
    training = [m.program("finetune"), "--device", "cuda", "--batches", batches, "--steps", 1]
    samples: list[tuple[str, str, list[object]]] = [
        ("memcheck", "generate", [*decoding, "--model", deepseek, "--ranks", 2, "--ep", 2]),
        ("memcheck", "finetune", [*training, "--model", llama, "--bf16", "--tp", 2]),
        ("memcheck", "cuda/kernels_test.cpp", [m.program("suites"), "--source-file=*/cuda/kernels_test.cpp"]),
        ("racecheck", "finetune", [*training, "--model", llama, "--bf16"]),
    ]
    # Only our kernels are watched. The library checks each call's status itself, and expects some to fail.
    options = ["--error-exitcode", "99", "--kernel-name", "kns=typeshard"]
    return [
        Check(
            f"{checker} of {name}",
            [tool, "--tool", checker, *options, *(["--report-api-errors", "no"] * (checker == "memcheck")), *command],
            m.with_gpus(1),
            m.limit(120),
            unsupported="Device not supported",
        )
        for checker, name, command in samples
    ]


def count_of_benchmarks(output: str) -> Tally:
    """A missed target is no failure."""
    return Tally(passed=1, skipped=output.count("not measured"))


def benchmarks(m: Machine) -> list[Check]:
    # torch.compile alone would take a minute or more.
    arguments = [*map(m.program, ("bench", "generate", "finetune")), "--eager", *["--tiny"] * (not m.is_real)]
    command = in_shell('gpu_benchmarks "$@"', m.kind, *arguments)
    return [Check("bench/gpu.py", command, m.with_gpus(2), m.limit(300), count_of_benchmarks, is_shown=True)]


# For each part: its programs, its checks, and what --help says.
PARTS: dict[str, tuple[tuple[str, ...], Callable[[Machine], list[Check]], str]] = {
    "sharded_mlp": (("sharded_mlp",), sharded_mlp, "the example, against the CPU"),
    "programs": (("generate", "finetune"), programs, "generate and finetune on tiny checkpoints, against transformers"),
    "suites": (("suites",), suites, "each test file, in a process of its own"),
    "custom_op": (("custom_op",), custom_op, "the example, against the CPU"),
    "mpi": (("mpi",), mpi, "four processes, through host memory and through NCCL"),
    "sanitizer": (("generate", "finetune", "suites"), sanitizer, "a sample under compute-sanitizer"),
    "dry_run": (("dry_run", "finetune"), dry_run, "dry_run's predictions of finetune's costs; only with --doubles"),
    "benchmarks": (("bench", "generate", "finetune"), benchmarks, "`bench/run gpu`, without torch.compile"),
    "collectives": (("suites",), collectives, "the test files that move data, again with a GPU for each rank"),
    "all_pairs": (("suites",), all_pairs, "a sample of the redistributions between all pairs of layouts"),
}


def make_parts(m: Machine, names: Sequence[str]) -> list[Part]:
    parts = []
    for name, (needed, list_checks, _) in PARTS.items():
        if name in names:
            # A part that will be skipped builds nothing.
            is_skipped = (name == "mpi" and not m.has_mpi) or (name == "sanitizer" and not m.is_real)
            paths = [] if is_skipped else [m.program(program) for program in needed]
            parts.append(Part(name, paths, partial(list_checks, m), name in ("benchmarks", "all_pairs")))
    return parts


def count_of_ldd(output: str) -> Tally:
    return Tally(failed=1) if "not found" in output else Tally(passed=1)


def only_building(parts: Sequence[Part]) -> list[Part]:
    """A part for each of their programs, which sees that the loader finds its libraries. Skips stay."""

    def linked(path: Path) -> list[Check]:
        return [Check("linked", ["ldd", path.resolve()], count=count_of_ldd)]

    paths = dict.fromkeys(path for part in parts for path in part.programs)
    built = [Part(path.stem, [path], partial(linked, path)) for path in paths]
    return built + [part for part in parts if not part.programs]
