"""Starts the sides of a training benchmark as processes, which answer in lines, and prints the benchmark's table."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


class Side:
    """`processes` copies of a command, of `threads` threads each, and each after its prefix. The first one answers."""

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        processes: int = 1,
        threads: int = 1,
        environment: Mapping[str, str] | None = None,
        prefixes: Sequence[Sequence[object]] = (),
    ) -> None:
        self.name = name
        self.folder = tempfile.TemporaryDirectory()
        settings = {
            "WORLD_SIZE": str(processes),
            "RENDEZVOUS": (Path(self.folder.name) / "store").as_uri(),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            # Gives PyTorch's large tensors huge pages, as ours have.
            "THP_MEM_ALLOC_ENABLE": "1",
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TYPESHARD_THREADS"), str(threads)),
            **(environment or {}),
        }
        self.log = (Path(self.folder.name) / "log").open("w+")
        self.processes = [
            subprocess.Popen(
                [str(word) for word in (*(prefixes[rank] if prefixes else ()), *command)],
                env={**os.environ, **settings, "RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if rank == 0 else subprocess.DEVNULL,
                stderr=self.log,
                text=True,
            )
            for rank in range(processes)
        ]

    def tell(self, *words: object) -> None:
        for process in self.processes:
            print(*words, file=process.stdin, flush=True)

    def answer(self) -> str:
        output = self.processes[0].stdout
        line = str(output.readline()) if output else ""
        if not line:
            self.log.seek(0)
            sys.exit(f"{self.log.read()}{self.name} ended early")
        return line.strip()

    def pause(self) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGCONT)

    def peak_mib(self) -> float:
        """The most that each process has had resident, added up."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self.processes)
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self.log.close()
        self.folder.cleanup()


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"{title}\n")
    for row in (["Case", *columns, "Ratio", "Target"], ["---", *["--:"] * (len(columns) + 2)], *rows):
        print(f"| {' | '.join(row)} |")
