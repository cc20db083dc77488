"""A set of input records, at about a bit for each."""

import dataclasses
from collections import Counter

import numpy as np

from schemas import limits, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, first_few
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.decoder import Batch
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

_BITS = 1024


class RecordSet:
    def __init__(self) -> None:
        self._bits: dict[tuple[Source, int], int] = {}

    def add(self, origin: Origin) -> bool:
        """Returns whether it is new."""
        block, bit = divmod(int(origin.number), _BITS)
        bits = self._bits.get((origin.source, block), 0)
        self._bits[origin.source, block] = bits | 1 << bit
        return not bits >> bit & 1

    def __contains__(self, origin: Origin) -> bool:
        block, bit = divmod(int(origin.number), _BITS)
        return bool(self._bits.get((origin.source, block), 0) >> bit & 1)

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self._bits.values())

    def by_source(self) -> Counter[Source]:
        counts: Counter[Source] = Counter()
        for (source, _), bits in self._bits.items():
            counts[source] += bits.bit_count()
        return counts


# The checks that every decoded record passes before it is staged, whatever the job.


@dataclasses.dataclass
class DecodeLoop:
    """Turns a unit's batches into columns, and rejects records that no data set should hold.

    Attributes:
        late: Input records that were rejected after a part of them had been accepted.
        withheld: Input records of which nothing is accepted, because they will turn out bad.
    """

    schema: Schema
    ledger: Ledger
    withheld: RecordSet = dataclasses.field(default_factory=RecordSet)

    def __post_init__(self) -> None:
        self.accepted, self.late, self._refused = RecordSet(), RecordSet(), RecordSet()
        self.first_rows: list[int] = []  # of the last batch: those that began an input record
        self._indices = {name: index for index, name in enumerate(self.schema.classes or ())}
        self.ledger.listeners.append(self._note_reject)

    def _note_reject(self, origin: Origin, _: object) -> None:
        if origin in self.accepted:
            self.late.add(origin)

    def admit(self, batch: Batch) -> tuple[list[Origin], cols.Columns]:
        """The records of a batch that may be staged."""
        faults: dict[int, BadRecord] = {}
        try:
            columns = self._columns(batch, faults)
        except ValueError as error:
            raise JobError(f"{batch.origins[0].source}: {error}") from None
        for row, fault in sorted(faults.items()):
            origin = batch.origins[row]
            if origin not in self._refused:
                self._refused.add(origin)
                self.ledger.reject(origin, fault)
        # An input record that gives several output records goes in all of them or in none.
        rows = list(range(len(batch.origins)))
        for barred in filter(None, (self._refused, self.withheld)):
            rows = [row for row in rows if batch.origins[row] not in barred]
        origins = [batch.origins[row] for row in rows]
        self.first_rows = [row for row, origin in enumerate(origins) if self.accepted.add(origin)]
        return origins, columns if len(rows) == len(batch.origins) else cols.take(columns, rows)

    def _columns(self, batch: Batch, faults: dict[int, BadRecord]) -> cols.Columns:
        features = self.schema.staged_features(splits.checked(batch.split)) | dict(batch.extra)
        if features.keys() != batch.columns.keys():
            given = first_few(batch.columns, limit=50)
            raise ValueError(
                f"a record has {given}; the features are {first_few(features, limit=50)}"
            )
        columns = {}
        for name, feature in features.items():
            values = batch.columns[name]
            if feature.label and self.schema.labels_are_names:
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
        if names not in self._indices:
            known = first_few(self._indices, limit=12)
            faults.setdefault(row, BadRecord("unknown class", f"{names!r} is not among {known}"))
        return self._indices.get(names, 0)

    def _check_labels(
        self, feature: Feature, column: np.ndarray, faults: dict[int, BadRecord]
    ) -> None:
        lowest = -1 if feature.shape and not feature.varies else 0  # a map may have holes
        count = len(self.schema.classes) if self.schema.classes else limits.LABEL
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
