#!/usr/bin/env python3
"""Plants each kind of fault in a small page, and sees that docs.py reports it."""

import os
import tempfile
import unittest
from pathlib import Path

import docs

PROGRAM = '```cpp\n#include <cstdio>\nint main() {\n  std::puts("one two three");\n}\n```\n'
MISTAKE = '```diff\n-  std::puts("one two three");\n+  {}\n```\n```text\n{}\n```\n'
FRAME = "void example(int given) {\n  // snippet: int twice\n}\n"


def failures(page, frame=None):
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("page.md").write_text(page, encoding="utf-8")
        if frame:
            Path("tests/docs").mkdir(parents=True)
            Path("tests/docs/page.cpp").write_text(frame, encoding="utf-8")
        found = "".join(docs.check([Path("page.md")], Path(scratch)))
        os.chdir(docs.ROOT)
        return found


class Faults(unittest.TestCase):
    def test_links(self):
        self.assertEqual(failures("# In `a` b\n# In a b\n[x](#in-a-b) [y](page.md#in-a-b-1) `f[0](x)`"), "")
        self.assertIn("no heading #c", failures("# A\n[x](#c)"))
        self.assertIn("no file gone.svg", failures('<img src="gone.svg">'))

    def test_no_block_escapes(self):
        self.assertIn("label this block", failures("```c++\nnonsense\n```"))
        self.assertIn("nothing compiles this", failures("- item\n  ```cpp\n  nonsense\n  ```"))
        self.assertIn("no later program", failures("```cpp\n// unused.hpp\n```"))

    def test_output(self):
        self.assertEqual(failures(PROGRAM + "```text\none ... three\n```"), "")
        self.assertIn("but the program prints", failures(PROGRAM + "```text\none two\n```"))
        self.assertIn("status 3", failures("```cpp\nint main() { return 3; }\n```"))

    def test_mistakes(self):
        wrong = 'static_assert(false, "the reason");'
        self.assertEqual(failures(PROGRAM + MISTAKE.format(wrong, "program.cpp:3:... the reason")), "")
        self.assertIn("but the compiler prints", failures(PROGRAM + MISTAKE.format(wrong, "another reason")))
        self.assertIn("but the compiler prints", failures(PROGRAM + MISTAKE.format("return 0;", "...")))

    def test_fragments(self):
        self.assertIn("page.md:3:", failures("```cpp\nint twice = 2 * given;\nunknown();\n```", FRAME))
        self.assertIn("0 lines of C++", failures("Nothing.", FRAME))


if __name__ == "__main__":
    unittest.main()
