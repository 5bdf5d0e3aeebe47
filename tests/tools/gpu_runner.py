"""Runs the checks of tests/gpu as their programs get built, each in its own process, and reports each at once."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

LINES_OF_A_FAILURE = 60


class Tally(NamedTuple):
    passed: int = 0
    failed: int = 0
    skipped: int = 0

    @staticmethod
    def total(tallies: Sequence[Tally]) -> Tally:
        return Tally(*map(sum, zip(*tallies)))


@dataclass
class Check:
    name: str
    command: Sequence[object] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: int = 0
    # Reads the counts from the output. Without it, the check counts once, by its exit status.
    count: Callable[[str], Tally] | None = None
    # Why it cannot run here, if that is known beforehand; or the words in which its tool would say so.
    skip_reason: str = ""
    unsupported: str = ""
    # Its output is shown as it comes, and the table in it goes into the report.
    is_shown: bool = False

    started: float | None = None
    output: str = ""
    tally: Tally | None = None
    note: str = ""


@dataclass
class Part:
    name: str
    programs: Sequence[Path]
    # Called once the programs are built, since a program may have to list its tests.
    list_checks: Callable[[], list[Check]]
    # It starts when the build and all parts before it have ended, and those after it wait for it.
    is_exclusive: bool = False

    checks: list[Check] | None = None
    ended_at: float | None = None


def stoppable(command: Sequence[object], seconds: int) -> list[str]:
    """`timeout` ends a whole process group, at the limit or when it is itself terminated. 0 is no limit."""
    return ["timeout", "-k", "5", str(seconds), *map(str, command)]


def judge(check: Check, status: int, seconds: float) -> tuple[Tally, str]:
    if check.unsupported and check.unsupported in check.output:
        return Tally(skipped=1), check.unsupported
    tally = check.count(check.output) if check.count else Tally(passed=int(status == 0))
    if status != 0 and 0 < check.seconds <= seconds:
        note = f"stopped after {check.seconds} s"
    elif status != 0:
        note = "" if status == 1 and tally.failed else f"ended with status {status}"
    elif not any(tally):
        note = "ran no test"
    else:
        return tally, ""
    return tally._replace(failed=max(tally.failed, 1)), note


class Run:
    def __init__(self, title: str, parts: list[Part], workers: int, logs: Path, report: Path) -> None:
        self.title, self.parts, self.workers, self.logs, self.report = title, parts, workers, logs, report
        self.began = time.monotonic()
        self.running: list[tuple[Part, Check, subprocess.Popen[bytes]]] = []
        self.written = ""

    def clock(self) -> float:
        return time.monotonic() - self.began

    def run(self, build_command: Sequence[object]) -> Tally:
        """The build must make each program appear only when it is complete."""
        self.logs.mkdir(parents=True, exist_ok=True)
        self.write_report()
        build = subprocess.Popen(stoppable(build_command, 0), stdin=subprocess.DEVNULL)
        try:
            while any(part.ended_at is None for part in self.parts):
                self.start_what_is_ready(is_building=build.poll() is None)
                time.sleep(0.05)
                self.collect()
                self.write_report()
            build.wait()
        except KeyboardInterrupt:
            for part, check, _ in self.running:
                self.finish(part, check, Tally(failed=1), "interrupted")
        finally:
            processes = [build, *(process for _, _, process in self.running)]
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()
            self.write_report()
        unfinished = [part for part in self.parts if part.ended_at is None]
        print(*self.notes(), f"The report is in {self.report}", sep="\n")
        return Tally.total([*map(self.tally_of, self.parts), Tally(failed=len(unfinished))])

    def start_what_is_ready(self, is_building: bool) -> None:
        is_first = True
        for part in self.parts:
            if part.ended_at is not None:
                continue
            if part.is_exclusive and (is_building or not is_first):
                return
            is_first = False
            if part.checks is None:
                self.list_checks(part, is_building)
            for check in part.checks or []:
                if check.started is None and len(self.running) < self.workers:
                    self.start(part, check)
            if part.is_exclusive:
                return

    def list_checks(self, part: Part, is_building: bool) -> None:
        missing = [program.stem for program in part.programs if not program.exists()]
        if missing and is_building:
            return
        problem = f"{', '.join(missing)} did not build"
        if not missing:
            try:
                part.checks = part.list_checks()
                return
            except (subprocess.SubprocessError, OSError) as error:
                problem = str(error)
        part.checks = [Check("its programs", started=self.clock())]
        self.finish(part, part.checks[0], Tally(failed=1), problem)

    def log_of(self, part: Part, check: Check) -> Path:
        return self.logs / (re.sub(r"\W+", "_", f"{part.name} {check.name}") + ".log")

    def start(self, part: Part, check: Check) -> None:
        check.started = self.clock()
        if check.skip_reason:
            self.finish(part, check, Tally(skipped=1), check.skip_reason)
            return
        with self.log_of(part, check).open("wb") as log:
            process = subprocess.Popen(
                stoppable(check.command, check.seconds),
                env={**os.environ, "PYTHONUNBUFFERED": "1", **check.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.running.append((part, check, process))

    def collect(self) -> None:
        for entry in list(self.running):
            part, check, process = entry
            status = process.poll()
            output = self.log_of(part, check).read_text(encoding="utf-8", errors="replace")
            if check.is_shown:
                print(output[len(check.output) :], end="", flush=True)
            check.output = output
            if status is not None:
                self.running.remove(entry)
                self.finish(part, check, *judge(check, status, self.clock() - (check.started or 0)))
        for part in self.parts:
            if part.ended_at is None and part.checks is not None and all(check.tally for check in part.checks):
                part.ended_at = self.clock()

    def finish(self, part: Part, check: Check, tally: Tally, note: str) -> None:
        check.tally, check.note = tally, note
        counts = ", ".join(f"{word} {number}" for word, number in zip(Tally._fields, tally) if number)
        took = self.clock() - (check.started or 0)
        print(f"[{self.clock():3.0f} s] {part.name}: {check.name}: {counts} ({note or f'{took:.0f} s'})", flush=True)
        if tally.failed and check.output and not check.is_shown:
            print(*end_of(check), f"All of it is in {self.log_of(part, check)}", sep="\n", flush=True)

    @staticmethod
    def tally_of(part: Part) -> Tally:
        return Tally.total([check.tally for check in part.checks or [] if check.tally])

    def notes(self) -> list[str]:
        """A line for all that has not passed."""
        lines = []
        for part in self.parts:
            if part.checks is None:
                lines.append(f"NOT RUN {part.name}")
            for check in part.checks or []:
                label = f"{part.name}: {check.name}" + (f" ({check.note})" if check.note else "")
                if check.tally is None:
                    lines.append(f"{'NOT RUN' if check.started is None else 'UNFINISHED'} {label}")
                elif check.tally.failed or check.tally.skipped:
                    lines.append(f"{'FAILED' if check.tally.failed else 'SKIPPED'} {label}")
        return lines

    def write_report(self) -> None:
        """It is true at every moment, since the run may be killed without warning."""
        lines = [self.title, "", "| Part | Passed | Failed | Skipped | Ended after |", "|---|--:|--:|--:|--:|"]
        for part in self.parts:
            ended = "unfinished" if part.ended_at is None else f"{part.ended_at:.0f} s"
            lines.append(f"| `{part.name}` | {' | '.join(map(str, self.tally_of(part)))} | {ended} |")
        checks = [(part, check) for part in self.parts for check in part.checks or []]
        sections = [lines, [f"- {note}" for note in self.notes()]]
        for part, check in checks:
            if check.is_shown:
                sections.append([line for line in check.output.splitlines() if line.startswith("|")])
            if check.tally and check.tally.failed and check.output:
                sections.append([f"{part.name}: {check.name}", "", "```text", *end_of(check), "```"])
        text = "\n\n".join("\n".join(section) for section in sections if section) + "\n"
        if text != self.written:
            self.report.write_text(text, encoding="utf-8")
            self.written = text


def end_of(check: Check) -> list[str]:
    return check.output.splitlines()[-LINES_OF_A_FAILURE:]
