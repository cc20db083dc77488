"""setup.py, the pins and the Makefile agree on the Pythons and the libraries that are supported."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import apache_beam as beam
import pytest
import setuptools
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from beam_jobs import DaskRunner, UsageError
from beam_jobs.runners import local
from tests.conftest import ROOT

PYTHONS = ["3.11", "3.12", "3.13"]


@pytest.fixture
def declared(monkeypatch):
    arguments = {}
    monkeypatch.setattr(setuptools, "setup", arguments.update)
    runpy.run_path(str(ROOT / "setup.py"))
    return arguments


def pins(name, python):
    """Returns the version of each library that a requirements file installs on this Python."""
    environment = {"python_version": python, "python_full_version": f"{python}.7"}
    versions = {}
    for pin in map(Requirement, (ROOT / name).read_text().splitlines()):
        if pin.marker is None or pin.marker.evaluate(environment):
            assert pin.name not in versions
            versions[pin.name] = str(pin.specifier).removeprefix("==")
    return versions


def test_setup_allows_the_tested_beams_and_no_other(declared, monkeypatch):
    needs = map(Requirement, declared["install_requires"])
    [allowed] = (need.specifier for need in needs if need.name == "apache-beam")
    for version in [*(f"2.{minor}.0" for minor in range(7, 120)), "2.790.0", "3.0.0"]:
        monkeypatch.setattr(beam, "__version__", version)
        assert local.beam_is_tested() == (version in allowed), version


def test_dask_refuses_an_untested_beam_and_names_the_tested_ones(monkeypatch):
    monkeypatch.setattr(beam, "__version__", "3.0.0")
    with pytest.raises(UsageError, match=r"needs Beam 2\.78 or 2\.79, not 3\.0\.0"):
        DaskRunner()


@pytest.mark.parametrize("python", PYTHONS)
def test_the_pins_are_within_the_bounds_of_setup(declared, python):
    assert python in SpecifierSet(declared["python_requires"])
    pinned = pins("requirements-dev.txt", python)
    assert pins("requirements.txt", python).items() <= pinned.items()
    for lines in (declared["install_requires"], *declared["extras_require"].values()):
        for need in map(Requirement, lines):
            assert pinned[canonicalize_name(need.name)] in need.specifier, need


def test_the_image_has_the_pinned_beam():
    version = pins("requirements.txt", "3.11")["apache-beam"]
    assert f"apache/beam_python3.11_sdk:{version} " in (ROOT / "deploy/Dockerfile").read_text()


def test_the_image_names_a_release_of_each_base():
    text = (ROOT / "deploy/Dockerfile").read_text()
    bases = re.findall(r"(?:^FROM |--from=)(\S+)", text, re.MULTILINE)
    stages = re.findall(r" AS (\S+)", text)
    assert [base for base in bases if not re.search(r":(\d+\.\d+\.\d+|\d{8})", base)] == stages[:1]


def planned_by_make(folder, pythons):
    """Runs `make --dry-run demo` with a PATH that has only the given Pythons.

    Args:
        pythons: The version that each command reports, or None for a command that fails.
    """
    (folder / "sed").symlink_to(shutil.which("sed"))
    for name, version in pythons.items():
        code = f"import sys\nsys.version_info = {version}\nexec(sys.argv[2])"
        (folder / name).write_text(f"#!{sys.executable}\n{code if version else 'exit(127)'}\n")
        (folder / name).chmod(0o755)
    command = [shutil.which("make"), "--dry-run", "demo", f"VENV={folder}/venv"]
    environment = {"PATH": str(folder), "PYTHONPATH": os.environ["PYTHONPATH"]}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("pythons", "chosen"),
    [
        ({"python3.11": (3, 11, 2), "python3.13": (3, 13, 0)}, "python3.11"),
        ({"python3.12": (3, 12, 3), "python3": (3, 14, 0)}, "python3.12"),
        ({"python3.11": None, "python3.12": None, "python3.13": (3, 13, 5)}, "python3.13"),
        ({"python3": (3, 13, 5)}, "python3"),
    ],
)
def test_make_takes_the_first_supported_python_that_runs(tmp_path, pythons, chosen):
    done = planned_by_make(tmp_path, pythons)
    assert done.stdout.splitlines()[0] == f"{chosen} -m venv {tmp_path}/venv", done.stderr


@pytest.mark.parametrize("pythons", [{}, {"python3": (3, 10, 12)}, {"python3": (3, 14, 0)}])
def test_make_says_what_it_needs_if_there_is_no_supported_python(tmp_path, pythons):
    done = planned_by_make(tmp_path, pythons)
    assert (done.returncode, done.stdout) == (2, "")
    assert "shardmill needs Python 3.11, 3.12 or 3.13" in done.stderr
