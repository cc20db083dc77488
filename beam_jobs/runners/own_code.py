"""The files of a job of one's own, which travel to a cluster's workers inside the pipeline."""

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
    """Within the block, Beam pickles what those files define, not only its names."""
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
    return [base for base in job_class.__mro__ if base.__module__.partition(".")[0] not in _OURS]


def file_of(thing: Any) -> str | None:
    with contextlib.suppress(OSError, TypeError):
        path = os.path.abspath(inspect.getfile(thing))
        return path if os.path.isfile(path) else None
    return None


def files_behind(job_class: type) -> set[str]:
    """The class's file, and those in or below its folder that it imports, directly or not."""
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
        for candidate in () if is_ours else (Path(f"{stem}.py"), stem / "__init__.py"):
            if candidate.is_file():
                yield str(candidate)
