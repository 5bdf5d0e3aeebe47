#!/usr/bin/env python3
"""Shows that bench/report.py marks every missed target, changes only its own tables, and keeps text as text."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

REPORT = Path(__file__).resolve().parents[2] / "bench" / "report.py"
HEAD = "| Case | Time | Ratio | Target |\n|---|--:|--:|--:|\n"
KEPT = f"## Kept\n<!-- bench: kept -->\n{HEAD}| old | 1 s | **0.5, missed** | 1 |\n<!-- end -->\n"
PAGE = f"# Page\n{KEPT}## `New`\nProse.\n<!-- bench: new -->\nstale\n<!-- end -->\n"


class Report(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.docs = Path(folder.name)
        self.page = self.docs / "performance.md"
        self.page.write_text(PAGE)

    def report(self, table):
        (self.docs / "new.md").write_text(table)
        command = [sys.executable, "-B", REPORT, "--docs", self.docs, self.docs / "new.md"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_only_ratios_under_their_target_are_marked(self):
        run = self.report(f"{HEAD}| a | 2 s | 9.5 | 10 |\n| b | 2 s | 10 | 10 |\n| c | 2 s | 10.5 | 9 |\n")
        rows = "| a | 2 s | **9.5, missed** | 10 |\n| b | 2 s | 10 | 10 |\n| c | 2 s | 10.5 | 9 |\n"
        self.assertEqual(self.page.read_text(), PAGE.replace("stale\n", HEAD + rows))
        self.assertIn("2 of 4 targets hold", run.stdout)

    def test_the_chart_has_every_row_with_its_name_as_text(self):
        self.report(f"{HEAD}| a <b> & c | 2 s | 3 | 2 |\n")
        chart = ElementTree.parse(self.docs / "performance.svg")
        titles = [title.text for title in chart.findall(".//{*}title")]
        self.assertEqual(titles, ["old: 0.5, for a target of 1", "a <b> & c: 3, for a target of 2"])
        missed, held = chart.findall(".//{*}circle")
        self.assertLess(float(missed.get("cx")), float(held.get("cx")))
        self.assertNotEqual(missed.get("fill"), held.get("fill"))

    def test_a_benchmark_that_printed_no_table_changes_nothing(self):
        run = self.report("out of memory\n")
        self.assertNotEqual(run.returncode, 0)
        self.assertIn("no table from new", run.stderr)
        self.assertEqual(self.page.read_text(), PAGE)


if __name__ == "__main__":
    unittest.main()
