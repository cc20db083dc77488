"""Decides which split a record belongs to, from folders, file names, `--holdout` and `--assign`."""

import functools
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

from schemas.errors import BadRecord
from shardmill.format import file_names
from shardmill.format.split_patterns import is_training

_SPLIT_FOLDERS = frozenset(
    {
        "train",
        "training",
        "eval",
        "evaluation",
        "test",
        "testing",
        "val",
        "valid",
        "validation",
        "dev",
        "devel",
    }
)
_SUFFIXED = re.compile(rf"({'|'.join(sorted(_SPLIT_FOLDERS))})[-_][^\\\x00-\x1f]+")
_WORD_IN_FILE_NAME = re.compile(r"(?<![a-z])(train|validate|test)(ing|set|data|val)?(?![a-z])")
# YouTube-8M's own files have two letters or digits after the split, as in `trainXy.tfrecord`.
_YT8M_FILE_NAME = re.compile(r"(?<![a-z])(train|validate|test)[\w-]{2}\.tfrecord")
# The output folder uses these names itself, so a split must not have them.
_RESERVED = re.compile(
    r"(manifest\.json|transform_fn|transformed_metadata|transform-[0-9a-f]{8}"
    rf"|metadata/schema\.pbtxt|{file_names.LIST.pattern})(?=/|$)"
)
_SYSTEM_FOLDERS = ("lost+found", "__MACOSX")  # Listings of the output skip these folders.
_MAX_NAME_BYTES = 255


def from_folder(name: str) -> str | None:
    """Returns the split that a folder's name stands for, in lower case, or None."""
    return name.lower() if name.lower() in _SPLIT_FOLDERS else None


def is_suffixed(name: str) -> bool:
    """Tells whether a name is a split's usual name, then `-` or `_` and more, as in `dev-clean`."""
    return bool(_SUFFIXED.fullmatch(name.lower()))


def from_the_split_down(folders: Sequence[str]) -> list[str]:
    """Returns the innermost folder that has a split's name, and the folders below it.

    `["data", "train", "dog"]` gives `["train", "dog"]`. Without such a folder, the list is empty.
    """
    for depth in reversed(range(len(folders))):
        if from_folder(folders[depth]):
            return list(folders[depth:])
    return []


def split_and_class(
    folders: Sequence[str], classes: Collection[str], what: str = "clip"
) -> tuple[str, str]:
    """Returns a file's split and class, from the folders above the file.

    The split is the innermost folder that has a split's name and is not a known class. Without such
    a folder, it is `train`. The class is the innermost known class below the split's folder.
    Failing that, it is the folder right below the split's folder or, if there is no split folder,
    the folder that holds the file.

    Args:
        folders: The folders above the file, outermost first.
        classes: The known class names, which may be none.
        what: The word for the file in an error.

    Raises:
        BadRecord: The file lies directly in a split's folder.
    """
    split_depths = [
        depth for depth, name in enumerate(folders) if from_folder(name) and name not in classes
    ]
    split = folders[split_depths[-1]].lower() if split_depths else "train"
    below = folders[split_depths[-1] + 1 :] if split_depths else folders
    if not below:
        raise BadRecord(
            "no class folder",
            f"the {what} lies directly in the split folder {folders[-1]!r}; if that is a class, "
            "list the classes with --classes",
        )
    if known := [name for name in below if name in classes]:
        return split, known[-1]
    return split, below[0] if split_depths else below[-1]


def from_file_name(name: str, folder: str = "") -> str | None:
    """Returns the split that a TFRecord file's name gives, or None.

    `test-01.tfrecord` and `testXy.tfrecord` give `test`, and `testimonials.tfrecord` gives nothing.
    The second form could be an ordinary word, such as `tester`, so it does not count where the
    file's `folder` names a split on the other side of training and evaluation.
    """
    found = _WORD_IN_FILE_NAME.search(name.lower())
    if not found and (by_letters := _YT8M_FILE_NAME.search(name.lower())):
        is_same_side = is_training(folder) == is_training(by_letters[1])
        if is_same_side or not names_a_split(folder):
            found = by_letters
    return found[1] if found else None


def names_a_split(folder: str) -> bool:
    """Tells whether a folder has a usual name of a split, or one such as `bal_train`."""
    return bool(from_folder(folder)) or is_training(folder)


def checked(name: str) -> str:
    """Returns a split's name if it is safe as a path below the output, or raises `ValueError`."""
    parts = name.split("/")
    for part in parts:
        is_hidden = part.startswith(".") or part in _SYSTEM_FOLDERS
        is_too_long = len(part.encode(errors="surrogateescape")) > _MAX_NAME_BYTES
        if is_too_long:
            raise ValueError(f"{name!r} cannot name a split: it is too long for a folder")
        if not part or is_hidden or re.search(r"[\\\x00-\x1f]", part):
            raise ValueError(f"{name!r} cannot name a split: its parts must be plain folder names")
    if reserved := _RESERVED.match(name):
        raise ValueError(f"{name!r} cannot name a split: the output has its own {reserved[0]}")
    return name


def as_given(name: str) -> str:
    """Returns the checked name of a split that a table, a file's name or an option gives.

    A usual name is put into lower case, so that `Train` and `train` are one split.
    """
    return checked(from_folder(name) or name)


def parse_assignments(texts: Sequence[str]) -> dict[str, str]:
    """Returns each group's split, from the values of `--assign`.

    A value without `=` continues the split before it, so `["test=theo", "lucas", "dev=anna"]` gives
    `{"theo": "test", "lucas": "test", "anna": "dev"}`.
    """
    assigned: dict[str, str] = {}
    split = ""
    for text in texts:
        name, mark, group = (part.strip() for part in text.partition("="))
        split, group = (name, group) if mark else (split, name)
        if not split or not group:
            raise ValueError(f"{text!r} is not SPLIT=GROUP, such as test=lucas")
        if assigned.setdefault(group, as_given(split)) != as_given(split):
            raise ValueError(f"the group {group!r} is assigned to two splits")
    return assigned


def is_sampled(key: str, share: float | None) -> bool:
    """Tells whether `--sample` keeps the record with this key. Without a share, all are kept.

    The answer depends only on the key and the share, so a smaller sample lies within a larger one.
    """
    return share is None or hash_fraction(f"sample/{key}") < share


def parse_holdout(shares: Sequence[str]) -> dict[str, float]:
    """Returns each split's share, from values of `--holdout` such as `["eval=0.1", "test=10%"]`."""
    parsed: dict[str, float] = {}
    for text in shares:
        name, _, number = (part.strip() for part in text.partition("="))
        try:
            share = float(number[:-1]) / 100 if number.endswith("%") else float(number)
        except ValueError:
            raise ValueError(f"{text!r} is not NAME=SHARE, such as eval=0.1") from None
        if name in parsed or is_training(name):
            raise ValueError(f"{name!r} is named twice, or would count as a training split")
        if not 0 < share < 1:
            raise ValueError(f"the share of {name!r} must lie between 0 and 1")
        parsed[checked(name)] = share
    if sum(parsed.values()) >= 1:
        raise ValueError("the shares must leave something to train on")
    return parsed


def held_out(split: str, key: str, holdout: Sequence[str]) -> str:
    """Returns the split that `--holdout` moves a record to, or `split` if the record stays.

    Only training records move. The choice follows from a hash of `key`, and not from `--seed`, so a
    record goes to the same split in every run.
    """
    if not holdout or not is_training(split):
        return split
    point = hash_fraction(key)
    parent = split.rpartition("/")[0]
    for name, share in _sorted_shares(tuple(holdout)):
        if point < share:
            return f"{parent}/{name}" if parent else name
        point -= share
    return split


def of_group(split: str, group: str, assigned: Mapping[str, str], holdout: Sequence[str]) -> str:
    """Returns the split of a whole group of records.

    A group goes where `--assign` puts it. Otherwise `--holdout` decides, by the group's name.
    """
    return assigned.get(group) or held_out(split, f"group/{group}", holdout)


def hash_fraction(key: str) -> float:
    """Returns a number from 0 to 1 that is fixed for a key, and spread evenly over keys."""
    digest = hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest()
    return int.from_bytes(digest, "little") / 2**64


@functools.cache  # `held_out` is called for each record.
def _sorted_shares(holdout: tuple[str, ...]) -> list[tuple[str, float]]:
    return sorted(parse_holdout(holdout).items())
