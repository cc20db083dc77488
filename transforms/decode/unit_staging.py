"""What a unit has read, for later runs and for warnings: files, members, ids and groups."""

import collections
import contextlib
import dataclasses
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill.format import padding
from transforms import columns as cols
from transforms import kernels
from transforms.decode import fingerprints, spare_cores, totals
from transforms.decode.decoder import Batch, DecodeSettings
from transforms.decode.fingerprints import Fingerprint
from transforms.decode.loop import DecodeLoop, RecordSet
from transforms.decode.tally import EXAMPLES, FileRead, SplitTally, Tally
from transforms.io import digests, read_failures, storage, watching
from transforms.io.ledger import Ledger, Origin, TooManyBadRecordsError
from transforms.io.packed.known_members import Member
from transforms.io.packed.pieces import Piece
from transforms.io.units import Unit
from transforms.staging import checksums, chunks
from transforms.staging.checksums import DamagedStagingError
from transforms.staging.control import Marks, StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import LineFile, inflated_blocks, read_value, to_bytes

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
                    table_values = (
                        tables.meaning(source.unpacked_path, source.name)
                        if tables
                        else (None, None)
                    )
                    members.add(
                        Member(source.path, source.name, source.size, digest, went_in, table_values)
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


# A part of a compressed archive, left in staging for whichever worker decodes it.


@dataclasses.dataclass(frozen=True)
class Unpacked:
    """It crosses the shuffle in the members' place, so no runner holds or carries their content."""

    id: str
    order: str
    weight: int
    path: str
    checksum: int

    @classmethod
    def of(cls, part: Unit, staging: Staging) -> "Unpacked":
        data, path = pickle.dumps(part, protocol=5), staging.locate(staging.new_name("unpacked"))
        storage.write(path, data)
        return cls(part.id, part.order, part.weight, path, checksums.checksum(data))

    def read(self) -> Unit:
        data = storage.read(self.path)
        checksums.check(data, self.checksum, self.path)
        part: Unit = pickle.loads(data)
        return part


# Decode one unit into staged runs, and commit them with its counts.


Work = Unit | Piece | Unpacked


def stage_unit(unit: Work, schema: Schema, staging: Staging, settings: DecodeSettings) -> Tally:
    """Running it twice is harmless: each try writes its own files, and the commit names one set.

    Bad input comes back in the tally, not as an exception, which a runner would only retry.
    A failure to read the input is an `OSError`, and nothing is committed.
    """
    stop = StopFlag(staging)
    if stop.is_set():
        return Tally(stopped=True)
    tally = _committed(unit, staging)
    if tally is None:
        with kernels.used(settings.is_large), spare_cores.granted(settings.cores):
            tally = _decoded(unit, schema, staging, settings)
        if tally.stopped:
            stop.set()
            return tally
        storage.write(staging.unit_commit(unit.id), to_bytes(tally, Tally))
    rejected = tally.rejected.total()
    Marks(staging, "decode").finish_task(unit.id, unit.weight, rejected)
    if rejected > settings.reject_limit.count:  # the launcher watches the units' sum
        stop.set()
    return tally


def _committed(unit: Work, staging: Staging) -> Tally | None:
    """What an earlier try left, if every byte of it is still sound."""
    try:
        tally = read_value(staging.unit_commit(unit.id), Tally)
        for run in (run for split in tally.splits.values() for run in split.runs):
            chunks.verify_chunk(staging.root, run)
        for run in tally.fingerprints:
            chunks.verify_chunk(staging.root, run)
        for _, path in (*tally.reject_files, *tally.member_files):
            collections.deque(inflated_blocks(staging.locate(path)), maxlen=0)
    except (OSError, DamagedStagingError):
        return None
    tally.resumed_units = 1
    return tally


def _decoded(unit: Work, schema: Schema, staging: Staging, settings: DecodeSettings) -> Tally:
    try:
        if isinstance(unit, Piece):
            unit = unit.read(settings.decoder.takes, settings.known)
        elif isinstance(unit, Unpacked):
            unit = unit.read()
    except JobError as error:
        return Tally(failures=[[unit.order, str(error)]], stopped=True)
    unit = dataclasses.replace(unit, sources=[watching.watched(s) for s in unit.sources])
    stager = _UnitStager(unit, schema, staging, settings, RecordSet())
    tally = stager.run()
    if stager.must_withhold:  # what is staged cannot be taken back, so the unit is done again
        tally = _UnitStager(unit, schema, staging, settings, stager.must_withhold).run()
    return tally


class _UnitStager:
    def __init__(
        self,
        unit: Unit,
        schema: Schema,
        staging: Staging,
        settings: DecodeSettings,
        withheld: RecordSet,
    ) -> None:
        self._unit = unit
        self._schema = schema
        self._staging = staging
        self._settings = settings
        self._stem = staging.new_unit_stem(unit.id)
        # A unit goes a little past the limit, so that one run names several faults.
        self._ledger = Ledger(settings.reject_limit.count + EXAMPLES, max_kept=EXAMPLES)
        self._admission = DecodeLoop(schema, self._ledger, withheld)
        self._tally = Tally(
            units=[unit.id],
            num_known=unit.num_known,
            num_unused=len(unit.unused),
            unused=sorted(unit.unused)[:EXAMPLES],
        )
        self._pending: dict[str, list[cols.Columns]] = collections.defaultdict(list)
        self._pending_bytes = self._num_files = 0
        self._analyzed = schema.analyzed
        self._inventory = Inventory(unit, schema, staging, self._stem, self._tally)
        self.must_withhold = RecordSet()

    def run(self) -> Tally:
        tally, ledger = self._tally, self._ledger
        try:
            with self._inventory.listing("rejected", tally.reject_files) as rejects:
                ledger.listeners.append(lambda _, entry: rejects.add(entry))
                self._decode()
        except TooManyBadRecordsError:
            tally.stopped = True
        except JobError as error:
            tally.stopped = True
            tally.failures.append([self._unit.order, str(error)])
        # They form a cycle, which would keep an archive's members until garbage is next collected.
        ledger.listeners.clear()
        tally.read, tally.accepted = ledger.num_read, len(self._admission.accepted)
        tally.skipped, tally.notes, tally.seen = ledger.skipped, ledger.notes, ledger.seen
        tally.rejected, tally.first_rejects = ledger.rejected, ledger.rejects
        tally.findings = ledger.findings
        return tally

    def _decode(self) -> None:
        sources, decoder = self._unit.sources, self._settings.decoder
        try:
            with read_failures.checked():
                for batch in decoder.final_batches(sources, self._schema, self._ledger):
                    self._add(batch)
            self._spill()
            self._check_books()
            self._inventory.finish(self._admission.accepted)
        finally:  # a file that changed is the real cause of any other fault
            watching.check_unchanged(sources)

    def _add(self, batch: Batch) -> None:
        if not batch.origins:
            return
        origins, columns = self._admission.admit(batch)
        if not origins:
            return
        split = self._tally.splits.setdefault(batch.split, SplitTally())
        split.add_extra(batch.extra, str(origins[0].source))
        self._inventory.add(batch.split, origins, columns, self._admission.first_rows)
        columns[chunks.KEY] = chunks.sort_keys(origins, self._settings.seed)
        self._pending[batch.split].append(columns)
        self._pending_bytes += cols.size_of(columns)
        if self._pending_bytes >= chunks.CHUNK_BYTES:
            self._spill()

    def _spill(self) -> None:
        """Writes what is pending as one file, with a run for each split."""
        if not self._pending:
            return
        path = f"{self._stem}-{self._num_files}.runs"
        order = f"{self._unit.order}\0{self._num_files:06d}"
        position = 0
        with storage.create(self._staging.locate(path)) as file:
            while self._pending:
                name, parts = self._pending.popitem()
                split = self._tally.splits[name]
                features = self._schema.staged_features(name) | split.extra
                columns = chunks.in_key_order(features, parts)
                run = chunks.write_chunk(file, position, path, order, features, columns)
                run = chunks.write_totals(file, run, totals.of_records(self._analyzed, columns))
                position = run.end
                split.runs.append(run)
                split.buckets.update((columns[chunks.KEY] >> chunks.BUCKET_SHIFT).tolist())
                split.labels.update(self._label_counts(name, columns))
        self._pending_bytes = 0
        self._num_files += 1

    def _label_counts(self, split: str, columns: cols.Columns) -> dict[str, int]:
        label = self._schema.label(split)
        if label is None:
            return {}
        column = columns[label.name]
        if self._schema.staged_features(split)[label.name].dtype == "string":
            names = [name for row in column for name in row] if label.varies else column
            return collections.Counter(name.decode(errors="surrogateescape") for name in names)
        real = padding.real_steps(label, columns, np)
        flat = cols.flat_values(column) if real is None else column[real]
        counts = np.bincount(flat.ravel().astype(np.int64) + 1)  # from the label -1
        return {str(index - 1): int(counts[index]) for index in np.flatnonzero(counts)}

    def _check_books(self) -> None:
        read, written = self._ledger.num_read, len(self._admission.accepted)
        skipped, rejected = self._ledger.skipped.total(), self._ledger.rejected.total()
        if read != written + skipped + rejected:
            self.must_withhold = self._admission.late
            raise JobError(
                f"{self._unit.sources[0]}: the counts do not add up: {read} records read, "
                f"{written} written, {skipped} skipped and {rejected} rejected. The job's "
                "decode lost or doubled a record, so nothing is published."
            )
