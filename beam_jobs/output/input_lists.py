"""The lists of what went into a data set: each file and each archive member, with its digest.

They are GZIP files of JSON lines beside the manifest, so that the readers need not parse them.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import operator
import posixpath
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from isal import isal_zlib

from schemas.errors import REBUILD_CAUTION, JobError
from shardmill import storage
from shardmill.errors import ManifestError
from shardmill.format.inflate import inflated
from shardmill.format.input_list import read_rows
from shardmill.format.manifest import Manifest
from transforms.decode.tally import Tally
from transforms.io.compressed_list import CompressedList
from transforms.io.packed.known_members import Member

_LINES_AT_ONCE = 1000
_QUARTER_HOUR = 900
_LARGEST_TIME_ZONE_GAP = 15 * 3600


# It is not frozen, because a frozen one takes several times as long to make.
@dataclasses.dataclass(slots=True)
class InputFile:
    """A file that a run has found in its input.

    Attributes:
        name: Its path within the input.
        role: `data` is decoded. A `side` file bears on all records, and a `table` has rows about
            single files. A `part` is one of several files that records are cut from. A `copy` is
            another place, or another time, at which one of the others has been seen.
        lineage: The folders that its split and class came from, or None if they were not recorded.
        digest: The digest of its content, or None if it is known only by name, size and time.
        records: How many of its input records went in, if that is known.
        target: The name of the file that it is a symbolic link to.
        origin: The path under which it first went in, if that was another.
        run: The number of the run in which it first went in, from 0.
        table_values: What `--metadata` and what `--split-list` said about it.
    """

    path: str
    name: str
    size: int
    modified: float
    role: str
    lineage: tuple[str, ...] | None = None
    digest: str | None = None
    records: int | None = None
    target: str | None = None
    origin: str | None = None
    is_archive: bool = False
    run: int = 0
    table_values: tuple[str | None, str | None] = (None, None)

    @property
    def file_names(self) -> set[str]:
        """The names that it goes by: its own, and its target's if it is a link."""
        own_name = self.path.rpartition("/")[2]
        return {own_name, self.target or own_name}

    @property
    def folder(self) -> str:
        """The name of the folder that holds it."""
        return posixpath.basename(posixpath.dirname(self.path))

    @property
    def first_path(self) -> str:
        """The path under which it first went in."""
        return self.origin or self.path

    def has_same_folders_as(self, today: "InputFile") -> bool:
        """Tells whether today's file would get the split and the class that this one got."""
        if self.lineage is None:
            return self.path == today.path or self.role == "side"
        return self.lineage == today.lineage

    def has_same_time_as(self, today: "InputFile") -> bool:
        """Tells whether two modification times are the same, as far as they were kept exactly."""
        gap = abs(self.modified - today.modified)
        if self.lineage is None and self.path == today.path and not storage.is_local(self.path):
            # Release 0.1.0 took an object's time for local time, in a zone that is not known.
            whole_quarters = _QUARTER_HOUR * round(gap / _QUARTER_HOUR)
            return gap < _LARGEST_TIME_ZONE_GAP and abs(gap - whole_quarters) < 1
        return gap == 0 or (gap < 2 and today.modified % 1 == 0)  # tar and ZIP round times


_FIELDS = [field.name for field in dataclasses.fields(InputFile)]
_KEYS = [*_FIELDS[:-1], "said"]  # the published list has this name for `table_values`
_values_of = operator.attrgetter(*_FIELDS)
_values_in_row = operator.itemgetter(*_KEYS)


@functools.lru_cache(1 << 16)
def shared(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns an equal tuple that was seen lately, so that the files of a folder share one."""
    return values


def _from_values(values: Sequence[Any]) -> InputFile:
    file = InputFile(*values)
    file.role = sys.intern(file.role)
    file.lineage = None if file.lineage is None else shared(tuple(file.lineage))
    file.table_values = shared(tuple(file.table_values))
    return file


class InputFiles(CompressedList[InputFile]):
    """Input files, in little memory."""

    to_row = staticmethod(_values_of)
    from_row = staticmethod(_from_values)


@dataclasses.dataclass(frozen=True)
class FileList:
    """The files of a published list, followed by more files. It takes little memory.

    Attributes:
        published: The whole path of a data set's list whose rows all stay as they are, or None.
        added: The files that come after those.
    """

    published: str | None
    added: InputFiles

    @classmethod
    def of(cls, files: Iterable[InputFile]) -> "FileList":
        """Returns the files as a `FileList`, which they may be already."""
        return files if isinstance(files, FileList) else cls(None, InputFiles(files))

    def __iter__(self) -> Iterator[InputFile]:
        if self.published:
            yield from read_list(self.published)
        yield from self.added

    def with_what_was_read(self, tally: Tally, last_run: int) -> "FileList":
        """Gives the added files the digests and the record counts that decoding has found.

        Args:
            last_run: The number of the data set's last run. If no record was added after all, there
                is no new run for today's files to belong to, and they count for this one.
        """
        read = {file.path: (file.digest, file.records) for file in tally.whole_files()}
        backwards = InputFiles()
        for file in reversed(self.added):  # if a path is listed twice, the last entry is this run's
            file.digest, file.records = read.pop(file.path, (file.digest, file.records))
            file.run = min(file.run, last_run)
            backwards.append(file)
        return FileList(self.published, InputFiles(reversed(backwards)))

    def encode(self) -> bytes:
        """Returns what `encode_files` would, without parsing the published rows."""
        return _compressed(itertools.chain(self._published_lines(), map(_line_of, self.added)))

    def _published_lines(self) -> Iterator[bytes]:
        if self.published:
            with storage.open_read(self.published) as file:
                yield from inflated(file, "gzip")


def encode_files(files: Iterable[InputFile]) -> bytes:
    """Returns the content of the list of files."""
    return _compressed(map(_line_of, files))


def encode_rows(rows: Iterable[Any]) -> bytes:
    """Returns a GZIP file with one line of JSON for each row."""
    return _compressed(json.dumps(row).encode() + b"\n" for row in rows)


def _line_of(file: InputFile) -> bytes:
    return json.dumps(dict(zip(_KEYS, _values_of(file)))).encode() + b"\n"


def _compressed(lines: Iterator[bytes]) -> bytes:
    compressor, blocks = isal_zlib.compressobj(1, wbits=31), []
    while text := b"".join(itertools.islice(lines, _LINES_AT_ONCE)):
        blocks.append(compressor.compress(text))
    return b"".join([*blocks, compressor.flush()])


def list_entry(kind: str, data: bytes) -> dict[str, Any]:
    """Returns the manifest's entry for a list. The list's name comes from its content."""
    sha256 = hashlib.sha256(data).hexdigest()
    return {"path": f"{kind}-{sha256[:8]}.jsonl.gz", "num_bytes": len(data), "sha256": sha256}


def list_path(manifest: Manifest) -> str | None:
    """Returns the whole path of a data set's list of files. Format 1 has no such list."""
    entry = manifest.current["contents"]["files"]
    return manifest.locate(entry["path"]) if entry else None


def read_list(path: str) -> Iterator[InputFile]:
    """Yields all files of a published list, even those of runs after the version that names it."""
    return map(_from_values, map(_values_in_row, _read_rows(path)))


def iter_files(manifest: Manifest) -> Iterator[InputFile]:
    """Yields the files that a data set has seen, without holding them all in memory."""
    path, num_runs = list_path(manifest), len(manifest.runs)
    if path is None:  # then the manifest's own list is all that was recorded
        return (InputFile(**row) for row in manifest["inputs"])
    return (file for file in read_list(path) if file.run < num_runs)


def read_files(manifest: Manifest) -> list[InputFile]:
    """Returns the files that a data set has seen."""
    return list(iter_files(manifest))


def read_members(manifest: Manifest) -> Iterator[tuple[int, Member]]:
    """Yields the archive members that a data set has seen, each with the number of its run."""
    for entry in manifest.current["contents"]["members"]:
        for row in _read_rows(manifest.locate(entry["path"])):
            yield entry["run"], Member(*row)


def _read_rows(path: str) -> Iterator[Any]:
    try:
        yield from read_rows(path)
    except ManifestError:
        advice = f"Rebuild the data set with --force. {REBUILD_CAUTION}"
        raise JobError(f"{path} is damaged. {advice}") from None
