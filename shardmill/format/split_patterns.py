"""Matches patterns against the names of splits, in the same way for the readers and the jobs."""

import fnmatch
from collections.abc import Iterable

TRAINING = "*train*"


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Returns the `names` that match `pattern`, in their given order.

    A pattern that is exactly a split's name matches only that split. Any other pattern is a glob
    that ignores letter case, and that also matches the splits below a match. For example, `train`
    matches `train/all`.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"a split is named by a string, not by {pattern!r}")
    names = list(names)
    if pattern in names:
        return [pattern]
    globs = (pattern.lower(), f"{pattern.lower()}/*")
    return [name for name in names if any(fnmatch.fnmatchcase(name.lower(), g) for g in globs)]


def is_training(name: str) -> bool:
    """Returns whether a split's name contains `train`, in any letter case."""
    return bool(matching(TRAINING, [name]))


def training_first(names: Iterable[str]) -> list[str]:
    """Returns the names with the training splits first, and otherwise in their given order."""
    return sorted(names, key=lambda name: not is_training(name))
