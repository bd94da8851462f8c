"""The suite for a bare GPU machine, at sizes that a CPU can run."""

import subprocess
import sys

import pytest

from tests.support import ROOT

WITHOUT_RAY = """
import runpy, sys
sys.modules["ray"] = None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.mark.slow
def test_the_gpu_suite_passes_without_ray():
    line = [sys.executable, "-c", WITHOUT_RAY, "--tiny"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
