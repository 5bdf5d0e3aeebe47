"""Times a sequence-parallel SwiGLU block on two hosts of one core each, over a shaped link, in turn with DTensor's."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch_blas
from sides import Side, print_table, say
from swiglu import require_agreement

TWO_HOSTS = Path(__file__).resolve().parent.parent / "tests/mpi/two_hosts.sh"
# The time of the traffic alone, as a share of that of the arithmetic alone.
SHARES = (0.5, 0.75, 1.0)
CALLS = 3


def on_host(host: int) -> list[str]:
    return ["nsenter", "--target", os.environ["SECOND_HOST"], "--net", "--uts"] if host == 1 else []


def shape_link(bits_per_second: float) -> None:
    for host in (0, 1):
        rate = ["rate", f"{bits_per_second:.0f}bit", "burst", "96kb", "latency", "100ms"]
        subprocess.run([*on_host(host), "tc", "qdisc", "replace", "dev", "link0", "root", "tbf", *rate], check=True)


def seconds(side: Side, *words: str) -> float:
    # The side before may spin for a while.
    time.sleep(0.03)
    side.tell(CALLS, *words)
    return float(side.answer())


def measure(ours: Side, peers: list[Side], passes: str, share: float, rounds: int) -> tuple[float, list[float]]:
    """The link's rate; and the seconds of our block, of its arithmetic and its traffic alone, and of each peer."""
    rate = 2e9
    arithmetic = statistics.median(seconds(ours, passes, "arithmetic") for _ in range(3))
    for _ in range(2):
        shape_link(rate)
        rate *= statistics.median(seconds(ours, passes, "traffic") for _ in range(3)) / (share * arithmetic)
    shape_link(rate)
    turns = [
        [seconds(ours, passes, part) for part in ("block", "arithmetic", "traffic")]
        + [seconds(peer, passes) for peer in peers]
        for _ in range(rounds)
    ]
    return rate, [statistics.median(samples) for samples in zip(*turns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="bench/overlap.cpp, built")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    parser.add_argument("--sizes", type=int, nargs=3, default=(1400, 896, 3000), help="tokens, hidden and FFN size")
    parser.add_argument("--alone", action="store_true", help="leave DTensor out")
    arguments = parser.parse_args()
    if "SECOND_HOST" not in os.environ:
        status = subprocess.run([TWO_HOSTS, sys.executable, "-B", "-s", *sys.argv], check=False).returncode
        sys.exit("this benchmark needs network namespaces" if status == 77 else status)

    cores = sorted(os.sched_getaffinity(0))[:2]
    pinned = f'exec taskset -c $((OMPI_COMM_WORLD_RANK ? {cores[-1]} : {cores[0]})) "$0"'
    ours = Side("typeshard", [TWO_HOSTS, "--mpirun", 1, "sh", "-c", pinned, Path(arguments.program).resolve()])
    script = [sys.executable, "-s", Path(__file__).with_name("torch_sides.py"), "swiglu"]
    hosts = [[*on_host(host), "taskset", "-c", cores[-host]] for host in (0, 1)]
    choices = {} if arguments.alone else torch_blas.choices()
    peers = [
        Side(name, script, 2, 1, {**settings, "GLOO_SOCKET_IFNAME": "link0"}, hosts)
        for name, settings in choices.items()
    ]
    hidden_rows, peer_rows = [], []
    with ExitStack() as stack:
        for side in (ours, *peers):
            stack.enter_context(closing(side))
        versions = [side.answer() for side in peers]
        for side in (*peers, ours):
            side.tell(*arguments.sizes)
        results = [[float(word) for word in side.answer().split()] for side in (*peers, ours)]
        require_agreement(ours, results[-1], results[0])
        for passes, name in (("forward", "forward"), ("both", "forward and backward")):
            for share in SHARES:
                say(f"overlap: {name}, {share}")
                rate, (block, arithmetic, traffic, *theirs) = measure(ours, peers, passes, share, arguments.rounds)
                case = f"{name}, {rate / 1e9:.2f} Gbit/s"
                times = [f"{1e3 * each:.1f}" for each in (arithmetic, traffic, block)]
                hidden_rows.append([case, *times, f"{(arithmetic + traffic - block) / traffic:.2f}", "0.8"])
                if theirs:
                    best = min(theirs)
                    peer_rows.append(
                        [f"{case}, against DTensor", "", "", f"{1e3 * best:.1f}", f"{best / block:.2f}", "1.6"]
                    )
    title = "The ratio is the share of the traffic that is hidden" + "".join(
        f", or the speed beside {version} on gloo, whose time stands under Block" for version in versions[:1]
    )
    print_table(f"{title}.", ["Arithmetic, ms", "Traffic, ms", "Block, ms"], hidden_rows + peer_rows)


if __name__ == "__main__":
    main()
