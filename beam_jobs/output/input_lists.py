"""What went into a data set: each file and archive member, with the digest of its content.

The lists lie beside the manifest, so that the readers need not parse them.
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
from shardmill.format.inflate import StreamError, inflated
from shardmill.format.manifest import Manifest
from transforms.decode.tally import FileRead
from transforms.decode.unit_staging import whole_files
from transforms.io import storage
from transforms.io.packed.known_members import Member


@dataclasses.dataclass(frozen=True)
class InputFile:
    """
    Attributes:
        role: `data`; `side` for a file that all records depend on; `table` for one with rows about
            single files; `part` for one of several that records are cut from; or `copy`
            for a further place or time at which one has been seen.
        lineage: The folders that its split and class came from. Format 1 did not keep them.
        digest: None where it is not known by its content, as in format 1.
        records: Its input records that went in, where that is known.
        target: The name of the file that it is a link to.
        origin: The path under which it first went in, if that is another.
        said: What the tables said of it, and what the lists did.
        run: The number of the run in which it first went in, from 0.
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
        return {posixpath.basename(self.path), self.target or posixpath.basename(self.path)}

    @property
    def folder(self) -> str:
        return posixpath.basename(posixpath.dirname(self.path))

    @property
    def first_path(self) -> str:
        return self.origin or self.path


def manifest_inputs(files: Iterable[InputFile]) -> list[dict[str, Any]]:
    keys = ("path", "name", "size", "modified", "role")
    return [{key: getattr(file, key) for key in keys} for file in files if file.role != "copy"]


def with_what_was_read(files: Sequence[InputFile], reads: Sequence[FileRead]) -> list[InputFile]:
    """Fills in the digests and records of a run's files."""
    found = {path: (digest, records) for path, digest, records, _ in whole_files(reads)}
    filled = []
    for file in reversed(files):  # the last entry of a path is this run's
        if file.path in found:
            digest, records = found.pop(file.path)
            file = dataclasses.replace(file, digest=digest, records=records)
        filled.append(file)
    return filled[::-1]


def packed_lines(rows: Iterable[Any]) -> bytes:
    text = "".join(json.dumps(row) + "\n" for row in rows)
    return bytes(igzip.compress(text.encode(), compresslevel=1, mtime=0))


def list_entry(kind: str, data: bytes) -> dict[str, Any]:
    """The manifest's entry for a list, whose name comes from its content."""
    sha256 = hashlib.sha256(data).hexdigest()
    return {"path": f"{kind}-{sha256[:8]}.jsonl.gz", "num_bytes": len(data), "sha256": sha256}


def read_files(manifest: Manifest) -> list[InputFile]:
    if "contents" not in manifest.json:
        return [InputFile(**entry) for entry in manifest["inputs"]]
    rows = _rows(manifest, manifest["contents"]["files"])
    return [
        InputFile(**row | {key: _tuple(row[key]) for key in ("lineage", "said")}) for row in rows
    ]


def read_members(manifest: Manifest) -> Iterator[tuple[int, Member]]:
    """Each with the number of its run."""
    for entry in manifest.json.get("contents", {}).get("members", ()):
        yield from ((entry["run"], Member(*row)) for row in _rows(manifest, entry))


def _tuple(items: list[Any] | None) -> tuple[Any, ...] | None:
    return None if items is None else tuple(items)


def _rows(manifest: Manifest, entry: dict[str, Any]) -> Iterator[Any]:
    path = manifest.locate(entry["path"])
    try:
        with io.BytesIO(storage.read(path)) as file:
            yield from map(json.loads, inflated(file, "gzip"))
    except (StreamError, ValueError):
        advice = f"Rebuild the data set with --force. {REBUILD_CAUTION}"
        raise JobError(f"{path} is damaged. {advice}") from None
