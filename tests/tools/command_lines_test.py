"""Holds examples to one command line: they explain themselves, and refuse by name what they do not know.

usage: command_lines_test.py PROGRAM...
"""

import re
import subprocess
import sys
from pathlib import Path


def run(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=False)


def checks(program):
    for flag in ("--help", "-h"):
        done = run(program, flag)
        flags = set(re.findall(r"--[a-z][a-z-]*", done.stdout))
        yield flag, done, done.returncode == 0 and "usage" in done.stdout.lower() and flags > {"--help"}
    for word in ("--no-such-flag", "--no-such-flag=3", "-Z", "stray"):
        done = run(program, word)
        yield word, done, 0 < done.returncode < 128 and word.split("=")[0] in done.stderr and not done.stdout
    for word in ("-1", "1.5", "x", "", str(2**63)) if "--shares" in flags else ():
        done = run(program, "--model", "unread", "--token-ids", "1", f"--shares=2,{word}")
        yield word, done, 0 < done.returncode < 128 and f"'{word}' is not a share" in done.stderr and not done.stdout


def main():
    passed = failed = 0
    for program in sys.argv[1:]:
        for argument, done, is_right in checks(program):
            passed += is_right
            failed += not is_right
            if not is_right:
                print(f"FAILED {Path(program).name} {argument}, status {done.returncode}:\n{done.stdout}{done.stderr}")
    print(f"{passed} passed, {failed} failed, 0 skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
