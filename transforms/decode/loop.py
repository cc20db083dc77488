"""The one decode loop: it calls a job's `decode`, and checks every record that comes out.

Jobs, `ReadRecords`, `WriteDataset` and serving all get their records from `DecodeLoop`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemas import limits, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, first_few
from schemas.record_names import RecordNames
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.decoder import Batch
from transforms.decode.removed import RECORDS_LEFT_OUT, SKIPPED, Removed
from transforms.io import read_failures, watching
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

DecodeFunction = Callable[[Sequence[Source], Schema, Ledger], Iterable[Batch]]
_RECORDS_PER_BLOCK = 1024


class RecordSet:
    """A set of input records, which takes about one bit for each."""

    def __init__(self) -> None:
        # Each integer is the bit map of one block of a source's record numbers.
        self._blocks: dict[tuple[Source, int], int] = {}

    def add(self, origin: Origin) -> bool:
        """Adds the input record behind `origin`, and returns whether it was new."""
        block, bit = divmod(int(origin.number), _RECORDS_PER_BLOCK)
        bits = self._blocks.get((origin.source, block), 0)
        self._blocks[origin.source, block] = bits | (1 << bit)
        return not bits & (1 << bit)

    def __contains__(self, origin: Origin) -> bool:
        block, bit = divmod(int(origin.number), _RECORDS_PER_BLOCK)
        return bool(self._blocks.get((origin.source, block), 0) & (1 << bit))

    def __sub__(self, other: "RecordSet") -> "RecordSet":
        rest = RecordSet()
        for block, bits in self._blocks.items():
            if own := bits & ~other._blocks.get(block, 0):
                rest._blocks[block] = own
        return rest

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self._blocks.values())

    def count_by_source(self) -> Counter[Source]:
        counts: Counter[Source] = Counter()
        for (source, _), bits in self._blocks.items():
            counts[source] += bits.bit_count()
        return counts


class CheckedBatch(NamedTuple):
    """The records of a batch that passed the checks, with a NumPy array for each feature.

    Attributes:
        extra: The list features that are not in the schema, as in `Batch`.
        first_rows: The positions of the records that are the first from their input record. One
            video, for example, gives a record for each view, and only one of those is listed.
    """

    split: str
    origins: list[Origin]
    columns: cols.Columns
    extra: Mapping[str, Feature]
    first_rows: list[int]


class DecodeLoop:
    """Decodes some sources, and rejects the records that no data set should hold.

        loop = DecodeLoop(schema, Ledger())
        for batch in loop.run(job.final_batches, sources):
            ...
        loop.finish(sources)

    Args:
        ledger: Receives the count of what was read, and every reject.
        known_bad: Input records to leave out entirely, because an earlier pass found them bad.
        removed: The records with these ids and groups are left out, and count as skipped.

    Attributes:
        accepted: The input records that have given at least one record.
        rejected_late: Input records that turned out bad after a part of them had been yielded.
    """

    def __init__(
        self,
        schema: Schema,
        ledger: Ledger,
        known_bad: RecordSet | None = None,
        removed: Removed | None = None,
    ) -> None:
        self.accepted = RecordSet()
        self.rejected_late = RecordSet()
        self._schema = schema
        self._ledger = ledger
        self._known_bad = known_bad or RecordSet()
        self._failed_checks = RecordSet()
        self._removed = removed
        self._left_out = RecordSet()
        self._rejected = RecordSet()
        self._class_indices = {name: index for index, name in enumerate(schema.classes or ())}
        ledger.listeners.append(self._note_reject)

    def run(self, decode: DecodeFunction, sources: Sequence[Source]) -> Iterator[CheckedBatch]:
        """Yields the good records of `decode(sources, schema, ledger)`. No batch is empty.

        Raises:
            JobError: A batch does not fit the schema, or a file changed while it was read.
            OSError: Reading a file failed, even if `decode` caught that error.
        """

        def batches() -> Iterator[Batch]:
            yield from decode(sources, self._schema, self._ledger)

        try:
            for batch in read_failures.checked_items(batches()):
                if batch.origins and (checked := self._check(batch)).origins:
                    yield checked
        except Exception:
            watching.check_unchanged(sources)  # a file that changed is the real cause of the error
            raise

    @property
    def num_accepted(self) -> int:
        """How many input records have gone into records."""
        return len(self.accepted) if self._ledger.num_used is None else self._ledger.num_used

    def finish(self, sources: Sequence[Source]) -> None:
        """Raises `JobError` if a file has changed, or if the counts of records do not add up."""
        watching.check_unchanged(sources)
        ledger = self._ledger
        # An input record is skipped only if none of its records went in, and it was not bad.
        ledger.skip(SKIPPED, len(self._left_out - self.accepted - self._rejected))
        self._left_out = RecordSet()
        read, written = ledger.num_read, self.num_accepted
        skipped, rejected = ledger.skipped.total(), ledger.rejected.total()
        if read != written - len(self.rejected_late) + skipped + rejected:
            raise JobError(
                f"{sources[0]}: the counts do not add up: {read} records read, "
                f"{written} written, {skipped} skipped and {rejected} rejected. The job's "
                "decode lost or doubled a record, so nothing is published."
            )

    def _note_reject(self, origin: Origin, entry: object) -> None:
        if self._removed:
            self._rejected.add(origin)
        if origin in self.accepted:
            self.rejected_late.add(origin)

    def _check(self, batch: Batch) -> CheckedBatch:
        faults: dict[int, BadRecord] = {}
        try:
            columns = self._as_columns(batch, faults)
        except ValueError as error:
            raise JobError(f"{batch.origins[0].source}: {error}") from None
        removed = self._removed_rows(batch, columns)
        for row, fault in sorted(faults.items()):
            if row not in removed and self._failed_checks.add(batch.origins[row]):
                self._ledger.reject(batch.origins[row], fault)

        # An input record that gives several records goes in with all of them or with none.
        rows = [row for row in range(len(batch.origins)) if row not in removed]
        for excluded in (self._failed_checks, self._known_bad):
            if excluded:
                rows = [row for row in rows if batch.origins[row] not in excluded]
        if len(rows) < len(batch.origins):
            columns = cols.take(columns, rows)
        origins = [batch.origins[row] for row in rows]
        first_rows = [row for row, origin in enumerate(origins) if self.accepted.add(origin)]
        return CheckedBatch(batch.split, origins, columns, batch.extra, first_rows)

    def _removed_rows(self, batch: Batch, columns: cols.Columns) -> set[int]:
        """Returns the rows whose id or group was removed, and notes them for the counts."""
        if not self._removed:
            return set()
        rows = self._removed.rows_among(columns, RecordNames.of(self._schema, batch.split))
        if self._ledger.num_used is None:
            for row in rows:
                self._left_out.add(batch.origins[row])
        else:  # the job has counted its input records itself, and they cannot be told apart here
            self._ledger.note(RECORDS_LEFT_OUT, len(rows))
        return rows

    def _as_columns(self, batch: Batch, faults: dict[int, BadRecord]) -> cols.Columns:
        """Converts a batch to arrays, and enters the first fault of each bad row in `faults`."""
        features = self._schema.staged_features(splits.checked(batch.split)) | dict(batch.extra)
        if features.keys() != batch.columns.keys():
            given, declared = first_few(batch.columns, limit=50), first_few(features, limit=50)
            raise ValueError(f"a record has {given}; the features are {declared}")
        columns = {}
        for name, feature in features.items():
            values = batch.columns[name]
            if feature.label and self._schema.labels_are_names:
                values = [self._label_indices(item, row, faults) for row, item in enumerate(values)]
            column = columns[name] = cols.as_column(feature, values)
            if len(column) != len(batch.origins):
                raise ValueError(f"{len(column)} values of {name} for {len(batch.origins)} records")
            if feature.label:
                self._check_labels(feature, column, faults)
            elif feature.staged_dtype.startswith("float"):
                _check_finite(name, column, faults)
        return columns

    def _label_indices(self, names: object, row: int, faults: dict[int, BadRecord]) -> object:
        if isinstance(names, list | tuple):
            return [self._label_indices(name, row, faults) for name in names]
        if not isinstance(names, str):
            return names
        if names not in self._class_indices:
            known = first_few(self._class_indices, limit=12)
            faults.setdefault(row, BadRecord("unknown class", f"{names!r} is not among {known}"))
        return self._class_indices.get(names, 0)

    def _check_labels(
        self, feature: Feature, column: np.ndarray, faults: dict[int, BadRecord]
    ) -> None:
        is_map = bool(feature.shape) and not feature.varies
        lowest = -1 if is_map else 0  # a map of labels may have unlabelled pixels
        count = len(self._schema.classes) if self._schema.classes else limits.LABEL
        flat = cols.flat_values(column)
        if not flat.size or (flat.min() >= lowest and flat.max() < count):
            return
        for row, labels in enumerate(column):
            wrong = np.extract((labels < lowest) | (labels >= count), labels)
            if wrong.size:
                detail = f"{wrong[0]} is not from {lowest} to {count - 1}"
                faults.setdefault(row, BadRecord("label out of range", detail))


def _check_finite(name: str, column: np.ndarray, faults: dict[int, BadRecord]) -> None:
    if np.isfinite(cols.flat_values(column)).all():
        return
    for row, values in enumerate(column):
        wrong = np.flatnonzero(~np.isfinite(values))
        if wrong.size:
            detail = f"value {wrong[0]} of {name} is {np.ravel(values)[wrong[0]]}"
            faults.setdefault(row, BadRecord("not finite", detail))
