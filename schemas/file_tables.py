"""Holds the rows of `--metadata` and `--split-list`, and finds the rows about an input file."""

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
    """One row of a table, or one line of a split list.

    Attributes:
        file: The file that the row names: a relative path, a name, or a name without its extension.
        values: The row's other cells by column, such as `label` or `split`.
        place: The table's path and the line's number, for messages.
        is_listed: Whether the row comes from a `--split-list`, and not from `--metadata`.
        path: The input file that `file` names when it is read from the table's own folder, or None
            if there is no such input file.
        has_file: Whether planning has found an input file for the row.
        within: The table's folder, if other rows of the table name input files below that folder.
            The row then matches only files below it. Otherwise this is empty.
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
    """The rows of all tables and split lists of a job.

    Attributes:
        rows: The rows of both kinds.
        columns: The columns that rows of `--metadata` have values for.
        has_metadata: Whether `--metadata` was given.
    """

    rows: list[Row]
    columns: list[str]
    has_metadata: bool

    def rows_of(self, path: str, name: str) -> list[int]:
        """Returns the indexes of the rows that are about a file.

        Metadata tables and split lists are matched separately, and in each only the closest matches
        count. The closest row names the file from the table's own folder. Next comes a row that
        names it from the input's folder, and last a row that only matches the end of its path.

        Args:
            path: The file's full path.
            name: The file's path within the input folder or the archive.

        Raises:
            JobError: Two equally close rows have different values.
        """
        path, name = normalized(path), normalized(name)
        found = [i for ending in _endings(path) for i in self._by_file.get(ending, ())]
        chosen = []
        for is_listed in (False, True):
            of_kind = [i for i in found if self.rows[i].is_listed == is_listed]
            from_table = [i for i in of_kind if self.rows[i].path == path]
            by_ending = [
                i
                for i in of_kind
                if self.rows[i].path is None and path.startswith(self.rows[i].within)
            ]
            from_input = [
                i for i in by_ending if self.rows[i].file in (name, without_extension(name))
            ]
            best = from_table or from_input or by_ending
            if rivals := [i for i in best if self.rows[i].values != self.rows[best[0]].values]:
                first, second = self.rows[best[0]], self.rows[rivals[0]]
                raise JobError(
                    f"{path} has two rows that differ: {first.place} and {second.place}. Remove "
                    "one, or give each the path of its file."
                )
            chosen += best
        return chosen

    def meaning(self, path: str, name: str) -> tuple[str | None, str | None]:
        """Returns a file's values in the metadata and in the split lists, each as JSON or None.

        A later run compares this pair with its own, to notice that a file's row has changed.
        """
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
        """The indexes of the rows, by the file that they name."""
        index: dict[str, list[int]] = {}
        for number, row in enumerate(self.rows):
            index.setdefault(row.file, []).append(number)
        return index


def normalized(path: str) -> str:
    """Returns a path in a form that is the same on every system.

    Backslashes become slashes, `./` is removed, and accents that macOS decomposes are composed.
    """
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def without_extension(path: str) -> str:
    return posixpath.splitext(path)[0]


def ambiguous_row(row: Row, files: str) -> JobError:
    """Returns the error for a row that matches several files, which the text `files` names."""
    return JobError(f"{row.place}: {row.file!r} matches {files}. Give the row more of the path.")


def _endings(path: str) -> Iterator[str]:
    """Yields each way in which a row may name a file.

    For `a/b.wav`, these are `a/b.wav`, `b.wav`, `a/b` and `b`.
    """
    for whole in dict.fromkeys([path, without_extension(path)]):
        parts = whole.split("/")
        yield from ("/".join(parts[depth:]) for depth in range(len(parts)))
