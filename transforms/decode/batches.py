"""What a job's `decode` gives: batches of records."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from transforms.io.ledger import Origin

BATCH_BYTES = 4 << 20  # a size at which batches stay in the cache and overheads vanish


@dataclasses.dataclass(frozen=True)
class Batch:
    """Records of one split.

    Attributes:
        columns: For each feature an array [records, *shape], or a sequence with an item a record.
        extra: Lists that only some records of the input have, found while decoding.
    """

    split: str
    origins: Sequence[Origin]
    columns: Mapping[str, Any]
    extra: Mapping[str, Feature] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_records(
        cls, split: str, origins: Sequence[Origin], records: Sequence[Mapping[str, Any]]
    ) -> "Batch":
        return cls(split, origins, {name: [r[name] for r in records] for name in records[0]})

    def take(self, rows: Sequence[int], split: str | None = None) -> "Batch":
        """Some of its records, in their order, and perhaps for another split."""
        if len(rows) == len(self.origins):
            return dataclasses.replace(self, split=split or self.split)
        columns = {
            name: column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
            for name, column in self.columns.items()
        }
        return Batch(split or self.split, [self.origins[row] for row in rows], columns, self.extra)
