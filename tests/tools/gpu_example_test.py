"""Runs an example on the CPU and on Cuda, which must print the same and, given a --model, compute the same layer.

usage: gpu_example_test.py PROGRAM [ARGUMENT...]
"""

import math
import re
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")
DIFFERENCE = re.compile(r"unsharded run: (\S+), where the largest value is (\S+)")


def run(device, folder):
    """What it printed, without times and rounding errors, and the values that it wrote."""
    file = folder / device
    output = ["--output", file] if "--model" in sys.argv else []
    printed = subprocess.run(
        [*sys.argv[1:], "--device", device, *output], stdout=subprocess.PIPE, text=True, check=True
    )
    print(f"on {device}:\n{printed.stdout}")
    for difference, largest in DIFFERENCE.findall(printed.stdout):
        assert float(difference) <= 1e-4 * float(largest), "the sharded run differs from the unsharded one"
    data = file.read_bytes() if output else bytes(8)
    values = array("f", data[8 + int.from_bytes(data[:8], "little") :])
    assert printed.stdout and bool(values) == bool(output), "it gave no result"
    return re.sub(r"\S+ ms|unsharded run: \S+", "", printed.stdout), values


with tempfile.TemporaryDirectory() as scratch:
    (text, values), (expected_text, expected) = (run(device, Path(scratch)) for device in ("cuda", "cpu"))
assert NUMBER.sub("#", text) == NUMBER.sub("#", expected_text), "the devices print different words"
for ours, theirs in zip(NUMBER.findall(text), NUMBER.findall(expected_text), strict=True):
    # Three digits are printed, so a rounding error can move the last.
    is_close = "." in ours + theirs and math.isclose(float(ours), float(theirs), rel_tol=0.01)
    assert ours == theirs or is_close, f"Cuda prints {ours} where the CPU prints {theirs}"
limit = 1e-4 * max(map(abs, expected), default=0)
assert all(abs(a - b) <= limit for a, b in zip(values, expected, strict=True)), "the devices' layers differ"
