"""What a pattern of splits matches, for the readers and for the jobs."""

import fnmatch
from collections.abc import Iterable

TRAINING = "*train*"


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """A split's own name stands for it alone. Any other pattern is a glob in any letter case,
    which also takes the splits below what it matches: `train` matches `train/all`.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"a split is named by a string, not by {pattern!r}")
    names = list(names)
    if pattern in names:
        return [pattern]
    globs = (pattern.lower(), f"{pattern.lower()}/*")
    return [name for name in names if any(fnmatch.fnmatchcase(name.lower(), g) for g in globs)]


def is_training(name: str) -> bool:
    return bool(matching(TRAINING, [name]))


def training_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: not is_training(name))
