"""`pytest --quick`: skips each test at the moment that it starts a pipeline or a new Python.

Those two take seconds, and are nearly all of the suite's time. Finding them as they start means
that nobody has to mark slow tests. A test that is marked `smoke` may start both.
"""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from beam_jobs.launch.execution import Execution
from beam_jobs.launch.single_stage import StageRunner
from beam_jobs.ptransforms import WriteDataset

_POPEN = subprocess.Popen.__init__


def skip():
    pytest.skip("slow: `make test` or `make test-crashes` runs it")


def skipping(function):
    """Returns a stand-in that skips, and keeps the signature that the releases' tests look at."""
    return functools.wraps(function)(lambda *arguments, **options: skip())


def popen_unless_python(self, command, *arguments, **options):
    if str(Path(sys.executable).parent) in str(command):
        skip()
    _POPEN(self, command, *arguments, **options)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("smoke"):
            patch.setattr(Execution, "__init__", skipping(Execution.__init__))
            patch.setattr(StageRunner, "run", skipping(StageRunner.run))
            patch.setattr(WriteDataset, "expand", skipping(WriteDataset.expand))
            patch.setattr(subprocess.Popen, "__init__", popen_unless_python)
        return (yield)
