"""The lists of what went into a data set: each file and each archive member, with its digest.

They are GZIP files of JSON lines beside the manifest, so that the readers need not parse them.
"""

import dataclasses
import hashlib
import io
import json
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from isal import igzip

from schemas.errors import REBUILD_CAUTION, JobError
from shardmill import storage
from shardmill.format.inflate import StreamError, inflated
from shardmill.format.manifest import Manifest
from transforms.decode.tally import Tally
from transforms.io.packed.known_members import Member

_TABLE_VALUES_KEY = "said"  # the key of `InputFile.table_values` in the published list
_QUARTER_HOUR = 900
_LARGEST_TIME_ZONE_GAP = 15 * 3600


@dataclasses.dataclass(frozen=True)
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
        own_name = posixpath.basename(self.path)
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


def manifest_inputs(files: Iterable[InputFile]) -> list[dict[str, Any]]:
    """Returns the manifest's own, shorter list of the files."""
    keys = ("path", "name", "size", "modified", "role")
    return [{key: getattr(file, key) for key in keys} for file in files if file.role != "copy"]


def with_what_was_read(files: Sequence[InputFile], tally: Tally) -> list[InputFile]:
    """Returns the files with the digests and the record counts that decoding has found."""
    read = {file.path: file for file in tally.whole_files()}
    filled = []
    for file in reversed(files):  # if a path is listed twice, the last entry is this run's
        if whole := read.pop(file.path, None):
            file = dataclasses.replace(file, digest=whole.digest, records=whole.records)
        filled.append(file)
    return filled[::-1]


def encode_files(files: Iterable[InputFile]) -> bytes:
    """Returns the content of the list of files."""
    rows = [dict(vars(file)) for file in files]
    for row in rows:
        row[_TABLE_VALUES_KEY] = row.pop("table_values")
    return encode_rows(rows)


def encode_rows(rows: Iterable[Any]) -> bytes:
    """Returns a GZIP file with one line of JSON for each row."""
    text = "".join(json.dumps(row) + "\n" for row in rows)
    return bytes(igzip.compress(text.encode(), compresslevel=1, mtime=0))


def list_entry(kind: str, data: bytes) -> dict[str, Any]:
    """Returns the manifest's entry for a list. The list's name comes from its content."""
    sha256 = hashlib.sha256(data).hexdigest()
    return {"path": f"{kind}-{sha256[:8]}.jsonl.gz", "num_bytes": len(data), "sha256": sha256}


def read_files(manifest: Manifest) -> list[InputFile]:
    """Returns the files that a data set has seen."""
    entry = manifest.current["contents"]["files"]
    if entry is None:  # then the manifest's own list is all that was recorded
        return [InputFile(**row) for row in manifest["inputs"]]
    files = []
    for row in _read_rows(manifest, entry):
        row["table_values"] = tuple(row.pop(_TABLE_VALUES_KEY))
        row["lineage"] = None if row["lineage"] is None else tuple(row["lineage"])
        files.append(InputFile(**row))
    return files


def read_members(manifest: Manifest) -> Iterator[tuple[int, Member]]:
    """Yields the archive members that a data set has seen, each with the number of its run."""
    for entry in manifest.current["contents"]["members"]:
        for row in _read_rows(manifest, entry):
            yield entry["run"], Member(*row)


def _read_rows(manifest: Manifest, entry: dict[str, Any]) -> Iterator[Any]:
    path = manifest.locate(entry["path"])
    try:
        with io.BytesIO(storage.read(path)) as file:
            yield from map(json.loads, inflated(file, "gzip"))
    except (StreamError, ValueError):
        advice = f"Rebuild the data set with --force. {REBUILD_CAUTION}"
        raise JobError(f"{path} is damaged. {advice}") from None
