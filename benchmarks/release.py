"""The release baseline: an earlier commit, exported from git and run on the same libraries."""

import compileall
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

DEFAULT_COMMIT = "dbcba24"
ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("beam_jobs", "transforms", "schemas", "shardmill")
_LOCATE = "import importlib.util as u, sys\nfor p in sys.argv[1:]: print(u.find_spec(p).origin)"


def export(folder: Path, commit: str) -> Path:
    """Returns the tree of `commit`, which is exported into `folder` unless it is there already."""
    # The tree is named for the commit's hash, because a name such as HEAD moves.
    found = _git(commit, "rev-parse", "--verify", "--short", f"{commit}^{{commit}}")
    commit = found.decode().strip()
    tree = folder / f"release-{commit}"
    if not tree.exists():
        exported = _git(commit, "archive", commit)
        shutil.rmtree(partial := tree.with_name(f".{tree.name}"), ignore_errors=True)
        with tarfile.open(fileobj=io.BytesIO(exported)) as archive:
            archive.extractall(partial, filter="data")
        partial.rename(tree)
    return tree


def _git(commit: str, *arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise SystemExit(
            f"the release baseline needs a clone with commit {commit}: {done.stderr.decode()}"
        )
    return done.stdout


def has_job(tree: Path, job: str) -> bool:
    """Returns whether the release in `tree` has the built-in job of this name."""
    return (tree / "beam_jobs" / f"{job}.py").exists()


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
