"""Tries tests/gpu's runner on shell commands, and on a machine whose GPU, tools and programs are stand-ins."""

import io
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from gpu_parts import PARTS, ROOT, Machine, count_of_script, make_parts, only_building
from gpu_runner import Check, Part, Run, Tally

LISTING = """<doctest>
<TestCase filename="/cuda/tests/tensor/redistribute_all_pairs_test.cpp" skipped="false"/>
<TestCase filename="/cuda/tests/ops/a_test.cpp" skipped="false"/>
<TestCase filename="/cuda/tests/ops/a_test.cpp" skipped="true"/>
<TestCase filename="/cuda/tests/train/fsdp_cases.hpp" skipped="false"/>
</doctest>"""
SUITES = f"""case "$*" in *--list-test-cases*) echo '{LISTING}' ;;
*) echo "$CUDA_VISIBLE_DEVICES $3" >> ran; echo '[doctest] test cases: 1 | 1 passed | 0 failed | 3 skipped' ;; esac"""


def shell(name, script, seconds=60, **options):
    return Check(name, ["sh", "-c", script], seconds=seconds, **options)


def part(name, *checks, needs=(), **options):
    return Part(name, [Path(program) for program in needs], lambda: list(checks), **options)


def write_program(path, script):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


class RunnerTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.addCleanup(os.chdir, ROOT)
        os.chdir(scratch.name)
        environment = mock.patch.dict(os.environ, PATH=f"{Path.cwd()}/bin:{os.environ['PATH']}")
        environment.start()
        self.addCleanup(environment.stop)

    def run_parts(self, parts, build="true", workers=1):
        with redirect_stdout(io.StringIO()) as printed:
            total = Run("title", parts, workers, Path("logs"), Path("report")).run(["sh", "-c", build])
        self.printed, self.report = printed.getvalue(), Path("report").read_text()
        return total

    def machine(self, gpus, has_nccl=False, has_mpi=False):
        machine = Machine(Path.cwd(), "nvcc", gpus, has_nccl, has_mpi)
        for name in ("generate", "finetune", "mpi"):
            write_program(machine.program(name), "true")
        write_program(machine.program("suites"), SUITES)
        return machine

    def test_checks_run_during_the_build_but_exclusive_ones_alone_and_in_order(self):
        parts = [
            part("late", shell("a", "sleep 0.2; echo late >> order"), needs=["second"]),
            part("early", shell("b", "echo early >> order"), needs=["first"]),
            part("alone", shell("c", "sleep 0.2; echo alone >> order"), is_exclusive=True),
            part("last", shell("d", "echo last >> order")),
        ]
        wait = "timeout 60 sh -c 'until [ -f order ]; do sleep 0.05; done'"
        build = f"touch first; {wait}; echo built >> order; touch second"
        self.assertEqual(self.run_parts(parts, build, workers=4), Tally(passed=4))
        self.assertEqual(Path("order").read_text().split(), ["early", "built", "late", "alone", "last"])

    def test_every_way_of_failing_counts_and_the_rest_still_runs(self):
        counted = {"count": count_of_script}
        checks = [
            shell("hangs", "echo stuck here; sleep 600", seconds=1),
            shell("crashes", "echo 2 passed, 0 failed, 0 skipped; exit 139", **counted),
            shell("is silent", "true", **counted),
            shell("fails", "echo 1 passed, 3 failed, 0 skipped; exit 1", **counted),
            shell("passes", "true"),
        ]
        total = self.run_parts([part("broken", needs=["absent.nvcc"]), part("p", *checks)], "false")
        self.assertEqual(total, Tally(passed=4, failed=7))
        for words in ("absent did not build", "stopped after 1 s", "stuck here", "status 139", "ran no test"):
            self.assertIn(words, self.printed)
            self.assertIn(words, self.report)

    def test_a_run_that_is_cut_short_tells_what_passed_and_stops_its_processes(self):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        cut = f"sleep 0.5; cp report midway; echo $$ > pid; kill {os.getpid()}; exec sleep 600"
        parts = [part("first", shell("a", "true")), part("second", shell("b", cut), shell("c", "true"))]
        total = self.run_parts([*parts, part("third", needs=["absent"])], "sleep 600")
        self.assertEqual(total.passed, 1)
        self.assertGreater(total.failed, 0)
        for words in ("| `first` | 1 | 0 | 0 |", "UNFINISHED second: b", "NOT RUN second: c", "NOT RUN third"):
            self.assertIn(words, Path("midway").read_text())
        self.assertIn("FAILED second: b (interrupted)", self.report)
        self.assertRaises(ProcessLookupError, os.kill, int(Path("pid").read_text()), 0)

    def test_without_nccl_or_mpi_ranks_share_one_gpu_and_the_rest_is_skipped(self):
        parts = make_parts(self.machine(["5", "7"]), ["all_pairs", "collectives", "mpi", "suites"])
        self.assertEqual(self.run_parts(parts), Tally(passed=3, skipped=3))
        files = ["ops/a_test.cpp", "train/fsdp_cases.hpp", "tensor/redistribute_all_pairs_test.cpp"]
        self.assertEqual(Path("ran").read_text().splitlines(), [f"5 --source-file=*/{file}" for file in files])
        self.assertIn("NCCL was not found", self.report)
        self.assertIn("MPI was not found", self.report)

    def test_with_several_gpus_the_files_that_move_data_use_them_all(self):
        self.run_parts(make_parts(self.machine(["5", "7"], has_nccl=True), ["collectives"]))
        self.assertEqual(Path("ran").read_text(), "5,7 --source-file=*/train/fsdp_cases.hpp\n")

    def test_the_sanitizer_fails_on_an_error_and_is_skipped_where_it_cannot_work(self):
        for script, expected in (
            ("true", Tally(passed=4)),
            ("echo ERROR SUMMARY: 1 error; exit $4", Tally(failed=4)),
            ("echo Error: Device not supported.; exit $4", Tally(skipped=4)),
        ):
            write_program("bin/compute-sanitizer", script)
            self.assertEqual(self.run_parts(make_parts(self.machine(["0"]), ["sanitizer"]), workers=4), expected)

    def test_build_only_takes_every_program_and_notices_a_missing_library(self):
        parts = only_building(make_parts(self.machine([], True, True), [name for name in PARTS if name != "dry_run"]))
        names = ["sharded_mlp", "generate", "finetune", "suites", "custom_op", "mpi", "bench"]
        self.assertEqual([each.name for each in parts], names)
        write_program("bin/ldd", "echo 'libnccl.so.2 => not found'")
        self.assertEqual(self.run_parts(parts[1:2]), Tally(failed=1))

    def test_an_example_must_print_on_cuda_what_it_does_on_the_cpu(self):
        line = "8 bytes, {} ms; largest difference from an unsharded run: {}, where the largest value is {}"
        for on_cuda, status in (
            (line.format(0.2, 1e-6, 3.15), 0),
            (line.format(9, 0, 3.5), 1),
            (line.format(9, 0.01, 3.14), 1),
            (line.format(9, "nan", 3.14), 1),
            (line.format(9, 0, 3.14).replace("8", "9"), 1),
        ):
            write_program("bin/example", f"[ $2 = cpu ] && echo '{line.format(9, 0, 3.14)}' || echo '{on_cuda}'")
            command = [sys.executable, ROOT / "tests/tools/gpu_example_test.py", "example"]
            self.assertEqual(subprocess.run(command, capture_output=True, check=False).returncode, status, on_cuda)

    def test_mistakes_and_a_lack_of_gpus_are_refused_by_name(self):
        write_program("bin/nvidia-smi", "echo NVIDIA-SMI has failed; exit 9")
        for words, cause in (
            ([], "finds no GPU"),
            (["suits"], "no part named 'suits'"),
            (["--prepare", "suites"], "--prepare takes nothing else"),
            (["mpi", "--", "-tc=x"], "doctest's options"),
        ):
            command = [sys.executable, "-B", ROOT / "tests/tools/gpu_main.py", *words]
            result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
            self.assertNotEqual(result.returncode, 0)
            self.assertIn(cause, result.stderr)


if __name__ == "__main__":
    unittest.main()
