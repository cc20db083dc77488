"""Finds the source files of a user's own job, and sends their code along with the pipeline."""

import ast
import contextlib
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apache_beam.internal.cloudpickle import cloudpickle

from beam_jobs import own_packages

_OURS = ("beam_jobs", "shardmill", "builtins")


@contextlib.contextmanager
def by_value(job_class: type) -> Iterator[None]:
    """Makes Beam pickle the code in the job's own files until the block ends.

    Otherwise Beam would pickle only the names of their classes and functions, which a cluster's
    workers could not import.
    """
    paths = {path for base in own_bases(job_class) for path in files_behind(base)}
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            is_own = isinstance(path, str) and os.path.abspath(path) in paths
            if is_own and name == module.__name__ != "__main__":
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def own_bases(job_class: type) -> list[type]:
    """Returns the job's class and its base classes, except for those of shardmill and Python."""
    return [base for base in job_class.__mro__ if base.__module__.partition(".")[0] not in _OURS]


def file_of(thing: Any) -> str | None:
    """Returns the absolute path of the file that defines a class, function or module, if any."""
    with contextlib.suppress(OSError, TypeError):
        path = os.path.abspath(inspect.getfile(thing))
        return path if os.path.isfile(path) else None
    return None


def files_behind(job_class: type) -> set[str]:
    """Returns the paths of the class's file and of the user's modules that this file imports.

    Indirect imports count too. Absolute imports are only looked for in and below the file's folder.
    """
    own = file_of(job_class)
    if not own or not own.endswith(".py"):
        return set()
    found, waiting = {own}, [own]
    while waiting:
        for path in set(_imported_files(waiting.pop(), Path(own).parent)) - found:
            found.add(path)
            waiting.append(path)
    return found


def _imported_files(path: str, folder: Path) -> Iterator[str]:
    """Yields the files that the imports in `path` name. Absolute imports start at `folder`."""
    names = []
    for node in ast.walk(ast.parse(Path(path).read_bytes())):
        if isinstance(node, ast.Import):
            names += [(folder, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = Path(path).parents[node.level - 1] if node.level else folder
            module = node.module or ""
            names += [(start, module), *((start, f"{module}.{a.name}") for a in node.names)]
    for start, name in names:
        stem = start.joinpath(*name.split("."))
        is_ours = (
            str(start) == own_packages.ROOT and name.partition(".")[0] in own_packages.PACKAGES
        )
        if is_ours:
            continue
        for candidate in (Path(f"{stem}.py"), stem / "__init__.py"):
            if candidate.is_file():
                yield str(candidate)
