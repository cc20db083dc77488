"""What tables and lists say about input files, and which of their rows is about which file."""

import dataclasses
import functools
import json
import posixpath
import unicodedata
from collections.abc import Iterator
from typing import Any

from schemas.errors import JobError


@dataclasses.dataclass
class Row:
    """
    Attributes:
        file: A relative path, a name, or a name without its extension.
        place: The table and the line.
        is_listed: It comes from a `--split-list`, and not from `--metadata`.
        path: The file that `file` names from the table's own folder, if that is among the input.
        has_file: Planning has found a file for it.
        within: What its file's path starts with, where the table lies among its own files.
    """

    file: str
    values: dict[str, str]
    place: str
    is_listed: bool = False
    path: str | None = None
    has_file: bool = False
    within: str = ""


@dataclasses.dataclass
class FileTables:
    """`columns` are the names that rows of `--metadata` have values for."""

    rows: list[Row]
    columns: list[str]
    has_metadata: bool

    def rows_of(self, path: str, name: str) -> list[int]:
        """The rows about a file, by index. `name` is its path within the input or the archive.

        One that names it from the table's folder, or else from the input's, comes before those that
        only match the end of its path.
        """
        path, name = normalized(path), normalized(name)
        found = [i for ending in _endings(path) for i in self._by_file.get(ending, ())]
        chosen = []
        for is_listed in (False, True):
            own = [i for i in found if self.rows[i].is_listed == is_listed]
            bound = [i for i in own if self.rows[i].path == path]
            free = [
                i for i in own if self.rows[i].path is None and path.startswith(self.rows[i].within)
            ]
            exact = [i for i in free if self.rows[i].file in (name, without_extension(name))]
            best = bound or exact or free
            if rivals := [i for i in best if self.rows[i].values != self.rows[best[0]].values]:
                first, second = self.rows[best[0]], self.rows[rivals[0]]
                raise JobError(
                    f"{path} has two rows that differ: {first.place} and {second.place}. Remove "
                    "one, or give each the path of its file."
                )
            chosen += best
        return chosen

    def meaning(self, path: str, name: str) -> tuple[str | None, str | None]:
        """What the tables say of a file and what the lists do, to be compared with a later say."""
        rows = (self.rows[index] for index in self.rows_of(path, name))
        table_values = {row.is_listed: json.dumps(row.values, sort_keys=True) for row in rows}
        return table_values.get(False), table_values.get(True)

    def to_json(self) -> list[Any]:
        return [[list(vars(row).values()) for row in self.rows], self.columns, self.has_metadata]

    @classmethod
    def from_json(cls, entry: list[Any]) -> "FileTables":
        return cls([Row(*row) for row in entry[0]], *entry[1:])

    @functools.cached_property
    def _by_file(self) -> dict[str, list[int]]:
        index: dict[str, list[int]] = {}
        for number, row in enumerate(self.rows):
            index.setdefault(row.file, []).append(number)
        return index


def normalized(path: str) -> str:
    """The same for Windows' separators, `./`, and the Unicode form in which macOS keeps names."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def without_extension(path: str) -> str:
    return posixpath.splitext(path)[0]


def ambiguous_row(row: Row, files: str) -> JobError:
    return JobError(f"{row.place}: {row.file!r} matches {files}. Give the row more of the path.")


def _endings(path: str) -> Iterator[str]:
    for whole in dict.fromkeys([path, without_extension(path)]):
        parts = whole.split("/")
        yield from ("/".join(parts[depth:]) for depth in range(len(parts)))
