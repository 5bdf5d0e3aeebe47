"""Starts the MPI test programs under mpirun, and checks how each job ends.

usage: jobs_test.py FOLDER SECONDS [DOCTEST_OPTION...]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
from mpirun import ENVIRONMENT, MPIRUN

FOLDER, LIMIT, DOCTEST_OPTIONS = Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]
JOBS = str(FOLDER / "mpi_jobs")
# A failing job leaves ranks that would wait for ten minutes.
LIMIT_AFTER_FAILURE = 30
TIMED_OUT = 124
tally = Counter()


def run(command, seconds=LIMIT, **variables):
    """Returns the status and everything printed."""
    done = subprocess.run(
        ["timeout", "-k", "5", str(seconds), *command],
        env={**ENVIRONMENT, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    return done.returncode, done.stdout


def on(processes, *command):
    return [MPIRUN, "-n", str(processes), *command]


def record(label, passed, status, output):
    tally["passed" if passed else "failed"] += 1
    if not passed:
        print(f"FAILED {label}, with status {status}:\n{output}")


def cases(label, processes, *selection, **variables):
    status, output = run(on(processes, str(FOLDER / "mpi_test"), *selection, *DOCTEST_OPTIONS), **variables)
    found = re.search(r"^(\d+ meshes .*)\n(\d+) passed, (\d+) failed, (\d+) skipped$", output, re.MULTILINE)
    if not found or (status != 0 and found[3] == "0") or (found[2] == "0" and not DOCTEST_OPTIONS):
        record(label, False, status, output)
        return
    if found[3] != "0":
        print(output[: found.start()] + output[found.end() :])
    print(f"mpi, {label}: passed {found[2]}, failed {found[3]}, skipped {found[4]} ({found[1]})", flush=True)
    tally.update(passed=int(found[2]), failed=int(found[3]), skipped=int(found[4]))


def finishes(label, command, processes):
    status, output = run(command)
    record(label, status == 0 and output.count("finished") == processes, status, output)


def fails(label, command, *words):
    status, output = run(command, LIMIT_AFTER_FAILURE)
    record(label, status not in (0, TIMED_OUT) and all(word in output for word in words), status, output)


def two_hosts():
    script = str(Path(__file__).resolve().with_name("two_hosts.sh"))
    is_open_mpi = re.search("Open MPI|OpenRTE", run([MPIRUN, "--version"])[1])
    status, output = run([script, script, "--mpirun", "2", JOBS, "two-hosts"]) if is_open_mpi else (77, "")
    if status == 77:
        print("mpi, two hosts: skipped, since it needs Open MPI and network namespaces")
        tally["skipped"] += 1
        return
    ratios = re.findall(r"^.* of the least$", output, re.MULTILINE)
    record("two hosts", status == 0 and len(ratios) == 4 and output.count("finished") == 4, status, output)
    print("\n".join(f"mpi, two hosts, {line}" for line in sorted(ratios)))


def traces():
    """All the jobs name one file, so each must also have replaced the last one's trace."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "trace.json"

        def traced(job):
            status, output = run(on(3, "env", f"TYPESHARD_TRACE={file}", JOBS, job), LIMIT_AFTER_FAILURE)
            try:
                return status, output, json.loads(file.read_text(encoding="utf-8"))
            except (OSError, ValueError) as error:
                return status, f"{output}\n{error}", []

        status, output, events = traced("throw")
        failures = [(event["tid"], event["args"]["message"]) for event in events if event.get("cat") == "failure"]
        record("the trace of a job that fails", (3, "the disk is full") in failures, status, output)
        for job in ("often", "multiple"):
            status, output, events = traced(job)
            phases = Counter((event.get("tid"), event["ph"]) for event in events)
            ranks = {(event["tid"] - 1) // 2 for event in events if event.get("cat") == "collective"}
            is_whole = all(phases[track, "B"] == phases[track, "E"] and not phases[track, "i"] for track, _ in phases)
            record(f"one trace of the job '{job}'", status == 0 and ranks == {0, 1, 2} and is_whole, status, output)
        unwritable = on(3, "env", f"TYPESHARD_TRACE={folder}/absent/trace.json", JOBS, "often")
        fails("a trace that cannot be written", unwritable, "absent/trace.json", "cannot be written")


def jobs():
    segments = set(Path("/dev/shm").glob("typeshard-*"))
    finishes("one rank without mpirun", [JOBS, "alone"], 1)
    finishes("several launches", on(3, JOBS, "often"), 3)
    finishes("several threads in a process", on(3, JOBS, "threads"), 3)
    finishes("launches in a program that initialised MPI", on(3, JOBS, "initialised"), 3)
    for level in ("single", "funneled", "multiple"):
        finishes(f"adopt at thread level {level}", on(3, JOBS, level), 3)
    finishes("launches from a thread that ends before the process", on(3, JOBS, "from-thread"), 3)
    finishes("a rank comes to adopt after the timeout", on(3, JOBS, "late"), 3)
    finishes("the job is suspended for longer than the timeout", on(3, JOBS, "suspended"), 3)
    absent = [*on(2, JOBS, "absent"), ":", "-n", "1", "sleep", "600"]
    fails("a process never reaches its first launch", absent, "caught: typeshard: a collective timed out")
    fails("a process never reaches a later launch", on(3, JOBS, "absent-later"), "caught: ", "timed out")
    fails("a rank throws", on(3, JOBS, "throw"), "typeshard: rank 1 failed: the disk is full")
    fails("a rank is killed", on(3, JOBS, "kill"))
    fails("a process fails between launches", on(3, JOBS, "fail-between"), "the file is there")
    fails("ranks disagree", on(3, JOBS, "disagree"), "ranks disagree", "rank 0, rank 1 called", "rank 2 called")
    fails("too few processes", on(2, JOBS, "often"), "main caught", "mesh of 3 ranks, 2 processes")
    if "avx2" in run(["cat", "/proc/cpuinfo"])[1]:
        mixed = [*on(2, JOBS, "often"), ":", "-n", "1", "env", "TYPESHARD_ISA=baseline", JOBS, "often"]
        fails("instruction sets differ", mixed, "set TYPESHARD_ISA=baseline for all")
    left = set(Path("/dev/shm").glob("typeshard-*")) - segments
    record("failed jobs leave no shared memory behind", not left, 0, left)
    traces()
    two_hosts()


def main():
    portable = "--source-file-exclude=*tests/mpi/*"
    # A job of 4 runs the smaller meshes too, on some of its processes.
    for processes in (1, 2, 3):
        cases(f"mpirun -n {processes}", processes, "--source-file=*tests/tensor/*")
    cases("mpirun -n 4", 4, portable)
    # Its 20 MB, in messages of 64 bytes, can outlast the timeout of the processes that wait for the next case.
    small = "--test-case-exclude=large gradients are summed in buckets*"
    cases("4 processes as hosts of 3 and 1, in tiny messages", 4, portable, small, TYPESHARD_TEST_HOSTS="abaa")
    cases("hosts and failures", 6, "--source-file=*tests/mpi/*")
    if not DOCTEST_OPTIONS:
        jobs()
    print(f"{tally['passed']} passed, {tally['failed']} failed, {tally['skipped']} skipped")
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
