"""The guide on PyTorch and JAX runs as it is written, and the PyTorch example learns."""

import re
import shutil
import subprocess
import sys

from tests.docs.pages import ROOT, run_page


def test_the_guide_runs_and_the_torch_example_learns(full_python, tmp_path, monkeypatch):
    def run_shardmill(arguments):
        command = [full_python, "-m", "beam_jobs", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        print(done.stderr + done.stdout)
        return done.returncode

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    assert run_shardmill(["demo", "--inputs-only"]) == 0
    assert run_page(ROOT / "docs/guides/pytorch-jax.md", run_shardmill) > 0

    # A page may show any decimal number, so the example's score is checked here. The example gets
    # a process of its own, because its loader forks, which is not safe once JAX has started.
    command = [sys.executable, "examples/train_audio_torch.py", "out/clips"]
    printed = subprocess.check_output(command, text=True, timeout=300)
    assert float(re.search(r"Accuracy (\S+)", printed)[1]) > 0.9
