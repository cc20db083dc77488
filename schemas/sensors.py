"""Declares the sensors, the series and the features of the `sensors` job."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardmill.format.features import Feature

# What `--columns` can name. `--name-pattern` can give each of them but the time.
ROLES = ("time", "label", "group", "series")
# A record has these features besides its sensors. `split` is a field of `--name-pattern`.
RESERVED_NAMES = ("label", "group", "series", "start_ns", "split")
LOG_ENDINGS = (".csv", ".tsv", ".txt", ".dat", ".log", ".jsonl", ".parquet", ".xlsx")
COMPRESSED_ENDING = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
_WILDCARD = re.compile(r"(\*|\?|\[[^\]/]+\])")


@dataclasses.dataclass(frozen=True)
class Sensor:
    """One value of `--sensor`.

    Attributes:
        name: The name of the feature.
        files: A glob that the ends of the paths of the sensor's files match, in any letter case.
            With None, the sensor is in every log.
        columns: The title of each channel's column, or its number from 1.
    """

    name: str
    files: str | None
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Sensor":
        """Parses `NAME=[FILES:]COLUMNS`, or raises `ValueError`."""
        name, _, rest = (part.strip() for part in text.partition("="))
        files, listed = rest.split(":", 1) if ":" in rest else ("", rest)
        columns = tuple(column.strip() for column in listed.split(","))
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or not all(columns):
            raise ValueError(
                f"{text!r} is not NAME=[FILES:]COLUMNS, such as acc=x,y,z or 'acc=*acc.csv:2,3,4'"
            )
        if name in RESERVED_NAMES:
            raise ValueError(f"a record has a {name} of its own. Give the sensor another name")
        if len(set(columns)) < len(columns):
            raise ValueError(f"{text!r} names a column twice")
        if "0" in columns:
            raise ValueError(f"{text!r} has the column 0, and columns are numbered from 1")
        _compiled(files.strip())
        return cls(name, files.strip() or None, columns)

    def is_in(self, path: str) -> bool:
        """Tells whether the file at `path` holds this sensor."""
        if self.files:
            return self.wildcard_texts(path) is not None
        name = COMPRESSED_ENDING.sub("", path.rpartition("/")[2].lower())
        return name.endswith(LOG_ENDINGS) and not name.startswith(("readme", "license"))

    def wildcard_texts(self, path: str) -> tuple[str, ...] | None:
        """Returns what each wildcard of `files` matches in `path`, or None if there is no match."""
        found = _compiled(self.files or "*").search(path)
        return found.groups() if found else None

    def feature(self, steps: int) -> Feature:
        """Returns the sensor's feature, which is float32 `[steps, channels]`."""
        are_numbers = all(column.isdecimal() for column in self.columns)
        return Feature(
            self.name,
            shape=(steps, len(self.columns)),
            axes=("time", "channel"),
            channels=None if are_numbers else self.columns,
        )


class Series(NamedTuple):
    """Identifies one continuous recording. Rows are aligned only with others of their series.

    Attributes:
        group: The subject, or an empty string if there are no groups.
        name: The name of the series, which need only be unique within the group.
        fields: The name and the value of each further field of `--name-pattern`, such as the label.
        split: The split that the folders or the name of the series' files give.
    """

    group: str
    name: str
    fields: tuple[tuple[str, str], ...]
    split: str

    @classmethod
    def from_json(cls, entry: Sequence[Any]) -> "Series":
        """Returns the series that JSON has turned into nested lists."""
        group, name, fields, split = entry
        return cls(group, name, tuple((key, value) for key, value in fields), split)

    @property
    def moves_with(self) -> str:
        """The name by which the series is given a split: that of its group, or else its own."""
        return self.group or self.name

    def __str__(self) -> str:
        name = "/".join(filter(None, (self.group, self.name)))
        fields = ", ".join(f"{key} {value}" for key, value in self.fields)
        return f"{name} ({fields})" if fields else name


def checked_sensors(value: Any) -> tuple[str, ...]:
    """Checks the values of `--sensor`. Unlike other options' values, they keep their commas."""
    texts = tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    names = [Sensor.parse(text).name for text in texts]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the sensor {twice[0]} is named twice")
    return texts


def parse_columns(texts: Iterable[str]) -> dict[str, str]:
    """Returns the column of each role, from values of `--columns` such as `time=timestamp`."""
    columns = {}
    for text in texts:
        role, _, column = (part.strip() for part in text.partition("="))
        if role not in ROLES or not column:
            roles = ", ".join(f"{role}=" for role in ROLES)
            raise ValueError(f"--columns: {text!r} is not one of {roles} followed by a column")
        if role in columns:
            raise ValueError(f"--columns: {role}= is given twice")
        if column == "0":
            raise ValueError(f"--columns: {text!r} has the column 0. Columns are numbered from 1")
        columns[role] = column
    return columns


def parse_label_names(texts: Iterable[str]) -> dict[str, str]:
    """Returns the class of each label, from values of `--label-names` such as `1=walking`."""
    names = {}
    for text in texts:
        label, _, name = (part.strip() for part in text.partition("="))
        if not label or not name or label in names:
            raise ValueError(
                f"--label-names: {text!r} is not LABEL=NAME with a new label, such as 1=walking"
            )
        names[label] = name
    return names


def features(sensors: Sequence[Sensor], steps: int, given: Sequence[str]) -> list[Feature]:
    """Returns the features of one window.

    Args:
        given: The names of all that `--columns` and `--name-pattern` give.
    """
    labels = [Feature("label", "int64", label=True)] if "label" in given else []
    texts = dict.fromkeys(n for n in (*given, "series") if n not in ("time", "label", "split"))
    return [
        *(sensor.feature(steps) for sensor in sensors),
        *labels,
        *(Feature(name, "string") for name in texts),
        Feature("start_ns", "int64"),
    ]


@functools.cache
def _compiled(glob: str) -> re.Pattern[str]:
    """Returns an expression for the end of a path, with a group for each wildcard of the glob."""
    parts = []
    for number, piece in enumerate(_WILDCARD.split(glob)):
        if number % 2 == 0:
            parts.append(re.escape(piece))
        elif piece in ("*", "?"):
            parts.append("([^/]*)" if piece == "*" else "([^/])")
        else:
            negation = "^/" if piece.startswith("[!") and len(piece) > 3 else ""
            listed = piece[2 if negation else 1 : -1]
            parts.append(f"([{negation}{'-'.join(map(re.escape, listed.split('-')))}])")
    try:
        return re.compile(rf"(?:^|/){''.join(parts)}\Z", re.IGNORECASE)
    except re.error:
        raise ValueError(f"{glob!r} is not a pattern of file names") from None
