"""A hang or a crash on a borrowed GPU has to cost one test, and name it."""

import os
import subprocess
import sys

from tests.gpu.check import ROOT, outcomes, planted


def test_a_run_survives_a_hang_and_a_crash(tmp_path):
    def python(*arguments, environment):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode

    found = outcomes.run_tests(python, [planted.__file__], tmp_path / "outcomes", seconds=2)
    assert {name.rpartition(":")[2]: x for name, x in found.items()} == planted.EXPECTED
