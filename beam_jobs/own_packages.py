"""Keeps our packages `transforms` and `schemas` apart from a user's modules of the same names.

Our packages always load as `beam_jobs._transforms` and `beam_jobs._schemas`, so the plain names
stay free whatever `sys.path` holds. Our files still import them by their plain names, because mypy
and the import contracts understand only those. To bridge the two, each of our modules gets an
`__import__` of its own that adds the prefix. The `__import__` of the process is not touched.

A program that imports our packages by their plain names gets the very same modules.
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

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
PACKAGES = ("beam_jobs", "transforms", "schemas", "shardmill")
_NAMES = ("schemas", "transforms")
_PREFIX = "beam_jobs._"


def protect() -> None:
    """Installs the import hook. `beam_jobs` calls this once, when it is imported."""
    sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package in _NAMES:
            is_ours = getattr(sys.modules.get(package), "__name__", "") == _PREFIX + package
            found = is_ours and importlib.util.find_spec(_PREFIX + name)
            return ModuleSpec(name, _Alias()) if found else None
        if not name.startswith("beam_jobs."):
            return None
        if (plain := name.removeprefix(_PREFIX)) in _NAMES:
            spec = PathFinder.find_spec(plain, [ROOT])
        else:
            spec = PathFinder.find_spec(name, path)
        if not spec or not spec.origin:
            return None
        loader = _Loader(name, spec.origin)
        return importlib.util.spec_from_file_location(name, spec.origin, loader=loader)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_with_prefix}
        super().exec_module(module)


def _import_with_prefix(
    name: str, globals_: Any = None, locals_: Any = None, names: Any = (), level: int = 0
) -> Any:
    if not level and name.partition(".")[0] in _NAMES:
        name = _PREFIX + name
    return builtins.__import__(name, globals_, locals_, names, level)


class _Alias(importlib.abc.Loader):
    """Makes a plain name, such as `schemas.errors`, stand for the module under its private name."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_PREFIX + module.__name__)
