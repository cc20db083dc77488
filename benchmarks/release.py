"""The release baseline: an earlier commit, exported from git and run on the same libraries."""

import compileall
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "f4c4b88"
ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("beam_jobs", "transforms", "schemas", "shardmill")
_LOCATE = "import importlib.util as u, sys\nfor p in sys.argv[1:]: print(u.find_spec(p).origin)"


def export(folder: Path) -> Path:
    tree = folder / f"release-{COMMIT}"
    if not tree.exists():
        done = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
        if done.returncode:
            raise SystemExit(
                f"the release baseline needs a clone with commit {COMMIT}: {done.stderr.decode()}"
            )
        shutil.rmtree(partial := tree.with_name(f".{tree.name}"), ignore_errors=True)
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(partial, filter="data")
        partial.rename(tree)
    return tree


def prepare(tree: Path) -> None:
    """Compiles a tree's bytecode, and checks that a command started there imports that tree.

    Workers are forked, or are handed the launcher's `sys.path`, so they import the same.
    """
    for package in (*_PACKAGES, "benchmarks"):
        if not compileall.compile_dir(tree / package, quiet=1):
            raise SystemExit(f"{tree / package} does not compile")
    found = subprocess.check_output(
        [sys.executable, "-c", _LOCATE, *_PACKAGES], cwd=tree, text=True
    )
    for origin in found.splitlines():
        if Path(origin).resolve().parent.parent != tree:
            raise SystemExit(f"a command in {tree} would import {origin}")
