"""Holds the rows of `--metadata` and `--split-list`, and finds the rows about an input file.

A row names a file exactly if it gives the end of the file's path, with or without the extension.
It names a file nearly if it has another extension, or is a path from another machine. A near match
counts only where neither the row nor the file has a better one.

Where a file holds many records, rows name their ids. Each id then counts as a file of its own, at
the path that `id_path` gives it.
"""

import dataclasses
import functools
import json
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from schemas import splits
from schemas.errors import JobError, first_few

_FOREIGN = re.compile(r"/|~/|\.\./|\w+:/")
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")


@dataclasses.dataclass
class Row:
    """One row of a table, or one line of a split list.

    Attributes:
        file: The file that the row names: a path, a name, or a name without its extension.
        values: The row's other cells by column, such as `label` or `split`.
        place: The table's path and the number of the line or row, for messages.
        is_listed: Whether the row comes from a `--split-list`, and not from `--metadata`.
        path: The input file that `file` names when it is read from the table's own folder, or the
            one that it names nearly. It is None if there is no such input file.
        has_file: Whether planning has found an input file for the row.
        within: The table's folder, if other rows of the table name input files below that folder.
            The row then matches only files below it. Otherwise this is empty.
        is_remark: Whether the row starts with `#`. If no file has its name, it is a comment.
        may_match_nearly: Whether the row is still free to name a file nearly.
        untrimmed: The file with the spaces that were typed around it, if there were any.
        recorded: The cells for which `meaning` keeps the spelling of release 0.2.0.
    """

    file: str
    values: dict[str, str]
    place: str
    is_listed: bool = False
    path: str | None = None
    has_file: bool = False
    within: str = ""
    is_remark: bool = False
    may_match_nearly: bool = False
    untrimmed: str = ""
    recorded: dict[str, str] | None = None


@dataclasses.dataclass
class FileTables:
    """The rows of all tables and split lists of a job.

    Attributes:
        rows: The rows of both kinds.
        columns: The columns that rows of `--metadata` have values for.
        has_metadata: Whether `--metadata` was given.
        must_match: For each table, list or glob that must name at least one input file, its path
            and the start and stop of its rows.
        ids: The ids in each file whose records have rows of their own, by the file's path. Only
            the launcher has these.
        earlier: For such files in the data set that a run appends to, the `meaning` that each had.
    """

    rows: list[Row]
    columns: list[str]
    has_metadata: bool
    must_match: list[tuple[str, int, int]] = dataclasses.field(default_factory=list)
    ids: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    earlier: dict[str, tuple[str | None, str | None]] = dataclasses.field(default_factory=dict)

    def rows_of(self, path: str, name: str) -> list[int]:
        """Returns the indexes of the rows that are about a file.

        Metadata tables and split lists are matched separately, and in each only the closest matches
        count. The closest row names the file from the table's own folder. Next comes a row that
        names it from the input's folder, then a row that only matches the end of its path, and last
        a row that names it nearly.

        Args:
            path: The file's full path.
            name: The file's path within the input folder or the archive.

        Raises:
            JobError: Two equally close rows have different values.
        """
        if path in self.ids or path in self.earlier:
            return [i for own in self._ids_in(path) for i in self.rows_of(*id_path(path, own))]
        path, name = normalized(path), normalized(name)
        by_path, by_file = self._exact_index
        from_table = by_path.get(path, [])
        by_ending = [
            index
            for ending in _endings(path)
            if ending in by_file
            for folder in _folders_above(path)
            for index in by_file[ending].get(folder, ())
        ]
        names = (name, without_extension(name))
        from_input = [index for index in by_ending if self.rows[index].file in names]
        chosen = []
        for is_listed in (False, True):
            for found in (from_table, from_input, by_ending):
                if best := [index for index in found if self.rows[index].is_listed == is_listed]:
                    break
            else:
                ending = self._nearest_ending(path, is_listed)
                best = self._free_rows(ending, path, is_listed) if ending else []
            if rivals := [i for i in best if self.rows[i].values != self.rows[best[0]].values]:
                first, second = self.rows[best[0]], self.rows[rivals[0]]
                raise JobError(
                    f"{path} has two rows that differ: {first.place} and {second.place}. Remove "
                    "one, or give each the path of its file."
                )
            chosen += best
        return chosen

    def match_files(self, files: Sequence[tuple[str, str]], has_archives: bool) -> None:
        """Finds the rows of the loose input files, and marks those rows. Planning calls this once.

        Args:
            files: The path and the name of each file, as for `rows_of`.
            has_archives: Whether more files will turn up while the input is decoded.

        Raises:
            JobError: A row matches two files equally well.
        """
        matched: dict[int, str] = {}
        without_row: dict[bool, list[str]] = {row.is_listed: [] for row in self.rows}
        for path, name in files:
            indexes = self.rows_of(path, name)
            for index in indexes:
                if matched.setdefault(index, path) != path:
                    raise ambiguous_row(self.rows[index], f"{matched[index]} and {path}")
                self.rows[index].has_file = True
            for is_listed in without_row.keys() - {self.rows[i].is_listed for i in indexes}:
                without_row[is_listed].append(normalized(path))
        for row in self.rows:
            row.may_match_nearly = not row.has_file and not row.is_remark
        self._forget_indexes()
        for is_listed, paths in without_row.items():
            self._match_nearly(paths, is_listed)
        if not has_archives:
            for row in self.rows:
                row.may_match_nearly = False
        self._forget_indexes()

    def keep_to_exact_names(self, is_input_name: Callable[[str], bool]) -> None:
        """Stops rows that could name a member of an archive exactly from naming another nearly.

        Members are matched one at a time. Otherwise the row `a.wav` would also take an `a.mp3` that
        lies beside `a.wav` in the archive.
        """
        for row in self.rows:
            if row.may_match_nearly and not _FOREIGN.match(row.file) and is_input_name(row.file):
                row.may_match_nearly = False
        self._forget_indexes()

    def check_each_matches(self, of_members: Collection[int] = ()) -> None:
        """Raises `JobError` if one of the tables in `must_match` names no input file.

        Args:
            of_members: The indexes of the rows that members of archives have matched.
        """
        for table, start, stop in self.must_match:
            if not any(self.rows[i].has_file or i in of_members for i in range(start, stop)):
                names = first_few((repr(row.file) for row in self.rows[start:stop]), limit=3)
                raise JobError(
                    f"{table} matches no input file. It names {names}. Check --input and "
                    "--columns, or leave this table or list out."
                )

    def meaning(self, path: str, name: str) -> tuple[str | None, str | None]:
        """Returns a file's values in the metadata and in the split lists, each as JSON or None.

        A later run compares this pair with its own, to notice that a file's row has changed.
        """
        if path in self.ids or path in self.earlier:
            if path not in self._meanings:  # every span of a large file asks
                self._meanings[path] = self._meaning_by_id(path)
            return self._meanings[path]
        rows = (self.rows[index] for index in self.rows_of(path, name))
        table_values = {
            row.is_listed: json.dumps(row.values | (row.recorded or {}), sort_keys=True)
            for row in rows
        }
        return table_values.get(False), table_values.get(True)

    def to_json(self) -> list[Any]:
        rows = [list(vars(row).values()) for row in self.rows]
        return [rows, self.columns, self.has_metadata, self.must_match]

    @classmethod
    def from_json(cls, entry: list[Any]) -> "FileTables":
        return cls([Row(*row) for row in entry[0]], *entry[1:])

    def _earlier_by_id(self, path: str) -> list[dict[str, str]]:
        """Returns what the metadata and the lists said of each id when the file went in."""
        return [json.loads(text or "{}") for text in self.earlier.get(path, (None, None))]

    def _ids_in(self, path: str) -> list[str]:
        """Returns a file's ids. If it has left the input, these are the ids that had rows."""
        described, listed = self._earlier_by_id(path)
        return list(dict.fromkeys([*self.ids.get(path, ()), *described, *listed]))

    def _meaning_by_id(self, path: str) -> tuple[str | None, str | None]:
        """Returns the `meaning` of a file with ids, in which each id has its own values.

        As for whole files, a table need not keep the rows of earlier ids, and a list need not keep
        those of a file that is gone. Such ids keep their earlier values.
        """
        described, listed = self._earlier_by_id(path)
        if path in self.ids:
            listed = {}
        for own in self._ids_in(path):
            for by_id, values in zip((described, listed), self.meaning(*id_path(path, own))):
                if values is not None:
                    by_id[own] = values
        first, second = (json.dumps(d, sort_keys=True) if d else None for d in (described, listed))
        return first, second

    @functools.cached_property
    def _meanings(self) -> dict[str, tuple[str | None, str | None]]:
        return {}

    def _match_nearly(self, paths: Sequence[str], is_listed: bool) -> None:
        """Gives rows to the files that no row names exactly. Longer shared endings go first."""
        files_by_ending: dict[str, list[str]] = {}
        for path in paths:
            if ending := self._nearest_ending(path, is_listed):
                files_by_ending.setdefault(ending, []).append(path)
        # A root is the start of a foreign path that has been found to stand for a local folder.
        roots: set[str] = set()
        for ending in sorted(files_by_ending, key=lambda e: (-e.count("/"), -len(e))):
            files = files_by_ending[ending]
            for index in self._free_rows(ending, files[0], is_listed, roots):
                row = self.rows[index]
                if len(files) > 1:
                    raise ambiguous_row(row, f"{files[0]} and {files[1]}")
                row.path, row.has_file, row.may_match_nearly = files[0], True, False
                if _FOREIGN.match(row.file):
                    roots.add(_start_before(row.file, ending))

    def _nearest_ending(self, path: str, is_listed: bool) -> str | None:
        """Returns the longest ending of a path that a row names nearly, or None."""
        by_ending, folders = self._near_index
        if not by_ending:
            return None
        parts = path.split("/")
        for depth in range(len(parts)):
            whole = "/".join(parts[depth:])
            for ending in (whole, without_extension(whole)):
                if rows := by_ending.get((is_listed, ending)):
                    # If other rows name the file's folder, this row would have named it too.
                    is_foreign = _FOREIGN.match(self.rows[rows[0]].file)
                    is_elsewhere = depth and is_foreign and (is_listed, parts[depth - 1]) in folders
                    return None if is_elsewhere else ending
        return None

    def _free_rows(
        self, ending: str, path: str, is_listed: bool, roots: Collection[str] = ()
    ) -> list[int]:
        """Returns the rows with this ending that may be about the file at `path`.

        Raises:
            JobError: These rows name different files.
        """
        own_split = splits.from_folder(_last_folder(_start_before(path, ending)))
        found: list[int] = []
        for index in self._near_index[0][is_listed, ending]:
            row = self.rows[index]
            start = _start_before(row.file, ending)
            split = splits.from_folder(_last_folder(start))
            if not row.may_match_nearly or not path.startswith(row.within):
                continue
            if split and own_split and split != own_split:
                continue
            if any(folder in roots for folder in _folders_above(start[:-1]) if folder):
                continue  # Below a known root, the whole rest of the path has to match.
            if found and row.file != self.rows[found[0]].file:
                raise JobError(
                    f"{path} may be the file of {self.rows[found[0]].place} or of {row.place}. "
                    "Write the paths as they are in the input."
                )
            found.append(index)
        return found

    @functools.cached_property
    def _exact_index(self) -> tuple[dict[str, list[int]], dict[str, dict[str, list[int]]]]:
        """The rows that have a `path` by that path, and the others by `file` and `within`."""
        by_path: dict[str, list[int]] = {}
        by_file: dict[str, dict[str, list[int]]] = {}
        for index, row in enumerate(self.rows):
            if row.path:
                by_path.setdefault(row.path, []).append(index)
                continue
            for file in filter(None, (row.file, row.untrimmed)):
                by_file.setdefault(file, {}).setdefault(row.within, []).append(index)
        return by_path, by_file

    @functools.cached_property
    def _near_index(self) -> tuple[dict[tuple[bool, str], list[int]], set[tuple[bool, str]]]:
        """The free rows by each ending that they may match, and the folders of foreign rows.

        Each key starts with the row's `is_listed`.
        """
        by_ending: dict[tuple[bool, str], list[int]] = {}
        folders: set[tuple[bool, str]] = set()
        for index, row in enumerate(self.rows):
            if not row.may_match_nearly:
                continue
            stem = _EXTENSION.sub("", row.file)
            if _FOREIGN.match(row.file):
                endings = [end for whole in {row.file, stem} for end in _tails(whole)]
                folders.add((row.is_listed, _last_folder(row.file)))
            else:
                endings = [stem] if stem != row.file else []
            for ending in endings:
                by_ending.setdefault((row.is_listed, ending), []).append(index)
        return by_ending, folders

    def _forget_indexes(self) -> None:
        for name in ("_exact_index", "_near_index"):
            vars(self).pop(name, None)


def normalized(path: str) -> str:
    """Returns a path in a form that is the same on every system.

    Backslashes become slashes, `./` is removed, and accents that macOS decomposes are composed.
    """
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def id_path(path: str, record_id: str) -> tuple[str, str]:
    """Returns the path and the name under which rows find a record of the file at `path`.

    Both get an extension, so that the end of an id such as `clip.2` is not taken for one.
    """
    return f"{path}/{record_id}.id", f"{record_id}.id"


def without_extension(path: str) -> str:
    return posixpath.splitext(path)[0]


def ambiguous_row(row: Row, files: str) -> JobError:
    """Returns the error for a row that matches several files, which the text `files` names."""
    return JobError(f"{row.place}: {row.file!r} matches {files}. Give the row more of the path.")


def _endings(path: str) -> Iterator[str]:
    """Yields each way in which a row may name a file exactly.

    For `a/b.wav`, these are `a/b.wav`, `b.wav`, `a/b` and `b`.
    """
    for whole in dict.fromkeys([path, without_extension(path)]):
        yield from _tails(whole)


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[depth:]) for depth in range(len(parts))]


def _folders_above(path: str) -> list[str]:
    """Returns `["", "a/", "a/b/"]` for `a/b/c.wav`."""
    return ["", *(path[: slash.end()] for slash in re.finditer("/", path))]


def _start_before(path: str, ending: str) -> str:
    """Returns `a/` for the path `a/b/c.wav` and the ending `b/c`."""
    return "".join(f"{part}/" for part in path.split("/")[: -1 - ending.count("/")])


def _last_folder(path: str) -> str:
    return posixpath.basename(posixpath.dirname(path))
