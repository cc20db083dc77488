"""Decodes one unit, and writes its records into staging as sorted chunks."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill import storage
from shardmill.format import padding
from transforms import columns as cols
from transforms.decode import fingerprints, totals
from transforms.decode.fingerprints import Fingerprint
from transforms.decode.loop import CheckedBatch, DecodeFunction, DecodeLoop, RecordSet
from transforms.decode.removed import FILES_LEFT_OUT, Removed, content_keys
from transforms.decode.tally import MAX_EXAMPLES, Failure, FilePart, SplitTally, Tally, UnitFile
from transforms.io import fetching, watching
from transforms.io.ledger import Ledger, TooManyBadRecordsError
from transforms.io.packed.known_members import Member
from transforms.io.sources import Source
from transforms.io.units import Unit
from transforms.staging import chunks
from transforms.staging.folder import DamagedStagingError, Staging
from transforms.staging.values import LineFile, inflated_blocks, read_value, to_bytes

_MAX_FINGERPRINTS_HELD = 100_000


def finished_tally(unit_id: str, staging: Staging) -> Tally | None:
    """Returns the tally that an earlier try of the unit left, if all its files are still intact."""
    try:
        tally = read_value(staging.unit_commit(unit_id), Tally)
        for split in tally.splits.values():
            for chunk in split.chunks:
                chunks.verify_chunk(staging.root, chunk)
        for chunk in tally.fingerprints:
            chunks.verify_chunk(staging.root, chunk)
        for listed in (*tally.reject_files, *tally.member_files):
            for _ in inflated_blocks(staging.locate(listed.path)):
                pass  # inflating a list checks its checksum
    except (OSError, DamagedStagingError):
        return None
    tally.resumed_units = 1
    return tally


def stage_unit(
    unit: Unit,
    decode: DecodeFunction,
    schema: Schema,
    staging: Staging,
    seed: int,
    max_rejects: float,
    removed: Removed | None = None,
) -> Tally:
    """Decodes a unit into staging, marks it as finished there, and returns its tally.

    Running it twice is harmless, because each try writes its own files and the mark names one set.
    Bad input comes back in the tally. It is not raised, since a runner would only retry the task.

    Args:
        seed: Decides, with a record's origin, where the record goes in its split's order.
        max_rejects: The unit stops soon after it has had more bad records than this.
        removed: The ids, groups and members of archives to leave out.

    Raises:
        OSError: Reading the input or writing to staging failed. The unit is then not finished.
    """
    with fetching.fetched_ahead(unit.sources) as sources:
        unit = dataclasses.replace(unit, sources=[watching.watched(s) for s in sources])
        writer = _UnitWriter(unit, schema, staging, seed, max_rejects, RecordSet(), removed)
        tally = writer.run(decode)
        if writer.rejected_late and not tally.stopped:
            # A part of a bad input record is staged and cannot be taken back, so do the unit again.
            writer = _UnitWriter(
                unit, schema, staging, seed, max_rejects, writer.rejected_late, removed
            )
            tally = writer.run(decode)
            if writer.rejected_late:
                message = f"{sources[0]}: the job's decode rejects other records each time it runs."
                return Tally.of_failure(unit.order, JobError(message))
    if not tally.stopped:
        storage.write(staging.unit_commit(unit.id), to_bytes(tally, Tally))
    return tally


class _UnitWriter:
    """One try of one unit. It holds up to `chunks.CHUNK_BYTES` of records at a time."""

    def __init__(
        self,
        unit: Unit,
        schema: Schema,
        staging: Staging,
        seed: int,
        max_rejects: float,
        known_bad: RecordSet,
        removed: Removed | None,
    ) -> None:
        self._unit = unit
        self._schema = schema
        self._staging = staging
        self._seed = seed
        self._stem = staging.new_unit_stem(unit.id)
        # A unit goes a little past the limit, so that one run names several faults.
        self._ledger = Ledger(max_rejects + MAX_EXAMPLES, max_kept=MAX_EXAMPLES)
        self._loop = DecodeLoop(schema, self._ledger, known_bad, removed)
        self._removed = removed
        self.rejected_late = self._loop.rejected_late
        self._tally = Tally(
            units=[unit.id],
            num_known=unit.num_known,
            num_unused=len(unit.unused),
            unused=sorted(unit.unused)[:MAX_EXAMPLES],
        )
        self._pending: dict[str, list[cols.Columns]] = collections.defaultdict(list)
        self._pending_bytes = 0
        self._num_chunk_files = 0
        self._fingerprints: list[Fingerprint] = []
        self._groups_seen: set[tuple[str, str]] = set()
        # The key is a source's path and name, because a job may have made copies of its sources.
        self._splits_by_source: dict[tuple[str, str], set[str]] = collections.defaultdict(set)

    def run(self, decode: DecodeFunction) -> Tally:
        tally, ledger, sources = self._tally, self._ledger, self._unit.sources
        kept = [source for source in sources if not self._is_removed_member(source)]
        ledger.note(FILES_LEFT_OUT, len(sources) - len(kept))
        try:
            with self._staged_list("rejected", tally.reject_files) as rejects:
                ledger.listeners.append(lambda origin, entry: rejects.add(entry))
                for batch in self._loop.run(decode, kept):
                    self._add(batch)
                self._write_pending()
                try:
                    self._list_sources()
                finally:  # listing reads the rest of each file, so check for changes after it
                    self._loop.finish(sources)
        except TooManyBadRecordsError:
            tally.stopped = True
        except JobError as error:
            tally.stopped = True
            tally.failures.append(Failure(self._unit.order, str(error)))
        # The listeners form a cycle, which would keep an archive's members in memory for longer.
        ledger.listeners.clear()
        tally.take_counts(ledger)
        tally.accepted = self._loop.num_accepted
        return tally

    def _is_removed_member(self, source: Source) -> bool:
        """Only a member has a digest by now. The launcher has left out the removed loose files."""
        if not self._removed or not source.digest:
            return False
        return self._removed.has_any(*content_keys(source.file_name, source.digest))

    # The records

    def _add(self, batch: CheckedBatch) -> None:
        split = self._tally.splits.setdefault(batch.split, SplitTally())
        split.add_extra(batch.extra, str(batch.origins[0].source))
        self._note_ids_and_groups(batch)
        columns = batch.columns | {chunks.KEY: chunks.sort_keys(batch.origins, self._seed)}
        self._pending[batch.split].append(columns)
        self._pending_bytes += cols.size_of(columns)
        if self._pending_bytes >= chunks.CHUNK_BYTES:
            self._write_pending()

    def _write_pending(self) -> None:
        """Writes the records that are held as one file, with a sorted chunk for each split."""
        if not self._pending:
            return
        path = f"{self._stem}-{self._num_chunk_files}.chunks"
        order = f"{self._unit.order}\0{self._num_chunk_files:06d}"
        position = 0
        with storage.create(self._staging.locate(path)) as file:
            while self._pending:
                name, batches = self._pending.popitem()
                split = self._tally.splits[name]
                features = self._schema.staged_features(name) | split.extra
                columns = chunks.in_key_order(features, batches)
                chunk = chunks.write_chunk(file, position, path, order, features, columns)
                chunk_totals = totals.of_records(self._schema.analyzed, columns)
                chunk = chunks.write_totals(file, chunk, chunk_totals)
                position = chunk.end
                split.chunks.append(chunk)
                split.buckets.update((columns[chunks.KEY] >> chunks.BUCKET_SHIFT).tolist())
                split.labels.update(self._count_labels(name, columns))
        self._pending_bytes = 0
        self._num_chunk_files += 1

    def _count_labels(self, split: str, columns: cols.Columns) -> dict[str, int]:
        label = self._schema.label(split)
        if label is None:
            return {}
        column = columns[label.name]
        if self._schema.staged_features(split)[label.name].dtype == "string":
            names = [name for row in column for name in row] if label.varies else column
            return collections.Counter(name.decode(errors="surrogateescape") for name in names)
        real = padding.real_steps(label, columns, np)
        flat = cols.flat_values(column) if real is None else column[real]
        counts = np.bincount(flat.ravel().astype(np.int64) + 1)  # the lowest label is -1
        return {str(index - 1): int(counts[index]) for index in np.flatnonzero(counts)}

    # What was read, for later runs and for finding repeats

    def _note_ids_and_groups(self, batch: CheckedBatch) -> None:
        for source in {origin.source for origin in batch.origins}:
            self._splits_by_source[source.path, source.name].add(batch.split)
        if name := self._schema.id_feature:
            ids = fingerprints.texts(batch.columns[name][batch.first_rows])
            for row, record_id in zip(batch.first_rows, ids):
                file = str(batch.origins[row].source)
                self._fingerprints.append(Fingerprint("id", record_id, file, batch.split))
        if name := self._schema.group_feature:
            for origin, group in zip(batch.origins, fingerprints.texts(batch.columns[name])):
                if group and (group, batch.split) not in self._groups_seen:
                    self._groups_seen.add((group, batch.split))
                    file = str(origin.source)
                    self._fingerprints.append(Fingerprint("group", group, file, batch.split))
        if len(self._fingerprints) >= _MAX_FINGERPRINTS_HELD:
            self._write_fingerprints()

    def _list_sources(self) -> None:
        """Enters each file and each archive member in the tally, with its digest."""
        tally, tables = self._tally, self._schema.tables
        accepted: collections.Counter[tuple[str, str]] = collections.Counter()
        for source, count in self._loop.accepted.count_by_source().items():
            accepted[source.path, source.name] += count
        # A job may name sources of its own making. Then nobody knows which file gave how many.
        is_known = accepted.keys() <= {(s.path, s.name) for s in self._unit.sources}
        with self._staged_list("members", tally.member_files) as members:
            for source in self._unit.sources:
                records = accepted[source.path, source.name] if is_known else None
                splits = sorted(self._splits_by_source[source.path, source.name])
                if source.digest:  # a member of an archive
                    member = Member(source.path, source.name, source.size, source.digest, records)
                    if tables:
                        values = tables.meaning(source.unpacked_path, source.name)
                        member = member._replace(table_values=values)
                    members.add(member)
                    for split in splits:
                        self._fingerprints.append(
                            Fingerprint("file", source.digest, str(source), split)
                        )
                else:
                    start = source.span[0] if source.span else 0
                    blocks = watching.block_digests(source)
                    tally.files.append(FilePart(source.path, start, blocks, records, splits))
        if archive := self._unit.archive_read:
            blocks = archive.blocks or None
            tally.files.append(FilePart(archive.path, archive.start, blocks, None, []))
            if archive.is_last:
                tally.last_parts.append(self._unit.id)
        self._write_fingerprints()

    def _write_fingerprints(self) -> None:
        written = fingerprints.write(self._staging, self._stem, self._fingerprints)
        self._tally.fingerprints += written
        self._fingerprints, self._groups_seen = [], set()

    @contextlib.contextmanager
    def _staged_list(self, kind: str, files: list[UnitFile]) -> Iterator[LineFile]:
        """Gives a list to add lines to, and enters it in `files` unless it stays empty."""
        path = f"{self._stem}-{kind}.jsonl.gz"
        lines = LineFile(self._staging.locate(path))
        try:
            yield lines
        finally:
            if lines.close():
                files.append(UnitFile(self._unit.order, path))
