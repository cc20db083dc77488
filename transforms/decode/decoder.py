"""What a job hands to the decode stage: its plan, its decoder, and the batches that it yields."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from schemas.dataset import Schema
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

BATCH_BYTES = 4 << 20  # at this size a batch stays in the CPU's cache, and overheads vanish


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a job has found in its input, without reading bulk data.

        return Plan(sources, Schema.of([Feature("x", shape=(3,))]))

    Attributes:
        sources: What to decode, in an order that depends on the input alone.
        schema: The features of the records, and their classes.
        side_files: Other files that all the records depend on, such as a list of classes.
        unused: Files that were found and are of no use to the job.
        notices: Remarks to print before the run starts.
        max_records: The most input records that can be read, if that is known. It lets a
            percentage in `--max-bad-records` stop a run early.
        warnings: Whatever already looks wrong about the input.
        tables: The files behind `schema.tables`.
        parts: The real files, if the sources are not files but are cut from several, as windows
            are cut from rasters. On `--append`, such a job plans only the sources that are new.
            A source lists the paths of its parts as `details["cut_from"]`, so that a rebuild can
            leave it out if one of them came with a run that was removed.
        deal_notices: Remarks about the folds, which are printed only if the run writes records.
    """

    sources: Sequence[Source]
    schema: Schema
    side_files: Sequence[Source] = ()
    unused: Sequence[Source] = ()
    notices: Sequence[str] = ()
    max_records: int | None = None
    warnings: Sequence[DataWarning] = ()
    tables: Sequence[Source] = ()
    parts: Sequence[Source] = ()
    deal_notices: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Batch:
    """Decoded records of one split, as a column for each feature.

        yield Batch("train", [Origin(source, 0), Origin(source, 1)], {"x": np.zeros((2, 3))})

    Attributes:
        split: The name of the split that the records go to.
        origins: For each record, the input record that it comes from.
        columns: For each feature, an array `[records, *shape]` or a list with an item per record.
        extra: List features that are not in the schema, because only some records of the input
            have them. They are stored too, and are empty in all other records.
    """

    split: str
    origins: Sequence[Origin]
    columns: Mapping[str, Any]
    extra: Mapping[str, Feature] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_records(
        cls, split: str, origins: Sequence[Origin], records: Sequence[Mapping[str, Any]]
    ) -> "Batch":
        """Makes a batch from records that are each a dict of values by feature.

            Batch.of_records("train", [Origin(source, 0)], [{"x": [1.0, 2.0, 3.0]}])

        Args:
            split: The name of the split that the records go to.
            origins: For each record, the input record that it comes from.
            records: At least one record. All of them have the same features.
        """
        return cls(split, origins, {name: [r[name] for r in records] for name in records[0]})

    def take(self, rows: Sequence[int], split: str | None = None) -> "Batch":
        """Returns a batch with some of the records.

            held_out = batch.take([0, 2], "eval")

        Args:
            rows: The positions of the records to keep, in ascending order and each only once.
            split: The split of the new batch. By default it is this batch's split.
        """
        if len(rows) == len(self.origins):
            return dataclasses.replace(self, split=split or self.split)
        columns = {
            name: column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
            for name, column in self.columns.items()
        }
        return Batch(split or self.split, [self.origins[row] for row in rows], columns, self.extra)


class Decoder(Protocol):
    """The methods of a job that run on the workers. `JobDefinition` describes each of them."""

    def takes(self, source: Source) -> bool: ...

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]: ...

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]: ...

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]: ...
