"""Keep our `transforms` and `schemas` apart from a user's modules of the same names.

Usually there are none, and our packages are imported like any others. Where a user's module is
found first, ours are loaded as `beam_jobs._transforms` and `beam_jobs._schemas`, and the import
statements in our own files are led there. The user's module is neither run nor replaced.
"""

import builtins
import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_NAMES = ("schemas", "transforms")
_PREFIX = "beam_jobs._"
ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def protect() -> None:
    sys.meta_path.insert(0, _Finder(shadowed=not all(map(_is_ours, _NAMES))))


def _is_ours(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was put into `sys.modules` by hand
        return False
    origin = os.path.realpath(spec.origin) if spec and spec.origin else None
    return origin == os.path.realpath(os.path.join(ROOT, name, "__init__.py"))


def _import(
    name: str, globals_: Any = None, locals_: Any = None, names: Any = (), level: int = 0
) -> Any:
    if not level and name.partition(".")[0] in _NAMES:
        name = _PREFIX + name
    return builtins.__import__(name, globals_, locals_, names, level)


class _Redirecting(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _Alias(importlib.abc.Loader):
    """Lets a worker with nothing in the way unpickle what a shadowed launcher sent."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__[len(_PREFIX) :])


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, shadowed: bool) -> None:
        self._shadowed = shadowed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        plain = name.removeprefix(_PREFIX)
        if not self._shadowed:
            is_private = plain != name and plain.partition(".")[0] in _NAMES
            return ModuleSpec(name, _Alias()) if is_private else None
        if not name.startswith("beam_jobs."):
            return None
        found = (
            PathFinder.find_spec(plain, [ROOT])
            if plain in _NAMES
            else PathFinder.find_spec(name, path)
        )
        if not found or not found.origin:
            return None
        loader = _Redirecting(name, found.origin)
        return importlib.util.spec_from_file_location(name, found.origin, loader=loader)
