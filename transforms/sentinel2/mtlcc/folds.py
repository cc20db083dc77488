"""`--fold all`: tiles that the same splits list are stored together, once."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

_LONGEST_NAME = 100  # file systems allow 255 bytes


def fold_or_all(value: Any) -> int | str:
    """`--fold`, from a flag's text, from TOML or from Python."""
    if value == "all":
        return "all"
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = int(value)
        is_whole = isinstance(value, str) or number == value
        if is_whole and number >= 0 and not isinstance(value, bool):
            return number
    raise ValueError(f"{value!r} is neither a whole number of 0 or more nor all")


def shared_parts(
    section: str, lists: Mapping[str, Sequence[int]]
) -> tuple[dict[int, str], dict[str, list[str]]]:
    """The part of each tile that several splits list, and each part's splits.

    It goes by the lists alone, so tiles that are downloaded later find their parts as they were.
    `section` may be empty.
    """
    prefix = f"{section}/" if section else ""
    splits_of: dict[int, list[str]] = {}
    for split, tiles in lists.items():
        for tile in dict.fromkeys(tiles):
            splits_of.setdefault(tile, []).append(split)
    part_of, parts = {}, {}
    for tile, splits in splits_of.items():
        if len(splits) > 1:
            part_of[tile] = f"{prefix}folds/{_name(splits)}"
            parts[part_of[tile]] = [prefix + split for split in splits]
    return part_of, dict(sorted(parts.items()))


def _name(splits: Sequence[str]) -> str:
    """Such as `train-0-2_test-1`. It has `train` in it just if a fold trains on the part, which
    is what the search for leaks goes by.
    """
    folds: dict[str, list[str]] = {"train": [], "test": []}
    for split in splits:
        fold, _, side = split.partition("/")
        folds[side].append(fold.removeprefix("fold"))
    name = "_".join("-".join([side, *own]) for side, own in folds.items() if own)
    if len(name) > _LONGEST_NAME:
        return f"{name[:_LONGEST_NAME]}_{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name
