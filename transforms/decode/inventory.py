"""What a unit has read, for later runs and for warnings: files, members, ids and groups."""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from schemas.dataset import Schema
from transforms import columns as cols
from transforms.decode import fingerprints
from transforms.decode.fingerprints import Fingerprint
from transforms.decode.record_set import RecordSet
from transforms.decode.tally import FileRead, Tally
from transforms.io import digests, watching
from transforms.io.ledger import Origin
from transforms.io.packed.known_members import Member
from transforms.io.units import Unit
from transforms.staging.folder import Staging
from transforms.staging.line_files import LineFile

_MAX_FINGERPRINTS = 100_000  # that are held at a time


class Inventory:
    """Enters all that it writes in `tally`. `stem` is what the unit's files' names start with."""

    def __init__(self, unit: Unit, schema: Schema, staging: Staging, stem: str, tally: Tally):
        self._unit = unit
        self._schema = schema
        self._staging = staging
        self._stem = stem
        self._tally = tally
        # By path and name, since a job may have made copies of its sources.
        self._splits: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._prints: list[Fingerprint] = []
        self._groups: set[tuple[str, str]] = set()

    def add(
        self, split: str, origins: Sequence[Origin], columns: cols.Columns, first_rows: list[int]
    ) -> None:
        """`first_rows` begin an input record, which may give many rows in several splits."""
        for source in {origin.source for origin in origins}:
            self._splits[source.path, source.name].add(split)
        if name := self._schema.id_feature:
            for row, value in zip(first_rows, fingerprints.texts(columns[name][first_rows])):
                self._prints.append(Fingerprint("id", value, str(origins[row].source), split))
        if name := self._schema.group_feature:
            for origin, value in zip(origins, fingerprints.texts(columns[name])):
                if value and (value, split) not in self._groups:
                    self._groups.add((value, split))
                    self._prints.append(Fingerprint("group", value, str(origin.source), split))
        if len(self._prints) >= _MAX_FINGERPRINTS:
            self._spill()

    def finish(self, accepted: RecordSet) -> None:
        tally, tables = self._tally, self._schema.tables
        records: Counter[tuple[str, str]] = Counter()
        for source, count in accepted.by_source().items():
            records[source.path, source.name] += count
        is_attributed = records.keys() <= {(s.path, s.name) for s in self._unit.sources}
        with self.listing("members", tally.member_files) as members:
            for source in self._unit.sources:
                went_in = records[source.path, source.name] if is_attributed else None
                splits = sorted(self._splits[source.path, source.name])
                if digest := source.digest:
                    said = (
                        tables.meaning(source.unpacked_path, source.name)
                        if tables
                        else (None, None)
                    )
                    members.add(
                        Member(source.path, source.name, source.size, digest, went_in, said)
                    )
                    self._prints += [Fingerprint("file", digest, str(source), s) for s in splits]
                else:
                    start = source.span[0] if source.span else 0
                    blocks = watching.block_digests(source)
                    tally.files.append(FileRead(source.path, start, blocks, went_in, splits))
        if read := self._unit.archive_read:
            tally.files.append(FileRead(read.path, read.start, read.blocks or None, None, []))
            if read.is_last:
                tally.last_parts.append(self._unit.id)
        self._spill()

    @contextlib.contextmanager
    def listing(self, what: str, listed: list[list[str]]) -> Iterator[LineFile]:
        path = f"{self._stem}-{what}.jsonl.gz"
        lines = LineFile(self._staging.locate(path))
        try:
            yield lines
        finally:
            if lines.close():
                listed.append([self._unit.order, path])

    def _spill(self) -> None:
        self._tally.fingerprints += fingerprints.write(self._staging, self._stem, self._prints)
        self._prints, self._groups = [], set()


def whole_files(
    reads: Sequence[FileRead],
) -> Iterator[tuple[str, str | None, int | None, set[str]]]:
    """Each file's path, digest, records and splits, from the parts that units have read."""
    by_path: dict[str, list[FileRead]] = defaultdict(list)
    for read in sorted(reads, key=lambda read: read.start):
        by_path[read.path].append(read)
    for path, parts in by_path.items():
        blocks = [block for part in parts for block in part.blocks or ()]
        counts = [part.records for part in parts]
        yield (
            path,
            None if parts[0].blocks is None else digests.joined(blocks),
            None if None in counts else sum(filter(None, counts)),
            {split for part in parts for split in part.splits},
        )


def with_file_fingerprints(tally: Tally, staging: Staging) -> Tally:
    """A file's digest is whole only once all units are added up."""
    prints = [
        Fingerprint("file", digest, path, split)
        for path, digest, _, splits in whole_files(tally.files)
        for split in sorted(splits)
        if digest
    ]
    added = fingerprints.write(staging, staging.new_name("files"), prints)
    return dataclasses.replace(tally, fingerprints=[*tally.fingerprints, *added])
