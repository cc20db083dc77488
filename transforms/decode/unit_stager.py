"""Decode one unit into staged runs, and commit them with its counts."""

import collections
import json

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill.format import padding
from transforms import columns as cols
from transforms.decode.admission import Admission
from transforms.decode.batches import Batch
from transforms.decode.settings import DecodeSettings
from transforms.decode.tally import EXAMPLES, SplitTally, Tally
from transforms.io import storage
from transforms.io.ledger import Ledger, TooManyBadRecordsError
from transforms.io.sources import Unit
from transforms.staging import runs
from transforms.staging.folder import Staging
from transforms.staging.marks import Marks
from transforms.staging.stop_flag import StopFlag
from transforms.staging.stored import from_bytes, to_bytes


def stage_unit(unit: Unit, schema: Schema, staging: Staging, settings: DecodeSettings) -> Tally:
    """Running it twice is harmless: each try writes its own files, and the commit names one set.

    Bad input comes back in the tally, not as an exception, which a runner would only retry.
    """
    stop = StopFlag(staging)
    if stop.is_set():
        return Tally(stopped=True)
    tally = _committed(unit, staging)
    if tally is None:
        tally = _UnitStager(unit, schema, staging, settings).run()
        if tally.stopped:
            stop.set()
            return tally
        storage.write(staging.unit_commit(unit.id), to_bytes(tally, Tally))
    rejected = tally.rejected.total()
    Marks(staging, "decode").finish_task(unit.id, unit.weight, rejected)
    if rejected > settings.reject_limit.count:  # the launcher watches the units' sum
        stop.set()
    return tally


def _committed(unit: Unit, staging: Staging) -> Tally | None:
    # Staged files are not flushed, so after a power cut a commit can outlive what it names.
    try:
        tally = from_bytes(storage.read(staging.unit_commit(unit.id)), Tally)
    except (FileNotFoundError, ValueError):
        return None
    for run in (run for split in tally.splits.values() for run in split.runs):
        found = storage.entry(staging.locate(run.path))
        if not found or found.size < run.index_offset + run.index_size:
            return None
    tally.resumed_units = 1
    return tally


class _UnitStager:
    def __init__(
        self, unit: Unit, schema: Schema, staging: Staging, settings: DecodeSettings
    ) -> None:
        self._unit = unit
        self._schema = schema
        self._staging = staging
        self._settings = settings
        # A unit goes a little past the limit, so that one run names several faults.
        self._ledger = Ledger(max_rejects=settings.reject_limit.count + EXAMPLES)
        self._admission = Admission(schema, self._ledger)
        self._tally = Tally(num_unused=len(unit.unused), unused=sorted(unit.unused)[:EXAMPLES])
        self._pending: dict[str, list[cols.Columns]] = collections.defaultdict(list)
        self._pending_bytes = self._num_files = 0
        self._stem = staging.new_unit_stem(unit.id)

    def run(self) -> Tally:
        tally, ledger = self._tally, self._ledger
        try:
            for batch in self._settings.decoder.decode(self._unit.sources, self._schema, ledger):
                self._add(batch)
            self._spill()
            self._check_books()
        except TooManyBadRecordsError:
            tally.stopped = True
        except JobError as error:
            tally.stopped = True
            tally.failures.append([self._unit.order, str(error)])
        tally.read, tally.accepted = ledger.num_read, len(self._admission.accepted)
        tally.skipped, tally.notes = ledger.skipped, ledger.notes
        tally.rejected.update(reject["reason"] for reject in ledger.rejects)
        tally.first_rejects = ledger.rejects[:EXAMPLES]
        if ledger.rejects:
            path = f"{self._stem}-rejected.jsonl"
            lines = "".join(json.dumps(reject) + "\n" for reject in ledger.rejects)
            storage.write(self._staging.locate(path), lines.encode())
            tally.reject_files.append([self._unit.order, path])
        return tally

    def _add(self, batch: Batch) -> None:
        if not batch.origins:
            return
        origins, columns = self._admission.admit(batch)
        if not origins:
            return
        split = self._tally.splits.setdefault(batch.split, SplitTally())
        split.add_extra(batch.extra, str(origins[0].source))
        columns[runs.KEY] = runs.keys_of(origins, self._settings.seed)
        self._pending[batch.split].append(columns)
        self._pending_bytes += cols.size_of(columns)
        if self._pending_bytes >= runs.CHUNK_BYTES:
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
                columns = runs.in_key_order(features, parts)
                run = runs.write_run(file, position, path, order, features, columns)
                position = run.index_offset + run.index_size
                split.runs.append(run)
                split.buckets.update((columns[runs.KEY] >> runs.BUCKET_SHIFT).tolist())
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
        skipped, rejected = self._ledger.skipped.total(), len(self._ledger.rejects)
        if read != written + skipped + rejected:
            raise JobError(
                f"{self._unit.sources[0]}: the counts do not add up: {read} records read, "
                f"{written} written, {skipped} skipped and {rejected} rejected. The job's "
                "decode lost or doubled a record, so nothing is published."
            )
