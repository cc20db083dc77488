import re
import runpy
import tomllib

import setuptools

from beam_jobs import cli
from shardmill.commands import light
from tests.conftest import ROOT


def test_it_runs_or_explains_every_command_of_the_full_distribution(capsys):
    def listed(main):
        assert main(["--help"]) == 0
        return set(re.findall(r"^  (\w+)", capsys.readouterr().out.split("commands:")[1], re.M))

    assert {"yt8m", "info"} <= listed(cli.main) <= listed(light.main)


def test_it_asks_for_the_same_versions_as_the_full_distribution(monkeypatch):
    full = {}
    monkeypatch.setattr(setuptools, "setup", full.update)
    runpy.run_path(str(ROOT / "setup.py"))
    own = tomllib.loads((ROOT / "reader" / "pyproject.toml").read_text())["project"]
    # Only TensorFlow, which the reader does not need, puts an upper bound on Python.
    assert own["requires-python"] == full["python_requires"].partition(",<")[0]
    assert set(own["dependencies"]) <= set(full["install_requires"])
    for extra, needed in own["optional-dependencies"].items():
        assert set(needed) <= {*full["install_requires"], *full["extras_require"][extra]}
