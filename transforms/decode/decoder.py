"""What a job found in its input."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from schemas.dataset import Schema
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from transforms.io.ledger import Ledger, Origin
from transforms.io.packed.known_members import KnownMembers
from transforms.io.sources import Source


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a job found in its input, without reading bulk data.

    Attributes:
        sources: What to decode, in an order that depends on the input alone.
        side_files: Other files that the records depend on, such as a list of classes.
        unused: Files that were found and are of no use to the job.
        max_records: No more input records than this can be read, where that is known.
        tables: The files behind `schema.tables`.
        parts: The files that the sources are cut from, where those are no files themselves. For
            `--append`, the job then plans only the sources that are new.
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


# What a job's `decode` gives: batches of records.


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


# What the decode stage is told.


class Decoder(Protocol):
    """The part of a job that runs on the workers."""

    def takes(self, source: Source) -> bool: ...

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]: ...

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]: ...

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]: ...


@dataclasses.dataclass(frozen=True)
class RejectLimit:
    """`--max-bad-records`.

    Attributes:
        count: What it amounts to, as far as planning can tell.
        share: Of the records read, if it was given that way.
    """

    count: float
    share: float | None = None

    @classmethod
    def of(cls, option: int | str, max_records: int | None) -> "RejectLimit":
        if isinstance(option, int):
            return cls(option)
        share = float(option.removesuffix("%")) / 100
        return cls(share * max_records if max_records else math.inf, share)

    def allows(self, rejected: int, read: int) -> bool:
        return rejected <= (self.count if self.share is None else self.share * read)

    def __str__(self) -> str:
        return f"{self.count:.0f}" if self.share is None else f"{100 * self.share:g}%"


@dataclasses.dataclass(frozen=True)
class DecodeSettings:
    """
    Attributes:
        may_be_empty: The records join a data set, so it is no fault if there are none.
        known: What that data set has, if an archive is among the input.
        is_large: The input repays loading the compiled kernels.
        cores: For each unit. More than one where there are fewer units than local workers.
    """

    decoder: Decoder
    seed: int
    reject_limit: RejectLimit
    may_be_empty: bool = False
    known: KnownMembers | None = None
    has_archives: bool = False
    is_large: bool = False
    cores: int = 1
